"""RMS normalisation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def precise(values: Tensor) -> Tensor:
    """In float32 at least."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


class RMSNorm(nn.Module):
    """Root mean square normalisation over the last dimension, with a replicated weight.

    Args:
        size: That dimension.
        eps: Added to the mean square.
        dtype: The type of the weight.
    """

    def __init__(self, size: int, eps: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(size, dtype=dtype))

    def forward(self, values: Tensor) -> Tensor:
        if values.is_cuda:
            return F.rms_norm(values, self.weight.shape, self.weight, self.eps)
        return _RMSNorm.apply(values, self.weight, self.eps)


class _RMSNorm(torch.autograd.Function):
    """torch has no fused CPU kernel, and its composite makes twice as many passes."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = precise(values)
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        normed = wide * scale
        ctx.save_for_backward(normed, scale, weight)
        return (normed * weight).to(values.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        normed, scale, weight = ctx.saved_tensors
        product, wide_weight = gradient * normed, precise(weight)
        along = (product @ wide_weight)[..., None].div_(len(weight))
        to_values = (gradient * wide_weight).addcmul_(normed, along, value=-1).mul_(scale)
        return to_values.to(gradient.dtype), product.flatten(0, -2).sum(0).to(weight.dtype), None
