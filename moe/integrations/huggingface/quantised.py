"""Quantised tensors that are indexed like a safetensors slice, and dequantise only what is asked for, to float32."""

from typing import Any

import torch
from torch import Tensor

# The magnitudes of E2M1, from the OCP Microscaling Formats specification. The top bit of four is the sign.
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS = 127
_ALL = slice(None)


class BlockFp8:
    """A matrix in FP8 with a scale for each block, as DeepSeek-V3 has. The last blocks may be partial."""

    def __init__(self, values: Any, scales: Any, block: tuple[int, int]) -> None:
        self._values, self._scales, self._block = values, scales, block

    def get_shape(self) -> list[int]:
        return self._values.get_shape()

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Tensor:
        rows, columns = index if isinstance(index, tuple) else (index, _ALL)
        height, width = self.get_shape()
        row_blocks = torch.arange(height)[rows] // self._block[0]
        column_blocks = torch.arange(width)[columns] // self._block[1]
        scales = self._scales[:].float()[:, column_blocks]
        values = self._values[rows, columns].float()
        blocks, heights = row_blocks.unique_consecutive(return_counts=True)
        for block, band in zip(blocks.tolist(), values.split(heights.tolist()), strict=False):
            band.mul_(scales[block])
        return values


class Mxfp4:
    """gpt-oss's experts, [experts, inputs, outputs].

    They are stored as `blocks` [experts, outputs, inputs / 32, 16], with two 4-bit values in a byte, the low half
    first, and `scales` [experts, outputs, inputs / 32], each a power of two.
    """

    def __init__(self, blocks: Any, scales: Any) -> None:
        self._blocks, self._scales = blocks, scales
        values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32)
        self._pairs = torch.cartesian_prod(values, values).flip(1)
        """[256, 2]: the values in each byte."""

    def get_shape(self) -> list[int]:
        experts, outputs, groups, width = self._blocks.get_shape()
        return [experts, groups * width * 2, outputs]

    def __getitem__(self, experts: slice) -> Tensor:
        count, inputs, outputs = self.get_shape()
        wanted = range(count)[experts]
        values = torch.empty(len(wanted), outputs, inputs, dtype=torch.float32)
        for matrix, expert in zip(values, wanted, strict=True):
            torch.index_select(self._pairs, 0, self._blocks[expert].flatten().int(), out=matrix.view(-1, 2))
            scales = (self._scales[expert].float() - _E8M0_BIAS).exp2()
            matrix.view(*scales.shape, -1).mul_(scales[..., None])
        return values.mT
