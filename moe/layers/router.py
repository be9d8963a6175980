"""The top-k router. It picks logical experts, and never sees where they are."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe.architecture import Routing
from moe.layers.jitter import noise
from moe.layers.router_losses import BatchBalance, real_count, sequence_balance, sum_over_tokens, with_loss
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
    divides_by_count = False
    """Whether the losses are divided by the main loss's count of terms, and not by the number of tokens."""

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
        self.weight = nn.Parameter(torch.empty(experts, hidden, dtype=dtype))
        if not self.weight.is_meta:  # A model that is only planned may have gigabytes of routers.
            drawn = keyed_generator(*key).standard_normal((experts, hidden), np.float32)
            self.weight.data.copy_(torch.from_numpy(drawn) * init_std)
        self.register_buffer("bias", torch.zeros(experts, dtype=torch.float32))
        self.logit_bias = nn.Parameter(torch.zeros(experts, dtype=dtype)) if logit_bias else None
        self.batch_balance = BatchBalance(experts) if routing.aux_loss_scope == "batch" else None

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

    def with_losses(self, choices: Choices, tokens: TokenSlice) -> Tensor:
        """The weights [my tokens, k], whose backward adds this layer's losses and records them for the log."""
        side, count = tokens.batch.side_losses, real_count(tokens)
        side.pass_tokens = count
        if not choices.weights.requires_grad:
            return choices.weights
        balanced = choices._replace(experts=self._balanced(choices))
        total, named = self._losses(balanced, tokens)
        # Backward must not hold the graph, which holds it.
        logged, chosen = {name: loss.detach() for name, loss in named.items()}, balanced.experts
        is_mean = total.requires_grad and not self.divides_by_count

        def record() -> None:
            if is_mean:
                side.count(self, count)
            for name, loss in logged.items():
                side.log(name, loss, count)
            if self.batch_balance is not None:
                self.batch_balance.count(chosen, tokens)

        return with_loss(choices.weights, total, side.factor if is_mean else lambda: side.gradient_scale, record)

    def update_bias(self, counts: Tensor) -> None:
        """Nudge the choice towards the experts that got fewer than their share of a step's tokens."""
        if self.routing.bias_update_rate:
            self.bias += self.routing.bias_update_rate * (counts.sum() - counts * len(counts)).sign().float()

    def warm_up(self, device: torch.device) -> None:
        if self.routing.jitter:
            like = precise(self.weight.detach()[:0]).to(device)
            noise(self.key, range(1), WARM_UP_TOKENS, slice(0, WARM_UP_TOKENS), self.routing.jitter, like)

    def _losses(self, choices: Choices, tokens: TokenSlice) -> tuple[Tensor, dict[str, Tensor]]:
        """This rank's sums over its tokens: the loss to train on, and each part without its coefficient."""
        routing = self.routing
        logits = choices.logits if routing.z_loss_coef else choices.logits.detach()
        named = {"z_loss": sum_over_tokens(logits.logsumexp(1).square(), tokens)}
        total = routing.z_loss_coef / self.layers * named["z_loss"] if routing.z_loss_coef else logits.new_zeros(())
        if routing.aux_loss_coef:  # Not just for the log, since a sequence's shares take a collective.
            if self.batch_balance is None:
                named["aux_loss"] = sequence_balance(choices.experts, choices.probabilities, tokens)
            else:
                named["aux_loss"] = self.batch_balance(choices.probabilities, tokens)
            total = total + routing.aux_loss_coef / self.layers * named["aux_loss"]
        return total, named

    def _balanced(self, choices: Choices) -> Tensor:
        """[tokens, k]: the choices whose shares the balance loss counts."""
        return choices.experts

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
