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


class Choices(NamedTuple):
    experts: Tensor
    """[tokens, k]"""
    weights: Tensor
    """[tokens, k]"""
    logits: Tensor
    """[tokens, experts]"""
    probabilities: Tensor
    dropped: Tensor | None = None
    """[tokens, k]: the choices that are beyond their expert's capacity, if it has one."""


class Router(Fusing):
    """`key` seeds its weights and its noise. `layers` is the number of routers that the losses are averaged over."""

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
    ) -> None:
        super().__init__()
        self.top_k, self.routing, self.normalise, self.key, self.layers = (top_k, routing, normalise, key, layers)
        drawn = keyed_generator(*key).standard_normal((experts, hidden), np.float32)
        self.weight = nn.Parameter((torch.from_numpy(drawn) * init_std).to(dtype))
        self.register_buffer("bias", torch.zeros(experts, dtype=torch.float32))

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Choices:
        """`hidden` is [my tokens, hidden]. The bias sways the choice of experts, but not their weights."""
        logits = precise_linear(self._jittered(hidden, tokens), self.weight)
        probabilities = logits.softmax(1)
        experts = (probabilities.detach() + self.bias).topk(self.top_k, sorted=False).indices
        weights = probabilities.gather(1, experts)
        return Choices(
            experts, weights / weights.sum(1, keepdim=True) if self.normalise else weights, logits, probabilities
        )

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
