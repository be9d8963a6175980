"""The layout of one step, and the way from a committed one towards a target."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nonuniform.partition.layout import Floats, Mask, Placement, Scope
from nonuniform.partition.planner import Placements, Planner, Target
from nonuniform.partition.units import UnitSet, follow


@dataclass(frozen=True, eq=False)
class Plan:
    """Who does what in one step. Workers and owners are always holders too."""

    speeds: Floats
    """[world]: each rank's weight when tokens are shared out; 0 takes none."""
    workers: Placements
    """Who computes with each unit."""
    holders: Placements
    """Who has its weights and gets its gradient: the workers, and ranks that it is moving to or from."""
    owners: Placements
    """Who has its optimizer state and updates it: all holders, unless the optimizer is sharded."""

    @classmethod
    def settled(cls, planner: Planner, target: Target) -> "Plan":
        """The plan of a job that has reached `target`."""
        placed = target.placements
        owners = {s.name: planner.owners(i, placed[s.name], placed[s.name]) for i, s in enumerate(planner.sets)}
        return cls(target.speeds, placed, placed, owners)

    @cached_property
    def digest(self) -> int:
        """Equal for equal plans; small enough to travel in any integer or float64 message."""
        hashed = hashlib.blake2b(self.speeds.tobytes(), digest_size=6)
        for placements in (self.workers, self.holders, self.owners):
            for placement in placements.values():
                hashed.update(np.packbits(placement).tobytes())
        return int.from_bytes(hashed.digest())

    def lost(self) -> dict[str, list[int]]:
        """The units that nobody owns."""
        missing = {name: np.flatnonzero(~owners.any(axis=1)).tolist() for name, owners in self.owners.items()}
        return {name: units for name, units in missing.items() if units}

    def within(self, later: "Plan") -> "Plan":
        """What is left of this plan once the ranks have made way for a `later` one that has not committed."""
        holders = {name: held & later.holders[name] for name, held in self.holders.items()}
        owners = {name: owned & later.owners[name] for name, owned in self.owners.items()}
        workers = {name: working & holders[name] for name, working in later.workers.items()}
        return Plan(np.where(self.speeds > 0, self.speeds, later.speeds), workers, holders, owners)

    def computes_like(self, other: "Plan") -> bool:
        same_workers = all(np.array_equal(working, other.workers[name]) for name, working in self.workers.items())
        return same_workers and np.array_equal(self.speeds, other.speeds)

    def uses(self, rank: int) -> bool:
        return any(holders[:, rank].any() for holders in self.holders.values())


def next_plan(planner: Planner, committed: Plan, target: Target, budget: float | None) -> Plan:
    """One step from `committed`, which has the live ranks only, towards `target`.

    Units that have lost their worker move at once. The others arrive behind the step, at most
    `budget` bytes per rank, and change worker in a later one. With no budget, all moves at once.
    """
    wanted = target.speeds > 0
    heirs = Plan.settled(planner, target).owners
    if budget is None:
        ready, workers = wanted, target.placements
        arriving = target.placements
    else:
        lacking = np.any([(p & ~committed.holders[name]).any(axis=0) for name, p in target.placements.items()], 0)
        ready = wanted & ((committed.speeds > 0) | ~lacking)
        workers = _workers(planner, committed, target, ready)
        if not ready.any() or any(placement[:, wanted & ~ready].any() for placement in workers.values()):
            ready = wanted  # A newcomer is needed before it has caught up, so it waits for its weights.
            workers = _workers(planner, committed, target, ready)
        arriving = _arrivals(planner, committed, target, heirs, workers, budget)

    holders, owners = {}, {}
    for index, units in enumerate(planner.sets):
        name = units.name
        held, owned, goal = committed.holders[name], committed.owners[name], target.placements[name]
        # A source lets go only once enough of the target's holders have committed the unit.
        needed = _short_of_copies(planner, units, held & goal, goal)[:, None]
        holding = workers[name] | arriving[name] | (held & (goal | needed))
        owning = holding
        if planner.shard_optimizer:
            # Owners stay until all their heirs have committed the state. Lost ones are replaced at once.
            heir = heirs[name]
            owning = heir & (owned | arriving[name]) | owned & (heir & ~owned).any(axis=1, keepdims=True)
            short = owned.sum(axis=1) < heir.sum(axis=1)
            if short.any():
                owning |= planner.owners(index, holding, goal) & short[:, None]
        holders[name], owners[name] = holding | owning, owning
    return Plan(target.speeds * ready, workers, holders, owners)


def _workers(planner: Planner, committed: Plan, target: Target, ready: Mask) -> Placements:
    """Each unit stays with its present workers until the target's are ready for it, or it has none."""
    workers: dict[str, Placement] = {}
    busy = ready
    for units in planner.sets:
        if units.leader is not None:
            workers[units.name] = follow(workers[units.leader], units.count)
        elif units.scope is not Scope.RANK:
            shape = (units.count, -1, planner.topology.width(units.scope))
            goal = target.placements[units.name].reshape(shape)
            present = committed.workers[units.name].reshape(shape)
            arrived = (_usable(planner, committed, units) & ready).reshape(shape)
            stay = (goal & ~arrived).any(axis=2, keepdims=True) & present.any(axis=2, keepdims=True)
            running = ready.reshape(shape[1:]).any(axis=1, keepdims=True)
            workers[units.name] = (np.where(stay, present, goal) & running).reshape(units.count, -1)
            busy = busy | workers[units.name].any(axis=0)
    return {s.name: np.tile(busy, (s.count, 1)) if s.name not in workers else workers[s.name] for s in planner.sets}


def _usable(planner: Planner, committed: Plan, units: UnitSet) -> Placement:
    """Where each unit is held together with its followers, as a query head needs its key head."""
    usable = committed.holders[units.name]
    for follower in planner.sets:
        if follower.leader == units.name:
            usable = usable & committed.holders[follower.name].repeat(units.count // follower.count, axis=0)
    return usable


def _arrivals(
    planner: Planner, committed: Plan, target: Target, heirs: Placements, workers: Placements, budget: float
) -> Placements:
    """The units, or their state for `heirs`, that move behind this step: lost redundancy first."""
    arriving = {name: np.zeros_like(goal) for name, goal in target.placements.items()}
    spent = np.zeros(planner.topology.world)
    waiting = []
    # A unit that has arrived needs its gradient in each step, and backward hides the last layers' best.
    for units in reversed(planner.sets):
        held, goal = committed.holders[units.name], target.placements[units.name]
        stateless = heirs[units.name] & held & ~committed.owners[units.name]
        if (missing := goal & ~held & ~workers[units.name] | stateless).any():
            waiting.append((units, missing, _short_of_copies(planner, units, held & (target.speeds > 0), goal)))
    for redundancy in (True, False):
        complete = True
        for units, missing, exposed in waiting:
            due = missing & (exposed == redundancy)[:, None]
            cost = spent + due.cumsum(axis=0) * units.bytes
            # A rank's first unit always fits, or a unit larger than the budget would never move.
            fits = due & ((cost <= budget) | (cost == units.bytes))
            arriving[units.name] |= fits
            spent += fits.sum(axis=0) * units.bytes
            complete &= bool((fits == due).all())
        if not complete:
            break
    return arriving


def _short_of_copies(planner: Planner, units: UnitSet, have: Placement, goal: Placement) -> Mask:
    """[units]: true where `have` is in fewer failure domains than the set needs and `goal` offers."""
    counts = planner.topology.domain_counts
    return counts(have) < np.minimum(counts(goal), units.copies)
