"""The tensor files of a checkpoint. Each unit is in one file, under its id, so any layout can load it."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from nonuniform.checkpoint.format import BRANCHED, FileRecord, Manifest, TensorRecord, flush
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints
from nonuniform.partition.moves import one_holder
from nonuniform.partition.planner import Placements
from nonuniform.state.checksums import are_sound
from nonuniform.state.model import ModelState
from nonuniform.state.pieces import recut
from nonuniform.state.rows import Rows
from nonuniform.state.sharded import WEIGHT, ReplicatedTensor, ShardedTensor

_IDS = "ids"


def tensor_records(state: ModelState) -> dict[str, TensorRecord]:
    records = {}
    for shard, tensor in state.model_tensors():
        shape = [tensor.count, *tensor.unit_shape]
        records[tensor.name] = TensorRecord(
            units=shard.name,
            shape=shape,
            own_shape=list(tensor.parameter.shape) if isinstance(tensor, ReplicatedTensor) else shape,
            dtype=str(tensor.dtype).removeprefix("torch."),
            aliases=tensor.aliases,
            pieces=None if tensor.pieces is None else tensor.pieces.shard_name,
        )
    return records


def snapshot(state: ModelState, owners: Placements) -> tuple[dict[str, Tensor], Callable[[], None]]:
    """A copy in host memory of the units that fall to this rank to write, and a call that waits until it is whole.

    From a GPU, the copies go to pinned memory and the host does not wait. Master weights and moments, which only the
    job changes, are copied on a stream of their own beside the next step.
    """
    tensors: dict[str, Tensor] = {}
    beside: dict[str, tuple[Rows, Ints]] = {}
    for index, shard in enumerate(state.shards):
        units = np.flatnonzero(one_holder(owners[shard.name], index) == state.rank)
        if not len(units):
            continue
        tensors[f"{shard.name}:{_IDS}"] = torch.from_numpy(units)
        for tensor in shard.tensors.values():
            moments = {field: tensor.fields[field] for field in tensor.moments}
            for field, rows in {WEIGHT: tensor.exact, **moments}.items():
                if rows.values.is_cuda and rows is not tensor.fields[WEIGHT]:
                    beside[f"{tensor.name}:{field}"] = rows, units
                else:
                    tensors[f"{tensor.name}:{field}"] = _to_host(rows, units)
    if state.device.type == "cpu":
        return tensors, lambda: None
    stream = _copying_stream(state.device)
    stream.wait_stream(torch.cuda.current_stream(state.device))
    with torch.cuda.stream(stream):
        for key, (rows, units) in beside.items():
            tensors[key] = _to_host(rows, units)
    state.being_copied = copied = stream.record_event()
    return tensors, copied.synchronize


def find_not_finite(state: ModelState, tensors: dict[str, Tensor]) -> ShardedTensor | None:
    """A tensor whose weights or moments in the snapshot `tensors` are not finite."""
    for _, tensor in state.tensors():
        for field in (WEIGHT, *state.moments):
            values = tensors.get(f"{tensor.name}:{field}")
            if values is not None and not are_sound(values, tensor.trainable).all():
                return tensor
    return None


def _to_host(rows: Rows, units: Ints) -> Tensor:
    return rows.read(units).to("cpu", non_blocking=True, copy=True)


@cache  # torch keeps freed memory apart for each stream.
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library would leave it to its owner alone.


def write_file(tensors: dict[str, Tensor], path: Path) -> FileRecord:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_tensors(tensors, path)
    flush(path)
    return FileRecord.of(path)


def read_rows(rows: Any, wanted: Ints) -> Tensor:
    """The `wanted` rows of a safetensors slice, reading each run of neighbours at once."""
    runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
    return torch.cat([rows[int(run[0]) : int(run[-1]) + 1] for run in runs])


class CheckpointReader:
    """Reads just the units that are asked for. It is a `Source`."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._records = folder, manifest.tensors
        self._files: dict[str, list[tuple[Any, Ints]]] = defaultdict(list)
        self._places: dict[str, Ints] = {}
        self._keys: set[str] = set()
        self._is_branched = BRANCHED in manifest.metadata
        for name in manifest.files:
            file = safe_open(folder / name, "pt")
            self._keys.update(keys := file.keys())
            for key in keys:
                units, _, field = key.rpartition(":")
                if field == _IDS:
                    self._files[units].append((file, file.get_tensor(key).numpy()))

    def check_fits(self, state: ModelState) -> None:
        expected = tensor_records(state)
        names = expected.keys() | self._records.keys()
        if self._is_branched:
            trained = {key.rpartition(":")[0] for key in self._keys if not key.endswith((f":{WEIGHT}", f":{_IDS}"))}
            parameters = {tensor.name for _, tensor in state.tensors() if not tensor.is_buffer}
            names = (expected.keys() & self._records.keys()) | trained | parameters
        for name in sorted(names):
            here, there = expected.get(name), self._records.get(name)
            if here is None or there is None or (here.units, here.shape) != (there.units, there.shape):
                ours, theirs = ("missing" if record is None else record.shape for record in (here, there))
                raise InputError(
                    f"{self._folder} holds another model: {name} is {theirs} there and {ours} here; "
                    "choose another output"
                )

    def other_moments(self, state: ModelState) -> str | None:
        """A warning, if another optimizer wrote the checkpoint."""
        saved = defaultdict(set)
        for name, _, field in (key.rpartition(":") for key in self._keys):
            saved[name].add(field)
        for _, tensor in state.tensors():
            if tensor.moments and (theirs := saved[tensor.name] - {WEIGHT, _IDS}) and theirs != set(tensor.moments):
                return (
                    f"{self._folder} was written with another optimizer: {tensor.name} has {', '.join(sorted(theirs))} "
                    f"there and {', '.join(tensor.moments)} here; the moments that it lacks start at zero"
                )
        return None

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        if f"{tensor.name}:{field}" in self._keys:
            return self.units(tensor.name, field, units)
        is_new_buffer = self._is_branched and tensor.is_buffer
        return torch.zeros(len(units), *tensor.unit_shape, dtype=tensor.dtype) if is_new_buffer else None

    def units(self, name: str, field: str = WEIGHT, units: Ints | None = None) -> Tensor:
        """[len(units), *unit_shape] of a weight or moment; all its units by default."""
        record = self._records[name]
        units = np.arange(record.shape[0]) if units is None else units
        if record.pieces is None:
            return self._rows(record.units, name, field, units)
        _, size = self._files[record.pieces][0][0].get_slice(f"{name}:{field}").get_shape()
        count = -(-math.prod(record.shape) // size)
        rows = recut(partial(self._rows, record.pieces, name, field), count, size, units, math.prod(record.shape[1:]))
        assert rows is not None
        return rows.view(len(units), *record.shape[1:])

    def _rows(self, stored_set: str, name: str, field: str, units: Ints) -> Tensor:
        files, (file_of, row_of) = self._files[stored_set], self._find(stored_set)
        if units.max() >= len(file_of) or (holders := file_of[units]).min() < 0:
            raise InputError(f"{self._folder} lacks units of {name}")
        parts = [
            read_rows(files[index][0].get_slice(f"{name}:{field}"), row_of[units[holders == index]])
            for index in np.unique(holders).tolist()
        ]
        return torch.cat(parts)[holders.argsort(kind="stable").argsort()]

    def _find(self, stored_set: str) -> Ints:
        """[2, units]: each unit's position in the set's list of files, or -1, and its row in that file."""
        if stored_set not in self._places:
            files = self._files[stored_set]
            places = np.full((2, max((ids.max() + 1 for _, ids in files), default=0)), -1)
            for index, (_, ids) in enumerate(files):
                places[0, ids], places[1, ids] = index, np.arange(len(ids))
            self._places[stored_set] = places
        return self._places[stored_set]
