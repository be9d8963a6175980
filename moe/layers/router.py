"""The top-k router. It picks logical experts, and never sees where they are."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe.architecture import Routing
from moe.layers.jitter import noise
from nonuniform.comm.tokens import TokenSlice
from nonuniform.fusion import WARM_UP_TOKENS, Fusing
from nonuniform.layers.norm import precise
from nonuniform.state.seeded import keyed_generator
from nonuniform.state.sharded import can_widen

_TINY = 1e-20


class Choices(NamedTuple):
    experts: Tensor
    """[tokens, k]"""
    weights: Tensor
    """[tokens, k]"""
    logits: Tensor
    """[tokens, experts]"""
    probabilities: Tensor
    """[tokens, experts]: the scores, scaled to sum to 1."""
    dropped: Tensor | None = None
    """[tokens, k]: the choices that are beyond their expert's capacity, if it has one."""


class Groups(NamedTuple):
    """The experts form a `number` of equal groups, and a token chooses only within its `kept` best groups."""

    number: int
    kept: int
    summed: int = 2
    """A group's merit is the sum of its best so many experts'."""


class Router(Fusing):
    """Chooses the experts with the highest scores plus `bias`, and weighs them by their scores alone.

    Args:
        hidden: The width of the model.
        experts: The number of experts.
        top_k: How many of them a token gets.
        routing: The losses, the bias's update and the jitter.
        normalise: Scales a token's weights to sum to 1. Without `sigmoid`, that is a softmax over the top k.
        dtype: The type of the weights.
        key: Seeds the weights and the noise.
        layers: The number of routers that the losses are averaged over.
        init_std: The standard deviation of the first weights.
        sigmoid: The scores are the logits' sigmoids, and not their softmax.
        scale: Multiplies the weights, after `normalise`.
        groups: Limits a token to some groups of experts.
        logit_bias: Adds a trained bias to the logits, which starts at zero.
    """

    bias: Tensor

    def __init__(
        self,
        hidden: int,
        experts: int,
        top_k: int,
        routing: Routing,
        *,
        normalise: bool,
        dtype: torch.dtype,
        key: tuple[int | str, ...],
        layers: int = 1,
        init_std: float = 0.02,
        sigmoid: bool = False,
        scale: float = 1.0,
        groups: Groups | None = None,
        logit_bias: bool = False,
    ) -> None:
        super().__init__()
        self.top_k, self.routing, self.normalise, self.key, self.layers = (top_k, routing, normalise, key, layers)
        self.sigmoid, self.scale, self.groups = sigmoid, scale, groups
        drawn = keyed_generator(*key).standard_normal((experts, hidden), np.float32)
        self.weight = nn.Parameter((torch.from_numpy(drawn) * init_std).to(dtype))
        self.register_buffer("bias", torch.zeros(experts, dtype=torch.float32))
        self.logit_bias = nn.Parameter(torch.zeros(experts, dtype=dtype)) if logit_bias else None

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Choices:
        """`hidden` is [my tokens, hidden]."""
        logits = self._logits(self._jittered(hidden, tokens))
        if self.logit_bias is not None:
            logits = logits + self.logit_bias
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(1)
        experts = self._choose(logits.detach(), scores.detach())
        weights = scores.gather(1, experts)
        if self.normalise:
            weights = _shares(weights)
        if self.scale != 1:
            weights = weights * self.scale
        return Choices(experts, weights, logits, _shares(scores) if self.sigmoid else scores)

    def loss(self, choices: Choices, tokens: TokenSlice) -> Tensor:
        """This rank's part of the balance loss and z-loss, as sums over tokens like the cross-entropy."""
        total = choices.logits.new_zeros(())
        if self.routing.aux_loss_coef:
            total = total + self.routing.aux_loss_coef * self._balance(choices, tokens)
        if self.routing.z_loss_coef:
            total = total + self.routing.z_loss_coef * choices.logits.logsumexp(1).square().sum()
        return total / self.layers

    def update_bias(self, counts: Tensor) -> None:
        """Nudge the choice towards the experts that got fewer than their share of a step's tokens."""
        if self.routing.bias_update_rate:
            self.bias += self.routing.bias_update_rate * (counts.sum() - counts * len(counts)).sign().float()

    def warm_up(self, device: torch.device) -> None:
        if self.routing.jitter:
            like = precise(self.weight.detach()[:0]).to(device)
            noise(self.key, range(1), WARM_UP_TOKENS, slice(0, WARM_UP_TOKENS), self.routing.jitter, like)

    def _logits(self, hidden: Tensor) -> Tensor:
        return precise_linear(hidden, self.weight)

    def _choose(self, logits: Tensor, scores: Tensor) -> Tensor:
        """Both [tokens, experts] -> [tokens, k]"""
        merits = scores + self.bias
        if (groups := self.groups) is not None:
            size = len(self.bias) // groups.number
            grouped = self._merits_for_groups(logits, merits).unflatten(1, (groups.number, size))
            kept = grouped.topk(groups.summed).values.sum(2).topk(groups.kept).indices
            penalty = grouped.new_full(grouped.shape[:2], -torch.inf).scatter_(1, kept, 0.0)
            merits = merits + penalty.repeat_interleave(size, dim=1)
        return merits.topk(self.top_k, sorted=False).indices

    def _merits_for_groups(self, logits: Tensor, merits: Tensor) -> Tensor:
        return merits

    def _balance(self, choices: Choices, tokens: TokenSlice, together: int = 1) -> Tensor:
        """E * sum(f_e * P_e) for each sequence, times its length. Only `f` needs the rest of the replica.

        Each run of `together` samples counts as one sequence.
        """
        length, sequences = together * tokens.seq_len, len(tokens.batch.samples) // together
        experts, device = len(self.bias), self.bias.device
        sequence = torch.arange(tokens.mine.start, tokens.mine.stop, device=device) // length
        cells = (sequence[:, None] * experts + choices.experts).flatten()
        counts = cells.new_zeros(sequences * experts).scatter_add_(0, cells, torch.ones_like(cells))
        counts = tokens.mesh.tp.all_reduce(counts).view(-1, experts).to(choices.probabilities.dtype)
        return (counts[sequence] * choices.probabilities).sum() * (experts / (self.top_k * length))

    def _jittered(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        if not (self.routing.jitter and tokens.batch.training):
            return hidden
        wide = precise(hidden)
        return wide * noise(self.key, tokens.batch.samples, tokens.seq_len, tokens.mine, self.routing.jitter, wide)


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + _TINY)


def precise_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """[rows, in] and [out, in] -> [rows, out], in float32 at least."""
    if rows.dtype == weight.dtype == torch.bfloat16 and len(rows) and can_widen(rows):
        return _WideningLinear.apply(rows, weight)
    return F.linear(precise(rows), precise(weight))


class _WideningLinear(torch.autograd.Function):
    """A GPU sums bfloat16 products in float32 anyway, so the rows need no wider copy."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return torch.mm(rows, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        gradient = gradient.to(rows.dtype)
        return gradient @ weight, gradient.T @ rows


def with_loss(values: Tensor, loss: Tensor) -> Tensor:
    """`values`, with `loss` added to whatever is backpropagated through them. An aborted step leaves nothing."""
    return _WithLoss.apply(values, loss) if loss.requires_grad else values


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, loss: Tensor) -> Tensor:
        ctx.one = torch.ones_like(loss)
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.one
