"""Finding, taking and testing a GPU. The communicators reach CUDA only through this module."""

import torch
from torch import cuda

__all__ = ["cuda", "device", "take", "visible"]

_SIDE = 256
"""bfloat16 holds every whole number up to this."""


def visible() -> list[str]:
    """The UUIDs of the GPUs that this process sees, by index. Indices shift when a GPU is lost; UUIDs do not."""
    if not cuda.is_available():
        return []
    cuda.init()  # Until then torch counts with NVML, which may list a GPU that CUDA cannot use.
    return [f"GPU-{cuda.get_device_properties(index).uuid}" for index in range(cuda.device_count())]


def device(index: int) -> torch.device:
    return torch.device("cuda", index)


def take(index: int) -> torch.device:
    """Make a GPU this thread's device. Raises `RuntimeError` unless it can allocate, copy and multiply."""
    cuda.set_device(index)
    taken = device(index)
    numbers = torch.arange(_SIDE)
    values = (numbers[:, None] * 7 + numbers) % _SIDE
    reversal = torch.eye(_SIDE).flip(0)
    for dtype in (torch.float32, torch.bfloat16):
        product = reversal.to(taken, dtype) @ values.to(taken, dtype)
        if not torch.equal(product.cpu().long(), values.flip(0)):
            raise RuntimeError(f"a matrix product in {dtype} came out wrong")
    return taken
