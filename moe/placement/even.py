"""Placement by count, for experts whose loads are not known."""

import numpy as np

from moe.placement.constraints import Constraints
from nonuniform.partition.layout import Floats, Ints, Mask


def place_evenly(constraints: Constraints, previous: Mask, home: Mask | None, burden: Floats) -> Mask:
    """The required copies only, in proportion to speed, moving few. All masks are [experts, ranks]."""
    experts, ranks = previous.shape
    if home is None:
        quota = _quotas(constraints, previous.sum(axis=0), burden)
        # Dealing the experts round in order never gives a domain the same one twice.
        home = np.zeros_like(previous)
        home[np.arange(quota.sum()) % experts, np.repeat(np.arange(ranks), quota)] = True
        previous = previous if previous.any() else home

    holds = constraints.without_spares(previous, dispensable=~home)
    quota = _quotas(constraints, holds.sum(axis=0), burden)
    for rank in np.flatnonzero(holds.sum(axis=0) > quota):
        # Let go first of what a rank with room can take, and among those of what is away from home.
        wanted = (constraints.openings(holds & (np.arange(ranks) != rank)) & (holds.sum(axis=0) < quota)).any(axis=1)
        held = np.flatnonzero(holds[:, rank])
        holds[held[np.lexsort((~home[held, rank], wanted[held]))[quota[rank] :]], rank] = False
    return complete(constraints, holds, quota, home)


def complete(constraints: Constraints, holds: Mask, quota: Ints, home: Mask) -> Mask:
    """Add the copies that `holds` lacks, within `quota` [ranks] if that can be done, and at `home` first."""
    holds = holds.copy()
    while (short := constraints.missing(holds) > 0).any():
        openings, room = constraints.openings(holds), quota - holds.sum(axis=0)
        direct = openings & short[:, None] & (room > 0)
        if direct.any():
            # The expert with the fewest places to go chooses first.
            choices = direct.sum(axis=1, keepdims=True)
            merit = np.where(direct, (home * len(room) - choices) * len(holds) + room, -np.inf)
            holds[np.unravel_index(merit.argmax(), holds.shape)] = True
            continue
        expert = short.argmax()
        exits = openings & (room > 0)
        in_the_way = holds & openings[expert] & exits.any(axis=1, keepdims=True)
        if in_the_way.any():
            other, rank = np.argwhere(in_the_way)[0]
            holds[other, rank], holds[other, exits[other].argmax()] = False, True
        else:
            rank = np.where(openings[expert], room, -np.inf).argmax()
        holds[expert, rank] = True
    return holds


def _quotas(constraints: Constraints, held: Ints, burden: Floats) -> Ints:
    """[ranks]: the copies for each, by speed, within its places and the experts that its domain can use.

    Ties go to a rank that holds that many already, then to the least burdened.
    """
    ranks = np.repeat(np.arange(len(held)), constraints.places)
    nth = np.tile(np.arange(1, constraints.places + 1), len(held))
    finish = np.round(nth / constraints.speeds[ranks], 9)
    ranks = ranks[np.lexsort((burden[ranks], nth > held[ranks], finish))]
    domains = constraints.domains[ranks]
    in_domain = (domains[:, None] == np.arange(constraints.useful.shape[1])).cumsum(axis=0)
    fits = in_domain[np.arange(len(ranks)), domains] <= constraints.useful.sum(axis=0)[domains]
    return np.bincount(ranks[fits][: len(constraints.useful) * constraints.copies], minlength=len(held))
