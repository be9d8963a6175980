"""Whole values of the ordinary parameters that FSDP has cut, for a script that reads them between steps."""

from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.coordinator.protocol import Report, Vote
from nonuniform.errors import Interrupted
from nonuniform.runtime.manager import Manager
from nonuniform.state.model import ModelState
from nonuniform.state.sharded import WEIGHT, ShardedTensor


class Gatherer:
    """A newcomer starts at the top of its loop, while the others may be about to gather.

    So until a generation's members have all come to a step, they tell each other what they are at, and those that have
    come to it take part in the others' gathering.
    """

    def __init__(self, manager: Manager, state: ModelState, by_invitation: bool) -> None:
        self._manager = manager
        self._pieces = [weight.pieces for weight in state.fetcher.weights.values() if weight.is_ordinary]
        self._may_differ = bool(self._pieces) and not by_invitation
        self._met_in: int | None = None
        """The last generation whose members have all come to a step."""
        self._served_in: int | None = None
        """The last one in which some members have come to a step while others gathered."""

    @property
    def others_wait(self) -> bool:
        """Whether some members are known to wait at the next step."""
        return self._served_in == self._manager.generation.number != self._met_in

    def select(self, parameters: Iterable[Tensor] | None) -> list[bool]:
        """For each parameter that is cut: whether it is one of `parameters`. None stands for all."""
        wanted = None if parameters is None else set(parameters)
        return [wanted is None or pieces.whole.parameter in wanted for pieces in self._pieces]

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
                    wanted = list(np.any(mesh.world.stack_flags([False] * len(self._pieces)), axis=0))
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
        owners = self._manager.plan.owners
        return {
            pieces.whole: pieces.gather(pieces.fields[WEIGHT], owners[pieces.shard_name], mesh.world)
            for pieces in compress(self._pieces, wanted)
        }
