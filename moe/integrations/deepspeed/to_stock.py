"""Writing the optimizer's state as stock would have, with the script's config and the launch's number of ranks."""

import copy
import functools
import math
import mmap
import tempfile
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import deepspeed
import numpy as np
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.fp16.loss_scaler import LossScaler
from deepspeed.runtime.torch_autocast import sort_dtypes
from deepspeed.runtime.zero.config import ZeroStageEnum
from torch import Tensor

from moe.integrations.deepspeed.stock_files import (
    UNSCALED_IN_STOCK,
    Files,
    dense_entries,
    expert_optimizer_file,
    some,
    zero_file,
)
from moe.integrations.deepspeed.stock_layout import Ranks, Slot, StockLayout
from moe.integrations.deepspeed.stock_zero3 import part_size
from moe.integrations.deepspeed.wrapper import SCALER_STATE
from moe.integrations.saved import OURS_ONLY, STOCK_ONLY, zero3_model_file
from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.state.model import ModelState
from nonuniform.state.plain import from_plain
from nonuniform.state.sharded import WEIGHT, ShardedTensor

MOST_BYTES_IN_MEMORY = 1 << 30
"""The tensors of a larger file collect on disk until it is written."""
_ZERO_ALIGNMENT = 2
"""A ZeRO partition has a multiple of this many elements."""
_PARAMETER_ALIGNMENT_BYTES = 16
_State = dict[str, Any]


class _Run(NamedTuple):
    """Consecutive elements of one of the job's tensors, taken as flat. With no tensor, they are zeros."""

    tensor: str | None
    start: int
    size: int


class OptimizerFiles:
    """Makes the contents of stock's files from our own checkpoint, a file at a time."""

    def __init__(
        self,
        engine: DeepSpeedEngine,
        layout: StockLayout,
        state: ModelState,
        saved: CheckpointReader,
        position: Mapping[str, Any],
        folder: Path,
    ) -> None:
        self._engine, self._layout, self._saved, self._position, self._folder = engine, layout, saved, position, folder
        self._state, self._moments = state, state.moments
        self._tensors = {tensor.name: tensor for _, tensor in state.model_tensors()}
        self._trainable = {name for name, tensor in self._tensors.items() if tensor.trainable}
        self._half = engine.fp16_enabled() or engine.bfloat16_enabled()
        self._stage = engine.zero_optimization_stage()
        # Stock runs only on whole expert groups.
        multiple = math.lcm(*layout.ep_sizes.values())
        self._ranks = Ranks.of(-(-engine.world_size // multiple) * multiple, engine.config)
        # Stock has a wrapper of its own for this case, which neither reorders nor pads parameters.
        self._bf16_wrapper = self._stage == 1 and engine.get_data_types() == (torch.bfloat16, torch.float32)

    @property
    def obstacle(self) -> str | None:
        """Why stock could not run this optimizer, so that there are no such files."""
        if self._stage == 3 and self._layout.ep_sizes:
            return (
                "ZeRO-3's files are not written for a model with expert layers; load them under a lower stage with "
                "load_module_only=True, or load and save them with the plug-in under stage 2 first"
            )
        for group, slots in zip(self._engine.optimizer.param_groups, self._layout.groups, strict=False):
            kinds = {(slot.layer is not None, slot.ep_size) for slot in slots if slot.trained}
            if self._stage and (len(kinds) > 1 or any(expert != bool(group.get("moe")) for expert, _ in kinds)):
                return (
                    "stock ZeRO needs the experts in parameter groups of their own, as "
                    "split_params_into_different_moe_groups_for_optimizer makes them"
                )
        return None

    @property
    def has_weights(self) -> bool:
        """Whether the trained weights are in the optimizer's files alone, as under ZeRO-3."""
        return self._stage == 3 and not self.obstacle

    def warnings(self) -> list[str]:
        """Of what stock will not get."""
        if self.obstacle:
            return [f"stock DeepSpeed can load only the weights of this job's checkpoints: {self.obstacle}"]
        if not self._stage and (scaler := self._scaler()) is not None and scaler.cur_scale != 1:
            return [UNSCALED_IN_STOCK]
        behind = set()
        for group in self._layout.groups if self._stage or self._is_fused_in_stock() else ():
            step = self._step(group)
            behind |= {slot.tensor for slot in group if self._has_state(slot) and self._step([slot]) != step}
        if behind:
            return [f"{some(sorted(behind))} had fewer updates, but stock's files have one count for a parameter group"]
        return []

    def dense_fields(self) -> _State:
        """What the dense file says of the optimizer. Without ZeRO and experts, that is its whole state."""
        fields = {"dp_world_size": self._ranks.world, "ds_config": self._engine.config}
        if self._stage and not self.obstacle:
            groups: Iterator[list[Slot]] = map(self._flat_order, self._layout.groups)
            if self._stage == 3:
                groups = chain.from_iterable(map(self._sub_groups, self._layout.groups))
            fields["param_shapes"] = [OrderedDict((s.name, torch.Size(s.shape)) for s in group) for group in groups]
        elif not self._stage and not self._layout.ep_sizes:
            fields["optimizer"] = self._unsharded(0)
        return fields

    def others(self) -> dict[str, Callable[[], _State]]:
        """The files besides the dense one, by name."""
        if self.obstacle:
            return {}
        if self._stage:
            bf16, contents = self._engine.bfloat16_enabled(), self._zero3 if self._stage == 3 else self._zero
            return {zero_file(rank, bf16): functools.partial(contents, rank) for rank in range(self._ranks.world)}
        largest = max(self._layout.ep_sizes.values(), default=0)
        return {
            expert_optimizer_file(ep_rank): functools.partial(
                self._expert_file, self._ranks.sharing(ep_rank, largest)[0]
            )
            for ep_rank in range(largest)
        }

    def zero3_model_files(self, exclude_frozen: bool, fields: Callable[[], Mapping[str, Any]]) -> Files:
        """Each rank's has the buffers, its part of the frozen weights, and the `fields`."""
        entries = dense_entries(self._engine.module, self._state, exclude_frozen)
        tensors = {key: entry for key, entry in entries.items() if isinstance(entry, ShardedTensor)}
        buffers = {key: tensor for key, tensor in tensors.items() if tensor.is_buffer}
        frozen = [slot for slot in self._layout.dense.values() if not slot.trained and slot.name in tensors]

        def contents(rank: int) -> _State:
            module = entries | {key: torch.empty(0, dtype=tensor.dtype) for key, tensor in tensors.items()}
            module |= {key: self._saved.units(t.name).view(t.parameter.shape) for key, t in buffers.items()}
            fragments = {slot.name: torch.cat([*self._read(self._part(slot, rank), WEIGHT)]) for slot in frozen}
            return {
                **fields(),
                "module": module,
                STOCK_ONLY: list(buffers),
                "shared_params": {key: t.name for key, t in tensors.items() if key != t.name and not t.is_buffer},
                "frozen_param_shapes": {slot.name: torch.Size(slot.shape) for slot in frozen} or None,
                "frozen_param_fragments": {name: part.to(tensors[name].dtype) for name, part in fragments.items()}
                or None,
                "mp_world_size": 1,
                "ds_version": deepspeed.__version__,
            }

        return {zero3_model_file(rank): functools.partial(contents, rank) for rank in range(self._ranks.world)}

    def _expert_file(self, rank: int) -> _State:
        return {"optimizer": self._unsharded(rank)}

    def _unsharded(self, rank: int) -> _State:
        flat = self._half and self._is_fused_in_stock()
        groups = [[slot for slot in group if slot.trained or not self._half] for group in self._layout.groups]
        parameters = [[group] if flat else [[slot] for slot in group] for group in groups]
        trained = [slots for group in parameters for slots in group if all(map(self._has_state, slots))]
        fields = [*self._moments, *[WEIGHT] * self._half]
        made = iter(self._make([[self._run(slot, rank) for slot in slots] for slots in trained], fields))
        states: list[list[_State]] = [[] for _ in parameters]
        for found, group in zip(states, parameters, strict=True):
            for slots in group:
                state = next(made) if all(map(self._has_state, slots)) else {}
                state = {field: value.view(-1 if flat else slots[0].shape) for field, value in state.items()}
                found.append(state and state | {"step": self._step(slots)})
        if not self._half:
            return self._torch_state(states)
        masters = [[state.pop(WEIGHT) for state in group] for group in states]
        wrapper = {"dynamic_loss_scale": False, "cur_scale": 1.0, "cur_iter": 0}
        if (scaler := self._scaler()) is not None:
            kept = (*SCALER_STATE, "scale_factor", "scale_window")
            wrapper |= {key: getattr(scaler, key) for key in kept if hasattr(scaler, key)}
            wrapper["dynamic_loss_scale"] = scaler.dynamic
        return wrapper | {
            "optimizer_state_dict": self._torch_state(states),
            "fp32_groups_flat" if flat else "fp32_groups": [group[0] for group in masters] if flat else masters,
            "clip_grad": self._engine.gradient_clipping(),
        }

    def _zero(self, rank: int) -> _State:
        partitions, counts, ends, paddings = [], [], [], []
        for group in self._layout.groups:
            slots = self._flat_order(group)
            ep_size = max((slot.ep_size for slot in slots), default=1)
            sharing = self._ranks.sharing(self._ranks.ep_rank(rank, ep_size), ep_size)
            paddings.append(self._paddings(slots))
            runs = []
            for slot, padding in zip(slots, paddings[-1], strict=True):
                runs += [self._run(slot, rank), _Run(None, 0, padding)]
            total = sum(run.size for run in runs)
            size = -(-total // (_ZERO_ALIGNMENT * len(sharing))) * _ZERO_ALIGNMENT
            own = _cut(runs, sharing.index(rank) * size, size)
            ends.append(size - sum(run.size for run in own))
            partitions.append([*own, _Run(None, 0, ends[-1])])
            counts.append(len(sharing))
        states = self._make(partitions, [*self._moments, WEIGHT])
        masters = [state.pop(WEIGHT) for state in states]
        counted = zip(states, map(self._step, self._layout.groups), strict=True)
        wrapper = {
            "base_optimizer_state": self._torch_state([[state | {"step": step}] for state, step in counted]),
            "single_partition_of_fp32_groups": [m[: len(m) - end] for m, end in zip(masters, ends, strict=True)],
            "group_paddings": ends,
            "param_alignment_paddings": paddings,
            "partition_count": counts,
            "clip_grad": self._engine.gradient_clipping(),
            "zero_stage": ZeroStageEnum(self._stage),
            "ds_version": deepspeed.__version__,
        }
        if (scaler := self._scaler()) is not None:
            wrapper |= {"loss_scaler": scaler, "dynamic_loss_scale": scaler.dynamic}
        return {"optimizer_state_dict": wrapper, "ds_version": deepspeed.__version__}

    def _zero3(self, rank: int) -> _State:
        groups = [self._sub_groups(group) for group in self._layout.groups]
        flats = [[run for slot in slots for run in self._part(slot, rank)] for group in groups for slots in group]
        made = iter(self._make(flats, [*self._moments, WEIGHT]))
        states = [[next(made) | {"step": self._step(slots)} for slots in group] for group in groups]
        masters = [state.pop(WEIGHT) for group in states for state in group]
        scaler = self._scaler() or LossScaler(1.0)
        wrapper = {
            "optimizer_state_dict": self._torch_state(states),
            "fp32_flat_groups": masters,
            "partition_count": self._ranks.world,
            "zero_stage": ZeroStageEnum.weights,
            "loss_scaler": scaler,
            "dynamic_loss_scale": scaler.dynamic,
            "overflow": False,
        }
        return {"optimizer_state_dict": wrapper, "ds_version": deepspeed.__version__, OURS_ONLY: True}

    def _sub_groups(self, group: Sequence[Slot]) -> list[list[Slot]]:
        """ZeRO-3 splits a group by type, and wherever a rank's part has reached `sub_group_size`."""
        made: list[list[Slot]] = []
        trained = [slot for slot in group if slot.trained]
        for dtype in sort_dtypes({self._tensors[slot.tensor].dtype for slot in trained}):
            room = 0
            for slot in (slot for slot in trained if self._tensors[slot.tensor].dtype == dtype):
                if room <= 0:
                    made.append([])
                    room = self._engine.zero_sub_group_size()
                made[-1].append(slot)
                room -= part_size(slot, self._ranks.world)
        return made

    def _part(self, slot: Slot, rank: int) -> list[_Run]:
        """What `rank` has of an ordinary parameter under ZeRO-3."""
        size = part_size(slot, self._ranks.world)
        return _cut([self._run(slot, rank), _Run(None, 0, size * self._ranks.world - slot.size)], rank * size, size)

    def _flat_order(self, group: Sequence[Slot]) -> list[Slot]:
        slots = [slot for slot in group if slot.trained]
        if not slots or self._bf16_wrapper or not self._engine.zero_round_robin_gradients():
            return slots
        count = self._ranks.world // slots[0].ep_size
        return [slot for first in range(count) for slot in slots[first::count]]

    def _paddings(self, slots: Sequence[Slot]) -> list[int]:
        """The elements that follow each parameter in the flat tensor."""
        if not slots or self._bf16_wrapper or not self._engine.zero_parameter_alignment():
            return [0] * len(slots)
        multiple = _PARAMETER_ALIGNMENT_BYTES // self._tensors[slots[0].tensor].dtype.itemsize
        return [-slot.size % multiple for slot in slots[:-1]] + [0]

    def _torch_state(self, states: Sequence[Sequence[_State]]) -> _State:
        """What `Optimizer.state_dict` gives, from the state of each parameter of each group."""
        numbered: dict[int, _State] = {}
        groups, first = [], 0
        live = self._engine.optimizer.param_groups
        for own, settings, group in zip(live, self._position["groups"], states, strict=False):
            numbered |= {number: state for number, state in enumerate(group, first) if state}
            kept = {key: value for key, value in own.items() if key != "param_names"}
            kept |= {key: from_plain(value) for key, value in settings.items()}
            if self._is_fused_in_stock():
                kept.setdefault("bias_correction", True)
            groups.append(kept | {"params": list(range(first, first + len(group)))})
            first += len(group)
        return {"state": numbered, "param_groups": groups}

    def _has_state(self, slot: Slot) -> bool:
        """A bare optimizer has none before a weight's first update, and keeps it while the weight is frozen."""
        if self._stage or self._half:
            return slot.trained
        return slot.tensor in self._trainable and self._step([slot]) > 0

    def _step(self, slots: Sequence[Slot]) -> int:
        """A whole number, since FusedAdam needs one and torch's optimizers convert it."""
        missed = [self._position["missed"].get(slot.tensor, 0) for slot in slots if slot.tensor in self._trainable]
        return self._position["updates"] - min(missed, default=0)

    def _is_fused_in_stock(self) -> bool:
        """For the config's Adam stock runs FusedAdam, where we run torch's fused kernel."""
        engine, optimizer = self._engine, self._engine.basic_optimizer
        if engine.client_optimizer is None and isinstance(optimizer, torch.optim.Adam):
            return not (engine.optimizer_params() or {}).get("torch_adam")
        return isinstance(optimizer, FusedAdam)

    def _scaler(self) -> Any:
        """DeepSpeed's loss scaler as it was at the checkpoint. None without fp16."""
        if not self._engine.fp16_enabled():
            return None
        scaler = copy.copy(self._engine.optimizer.loss_scaler)
        vars(scaler).update(self._position["scaler"])
        return scaler

    def _run(self, slot: Slot, rank: int) -> _Run:
        return _Run(slot.tensor, slot.start(self._ranks.ep_rank(rank, slot.ep_size)), slot.size)

    def _make(self, tensors: Sequence[Sequence[_Run]], fields: Sequence[str]) -> list[dict[str, Tensor]]:
        """For each list of runs, a flat tensor of each field."""
        dtype = functools.reduce(
            torch.promote_types, (t.state_dtype for t in self._tensors.values() if t.trainable), torch.float32
        )
        sizes = [sum(run.size for run in runs) for runs in tensors for _ in fields]
        parts = (part.to(dtype) for runs in tensors for field in fields for part in self._read(runs, field))
        made = iter(_collected(parts, sizes, dtype, self._folder))
        return [{field: next(made) for field in fields} for _ in tensors]

    def _read(self, runs: Sequence[_Run], field: str) -> Iterator[Tensor]:
        for name, start, size in runs:
            if name is None:
                yield torch.zeros(size)
                continue
            unit = self._tensors[name].unit_size
            units = np.arange(start // unit, -(-(start + size) // unit))
            yield self._saved.units(name, field, units).flatten()[start % unit :][:size]


def _cut(runs: Sequence[_Run], first: int, size: int) -> list[_Run]:
    """The parts of `runs`, laid end to end, that are among the `size` elements from `first` on."""
    parts, offset = [], 0
    for run in runs:
        low, high = max(first, offset), min(first + size, offset + run.size)
        if low < high:
            parts.append(_Run(run.tensor, run.start + low - offset, high - low))
        offset += run.size
    return parts


def _collected(parts: Iterator[Tensor], sizes: Sequence[int], dtype: torch.dtype, folder: Path) -> list[Tensor]:
    """The elements of `parts` as flat tensors of `sizes`, in memory or mapped from a nameless file in `folder`."""
    total = sum(sizes) * dtype.itemsize
    buffer: bytearray | mmap.mmap
    if total <= MOST_BYTES_IN_MEMORY:
        buffer = bytearray()
        for part in parts:
            buffer += part.numpy().data
    else:
        with tempfile.TemporaryFile(prefix=".", dir=folder) as file:
            for part in parts:
                file.write(part.numpy().data)
            file.flush()
            buffer = mmap.mmap(file.fileno(), total, access=mmap.ACCESS_READ)
    offsets = np.cumsum([0, *sizes]) * dtype.itemsize
    with warnings.catch_warnings(action="ignore"):  # That the mapping is read-only.
        # Each has a storage of its own, as `torch.save` writes storages whole.
        return [
            torch.frombuffer(buffer, dtype=dtype, count=size, offset=int(offset)) if size else torch.empty(0)
            for size, offset in zip(sizes, offsets, strict=False)
        ]
