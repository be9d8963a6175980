"""Which holders keep a unit's optimizer state when it is sharded."""

import numpy as np

from nonuniform.partition.layout import Placement, Topology


def choose_owners(topology: Topology, holders: Placement, preferred: Placement, copies: int, offset: int) -> Placement:
    """Pick `copies` holders of each unit, in different failure domains where it has that many.

    Each unit ranks the ranks in a fixed order of its own and takes the first that hold it. So the
    state is spread evenly, and a loss or a return moves only the state of the rank concerned.
    """
    units, world = holders.shape
    domains = np.array(topology.domains)
    count = int(domains.max()) + 1
    turn = np.arange(units)[:, None] + offset
    position = np.arange(world) - np.searchsorted(domains, domains)
    within = (position - turn // count) % np.bincount(domains)[domains]
    order = ((domains - turn) % count + count * ~preferred) * world + within

    owners = np.zeros_like(holders)
    covered = np.zeros_like(holders)
    last = 2 * count * world
    for _ in range(copies):
        free = holders & ~owners
        # A second owner in the same domain still outlives the loss of one rank.
        choice = np.where(free, order + last * covered, 2 * last).argmin(axis=1)
        owners[np.arange(units), choice] |= free.any(axis=1)
        covered |= domains == domains[choice][:, None]
    return owners
