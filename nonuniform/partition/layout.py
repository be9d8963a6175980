"""The fixed shape of a job: replicas, groups of replicas and failure domains."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Placement = Mask
"""[units, world]: true where a rank has a unit."""


class Scope(Enum):
    """The run of consecutive ranks that holds one whole set of units between them."""

    RANK = "rank"
    REPLICA = "replica"
    GROUP = "group"


@dataclass(frozen=True)
class Topology:
    """`dp` replicas of `tp` ranks, in groups of `ep` ranks. `domains[r]` is rank r's failure domain."""

    dp: int
    tp: int
    ep: int
    domains: tuple[int, ...]

    @classmethod
    def build(cls, dp: int, tp: int, ep: int | None = None, hosts: int | None = None) -> "Topology":
        """Each replica is a failure domain, unless `hosts` says how many hosts share the ranks."""
        world = dp * tp
        return cls(dp, tp, ep or tp, tuple(rank * (hosts or dp) // world for rank in range(world)))

    @property
    def world(self) -> int:
        return self.dp * self.tp

    def width(self, scope: Scope) -> int:
        return {Scope.RANK: 1, Scope.REPLICA: self.tp, Scope.GROUP: self.ep}[scope]

    def spans(self, scope: Scope) -> list[slice]:
        """The ranks of each replica, or of each group."""
        width = self.width(scope)
        return [slice(start, start + width) for start in range(0, self.world, width)]

    def neighbours(self, scope: Scope, rank: int) -> range:
        """The ranks in the same replica, or group, as `rank`."""
        width = self.width(scope)
        return range(rank - rank % width, rank - rank % width + width)

    def counterparts(self, scope: Scope, rank: int) -> range:
        """The ranks in the same slot as `rank`, one from each replica or group."""
        width = self.width(scope)
        return range(rank % width, self.world, width)

    def domain_counts(self, placement: Placement) -> Ints:
        """[units]: how many failure domains have each unit."""
        return np.logical_or.reduceat(placement, self._domain_starts, axis=1).sum(axis=1)

    @cached_property
    def _domain_starts(self) -> Ints:
        return np.flatnonzero(np.diff(self.domains, prepend=-1))
