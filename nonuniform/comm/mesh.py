"""The few groups of one membership."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter

import torch

from nonuniform.comm.backend import Backend
from nonuniform.comm.communicator import Generation
from nonuniform.comm.group import Group
from nonuniform.errors import Interrupted
from nonuniform.metrics.timers import Meter
from nonuniform.partition.layout import Scope, Topology

_WATCH_SECONDS = 0.1


class Mesh:
    """The training thread connects and uses the groups. A thread of the mesh's own watches them, and aborts them.

    No rank aborts before the coordinator has ended the generation. So while it stands there, no result is junk.
    """

    world: Group
    tp: Group
    """The live ranks of this rank's replica."""
    ep: Group
    """Those of its expert group. These three carry what the step waits for: tokens and small messages."""
    dp: dict[Scope, Group]
    """For each scope, the ranks in the same slot of each replica, or of each expert group."""
    fold: Group
    """It and `dp` carry gradients, behind backward."""
    migration: Group

    def __init__(
        self,
        topology: Topology,
        rank: int,
        generation: Generation,
        backend: Backend,
        meter: Meter,
        reach: Callable[[str], None] = lambda phase: None,
    ) -> None:
        self.reach = reach
        """Call it as each phase of a step begins, so that faults can be injected."""
        self.topology, self.rank, self.meter, self.device = topology, rank, meter, backend.device
        self._generation, self._abort_seconds = generation, backend.abort_seconds
        self._groups: dict[str, Group] = {}
        self._communicators = backend.open(generation)
        self._watcher = threading.Thread(target=self._watch, name="nonuniform.mesh", daemon=True)
        self._watcher.start()
        try:
            self._build()
        except Interrupted:
            self.close()
            raise

    # Released programs know the groups by these names.
    replica = property(attrgetter("tp"))
    group = property(attrgetter("ep"))
    slots = property(attrgetter("dp"))

    @property
    def broken(self) -> bool:
        return self._generation.broken.is_set()

    def synchronize(self) -> None:
        """Wait until the device has ended all collectives. Raises `Interrupted` if this rank's abort ended any."""
        with self.meter.doing("communication"):
            self._communicators.synchronize()
        self._generation.check()

    @contextmanager
    def excusing_junk(self) -> Iterator[None]:
        """Turn an error into `Interrupted` if junk may have caused it. A real one comes back in the redo."""
        try:
            yield
        except Exception as error:
            if self.may_be_junk(error):
                raise Interrupted from None
            raise

    def may_be_junk(self, error: BaseException) -> bool:
        """Whether an abort, here or at a peer, may be the cause of `error`. If so, the generation is now broken."""
        return isinstance(error, Interrupted) or (isinstance(error, Exception) and not self._generation.stands())

    def results_are_real(self) -> bool:
        """Whether nothing that this rank has computed so far is junk. On NCCL that takes a wait and a question."""
        if self.broken or not self._communicators.leaves_junk:
            return not self.broken
        with self.meter.doing("communication"):
            torch.zeros((), device=self.device).item()  # Waits for the compute, but not for transfers behind it.
            return self._generation.stands()

    def close(self) -> None:
        """Wait until the coordinator has ended the generation, and its communicators are aborted."""
        self._generation.fail(f"rank {self.rank} has closed its groups")
        with self.meter.doing("communication"):
            self._watcher.join()

    def _watch(self) -> None:
        generation = self._generation
        complaint = f"its communicators were not aborted within {self._abort_seconds:g} s"
        deadline = threading.Timer(self._abort_seconds, generation.give_up, [complaint])
        deadline.daemon = True
        try:
            while not generation.over.wait(_WATCH_SECONDS):
                self.meter.device_waits = self._communicators.watch()
            self.meter.device_waits = False
            deadline.start()
            self._communicators.abort()
            deadline.cancel()
        except Exception as error:
            generation.give_up(f"its device failed: {error}")

    def _build(self) -> None:
        topology, everyone = self.topology, range(self.topology.world)
        # Narrowest first: a wider group with the same ranks is the same group, and needs fewer connections.
        self.tp = self._connect("tokens", topology.neighbours(Scope.REPLICA, self.rank), for_tokens=True)
        self.ep = self._connect("tokens", topology.neighbours(Scope.GROUP, self.rank), for_tokens=True)
        self.world = self._connect("tokens", everyone)
        self.reach("recovery")
        self.dp = {scope: self._connect("gradients", topology.counterparts(scope, self.rank)) for scope in Scope}
        self.fold = self._connect("gradients", everyone)
        self.migration = self._connect("migration", everyone)

    def _connect(self, purpose: str, slots: Sequence[int], for_tokens: bool = False) -> Group:
        """The live ranks among `slots`. Groups with the same purpose and ranks share a communicator."""
        ranks = [rank for rank in self._generation.members if rank in slots]
        name = f"{purpose}/{hash(tuple(ranks)):x}"
        if name not in self._groups:
            communicator = None
            if len(ranks) > 1:
                with self.meter.doing("communication"):
                    communicator = self._communicators.connect(name, ranks, ranks.index(self.rank), for_tokens)
            self._groups[name] = Group(name, ranks, self.rank, self.device, self._generation, communicator, self.meter)
        return self._groups[name]
