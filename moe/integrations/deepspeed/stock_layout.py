"""Which of the job's elements each parameter of a stock rank's optimizer stands for."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe.integrations.deepspeed.experts import AdoptedExperts, ModuleExperts

DATA_FIRST = "use_data_before_expert_parallelism"


class Slot(NamedTuple):
    """A parameter that every stock rank has. Ranks of an expert group have different experts under its name."""

    name: str
    """Stock's name for it, with the expert's number on its rank."""
    tensor: str
    """The job's tensor that it is a part of."""
    shape: tuple[int, ...]
    trained: bool
    """Whether it took a gradient at `initialize`. Stock's wrappers know only those that did."""
    layer: str | None = None
    """The set of experts, if it is of one."""
    ep_size: int = 1
    number: int = 0
    """Which of the rank's `parts` of the tensor it is."""
    parts: int = 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def start(self, ep_rank: int) -> int:
        """Its first element in the job's tensor, taken as flat."""
        return (ep_rank * self.parts + self.number) * self.size


class Ranks(NamedTuple):
    """How stock arranges its ranks into expert groups."""

    world: int
    data_first: bool

    @classmethod
    def of(cls, world: int, config: Mapping[str, Any]) -> "Ranks":
        return cls(world, bool(config.get(DATA_FIRST)))

    def ep_rank(self, rank: int, ep_size: int) -> int:
        return rank // (self.world // ep_size) if self.data_first else rank % ep_size

    def sharing(self, ep_rank: int, ep_size: int) -> range:
        """The ranks that have the same experts, in the order of their ZeRO partitions."""
        count = self.world // ep_size
        return range(ep_rank * count, (ep_rank + 1) * count) if self.data_first else range(ep_rank, self.world, ep_size)


class StockLayout:
    """The optimizer's groups as stock would have them. Make it once the experts are adopted, before the job."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._layers = {path: module for path, module in model.named_modules() if isinstance(module, AdoptedExperts)}
        self.ep_sizes = {
            path: layer.count // len(next(iter(layer.built.values()))) for path, layer in self._layers.items()
        }
        """By layer, as the script built it."""
        self.dense = {
            name: Slot(name, name, tuple(parameter.shape), parameter.requires_grad and parameter.numel() > 0)
            for name, parameter in model.named_parameters()
        }
        """The slots of the ordinary parameters, by name."""
        slots: dict[Tensor, Slot] = {parameter: self.dense[name] for name, parameter in model.named_parameters()}
        for path, layer in self._layers.items():
            for name, originals in layer.originals.items():
                slots |= zip(originals, self._expert_slots(path, name, self.ep_sizes[path]), strict=True)
        self.groups = [[slots[p] for p in group["params"] if p in slots] for group in optimizer.param_groups]
        self.trained = {slot.tensor for group in self.groups for slot in group if slot.trained}
        self._names = [group.get("name") for group in optimizer.param_groups]

    def ordered(self, names: Sequence[Any]) -> list[list[Slot]]:
        """The groups in the order of `names`, if they have those. DeepSpeed orders groups of experts by a hash."""
        if sorted(map(str, names)) != sorted(map(str, self._names)):
            return self.groups
        waiting = defaultdict(list)
        for name, group in zip(self._names, self.groups, strict=True):
            waiting[str(name)].append(group)
        return [waiting[str(name)].pop(0) for name in names]

    def named(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Slot]:
        """By name, the slots of a run whose ranks had parameters of these `shapes`."""
        slots = dict(self.dense)
        for path, layer in self._layers.items():
            if isinstance(layer, ModuleExperts):
                numbered = re.compile(rf"{re.escape(path)}\.deepspeed_experts\.(\d+)\.")
                counts = [int(match[1]) + 1 for name in shapes if (match := numbered.match(name))]
            else:
                counts = [shapes[f"{path}.{name}"][0] for name in layer.tensors if f"{path}.{name}" in shapes]
            for name in layer.tensors if counts else ():
                slots |= {slot.name: slot for slot in self._expert_slots(path, name, layer.count // max(counts))}
        return slots

    def slots(self, shapes: Mapping[str, Sequence[int]]) -> list[Slot]:
        """Those of a saved group. A parameter that the model lacks is of no tensor."""
        known = self.named(shapes)
        return [known.get(name, Slot(name, "", tuple(shape), True)) for name, shape in shapes.items()]

    def regrouped(self, ep_size: int) -> list[list[Slot]]:
        """The groups that the script would have with another `ep_size` in every layer; none if that is not evident."""
        if any(layer.count % ep_size for layer in self._layers.values()):
            return []
        if [list(self._resized(group, self.ep_sizes)) for group in self.groups] != self.groups:
            return []
        return [list(self._resized(group, dict.fromkeys(self._layers, ep_size))) for group in self.groups]

    def _resized(self, group: Sequence[Slot], ep_sizes: Mapping[str, int]) -> Iterable[Slot]:
        """It assumes that a layer's experts are listed one after the other, as `parameters()` lists them."""
        for path, run in groupby(group, lambda slot: slot.layer):
            if path is None:
                yield from run
                continue
            names = [slot.tensor.removeprefix(f"{path}.") for slot in run if slot.number == 0]
            for expert in zip(*(self._expert_slots(path, name, ep_sizes[path]) for name in names), strict=True):
                yield from expert

    def _expert_slots(self, path: str, name: str, ep_size: int) -> list[Slot]:
        layer = self._layers[path]
        local, shape, tensor = layer.count // ep_size, tuple(layer.shapes[name]), f"{path}.{name}"
        trained = layer.tensors[name].trainable and 0 not in shape
        if not isinstance(layer, ModuleExperts):  # AutoEP stacks a rank's experts in one parameter.
            return [Slot(tensor, tensor, (local, *shape), trained, path, ep_size)]
        return [
            Slot(f"{path}.deepspeed_experts.{number}.{name}", tensor, shape, trained, path, ep_size, number, local)
            for number in range(local)
        ]
