"""The first weights: those that stock DeepSpeed would have started from on the same ranks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moe.integrations.deepspeed.experts import AdoptedExperts
from moe.integrations.deepspeed.whole_weights import overwrite
from nonuniform.errors import JobError
from nonuniform.partition.layout import Ints
from nonuniform.partition.moves import Moves
from nonuniform.partition.plan import Plan
from nonuniform.runtime.step import Step
from nonuniform.state.exchange import Exchange, Parcel, Route
from nonuniform.state.model import ModelState
from nonuniform.state.pieces import PieceTensor
from nonuniform.state.rows import Rows, row_lookup
from nonuniform.state.sharded import MASTER, WEIGHT, ReplicatedTensor, ShardedTensor


class BuiltWeights:
    """A `Source` of what the script built on this rank. Ranks may have built other experts, from other seeds.

    Experts and the parameters of `zero.Init` are zero until `deal`.
    """

    def __init__(self, layers: Sequence[AdoptedExperts], parts: dict[Tensor, Tensor], world: int) -> None:
        """`parts` has this rank's part of each parameter that `zero.Init` has divided among `world` ranks."""
        self._layers, self._parts, self._world = layers, parts, world
        self._released = False

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        if self._released:
            raise JobError("the last copy of some weights was lost in the first step, and there is no checkpoint")
        if field != WEIGHT:
            return None
        if isinstance(tensor, ReplicatedTensor):
            return tensor.fields[WEIGHT].read(units)
        return tensor.parameter.new_zeros(()).expand(len(units), *tensor.unit_shape)

    def deal(self, state: ModelState, step: Step) -> None:
        """Give every holder of an expert the one that the first rank to build it has, and join `zero.Init`'s parts."""
        world = step.mesh.world
        step.transfer.finish()
        for experts in self._layers:
            for name, tensor in experts.tensors.items():
                _deal_experts(step, experts, tensor, experts.built[name])
        if self._parts and world.size < self._world:
            raise JobError("a rank was lost with its part of the weights that zero.Init has made; start the job again")
        for _, tensor in state.model_tensors():
            if (part := self._parts.get(tensor.parameter)) is not None:
                whole = world.stack(part.to(world.device, tensor.dtype)).flatten()
                overwrite(tensor, whole[: tensor.parameter.numel()])

    def release(self) -> None:
        self._released = True
        self._parts.clear()
        for experts in self._layers:
            experts.release()


def _deal_experts(step: Step, experts: AdoptedExperts, tensor: ShardedTensor, built: Sequence[Tensor]) -> None:
    world, local, pieces = step.mesh.world, len(built), tensor.pieces
    if pieces is None:
        units, takers = step.plan.holders[experts.name].entries()
        arrived = tensor.fields[WEIGHT]
    else:
        units, takers = _overlapping_units(pieces, step.plan)
        own = units[takers == world.rank]
        arrived = Rows(tensor.parameter.new_empty(len(own), *tensor.unit_shape), row_lookup(own, tensor.count))
    builds = world.ranks % (experts.count // local) == (units // local)[:, None]
    route = Route.of(Moves(units, world.ranks[builds.argmax(axis=1)], takers), world.rank)
    rows = torch.stack(list(built)).view(local, *tensor.unit_shape).to(world.device)
    Exchange(world, [Parcel(route, Rows(rows, np.arange(experts.count) % local), arrived)]).finish()
    stored = pieces or tensor
    if pieces is not None and len(held := np.flatnonzero(pieces.fields[WEIGHT].row_of >= 0)):
        values = pieces.cut(arrived.read, held)
        assert values is not None
        pieces.fields[WEIGHT].write(held, values)
    if MASTER in stored.fields:
        owned = np.flatnonzero(stored.fields[MASTER].row_of >= 0)
        stored.fields[MASTER].write(owned, stored.fields[WEIGHT].read(owned))


def _overlapping_units(pieces: PieceTensor, plan: Plan) -> tuple[Ints, Ints]:
    """Each unit of the whole weight, with each rank that holds a piece of it."""
    held, ranks = plan.holders[pieces.shard_name].entries()
    whole = pieces.whole
    first = held * pieces.unit_size // whole.unit_size
    last = np.minimum(((held + 1) * pieces.unit_size - 1) // whole.unit_size, whole.count - 1)
    units = np.minimum(first[:, None] + np.arange(-(-pieces.unit_size // whole.unit_size) + 1), last[:, None])
    return np.divmod(np.unique(units * plan.layout.world + ranks[:, None]), plan.layout.world)
