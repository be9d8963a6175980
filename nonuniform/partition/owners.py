"""Which holders keep a unit's optimizer state when it is sharded."""

import numpy as np

from nonuniform.partition.layout import Layout
from nonuniform.partition.placement import Placement


def choose_owners(layout: Layout, holders: Placement, preferred: Placement, copies: int, offset: int) -> Placement:
    """Pick `copies` holders of each unit, in different failure domains where it has that many.

    Each unit goes through the ranks in a fixed order of its own and takes the first that hold it, `preferred` ones
    before others. So the state is spread evenly, and a loss or a return moves only the state of the rank concerned.
    """
    domains, size = layout.domain_ranks.shape
    units = np.arange(len(holders))[:, None]
    turn = units + offset
    window = copies
    while True:
        # Only the first few domains in a unit's order are looked at, unless they do not settle its choice.
        window = min(2 * window, domains)
        nth_domain, nth_rank = np.divmod(np.arange(window * size), size)
        ranks = layout.domain_ranks[(turn + nth_domain) % domains, (nth_rank + turn // domains) % size]
        held, wanted = holders[units, ranks], preferred[units, ranks]
        found = (held & wanted).reshape(len(units), window, size).any(axis=2).sum(axis=1)
        if window == domains or found.min() >= copies:
            break

    order = np.arange(window * size) + window * size * ~wanted
    last = 2 * window * size
    owning, covered = np.zeros_like(held), np.zeros_like(held)
    for _ in range(copies):
        free = held & ~owning
        # A second owner in the same domain still outlives the loss of one rank.
        choice = np.where(free, order + last * covered, 2 * last).argmin(axis=1)
        owning[units[:, 0], choice] |= free.any(axis=1)
        covered |= nth_domain == nth_domain[choice][:, None]
    return Placement.of_entries(holders.groups, len(holders), np.nonzero(owning)[0], ranks[owning])
