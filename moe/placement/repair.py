"""The fewest changes that make a placement legal again, chosen by load."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from moe.placement.constraints import Constraints
from moe.placement.even import complete
from moe.placement.overload import open_places, overload
from nonuniform.partition.layout import Ints, Mask


def repair(constraints: Constraints, previous: Mask, loads: Ints) -> Mask:
    """`previous` [experts, ranks] within its places, with its lost copies back and with no rank empty."""
    limits = (loads.sum() * constraints.speeds / constraints.speeds.sum()).astype(np.int64)
    holds = previous.copy()
    while len(crowded := np.flatnonzero(holds.sum(axis=0) > constraints.places)):
        cost = np.where(holds, loads[:, None] + loads.sum() * ~constraints.spares(holds), np.inf)
        holds[cost[:, crowded[0]].argmin(), crowded[0]] = False

    while (constraints.missing(holds) > 0).any():
        if not _adopt(constraints, holds, loads, limits):
            holds = constraints.without_spares(holds, dispensable=~previous)
            holds = complete(constraints, holds, np.full(len(limits), constraints.places), home=previous)

    for rank in np.flatnonzero(~previous.any(axis=0)):
        share = np.clip(
            len(loads) * constraints.copies * constraints.speeds[rank] // constraints.speeds.sum(),
            1,
            constraints.places,
        )
        while holds[:, rank].sum() < share:
            ranking = np.lexsort((loads / holds.sum(axis=1), overload(loads, holds, limits).excess))
            holds[ranking[~holds[ranking, rank]][-1], rank] = True
    return holds


def _adopt(constraints: Constraints, holds: Mask, loads: Ints, limits: Ints) -> bool:
    """Give the busiest experts that lack a copy one each, on different ranks. False if none has a place."""
    state = overload(loads, holds, limits)
    short = np.flatnonzero(constraints.missing(holds) > 0)
    # Half as many as there are ranks leaves each a choice. That matters only for the last ones.
    at_once = np.clip(len(short) - len(limits), -(-len(limits) // 2), len(limits))
    short = short[np.argsort(-loads[short], kind="stable")[:at_once]]
    places = open_places(state, holds, constraints.spares(holds), constraints.places)
    # Squares, so that several small overloads are preferred to a large one.
    loss = state.demand**2 - np.maximum(state.demand - np.maximum(state.room, 0), 0) ** 2
    places = places[np.lexsort((state.experts[places] >= 0, loss[places]))]
    # One place for each rank, and one for each evicted expert, so that the choices do not interact.
    places = places[np.sort(np.unique(state.ranks[places], return_index=True)[1])]
    evicted = np.where(state.experts[places] < 0, -1 - state.ranks[places], state.experts[places])
    places = places[np.unique(evicted, return_index=True)[1]]

    allowed = constraints.openings(holds)[np.ix_(short, state.ranks[places])]
    excess = state.excess[short, None]
    cost = loss[places] + excess * (excess - 2 * state.room[places]) + (state.experts[places] >= 0)
    rows, columns = linear_sum_assignment(np.where(allowed, cost, 1e3 * float(loads.sum()) ** 2))
    found = allowed[rows, columns]
    taken = places[columns[found]]
    evictions = taken[state.experts[taken] >= 0]
    holds[state.experts[evictions], state.ranks[evictions]] = False
    holds[short[rows[found]], state.ranks[taken]] = True
    return bool(found.any())
