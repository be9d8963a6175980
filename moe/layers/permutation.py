"""Differentiable reorderings of token rows. Every backward is a gather too: no atomics, no zero fill."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nonuniform.partition.layout import Ints


def transposed_blocks(sizes: Ints, device: torch.device) -> Tensor:
    """The index that takes rows stored in blocks of `sizes` [a, b] to the order of `sizes.T`."""
    starts = (sizes.cumsum() - sizes.ravel()).reshape(sizes.shape).T.ravel()
    lengths, total = sizes.T.ravel(), int(sizes.sum())
    shifts, repeats = torch.from_numpy(np.stack([starts - (lengths.cumsum() - lengths), lengths])).to(
        device, non_blocking=True
    )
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
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.back), None, None


class Fanout:
    """A row for some of the tokens' choices. `picks[i]` is row i's position among the [tokens * k] choices."""

    def __init__(self, picks: Tensor, tokens: int, k: int) -> None:
        self.picks, self.token_of = picks, picks // k
        self.sorted_picks, self.by_token = picks.sort()
        self.first_row = torch.searchsorted(self.sorted_picks, torch.arange(tokens, device=picks.device) * k)

    def spread(self, hidden: Tensor) -> Tensor:
        """[tokens, width] -> [rows, width]"""
        return _Spread.apply(hidden, self)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """[rows, width] and [tokens, k] -> [tokens, width]: each token's weighted sum."""
        return _Combine.apply(rows, weights.flatten().index_select(0, self.picks).to(rows.dtype), self)

    def sum_by_token(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        if len(rows) == 0:
            return rows.new_zeros(len(self.first_row), rows.shape[1])
        weights = None if weights is None else weights.detach()[self.by_token]
        return F.embedding_bag(self.by_token, rows.detach(), self.first_row, mode="sum", per_sample_weights=weights)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, fanout: Fanout) -> Tensor:
        ctx.fanout = fanout
        return hidden.index_select(0, fanout.token_of)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.fanout.sum_by_token(gradient), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, fanout: Fanout) -> Tensor:
        ctx.fanout = fanout
        ctx.save_for_backward(rows, weights)
        return fanout.sum_by_token(rows, weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weights = ctx.saved_tensors
        spread = gradient.index_select(0, ctx.fanout.token_of)
        to_weights = torch.linalg.vecdot(spread, rows)
        return spread.mul_(weights[:, None]), to_weights, None
