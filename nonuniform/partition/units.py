"""Sets of units, and the policy that spreads one evenly."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Placement, Scope, Topology
from nonuniform.partition.splits import apportion


@dataclass(frozen=True)
class Request:
    """All that a policy may know when it places one set of units."""

    topology: Topology
    scope: Scope
    previous: Placement
    """[units, world]: who works on each unit now. The columns of lost ranks are empty."""
    home: Placement | None
    """[units, world]: this policy's answer for a healthy job. None while that answer is being asked for."""
    speeds: Floats
    """[world]: 1 for a healthy rank, 0 for one that must get nothing."""
    burden: Floats
    """[world]: bytes given to each rank by earlier sets, so that remainders do not pile up."""
    loads: Floats | None = None
    """[units]: measured work per unit, if the set has been measured."""
    thorough: bool = False
    """False while training waits for the answer; true in the background."""


Policy = Callable[[Request], Placement]
"""Every replica or group (see `Request.scope`) that has a usable rank must get every unit."""


def spread(request: Request) -> Placement:
    """One copy of each unit per replica or group, in proportion to speed, moving as few as possible."""
    placement = np.zeros_like(request.previous)
    for span in request.topology.spans(request.scope):
        speeds = request.speeds[span]
        home = None if request.home is None else request.home[:, span]
        if home is not None and speeds.min() == speeds.max() > 0:
            placement[:, span] = home  # Matching the other replicas saves folding gradients on every step.
        elif speeds.any():
            placement[:, span] = respread(request.previous[:, span], speeds, request.burden[span], home)
    return placement


def respread(previous: Placement, speeds: Floats, burden: Floats, home: Placement | None = None) -> Placement:
    """Give each unit to one of these ranks. `previous`, `home` and the result are [units, ranks]."""
    units, ranks = previous.shape
    previous = previous & (speeds > 0)
    holder = np.where(previous.any(axis=1), previous.argmax(axis=1), -1)
    held = np.bincount(holder[holder >= 0], minlength=ranks)
    # A spare unit goes first to a rank that has it already, then to the least burdened.
    has_spare = held > np.floor(units * speeds / speeds.sum() + 1e-9)
    quota = apportion(units, speeds, np.lexsort((burden, ~has_spare)).argsort())
    home_rank = np.full(units, -1) if home is None else home.argmax(axis=1)

    holder = _within_quota(holder, quota, first=holder == home_rank)
    room = quota - np.bincount(holder[holder >= 0], minlength=ranks)
    going_home = _within_quota(np.where(holder < 0, home_rank, -1), room, first=holder < 0)
    holder = np.maximum(holder, going_home)
    room = quota - np.bincount(holder[holder >= 0], minlength=ranks)
    holder[holder < 0] = np.repeat(np.arange(ranks), room)
    return holder[:, None] == np.arange(ranks)


def _within_quota(holder: Ints, quota: Ints, first: Placement) -> Ints:
    """`holder` with -1 for the units that exceed their rank's quota. Units in `first` are kept longest."""
    order = np.lexsort((~first, holder))
    ordered = holder[order]
    position = np.empty_like(holder)
    position[order] = np.arange(len(holder)) - np.searchsorted(ordered, ordered)
    return np.where((holder >= 0) & (position < quota[holder]), holder, -1)


def follow(leader: Placement, count: int) -> Placement:
    """Place `count` units, each with every rank that has one of its run of the leader's units."""
    return np.logical_or.reduce(leader.reshape(count, -1, leader.shape[1]), axis=1)


@dataclass(frozen=True)
class UnitSet:
    """Units that are placed together: one layer's heads, its MLP columns, its experts."""

    name: str
    count: int
    scope: Scope
    weight_bytes: int = 0
    """Of one unit."""
    state_bytes: int = 0
    """Of one unit's optimizer state."""
    gradient_bytes: int = 0
    policy: Policy = spread
    leader: str | None = None
    """An earlier set that this one follows instead of having a policy, as key heads follow query heads."""
    copies: int = 2
    """Failure domains that should have each unit. Restoring them comes before any optional move."""

    @property
    def bytes(self) -> int:
        return self.weight_bytes + self.state_bytes
