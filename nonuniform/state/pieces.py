"""The state that a rank keeps under FSDP: flat pieces of the model's weights, gradients and moments."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.group import Group
from nonuniform.partition.layout import Ints, Scope
from nonuniform.partition.pieces import pieces_name
from nonuniform.partition.placement import Placement
from nonuniform.state.rows import Rows, row_lookup
from nonuniform.state.sharded import Shard, ShardedTensor
from nonuniform.state.spans import Load, Router, start_fetch


class PieceTensor(ShardedTensor):
    """One of the model's weights, flattened, padded with zeros and cut into `count` equal pieces."""

    def __init__(self, whole: ShardedTensor, shard_name: str, count: int) -> None:
        size = -(-whole.count * whole.unit_size // count)
        super().__init__(count, [size], whole.dtype, whole.init, whole.decay, whole.trainable)
        self.whole, whole.pieces = whole, self
        self.shard_name = shard_name
        """Of the pieces' set in a plan."""
        self.name, self.aliases, self.handle = whole.name, whole.aliases, whole.handle

    def cut(self, read: Callable[[Ints], Tensor | None], pieces: Ints) -> Tensor | None:
        """[len(pieces), size] from the units that `read` gives, or None if it gives none."""
        return recut(read, self.whole.count, self.whole.unit_size, pieces, self.unit_size)

    def part_of(self, values: Tensor, pieces: Ints) -> Tensor:
        """[len(pieces), size] from the whole weight's `values`, in any shape."""
        part = self.cut(Rows(values.reshape(self.whole.count, -1), np.arange(self.whole.count)).read, pieces)
        assert part is not None
        return part

    def assign(self, rows: Rows, values: Tensor) -> None:
        """Overwrite `rows`, which is one of its fields or its gradient, with their part of the whole `values`."""
        if len(own := np.flatnonzero(rows.row_of >= 0)):
            rows.write(own, self.part_of(values, own))

    def gather(self, rows: Rows, owners: Placement, world: Group) -> Tensor:
        """[units, *unit_shape]: the whole of `rows` on every member. All call it together."""
        members = np.isin(np.arange(owners.shape[1]), world.ranks)
        everyone = Placement.of(owners.groups, members[None])
        values = rows.values.new_empty(self.whole.count, *self.whole.unit_shape)
        spans = Router(owners, rows.row_of, world.rank).spans(everyone, values.numel(), self.unit_size, True)
        start_fetch(world, [Load(spans, rows.values, values)])()
        return values

    def _watch(self) -> None:
        """No backward pass reaches a piece."""


class Pieces(Shard):
    """The set whose unit i is piece i of all the weights in one chunk. Its `computing` ranks serve the others."""

    def __init__(self, chunk: int, shards: Sequence[Shard], count: int, copies: int) -> None:
        super().__init__(count, Scope.RANK, copies=copies)
        self.name, self.chunk = pieces_name(chunk), chunk
        self.cut = [PieceTensor(t, self.name, count) for shard in shards for t in shard.tensors.values()]
        self.tensors = {tensor.name: tensor for tensor in self.cut}

    def rearrange(self, computing: Placement, holders: Placement, owners: Placement, rank: int) -> None:
        """The rows ascend whoever serves them, so that a run of pieces is a run of values."""
        self.computing, self._holders = computing, holders
        self.ids = np.flatnonzero(computing[:, rank])
        self.held = self.owned = np.flatnonzero(holders[:, rank])
        self.router = Router(computing, row_lookup(self.held, self.count), rank)
        for tensor in self.cut:
            tensor.rearrange(self.held, self.owned)

    def start_sharing(self, group: Group, values: Mapping[PieceTensor, Tensor]) -> Callable[[], object]:
        """Start to overwrite the `values` [held, size] of each piece's other holders with those of its server."""
        loads = []
        for tensor, rows in values.items():
            spans = self.router.spans(self._holders, tensor.unit_size, tensor.unit_size)
            loads.append(Load(spans._replace(local=[]), rows, rows))
        return start_fetch(group, loads)


def recut(read: Callable[[Ints], Tensor | None], count: int, size: int, wanted: Ints, new_size: int) -> Tensor | None:
    """[len(wanted), new_size]: some blocks of a flat tensor, of which `read` gives `count` blocks of another `size`.

    Only the blocks that are needed are read. What lies beyond the last one is zero.
    """
    result, row = None, 0
    for run in np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1):
        # A run of nothing but padding reads one block too, which tells the type.
        start, end = int(run[0]) * new_size, min((int(run[-1]) + 1) * new_size, count * size)
        first = min(start // size, count - 1)
        if (blocks := read(np.arange(first, -(-end // size)))) is None:
            return None
        if result is None:
            result = torch.zeros(len(wanted), new_size, dtype=blocks.dtype, device=blocks.device)
        values = blocks.reshape(-1)[start - first * size : end - first * size]
        result.view(-1)[row * new_size :][: len(values)] = values
        row += len(run)
    return result
