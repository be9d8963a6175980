"""Placement by load: when to move experts, and what to aim for."""

from typing import NamedTuple

import numpy as np

from moe.placement.constraints import Constraints
from moe.placement.repair import repair
from moe.placement.search import Search
from moe.placement.token_split import imbalance
from nonuniform.partition.layout import Floats, Ints, Mask


class _Goal(NamedTuple):
    """In terms of the busiest rank's load over the mean."""

    tolerance: float
    """Up to here a group is left alone."""
    aim: float
    """Once beyond it, the group is brought to here."""


_QUICK = _Goal(1.10, 1.095)
_DAMAGED = _Goal(1.015, 1.008)
_WHOLE = _Goal(1.02, 1.001)
_WIDE_SWING = 0.02
"""Batches whose counts swing more than this need all the copies that there are places for."""
_PAYBACK = 0.05
"""Moving as many copies as there are experts must take this share of the mean off the busiest rank."""
_RESOLUTION = 2**22
"""Loads are scaled to this total, so that hundreds of placements fit in one 32-bit flow problem."""
_EFFORT = 2**17
"""A search step costs the square of the group's places. Dividing this by that gives the search's width."""
_AFFORDABLE = 8
"""Below this width, at more than 128 places in the group, training does not wait for a search at all."""


def place_by_load(
    constraints: Constraints, previous: Mask, loads: Floats, whole: bool, shrunk: bool, thorough: bool
) -> Mask:
    """[experts, ranks] for the token counts `loads`.

    `whole` says that the group has all its ranks, and `shrunk` that it has just lost one.
    """
    scaled = np.round(loads / loads.sum() * _RESOLUTION).astype(np.int64)
    holds = repair(constraints, previous, scaled)
    changed = shrunk or (holds != previous).any()
    effort = _EFFORT // (constraints.places * len(constraints.speeds)) ** 2
    if not thorough and (effort < _AFFORDABLE or (whole and not changed)):
        return holds
    goal = (_WHOLE if whole else _DAMAGED) if thorough else _QUICK
    width = min(max(effort, 2), 12) if thorough else 1
    # Two standard errors of a rank's count in one step.
    swing = min(2 * np.sqrt(len(constraints.speeds) / loads.sum()), 0.03)
    # The same for a mean over four steps. A smaller excess or gain could be an accident of the sample.
    noise = swing / 2

    def peak(holds: Mask) -> float:
        return imbalance(loads, holds, constraints.speeds)

    def improve(origin: Mask, start: Mask, aim: float, widen: int = 1) -> Mask:
        limits = (aim * scaled.sum() * constraints.speeds / constraints.speeds.sum()).astype(np.int64)
        return Search(constraints, origin, scaled, limits).run(start, width * widen)

    if changed:
        # The search may still send the new copies elsewhere for free. It is short, so it can be wide.
        holds = min(holds, improve(previous, holds, goal.tolerance - 0.0005, 3 if thorough else 1), key=peak)
    # A damaged group moves as little as it can, unless the swings of small batches alone unbalance it.
    swinging = goal is _DAMAGED and swing > _WIDE_SWING
    if swinging:
        holds = _fill(constraints, holds, scaled)
    if thorough and not changed and peak(holds) <= goal.tolerance + noise:
        return holds

    while (before := peak(holds)) > goal.tolerance:
        # Where the aim is out of reach, a nearer one keeps the search on the busiest ranks.
        for nearness in (0, 0.5, 0.9) if thorough else (0,):
            better = improve(holds, holds, goal.aim + nearness * (before - goal.aim))
            if before - peak(better) > max(noise, _PAYBACK * (better & ~holds).sum() / len(loads)):
                holds = _fill(constraints, better, scaled) if goal is _WHOLE or swinging else better
                break
        else:
            break
    return holds


def _fill(constraints: Constraints, holds: Mask, loads: Ints) -> Mask:
    """Give the empty places to experts that are busier than average.

    Each copy lets two ranks trade tokens. That absorbs the swings from batch to batch, and after a
    failure it spreads the lost rank's load with few moves.
    """
    holds = holds.copy()
    for rank in np.repeat(np.arange(holds.shape[1]), constraints.places - holds.sum(axis=0)):
        reached = holds[:, holds[holds[:, rank]].any(axis=0)].any(axis=1)
        merit = loads / holds.sum(axis=1) * (loads > loads.mean()) * ~holds[:, rank] / (1 + reached)
        holds[merit.argmax(), rank] |= merit.any()
    return holds
