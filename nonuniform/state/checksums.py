"""Short summaries of large tensors, made on their device with no wait for it."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from nonuniform.copies import to_device

_COLUMNS = 509
"""A prime, so that the rows of a matrix do not line up with them."""


def checksums(rows: Tensor) -> Tensor:
    """[rows, ...] -> [rows] of int64. Equal bits give equal checksums, on any device and among any other rows.

    Any change of one value shows. So do several, unless they cancel in the sums of `_fold`.
    """
    flat = rows.flatten(1)
    words = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    # A plain sum would miss two flipped signs, or a swap. So each column has an odd factor of its own.
    return (_fold(words) * _factors(words.device)).sum(1)


def sketch(values: Tensor) -> Tensor:
    """A few sums of `values`. The distance of two sketches is about that of their tensors."""
    return _fold(values.reshape(1, -1))[0].double()


def are_sound(rows: Tensor, trained: bool) -> Tensor:
    """[rows, ...] -> [rows]: whether each has no NaN, and no infinity if it is `trained`. A mask may well have one."""
    if not rows.is_floating_point() or rows.element_size() == 1 or not rows.numel():
        return torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    greatest = rows.flatten(1).amax(1)
    return greatest.isfinite() & rows.flatten(1).amin(1).isfinite() if trained else ~greatest.isnan()


def _fold(rows: Tensor) -> Tensor:
    """[rows, width] -> [rows, `_COLUMNS`]: the sums of the values that lie a multiple of `_COLUMNS` apart."""
    turns, rest = divmod(rows.shape[1], _COLUMNS)
    whole, tail = rows.split([turns * _COLUMNS, rest], dim=1)
    sums = whole.unflatten(1, (turns, _COLUMNS)).sum(1, dtype=rows.dtype)  # A wider type would cost a copy.
    sums[:, :rest] += tail
    return sums


@cache
def _factors(device: torch.device) -> Tensor:
    return to_device(np.random.PCG64(0).random_raw(_COLUMNS).view(np.int64) | 1, device)
