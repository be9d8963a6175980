"""Stock Megatron's weights into a job, and a job's checkpoint back into stock Megatron."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe.integrations.megatron.model import NonuniformGPTModel
from moe.integrations.megatron.names import Place, places
from moe.integrations.megatron.stored import Stored, from_checkpoint, from_state_dict
from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import (
    MANIFEST,
    DamagedCheckpointError,
    Manifest,
    newest_checkpoint,
    read_manifest,
    verify,
)
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints
from nonuniform.state.model import find_shards
from nonuniform.state.sharded import WEIGHT, ReplicatedTensor, ShardedTensor

_MOST_LISTED = 6


class MegatronWeights:
    """A `Job`'s `initial` weights, from stock Megatron.

    Names and shapes are checked at once. A rank reads one stored tensor at a time, and only its own experts.

    Args:
        model: The model that they are for.
        source: A one-process state dict, or a distributed checkpoint's folder of any layout.
    """

    def __init__(self, model: NonuniformGPTModel, source: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        self._places = {id(tensor): place for tensor, place in places(model)}
        if isinstance(source, Mapping):
            self._stored, origin = from_state_dict(source), "the state dict"
        else:
            self._stored, origin = from_checkpoint(Path(source).expanduser()), str(source)
        _check_fits(model, self._stored, origin)

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        if field != WEIGHT:
            return None
        if (place := self._places.get(_identity(tensor))) is None:  # An unused router bias, or a wrapper's own.
            return tensor.fields[WEIGHT].read(units).clone()
        if "{}" in place.name:
            return torch.stack([self._stored[place.name.format(unit)].read() for unit in units])
        whole = self._stored[place.name].read()
        if place.rows is None:
            return whole.reshape(tensor.count, -1)[units]
        return whole.movedim(place.axis, 0)[torch.from_numpy(place.rows[units])]


def stock_state_dict(model: nn.Module, folder: str | os.PathLike[str], field: str = WEIGHT) -> dict[str, Tensor]:
    """A checkpoint as the state dict of a stock one-process `GPTModel` with the local layer spec.

    Args:
        model: The model that the `Job` had, or one built like it.
        folder: The job's output, or one checkpoint.
        field: `weight`, or a moment: `exp_avg` or `exp_avg_sq`.
    """
    (gpt,) = (module for module in model.modules() if isinstance(module, NonuniformGPTModel))
    placed = {id(tensor): place for tensor, place in places(gpt)}
    newest, manifest = _checkpoint_in(Path(folder))
    reader, shapes = CheckpointReader(newest, manifest), {name: r.shape for name, r in manifest.tensors.items()}
    tensors = [tensor for shard in find_shards(model) for tensor in shard.tensors.values()]
    state: dict[str, Tensor] = {}
    for tensor in tensors:
        if shapes.get(tensor.name) != [tensor.count, *tensor.unit_shape]:
            raise InputError(f"{folder} holds another model: its {tensor.name} differs; pass the one that was trained")
        if (place := placed.get(_identity(tensor))) is None:
            if tensor.name.endswith("router.bias") and reader.units(tensor.name).any():
                warnings.warn("stock Megatron has no softmax expert bias, so it will pick other experts", stacklevel=2)
        elif field == WEIGHT or tensor.trainable:
            _put(state, place, reader.units(tensor.name, field))
    return state


def _put(state: dict[str, Tensor], place: Place, units: Tensor) -> None:
    if "{}" in place.name:
        state.update((place.name.format(index), unit.clone()) for index, unit in enumerate(units))
    elif place.rows is None:
        state[place.name] = units.reshape(place.shape)
    else:
        whole = state.setdefault(place.name, units.new_empty(place.shape))
        whole.movedim(place.axis, 0)[torch.from_numpy(place.rows)] = units


def _identity(tensor: ShardedTensor) -> int:
    """Not the name, which depends on what the model is wrapped in."""
    return id(tensor.parameter if isinstance(tensor, ReplicatedTensor) else tensor)


def _checkpoint_in(folder: Path) -> tuple[Path, Manifest]:
    if (folder / MANIFEST).exists():
        try:
            verify(folder, manifest := read_manifest(folder))
        except DamagedCheckpointError as error:
            raise InputError(f"{error}; give another checkpoint") from None
        return folder, manifest
    if (found := newest_checkpoint(folder, checksums=True)) is None:
        raise InputError(f"{folder} holds no checkpoint; give a job's output, or a folder that job.save wrote")
    for problem in found[2]:
        warnings.warn(f"skipped a damaged checkpoint: {problem}", stacklevel=3)
    return found[:2]


def _check_fits(model: NonuniformGPTModel, stored: Mapping[str, Stored], origin: str) -> None:
    ours = {
        place.name.format(unit): place.shape
        for tensor, place in places(model)
        for unit in range(tensor.count if isinstance(tensor, ShardedTensor) and "{}" in place.name else 1)
    }
    theirs = {name: tensor.shape for name, tensor in stored.items()}
    problems = [
        f"{name} is {list(theirs[name]) if name in theirs else 'missing'} there "
        f"and {list(ours[name]) if name in ours else 'missing'} here"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in problems[:_MOST_LISTED])
        more = f"\n  - and {len(problems) - _MOST_LISTED} more" if len(problems) > _MOST_LISTED else ""
        raise InputError(
            f"{origin} holds another model; give the sizes and options that it was trained with, "
            f"and its padded vocabulary size:{listed}{more}"
        )
