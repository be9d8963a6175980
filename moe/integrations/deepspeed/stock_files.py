"""The files of a stock DeepSpeed checkpoint, and the weights in them: a dense file, and one for each expert."""

import functools
import os
import pickle
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path, PosixPath
from typing import Any

import deepspeed
import numpy as np
import torch
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address
from torch import Tensor, nn

from moe.integrations.deepspeed.experts import AdoptedExperts
from moe.integrations.saved import DENSE_FILE
from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints
from nonuniform.state.model import ModelState
from nonuniform.state.sharded import WEIGHT, ReplicatedTensor, ShardedTensor

# Besides tensors and plain containers, these may be in a stock file. Loading them runs no code of the file's.
_HARMLESS: list[Any] = [Namespace, Counter, set, PosixPath]
_HARMLESS += [LossScaler, DynamicLossScaler, ZeroStageEnum, fragment_address]
UNSCALED_IN_STOCK = (
    "with fp16 under ZeRO-0, stock DeepSpeed 0.20.4 divides gradients by the loss scale without having scaled the "
    "loss, so its moments are far smaller than the plug-in's; across a switch, pass load_optimizer_states=False"
)
Files = Mapping[str, Callable[[], Mapping[str, Any]]]
"""By a file's name, what makes its contents."""


def some(names: Sequence[str]) -> str:
    """The first few, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def zero_file(rank: int, bf16: bool) -> str:
    return f"{'bf16_' if bf16 else ''}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def zero_files(folder: Path, world: int) -> list[str]:
    """The names of all ranks' optimizer files under ZeRO. None if `folder` has no such file."""
    kinds = [[zero_file(rank, bf16) for rank in range(world)] for bf16 in (False, True)]
    found = [names for names in kinds if any((folder / name).exists() for name in names)]
    if len(found) > 1:
        raise InputError(f"{folder} has ZeRO files with and without bf16_, of two saves; remove the older")
    return found[0] if found else []


def expert_optimizer_file(ep_rank: int | str) -> str:
    return f"expp_rank_{ep_rank}_mp_rank_00_optim_states.pt"


def read_file(path: Path) -> Mapping[str, Any]:
    """Mapped, so that only the elements that this rank holds are read."""
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            contents = torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        with torch.serialization.safe_globals(_HARMLESS):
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


def remove_files(folder: Path) -> None:
    """Remove what an earlier save left for stock in `folder`, so that it is never loaded mixed with a later one."""
    for path in (*folder.glob(f"*{DENSE_FILE}"), *folder.glob("*_mp_rank_00_optim_states.pt")):
        path.unlink(missing_ok=True)


def write_file(contents: Mapping[str, Any], path: Path, rank: int) -> None:
    """The file appears whole or not at all."""
    partial = path.with_name(f".{path.name}.partial-{rank}")
    torch.save(contents, partial)
    os.replace(partial, path)


def remove_partial_files(folder: Path) -> None:
    """Those of writers that were lost."""
    for path in folder.glob(".*_states.pt.partial-*"):
        path.unlink(missing_ok=True)


def _expert_file(layer: int, expert: int) -> str:
    return f"layer_{layer}_expert_{expert}_{DENSE_FILE}"


def expert_layers(state: ModelState) -> list[AdoptedExperts]:
    return [shard for shard in state.model_shards if isinstance(shard, AdoptedExperts)]


def frozen_keys(model: nn.Module) -> set[str]:
    return {name for name, parameter in model.named_parameters() if not parameter.requires_grad}


def dense_entries(model: nn.Module, state: ModelState, exclude_frozen: bool = False) -> dict[str, Any]:
    """The state dict without the experts, with the job's own record in place of each tensor that has one."""
    records = {
        id(tensor.parameter): tensor for _, tensor in state.model_tensors() if isinstance(tensor, ReplicatedTensor)
    }
    experts = tuple(f"{layer.name}." for layer in expert_layers(state))
    excluded = frozen_keys(model) if exclude_frozen else set()
    return {
        key: records.get(id(value), value)
        for key, value in model.state_dict(keep_vars=True).items()
        if not key.startswith(experts) and key not in excluded
    }


def weight_files(
    saved: CheckpointReader,
    model: nn.Module,
    state: ModelState,
    exclude_frozen: bool,
    fields: Callable[[], Mapping[str, Any]],
) -> Files:
    """From our own checkpoint. `fields` makes what else goes into the dense file.

    As in stock, frozen experts are never excluded.
    """

    def dense() -> dict[str, Any]:
        module = {
            key: saved.units(entry.name).view(entry.parameter.shape).to(entry.dtype)
            if isinstance(entry, ShardedTensor)
            else entry
            for key, entry in dense_entries(model, state, exclude_frozen).items()
        }
        counts = [layer.count for layer in expert_layers(state)]
        layout = {"num_experts": counts, "mp_world_size": 1, "ds_version": deepspeed.__version__}
        return {**fields(), **layout, "module": module}

    def expert(layer: AdoptedExperts, number: int) -> dict[str, Any]:
        return {
            key: saved.units(layer.tensors[name].name, WEIGHT, np.array([number]))
            .view(layer.shapes[name])
            .to(layer.tensors[name].dtype)
            for key, name in layer.stock_keys(number).items()
        }

    return {DENSE_FILE: dense} | {
        _expert_file(index, number): functools.partial(expert, layer, number)
        for index, layer in enumerate(expert_layers(state))
        for number in range(layer.count)
    }


def check_keys(path: Path, ours: Set[str], theirs: Set[str]) -> None:
    if odd := sorted(ours ^ theirs):
        raise InputError(
            f"{path} and the model do not have the same weights: {', '.join(odd[:5])}; "
            "pass load_module_strict=False to load the rest"
        )


class StockWeights:
    """A `Source`. It checks the whole checkpoint first, so that a bad one changes nothing."""

    def __init__(self, folder: Path, model: nn.Module, state: ModelState, strict: bool) -> None:
        self._folder = folder
        self.fields = dict(read_file(folder / DENSE_FILE))
        """All that the dense file has besides the weights."""
        if not isinstance(module := self.fields.pop("module", None), Mapping):
            raise InputError(f"{folder / DENSE_FILE} has no weights; is it a DeepSpeed checkpoint?")
        if self.fields.get("mp_world_size", 1) > 1:
            raise InputError(f"{folder} was saved with tensor or pipeline parallelism, which is not supported")
        entries = dense_entries(model, state)
        if strict:
            check_keys(folder / DENSE_FILE, entries.keys(), module.keys())
        self._rows: dict[ShardedTensor, Tensor | list[Tensor]] = {
            entry: self._checked(module, key, entry.parameter.shape).reshape(entry.count, *entry.unit_shape)
            for key, entry in entries.items()
            if isinstance(entry, ShardedTensor) and key in module
        }
        for index, layer in enumerate(expert_layers(state)):
            if (folder / _expert_file(index, layer.count)).exists():
                raise InputError(f"{folder} has more than the model's {layer.count} experts in {layer.name}")
            rows: dict[str, dict[int, Tensor]] = {name: {} for name in layer.tensors}
            for number in range(layer.count):
                file = read_file(folder / _expert_file(index, number))
                for key, name in layer.stock_keys(number).items():
                    rows[name][number] = self._checked(file, key, layer.shapes[name])
            self._rows |= {layer.tensors[name]: list(found.values()) for name, found in rows.items()}

    def has(self, tensor: ShardedTensor) -> bool:
        return tensor in self._rows

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        if field != WEIGHT:
            return None
        if (rows := self._rows.get(tensor)) is None:
            return tensor.fields[WEIGHT].read(units)
        return torch.stack([rows[unit].detach().reshape(tensor.unit_shape) for unit in units.tolist()])

    def _checked(self, file: Mapping[str, Any], key: str, shape: torch.Size) -> Tensor:
        if (found := getattr(file.get(key), "shape", None)) != shape:
            there = "missing" if found is None else list(found)
            raise InputError(f"{self._folder} holds another model: {key} is {there} there and {list(shape)} here")
        return file[key]
