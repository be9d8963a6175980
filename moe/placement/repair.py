"""The fewest changes that make a placement legal again, chosen by load."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from moe.placement.constraints import Constraints
from moe.placement.even import complete
from moe.placement.overload import open_slots, overload
from nonuniform.partition.layout import Ints, Mask


def repair(constraints: Constraints, previous: Mask, loads: Ints) -> Mask:
    """`previous` [experts, ranks] within its slots, with its lost copies back and with no rank empty."""
    limits = (loads.sum() * constraints.speeds / constraints.speeds.sum()).astype(np.int64)
    holds = previous.copy()
    while len(crowded := np.flatnonzero(holds.sum(axis=0) > constraints.slots)):
        cost = np.where(holds, loads[:, None] + loads.sum() * ~constraints.spares(holds), np.inf)
        holds[cost[:, crowded[0]].argmin(), crowded[0]] = False

    while (constraints.missing(holds) > 0).any():
        if not _adopt(constraints, holds, loads, limits):
            holds = constraints.without_spares(holds, dispensable=~previous)
            holds = complete(constraints, holds, np.full(len(limits), constraints.slots), home=previous)

    for rank in np.flatnonzero(~previous.any(axis=0)):
        share = np.clip(
            len(loads) * constraints.copies * constraints.speeds[rank] // constraints.speeds.sum(), 1, constraints.slots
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
    slots = open_slots(state, holds, constraints.spares(holds), constraints.slots)
    # Squares, so that several small overloads are preferred to a large one.
    loss = state.demand**2 - np.maximum(state.demand - np.maximum(state.room, 0), 0) ** 2
    slots = slots[np.lexsort((state.experts[slots] >= 0, loss[slots]))]
    # One slot for each rank, and one for each evicted expert, so that the choices do not interact.
    slots = slots[np.sort(np.unique(state.ranks[slots], return_index=True)[1])]
    evicted = np.where(state.experts[slots] < 0, -1 - state.ranks[slots], state.experts[slots])
    slots = slots[np.unique(evicted, return_index=True)[1]]

    allowed = constraints.openings(holds)[np.ix_(short, state.ranks[slots])]
    excess = state.excess[short, None]
    cost = loss[slots] + excess * (excess - 2 * state.room[slots]) + (state.experts[slots] >= 0)
    rows, columns = linear_sum_assignment(np.where(allowed, cost, 1e3 * float(loads.sum()) ** 2))
    found = allowed[rows, columns]
    taken = slots[columns[found]]
    evictions = taken[state.experts[taken] >= 0]
    holds[state.experts[evictions], state.ranks[evictions]] = False
    holds[short[rows[found]], state.ranks[taken]] = True
    return bool(found.any())
