"""The sum of one bucket of gradients over their holders: fold, all-reduce, unfold."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.partition.layout import Ints, Scope
from nonuniform.partition.moves import sync_homes
from nonuniform.partition.plan import Plan
from nonuniform.state.exchange import Exchange, Parcel, Route
from nonuniform.state.rows import Rows, row_lookup
from nonuniform.state.sharded import WEIGHT, Shard, ShardedTensor


class Homes(NamedTuple):
    """How one set's gradients reach their all-reduce, as seen from this rank."""

    summed: Ints
    """The units that this rank's DP group sums."""
    row_of: Ints
    own: Ints
    """Those of them that this rank holds."""
    others: Ints
    """The other units that it holds. Another DP group sums them, or they have no second holder."""
    other_row_of: Ints
    folds: Route | None
    """None if no rank of the job folds. A holder that does not compute with a unit has only zeros, and sends none."""
    unfolds: Route | None

    @classmethod
    def find(cls, shard: Shard, plan: Plan, mesh: Mesh) -> "Homes | None":
        """None if no unit of the set has a second holder."""
        rank = mesh.rank
        holders, computing = plan.holders[shard.name], plan.computing[shard.name]
        homes, away = sync_homes(holders, mesh.members, computing)
        if (homes < 0).all():
            return None
        here, held = homes == holders.groups.dp_group_of[rank], holders[:, rank]
        summed = np.flatnonzero(here)
        folds, unfolds = (
            Route.of(moves, rank) if len(moves.units) else None
            for moves in (away.select(computing[away.units, away.sources]), away.reverse())
        )
        own, others = np.flatnonzero(held & here), np.flatnonzero(held & ~here)
        row_of, other_row_of = row_lookup(summed, shard.count), row_lookup(others, shard.count)
        return cls(summed, row_of, own, others, other_row_of, folds, unfolds)


class Bucket:
    """Gradients of one scope and precision that are summed together."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.bytes = scope, 0
        self.members: list[tuple[ShardedTensor, Homes]] = []


class _Part:
    """One tensor's gradient while it is summed. The tensor gives it up, so at most half is in memory twice."""

    def __init__(self, tensor: ShardedTensor, homes: Homes, space: Tensor) -> None:
        self._tensor, self.homes = tensor, homes
        gradient = tensor.gradient_rows()
        self.summed = Rows(space.view(len(homes.summed), *tensor.unit_shape), homes.row_of)
        if len(homes.own) < len(homes.summed):
            self.summed.values.zero_()
            self.summed.write(homes.own, gradient.read(homes.own))
        else:
            gradient.read_into(homes.own, self.summed.values)
        # Where few units are summed here, as with spare copies of busy experts, the rest are not copied.
        self._in_place = len(homes.own) <= len(homes.others)
        if self._in_place:
            self.others = gradient
        else:
            self.others = Rows(space.new_empty(len(homes.others), *tensor.unit_shape), homes.other_row_of)
            if len(homes.others):
                gradient.read_into(homes.others, self.others.values)
        tensor.gradient = None

    def give_back(self) -> None:
        tensor, homes = self._tensor, self.homes
        if np.array_equal(homes.row_of, tensor.fields[WEIGHT].row_of):
            tensor.gradient = self.summed.values
            return
        if self._in_place:
            tensor.gradient = self.others.values
        else:
            tensor.gradient = torch.empty_like(tensor.fields[WEIGHT].values, dtype=tensor.state_dtype)
            tensor.gradient_rows().write(homes.others, self.others.values)
        tensor.gradient_rows().write(homes.own, self.summed.read(homes.own))


class BucketSum:
    """Making it starts the first stage, and `advance` the next. A stage that no rank of the job needs is left out."""

    STAGES = 3

    def __init__(self, bucket: Bucket, mesh: Mesh) -> None:
        self._mesh, self._dp = mesh, mesh.dp[bucket.scope]
        sizes = [len(homes.summed) * tensor.unit_size for tensor, homes in bucket.members]
        self._flat = torch.empty(sum(sizes), dtype=bucket.members[0][0].state_dtype, device=mesh.device)
        spaces = self._flat.split(sizes)
        self._parts = [_Part(*member, space) for member, space in zip(bucket.members, spaces, strict=True)]
        others = [part.others.values for part in self._parts if len(part.homes.others)]
        self.own_norms = [torch.linalg.vector_norm(values) for values in (self._flat, *others)]
        """Of this rank's own gradients. If the result is not finite, they tell whether that came from here."""
        self._folds = [Parcel(p.homes.folds, p.others, p.summed) for p in self._parts if p.homes.folds]
        self._unfolds = [Parcel(p.homes.unfolds, p.summed, p.others) for p in self._parts if p.homes.unfolds]
        self._waits: list[Callable[[], object]] = []
        self._stages = deque([self._fold] * bool(self._folds) + [self._reduce] + [self._unfold] * bool(self._unfolds))
        self.advance()

    def advance(self) -> None:
        """Start the next stage, if one is left. It waits for the last only on a rank that needs its result."""
        if self._stages:
            self._stages.popleft()()

    def finish(self) -> None:
        """Wait for all stages, and give the tensors their summed gradients."""
        for wait in self._waits:
            wait()
        for part in self._parts:
            part.give_back()

    def _fold(self) -> None:
        self._waits.append(Exchange(self._mesh.fold, self._folds, Rows.add).finish)

    def _reduce(self) -> None:
        if any(parcel.route.incoming for parcel in self._folds):
            self._waits.pop()()
        self._waits.append(self._dp.start_all_reduce(self._flat))

    def _unfold(self) -> None:
        if any(parcel.route.outgoing for parcel in self._unfolds):
            self._waits.pop()()
        self._waits.append(Exchange(self._mesh.fold, self._unfolds).finish)
