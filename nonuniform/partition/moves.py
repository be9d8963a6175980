"""Copies of units from rank to rank: the difference of two placements, and the folds of gradient sync."""

from typing import NamedTuple

import numpy as np

from nonuniform.partition.layout import Ints, Mask, Placement


class Moves(NamedTuple):
    """Unit `units[i]` goes from rank `sources[i]` to rank `destinations[i]`."""

    units: Ints
    sources: Ints
    destinations: Ints

    def select(self, which: Mask | slice) -> "Moves":
        return Moves(self.units[which], self.sources[which], self.destinations[which])

    def reverse(self) -> "Moves":
        return Moves(self.units, self.destinations, self.sources)

    def heaviest(self) -> int:
        """The most units that one rank sends, or receives."""
        return int(max(np.bincount(ranks, minlength=1).max() for ranks in (self.sources, self.destinations)))


def pick(candidates: Mask, turn: Ints) -> Ints:
    """For each row of `candidates` [n, world], its `turn`th true column, counting round."""
    nth = turn % candidates.sum(axis=1)
    return (candidates.cumsum(axis=1) > nth[:, None]).argmax(axis=1)


def one_holder(placement: Placement, offset: int = 0) -> Placement:
    """One holder for each unit, taking turns: the one that counts it in a norm, or writes it to a file."""
    chosen = pick(placement, np.arange(len(placement)) + offset)
    return chosen[:, None] == np.arange(placement.shape[1])


def moves_between(have: Placement, want: Placement) -> Moves:
    """What must be sent for `want` to be true. The holders of a unit take turns as its source."""
    units, destinations = np.nonzero(want & ~have)
    return Moves(units, pick(have[units], units + destinations), destinations)


def sync_homes(holders: Placement, members: Mask, width: int, workers: Placement | None = None) -> tuple[Ints, Moves]:
    """The slot whose all-reduce sums each unit's gradient, and the folds into it from other holders.

    The ranks with equal `rank % width` form a slot. A unit with one holder needs no sum: its home is -1.
    Only `workers`, by default all holders, have a gradient to fold, so a slot that has more of them is preferred.
    """
    count, world = holders.shape
    in_slot = holders.reshape(count, -1, width).sum(axis=1)
    working = in_slot if workers is None else workers.reshape(count, -1, width).sum(axis=1)
    slot_sizes = members.reshape(-1, width).sum(axis=0)
    # The most holders means the fewest folds; then the smallest slot means the fewest zeros.
    merit = (in_slot * (world + 1) + working) * (world + 1) - slot_sizes
    homes = np.where(in_slot.sum(axis=1) > 1, merit.argmax(axis=1), -1)
    at_home = np.arange(world) % width == homes[:, None]
    return homes, moves_between(holders & at_home, holders & (homes >= 0)[:, None]).reverse()
