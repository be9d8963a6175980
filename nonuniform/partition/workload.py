"""From a running job's plan to its `Times` and its `Shares`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from nonuniform.partition.cutting import Cutting, Keys, price_cutting
from nonuniform.partition.hardware import Hardware
from nonuniform.partition.layout import Floats, Ints, Layout, Mask, Scope
from nonuniform.partition.leftovers import SHARING_BLOCKS, head_shares
from nonuniform.partition.loans import cut_into_runs
from nonuniform.partition.placement import Placement
from nonuniform.partition.plan import Plan
from nonuniform.partition.planner import Placements, Planner
from nonuniform.partition.share_planner import Rules, needed_speed, plan_shares
from nonuniform.partition.shares import Shares
from nonuniform.partition.stages import chunk_stages
from nonuniform.partition.timing import Overheads, Times, inverse
from nonuniform.partition.units import UnitSet

_PRODUCTS, _CROSSINGS = 3, 2
"""Backward has two products for each of forward's, and each of them sends tokens out and back."""


class Work(NamedTuple):
    """What one unit of a set does in forward."""

    multiply_adds: float
    """For each token of the group, on average."""
    kind: Literal["attention", "dense", "experts", "other"] = "other"
    keys: Keys | None = None
    """Of the whole layer, if these are its query heads."""


@dataclass(frozen=True)
class Workload:
    sets: Mapping[str, Work]
    """By the name of the set. Those that have no products are left out."""
    seq_len: int | None = None
    """None if it is not known. Then only the groups' relative speeds are, and nothing is lent or pooled."""
    hidden_size: int = 0
    value_bytes: int = 0
    may_pool: bool = True
    """Whether all layers can take tokens that begin inside a sequence."""


@dataclass(frozen=True)
class SharePlanner:
    """The facts that stay fixed during a job, and the pure function from its plan to its `Shares`."""

    planner: Planner
    workload: Workload
    hardware: Hardware
    dp: int
    """The replicas that the job starts with."""
    lend: Literal["auto"] | bool
    equal_passes: bool

    def shares(self, plan: Plan, samples: int, micro_batch: int, elastic: bool, gain: Floats | None = None) -> Shares:
        """The division of a step of `samples`. `gain` [teams, stages, replicas] is the speed that boost has bought."""
        layout = plan.layout
        kinds = {work.kind for work in self.workload.sets.values()}
        rules = Rules(
            samples,
            micro_batch,
            self.dp,
            self.healthy,
            elastic,
            lend=self.workload.seq_len is not None and self.lend,
            dense="dense" in kinds,
            experts="experts" in kinds,
            pools=self.workload.may_pool and layout.degree(Scope.ATTENTION) == 1,
            fetch_keys=self._cutting.fetch_keys,
            equal_passes=self.equal_passes,
        )
        times = self.times(plan)
        damaged = (by_team(layout, plan.speeds) != 1).any(axis=(1, 2, 3))
        shares = plan_shares(times if gain is None else times.faster(gain), rules, damaged)
        return replace(shares, seq_len=self.workload.seq_len, lends_for=self.lends_for(shares.stride))

    def lends_for(self, stride: float) -> dict[str, int]:
        """As in `Shares`."""
        alike = ([units.name for units in sets] for sets in self._alike)
        return {name: count for names in alike for name, count in cut_into_runs(names, stride).items()}

    def needed_speed(self, plan: Plan) -> Floats:
        """[teams, stages, replicas]: what boost would have to make up for. A straggler's reason is its own."""
        return needed_speed(self.times(replace(plan, speeds=np.ceil(plan.speeds))), self.healthy)

    def times(self, plan: Plan) -> Times:
        """Only the damaged teams are priced. The others are like `healthy`."""
        speeds = by_team(plan.layout, plan.speeds)
        damaged = (speeds != 1).any(axis=(1, 2, 3))
        if not damaged.any():
            return _spread(self.healthy, np.zeros(len(damaged), np.int64))
        teams = np.union1d(np.flatnonzero(damaged), damaged.argmin())
        index = np.where(damaged, teams.searchsorted(np.arange(len(damaged))), teams.searchsorted(damaged.argmin()))
        return _spread(self._times(plan.speeds, plan.computing, teams), index)

    @cached_property
    def healthy(self) -> Times:
        """Of one team."""
        return self._times(np.ones(self.planner.layout.world), self.planner.home, np.zeros(1, np.int64))

    def _times(self, all_speeds: Floats, computing: Placements, teams: Ints) -> Times:
        layout, workload, hardware = self.planner.layout, self.workload, self.hardware
        ranks = by_team(layout, np.arange(layout.world))[teams]
        speeds = all_speeds[ranks]
        runs = chunk_stages(layout, all_speeds)[teams][:, None] == np.arange(layout.pp)[:, None]
        tokens = workload.seq_len or 1
        unit = _PRODUCTS * 2 * tokens / hardware.flops
        # A model without any product still takes time, which falls with its ranks' speeds.
        seconds = {"other": unit * inverse(speeds.sum(axis=3))}
        seconds |= {kind: np.zeros(speeds.shape[:3]) for kind in ("attention", "dense")}
        experts, fixed, reread, loans, attentions = np.zeros((5, *speeds.shape[:2]))
        working = speeds > 0
        computes = np.zeros(speeds.shape, bool)
        known: dict[tuple[bytes, ...], tuple[Floats, Mask, Floats, Mask]] = {}  # Most layers are placed alike.

        for block in self._blocks:
            first, works = block[0], [workload.sets[units.name] for units in block]
            kind, here = works[0].kind, runs[..., first.chunks[-1]]
            whole = np.array([units.count * work.multiply_adds for units, work in zip(block, works, strict=True)])
            if first.scope is Scope.RANK:
                seconds["other"] += here[..., None] * whole.sum() * unit * inverse(speeds.sum(axis=3))
                continue
            key = (whole.tobytes(), here.tobytes(), *(computing[units.name].key for units in block))
            if key not in known:
                counts = np.array([computing[units.name].sum(axis=0)[ranks] for units in block], float)
                counts *= here[..., None, None]
                used, width = counts.any(axis=0), min(layout.scopes[first.scope].width, layout.tp)
                held = sum(own * units.weight_bytes for own, units in zip(counts, block, strict=True))
                sharing = np.zeros(speeds.shape[:2], bool)
                if kind == "attention":
                    groups = _divide_shared(counts, block, computing[first.name], ranks, speeds)
                    groups.reshape(*sharing.shape, -1).any(axis=2, out=sharing)
                loads = sum(own * work.multiply_adds for own, work in zip(counts, works, strict=True))
                slowest = _slowest(np.asarray(loads), speeds, width)
                known[key] = slowest, np.asarray(used), np.max(held, axis=(2, 3)), sharing
            multiply_adds, used, weights, sharing = known[key]
            computes |= used
            if first.scope is Scope.GROUP:
                experts += here * whole.sum() * unit * inverse(speeds.sum(axis=(2, 3)))
            else:
                seconds[kind] += multiply_adds * unit

            holders = layout.scopes[first.scope].width
            cost = here * (_PRODUCTS * weights / hardware.memory_bandwidth + hardware.block_overhead)
            fixed += cost
            if kind == "attention":
                exchanges = _CROSSINGS * hardware.collective("all_to_all", holders).latency
                fixed += sharing * (SHARING_BLOCKS * hardware.block_overhead + exchanges)
            if kind == "experts" or (kind == "dense" and layout.team_size == 1):
                collective = hardware.collective("all_to_all" if kind == "experts" else "all_gather", holders)
                reread += cost + here * 2 * _CROSSINGS * collective.latency
                loans += here
            attentions += here * (kind == "attention")

        across, cutting = hardware.links["across", "all_to_all"], self._cutting
        attentions /= max(sum(work.kind == "attention" for work in workload.sets.values()), 1)
        overheads = Overheads(
            reread=reread,
            latency=loans * 2 * _CROSSINGS * across.latency,
            wire=loans * 2 * _CROSSINGS * tokens * workload.hidden_size * workload.value_bytes / across.bandwidth,
            exchange=attentions * (cutting.redone + cutting.traffic),
            scores=attentions * cutting.scores,
        )
        lanes = working.reshape(*speeds.shape[:3], -1, layout.degree(Scope.ATTENTION)).any(axis=4).sum(axis=3)
        layers = np.ones(speeds.shape[:2], np.int64)
        for sets in self._alike:
            layers = np.maximum(layers, runs[..., sets[0].chunks[-1]] * len(sets))
        alone = layout.team_size == 1
        return Times(
            attention=seconds["attention"],
            kept=seconds["other"] + seconds["dense"] * (not alone),
            lendable=experts + seconds["dense"][..., 0] * alone,
            fixed=fixed,
            ranks=working.sum(axis=3),
            settled=working.any(axis=(2, 3)).all(axis=1) & ~(computes & ~working).any(axis=(1, 2, 3)),
            lanes=np.maximum(lanes, 1),
            overheads=overheads,
            interleave=layout.interleave,
            layers=layers,
        )

    @cached_property
    def _cutting(self) -> Cutting:
        """Of the whole model."""
        workload, ranks = self.workload, self.planner.layout.ep
        layers = [(1, work.keys) for work in workload.sets.values() if work.keys is not None]
        return price_cutting(layers, self.hardware, ranks, workload.seq_len or 1, workload.value_bytes, forwards=1)

    @cached_property
    def _alike(self) -> list[list[UnitSet]]:
        """The sets whose tokens can be lent, in lists of those that have the same chunks and the same work."""
        kinds = ("dense", "experts") if self.planner.layout.team_size == 1 else ("experts",)
        alike = defaultdict(list)
        for units, *_ in self._blocks:
            if (work := self.workload.sets[units.name]).kind in kinds:
                alike[units.chunks, units.count, work].append(units)
        return list(alike.values())

    @cached_property
    def _blocks(self) -> list[list[UnitSet]]:
        """Each set that has products, with those that follow it. They lie between the same two collectives."""
        blocks: dict[str, list[UnitSet]] = {}
        for units in (units for units in self.planner.sets if units.name in self.workload.sets):
            blocks.setdefault(units.follows if units.follows in blocks else units.name, []).append(units)
        return list(blocks.values())


def head_work(computing: Mask, speeds: Floats, key_heads: int) -> Floats:
    """[2, ranks]: how many query heads' and key heads' work each rank has, from who is `computing` [heads, ranks]."""
    shares = head_shares(computing, speeds)
    return np.array([shares.sum(axis=0), shares.reshape(key_heads, -1, len(speeds)).max(axis=1).sum(axis=0)])


def _divide_shared(counts: Floats, block: list[UnitSet], heads: Placement, ranks: Ints, speeds: Floats) -> Mask:
    """In `counts` [sets, *ranks.shape], let a head that several ranks share count for each by its share.

    Returns which of attention's groups share heads.
    """
    width = heads.groups.width
    counts, ranks, speeds = counts.reshape(len(block), -1, width), ranks.reshape(-1, width), speeds.reshape(-1, width)
    shares_heads = counts[0].sum(axis=1) > block[0].count
    sharing = np.flatnonzero(shares_heads)
    known: dict[bytes, Floats] = {}
    for group, computing in zip(sharing, heads.of_groups(heads.groups.group_of[ranks[sharing, 0]]), strict=True):
        if (key := computing.tobytes() + speeds[group].tobytes()) not in known:
            known[key] = head_work(computing, speeds[group], block[-1].count)
        counts[:, group] = known[key][np.minimum(np.arange(len(block)), 1)]
    return shares_heads


def _slowest(loads: Floats, speeds: Floats, width: int) -> Floats:
    """[teams, stages, replicas]: for each token of a replica, the most that one of its ranks has to do for its speed.

    Args:
        loads: [teams, stages, replicas, tp]: each rank's work for a token of its group.
        speeds: Likewise.
        width: The ranks of a group. A replica's groups share its tokens by their speeds.
    """
    shape = (*speeds.shape[:3], -1, width)
    # A rank that is leaving takes no tokens, but computes with the units that have yet to move.
    slowest = (loads / np.where(speeds > 0, speeds, 1)).reshape(shape).max(axis=4)
    return (slowest * speeds.reshape(shape).sum(axis=4)).max(axis=3) * inverse(speeds.sum(axis=3))


def by_team(layout: Layout, values: np.ndarray) -> np.ndarray:
    """[world] -> [teams, stages, replicas, tp]"""
    return layout.by_stage(values).reshape(layout.pp, layout.teams, layout.team_size, layout.tp).swapaxes(0, 1)


def _spread(times: Times, index: Ints) -> Times:
    """Team i has the figures of team `index[i]`."""
    arrays = {name: getattr(times, name)[index] for name in _BY_TEAM}
    return replace(times, overheads=Overheads(*(np.asarray(each)[index] for each in times.overheads)), **arrays)


_BY_TEAM = ("attention", "kept", "lendable", "fixed", "ranks", "settled", "lanes", "layers")
