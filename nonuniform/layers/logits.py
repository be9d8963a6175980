"""What the cross-entropy needs of a rank's logits, in bounded memory.

The logits are made a chunk at a time. A chunk has every token and some rows of the weight, so one product adds those
rows' whole gradient. The first chunks are kept for backward, and the others are made again.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nonuniform import cpu
from nonuniform.first_order import first_order
from nonuniform.fusion import WARM_UP_TOKENS, Region
from nonuniform.layers.norm import precise
from nonuniform.layers.weight_gradient import WeightGradient
from nonuniform.state.sharded import add_product

LOGITS_AT_ONCE = 1 << 27
"""A GPU's chunk is large, since each one also adds to the gradient of all tokens."""
KEPT_BYTES = 2 << 30
ROW_MULTIPLE = 256


def summarise_logits(hidden: Tensor, weight: Tensor, gradient: WeightGradient, targets: Tensor) -> Tensor:
    """[tokens, hidden], [blocks, block, hidden] and [tokens] -> [tokens, 2]

    For each token: the log-sum-exp of its logits, and the logit of row `targets`, or 0 if that is negative.
    """
    kept_bytes = KEPT_BYTES if torch.is_grad_enabled() else 0
    return _Summary.apply(hidden, gradient.ticket, weight.detach(), gradient, targets, kept_bytes)


def warm_up_logits(block: int, dtype: torch.dtype, device: torch.device) -> None:
    logits = torch.zeros(WARM_UP_TOKENS, 8192 // block - 1, block, dtype=dtype, device=device)
    log_sums = _log_sums(logits)
    _to_logits(logits, log_sums, log_sums.clone())


@Region
def _log_sums(logits: Tensor) -> Tensor:
    """[tokens, blocks, block] -> [tokens, 1]"""
    wide = precise(logits.flatten(1))
    highest = wide.amax(1, keepdim=True)
    return _exp_(wide - highest).sum(1, keepdim=True).log_().add_(highest)


@Region
def _to_logits(logits: Tensor, log_sums: Tensor, to_log_sums: Tensor) -> Tensor:
    """[tokens, blocks, block], and two [tokens, 1] -> [tokens, blocks * block]"""
    return _exp_(logits.flatten(1) - log_sums).mul_(to_log_sums).to(logits.dtype)


def _exp_(values: Tensor) -> Tensor:
    return values.exp_() if values.is_cuda else cpu.exp_(values)


class _Summary(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, _: Tensor, weight: Tensor, gradient: WeightGradient, targets: Tensor, kept_bytes: int
    ) -> Tensor:
        target_logits = precise(hidden.new_zeros(len(hidden), 1))
        log_sums = torch.full_like(target_logits, -torch.inf)
        hidden = hidden.to(F.linear(hidden[:0], weight.flatten(0, 1)[:0]).dtype)  # As autocast would.
        # One allocation, since many that outlive their neighbours would fragment the heap.
        kept_rows = min(kept_bytes // max(hidden[:, 0].nbytes, 1), weight.shape[:2].numel())
        kept = hidden.new_empty(kept_rows * len(hidden))
        for start, blocks in _chunks(hidden, weight):
            logits = _logits(hidden, blocks, _room(kept, hidden, start, blocks))
            column, here = _find(targets - start, logits)
            target_logits += logits.flatten(1).gather(1, column) * here
            log_sums = log_sums.logaddexp(_log_sums(logits))
        ctx.gradient = gradient
        ctx.save_for_backward(hidden, weight, targets, log_sums, kept)
        return torch.cat([log_sums, target_logits], dim=1)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, log_sums, kept = ctx.saved_tensors
        to_log_sums, to_target = (part.contiguous() for part in gradient.split(1, dim=1))
        to_hidden = torch.zeros_like(hidden, dtype=log_sums.dtype)
        for start, blocks in _chunks(hidden, weight):
            blocks = blocks.to(hidden.dtype)
            if (logits := _room(kept, hidden, start, blocks)) is None:
                logits = _logits(hidden, blocks, None)
            to_logits = _to_logits(logits, log_sums, to_log_sums)
            # A target's two terms nearly cancel, so they are added before they are rounded.
            column, here = _find(targets - start, logits)
            both = (logits.flatten(1).gather(1, column) - log_sums).exp() * to_log_sums + to_target * here
            to_logits.scatter_(1, column, both.to(to_logits.dtype))
            add_product(to_hidden, to_logits, blocks.flatten(0, 1))
            ctx.gradient.add([(start, to_logits.T, hidden)])
        return to_hidden, None, None, None, None, None


def _chunks(hidden: Tensor, weight: Tensor) -> list[tuple[int, Tensor]]:
    """Each chunk's first row, and its blocks of the weight."""
    if not len(hidden):
        return []
    block = weight.shape[1]
    fitting = (LOGITS_AT_ONCE if hidden.is_cuda else cpu.LOGITS_AT_ONCE) // len(hidden)
    length = max(fitting // ROW_MULTIPLE, 1) * ROW_MULTIPLE // block
    return [(first * block, weight[first : first + length]) for first in range(0, len(weight), length)]


def _room(kept: Tensor, hidden: Tensor, start: int, blocks: Tensor) -> Tensor | None:
    """The part of `kept` for a chunk's logits, if it has one: [tokens, blocks, block]."""
    shape = torch.Size([len(hidden), *blocks.shape[:2]])
    room = kept[start * len(hidden) :][: shape.numel()]
    return room.view(shape) if len(room) == shape.numel() else None


def _logits(hidden: Tensor, blocks: Tensor, room: Tensor | None) -> Tensor:
    """-> [tokens, blocks, block]"""
    logits = hidden.new_empty(len(hidden), *blocks.shape[:2]) if room is None else room
    add_product(logits.flatten(1), hidden, blocks.flatten(0, 1).T.to(hidden.dtype), overwrite=True)
    return logits


def _find(offsets: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Two [tokens, 1]: each target's column in a chunk, or any if it is not there; and whether it is there."""
    column = offsets.clamp(0, logits.shape[1:].numel() - 1)
    return column[:, None], (column == offsets)[:, None]
