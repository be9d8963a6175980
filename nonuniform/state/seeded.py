"""Random values that depend on what they are for, never on the rank or the layout."""

import hashlib

import numpy as np
import torch
from torch import Tensor, nn

from nonuniform.partition.layout import Ints
from nonuniform.state.sharded import WEIGHT, Init, ReplicatedTensor, ShardedTensor

_BLOCK_VALUES = 1 << 16


def keyed_generator(*key: int | str) -> np.random.Generator:
    """A stream of its own for each key, such as a seed, a layer's name and a sample."""
    return np.random.default_rng(int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=16).digest()))


class SeededLinear(nn.Linear):
    """A replicated linear layer whose weight `SeededWeights` draws, so that building it writes no large tensor."""

    def __init__(self, inputs: int, outputs: int, bias: bool, dtype: torch.dtype, init: Init) -> None:
        self.init = init
        super().__init__(inputs, outputs, bias, dtype=dtype)

    def reset_parameters(self) -> None:
        if not self.init.std:
            nn.init.constant_(self.weight, self.init.mean)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class SeededWeights:
    """Draws sharded weights block by block, so that no rank builds a whole one. Other weights stay as built.

    Args:
        seed: The same seed gives the same weights in any layout.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        if field != WEIGHT:
            return None
        if isinstance(tensor, ReplicatedTensor) and not tensor.init.std:
            return tensor.fields[WEIGHT].read(units).clone()
        per_block = max(_BLOCK_VALUES // tensor.unit_size, 1)
        values = np.zeros((len(units), *tensor.unit_shape), np.float32)
        for block in np.unique(units // per_block).tolist() if tensor.init.std else ():
            drawn = keyed_generator(self._seed, tensor.name, block).standard_normal(
                (per_block, *tensor.unit_shape), np.float32
            )
            inside = units // per_block == block
            values[inside] = drawn[units[inside] % per_block]
        return torch.from_numpy(values).mul_(tensor.init.std).add_(tensor.init.mean)
