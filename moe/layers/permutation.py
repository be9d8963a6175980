"""Differentiable reorderings of token rows. Every backward is a gather too: no atomics, no zero fill."""

from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nonuniform.copies import to_device
from nonuniform.first_order import first_order
from nonuniform.fusion import WARM_UP_TOKENS, Region
from nonuniform.layers.norm import precise
from nonuniform.partition.layout import Ints


def transposed_blocks(sizes: Ints, device: torch.device) -> Tensor:
    """The index that takes rows stored in blocks of `sizes` [a, b] to the order of `sizes.T`."""
    starts = (sizes.cumsum() - sizes.ravel()).reshape(sizes.shape).T.ravel()
    lengths, total = sizes.T.ravel(), int(sizes.sum())
    shifts, repeats = to_device(np.stack([starts - (lengths.cumsum() - lengths), lengths]), device)
    return shifts.repeat_interleave(repeats, output_size=total) + torch.arange(total, device=device)


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class Reorder(torch.autograd.Function):
    """`rows[order]`, where `back` is the inverse of `order`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, back: Tensor) -> Tensor:
        ctx.back = back
        return rows.index_select(0, order)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.back), None, None


class Fanout:
    """A row for some of the tokens' choices. `picks[i]` is row i's position among the [tokens * k] choices."""

    def __init__(self, picks: Tensor, tokens: int, k: int) -> None:
        self.picks, self.token_of = picks, picks // k
        numbers = torch.arange(len(picks), device=picks.device)
        self.row_of = picks.new_full((tokens * k,), -1).scatter_(0, picks, numbers).view(tokens, k)
        """-1 for a choice that has no row here."""

    def spread(self, hidden: Tensor) -> Tensor:
        """[tokens, width] -> [rows, width]"""
        return _Spread.apply(hidden, self)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """[rows, width] and [tokens, k] -> [tokens, width]: each token's weighted sum."""
        return _Combine.apply(rows, weights.flatten().index_select(0, self.picks).to(rows.dtype)[:, None], self)

    def sum_by_token(self, rows: Tensor, weights: Tensor) -> Tensor:
        """[rows, width] and [rows, 1] -> [tokens, width]"""
        if len(rows) == 0:
            return rows.new_zeros(len(self.row_of), rows.shape[1])
        return _weighted_sums(rows.contiguous(), weights, self.row_of)


def warm_up_fanout(width: int, k: int, dtype: torch.dtype, device: torch.device) -> None:
    fanout = Fanout(torch.arange(WARM_UP_TOKENS * k - 2, device=device), WARM_UP_TOKENS, k)
    hidden = torch.zeros(WARM_UP_TOKENS, width, dtype=dtype, device=device, requires_grad=True)
    fanout.combine(fanout.spread(hidden), hidden.new_ones(WARM_UP_TOKENS, k)).sum().backward()


@Region
def _weighted_sums(rows: Tensor, weights: Tensor, row_of: Tensor) -> Tensor:
    index = row_of.clamp(min=0)
    factors = weights[index, 0] * (row_of >= 0)
    if not torch.compiler.is_compiling():  # Unfused, the form below would write out all the rows again.
        return F.embedding_bag(index, rows, mode="sum", per_sample_weights=factors)
    terms = (precise(rows[index[:, choice]]) * factors[:, choice, None] for choice in range(index.shape[1]))
    return reduce(torch.add, terms).to(rows.dtype)


@Region
def _to_rows_and_weights(gradient: Tensor, token_of: Tensor, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """`token_of` and `weights` are [rows, 1]."""
    spread = gradient.index_select(0, token_of[:, 0])
    to_weights = (spread * rows).sum(1, keepdim=True)
    return spread.mul_(weights), to_weights


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, fanout: Fanout) -> Tensor:
        ctx.fanout = fanout
        return hidden.index_select(0, fanout.token_of)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.fanout.sum_by_token(gradient, gradient.new_ones(len(gradient), 1)), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, fanout: Fanout) -> Tensor:
        ctx.fanout = fanout
        ctx.save_for_backward(rows, weights)
        return fanout.sum_by_token(rows, weights)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weights = ctx.saved_tensors
        to_rows, to_weights = _to_rows_and_weights(gradient.contiguous(), ctx.fanout.token_of[:, None], rows, weights)
        return to_rows, to_weights, None
