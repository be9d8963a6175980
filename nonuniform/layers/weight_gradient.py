"""Weights' gradients that go from their matrix products straight into the job's float32 sum.

Nothing in backward waits for them, so they can also be put off until the tokens' gradients travel.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from nonuniform.state.sharded import ShardedTensor, Term, add_product
from nonuniform.torch_private import backward_priority, set_backward_priority, will_accumulate, will_run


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
            set_backward_priority(self.ticket.grad_fn, max(turn, tensor.last_turn))

    def await_weight(self) -> None:
        """Call it before backward reads a weight that autograd has not saved."""
        self._tensor.before_use()

    def add(self, terms: Iterable[Term]) -> None:
        """Add the products of `terms`, unless this backward pass does not ask for the weight's gradient."""
        node = self.ticket.grad_fn
        if node is None or not will_run(node):
            return
        self._postponed.append(terms)
        if self._turn is None and _goes_to_the_step(self._tensor, node):
            self._tensor.add_to_gradient(_take(self._postponed))


def _goes_to_the_step(tensor: ShardedTensor, node: Any) -> bool:
    """Outside a job, and under `torch.autograd.grad`, autograd gets the gradient instead."""
    return tensor.collects and will_accumulate(node.next_functions[0][0])


def _take(postponed: list[Iterable[Term]]) -> Iterator[Term]:
    while postponed:
        yield from postponed.pop()


class _ToWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, tensor: ShardedTensor, postponed: list[Iterable[Term]]) -> Tensor:
        ctx.tensor, ctx.postponed = tensor, postponed
        return parameter.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None, None]:
        tensor, terms = ctx.tensor, _take(ctx.postponed)
        if _goes_to_the_step(tensor, ctx):
            tensor.add_to_gradient(terms)
            return None, None, None
        gradient = torch.zeros_like(tensor.parameter, dtype=tensor.state_dtype)
        for start, left, right in terms:
            add_product(gradient.flatten(0, -2)[start : start + len(left)], left, right)
        return gradient, None, None
