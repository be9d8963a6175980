"""Stock's checkpoints of ZeRO-3, in which each rank has an equal part of every parameter, padded at its end."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from moe.integrations.deepspeed.stock_files import check_keys, dense_entries, read_file, zero_files
from moe.integrations.deepspeed.stock_layout import Ranks, Slot, StockLayout
from moe.integrations.saved import zero3_model_file
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints
from nonuniform.state.model import ModelState
from nonuniform.state.sharded import WEIGHT, ShardedTensor

Runs = dict[int, Tensor]
"""Runs of a tensor's elements, by their first."""


class Part(NamedTuple):
    """A run of elements of one of the job's tensors."""

    tensor: str
    start: int
    values: Tensor


def part_size(slot: Slot, world: int) -> int:
    """How many of its elements each rank has."""
    return -(-slot.size // (world // slot.ep_size))


def parts_of(slots: Iterable[Slot], ranks: Ranks, flats: Sequence[Tensor]) -> Iterator[Part]:
    """`flats[rank]` has that rank's part of each of the `slots`, one after the other."""
    offset = 0
    for slot in slots:
        size = part_size(slot, ranks.world)
        for ep_rank in range(slot.ep_size):
            for rank, first in zip(ranks.sharing(ep_rank, slot.ep_size), range(0, slot.size, size), strict=False):
                values = flats[rank].detach()[offset : offset + min(size, slot.size - first)]
                yield Part(slot.tensor, slot.start(ep_rank) + first, values)
        offset += size


def read_runs(runs: Runs, tensor: ShardedTensor, units: Ints) -> Tensor:
    """[len(units), *unit_shape], with zeros where no run reaches."""
    size = tensor.unit_size
    rows, row = torch.zeros(len(units) * size, dtype=tensor.state_dtype), 0
    for adjacent in np.split(units, np.flatnonzero(np.diff(units) != 1) + 1):
        first, end = int(adjacent[0]) * size, (int(adjacent[-1]) + 1) * size
        for start, run in runs.items():
            low, high = max(first, start), min(end, start + len(run))
            if low < high:
                rows[row + low - first : row + high - first] = run[low - start : high - start]
        row += end - first
    return rows.view(len(units), *tensor.unit_shape)


class Zero3Weights:
    """A `Source` of views of mapped files. It checks the whole checkpoint first, so that a bad one changes nothing.

    The trained weights are only in the optimizer's files. Frozen ones and buffers are in the model's.
    """

    def __init__(self, folder: Path, model: nn.Module, state: ModelState, layout: StockLayout, strict: bool) -> None:
        self._folder, self._layout = folder, layout
        self.fields = dict(read_file(folder / zero3_model_file(0)))
        """All that rank 0's model file has besides the weights."""
        self._runs: dict[str, Runs] = defaultdict(dict)
        try:
            self._read(self.fields.pop("module"), dense_entries(model, state), strict)
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise InputError(f"{folder} is in a format of ZeRO-3 that is not known here ({error!r})") from None
        for _, tensor in state.model_tensors():
            size, found = tensor.count * tensor.unit_size, sum(map(len, self._runs[tensor.name].values()))
            if found != size and (found or strict):
                raise InputError(f"{folder} has {found} of the {size} elements of the model's {tensor.name}")

    def has(self, tensor: ShardedTensor) -> bool:
        return bool(self._runs[tensor.name])

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        if field != WEIGHT:
            return None
        runs = self._runs[tensor.name]
        return read_runs(runs, tensor, units) if runs else tensor.fields[WEIGHT].read(units)

    def _read(self, module: Mapping[str, Tensor], entries: Mapping[str, Any], strict: bool) -> None:
        folder, fields = self._folder, self.fields
        if fields["mp_world_size"] > 1:
            raise InputError(f"{folder} was saved with tensor or pipeline parallelism, which is not supported")
        if strict:
            experts = tuple(f"{path}." for path in self._layout.ep_sizes)
            check_keys(folder, entries.keys(), {key for key in module if not key.startswith(experts)})
        ranks = Ranks.of(fields["dp_world_size"], fields.get("ds_config") or {})
        if not (names := zero_files(folder, ranks.world)):
            raise InputError(f"{folder} lacks the optimizer's files, in which ZeRO-3 keeps the weights")
        masters = [read_file(folder / name)["optimizer_state_dict"]["fp32_flat_groups"] for name in names]
        for index, shapes in enumerate(fields["param_shapes"]):
            self._add(shapes, ranks, [flats[index] for flats in masters])
        if frozen := fields.get("frozen_param_shapes"):
            files = [read_file(folder / zero3_model_file(rank)) for rank in range(ranks.world)]
            for name, shape in frozen.items():
                self._add({name: shape}, ranks, [file["frozen_param_fragments"][name] for file in files])
        for name in fields["buffer_names"]:
            if isinstance(entry := entries.get(name), ShardedTensor):
                self._runs[entry.name][0] = module[name].flatten()

    def _add(self, shapes: Mapping[str, Sequence[int]], ranks: Ranks, flats: Sequence[Tensor]) -> None:
        slots = self._layout.slots(shapes)
        if odd := next((slot for slot in slots if slot.shape != tuple(shapes[slot.name])), None):
            there, here = list(shapes[odd.name]), list(odd.shape)
            raise InputError(f"{self._folder} holds another model: {odd.name} is {there} there and {here} here")
        for tensor, start, values in parts_of(slots, ranks, flats):
            self._runs[tensor][start] = values
