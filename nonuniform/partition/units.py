"""Sets of units, and the policy that spreads one evenly."""

from dataclasses import dataclass

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Mask, Scope
from nonuniform.partition.placement import Placement, combine
from nonuniform.partition.policy import Policy, Request, SymmetricPolicy
from nonuniform.partition.splits import apportion


class _Spread(SymmetricPolicy):
    """One copy of each unit in each group, in proportion to speed, moving as few as possible."""

    samples = 1

    def __call__(self, request: Request) -> Mask:
        placement = np.zeros_like(request.previous)
        for ranks in request.groups.ranks:
            speeds = request.speeds[ranks]
            home = None if request.home is None else request.home[:, ranks]
            if home is not None and speeds.min() == speeds.max() > 0:
                placement[:, ranks] = home  # Matching the other replicas saves folding gradients on every step.
            elif speeds.any():
                placement[:, ranks] = respread(request.previous[:, ranks], speeds, request.burden[ranks], home)
        return placement


spread = _Spread()


def respread(previous: Mask, speeds: Floats, burden: Floats, home: Mask | None = None) -> Mask:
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


def _within_quota(holder: Ints, quota: Ints, first: Mask) -> Ints:
    """`holder` with -1 for the units that exceed their rank's quota. Units in `first` are kept longest."""
    order = np.lexsort((~first, holder))
    ordered = holder[order]
    position = np.empty_like(holder)
    position[order] = np.arange(len(holder)) - np.searchsorted(ordered, ordered)
    return np.where((holder >= 0) & (position < quota[holder]), holder, -1)


def follow(followed: Placement, count: int) -> Placement:
    """Place `count` units. Each serves an equal run of the `followed` units, and is on every rank that has one."""
    return combine(lambda tables: tables.reshape(len(tables), count, -1, tables.shape[2]).any(axis=2), followed)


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
    follows: str | None = None
    """An earlier set that this one follows instead of having a policy, as key heads follow query heads."""
    copies: int = 2
    """Failure domains that should have each unit. Restoring them comes before any optional move."""
    chunks: tuple[int, ...] = (0,)
    """The chunks of a pipeline that compute with it. A tied embedding has two."""
    layer: int | None = None
    """The number of the layer with which FSDP fetches it. None for an ordinary vector or buffer, which stays whole."""

    @property
    def bytes(self) -> int:
        return self.weight_bytes + self.state_bytes
