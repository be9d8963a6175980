"""The first weights: those that stock DeepSpeed would have started from on the same ranks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moe.integrations.deepspeed.experts import AdoptedExperts
from nonuniform.errors import JobError
from nonuniform.partition.layout import Ints
from nonuniform.partition.moves import Moves
from nonuniform.runtime.step import Step
from nonuniform.state.exchange import Exchange, Parcel, Route
from nonuniform.state.rows import Rows
from nonuniform.state.sharded import MASTER, WEIGHT, ShardedTensor


class BuiltWeights:
    """A `Source` of what the script built on this rank. Ranks may have built other experts, from other seeds."""

    def __init__(self, layers: Sequence[AdoptedExperts]) -> None:
        self._layers = layers
        self._released = False

    def read(self, tensor: ShardedTensor, field: str, units: Ints) -> Tensor | None:
        if self._released:
            raise JobError("the last copy of some experts was lost in the first step, and there is no checkpoint")
        # Experts are zero until `deal`.
        return tensor.fields[WEIGHT].read(units) if field == WEIGHT else None

    def deal(self, step: Step) -> None:
        """Give every holder of an expert the one that the first rank to build it has."""
        world = step.mesh.world
        step.transfer.finish()
        for experts in self._layers:
            units, holders = step.plan.holders[experts.name].entries()
            for name, tensor in experts.tensors.items():
                local = len(built := experts.built[name])
                builds = world.ranks % (experts.count // local) == (units // local)[:, None]
                route = Route.of(Moves(units, world.ranks[builds.argmax(axis=1)], holders), world.rank)
                rows = torch.stack(list(built)).view(local, *tensor.unit_shape).to(world.device)
                weight = tensor.fields[WEIGHT]
                Exchange(world, [Parcel(route, Rows(rows, np.arange(experts.count) % local), weight)]).finish()
                if MASTER in tensor.fields:
                    tensor.fields[MASTER].write(experts.owned, weight.read(experts.owned))

    def release(self) -> None:
        self._released = True
        for experts in self._layers:
            experts.release()
