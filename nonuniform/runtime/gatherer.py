"""Whole values of the ordinary parameters that a rank lacks, for a script that reads them between steps."""

from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.config.schema import Parallel
from nonuniform.coordinator.protocol import Report, Vote
from nonuniform.errors import Interrupted
from nonuniform.partition.moves import moves_between
from nonuniform.runtime.manager import Manager
from nonuniform.state.exchange import Exchange, Parcel, Route
from nonuniform.state.model import ModelState
from nonuniform.state.rows import Rows
from nonuniform.state.sharded import WEIGHT, ReplicatedTensor, Shard, ShardedTensor


class Gatherer:
    """A newcomer starts at the top of its loop, while the others may be about to gather.

    So until a generation's members have all come to a step, they tell each other what they are at, and those that have
    come to it take part in the others' gathering.
    """

    def __init__(self, manager: Manager, state: ModelState, parallel: Parallel, by_invitation: bool) -> None:
        self._manager = manager
        # Even a tensor that FSDP does not cut may be in another stage, or wait for the update of a sharded optimizer.
        are_current = parallel.pp == 1 and not parallel.shard_optimizer
        self._tensors = [
            (shard, tensor)
            for shard, tensor in state.model_tensors()
            if isinstance(tensor, ReplicatedTensor) and (tensor.pieces is not None or not are_current)
        ]
        self._may_differ = bool(self._tensors) and not by_invitation
        self._met_in: int | None = None
        """The last generation whose members have all come to a step."""
        self._served_in: int | None = None
        """The last one in which some members have come to a step while others gathered."""

    @property
    def others_wait(self) -> bool:
        """Whether some members are known to wait at the next step."""
        return self._served_in == self._manager.generation.number != self._met_in

    def select(self, parameters: Iterable[Tensor] | None) -> list[bool]:
        """For each tensor that a rank may lack: whether it is one of `parameters`. None stands for all."""
        wanted = None if parameters is None else set(parameters)
        return [wanted is None or tensor.parameter in wanted for _, tensor in self._tensors]

    def gather(self, wanted: Sequence[bool], mesh: Mesh) -> dict[ShardedTensor, Tensor]:
        """The work of a transaction: [units, *unit_shape] of each parameter that `select` has marked as `wanted`."""
        if self._must_ask() and not mesh.world.stack_flags(wanted).any(axis=1).all():
            self._served_in = self._manager.generation.number
        return self._whole(wanted, mesh)

    def await_others(self) -> None:
        """Call it before a step, or the end of the steps. If it raises `Interrupted`, the rank has to regroup."""
        manager, mesh = self._manager, self._manager.mesh
        try:
            while self._must_ask():
                with mesh.excusing_junk():
                    wanted = list(np.any(mesh.world.stack_flags([False] * len(self._tensors)), axis=0))
                    self._whole(wanted, mesh)
                if any(wanted):
                    manager.vote(Vote(manager.generation.number, digest=0), Report("interlude", manager.progress.step))
                else:
                    self._met_in = manager.generation.number
        except Interrupted:
            manager.abort()
            raise

    def _must_ask(self) -> bool:
        return self._may_differ and self._met_in != self._manager.generation.number

    def _whole(self, wanted: Sequence[bool], mesh: Mesh) -> dict[ShardedTensor, Tensor]:
        return {tensor: self._fetch(shard, tensor, mesh) for shard, tensor in compress(self._tensors, wanted)}

    def _fetch(self, shard: Shard, tensor: ShardedTensor, mesh: Mesh) -> Tensor:
        """Into a new tensor, since what arrives is junk if the transaction is aborted."""
        if (pieces := tensor.pieces) is not None:
            return pieces.gather(pieces.fields[WEIGHT], self._manager.plan.owners[pieces.shard_name], mesh.world)
        owners, own = self._manager.plan.owners[shard.name], tensor.fields[WEIGHT]
        values = torch.empty(tensor.count, *tensor.unit_shape, dtype=tensor.dtype, device=mesh.device)
        whole, owned = Rows(values, np.arange(tensor.count)), np.flatnonzero(owners[:, mesh.rank])
        whole.write(owned, own.read(owned))
        route = Route.of(moves_between(owners, owners | mesh.members), mesh.rank)
        Exchange(mesh.world, [Parcel(route, own, whole)]).finish()
        return values
