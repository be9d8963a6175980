"""The grouped matrix product, in which each expert takes a run of the rows."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nonuniform import cpu
from nonuniform.copies import HostCopy, to_device
from nonuniform.layers.weight_gradient import WeightGradient
from nonuniform.partition.layout import Ints
from nonuniform.state.sharded import Shard, Term

GroupedLinear = Callable[[Tensor, Tensor, Ints], Tensor]


class RowCounts:
    """The number of rows for each of a rank's experts. They may come from the host or from the device."""

    def __init__(self, counts: Ints | Tensor, device: torch.device) -> None:
        if isinstance(counts, Tensor):
            self.ends = counts.cumsum(0, dtype=torch.int32)
            self._counts: Ints | HostCopy = HostCopy(counts)
        else:
            self.ends = to_device(counts.cumsum(dtype=np.int32), device)
            self._counts = counts

    @property
    def sizes(self) -> Ints:
        """On the host. A GPU's grouped kernel needs only `ends`, so there they are first read in backward."""
        return self._counts.values if isinstance(self._counts, HostCopy) else self._counts


class ExpertWeights:
    """`Weights` [experts, out, in]. With a `turn`, their gradient waits for that place in backward."""

    def __init__(self, experts: Shard, name: str, counts: RowCounts, turn: int | None) -> None:
        self._weights, self._counts = experts[name].detach(), counts
        self.gradients = [WeightGradient(experts.tensors[name], turn)]

    def forward(self, rows: Tensor) -> Tensor:
        return _multiply(rows, self._weights.transpose(1, 2), self._counts)

    def backward(self, gradient: Tensor) -> Tensor:
        return _multiply(gradient, self._weights.to(gradient.dtype), self._counts)

    def add_gradients(self, rows: Tensor, gradient: Tensor) -> None:
        self.gradients[0].add(self._terms(rows, gradient))

    def _terms(self, rows: Tensor, gradient: Tensor) -> Iterator[Term]:
        """One product an expert, since the grouped kernel can neither add to its output nor widen it."""
        sizes, height = self._counts.sizes.tolist(), self._weights.shape[1]
        for expert, (left, right) in enumerate(zip(gradient.T.split(sizes, dim=1), rows.split(sizes), strict=True)):
            if sizes[expert]:
                yield expert * height, left, right


def grouped_linear(rows: Tensor, weights: Tensor, sizes: Ints) -> Tensor:
    """[rows, in] and [experts, out, in] -> [rows, out], under autograd. Expert e takes the next `sizes[e]` rows."""
    return _multiply(rows, zero_idle_gradients(weights, sizes).transpose(1, 2), RowCounts(sizes, rows.device))


def zero_idle_gradients(weights: Tensor, sizes: Ints) -> Tensor:
    """`weights` [experts, ...], whose gradient will be zero for each expert with no rows.

    Some GPUs' grouped products leave that part of the gradient unwritten (pytorch/pytorch 172439).
    """
    return weights if sizes.all() or not sizes.any() else _ZeroIdleGradients.apply(weights, sizes)


def _multiply(rows: Tensor, matrices: Tensor, counts: RowCounts) -> Tensor:
    """[rows, in] and [experts, in, out] -> [rows, out]"""
    if len(rows) == 0:
        return rows @ matrices[:0].sum(0)  # Empty, but backward still passes through both.
    if _has_grouped_kernel(matrices):
        return F.grouped_mm(rows, matrices, offs=counts.ends)
    return torch.cat(list(map(cpu.matmul, rows.split(counts.sizes.tolist()), matrices.unbind())))


class _ZeroIdleGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, sizes: Ints) -> Tensor:
        ctx.idle = to_device(np.flatnonzero(sizes == 0), weights.device)
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.index_fill_(0, ctx.idle, 0), None  # The product made it, and nothing else has it.


def _has_grouped_kernel(weights: Tensor) -> bool:
    aligned = all(size * weights.element_size() % 16 == 0 for size in weights.shape[1:])
    if weights.is_cuda:
        return aligned and weights.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weights.device)[0] >= 8
    loop_is_faster = cpu.prefers_onednn(weights.dtype) and not torch.is_grad_enabled()
    return aligned and weights.dtype != torch.float64 and not loop_is_faster
