"""Differentiable collectives. Each rank's loss is a part of one sum, so each backward is the adjoint."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nonuniform.comm.group import Group

Linear = Callable[[Tensor], Tensor]


class _WithAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, operation: Linear, adjoint: Linear) -> Tensor:
        ctx.adjoint = adjoint
        return operation(values).detach()  # It may be a view, which autograd would not let the caller change.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(gradient), None, None


def _apply(group: Group, values: Tensor, operation: Linear, adjoint: Linear) -> Tensor:
    return values if group.size == 1 else _WithAdjoint.apply(values, operation, adjoint)


def gather(values: Tensor, rows: list[int], group: Group) -> Tensor:
    """[rows[index], ...] -> [sum(rows), ...]"""
    return _apply(group, values, lambda x: group.gather(x, rows), lambda g: group.reduce_scatter(g, rows))


def reduce_scatter(values: Tensor, rows: list[int], group: Group) -> Tensor:
    """[sum(rows), ...] -> [rows[index], ...], summed over the members."""
    return _apply(group, values, lambda x: group.reduce_scatter(x, rows), lambda g: group.gather(g, rows))


def start_all_to_all(values: Tensor, send: list[int], receive: list[int], group: Group) -> Callable[[], Tensor]:
    """Start an uneven all-to-all and return the call that finishes it.

    Whatever is computed between the two overlaps with the transfer, in backward as well.
    """
    if group.size == 1:
        return lambda: values
    in_flight: list[Callable[[], Tensor]] = []

    def starter(outgoing: list[int], incoming: list[int]) -> Linear:
        def start(rows: Tensor) -> Tensor:
            in_flight.append(group.start_all_to_all(rows, outgoing, incoming))
            return rows.new_empty(0)

        return start

    def finish(_: Tensor) -> Tensor:
        return in_flight.pop()()

    ticket = _WithAdjoint.apply(values, starter(send, receive), finish)
    return lambda: _WithAdjoint.apply(ticket, finish, starter(receive, send))
