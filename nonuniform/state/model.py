"""Everything in a model that a job must keep, move and save."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from nonuniform.comm.group import Group
from nonuniform.copies import to_device
from nonuniform.partition.layout import Floats, Ints, Scope
from nonuniform.partition.plan import Plan
from nonuniform.partition.units import UnitSet
from nonuniform.state.seeded import SeededLinear
from nonuniform.state.sharded import MASTER, WEIGHT, Shard, ShardedTensor, Tally, replicated
from nonuniform.torch_private import persistent_buffers

Copy = tuple[Shard, ShardedTensor, Tensor]
"""Another rank's values of an ordinary tensor."""


class Needs(NamedTuple):
    """What an optimizer keeps for one weight."""

    moments: Sequence[str]
    """The names of its state tensors."""
    scratch_bytes: int = 0
    """For each value, from the sum of the gradients until the update."""


NeedsOf = Callable[[ShardedTensor], Needs]


class Source(Protocol):
    """Where state comes from when no rank has it: a seed, pretrained weights or a checkpoint."""

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        """[len(units), *unit_shape] of the weight or of a moment. None stands for moments of zero."""


def find_shards(model: nn.Module) -> list[Shard]:
    """The model's sets of units, named and in its order. Each ordinary tensor becomes a replicated set."""
    shards: dict[int, Shard] = {}
    for prefix, module in model.named_modules():
        if isinstance(module, Shard):
            module.name = prefix
            module.follow_handles()
            shards[id(module)] = module
        for name, tensor in (*module.named_parameters(recurse=False), *persistent_buffers(module)):
            if id(tensor) not in shards and tensor.numel():
                shards[id(tensor)] = replicated(tensor)
                shards[id(tensor)].name = f"{prefix}.{name}".lstrip(".")
        if isinstance(module, SeededLinear):
            shards[id(module.weight)].tensors[""].init = module.init
    for module in model.modules():
        for name in getattr(module, "hidden_matrices", ()):
            shards[id(module.get_parameter(name))].tensors[""].matrix = "rows"
    for shard in shards.values():
        for name, sharded in shard.tensors.items():
            sharded.name = f"{shard.name}.{name}".strip(".")
    for prefix, module in model.named_modules(remove_duplicate=False):
        own = (*module.named_parameters(recurse=False, remove_duplicate=False), *persistent_buffers(module))
        for name, member in (("", module), *own):
            if (found := shards.get(id(member))) is not None and (path := f"{prefix}.{name}".strip(".")) != found.name:
                for key, sharded in found.tensors.items():
                    sharded.aliases = sorted({*sharded.aliases, f"{path}.{key}".strip(".")})
    return list(shards.values())


def unit_set(shard: Shard, moments: int | NeedsOf) -> UnitSet:
    """What the planner needs to know of `shard`, whose weights have so many `moments`."""
    state_bytes = gradient_bytes = 0
    for tensor in (tensor for tensor in shard.tensors.values() if tensor.trainable):
        needs = moments(tensor) if callable(moments) else Needs([""] * moments)
        wide, has_master = tensor.state_dtype.itemsize, tensor.state_dtype != tensor.dtype
        state_bytes += tensor.unit_size * wide * (len(needs.moments) + has_master)
        gradient_bytes += tensor.unit_size * (wide + needs.scratch_bytes)
    return UnitSet(
        shard.name,
        shard.count,
        shard.scope,
        weight_bytes=sum(t.unit_size * t.dtype.itemsize for t in shard.tensors.values()),
        state_bytes=state_bytes,
        gradient_bytes=gradient_bytes,
        policy=shard.policy,
        follows=shard.followed[0].name if shard.followed else None,
        copies=shard.copies,
    )


class ModelState:
    """A model's shards and tallies on one rank."""

    def __init__(self, model: nn.Module, moments: Sequence[str] | NeedsOf, rank: int, device: torch.device) -> None:
        """`moments` names the optimizer state of all weights, or tells what each needs."""
        needs_of = moments if callable(moments) else lambda _: Needs(moments)
        self.rank, self.device = rank, device
        self.shards = find_shards(model)
        self.sets = [unit_set(shard, needs_of) for shard in self.shards]
        self.tallies = [module for module in model.modules() if isinstance(module, Tally)]
        self.being_copied: torch.cuda.Event | None = None
        """The end of a checkpoint's copy of the master weights and moments, which runs beside the step."""
        self._plan: Plan | None = None
        for _, tensor in self.tensors():
            tensor.allocate(device, needs_of(tensor).moments if tensor.trainable else ())
        self.moments = tuple(dict.fromkeys(name for _, tensor in self.tensors() for name in tensor.moments))
        """The names of the moments that any weight has."""
        self._buffers = [tensor.fields[WEIGHT].values for _, tensor in self.tensors() if tensor.is_buffer]

    def tensors(self) -> Iterator[tuple[Shard, ShardedTensor]]:
        return ((shard, tensor) for shard in self.shards for tensor in shard.tensors.values())

    def await_copy(self) -> None:
        """Call it before changing or freeing master weights or moments. It holds up the device, but not the host."""
        if self.being_copied is not None:
            torch.cuda.current_stream(self.device).wait_event(self.being_copied)
            self.being_copied = None

    def rearrange(self, plan: Plan) -> None:
        """Drop what `plan` takes from this rank and make room for what it brings."""
        if plan is not self._plan:
            self.await_copy()
            self._plan = plan
            for shard in self.shards:
                name = shard.name
                shard.rearrange(plan.computing[name], plan.holders[name], plan.owners[name], self.rank)

    def release(self) -> None:
        """Stop collecting the model's gradients."""
        for _, tensor in self.tensors():
            tensor.release()

    def clear_gradients(self) -> None:
        for _, tensor in self.tensors():
            tensor.gradient = tensor.parameter.grad = None

    def free_gradients(self) -> None:
        """Like `clear_gradients`, but a script may go on to read what it has been shown in `grad`."""
        for _, tensor in self.tensors():
            tensor.gradient = None

    def copy_buffers(self) -> list[tuple[Tensor, Tensor]]:
        """Each of the model's ordinary buffers, with a copy of it."""
        return [(buffer, buffer.clone()) for buffer in self._buffers]

    def clear_tallies(self) -> None:
        for tally in self.tallies:
            tally.partial = torch.zeros(tally.size, dtype=torch.float64, device=self.device)

    def load(self, source: Source) -> None:
        """Fill all of this rank's rows from `source`."""
        self.await_copy()
        for shard, tensor in self.tensors():
            if not len(shard.held):
                continue
            weight = source.read(tensor, WEIGHT, shard.held)
            assert weight is not None
            tensor.fields[WEIGHT].write(shard.held, weight)
            if MASTER in tensor.fields:
                tensor.fields[MASTER].write(shard.owned, weight[torch.from_numpy(np.isin(shard.held, shard.owned))])
            for field in tensor.moments if len(shard.owned) else ():
                if (moment := source.read(tensor, field, shard.owned)) is None:
                    tensor.fields[field].values.zero_()
                else:
                    tensor.fields[field].write(shard.owned, moment)

    def fetch_replicated(self, world: Group, source: int) -> list[Copy]:
        """Copies of the ordinary tensors of rank `source`. It gets none itself."""
        copies = []
        for shard, tensor in self.tensors():
            if shard.scope is Scope.RANK:
                values = world.copy_from(source, tensor.fields[WEIGHT].values)
                if self.rank != source:
                    copies.append((shard, tensor, values))
        return copies

    def adopt_replicated(self, copies: Sequence[Copy]) -> None:
        """Overwrite this rank's ordinary tensors."""
        self.await_copy()
        for shard, tensor, values in copies:
            weight = tensor.fields[WEIGHT]
            weight.values.copy_(values)
            if MASTER in tensor.fields:
                # A master weight that was loaded with more bits keeps them, as it does on the rank that was copied.
                master, adopted = tensor.fields[MASTER].read(shard.owned), weight.read(shard.owned)
                tensor.fields[MASTER].write(shard.owned, master.where(master.to(adopted.dtype) == adopted, adopted))

    def commit_tallies(self, totals: Sequence[Floats]) -> None:
        for tally, total in zip(self.tallies, totals, strict=True):
            tally.total = total
            if tally.on_commit is not None:
                tally.on_commit(to_device(total.copy(), self.device))
