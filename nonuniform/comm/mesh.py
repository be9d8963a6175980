"""The few groups of one membership."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait

from nonuniform.comm.backend import POLL, Backend, Communicator, Generation
from nonuniform.comm.group import Group
from nonuniform.comm.lane import Lane
from nonuniform.comm.meter import Meter
from nonuniform.errors import Interrupted
from nonuniform.partition.topology import Scope, Topology

_TRAINING = "training"


class Mesh:
    """Built and torn down by a thread of its own, since either can block on a dead peer.

    The training thread issues on `world`, `replica` and `group`. Each other group has a lane.
    """

    world: Group
    replica: Group
    group: Group
    slots: dict[Scope, Group]
    fold: Group
    unfold: Group
    migration: Group

    def __init__(self, topology: Topology, rank: int, generation: Generation, backend: Backend, meter: Meter):
        self.topology, self.rank, self.meter, self.device = topology, rank, meter, backend.device
        self._generation, self._backend = generation, backend
        self._groups: dict[str, Group] = {}
        self._communicators: list[Communicator] = []
        self._closed = threading.Event()
        self.lanes = {name: Lane(name, backend.device) for name in ("fold", "reduce", "unfold", "migration")}

        built: Future[None] = Future()
        threading.Thread(target=self._keep, args=(built,), name="nonuniform.mesh", daemon=True).start()
        with meter.doing("communication"):
            while not wait([built], POLL.total_seconds()).done and not generation.broken.is_set():
                pass
        if generation.broken.is_set():
            self.close()
            raise Interrupted

    @property
    def broken(self) -> bool:
        return self._generation.broken.is_set()

    def close(self) -> None:
        """After this, nothing of the generation touches the caller's tensors."""
        self._generation.broken.set()
        for lane in self.lanes.values():
            lane.close()
        self._closed.set()

    def _keep(self, built: Future[None]) -> None:
        try:
            self._build()
            built.set_result(None)
        except Exception as error:
            self._generation.fail(f"could not connect the ranks: {error}")
        self._generation.broken.wait()
        Communicator.abort(self._communicators)
        self._closed.wait()
        for communicator in self._communicators:  # Side by side, since one may have to wait out its timeout.
            threading.Thread(target=communicator.destroy, name="nonuniform.teardown", daemon=True).start()

    def _build(self) -> None:
        topology, everyone = self.topology, range(self.topology.world)
        self.world = self._connect(_TRAINING, everyone)
        self.meter.on_phase("recovery")
        self.replica = self._connect(_TRAINING, topology.neighbours(Scope.REPLICA, self.rank))
        self.group = self._connect(_TRAINING, topology.neighbours(Scope.GROUP, self.rank))
        self.slots = {scope: self._connect("reduce", topology.counterparts(scope, self.rank)) for scope in Scope}
        self.fold = self._connect("fold", everyone)
        self.unfold = self._connect("unfold", everyone)
        self.migration = self._connect("migration", everyone)

    def _connect(self, thread: str, slots: Sequence[int]) -> Group:
        """The live ranks among `slots`. One thread's groups with the same ranks share a communicator."""
        ranks = [rank for rank in self._generation.members if rank in slots]
        name = f"{thread}/{hash(tuple(ranks)):x}"
        if name not in self._groups:
            communicator = None
            if len(ranks) > 1:
                communicator = Communicator(self._backend, self._generation, name, ranks, ranks.index(self.rank))
                self._communicators.append(communicator)
            self._groups[name] = Group(
                ranks, self.rank, self.device, self._generation, communicator, self.meter, thread == _TRAINING
            )
        return self._groups[name]
