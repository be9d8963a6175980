"""A pretrained model's weights as a `Source`: each rank reads only its own units."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moe.integrations.huggingface.folder import Pretrained, either_name
from moe.integrations.huggingface.names import Stored, stored_tensors
from moe.integrations.huggingface.tensors import StoredTensors
from nonuniform.checkpoint.files import read_rows
from nonuniform.partition.layout import Ints
from nonuniform.state.seeded import SeededWeights
from nonuniform.state.sharded import WEIGHT, ReplicatedTensor, ShardedTensor

_COPIED = {"experts.gate_up": ("gate", "up"), "experts.down": ("down",)}


class PretrainedWeights:
    """A `Job`'s `initial` weights, from a Hugging Face folder.

    Args:
        pretrained: The folder, from `Pretrained.open`.
    """

    def __init__(self, pretrained: Pretrained) -> None:
        self._folder, self._stored = pretrained.folder, stored_tensors(pretrained.sizes)

    @cached_property
    def _tensors(self) -> StoredTensors:
        """Found on first use, since a run that resumes or a rank that rejoins never opens the folder."""
        return StoredTensors(self._folder)

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        if field != WEIGHT:
            return None
        if (stored := self._stored.get(tensor.name)) is None:
            return torch.zeros(len(units), *tensor.unit_shape)
        if not isinstance(stored, Stored):
            if stored.fused in self._tensors.shapes:
                return stored.to_units(read_rows(self._slice(stored.fused), units))
            parts = [self._slice(part.format(unit))[:] for unit in units for part in stored.parts]
            return torch.cat(parts).view(len(units), *tensor.unit_shape)
        values = self._slice(stored.name)
        if isinstance(tensor, ReplicatedTensor):
            return values[:].reshape(tensor.count, -1)[units]
        rows = (units[:, None] * tensor.unit_shape[0] + np.arange(tensor.unit_shape[0])).ravel()
        found = read_rows(_Columns(values) if stored.transposed else values, rows)
        return found.reshape(len(units), *tensor.unit_shape)

    def _slice(self, name: str) -> Any:
        return self._tensors.open(either_name(name, self._tensors.shapes))


class UpcycledWeights(PretrainedWeights):
    """A dense model's weights for a MoE. Each expert is a copy of its layer's MLP, and the routers are seeded."""

    def __init__(self, pretrained: Pretrained, seed: int) -> None:
        super().__init__(pretrained)
        self._seeded = SeededWeights(seed)

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        layer, _, part = tensor.name.partition(".mlp.")
        if part == "router.weight":
            return self._seeded.read(tensor, field, units)
        if field == WEIGHT and part in _COPIED:
            stored = [self._stored[f"{layer}.mlp.columns.{matrix}"] for matrix in _COPIED[part]]
            expert = torch.cat([self._slice(each.name)[:] for each in stored if isinstance(each, Stored)])
            return expert.expand(len(units), *tensor.unit_shape)
        return super().read(tensor, field, units)


class _Columns:
    """A stored matrix's columns as rows, so that the others are not read."""

    def __init__(self, values: Any) -> None:
        self._values = values

    def __getitem__(self, columns: slice) -> Tensor:
        return self._values[:, columns].T
