"""Nothing in backward waits for a weight's gradient, so it can be computed while the tokens' gradients travel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nonuniform.torch_private import backward_priority, set_backward_priority

Product = Callable[[Tensor, Tensor], Tensor]


def reserve_turn() -> int:
    """A place in the order of backward, which undoes the operations of forward in reverse.

    Reserved between the start and the end of a transfer, it comes while that transfer's gradient travels.
    """
    node = torch.empty(0, requires_grad=True).clone().grad_fn
    return 0 if node is None else backward_priority(node)


def with_late_weight_gradient(product: Product, rows: Tensor, weights: Tensor, turn: int) -> Tensor:
    """`product(rows, weights)`. Backward finds the rows' gradient at once, and the weights' only at `turn`."""
    if not (torch.is_grad_enabled() and weights.requires_grad):
        return product(rows, weights)
    postponed: list[Callable[[], Tensor]] = []
    ticket = _ToWeights.apply(weights, postponed)
    set_backward_priority(ticket.grad_fn, turn)
    return _ToRows.apply(rows, ticket, product, weights.detach().requires_grad_(), postponed)


class _ToWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, postponed: list[Callable[[], Tensor]]) -> Tensor:
        ctx.postponed = postponed
        return weights.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.postponed.pop()(), None


class _ToRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ticket: Tensor, product: Product, weights: Tensor, postponed: list) -> Tensor:
        with torch.enable_grad():
            output = product(rows := rows.detach().requires_grad_(), weights)
        ctx.graph, ctx.postponed = (output, rows, weights), postponed
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        (output, rows, weights), ctx.graph = ctx.graph, None
        ctx.postponed.append(lambda: torch.autograd.grad(output, weights, gradient)[0])
        (to_rows,) = torch.autograd.grad(output, rows, gradient, retain_graph=True)
        return to_rows, gradient.new_empty(0), None, None, None
