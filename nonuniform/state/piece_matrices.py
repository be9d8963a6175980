"""Applying a function to whole matrices that FSDP has cut into pieces. Each matrix is computed once in the job."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.partition.layout import Ints
from nonuniform.partition.placement import Placement
from nonuniform.state.matrices import to_matrices, to_units
from nonuniform.state.pieces import Pieces, PieceTensor
from nonuniform.state.sharded import Shard, ShardedTensor
from nonuniform.state.spans import Load, Reduction, Spans, start_fetch


class _Task(NamedTuple):
    """Some matrices of one weight, as this rank sees them."""

    tensor: PieceTensor
    units: int
    """How many units this rank computes."""
    spans: Spans


class PieceMatrices:
    """As `WholeMatrices`. The servers of a chunk's pieces take turns, and each result goes to all owners."""

    def __init__(self, weights: Mapping[ShardedTensor, tuple[Shard, torch.dtype]]) -> None:
        """`weights` has each one's `Pieces`, and the type in which its matrices travel."""
        self._dtypes: dict[Pieces, dict[PieceTensor, torch.dtype]] = {}
        for tensor, (pieces, dtype) in weights.items():
            assert isinstance(pieces, Pieces) and isinstance(tensor, PieceTensor)
            self._dtypes.setdefault(pieces, {})[tensor] = dtype
        self._rounds: dict[Pieces, tuple[object, list[list[_Task]]]] = {}
        """With the router that they were found by, which is new in each plan."""

    def apply(
        self, read: Callable[[ShardedTensor, Ints], Tensor], function: Callable[[Tensor], Tensor], mesh: Mesh
    ) -> dict[ShardedTensor, Tensor]:
        """The results [owned pieces, size]. `read` and `function` are as for `WholeMatrices.apply`."""
        found: dict[ShardedTensor, Tensor] = {}
        for pieces, dtypes in self._dtypes.items():
            if not len(pieces.owned):
                continue
            if pieces not in self._rounds or self._rounds[pieces][0] is not pieces.router:
                self._rounds[pieces] = pieces.router, list(self._fill_rounds(pieces, mesh))
            results = {
                tensor: torch.zeros(len(pieces.owned), tensor.unit_size, dtype=dtype, device=mesh.device)
                for tensor, dtype in dtypes.items()
            }
            inputs: dict[PieceTensor, Tensor] = {}
            for tasks in self._rounds[pieces][1]:
                with mesh.meter.doing("optimizer"):
                    inputs = {t: inputs[t] if t in inputs else read(t, pieces.owned).to(dtypes[t]) for t, _, _ in tasks}
                _compute(tasks, inputs, function, results, mesh)
            with mesh.meter.doing("communication"):
                pieces.start_sharing(mesh.fold, results)()
            found.update(results.items())
        return found

    def _fill_rounds(self, pieces: Pieces, mesh: Mesh) -> Iterator[list[_Task]]:
        """In a round each rank computes up to a chunk's bytes, or else one matrix."""
        ranks, dtypes = np.flatnonzero(pieces.computing.any(axis=0)), self._dtypes[pieces]
        tasks: list[_Task] = []
        staged = np.zeros(len(ranks))
        turn = 0
        # By size, so that the ranks get equal work at the same time.
        for tensor in sorted(dtypes, key=lambda each: (each.whole.matrix == "unit", -each.unit_size)):
            whole = tensor.whole
            unit_bytes = whole.unit_size * dtypes[tensor].itemsize
            together = whole.count
            if whole.matrix == "unit":
                together = int(np.clip(mesh.chunk_bytes // unit_bytes, 1, -(-whole.count // len(ranks))))
            for first in range(0, whole.count, together * len(ranks)):
                units = np.arange(first, min(first + together * len(ranks), whole.count))
                workers = (turn + (units - first) // together) % len(ranks)
                turn = int(workers[-1]) + 1
                load = np.bincount(workers, minlength=len(ranks)) * unit_bytes
                if (staged + load)[(staged > 0) & (load > 0)].max(initial=0) > mesh.chunk_bytes:
                    yield tasks
                    tasks, staged = [], np.zeros(len(ranks))
                staged += load
                working = Placement.of_entries(pieces.computing.groups, whole.count, units, ranks[workers])
                spans = pieces.router.spans(working, whole.unit_size, tensor.unit_size)
                tasks.append(_Task(tensor, int((ranks[workers] == mesh.rank).sum()), spans))
        yield tasks


def _compute(
    tasks: list[_Task],
    inputs: Mapping[PieceTensor, Tensor],
    function: Callable[[Tensor], Tensor],
    results: Mapping[PieceTensor, Tensor],
    mesh: Mesh,
) -> None:
    gathers, returns = [], []
    for tensor, units, spans in tasks:
        rows = inputs[tensor].new_empty(units, *tensor.whole.unit_shape)
        gathers.append(Load(spans, inputs[tensor], rows))
        returns.append(Load(spans, results[tensor], rows))
    with mesh.meter.doing("communication"):
        start_fetch(mesh.fold, gathers)()
    for (tensor, units, _), (_, _, rows) in zip(tasks, gathers, strict=True):
        if units:
            with mesh.meter.doing("optimizer"):
                rows.copy_(to_units(tensor.whole, function(to_matrices(tensor.whole, rows))))
    with mesh.meter.doing("communication"):
        Reduction(mesh.fold, returns).finish()  # Each value has one term, which is added to zero.
