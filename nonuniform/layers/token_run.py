"""Consecutive tokens of a pass, which may begin and end inside sequences."""

from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.documents import Documents
from nonuniform.copies import to_device
from nonuniform.partition.layout import Ints


class TokenRun:
    """Tokens `start` to `stop` of the [samples * seq_len] of `documents`. The host works out all of it."""

    def __init__(self, documents: Documents, start: int, stop: int) -> None:
        self.documents, self.start, self.stop = documents, start, stop
        self.rows = slice(start, stop)

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def shape(self) -> tuple[int, ...]:
        """The pass's samples and seq_len."""
        return self.documents.shape

    @cached_property
    def positions(self) -> Tensor:
        """[len(self)]: each token's place in its segment."""
        return self.documents.positions.flatten()[self.rows]

    def first_key(self, window: int | None = None) -> int:
        """The earliest token that one of these sees."""
        if not len(self):
            return self.stop
        first = int(self.documents.starts[self.start])
        return first if window is None else max(first, self.start - window + 1)

    def keys_seen(self, window: int | None = None) -> Ints:
        """[len(self)]: how many keys each token sees."""
        seen = np.arange(self.start, self.stop) - self.documents.starts[self.rows] + 1
        return seen if window is None else np.minimum(seen, window)

    def device_bounds(self, first: int) -> Tensor:
        """[segments + 1] in int32: the bounds of the run's segments among the tokens from `first` to `stop`.

        `first` lies between the beginning of the run's first segment and `start`.
        """
        if (first, self.stop) == (0, self.documents.bounds[-1]) and self.first_key() == 0:
            return self.documents.device_bounds
        return _device_bounds(self, first)

    def bounds(self, first: int) -> Ints:
        """`device_bounds` on the host."""
        bounds = self.documents.bounds
        inside = bounds[bounds.searchsorted(self.start, "right") : bounds.searchsorted(self.stop)]
        return np.concatenate([[first], inside, [self.stop]]) - first


@lru_cache(maxsize=64)
def token_run(documents: Documents, start: int, stop: int) -> TokenRun:
    """The same object for all layers of a pass, so that its tensors go to the device once."""
    return TokenRun(documents, start, stop)


@lru_cache(maxsize=64)
def _device_bounds(run: TokenRun, first: int) -> Tensor:
    return to_device(run.bounds(first).astype(np.int32), run.documents.device)


@lru_cache(maxsize=8)
def whole_samples(samples: int, seq_len: int, device: torch.device) -> Documents:
    """The documents of a pass that is not packed."""
    return Documents(np.zeros((samples, seq_len), np.int64), device)
