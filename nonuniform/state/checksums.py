"""Short summaries of large tensors, made on their device with no wait for it."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from nonuniform.copies import to_device

_WORDS_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 22}
"""The products of so many stay in a CPU's cache, and keep a GPU busy."""
_BLOCK = 1 << 16
_ODD = 0x2545F4914F6CDD1D
_COLUMNS = 251
"""A prime, so that the rows of a matrix do not line up with them."""


def checksums(rows: Tensor) -> Tensor:
    """[rows, ...] -> [rows] of int64. Equal bits give equal checksums, on any device and among any other rows.

    Each word is multiplied by an odd number for its place. A plain sum would miss two flipped signs, or a swap.
    """
    flat = rows.flatten(1)
    words = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    count, blocks = len(words), words.shape[1] // _BLOCK
    factors = _factors(words.device)
    sums = words.new_empty(count, blocks + 1, dtype=torch.int64)
    whole = words[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK))
    if blocks:
        for row, out in zip(whole, sums, strict=True):
            _weigh(row, factors, out[:-1])
    _weigh(words[:, blocks * _BLOCK :], factors, sums[:, -1])
    return (sums * (2 * torch.arange(blocks + 1, device=words.device) * _ODD + 1)).sum(1)


def _weigh(words: Tensor, factors: Tensor, out: Tensor) -> None:
    """[rows, at most `_BLOCK`] -> `out` [rows]"""
    width = words.shape[1]
    at_once = max(_WORDS_AT_ONCE[words.device.type] // max(width, 1), 1)
    for some, into in zip(words.split(at_once), out.split(at_once), strict=True):
        into.copy_((some * factors[:width]).sum(1))


@cache
def _factors(device: torch.device) -> Tensor:
    return to_device(np.random.PCG64(0).random_raw(_BLOCK).view(np.int64) | 1, device)


def are_sound(rows: Tensor, trained: bool) -> Tensor:
    """[rows, ...] -> [rows]: whether each has no NaN, and no infinity if it is `trained`. A mask may well have one."""
    if not rows.is_floating_point() or rows.element_size() == 1 or not rows.numel():
        return torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    greatest = rows.flatten(1).amax(1)
    return greatest.isfinite() & rows.flatten(1).amin(1).isfinite() if trained else ~greatest.isnan()


def sketch(values: Tensor) -> Tensor:
    """A few sums of `values`. The distance of two sketches is about that of their tensors."""
    flat = values.flatten()
    whole = len(flat) - len(flat) % _COLUMNS
    sums = flat[:whole].view(-1, _COLUMNS).sum(0)
    sums[: len(flat) - whole] += flat[whole:]
    return sums.double()
