"""Copies of units from rank to rank: the difference of two placements, and the folds of gradient sync."""

from typing import NamedTuple

import numpy as np

from nonuniform.partition.layout import Ints, Mask
from nonuniform.partition.placement import Placement, nth_column


class Moves(NamedTuple):
    """Unit `units[i]` goes from rank `sources[i]` to rank `destinations[i]`."""

    units: Ints
    sources: Ints
    destinations: Ints

    def select(self, which: Mask | slice) -> "Moves":
        return Moves(self.units[which], self.sources[which], self.destinations[which])

    def reverse(self) -> "Moves":
        return Moves(self.units, self.destinations, self.sources)

    def both_ways(self) -> "Moves":
        return Moves(*map(np.concatenate, zip(self, self.reverse(), strict=True)))

    def heaviest(self) -> int:
        """The most units that one rank sends, or receives."""
        return int(max(np.bincount(ranks, minlength=1).max() for ranks in (self.sources, self.destinations)))


def one_holder(placement: Placement, offset: int = 0) -> Ints:
    """[units]: one rank for each unit, taking turns. It writes the unit to a file, for example."""
    units = np.arange(len(placement))
    return placement.pick(units, units + offset)


def moves_between(have: Placement, want: Placement) -> Moves:
    """What must be sent for `want` to be true.

    A unit comes from the destination's own group if that has it. Otherwise its holders take turns as the source.
    """
    units, destinations = (want & ~have).entries()
    if not len(units):
        return Moves(units, destinations, destinations)
    turns = units + destinations
    neighbours = have.groups.ranks[have.groups.group_of[destinations]]
    nearby = have[units[:, None], neighbours]
    choices = nearby.sum(axis=1)
    sources = np.empty_like(destinations)
    if len(local := choices.nonzero()[0]):
        sources[local] = neighbours[local, nth_column(nearby, local, turns[local] % choices[local])]
    if (remote := choices == 0).any():
        sources[remote] = have.pick(units[remote], turns[remote])
    return Moves(units, sources, destinations)


def dp_group_sizes(placement: Placement, members: Mask) -> Ints:
    """[stages * width]: how many of the `members` [world] each DP group of the placement's scope has."""
    groups = placement.groups
    return np.bincount(groups.dp_group_of[members], minlength=groups.stages * groups.width)


def sync_homes(holders: Placement, members: Mask, computing: Placement | None = None) -> tuple[Ints, Moves]:
    """The DP group that sums each unit's gradient, and the folds into it from holders in other slots or stages.

    `members` [world] has the live ranks. A unit with one holder needs no sum: its home is -1. Only the `computing`
    ranks, by default all holders, have a gradient to fold, so a slot that has more of them is preferred.
    """
    groups, world = holders.groups, len(members)
    in_slot = holders.slot_counts()
    working = in_slot if computing is None else computing.slot_counts()
    slot_sizes = dp_group_sizes(holders, members)
    # The most holders means the fewest folds; then the smallest slot means the fewest zeros.
    merit = (in_slot * (world + 1) + working) * (world + 1) - slot_sizes
    homes = np.where(in_slot.sum(axis=1) > 1, merit.argmax(axis=1), -1)
    at_home = Placement.of_dp_groups(groups, homes)
    return homes, moves_between(holders & at_home, holders & (homes >= 0)[:, None]).reverse()
