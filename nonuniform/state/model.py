"""Everything in a model that a job must keep, move and save."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from nonuniform.comm.group import Group
from nonuniform.copies import to_device
from nonuniform.errors import InputError
from nonuniform.partition.layout import Floats, Ints, Layout
from nonuniform.partition.pieces import Mode, Sharding
from nonuniform.partition.plan import Plan
from nonuniform.partition.units import UnitSet
from nonuniform.state.fetcher import Fetcher
from nonuniform.state.layers import number_layers
from nonuniform.state.pieces import Pieces, PieceTensor
from nonuniform.state.rows import Rows
from nonuniform.state.seeded import SeededLinear
from nonuniform.state.sharded import MASTER, WEIGHT, ReplicatedTensor, Shard, ShardedTensor, Tally, replicated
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


class Fsdp(NamedTuple):
    """`parallel.fsdp` and `parallel.state_copies`, with the job's layout."""

    mode: Mode
    copies: int
    layout: Layout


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
    number_layers(model, list(shards.values()))
    return list(shards.values())


def find_chunks(shards: Sequence[Shard], chunks: Sequence[Sequence[nn.Module]]) -> list[tuple[int, ...]]:
    """The chunks that compute with each of `shards`, given the modules that each chunk runs.

    A buffer or a frozen weight that is in none of them is kept in all.
    """
    found: dict[int, set[int]] = defaultdict(set)
    for chunk, modules in enumerate(chunks):
        for module in (inner for outer in modules for inner in outer.modules()):
            for member in (module, *module.parameters(recurse=False), *module.buffers(recurse=False)):
                found[id(member)].add(chunk)
    by_leader: dict[Shard, set[int]] = defaultdict(set)
    for shard in shards:
        ordinary = shard.tensors.get("")
        own = found[id(ordinary.parameter if isinstance(ordinary, ReplicatedTensor) else shard)]
        if not own and any(tensor.trainable for tensor in shard.tensors.values()):
            raise InputError(f"{shard.name} is in no chunk of the pipeline; list its module in the chunk that runs it")
        by_leader[_leader(shard)] |= own
    return [tuple(sorted(by_leader[_leader(shard)] or range(len(chunks)))) for shard in shards]


def _leader(shard: Shard) -> Shard:
    """The set whose policy places `shard`."""
    return _leader(shard.followed[0]) if shard.followed else shard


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
        layer=shard.layer,
    )


class ModelState:
    """A model's shards and tallies on one rank."""

    def __init__(
        self,
        model: nn.Module,
        moments: Sequence[str] | NeedsOf,
        rank: int,
        device: torch.device,
        chunks: Sequence[Sequence[nn.Module]] | None = None,
        fsdp: Fsdp | None = None,
    ) -> None:
        """`moments` names the optimizer state of all weights, or tells what each needs.

        `chunks` has the modules that each chunk of a pipeline runs, with their submodules.
        """
        needs_of = moments if callable(moments) else lambda _: Needs(moments)
        self.rank, self.device = rank, device
        self.shards = find_shards(model)
        self.sets = [unit_set(shard, needs_of) for shard in self.shards]
        if chunks is not None:
            found = find_chunks(self.shards, chunks)
            self.sets = [replace(units, chunks=own) for units, own in zip(self.sets, found, strict=True)]
        self.model_shards, self.model_sets = self.shards, self.sets
        """With FSDP, `shards` and `sets` have what this rank keeps: pieces, in place of the sets that are fetched."""
        pieces = [] if fsdp is None else self._cut_into_pieces(fsdp)
        self.local = self.shards
        """The shards that this rank's stage runs, or of which it holds units. A step spends nothing on the others."""
        self.tallies = [module for module in model.modules() if isinstance(module, Tally)]
        self.being_copied: torch.cuda.Event | None = None
        """The end of a checkpoint's copy of the master weights and moments, which runs beside the step."""
        self._plan: Plan | None = None
        self._ordinary = [(shard, tensor) for shard, tensor in self.tensors() if isinstance(tensor, ReplicatedTensor)]
        self._staged = {
            tensor: units.chunks
            for shard, units in zip(self.shards, self.sets, strict=True)
            for tensor in shard.tensors.values()
            if len(chunks or ()) > 1 and isinstance(tensor, ReplicatedTensor) and not tensor.is_buffer
        }
        """The chunks of each ordinary parameter that takes no memory in other stages."""
        for module in model.modules() if self._staged else ():
            if not isinstance(module, Shard):
                module.register_state_dict_pre_hook(_refuse_absent)
        self._has_initial, self._has_unheld = True, False
        self._cut = [t for _, t in self.model_tensors() if isinstance(t, ReplicatedTensor) and t.pieces is not None]
        for ordinary in (*self._staged, *self._cut):
            ordinary.may_be_absent = True
        for _, tensor in self.model_tensors():
            tensor.allocate(device, needs_of(tensor).moments if tensor.trainable else ())
            if tensor.pieces is not None:
                tensor.pieces.allocate(device, tensor.moments)
            if isinstance(tensor, ReplicatedTensor) and tensor.as_built is not None and tensor.as_built.is_cuda:
                tensor.as_built = tensor.as_built.cpu()
        self.moments = tuple(dict.fromkeys(name for _, tensor in self.tensors() for name in tensor.moments))
        """The names of the moments that any weight has."""
        sets = dict(zip(self.model_shards, self.model_sets, strict=True))
        self.fetcher = Fetcher(model, sets, pieces, fsdp is not None and fsdp.mode, device)

    def tensors(self) -> Iterator[tuple[Shard, ShardedTensor]]:
        return ((shard, tensor) for shard in self.shards for tensor in shard.tensors.values())

    def model_tensors(self) -> Iterator[tuple[Shard, ShardedTensor]]:
        return ((shard, tensor) for shard in self.model_shards for tensor in shard.tensors.values())

    def local_tensors(self) -> Iterator[ShardedTensor]:
        return (tensor for shard in self.local for tensor in shard.tensors.values())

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
            own = set(plan.chunks_of(self.rank))
            for tensor, chunks in self._staged.items():
                tensor.may_be_absent = own.isdisjoint(chunks)  # A rank that holds nothing runs its stage's passes too.
            for shard in dict.fromkeys([*self.model_shards, *self.shards]):
                name = shard.name
                shard.rearrange(plan.computing[name], plan.holders[name], plan.owners[name], self.rank)
            self._find_local(own)

    def allocate_unheld(self) -> None:
        """Make room for the ordinary parameters of other stages too, until `drop_unheld`."""
        self._has_unheld = True
        for _, tensor in self._ordinary:
            tensor.set_present(True)

    def showing(self, values: Mapping[ShardedTensor, Tensor]) -> AbstractContextManager[None]:
        """Let ordinary tensors have their `values` [units, *unit_shape]. Those that FSDP does not cut keep them."""
        for _, tensor in self._ordinary:
            if tensor in values:
                self._has_unheld = True
                tensor.set_present(True)
                tensor.fields[WEIGHT].values.copy_(values[tensor])
        return self.fetcher.showing({tensor: whole for tensor, whole in values.items() if tensor.pieces is not None})

    def drop_unheld(self) -> None:
        if self._has_unheld:
            self._has_unheld = False
            for shard, tensor in self._ordinary:
                tensor.set_present(len(shard.held) > 0 or not tensor.may_be_absent)

    def forget_initial(self) -> None:
        """Free the values that the script has built. Once a step has committed, the job never starts from them."""
        if self._has_initial:
            self._has_initial = False
            for tensor in (*self._cut, *(tensor for _, tensor in self._ordinary)):
                tensor.as_built = None

    def release(self) -> None:
        """Stop collecting the model's gradients."""
        for _, tensor in self.model_tensors():
            tensor.release()

    def clear_gradients(self) -> None:
        for tensor in self.local_tensors():
            tensor.gradient = tensor.parameter.grad = None

    def free_gradients(self) -> None:
        """Like `clear_gradients`, but a script may go on to read what it has been shown in `grad`."""
        for _, tensor in self.tensors():
            tensor.gradient = None

    def copy_buffers(self) -> list[tuple[Tensor, Tensor]]:
        """Each of this stage's ordinary buffers, with a copy of it."""
        buffers = [tensor.fields[WEIGHT].values for tensor in self.local_tensors() if tensor.is_buffer]
        return [(buffer, buffer.clone()) for buffer in buffers]

    def clear_tallies(self) -> None:
        for tally in self.tallies:
            tally.partial = torch.zeros(tally.size, dtype=torch.float64, device=self.device)

    def load(self, source: Source) -> None:
        """Fill all of this rank's rows from `source`."""
        self.await_copy()
        for shard, tensor in self.tensors():
            if not len(shard.held):
                continue
            weight = _read(source, tensor, WEIGHT, shard.held)
            assert weight is not None
            tensor.fields[WEIGHT].write(shard.held, weight)
            if MASTER in tensor.fields:
                tensor.fields[MASTER].write(shard.owned, weight[torch.from_numpy(np.isin(shard.held, shard.owned))])
            for field in tensor.moments if len(shard.owned) else ():
                if (moment := _read(source, tensor, field, shard.owned)) is None:
                    tensor.fields[field].values.zero_()
                else:
                    tensor.fields[field].write(shard.owned, moment)

    def fetch_replicated(self, world: Group, source: int, initial: Source) -> list[Copy]:
        """After `load(initial)`: copies of the ordinary tensors as rank `source` has them. It gets none itself."""
        copies: list[Copy] = []
        for shard, tensor in self._ordinary:
            values = tensor.parameter.data
            if self.rank == source and not len(shard.held):
                # One rank speaks for all stages, so that the weights do not depend on the layout.
                tensor.set_present(True)
                weight = initial.read(tensor, WEIGHT, np.arange(shard.count))
                tensor.set_present(not tensor.may_be_absent)
                assert weight is not None
                values = weight.to(values)
            values = world.copy_from(source, values)
            if self.rank != source and tensor.is_present:
                copies.append((shard, tensor, values.view(shard.count, *tensor.unit_shape)))
        pieces = {tensor: shard for shard, tensor in self.tensors()}
        for tensor in self._cut:
            assert tensor.pieces is not None
            values = torch.empty(tensor.count, tensor.unit_size, dtype=tensor.dtype, device=self.device)
            if self.rank == source:
                weight = _read_whole(initial, tensor, WEIGHT, np.arange(tensor.count))
                assert weight is not None
                values.copy_(weight)
            values = world.copy_from(source, values)
            if self.rank != source and len(held := pieces[tensor.pieces].held):
                copies.append((pieces[tensor.pieces], tensor.pieces, tensor.pieces.part_of(values, held)))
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

    def _cut_into_pieces(self, fsdp: Fsdp) -> list[Pieces]:
        sharding = Sharding(fsdp.layout, self.model_sets, fsdp.mode, fsdp.copies)
        pieces = []
        for units in sharding.pieces:
            own = {name for name, each in sharding.fetched.items() if each.chunks == units.chunks}
            shards = [shard for shard in self.model_shards if shard.name in own]
            pieces.append(Pieces(units.chunks[0], shards, units.count, units.copies))
        self.shards = [shard for shard in self.model_shards if shard.name not in sharding.fetched] + [*pieces]
        self.sets = [units for units in self.model_sets if units.name not in sharding.fetched] + sharding.pieces
        return pieces

    def _find_local(self, chunks: set[int]) -> None:
        before, pairs = self.local, zip(self.shards, self.sets, strict=True)
        self.local = [shard for shard, units in pairs if len(shard.held) or not chunks.isdisjoint(units.chunks)]
        for shard in set(before).difference(self.local):
            shard.await_arrival = lambda: None  # It would keep an old transfer's rows in memory.
            for tensor in shard.tensors.values():
                tensor.gradient = None


def _refuse_absent(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """A script would otherwise save the NaN that stand for another stage's parameters."""
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.numel() > 1 and not any(parameter.stride()):
            raise InputError(
                f"{prefix}{name} is in another stage of the pipeline, and has no values on this rank; "
                "take the state_dict inside `with job.gathered():` on all ranks, or export a checkpoint"
            )


def _read(source: Source, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
    """A source knows only the model's tensors, so pieces are cut from the units that they lie in."""
    if isinstance(tensor, PieceTensor):
        return tensor.cut(partial(_read_whole, source, tensor.whole, field), units)
    return source.read(tensor, field, units)


def _read_whole(source: Source, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
    """Of a tensor that is cut into pieces. A source may look at the values that the script has built."""
    absent = tensor.fields[WEIGHT]
    if isinstance(tensor, ReplicatedTensor) and tensor.as_built is not None:
        tensor.fields[WEIGHT] = Rows(tensor.as_built.reshape(tensor.count, -1), np.arange(tensor.count))
    try:
        return source.read(tensor, field, units)
    finally:
        tensor.fields[WEIGHT] = absent
