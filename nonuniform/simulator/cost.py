"""The time of one step, healthy or damaged. docs/cost-model.md has the formulas and their limits.

Arrays are [teams, stages, replicas] (see `Study.shape`); a batch is [teams, replicas].
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nonuniform.partition.hardware import Collective, Hardware
from nonuniform.partition.layout import Floats, Ints
from nonuniform.partition.splits import split_batch
from nonuniform.simulator.parts import PlaceExperts
from nonuniform.simulator.prices import Price, expert_prices, replica_prices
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

    @property
    def total(self) -> float:
        return sum(self)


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

    def step(self, live: Ints, batch: Ints, boost: Floats | float = 1.0) -> StepTime:
        """`boost` is the speed of each replica's matrix products, in each stage."""
        layout, train = self.study.parallel, self.study.train
        boost = np.broadcast_to(boost, live.shape)
        # Most teams are just like the one before, and need no pricing.
        alike = [(each[1:] == each[:-1]).all(axis=(1, 2)) for each in (live, batch[:, None], boost)]
        distinct = np.append(True, ~np.all(alike, axis=0))
        live, batch, boost = live[distinct], batch[distinct], boost[distinct]
        replica, group = self.replica[live], self.group[live.sum(axis=2)]
        teams = np.arange(len(live))
        spent, last = np.zeros((len(StepTime._fields), len(live))), np.zeros(len(live))
        for index, (repeats, sizes) in enumerate(_passes(batch, train.micro_batch)):
            parts = self._pass(live, replica, group, boost, sizes[:, None, :])
            stages = parts.sum(axis=0)
            spent[: len(parts)] += repeats * parts[:, teams, stages.argmax(axis=1)]
            if index == 0:  # The pipeline fills and drains once.
                spent[3] += (repeats > 0) * (stages.sum(axis=1) - stages.max(axis=1)) / layout.interleave
            last = np.where(repeats > 0, stages.max(axis=1), last)
        spent[4] += self._exposed_sync(replica, group, last)
        # The update reads and writes the weights and their state, and reads the gradients.
        touched = 2 * (train.value_bytes + train.state_bytes) + train.gradient_bytes
        spent[5] = touched * self._updated(replica, group).max(axis=(1, 2)) / self.hardware.memory_bandwidth
        return StepTime(*spent[:, spent.sum(axis=0).argmax()].tolist())

    def memory(self, live: Ints) -> Floats:
        """Bytes on each replica's ranks: weights, gradients, optimizer state and activations."""
        layout, train = self.study.parallel, self.study.train
        in_group = live.sum(axis=2)
        replica, group = self.replica[live], self.group[in_group]
        updated = self._updated(replica, group)
        held = replica.parameters + group.parameters[..., None]
        if layout.fsdp:  # Its shard, the layer at work and the next.
            held = np.minimum(held, updated + held * 2 * layout.pp / self.study.model.layers)
        share = -(-train.global_batch // self.study.dp)
        passes = -(-share // train.micro_batch)
        sequences = np.ceil(-(-share // passes) * live / layout.tp)
        saved = replica.saved_bytes * sequences + (group.saved_bytes * sequences.sum(axis=2))[..., None]
        weights = held * (train.value_bytes + train.gradient_bytes) + updated * train.state_bytes
        return (weights + saved * min(layout.pp, passes)) * (live > 0)

    def within_memory(self, live: Ints) -> Ints:
        """`live`, less the replicas whose survivors cannot hold their shards. The job parks those too."""
        live, damaged = live.copy(), (live < self.whole).any(axis=(1, 2))
        while (over := self.memory(live[damaged]) > self.hardware.memory).any():
            live[damaged] *= ~over
        return live

    def _pass(self, live: Ints, replica: Price, group: Price, boost: Floats, sizes: Ints) -> Floats:
        """[5, teams, stages]: the first parts of `StepTime`, for one micro-batch of `sizes`."""
        study, layout = self.study, self.study.parallel
        total, busy = sizes.sum(axis=2), sizes > 0
        # Every MoE layer is a barrier for its group, which so waits for its slowest replica.
        dense = (sizes * replica.compute / boost + busy * replica.fixed).max(axis=2)
        slowest = np.where(live > 0, boost, np.inf).min(axis=2)
        compute = dense + total * group.compute / slowest + group.fixed

        tensor = (sizes * replica.traffic + busy * replica.latency).max(axis=2)
        sent = (sizes / np.maximum(live, 1)).max(axis=2)
        received = total * group.imbalance / np.maximum(live.sum(axis=2), 1)
        expert = np.maximum(sent, received) * group.traffic + group.latency
        same_domain = layout.width * layout.pp <= self.hardware.domain
        link = self.hardware.links["inside" if same_domain else "across", "all_to_all"]
        sequence_bytes = study.data.seq_len * study.model.hidden_size * study.train.value_bytes
        sends = 2 * layout.interleave * (layout.pp > 1)
        traffic = np.array([tensor, expert, sends * (link.latency + sent * sequence_bytes / link.bandwidth)])
        if layout.overlap:
            traffic *= np.maximum(1 - compute / np.maximum(traffic.sum(axis=0), 1e-30), 0)

        gathers = 0.0
        if layout.fsdp:
            gathers = 2 * self._among_holders("all_gather", study.train.value_bytes)
            gathers += self._among_holders("reduce_scatter", study.train.gradient_bytes)
        return np.array([compute, *traffic, np.maximum(gathers - compute - traffic.sum(axis=0), 0)])

    def _exposed_sync(self, replica: Price, group: Price, last_pass: Floats) -> Floats:
        """[teams]: gradients travel behind the last backward pass, new weights behind the first forward."""
        layout, train = self.study.parallel, self.study.train
        if layout.fsdp or self.study.dp == 1:
            return np.zeros_like(last_pass)
        # A survivor folds the gradients of the units that it adopted, and gets the sums back.
        adopted = (replica.parameters + group.parameters[..., None]).max(axis=(1, 2)) - sum(self._held)
        tier = self.hardware.links["across" if self.study.gpus > self.hardware.domain else "inside", "all_to_all"]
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
        """The parameters whose optimizer state a rank has. A sharded optimizer keeps two copies, FSDP one."""
        layout = self.study.parallel
        owners = 1 if layout.fsdp else 2 if layout.shard_optimizer else np.inf
        dense, experts = (min(owners / n, 1) for n in (self.study.dp, self.study.shape[0] * self._copies))
        return replica.parameters * dense + group.parameters[..., None] * experts


def _passes(batch: Ints, micro_batch: int) -> Iterator[tuple[Ints, Ints]]:
    """Runs of equal passes, as `Step.micro_batches` cuts them: [teams] repeats, [teams, replicas] sizes."""
    passes = -(-batch.max(axis=1) // micro_batch)
    size, larger = np.divmod(batch, np.maximum(passes, 1)[:, None])
    start = np.zeros_like(passes)
    while (start < passes).any():
        big = larger > start[:, None]
        stop = np.where(big, larger, passes[:, None]).min(axis=1)
        yield stop - start, size + big
        start = stop
