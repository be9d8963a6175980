"""The sum of one bucket of gradients over their holders: fold or swap, all-reduce, unfold."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.partition.layout import Ints, Scope
from nonuniform.partition.moves import dp_group_sizes, sync_homes
from nonuniform.partition.plan import Plan
from nonuniform.state.exchange import Parcel, Route, start_unpacked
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
    swaps: Route | None
    """Instead of both, for a unit that needs no all-reduce: its two holders each add the other's gradient."""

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
        folding = computing[away.units, away.sources]
        # A sum of two terms has the same bits in either order.
        is_pair = holders.sum(axis=1)[away.units] == 2
        swapping = folding & is_pair & (dp_group_sizes(holders, mesh.members)[homes[away.units]] == 1)
        lists = away.select(folding & ~swapping), away.select(~swapping).reverse(), away.select(swapping).both_ways()
        folds, unfolds, swaps = (Route.of(moves, rank) if len(moves.units) else None for moves in lists)
        own, others = np.flatnonzero(held & here), np.flatnonzero(held & ~here)
        row_of, other_row_of = row_lookup(summed, shard.count), row_lookup(others, shard.count)
        return cls(summed, row_of, own, others, other_row_of, folds, unfolds, swaps)


class Bucket:
    """Gradients of one scope and precision that are summed together."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.bytes = scope, 0
        self.members: list[tuple[ShardedTensor, Homes]] = []


class _Part:
    """One tensor's gradient while it is summed. The tensor gives it up, so at most half is in memory twice.

    `space` is its place in the all-reduce's buffer. Without one, it is summed where it is.
    """

    def __init__(self, tensor: ShardedTensor, homes: Homes, space: Tensor | None) -> None:
        self._tensor, self.homes = tensor, homes
        # Where few units are summed here, as with spare copies of busy experts, the rest are not copied.
        self._in_place = len(homes.own) <= len(homes.others)
        is_written = space is None or self._in_place
        gradient = tensor.exclusive_gradient_rows() if is_written else tensor.gradient_rows()
        self.summed = self.others = gradient
        tensor.gradient = None
        if space is None:
            return
        self.summed = Rows(space.view(len(homes.summed), *tensor.unit_shape), homes.row_of)
        if len(homes.own) < len(homes.summed):
            self.summed.values.zero_()
            self.summed.write(homes.own, gradient.read(homes.own))
        else:
            gradient.read_into(homes.own, self.summed.values)
        if not self._in_place:
            self.others = Rows(space.new_empty(len(homes.others), *tensor.unit_shape), homes.other_row_of)
            if len(homes.others):
                gradient.read_into(homes.others, self.others.values)

    def give_back(self) -> None:
        """Give the tensor a gradient again, with the sums of this rank's DP group. The other rows may be under way."""
        tensor, homes = self._tensor, self.homes
        if np.array_equal(self.summed.row_of, tensor.fields[WEIGHT].row_of):
            tensor.gradient = self.summed.values
            return
        if self._in_place:
            tensor.gradient = self.others.values
        else:
            tensor.gradient = torch.empty_like(tensor.fields[WEIGHT].values, dtype=tensor.state_dtype)
        tensor.gradient_rows().write(homes.own, self.summed.read(homes.own))

    def complete(self) -> None:
        """After `give_back`, and once they have arrived: fill in the other rows."""
        if self._tensor.gradient is not self.others.values and len(self.homes.others):
            self._tensor.gradient_rows().write(self.homes.others, self.others.values)


class BucketSum:
    """Making it starts the first stage, and `advance` the next. A stage that no rank of the job needs is left out."""

    STAGES = 3

    def __init__(self, bucket: Bucket, mesh: Mesh) -> None:
        self._mesh, self._dp = mesh, mesh.dp[bucket.scope]
        self._flat, spaces = _buffer(bucket, self._dp.size, mesh.device)
        self._parts = [_Part(*member, space) for member, space in zip(bucket.members, spaces, strict=True)]
        # Where a part is summed in place, `others` is its whole gradient.
        own = [part.others.values for part in self._parts if len(part.others.values)]
        own += [self._flat] * (spaces[0] is not None)
        self.own_norms = [torch.linalg.vector_norm(values) for values in own]
        """Of this rank's own gradients. If the result is not finite, they tell whether that came from here."""
        self._folds = [Parcel(p.homes.folds, p.others, p.summed) for p in self._parts if p.homes.folds]
        self._swaps = [Parcel(p.homes.swaps, p.others, p.others) for p in self._parts if p.homes.swaps]
        self._unfolds = [Parcel(p.homes.unfolds, p.summed, p.others) for p in self._parts if p.homes.unfolds]
        self._waits: dict[str, Callable[[], object]] = {}
        """For each stage that is under way."""
        stages = [self._fold] * bool(self._folds or self._swaps) + [self._reduce] + [self._unfold] * bool(self._unfolds)
        self._stages = deque(stages)
        self.advance()

    def advance(self) -> None:
        """Start the next stage, if one is left. It waits for the last only on a rank that needs its result."""
        if self._stages:
            self._stages.popleft()()

    def finish(self) -> None:
        """Wait for all stages, and give the tensors their summed gradients."""
        self._await("reduce")
        for part in self._parts:
            part.give_back()
        self._await("fold")
        self._await("unfold")
        for part in self._parts:
            part.complete()

    def _fold(self) -> None:
        self._waits["fold"] = start_unpacked(self._mesh.fold, self._folds + self._swaps, add=True)

    def _reduce(self) -> None:
        # A rank that is alone in its DP group may swap all of its gradients, and so frees those buffers early.
        if self._dp.size == 1 or any(parcel.route.incoming for parcel in self._folds):
            self._await("fold")
        self._waits["reduce"] = self._dp.start_all_reduce(self._flat)

    def _unfold(self) -> None:
        if any(parcel.route.outgoing for parcel in self._unfolds):
            self._await("reduce")
        self._waits["unfold"] = start_unpacked(self._mesh.fold, self._unfolds, add=False)

    def _await(self, stage: str) -> None:
        if stage in self._waits:
            self._waits.pop(stage)()


def _buffer(bucket: Bucket, ranks: int, device: torch.device) -> tuple[Tensor, Sequence[Tensor | None]]:
    """What a DP group of so many `ranks` all-reduces, and each member's space in it, or None if it needs no copy."""
    (first, homes), *rest = bucket.members
    if ranks == 1:
        return torch.empty(0, device=device), [None] * len(bucket.members)
    is_whole = not rest and len(homes.own) == len(homes.summed)
    if is_whole and (adjacent := first.exclusive_gradient_rows().view(homes.own)) is not None:
        return adjacent.view(-1), [None]
    sizes = [len(homes.summed) * tensor.unit_size for tensor, homes in bucket.members]
    flat = torch.empty(sum(sizes), dtype=first.state_dtype, device=device)
    return flat, flat.split(sizes)
