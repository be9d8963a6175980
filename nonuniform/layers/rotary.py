"""Rotary position embedding, alone or fused with the RMS norm of queries and keys.

It pairs each feature of a head's first half with one of its second. Heads are [samples, seq_len, heads, head_dim].
With a `TokenRun` in place of the documents, they are [1, the run's tokens, heads, head_dim].
"""

from collections.abc import Sequence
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

Places = Documents | TokenRun | None
"""What gives tokens their positions. With None, positions restart at each sample alone."""


class Pooling(NamedTuple):
    """Which heads are normalised together, across the ranks of `group`. The tensors are [heads, pools].

    The lists have an entry for each part of this rank's heads. The first part has all tokens.
    """

    shares: list[Tensor]
    """The weight of each head's mean square in each pool's mean."""
    members: list[Tensor]
    """1 for the pool whose mean a head uses."""
    rows: list[slice]
    """The part's tokens."""
    group: Group

    def __call__(self, parts: list[Tensor]) -> list[Tensor]:
        """Each [its tokens, its heads, 1] -> the same shapes."""
        total, *others = ((part * shares).sum(1, keepdim=True) for part, shares in zip(parts, self.shares, strict=True))
        for rows, other in zip(self.rows[1:], others, strict=True):
            total[rows].add_(other)
        means = self.group.all_reduce(total)
        pairs = zip(self.rows, self.members, strict=True)
        return [(means[rows] * members).sum(2, keepdim=True) for rows, members in pairs]

    def adjoint(self) -> "Pooling":
        return self._replace(shares=self.members, members=self.shares)


def rotate(heads: Tensor, theta: float, scaling: RotaryScaling | None = None, documents: Places = None) -> Tensor:
    """Positions restart at each sample, and at each of `documents`."""
    return _Rotate.apply(heads.flatten(0, 1), *_angles(heads, theta, scaling, documents)).view(heads.shape)


def normalise_and_rotate(
    parts: Sequence[Tensor],
    weights: Sequence[Tensor],
    places: Sequence[Places],
    eps: float,
    pooling: Pooling | None,
    theta: float | None,
    scaling: RotaryScaling | None = None,
) -> list[Tensor]:
    """Each part of the heads has its weight [heads, head_dim] and its places.

    Without `pooling` each head has its own norm. Without `theta` nothing is rotated.
    """
    pairs = zip(parts, places, strict=True)
    angles = [(None, None) if theta is None else _angles(part, theta, scaling, own) for part, own in pairs]
    results = _NormaliseAndRotate.apply(angles, eps, pooling, *(part.flatten(0, 1) for part in parts), *weights)
    return [result.view(part.shape) for result, part in zip(results, parts, strict=True)]


def deinterleave(heads: Tensor) -> Tensor:
    """Makes neighbouring features a pair. Queries and keys that are reordered alike keep their products."""
    return heads.unflatten(3, (heads.shape[3] // 2, 2)).transpose(3, 4).flatten(3)


def _angles(heads: Tensor, theta: float, scaling: RotaryScaling | None, documents: Places) -> tuple[Tensor, Tensor]:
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
    """Takes parts [tokens, heads, head_dim], and then their weights. Gives the parts' shapes.

    The norms are sums over ranks, so they lie between the regions.
    """

    @staticmethod
    def forward(
        ctx: Any, angles: list[tuple[Any, Any]], eps: float, pooling: Pooling | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        parts, weights = tensors[: len(angles)], tensors[len(angles) :]
        squares = [_mean_squares(heads) for heads in parts]
        scales = [(means + eps).rsqrt() for means in (squares if pooling is None else pooling(squares))]
        ctx.angles, ctx.pooling = angles, pooling
        ctx.save_for_backward(*tensors, *scales)
        each = zip(parts, scales, weights, angles, strict=True)
        return tuple(_scaled_and_rotated(heads, scale, weight, *own) for heads, scale, weight, own in each)

    @staticmethod
    @first_order
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(gradients)
        parts = [saved[index::count] for index in range(count)]
        unrotated, slopes = [], []
        for gradient, (heads, weight, scale), angles in zip(gradients, parts, ctx.angles, strict=True):
            gradient, to_scale = _to_scale(gradient.contiguous(), heads, weight, *angles)
            unrotated.append(gradient)
            slopes.append(to_scale * scale**3 / -heads.shape[2])
        if ctx.pooling is not None:
            slopes = ctx.pooling.adjoint()(slopes)
        to_parts, to_weights = [], []
        for gradient, (heads, weight, scale), slope in zip(unrotated, parts, slopes, strict=True):
            to_parts.append(_to_heads(gradient, heads, scale, weight, slope))
            to_weights.append(_to_weight(gradient, heads, scale))
        return None, None, None, *to_parts, *to_weights
