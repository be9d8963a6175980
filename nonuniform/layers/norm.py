"""RMS normalisation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nonuniform import cpu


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
        return cpu.RMSNorm.apply(values, self.weight, self.eps)
