"""How far a placement is from fitting its loads, and what each change to it would be worth."""

from typing import NamedTuple

import numpy as np

from moe.placement.token_split import most_tokens
from nonuniform.partition.layout import Floats, Ints, Mask

_SWEEPS = 8


class Overload(NamedTuple):
    """One entry for each copy, then one for an empty place on each rank, whose expert is -1."""

    experts: Ints
    ranks: Ints
    demand: Floats
    """The load that the expert's other holders have no room for."""
    room: Floats
    """What the rank could take in this copy's place. Negative if it is overloaded even so."""
    excess: Floats
    """[experts]: the load that all its holders together have no room for."""

    def taken(self, entries: Ints | slice, load: Floats) -> Floats:
        """[entries, n]: how much of each `load` [n] would fit in each entry's place."""
        return np.minimum(load, np.maximum(self.room[entries, None], 0))

    def carried(self) -> Floats:
        """[entries]: the load that would not fit without this copy."""
        return np.minimum(self.demand, np.maximum(self.room, 0))


def overflow(loads: Ints, holds: Mask, limits: Ints) -> Ints:
    """[n]: the load that cannot be split within `limits` [ranks], for each of `holds` [n, experts, ranks].

    Exact. The placements are solved side by side as one flow problem, which shares its overhead.
    """
    count, _, width = holds.shape
    rows, ranks = np.divmod(np.flatnonzero(holds), width)
    case, experts = np.divmod(rows, len(loads))
    ranks += case * width
    alone = np.bincount(rows)[rows] == 1
    room = np.tile(limits, count) - np.bincount(ranks, loads[experts] * alone, count * width).astype(np.int64)
    left = np.maximum(-room, 0).reshape(count, width).sum(axis=1)
    shared, links = np.unique(rows[~alone], return_inverse=True)
    if len(shared):
        supply = loads[shared % len(loads)]
        np.add.at(left, shared // len(loads), supply)
        np.subtract.at(left, case[~alone], most_tokens(supply, np.maximum(room, 0), links, ranks[~alone]))
    return left


def overload(loads: Ints, holds: Mask, limits: Ints) -> Overload:
    """Pass demand and room to and fro between experts and ranks.

    This tends to the exact values where the copies link ranks without cycles, and is a guide elsewhere.
    """
    width = len(limits)
    experts, ranks = np.divmod(np.flatnonzero(holds), width)
    # Starting from a best split keeps cycles from inventing room, or a lack of it.
    flow = most_tokens(loads, limits, experts, ranks)
    demand = flow + (loads - np.bincount(experts, flow, len(loads)))[experts]
    for _ in range(_SWEEPS):
        free = limits - np.bincount(ranks, demand, width)
        room = free[ranks] + demand
        usable = np.maximum(room, 0)
        excess = loads - np.bincount(experts, usable, len(loads))
        demand = np.maximum(excess[experts] + usable, 0)
    return Overload(
        np.append(experts, np.full(width, -1)),
        np.append(ranks, np.arange(width)),
        np.append(demand, np.zeros(width)),
        np.append(room, free),
        np.maximum(excess, 0),
    )


def open_places(state: Overload, holds: Mask, spares: Mask, places: int) -> Ints:
    """The entries that another expert may take: `spares` [experts, ranks], and empty places that exist."""
    empty = holds.sum(axis=0) < places
    return np.flatnonzero(np.where(state.experts < 0, empty[state.ranks], spares[state.experts, state.ranks]))
