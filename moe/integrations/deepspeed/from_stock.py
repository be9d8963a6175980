"""Reading the optimizer's state from a stock checkpoint, under ZeRO 0, 1, 2 or 3."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from moe.integrations.deepspeed.stock_files import expert_optimizer_file, read_file, zero_files
from moe.integrations.deepspeed.stock_layout import Ranks, Slot, StockLayout
from moe.integrations.deepspeed.stock_zero3 import Runs, parts_of, read_runs
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints
from nonuniform.state.model import ModelState, Source
from nonuniform.state.sharded import WEIGHT, ShardedTensor

_State = Mapping[str, Any]
_WITHOUT = "pass load_optimizer_states=False to load the rest"
OTHER_GROUPS = "its optimizer has other parameter groups than this script's"


class NoOptimizerState(Exception):
    """The checkpoint has only the model's files."""


class StockOptimizer:
    """A `Source` of master weights and moments, and of `weights` where there are no master weights.

    It keeps views of mapped files, so only the elements that are asked for are read. It checks the whole checkpoint
    first, so that a bad one changes nothing.
    """

    def __init__(self, folder: Path, fields: _State, layout: StockLayout, weights: Source) -> None:
        """`fields` are those of the checkpoint's dense file."""
        self._folder, self._layout, self._weights = folder, layout, weights
        self._pieces: dict[tuple[str, str], Runs] = defaultdict(dict)
        """By tensor and field."""
        self._moments: Sequence[str] = ()
        self.steps: dict[str, set[int]] = defaultdict(set)
        """By tensor, the updates that its parts have had, if the optimizer counts them."""
        self.settings: list[_State] = []
        """Of each saved group. An elastic ZeRO checkpoint has none."""
        self.group_of: dict[str, int] = {}
        """By tensor, the first saved group that has a part of it."""
        self.wrapper: _State = {}
        """The state of stock's wrapper around the optimizer, such as its loss scale."""
        try:
            if fields.get("param_shapes") is None:
                self._read_unsharded(fields)
            else:
                self._read_zero(fields)
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise self.misfit(f"its optimizer state is in a format that is not known here ({error!r})") from None

    @property
    def has_moments(self) -> bool:
        return any(field != WEIGHT for _, field in self._pieces)

    def misfit(self, reason: str) -> InputError:
        return InputError(f"cannot load the optimizer's state from {self._folder}: {reason}; {_WITHOUT}")

    def take_moments(self, state: ModelState) -> list[str]:
        """From now on `read` gives moments too. Returns the tensors that the job could train and that have none."""
        saved = {field for _, field in self._pieces} - {WEIGHT}
        if saved and saved != set(state.moments):
            raise self.misfit(f"its optimizer kept {sorted(saved)}, and this one keeps {sorted(state.moments)}")
        self._moments = state.moments
        tensors = [tensor for _, tensor in state.model_tensors() if tensor.trainable]
        return [tensor.name for tensor in tensors if not all(self._has(tensor, field) for field in saved)]

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        if field == WEIGHT and not self._has(tensor, WEIGHT):
            return self._weights.read(tensor, field, units)
        if field != WEIGHT and field not in self._moments:
            return None
        return read_runs(self._pieces.get((tensor.name, field), {}), tensor, units)

    def _has(self, tensor: ShardedTensor, field: str) -> bool:
        return sum(map(len, self._pieces.get((tensor.name, field), {}).values())) == tensor.count * tensor.unit_size

    def _read_zero(self, fields: _State) -> None:
        """Each group is one flat tensor, cut among the ranks that have the same parameters."""
        ranks = Ranks.of(fields["dp_world_size"], fields.get("ds_config") or {})
        if not (names := zero_files(self._folder, ranks.world)):
            raise NoOptimizerState
        files = [self._load(name)["optimizer_state_dict"] for name in names]
        self.wrapper = files[0]
        if "fp32_flat_groups" in self.wrapper:
            return self._read_zero3(fields["param_shapes"], ranks, files)
        if isinstance(base := self.wrapper["base_optimizer_state"], Mapping):
            self.settings = base["param_groups"]
        known = self._layout.named({name: shape for group in fields["param_shapes"] for name, shape in group.items()})
        for index, shapes in enumerate(fields["param_shapes"]):
            slots = [known.get(name, Slot(name, "", tuple(shape), True)) for name, shape in shapes.items()]
            if odd := [slot.name for slot in slots if slot.shape != tuple(shapes[slot.name])]:
                raise self.misfit(f"its optimizer has {odd[0]} in another shape")
            ep_size = ranks.world // self.wrapper["partition_count"][index]
            if any(slot.ep_size != ep_size for slot in slots if slot.tensor):
                raise self.misfit(f"its parameter group {index} has experts, but is not marked as a MoE group")
            paddings = self.wrapper.get("param_alignment_paddings")
            for ep_rank in range(ep_size):
                partitions = [_zero_partition(files[rank], index) for rank in ranks.sharing(ep_rank, ep_size)]
                starts = [slot.start(ep_rank) for slot in slots]
                self._add(index, slots, starts, partitions, paddings[index] if paddings else None)

    def _read_zero3(self, groups: Sequence[_State], ranks: Ranks, files: Sequence[_State]) -> None:
        """The weights are `Zero3Weights`' to read. Each of the `groups` is one parameter to stock's optimizer."""
        states = [file["optimizer_state_dict"]["state"] for file in files]
        self.settings = self.wrapper["optimizer_state_dict"]["param_groups"]
        listed = [(index, number) for index, group in enumerate(self.settings) for number in group["params"]]
        for shapes, (index, number) in zip(groups, listed, strict=True):
            slots, first = self._layout.slots(shapes), states[0].get(number, {})
            for field in _tensors(first):
                for tensor, start, values in parts_of(slots, ranks, [state[number][field] for state in states]):
                    self._pieces[tensor, field][start] = values
            self._note_group(index, slots, first)

    def _read_unsharded(self, fields: _State) -> None:
        """Each rank of an expert group has a file. They give no names, so parameters are known by their order."""
        files = self._unsharded_files(fields)
        self.wrapper = files[0] if "optimizer_state_dict" in files[0] else {}
        self.settings = files[0].get("optimizer_state_dict", files[0])["param_groups"]
        groups, reason = self._layout.ordered([group.get("name") for group in self.settings]), OTHER_GROUPS
        if max(self._layout.ep_sizes.values(), default=1) != len(files):
            groups = self._layout.regrouped(len(files))
            reason += f"; under ZeRO-0, build the model with the ep_size that it was saved with ({len(files)})"
        if len(groups) != len(self.settings):
            raise self.misfit(reason)
        ranks = Ranks.of(len(files), fields.get("ds_config") or {})
        for (rank, file), (index, group) in itertools.product(enumerate(files), enumerate(groups)):
            flat = "fp32_groups_flat" in file
            slots = [slot for slot in group if slot.trained or not self.wrapper]
            parameters = [slots] if flat else [[slot] for slot in slots]
            states = _unsharded_states(file, index)
            if len(states) != len(parameters):
                raise self.misfit(reason)
            for parts, state in zip(parameters, states, strict=True):
                shape = (sum(slot.size for slot in parts),) if flat else parts[0].shape
                if any(value.shape != shape for value in _tensors(state).values()):
                    raise self.misfit(reason)
                starts = [slot.start(ranks.ep_rank(rank, slot.ep_size)) for slot in parts]
                self._add(index, parts, starts, [state], None)

    def _unsharded_files(self, fields: _State) -> list[_State]:
        files: list[Any] = [fields.get("optimizer")]
        if fields.get("num_experts") and (count := len(list(self._folder.glob(expert_optimizer_file("*"))))):
            files = [self._load(expert_optimizer_file(ep_rank))["optimizer"] for ep_rank in range(count)]
        if files[0] is None:
            raise NoOptimizerState
        return files

    def _add(
        self,
        group: int,
        slots: Sequence[Slot],
        starts: Sequence[int],
        partitions: Sequence[_State],
        paddings: Sequence[int] | None,
    ) -> None:
        """Take the `slots`, which lie one after the other in the `partitions`, each followed by its padding."""
        sizes = [slot.size + padding for slot, padding in zip(slots, paddings or [0] * len(slots), strict=True)]
        offsets = list(itertools.accumulate(sizes, initial=0))
        for field in _tensors(partitions[0]):
            begin = 0
            for partition in partitions:
                flat = partition[field].detach().reshape(-1)
                for slot, start, offset in zip(slots, starts, offsets, strict=False):
                    low, high = max(offset, begin), min(offset + slot.size, begin + len(flat))
                    if low < high:
                        piece = flat[low - begin : high - begin]
                        self._pieces[slot.tensor, field].setdefault(start + low - offset, piece)
                begin += len(flat)
            if begin < offsets[-1]:
                raise self.misfit(f"it has too few elements of {field} in group {group}")
        self._note_group(group, slots, partitions[0])

    def _note_group(self, group: int, slots: Sequence[Slot], state: _State) -> None:
        for slot in slots:
            self.group_of.setdefault(slot.tensor, group)
            if (step := state.get("step")) is not None and slot.tensor:
                self.steps[slot.tensor].add(int(step))

    def _load(self, name: str) -> _State:
        try:
            return read_file(self._folder / name)
        except InputError as error:
            raise InputError(f"{error}; or {_WITHOUT}") from None


def _tensors(state: _State) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if isinstance(value, Tensor) and key != "step"}


def _zero_partition(file: _State, group: int) -> _State:
    """A rank's state of a group, with its master weights."""
    base = file["base_optimizer_state"]
    state = (
        base["state"].get(base["param_groups"][group]["params"][0], {}) if isinstance(base, Mapping) else base[group]
    )
    return {**state, WEIGHT: file["single_partition_of_fp32_groups"][group]}


def _unsharded_states(file: _State, group: int) -> list[_State]:
    """The state of each parameter of a group, with its master weights if it has any."""
    base = file.get("optimizer_state_dict", file)
    states = [base["state"].get(number, {}) for number in base["param_groups"][group]["params"]]
    if "bias_correction" in base["param_groups"][group]:
        # FusedAdam counts a group's updates in its last parameter alone.
        step = max((state.get("step", 0) for state in states), default=0)
        states = [state and {**state, "step": step} for state in states]
    if base is file:
        return states
    masters = [file["fp32_groups_flat"][group]] if "fp32_groups_flat" in file else file["fp32_groups"][group]
    return [{**state, WEIGHT: master} for state, master in zip(states, masters, strict=True)]
