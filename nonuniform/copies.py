"""Small copies between host and device that do not make the host wait for the device's queue."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """`values` on `device`. On a CPU the result shares their memory."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()  # From pageable memory, the driver may wait for the stream.
    return tensor.to(device, non_blocking=True)


class HostCopy:
    """A copy of a tensor that starts now. Reading `values` waits for it, but not for anything started after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    @cached_property
    def values(self) -> np.ndarray:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy.numpy()
