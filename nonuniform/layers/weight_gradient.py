"""Weights' gradients that go from their matrix products straight into the job's float32 sum.

Nothing in backward waits for them, so they can also be put off until the tokens' gradients travel.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nonuniform.state.sharded import ShardedTensor
from nonuniform.torch_private import backward_priority, set_backward_priority, will_run

Term = tuple[int, Tensor, Tensor]
"""The arguments of `ShardedTensor.add_to_gradient`."""


def reserve_turn() -> int:
    """A place in the order of backward, which undoes the operations of forward in reverse.

    Reserved between the start and the end of a transfer, it comes while that transfer's gradient travels.
    """
    node = torch.empty(0, requires_grad=True).clone().grad_fn
    return 0 if node is None else backward_priority(node)


class WeightGradient:
    """The gradient from one use of a weight. An autograd function takes `ticket` as an input in the weight's place.

    Its backward calls `add`, and returns None for the ticket. With a `turn`, the products wait until then.
    """

    def __init__(self, tensor: ShardedTensor, turn: int | None = None) -> None:
        self._tensor, self._turn = tensor, turn
        self._postponed: list[Iterable[Term]] = []
        self.ticket: Tensor = _ToWeight.apply(tensor.parameter, tensor, self._postponed)
        if turn is not None and self.ticket.grad_fn is not None:
            set_backward_priority(self.ticket.grad_fn, turn)

    def add(self, terms: Iterable[Term]) -> None:
        """Add the products of `terms`, unless this backward pass does not ask for the weight's gradient."""
        if self.ticket.grad_fn is None or not will_run(self.ticket.grad_fn):
            return
        self._postponed.append(terms)
        if self._turn is None:
            _add_postponed(self._tensor, self._postponed)


def _add_postponed(tensor: ShardedTensor, postponed: list[Iterable[Term]]) -> None:
    while postponed:
        for term in postponed.pop():
            tensor.add_to_gradient(*term)


class _ToWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, tensor: ShardedTensor, postponed: list[Iterable[Term]]) -> Tensor:
        ctx.tensor, ctx.postponed = tensor, postponed
        return parameter.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None, None]:
        _add_postponed(ctx.tensor, ctx.postponed)
        return ctx.tensor.uncollected_gradient(), None, None
