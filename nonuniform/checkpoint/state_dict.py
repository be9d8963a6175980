"""A checkpoint's weights under the model's own names and shapes."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import Manifest, TensorRecord

EXPORT = "export"
"""The key of a checkpoint's metadata that may hold a `Description`."""
UNIT = "{unit}"
"""A key that contains this stands for one key per unit, with the unit's number in its place."""


class Entry(BaseModel):
    """How a value of the state dict is made from the checkpoint's tensors."""

    parts: list[str]
    """The tensors' names. Each unit is that of the first, with those of the others below it."""
    shape: list[int]
    transposed: bool = False
    """Whether each unit is then transposed."""

    def join(self, parts: list[Tensor]) -> Tensor:
        """The values of `parts`, each [units, ...], as one tensor with a row for each unit."""
        value = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        return value.mT if self.transposed else value


class Description(BaseModel):
    """Where a plug-in's model differs from the one that the user built."""

    entries: dict[str, Entry] = {}
    """By key. They take the place of their parts."""
    omitted: list[str] = []
    """Keys that are not to be exported."""
    lacking: list[str] = []
    """Keys of the user's model that the job does not have."""
    files: dict[str, str] = {}
    """The text of files that belong beside the weights, by name."""

    @classmethod
    def saved_in(cls, manifest: Manifest) -> "Description":
        try:
            return cls.model_validate(manifest.metadata.get(EXPORT, {}))
        except ValueError:  # A step API script may have its own use for the key.
            return cls()


def read_state_dict(
    reader: CheckpointReader, manifest: Manifest, dtype: torch.dtype | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Each key with its value, read only when it is asked for. `dtype` replaces the model's floating-point types."""
    for key, entry in _entries(manifest).items():
        record = manifest.tensors[entry.parts[0]]
        for unit in range(record.shape[0]) if UNIT in key else [None]:
            units = None if unit is None else np.array([unit])
            value = entry.join([reader.units(name, units=units) for name in entry.parts])
            if value.is_floating_point():
                value = value.to(dtype or _own_dtype(record) or value.dtype)
            yield key.replace(UNIT, str(unit)), value.reshape(entry.shape)


def _entries(manifest: Manifest) -> dict[str, Entry]:
    described = Description.saved_in(manifest)
    replaced = {name for entry in described.entries.values() for name in entry.parts}
    entries = {
        key: Entry(parts=[name], shape=_own_shape(name, record))
        for name, record in manifest.tensors.items()
        if name not in replaced
        for key in (name, *record.aliases)
    }
    return {key: entry for key, entry in (entries | described.entries).items() if key not in described.omitted}


def _own_dtype(record: TensorRecord) -> torch.dtype | None:
    return None if record.dtype is None else getattr(torch, record.dtype)


def _own_shape(name: str, record: TensorRecord) -> list[int]:
    if record.own_shape is not None:
        return record.own_shape
    # An ordinary tensor is a set of units by itself, and those units say nothing of its shape.
    return [math.prod(record.shape)] if record.units == name else record.shape
