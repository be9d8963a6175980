"""Where the documents lie in a micro-batch of packed sequences."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nonuniform.copies import to_device
from nonuniform.partition.layout import Ints, Mask

PADDING = -1


class Documents:
    """It is worked out on the host, so that no layer waits for the device.

    A segment is a run of equal numbers within one sequence: a document, or padding.

    Args:
        numbers: [samples, seq_len]: for each token, a number that changes where a document begins, or -1 for padding.
        device: That of the tensors.
    """

    def __init__(self, numbers: Ints, device: torch.device) -> None:
        self.device, self.shape, self._numbers = device, numbers.shape, numbers
        begins = np.ones(numbers.shape, bool)
        begins[:, 1:] = numbers[:, 1:] != numbers[:, :-1]
        self.bounds: Ints = np.append(np.flatnonzero(begins), numbers.size)
        """[segments + 1]: where each segment begins among the samples * seq_len tokens, and where the last ends."""
        self.is_real: Mask = numbers != PADDING
        """[samples, seq_len]: whether a token is no padding."""

    def of_samples(self, samples: slice) -> "Documents":
        return Documents(self._numbers[samples], self.device)

    @cached_property
    def device_bounds(self) -> Tensor:
        """`bounds` on the device, in int32."""
        return to_device(self.bounds.astype(np.int32), self.device)

    @cached_property
    def longest(self) -> int:
        """The tokens of the longest segment."""
        return int(np.diff(self.bounds).max(initial=0))

    @cached_property
    def starts(self) -> Ints:
        """[samples * seq_len]: where each token's segment begins."""
        return self.bounds[:-1].repeat(np.diff(self.bounds))

    @cached_property
    def positions(self) -> Tensor:
        """[samples, seq_len]: each token's place in its segment."""
        return to_device((np.arange(len(self.starts)) - self.starts).reshape(self.shape), self.device)

    @cached_property
    def real(self) -> Tensor:
        """[samples * seq_len]: `is_real` on the device."""
        return to_device(self.is_real.flatten(), self.device)
