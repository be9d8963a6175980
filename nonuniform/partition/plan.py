"""Who does what in one step, and the way from a committed plan towards a target."""

import hashlib
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Layout, Mask, Scope
from nonuniform.partition.pieces import is_pieces
from nonuniform.partition.placement import Placement, combine, ranks_in
from nonuniform.partition.planner import Placements, Planner, Target
from nonuniform.partition.stages import chunk_stages, whole_replicas, working_ranks
from nonuniform.partition.units import UnitSet, follow


@dataclass(frozen=True, eq=False)
class Plan:
    """Who does what in one step. A rank that computes with a unit, or owns it, also holds it."""

    layout: Layout
    speeds: Floats
    """[world]: each rank's weight when tokens are shared out; 0 takes none."""
    computing: Placements
    """Who computes with each unit."""
    holders: Placements
    """Who has its weights and gets its gradient: those ranks, and the ones that it is moving to or from."""
    owners: Placements
    """Who has its optimizer state and updates it: all holders, unless the optimizer is sharded."""

    # The released name and form.
    workers = property(lambda self: {name: np.asarray(ranks) for name, ranks in self.computing.items()})

    def __post_init__(self) -> None:
        # Otherwise a group that once differed would stay listed for ever.
        for role in ("computing", "holders", "owners"):
            trimmed = {name: placement.trimmed() for name, placement in getattr(self, role).items()}
            object.__setattr__(self, role, trimmed)

    @classmethod
    def settled(cls, planner: Planner, target: Target) -> "Plan":
        """The plan of a job that has reached `target`."""
        placed = target.placements
        owners = {s.name: planner.owners(i, placed[s.name], placed[s.name]) for i, s in enumerate(planner.sets)}
        pieces = planner.sharding.owners(placed)
        return cls(planner.layout, target.speeds, {**placed, **pieces}, {**placed, **pieces}, owners | pieces)

    @cached_property
    def digest(self) -> int:
        """48 bits that are equal for equal plans."""
        hashed = hashlib.blake2b(self.layout.digest + self.speeds.tobytes(), digest_size=6)
        for placements in (self.computing, self.holders, self.owners):
            for placement in placements.values():
                hashed.update(placement.key)
        return int.from_bytes(hashed.digest())

    @cached_property
    def stages(self) -> Ints:
        """[teams, chunks]: the stage that runs each chunk."""
        return chunk_stages(self.layout, self.speeds)

    def chunks_of(self, rank: int) -> tuple[int, ...]:
        """The chunks that the stage of `rank` runs."""
        return tuple(np.flatnonzero(self.stages[self.layout.team[rank]] == self.layout.stage[rank]).tolist())

    def lost(self, fetched: Container[str] = ()) -> dict[str, list[int]]:
        """The units that nobody owns. The `fetched` sets have no state to lose, since that is in FSDP's pieces."""
        missing = {name: np.flatnonzero(~owners.any(axis=1)).tolist() for name, owners in self.owners.items()}
        return {name: units for name, units in missing.items() if units and name not in fetched}

    def only(self, ranks: Mask) -> "Plan":
        """What is left of this plan on `ranks` [world]."""
        kept = {groups: Placement.of(groups, ranks[None]) for groups in self.layout.scopes.values()}
        computing, holders, owners = (
            {name: placement & kept[placement.groups] for name, placement in placements.items()}
            for placements in (self.computing, self.holders, self.owners)
        )
        return Plan(self.layout, self.speeds * ranks, computing, holders, owners)

    def within(self, later: "Plan") -> "Plan":
        """What is left of this plan once the ranks have made way for a `later` one that has not committed."""
        holders = {name: held & later.holders[name] for name, held in self.holders.items()}
        owners = {name: owned & later.owners[name] for name, owned in self.owners.items()}
        computing = {name: ranks & holders[name] for name, ranks in later.computing.items()}
        return Plan(self.layout, np.where(self.speeds > 0, self.speeds, later.speeds), computing, holders, owners)

    def computes_like(self, other: "Plan") -> bool:
        own = (name for name in self.computing if not is_pieces(name))
        same_ranks = all(self.computing[name].key == other.computing[name].key for name in own)
        return same_ranks and np.array_equal(self.speeds, other.speeds)

    def uses(self, rank: int) -> bool:
        return any(holders[:, rank].any() for holders in self.holders.values())


def next_plan(planner: Planner, committed: Plan, target: Target, budget: float | None) -> Plan:
    """One step from `committed`, which has the live ranks only, towards `target`.

    Units that no rank of their group computes with move at once. The others arrive behind the step, at most `budget`
    bytes per rank, and are computed with there in a later step. With no budget, everything moves at once.
    """
    final_owners = Plan.settled(planner, target).owners
    if fetched := {name: target.placements[name] for name in planner.sharding.fetched}:
        # Any rank can fetch these, so it is as if they had arrived.
        committed = replace(committed, holders={**committed.holders, **fetched}, owners={**committed.owners, **fetched})
    if budget is None:
        speeds = target.speeds
        computing = arriving = target.placements
    else:
        speeds, computing = _work(planner, committed, target)
        arriving = _arrivals(planner, committed, target, final_owners, computing, budget)

    holders, owners = {}, {}
    for index, units in enumerate(planner.sets):
        name = units.name
        if name in fetched:
            holders[name] = owners[name] = computing[name]
            continue
        held, owned, goal = committed.holders[name], committed.owners[name], target.placements[name]
        staying = held & goal
        holding = computing[name] | arriving[name] | staying
        if staying.key != held.key:
            # A source lets go only once enough of the target's holders have committed the unit.
            holding |= held & ~goal & _short_of_copies(units, staying, goal)[:, None]
        owning = holding
        if planner.shard_optimizer:
            # Owners stay until all their successors have committed the state. Lost ones are replaced at once.
            final = final_owners[name]
            owning = final & (owned | arriving[name]) | owned & (final & ~owned).any(axis=1)[:, None]
            short = owned.sum(axis=1) < final.sum(axis=1)
            if short.any():
                owning |= planner.owners(index, holding, goal) & short[:, None]
            holding |= owning
        holders[name], owners[name] = holding, owning
    serving, pieces = planner.sharding.next(committed.owners, target.placements, computing, budget)
    return Plan(planner.layout, speeds, {**computing, **serving}, holders | pieces, owners | pieces)


def _work(planner: Planner, committed: Plan, target: Target) -> tuple[Floats, Placements]:
    """The step's speeds, and who computes. A newcomer takes no part until it has its units, unless it is needed."""
    world, wanted = planner.layout.world, target.speeds > 0
    lacking = ranks_in((goal & ~committed.holders[name] for name, goal in target.placements.items()), world)
    ready = wanted & ((committed.speeds > 0) | ~lacking)
    unchanged, hurried = _changes_of_stage(planner, committed, target, ready, lacking)
    speeds = np.where(unchanged, committed.speeds, target.speeds * (ready | hurried))
    if not speeds.any():
        speeds, unchanged = target.speeds, np.zeros(world, bool)
    computing = _computing(planner, committed, target, speeds, unchanged)
    if (ranks_in(computing.values(), world) & wanted & (speeds == 0) & ~unchanged).any():
        speeds = np.where(unchanged, speeds, target.speeds)  # The step waits for the newcomers' weights.
        computing = _computing(planner, committed, target, speeds, unchanged)
    return speeds, computing


def _changes_of_stage(
    planner: Planner, committed: Plan, target: Target, ready: Mask, lacking: Mask
) -> tuple[Mask, Mask]:
    """The ranks of the teams that go on as they are, and of those that take the target's speeds at once. Both [world].

    The speeds decide which stage runs a chunk, so a team's chunks change stages in one step. Until the weights are
    there for that, it goes on as it is. If a failure has made that impossible, the step waits for them.
    """
    layout = planner.layout
    if layout.pp == 1:
        return np.zeros(layout.world, bool), np.zeros(layout.world, bool)
    before, after, if_ready = (
        _arrangement(layout, s) for s in (committed.speeds, target.speeds, target.speeds * ready)
    )
    too_early = (if_ready != after).any(axis=1)
    moving = (before != after).any(axis=1) & layout.by_team(lacking).any(axis=(1, 2))
    unchanged = (too_early | moving) & (after >= 0).all(axis=1)
    if unchanged.any():
        unchanged &= _can_go_on(planner, committed)
    return unchanged[layout.team], too_early[layout.team]


def _arrangement(layout: Layout, speeds: Floats) -> Ints:
    """[teams, chunks]: as `chunk_stages`, but -1 for a team that can take no samples."""
    return np.where(whole_replicas(layout, speeds).any(axis=1, keepdims=True), chunk_stages(layout, speeds), -1)


def _can_go_on(planner: Planner, plan: Plan) -> Mask:
    """[teams]: those that are idle, or can take samples and compute with every unit that they need."""
    layout, working = planner.layout, working_ranks(planner.layout, plan.speeds)
    gaps = (
        combine(_has_gaps, plan.computing[units.name], working(units.scope, units.chunks))
        for units in planner.sets
        if units.follows is None and units.scope is not Scope.RANK
    )
    damaged = np.any(layout.by_team(ranks_in(gaps, layout.world)), axis=(1, 2))
    idle = ~np.any(layout.by_team(plan.speeds), axis=(1, 2))
    return ~damaged & (np.any(whole_replicas(layout, plan.speeds), axis=1) | idle)


def _has_gaps(computing: Mask, working: Mask) -> Mask:
    """[groups, 1, width]: the `working` ranks of the groups that lack a unit."""
    return working & ~np.all(np.any(computing, axis=2), axis=1)[:, None, None]


def _computing(planner: Planner, committed: Plan, target: Target, speeds: Floats, unchanged: Mask) -> Placements:
    """Each unit stays where it is computed with until the target's ranks are ready for it, or it is nowhere.

    On the `unchanged` ranks it stays in any case.
    """
    layout, usable = planner.layout, _usable(planner, committed)
    ready = working_ranks(layout, speeds)
    kept = cache(lambda groups: Placement.of(groups, unchanged[None]))
    computing: dict[str, Placement] = {}
    for units in planner.sets:
        name = units.name
        if units.follows is not None:
            computing[name] = follow(computing[units.follows], units.count)
        elif units.scope is not Scope.RANK:
            present, goal = committed.computing[name], target.placements[name]
            if unchanged.any():
                goal = combine(np.where, kept(goal.groups), present, goal)
            computing[name] = combine(_stay_or_move, present, goal, usable[name], ready(units.scope, units.chunks))
    busy = working_ranks(layout, speeds, others=ranks_in(computing.values(), layout.world))
    return {
        units.name: computing.get(units.name)
        or combine(partial(np.repeat, repeats=units.count, axis=1), busy(Scope.RANK, units.chunks))
        for units in planner.sets
    }


def _stay_or_move(present: Mask, goal: Mask, usable: Mask, ready: Mask) -> Mask:
    """All are [groups, units, width], except that `ready` has one row for all units."""
    stay = (goal & ~(usable & ready)).any(axis=2, keepdims=True) & present.any(axis=2, keepdims=True)
    return np.where(stay, present, goal) & ready.any(axis=2, keepdims=True)


def _usable(planner: Planner, committed: Plan) -> Placements:
    """Where each unit is held together with those that follow it, as a query head needs its key head."""
    usable = dict(committed.holders)
    for follower in planner.sets:
        if (name := follower.follows) is not None:
            to_each = partial(np.repeat, repeats=len(usable[name]) // follower.count, axis=1)
            usable[name] &= combine(to_each, committed.holders[follower.name])
    return usable


def _arrivals(
    planner: Planner, committed: Plan, target: Target, final_owners: Placements, computing: Placements, budget: float
) -> Placements:
    """The units, or their state for `final_owners`, that move behind this step: lost redundancy first."""
    arriving = {name: combine(np.zeros_like, goal) for name, goal in target.placements.items()}
    staying = {scope: Placement.of(groups, target.speeds[None] > 0) for scope, groups in planner.layout.scopes.items()}
    waiting = []
    # A unit that has arrived needs its gradient in each step, and backward hides the last layers' best.
    for units in reversed(planner.sets):
        held, goal = committed.holders[units.name], target.placements[units.name]
        if held.key == goal.key and not planner.shard_optimizer:
            continue  # The usual case.
        stateless = final_owners[units.name] & held & ~committed.owners[units.name]
        if (missing := goal & ~held & ~computing[units.name] | stateless).any():
            waiting.append((units, missing, _short_of_copies(units, held & staying[units.scope], goal)))
    spent = np.zeros(planner.layout.world)
    for redundancy in (True, False):
        complete = True
        for units, missing, exposed in waiting:
            if not (due := missing & (exposed == redundancy)[:, None]).any():
                continue
            # A rank's first unit always fits, or a unit larger than the budget would never move.
            room = np.maximum(np.floor((budget - spent) / max(units.bytes, 1e-9)), spent == 0)
            fits = due.first(room)
            arriving[units.name] |= fits
            spent += fits.sum(axis=0) * units.bytes
            complete &= not (due & ~fits).any()
        if not complete:
            break
    return arriving


def _short_of_copies(units: UnitSet, have: Placement, goal: Placement) -> Mask:
    """[units]: true where `have` is in fewer failure domains than the set needs and `goal` offers."""
    return have.domain_counts(units.copies) < goal.domain_counts(units.copies)
