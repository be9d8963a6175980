"""The time of one step, healthy or damaged. docs/cost-model.md has the formulas and their limits.

Arrays are [teams, stages, replicas] (see `Study.shape`); a batch is [teams, replicas].
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nonuniform.partition.cutting import Cutting
from nonuniform.partition.hardware import Collective, Hardware
from nonuniform.partition.layout import Floats, Ints, Layout, Mask, Scope
from nonuniform.partition.shares import Shares
from nonuniform.partition.splits import split_batch
from nonuniform.partition.stages import chunk_stages, with_whole_replicas
from nonuniform.partition.timing import Lent, Overheads, cut_share, pass_runs, team_loans
from nonuniform.simulator.parts import PlaceExperts
from nonuniform.simulator.prices import (
    Price,
    PriceList,
    crossings,
    cutting_price,
    expert_prices,
    replica_prices,
    stage_share,
)
from nonuniform.simulator.study import Study

_BACKWARD = 2 / 3


class StepTime(NamedTuple):
    """Seconds on the slowest team's path. Traffic counts only as far as it is exposed."""

    compute: float
    tensor: float
    expert: float
    pipeline: float
    """Activations between stages, and the bubble."""
    data: float
    """Gradient sync, FSDP's gathers, and a sharded optimizer's publishing."""
    optimizer: float
    lending: float = 0.0
    """Waiting for a lender's tokens, or for a helper's results."""

    @property
    def total(self) -> float:
        return sum(self)


class Ranks(NamedTuple):
    """A job's TP groups and EP groups, with their prices."""

    live: Ints
    replica: Price
    group: Price
    boost: Any


class CostModel:
    def __init__(self, study: Study, hardware: Hardware, place: PlaceExperts) -> None:
        self.study, self.hardware = study, hardware
        teams, _, replicas = study.shape
        # Other teams have the second copy of each expert. A team that is alone must hold both.
        self._copies = 2 if teams == 1 and replicas > 1 else 1
        self.replica = replica_prices(study, hardware)
        self.group = expert_prices(study, hardware, place, self._copies)
        self.whole: Ints = np.full(study.shape, study.parallel.tp)
        """The live ranks of a healthy job."""

    @cached_property
    def even_batch(self) -> Ints:
        return split_batch(self.study.train.global_batch, np.ones(self.study.dp)).reshape(len(self.whole), -1)

    @cached_property
    def healthy(self) -> StepTime:
        return self.step(self.whole[:1], self.even_batch[:1])  # No team has more sequences than the first.

    @cached_property
    def healthy_memory(self) -> float:
        return float(self.memory(self.whole[:1]).max())

    @cached_property
    def sharing(self) -> PriceList:
        """`replica`, for the trainer: with shared heads, unless they are turned off or do not fit."""
        study, hardware = self.study, self.hardware
        shared = replica_prices(study, hardware, share_heads=bool(study.parallel.lend_tokens))

        def price(ranks: int) -> Price:
            live = self.whole[:1, :1].copy()
            live[..., 0] = ranks
            fits = self._memory(live, shared[live], self.group[live.sum(axis=2)]).max() <= hardware.memory
            return shared[ranks] if fits else self.replica[ranks]

        return PriceList(study.parallel.tp, price)

    @cached_property
    def cutting(self) -> Cutting:
        return cutting_price(self.study, self.hardware)

    @cached_property
    def loan_link(self) -> Overheads:
        """A stage's round trips between a lender and its helpers, which are taken to be in other domains."""
        study, hardware = self.study, self.hardware
        link = hardware.links["across" if study.gpus > hardware.domain else "inside", "all_to_all"]
        mlps = sum(part.layers for part in study.model.parts if part.scope is Scope.MLP) * (study.shape[2] == 1)
        trips = 2 * crossings(study) * (mlps + study.model.moe_layers) * stage_share(study)
        sequence_bytes = study.data.seq_len * study.model.hidden_size * study.train.value_bytes
        return Overheads(latency=trips * link.latency, wire=trips * sequence_bytes / link.bandwidth)

    def step(self, live: Ints, batch: Ints, boost: Floats | float = 1.0) -> StepTime:
        """With whole heads and whole sequences. `boost` is the speed of each TP group's matrix products."""
        passes = -(-batch.max(axis=1) // self.study.train.micro_batch)
        shares = Shares(batch.ravel(), passes, np.zeros(len(batch), bool))
        return self._step(Ranks(live, self.replica[live], self.group[live.sum(axis=2)], boost), shares)

    def planned_step(self, live: Ints, shares: Shares, boost: Floats | float = 1.0) -> StepTime:
        """As the trainer runs it, with `shares` from its planner."""
        return self._step(self.priced(live, boost), shares)

    def priced(self, live: Ints, boost: Floats | float = 1.0) -> Ranks:
        """With the trainer's shared heads and takeovers."""
        load = self._loads(live)
        return Ranks(live, self.sharing[live].times(load[..., None]), self.group[live.sum(axis=2)].times(load), boost)

    def memory(self, live: Ints) -> Floats:
        """Bytes on each replica's ranks, with whole heads: weights, gradients, optimizer state and activations."""
        return self._memory(live, self.replica[live], self.group[live.sum(axis=2)])

    def within_memory(self, live: Ints) -> Ints:
        """`live`, less the TP groups whose survivors cannot hold their shards."""
        live, damaged = live.copy(), (live < self.whole).any(axis=(1, 2))
        while (over := self.memory(live[damaged]) > self.hardware.memory).any():
            live[damaged] *= ~over
        return live

    def unparked(self, live: Ints) -> Ints:
        """`live`, less what the trainer parks: the replicas that cannot hold their shards and what they take over."""
        live, damaged = live.copy(), (live < self.whole).any(axis=(1, 2))
        left = live[damaged]
        while left.any():
            speeds = with_whole_replicas(self._layout(left), left.swapaxes(1, 2).ravel().astype(float))
            kept = speeds.astype(np.int64).reshape(left.swapaxes(1, 2).shape).swapaxes(1, 2)
            over = self.memory(kept) * self._loads(kept)[..., None] > self.hardware.memory
            if not over.any():
                left = kept
                break
            left = left * ~over.any(axis=1, keepdims=True)
        live[damaged] = left
        return live

    def lanes(self, live: Ints) -> Ints:
        """Attention's groups in each TP group."""
        layout = self.study.parallel
        return np.clip(live, 1, layout.tp // layout.degree(Scope.ATTENTION))

    def _layout(self, live: Ints) -> Layout:
        """One with a rank for each of these TP groups."""
        teams, stages, replicas = live.shape
        return Layout.build(teams * replicas, 1, replicas, None, stages, self.study.parallel.interleave)

    def _loads(self, live: Ints) -> Floats:
        """[teams, stages]: the chunks that each stage runs, over those of a healthy one."""
        loads, working = np.ones(live.shape[:2]), live.sum(axis=2) > 0
        if (taking := working.any(axis=1) & ~working.all(axis=1)).any():
            stages = chunk_stages(self._layout(live[taking]), live[taking].swapaxes(1, 2).ravel().astype(float))
            loads[taking] = (stages[..., None] == np.arange(live.shape[1])).sum(axis=1) / self.study.parallel.interleave
        return loads

    def _step(self, ranks: Ranks, shares: Shares) -> StepTime:
        layout, train = self.study.parallel, self.study.train
        ranks = ranks._replace(boost=np.broadcast_to(ranks.boost, ranks.live.shape))
        loans = team_loans(shares)
        if not len(loans.shares):
            ranks, shares = _distinct(ranks, shares)
        teams = np.arange(len(ranks.live))
        spent, last = np.zeros((len(StepTime._fields), len(teams))), np.zeros(len(teams))
        for index, (repeats, sizes) in enumerate(pass_runs(shares)):
            parts = self._pass(ranks, sizes, shares.pooled, 0.0)
            waiting = np.zeros_like(parts[0])
            if len(loans.shares):
                parts, waiting = self._with_loans(ranks, sizes, shares, parts.sum(axis=0))
            stages = parts.sum(axis=0) + waiting
            spent[: len(parts)] += repeats * parts[:, teams, stages.argmax(axis=1)]
            spent[6] += repeats * waiting[teams, stages.argmax(axis=1)]
            if index == 0:  # The pipeline fills and drains once.
                spent[3] += (repeats > 0) * (stages.sum(axis=1) - stages.max(axis=1)) / layout.interleave
            last = np.where(repeats > 0, stages.max(axis=1), last)
        spent[4] += self._exposed_sync(ranks, last)
        # The update reads and writes the weights and their state, and reads the gradients.
        touched = 2 * (train.value_bytes + train.state_bytes) + train.gradient_bytes
        spent[5] = touched * self._updated(ranks.replica, ranks.group).max(axis=(1, 2)) / self.hardware.memory_bandwidth
        return StepTime(*spent[:, spent.sum(axis=0).argmax()].tolist())

    def _memory(self, live: Ints, replica: Price, group: Price) -> Floats:
        layout, train = self.study.parallel, self.study.train
        updated = self._updated(replica, group)
        held = gradients = replica.parameters + group.parameters[..., None]
        if layout.fsdp:  # Its shard, the layer at work and the next.
            gradients = np.minimum(held, updated + held * 2 * layout.pp / self.study.model.layers)
            held = gradients if layout.fsdp is True else held
        share = -(-train.global_batch // self.study.dp)
        passes = -(-share // train.micro_batch)
        sequences = np.ceil(-(-share // passes) * live / layout.tp)
        whole = -(-sequences // self.lanes(live)) * self.lanes(live)  # Tokens go where their attention is.
        saved = replica.saved_bytes * whole + (group.saved_bytes * sequences.sum(axis=2))[..., None]
        weights = held * train.value_bytes + gradients * train.gradient_bytes + updated * train.state_bytes
        return (weights + saved * min(layout.pp, passes)) * (live > 0)

    def _with_loans(self, ranks: Ranks, sizes: Ints, shares: Shares, alone: Floats) -> tuple[Floats, Floats]:
        """`_pass` with its loans, and the [teams, stages] seconds of waiting. `alone` is its time without them."""
        samples = sizes.sum(axis=1)
        lent = Lent.of(team_loans(shares), samples, ranks.live.shape[1])
        # A helper goes through its weights again even in a pass in which it is sent nothing.
        helps = (lent.joined & (lent.lent == 0)) / shares.stride
        parts = self._pass(ranks, sizes, shares.pooled, lent.borrowed - lent.lent, helps)
        own, link = parts.sum(axis=0), self.loan_link.strided(shares.stride)
        home = self._pass(ranks, sizes, shares.pooled, -samples[:, None] / shares.stride).sum(axis=0)
        return parts, lent.wait(own, home, own - alone, ranks.live.sum(axis=2), link) - own

    def _pass(
        self, ranks: Ranks, batch: Ints, pooled: Mask, borrowed: Floats | float, helps: Floats | float = 0.0
    ) -> Floats:
        """[5, teams, stages]: the first parts of `StepTime`, for one pass.

        Args:
            ranks: The job.
            batch: [teams, replicas]: the samples of the pass.
            pooled: [teams]
            borrowed: [teams, stages]: the samples' worth of tokens that a group borrows, or if negative lends.
            helps: [teams, stages]: the share of its layers in which a group helps.
        """
        study, layout = self.study, self.study.parallel
        live, replica, group, boost = ranks
        in_group, lanes = np.maximum(live.sum(axis=2), 1), self.lanes(live)
        total, sizes = batch.sum(axis=1)[:, None], batch[:, None]
        attended, cut = -(-sizes // lanes) * lanes, np.zeros(in_group.shape)
        if pooled.any():
            spread = (total / in_group)[..., None] * live
            sizes, attended = (np.where(pooled[:, None, None], spread, each) for each in (sizes, attended))
            cut = cut_share(total, in_group) * pooled[:, None]
        busy, slowest = sizes > 0, np.where(live > 0, boost, np.inf).min(axis=2)
        # Every MoE layer is a barrier for its group, which so waits for its slowest replica.
        dense = (sizes * replica.compute + (attended - sizes) * replica.attention) / boost + busy * replica.fixed
        compute = dense.max(axis=2) + (total + borrowed) * group.compute / slowest + (1 + helps) * group.fixed
        compute += (cut * (1 - cut) * self.cutting.scores + (cut > 0) * self.cutting.redone) / slowest

        tensor = (attended * replica.traffic + busy * replica.latency).max(axis=2) + (cut > 0) * self.cutting.traffic
        if live.shape[2] == 1:  # Only then are the dense MLPs lent too.
            compute += borrowed * replica.mlp_compute[..., 0] / slowest + helps * replica.mlp_fixed[..., 0]
            tensor += borrowed * replica.mlp_traffic[..., 0] + helps * replica.mlp_latency[..., 0]
        sent = (attended / np.maximum(live, 1)).max(axis=2)
        received = (total + borrowed) * group.imbalance / in_group
        expert = np.maximum(sent + borrowed / in_group, received) * group.traffic + (1 + helps) * group.latency
        same_domain = layout.width * layout.pp <= self.hardware.domain
        link = self.hardware.links["inside" if same_domain else "across", "all_to_all"]
        sequence_bytes = study.data.seq_len * study.model.hidden_size * study.train.value_bytes
        sends = 2 * layout.interleave * (layout.pp > 1)
        traffic = np.array([tensor, expert, sends * (link.latency + sent * sequence_bytes / link.bandwidth)])
        if layout.overlap:
            traffic *= np.maximum(1 - compute / np.maximum(traffic.sum(axis=0), 1e-30), 0)

        gathers = 0.0
        if layout.fsdp:  # Its traffic is sends and receives, so a domain's ranks do not share what crosses the network.
            gathers = self._among_holders("all_to_all", study.train.gradient_bytes)
            gathers += 2 * self._among_holders("all_to_all", study.train.value_bytes) * (layout.fsdp is True)
        return np.array([compute, *traffic, np.maximum(gathers - compute - traffic.sum(axis=0), 0)])

    def _exposed_sync(self, ranks: Ranks, last_pass: Floats) -> Floats:
        """[teams]: gradients travel behind the last backward pass, new weights behind the first forward."""
        layout, train = self.study.parallel, self.study.train
        if self.study.dp == 1:
            return np.zeros_like(last_pass)
        tier = self.hardware.links["across" if self.study.gpus > self.hardware.domain else "inside", "all_to_all"]
        if layout.fsdp:  # Each sum goes on to its second owner.
            owned = self._updated(ranks.replica, ranks.group).max(axis=(1, 2))
            fetching = self._among_holders("all_to_all", train.value_bytes) * (layout.fsdp == "gradients")
            copying = owned * (1 - 1 / layout.state_copies) * train.gradient_bytes / tier.bandwidth
            return copying + np.maximum(fetching - (1 - _BACKWARD) * last_pass, 0)
        # A survivor folds the gradients of the units that it adopted, and gets the sums back.
        held = ranks.replica.parameters + ranks.group.parameters[..., None]
        # All ranks of a shared head fold it, to one rank in each other replica. With few replicas, those get more.
        crowding = np.maximum(ranks.replica.sharers / (self.study.dp - 1) - ranks.replica.shared, 0)
        adopted = (held + crowding).max(axis=(1, 2)) - sum(self._held)
        folding = 2 * np.maximum(adopted, 0) * train.gradient_bytes / tier.bandwidth
        reducing = self._among_holders("all_reduce", train.gradient_bytes) + folding
        publishing = self._among_holders("all_gather", train.value_bytes) * layout.shard_optimizer
        return np.maximum(reducing - _BACKWARD * last_pass, 0) + np.maximum(publishing - (1 - _BACKWARD) * last_pass, 0)

    @cached_property
    def _held(self) -> tuple[float, float]:
        """The dense and the expert parameters of a healthy rank."""
        layout = self.study.parallel
        return self.replica[layout.tp].parameters, self.group[layout.width].parameters

    def _among_holders(self, collective: Collective, parameter_bytes: int) -> float:
        """Seconds for one collective over all of a healthy rank's parameters."""
        study, layout, domain = self.study, self.study.parallel, self.hardware.domain
        dense, experts = (held * parameter_bytes for held in self._held)
        # A stage's replicas are neighbours, and so are a team's stages.
        team = layout.width * layout.pp
        near = max(domain // team, 1) * max(min(layout.width, domain) // layout.tp, 1)
        seconds = self.hardware.seconds(collective, dense, study.dp, max(domain // near, 1))
        if experts:
            holders = study.shape[0] * self._copies
            seconds += self.hardware.seconds(collective, experts, holders, team // self._copies)
        return seconds

    def _updated(self, replica: Price, group: Price) -> Floats:
        """The parameters whose optimizer state a rank has."""
        layout = self.study.parallel
        owners = layout.state_copies
        if not (layout.fsdp or layout.shard_optimizer):
            return replica.parameters + group.parameters[..., None]
        experts = min(owners / (self.study.shape[0] * self._copies), 1)
        return (
            np.minimum(replica.distinct * owners / self.study.dp, replica.parameters)
            + group.parameters[..., None] * experts
        )


def _distinct(ranks: Ranks, shares: Shares) -> tuple[Ranks, Shares]:
    """Without the teams that are just like the one before, which most are."""
    teams = len(ranks.live)
    batch = shares.batch.reshape(teams, -1)
    facts = (each.reshape(teams, -1) for each in (ranks.live, ranks.boost, batch, shares.passes, shares.pooled))
    kept = np.append(True, np.any([(each[1:] != each[:-1]).any(axis=1) for each in facts], axis=0))
    replica, group = (Price(*(field[kept] for field in price)) for price in (ranks.replica, ranks.group))
    kept_shares = Shares(batch[kept].ravel(), shares.passes[kept], shares.pooled[kept])
    return Ranks(ranks.live[kept], replica, group, ranks.boost[kept]), kept_shares
