"""The differentiable product of tokens with a rank's units, for dense layers and experts alike."""

from typing import Any, Protocol

import torch
from torch import Tensor

from nonuniform.cpu import matmul
from nonuniform.first_order import first_order
from nonuniform.layers.swiglu import Clamp, swiglu_backward, swiglu_forward
from nonuniform.layers.weight_gradient import WeightGradient
from nonuniform.state.sharded import Shard, add_product


class Weights(Protocol):
    """One use of some weights as a linear map. Under autocast, its result may have another type than its input."""

    gradients: list[WeightGradient]

    def forward(self, rows: Tensor) -> Tensor:
        """[rows, in] -> [rows, out]"""

    def backward(self, gradient: Tensor) -> Tensor:
        """[rows, out] -> [rows, in]"""

    def add_gradients(self, rows: Tensor, gradient: Tensor) -> None:
        """Add to `gradients`, given the input and the output's gradient."""


def product(rows: Tensor, weights: Weights) -> Tensor:
    """[rows, in] -> [rows, out]"""
    return _Product.apply(rows, weights, False, None, *(gradient.ticket for gradient in weights.gradients))


def product_of_swiglu(gate_up: Tensor, weights: Weights, clamp: Clamp | None = None) -> Tensor:
    """[rows, 2, ...] -> [rows, out]. The activation is not saved, since its backward pass makes it again anyway."""
    return _Product.apply(gate_up, weights, True, clamp, *(gradient.ticket for gradient in weights.gradients))


class ColumnParallel:
    """Weights [units, width, in] whose units make the output's columns.

    Several are joined into one product, unless there are so few rows that joining their results copies less.
    """

    def __init__(self, *named: tuple[Shard, str]) -> None:
        self._matrices = [shard[name].detach().flatten(0, 1) for shard, name in named]
        self.gradients = [WeightGradient(shard.tensors[name]) for shard, name in named]

    def forward(self, rows: Tensor) -> Tensor:
        if len(rows) < rows.shape[1]:
            return torch.cat([matmul(rows, matrix.T) for matrix in self._matrices], dim=1)
        return matmul(rows, torch.cat(self._matrices).T)

    def backward(self, gradient: Tensor) -> Tensor:
        if len(gradient) * (len(self._matrices) - 1) >= gradient.shape[1]:
            return matmul(gradient, torch.cat(self._matrices).to(gradient.dtype))
        total = gradient.new_empty(len(gradient), self._matrices[0].shape[1])
        for nth, (part, matrix) in enumerate(zip(self._parts(gradient), self._matrices, strict=True)):
            add_product(total, part, matrix.to(gradient.dtype), overwrite=nth == 0)
        return total

    def add_gradients(self, rows: Tensor, gradient: Tensor) -> None:
        for total, part in zip(self.gradients, self._parts(gradient), strict=True):
            total.add([(0, part.T, rows)])

    def _parts(self, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.split([len(matrix) for matrix in self._matrices], dim=1)


class RowParallel:
    """A weight [units, width, out] whose units take the input's columns."""

    def __init__(self, shard: Shard, name: str) -> None:
        self._matrix = shard[name].detach().flatten(0, 1)
        self.gradients = [WeightGradient(shard.tensors[name])]

    def forward(self, rows: Tensor) -> Tensor:
        return matmul(rows, self._matrix)

    def backward(self, gradient: Tensor) -> Tensor:
        return matmul(gradient, self._matrix.to(gradient.dtype).T)

    def add_gradients(self, rows: Tensor, gradient: Tensor) -> None:
        self.gradients[0].add([(0, rows.T, gradient)])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weights: Weights, gated: bool, clamp: Clamp | None, *tickets: Tensor
    ) -> Tensor:
        ctx.weights, ctx.gated, ctx.clamp = weights, gated, clamp
        ctx.save_for_backward(values)
        return weights.forward(swiglu_forward(values, clamp).flatten(1) if gated else values)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (values,) = ctx.saved_tensors
        gradient = gradient.contiguous()
        for each in ctx.weights.gradients:
            each.await_weight()
        to_values = ctx.weights.backward(gradient)
        if ctx.gated:
            to_values, values = swiglu_backward(values, to_values.view(len(values), *values.shape[2:]), ctx.clamp)
        ctx.weights.add_gradients(values.flatten(1).to(gradient.dtype), gradient)
        return to_values, None, None, None, *[None] * len(ctx.weights.gradients)
