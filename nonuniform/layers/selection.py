"""Products with only some of a rank's units, or for only some of the tokens, without copies of the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nonuniform.cpu import matmul
from nonuniform.first_order import first_order
from nonuniform.layers.product import ColumnParallel, RowParallel, Weights
from nonuniform.layers.weight_gradient import WeightGradient
from nonuniform.partition.layout import Ints
from nonuniform.state.sharded import Shard


class Selection:
    """The ascending units `ids`, of those in `shard` that this rank computes with. The default is all of them."""

    def __init__(self, shard: Shard, ids: Ints | None = None) -> None:
        self.shard, self.ids = shard, shard.ids if ids is None else ids
        self.spans: list[slice] | None = None
        """Its runs of rows in the shard's weights, at least one. None stands for the default."""
        if ids is not None:
            chosen = np.zeros(len(shard.ids) + 2, bool)
            chosen[1 + shard.ids.searchsorted(ids)] = True
            edges = np.flatnonzero(chosen[1:] != chosen[:-1]).reshape(-1, 2).tolist()
            self.spans = [slice(*edge) for edge in edges] or [slice(0, 0)]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, name: str) -> Tensor:
        """[len(self), *unit_shape], for small weights such as biases."""
        weight = self.shard[name]
        return weight if self.spans is None else _joined([weight[span] for span in self.spans])


def column_parallel(*named: tuple[Selection, str]) -> Weights:
    """`ColumnParallel` for selected units."""
    if all(units.spans is None for units, _ in named):
        return ColumnParallel(*((units.shard, name) for units, name in named))
    return _Selected(named, makes_columns=True)


def row_parallel(units: Selection, name: str) -> Weights:
    """`RowParallel` for selected units."""
    return RowParallel(units.shard, name) if units.spans is None else _Selected([(units, name)], makes_columns=False)


class _Selected:
    """It keeps views of the weights, and joins them for each product, so that no copy waits for backward."""

    def __init__(self, named: Sequence[tuple[Selection, str]], makes_columns: bool) -> None:
        self._makes_columns = makes_columns
        self.gradients: list[WeightGradient] = []
        self._matrices: list[Tensor] = []
        self._places: list[tuple[WeightGradient, int]] = []
        """For each matrix, its gradient and its first row there."""
        for units, name in named:
            weight = units.shard[name].detach()
            self.gradients.append(WeightGradient(units.shard.tensors[name]))
            for span in units.spans or [slice(0, len(weight))]:
                self._matrices.append(weight[span].flatten(0, 1))
                self._places.append((self.gradients[-1], span.start * weight.shape[1]))

    def forward(self, rows: Tensor) -> Tensor:
        matrix = _joined(self._matrices)
        return matmul(rows, matrix.T if self._makes_columns else matrix)

    def backward(self, gradient: Tensor) -> Tensor:
        matrix = _joined(self._matrices).to(gradient.dtype)
        return matmul(gradient, matrix if self._makes_columns else matrix.T)

    def add_gradients(self, rows: Tensor, gradient: Tensor) -> None:
        by_unit, other = (gradient, rows) if self._makes_columns else (rows, gradient)
        parts = by_unit.split([len(matrix) for matrix in self._matrices], dim=1)
        for (total, start), part in zip(self._places, parts, strict=True):
            total.add([(start, part.T, other)])


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def take_rows(values: Tensor, rows: Sequence[slice]) -> tuple[Tensor, ...]:
    """`values` itself, and each of its `rows`.

    Backward adds the gradients of those in place to that of the first, which nothing else may hold. With plain
    slices, autograd would fill and add a tensor of all tokens for each.
    """
    return _TakeRows.apply(values, rows)


def add_rows(total: Tensor, rows: Sequence[slice], parts: Sequence[Tensor]) -> Tensor:
    """Add each of `parts` to its `rows` of `total`, in place. Unlike autograd's own, backward copies nothing."""
    return _AddRows.apply(total, rows, *parts)


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Sequence[slice]) -> tuple[Tensor, ...]:
        ctx.rows = rows
        return tuple(values[some] for some in (slice(None), *rows))

    @staticmethod
    @first_order
    def backward(ctx: Any, total: Tensor, *gradients: Tensor) -> tuple[Tensor, None]:
        for rows, gradient in zip(ctx.rows, gradients, strict=True):
            total[rows].add_(gradient)
        return total, None


class _AddRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, rows: Sequence[slice], *parts: Tensor) -> Tensor:
        ctx.rows = rows
        ctx.mark_dirty(total)
        for some, part in zip(rows, parts, strict=True):
            total[some].add_(part)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, *(gradient[rows] for rows in ctx.rows)
