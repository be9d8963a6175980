"""Each rank's place in a job, and the groups of ranks that follow from it."""

import hashlib
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


class Scope(Enum):
    """Which ranks hold one whole set of units between them."""

    RANK = "rank"
    """Each rank alone, as for a replicated weight."""
    REPLICA = "replica"
    """Each TP group."""
    GROUP = "group"
    """Each EP group."""
    ATTENTION = "attention"
    """Each run of `parallel.degrees.attention` ranks in a TP group. Without that key it is the TP group."""
    MLP = "mlp"
    """Likewise for `parallel.degrees.mlp`."""
    VOCABULARY = "vocabulary"
    """Likewise for `parallel.degrees.vocabulary`."""


PARTS = (Scope.ATTENTION, Scope.MLP, Scope.VOCABULARY)
"""The scopes that may be narrower than the TP group. `Layout.scope_of` tells which scope each stands for in a job."""


class Groups:
    """The groups of one scope. A rank's slot is its position in its group."""

    def __init__(self, ranks: Ints, domain: Ints, stages: int = 1) -> None:
        """`ranks` is [groups, width], stage by stage, and `domain` has each rank's failure domain."""
        self.ranks, self.stages = ranks, stages
        self.per_stage = len(ranks) // stages
        self.width = ranks.shape[1]
        self.domains = domain[ranks]
        """[groups, width]"""
        self.group_of, self.slot_of = np.divmod(ranks.ravel().argsort(), self.width)
        """Both [world]."""
        self.dp_group_of = self.group_of // self.per_stage * self.width + self.slot_of
        """[world]: the number of each rank's DP group, which is one slot of one stage."""

    def __len__(self) -> int:
        return len(self.ranks)

    @cached_property
    def most_in_a_domain(self) -> int:
        """The most groups that have ranks in one failure domain."""
        pairs = np.unique(self.domains * len(self) + np.arange(len(self))[:, None])
        return int(np.bincount(pairs // len(self)).max())

    @cached_property
    def patterns(self) -> Ints:
        """[groups]: equal for groups that lie across failure domains in the same way."""
        first_group = np.unique(self.domains, return_index=True)[1] // self.width
        is_first = first_group[self.domains] == np.arange(len(self))[:, None]
        borders = np.diff(self.domains) != 0
        return np.unique(np.hstack([is_first, borders]), axis=0, return_inverse=True)[1].ravel()


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each rank is. The arrays are [world]. Nothing else derives a position from a rank's number."""

    stage: Ints
    """The pipeline stage."""
    replica: Ints
    slot: Ints
    """The position in the TP group."""
    domain: Ints
    """The failure domain, numbered from 0."""
    ep: int
    """The ranks of an EP group, which is one stage of `ep // tp` consecutive replicas. Those replicas are a team."""
    interleave: int = 1
    """The chunks of layers in each stage. Chunk c belongs to stage `c % pp`."""
    degrees: tuple[tuple[Scope, int], ...] = ()
    """Each of `PARTS` that is narrower than the TP group, with its width."""

    @staticmethod
    @cache
    def build(
        dp: int,
        tp: int,
        ep: int | None = None,
        hosts: int | None = None,
        pp: int = 1,
        interleave: int = 1,
        degrees: tuple[tuple[Scope, int], ...] = (),
    ) -> "Layout":
        """Number the ranks replica by replica. Each replica is a failure domain, unless `hosts` share the ranks."""
        ranks = np.arange(dp * pp * tp)
        replica, stage, slot = np.unravel_index(ranks, (dp, pp, tp))
        return Layout(stage, replica, slot, ranks * (hosts or dp) // len(ranks), ep or tp, interleave, degrees)

    @staticmethod
    def in_order(tp: int, ep: int, domain: Ints) -> "Layout":
        """One stage, with the ranks numbered replica by replica, in the failure domains `domain` [world]."""
        replica, slot = np.divmod(np.arange(len(domain)), tp)
        return Layout(np.zeros_like(slot), replica, slot, domain, ep)

    @property
    def world(self) -> int:
        return len(self.slot)

    @cached_property
    def tp(self) -> int:
        return int(self.slot.max()) + 1

    @cached_property
    def dp(self) -> int:
        return int(self.replica.max()) + 1

    @cached_property
    def pp(self) -> int:
        return int(self.stage.max()) + 1

    @property
    def chunks(self) -> int:
        return self.pp * self.interleave

    @property
    def team_size(self) -> int:
        """The replicas of a team."""
        return self.ep // self.tp

    @property
    def teams(self) -> int:
        return self.dp // self.team_size

    def degree(self, part: Scope) -> int:
        """The ranks that hold one copy of one of `PARTS`."""
        return dict(self.degrees).get(part, self.tp)

    def scope_of(self, part: Scope) -> Scope:
        """The one of `scopes` that holds one of `PARTS`. Parts of one width have one scope, and so share buckets."""
        return next((scope for scope, width in self.degrees if width == self.degree(part)), Scope.REPLICA)

    @cached_property
    def team(self) -> Ints:
        """[world]"""
        return self.replica // self.team_size

    @cached_property
    def scopes(self) -> dict[Scope, Groups]:
        """The groups of each scope. TP group `s*dp + d` is stage s of replica d, and EP groups are numbered alike."""
        ordered = np.lexsort((self.slot, self.replica, self.stage))
        widths = {Scope.RANK: 1, Scope.REPLICA: self.tp, Scope.GROUP: self.ep}
        widths |= {self.scope_of(part): width for part, width in self.degrees}
        return {scope: Groups(ordered.reshape(-1, width), self.domain, self.pp) for scope, width in widths.items()}

    @cached_property
    def domain_ranks(self) -> Ints:
        """[domains, ranks in each]. All failure domains have the same size.

        The stages take turns, so that work which is dealt out in this order is even within each stage.
        """
        return np.lexsort((self.stage, self.slot, self.replica, self.domain)).reshape(int(self.domain.max()) + 1, -1)

    @cached_property
    def digest(self) -> bytes:
        places = np.concatenate([self.stage, self.replica, self.slot, self.domain, [self.ep, self.interleave]])
        return hashlib.blake2b(places.tobytes() + repr(self.degrees).encode()).digest()

    def by_replica(self, values: NDArray) -> NDArray:
        """[world] -> [dp, pp * tp]"""
        return self.by_stage(values).swapaxes(0, 1).reshape(self.dp, -1)

    def by_stage(self, values: NDArray) -> NDArray:
        """[world] -> [pp, dp, tp]"""
        return values[self.scopes[Scope.REPLICA].ranks].reshape(self.pp, self.dp, self.tp)

    def by_team(self, values: NDArray) -> NDArray:
        """[world] -> [teams, pp, ep]"""
        return self.by_stage(values).reshape(self.pp, self.teams, self.ep).swapaxes(0, 1)

    def group(self, scope: Scope, rank: int) -> Ints:
        """The ranks of the group of `scope` that `rank` is in."""
        groups = self.scopes[scope]
        return groups.ranks[groups.group_of[rank]]

    def dp_group(self, scope: Scope, rank: int) -> Ints:
        """The ranks in the same stage and slot as `rank`, one from each group of `scope`."""
        groups = self.scopes[scope]
        ranks = groups.ranks[:, groups.slot_of[rank]]
        return ranks[self.stage[ranks] == self.stage[rank]]
