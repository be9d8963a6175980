"""A router's balance loss and z-loss, and how they join the backward pass. See docs/guarantees.md."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nonuniform.comm.tokens import TokenSlice
from nonuniform.partition.layout import Scope
from nonuniform.state.sharded import Tally


def real_mask(tokens: TokenSlice) -> Tensor | None:
    """[my tokens]: which are no padding. None if the pass has no documents."""
    return None if tokens.documents is None else tokens.documents.real[tokens.mine]


def real_count(tokens: TokenSlice) -> int:
    """The number of this rank's tokens that are no padding."""
    if tokens.documents is None:
        return tokens.mine.stop - tokens.mine.start
    return int(tokens.documents.is_real.ravel()[tokens.mine].sum())


def sum_over_tokens(values: Tensor, tokens: TokenSlice) -> Tensor:
    """[my tokens, ...] -> []. It leaves out padding."""
    if (real := real_mask(tokens)) is None:
        return values.sum()
    return values.where(real.view(-1, *[1] * (values.dim() - 1)), 0).sum()


def sequence_balance(chosen: Tensor, probabilities: Tensor, tokens: TokenSlice, together: int = 1) -> Tensor:
    """This rank's part of `E * sum(f_e * P_e)` times the length, over the sequences. Only `f` needs the other ranks.

    `chosen` is [my tokens, k], and `probabilities` [my tokens, experts]. Each run of `together` samples counts as one
    sequence.
    """
    if together == 1 and not tokens.batch.pooled:  # Then each of attention's groups has whole sequences.
        tokens = tokens.in_scope(tokens.mesh.layout.scope_of(Scope.ATTENTION))
    length, experts, before = together * tokens.seq_len, probabilities.shape[1], tokens.mine.start - tokens.span.start
    sequence = torch.arange(before, before + len(chosen), device=chosen.device) // length
    counts = _count(sequence[:, None] * experts + chosen, sum(tokens.rows) // length * experts, tokens)
    counts = tokens.group.all_reduce(counts).view(-1, experts).to(probabilities.dtype)
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    return experts * sum_over_tokens(shares[sequence] * probabilities, tokens)


class BatchBalance(Tally):
    """The balance loss with the experts' shares of the last committed step.

    `excess` [experts] is `E * f_e - 1`. So zeros, which any source of weights gives at first, stand for even shares.
    """

    excess: Tensor

    def __init__(self, experts: int) -> None:
        super().__init__(experts, self._remember)
        self.register_buffer("excess", torch.zeros(experts, dtype=torch.float64))

    def forward(self, probabilities: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, experts] -> []: this rank's part of `E * sum(f_e * P_e)` times the number of tokens."""
        return sum_over_tokens(probabilities * (self.excess + 1).to(probabilities.dtype), tokens)

    def count(self, chosen: Tensor, tokens: TokenSlice) -> None:
        """Add a pass's choices [my tokens, k] to the shares for the next step."""
        self.add(_count(chosen, self.size, tokens))

    def _remember(self, counts: Tensor) -> None:
        total = counts.sum()
        self.excess.copy_((self.size * counts - total) / total.clamp(min=1))


def _count(cells: Tensor, size: int, tokens: TokenSlice) -> Tensor:
    """[my tokens, k] -> [size]: how often each number occurs, except in padding."""
    real = real_mask(tokens)
    ones = torch.ones_like(cells) if real is None else real[:, None].expand_as(cells).long()
    return cells.new_zeros(size).scatter_add_(0, cells.flatten(), ones.flatten())


def with_loss(values: Tensor, loss: Tensor, factor: Callable[[], float | Tensor], record: Callable[[], None]) -> Tensor:
    """`values`, with `loss * factor()` added to whatever is backpropagated through them.

    The first backward calls `record`. So a forward that is recomputed is recorded once.
    """
    return _WithLoss.apply(values, loss, factor, record)


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, loss: Tensor, factor: Callable[[], float | Tensor], record: Callable[[], None]
    ) -> Tensor:
        ctx.like, ctx.factor, ctx.record = loss.detach(), factor, record
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        if ctx.record is not None:
            ctx.record()
            ctx.record = None
        to_loss = torch.ones_like(ctx.like).mul_(ctx.factor()) if ctx.needs_input_grad[1] else None
        return gradient, to_loss, None, None
