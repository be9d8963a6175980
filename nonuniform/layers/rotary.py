"""Rotary position embedding, alone or fused with the RMS norm of queries and keys.

It pairs each feature of a head's first half with one of its second. Heads are [samples, seq_len, heads, head_dim].
With a `TokenRun` in place of the documents, they are [1, the run's tokens, heads, head_dim].
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nonuniform.comm.documents import Documents
from nonuniform.comm.group import Group
from nonuniform.copies import to_device
from nonuniform.first_order import first_order
from nonuniform.fusion import Region
from nonuniform.layers.norm import precise
from nonuniform.layers.rotary_scaling import RotaryScaling, YarnScaling
from nonuniform.layers.token_run import TokenRun


class Pooling(NamedTuple):
    """Which heads are normalised together, across the ranks of `group`. Both tensors are [heads, pools]."""

    shares: Tensor
    """The weight of each head's mean square in each pool's mean."""
    members: Tensor
    """1 for the pool whose mean a head uses."""
    group: Group

    def __call__(self, values: Tensor) -> Tensor:
        """[tokens, heads, 1] -> the same shape."""
        means = self.group.all_reduce((values * self.shares).sum(1, keepdim=True))
        return (means * self.members).sum(2, keepdim=True)

    def adjoint(self) -> "Pooling":
        return Pooling(self.members, self.shares, self.group)


def rotate(
    heads: Tensor, theta: float, scaling: RotaryScaling | None = None, documents: Documents | TokenRun | None = None
) -> Tensor:
    """Positions restart at each sample, and at each of `documents`."""
    return _Rotate.apply(heads.flatten(0, 1), *_angles(heads, theta, scaling, documents)).view(heads.shape)


def normalise_and_rotate(
    heads: Tensor,
    weight: Tensor,
    eps: float,
    pooling: Pooling | None,
    theta: float | None,
    scaling: RotaryScaling | None = None,
    documents: Documents | TokenRun | None = None,
) -> Tensor:
    """`weight` is [heads, head_dim]. Without `pooling` each head has its own norm. `theta` may be None too."""
    cos, sin = (None, None) if theta is None else _angles(heads, theta, scaling, documents)
    return _NormaliseAndRotate.apply(heads.flatten(0, 1), weight, cos, sin, eps, pooling).view(heads.shape)


def deinterleave(heads: Tensor) -> Tensor:
    """Makes neighbouring features a pair. Queries and keys that are reordered alike keep their products."""
    return heads.unflatten(3, (heads.shape[3] // 2, 2)).transpose(3, 4).flatten(3)


def _angles(
    heads: Tensor, theta: float, scaling: RotaryScaling | None, documents: Documents | TokenRun | None
) -> tuple[Tensor, Tensor]:
    samples, seq_len, _, head_dim = heads.shape
    if documents is None:
        return _tables(samples, seq_len, head_dim, theta, scaling, heads.dtype, heads.device)
    cos, sin = _tables(1, documents.shape[1], head_dim, theta, scaling, heads.dtype, heads.device)
    positions = documents.positions.flatten()
    return cos.index_select(0, positions), sin.index_select(0, positions)


@lru_cache(maxsize=8)
def _tables(
    samples: int,
    seq_len: int,
    head_dim: int,
    theta: float,
    scaling: RotaryScaling | None,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Cosines, and sines with the first half negated: both [samples * seq_len, head_dim]."""
    frequencies = theta ** (-torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim)
    if scaling is not None:
        frequencies = scaling.stretch(frequencies, theta)
    magnitude = scaling.magnitude if isinstance(scaling, YarnScaling) else 1.0
    angles = torch.arange(seq_len, dtype=torch.float64)[:, None] * torch.cat([-frequencies, frequencies])
    tables = (magnitude * angles.cos(), magnitude * angles.sin())
    cos, sin = (to_device(table.to(dtype), device).repeat(samples, 1) for table in tables)
    return cos, sin


def _turn(heads: Tensor, cos: Tensor | None, sin: Tensor | None, sign: int) -> Tensor:
    if cos is None or sin is None:
        return heads
    partners = heads.unflatten(2, (2, heads.shape[2] // 2)).flip(2).flatten(2)
    return torch.addcmul(heads * cos[:, None], partners, sin[:, None], value=sign)


@Region
def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _turn(heads, cos, sin, 1)


@Region
def _rotated_back(gradient: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _turn(gradient, cos, sin, -1)


class _Rotate(torch.autograd.Function):
    """A rotation's gradient is the rotation back, so nothing needs saving."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = (cos, sin)
        return _rotated(heads, cos, sin)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _rotated_back(gradient.contiguous(), *ctx.angles), None, None


@Region
def _mean_squares(heads: Tensor) -> Tensor:
    return precise(heads).square().mean(2, keepdim=True)


@Region
def _scaled_and_rotated(heads: Tensor, scale: Tensor, weight: Tensor, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    return _turn(heads * scale * weight, cos, sin, 1).to(heads.dtype)


@Region
def _to_scale(
    gradient: Tensor, heads: Tensor, weight: Tensor, cos: Tensor | None, sin: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradient before the rotation, and that of the scale."""
    unrotated = _turn(precise(gradient), cos, sin, -1)
    return unrotated.to(gradient.dtype), (unrotated * heads * weight).sum(2, keepdim=True)


@Region
def _to_weight(gradient: Tensor, heads: Tensor, scale: Tensor) -> Tensor:
    return (gradient * scale * heads).sum(0)


@Region
def _to_heads(gradient: Tensor, heads: Tensor, scale: Tensor, weight: Tensor, slope: Tensor) -> Tensor:
    return torch.addcmul(gradient * scale * weight, heads, slope).to(heads.dtype)


class _NormaliseAndRotate(torch.autograd.Function):
    """[tokens, heads, head_dim] -> the same shape. The norms are sums over ranks, so they lie between the regions."""

    @staticmethod
    def forward(
        ctx: Any,
        heads: Tensor,
        weight: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        eps: float,
        pooling: Pooling | None,
    ) -> Tensor:
        squares = _mean_squares(heads)
        scale = ((squares if pooling is None else pooling(squares)) + eps).rsqrt()
        ctx.angles, ctx.pooling = (cos, sin), pooling
        ctx.save_for_backward(heads, weight, scale)
        return _scaled_and_rotated(heads, scale, weight, cos, sin)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        heads, weight, scale = ctx.saved_tensors
        gradient, to_scale = _to_scale(gradient.contiguous(), heads, weight, *ctx.angles)
        slope = to_scale * scale**3 / -heads.shape[2]
        if ctx.pooling is not None:
            slope = ctx.pooling.adjoint()(slope)
        to_heads = _to_heads(gradient, heads, scale, weight, slope)
        return to_heads, _to_weight(gradient, heads, scale), None, None, None, None
