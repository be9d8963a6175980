"""What the cross-entropy needs of a rank's logits, without ever holding all of them.

The logits are made a chunk at a time, and again in backward. A chunk has every token and a few rows of the weight, so
one product writes those rows' gradient, and nothing is added to it afterwards.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nonuniform.layers.norm import precise

LOGITS_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 27}
"""A CPU's chunk stays in its cache. A GPU's is large, since each chunk also adds to the gradient of all tokens."""
ROW_MULTIPLE = 256


def summarise_logits(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """[tokens, hidden], [rows, hidden] and [tokens] -> [tokens, 2]

    For each token: the log-sum-exp of its logits, and the logit of row `targets`, or 0 if that is negative.
    """
    return _Summary.apply(hidden, weight, targets)


class _Chunk(NamedTuple):
    rows: slice
    logits: Tensor
    """[tokens, rows], in float32 at least."""
    column: Tensor
    """[tokens, 1]: that of each token's target, or any if it is not in this chunk."""
    here: Tensor
    """[tokens, 1]: whether it is."""


class _Summary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        target_logits = precise(hidden.new_zeros(len(hidden), 1))
        log_sums = torch.full_like(target_logits, -torch.inf)
        for _, logits, column, here in _chunks(hidden, weight, targets):
            target_logits += logits.gather(1, column) * here
            highest = logits.amax(1, keepdim=True)
            sums = logits.sub_(highest).exp_().sum(1, keepdim=True)
            log_sums = log_sums.logaddexp(highest + sums.log())
        ctx.save_for_backward(hidden, weight, targets, log_sums)
        return torch.cat([log_sums, target_logits], dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, targets, log_sums = ctx.saved_tensors
        to_hidden, to_weight = precise(torch.zeros_like(hidden)), torch.empty_like(weight)
        if not len(hidden):
            return to_hidden.to(hidden.dtype), to_weight.zero_(), None
        for rows, logits, column, here in _chunks(hidden, weight, targets):
            to_logits = logits.sub_(log_sums).exp_().mul_(gradient[:, :1])
            to_logits = to_logits.scatter_add_(1, column, gradient[:, 1:] * here).to(weight.dtype)
            to_hidden += to_logits @ weight[rows]
            torch.mm(to_logits.T, hidden, out=to_weight[rows])
        return to_hidden.to(hidden.dtype), to_weight, None


def _chunks(hidden: Tensor, weight: Tensor, targets: Tensor) -> Iterator[_Chunk]:
    if not len(hidden):
        return
    fitting = LOGITS_AT_ONCE["cuda" if hidden.is_cuda else "cpu"] // len(hidden)
    length = max(fitting // ROW_MULTIPLE, 1) * ROW_MULTIPLE
    for start in range(0, len(weight), length):
        rows = slice(start, start + length)
        logits = precise(F.linear(hidden, weight[rows]))
        offset = targets[:, None] - start
        column = offset.clamp(0, logits.shape[1] - 1)
        yield _Chunk(rows, logits, column, column == offset)
