"""The weights of a stock DeepSpeed MoE checkpoint: one file for the dense part, one for each expert of each layer."""

import functools
import os
import pickle
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.fp16.loss_scaler import LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from torch import Tensor, nn

from moe.integrations.deepspeed.experts import AdoptedExperts
from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints
from nonuniform.state.model import ModelState
from nonuniform.state.sharded import WEIGHT, ReplicatedTensor, ShardedTensor

DENSE_FILE = "mp_rank_00_model_states.pt"
# Besides tensors and plain containers, these may be in a stock file. Loading them runs no code of the file's.
_HARMLESS: list[Any] = [Namespace, Counter, set, LossScaler, ZeroStageEnum]


def _expert_file(layer: int, expert: int) -> str:
    return f"layer_{layer}_expert_{expert}_{DENSE_FILE}"


def _layers(state: ModelState) -> list[AdoptedExperts]:
    return [shard for shard in state.shards if isinstance(shard, AdoptedExperts)]


def _dense_entries(model: nn.Module, state: ModelState) -> dict[str, Any]:
    """The state dict without the experts, with the job's own record in place of each tensor that has one."""
    records = {id(tensor.parameter): tensor for _, tensor in state.tensors() if isinstance(tensor, ReplicatedTensor)}
    experts = tuple(f"{layer.name}." for layer in _layers(state))
    entries = model.state_dict(keep_vars=True).items()
    return {key: records.get(id(value), value) for key, value in entries if not key.startswith(experts)}


def write_stock(
    folder: Path, saved: CheckpointReader, model: nn.Module, state: ModelState, fields: Mapping[str, Any], turn: slice
) -> None:
    """Write the files that fall in `turn`, from our own checkpoint. `fields` go into the dense file."""

    def dense() -> dict[str, Any]:
        module = {
            key: saved.units(entry.name).view(entry.parameter.shape).to(entry.dtype)
            if isinstance(entry, ShardedTensor)
            else entry
            for key, entry in _dense_entries(model, state).items()
        }
        counts = [layer.count for layer in _layers(state)]
        layout = {"num_experts": counts, "mp_world_size": 1, "ds_version": deepspeed.__version__}
        return {**fields, **layout, "module": module}

    def expert(layer: AdoptedExperts, number: int) -> dict[str, Any]:
        return {
            key: saved.units(layer.tensors[name].name, WEIGHT, torch.tensor([number]).numpy())
            .view(layer.shapes[name])
            .to(layer.tensors[name].dtype)
            for key, name in layer.stock_keys(number).items()
        }

    files = {DENSE_FILE: dense} | {
        _expert_file(index, number): functools.partial(expert, layer, number)
        for index, layer in enumerate(_layers(state))
        for number in range(layer.count)
    }
    for name in list(files)[turn]:
        partial = folder / f".{name}.partial-{state.rank}"
        torch.save(files[name](), partial)
        os.replace(partial, folder / name)


class StockWeights:
    """A `Source`. It checks the whole checkpoint first, so that a bad one changes nothing."""

    def __init__(self, folder: Path, model: nn.Module, state: ModelState, strict: bool) -> None:
        self._folder = folder
        self.fields = dict(self._load(DENSE_FILE))
        """All that the dense file has besides the weights."""
        if not isinstance(module := self.fields.pop("module", None), Mapping):
            raise InputError(f"{folder / DENSE_FILE} has no weights; is it a DeepSpeed checkpoint?")
        entries = _dense_entries(model, state)
        if strict and (odd := sorted(entries.keys() ^ module.keys())):
            raise InputError(
                f"{folder / DENSE_FILE} and the model do not have the same weights: {', '.join(odd[:5])}; "
                "pass load_module_strict=False to load the rest"
            )
        self._rows: dict[ShardedTensor, Tensor | list[Tensor]] = {
            entry: self._checked(module, key, entry.parameter.shape).reshape(entry.count, *entry.unit_shape)
            for key, entry in entries.items()
            if isinstance(entry, ShardedTensor) and key in module
        }
        for index, layer in enumerate(_layers(state)):
            if (folder / _expert_file(index, layer.count)).exists():
                raise InputError(f"{folder} has more than the model's {layer.count} experts in {layer.name}")
            rows: dict[str, dict[int, Tensor]] = {name: {} for name in layer.tensors}
            for number in range(layer.count):
                file = self._load(_expert_file(index, number))
                for key, name in layer.stock_keys(number).items():
                    rows[name][number] = self._checked(file, key, layer.shapes[name])
            self._rows |= {layer.tensors[name]: list(found.values()) for name, found in rows.items()}

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        if field != WEIGHT:
            return None
        if (rows := self._rows.get(tensor)) is None:
            return tensor.fields[WEIGHT].read(units)
        return torch.stack([rows[unit].detach().reshape(tensor.unit_shape) for unit in units.tolist()])

    def _load(self, name: str) -> Mapping[str, Any]:
        """Mapped, so that only the rows that this rank holds are read."""
        path = self._folder / name
        try:
            with torch.serialization.safe_globals(_HARMLESS):
                contents = torch.load(path, "cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            classes = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path))
            raise InputError(
                f"{path} needs {classes or 'code'} to be unpickled; if you trust it, pass those to "
                "torch.serialization.add_safe_globals first"
            ) from None
        except (OSError, RuntimeError) as error:
            raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
        if not isinstance(contents, Mapping):
            raise InputError(f"{path} is not a file of a DeepSpeed checkpoint")
        return contents

    def _checked(self, file: Mapping[str, Any], key: str, shape: torch.Size) -> Tensor:
        if (found := getattr(file.get(key), "shape", None)) != shape:
            there = "missing" if found is None else list(found)
            raise InputError(f"{self._folder} holds another model: {key} is {there} there and {list(shape)} here")
        return file[key]
