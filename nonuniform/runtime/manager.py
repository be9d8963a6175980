"""This rank's place among the others: its groups and the committed state, kept across generations."""

from collections.abc import Callable
from pathlib import Path

from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import DamagedCheckpointError, Manifest, Progress
from nonuniform.checkpoint.load import agree_on_checkpoint, intact
from nonuniform.checkpoint.save import Saver
from nonuniform.comm.backend import Backend
from nonuniform.comm.mesh import Mesh
from nonuniform.config.schema import Settings
from nonuniform.coordinator.client import Client, Generation
from nonuniform.coordinator.protocol import Message
from nonuniform.errors import InputError, JobError
from nonuniform.metrics.timers import Meter
from nonuniform.partition.plan import Plan
from nonuniform.partition.planner import Planner
from nonuniform.runtime.rebalancer import Rebalancer
from nonuniform.runtime.recovery import describe_loss, take_inventory
from nonuniform.state.model import ModelState, Source


class Manager:
    """Regrouping is a transaction like a step, so after any vote all ranks agree on what comes next."""

    mesh: Mesh

    def __init__(
        self,
        client: Client,
        settings: Settings,
        backend: Backend,
        meter: Meter,
        state: ModelState,
        initial: Source,
        saver: Saver,
        reach: Callable[[str], None],
    ) -> None:
        self._saver, self._reach = saver, reach
        self._client, self._backend, self._meter, self._state, self._initial = (client, backend, meter, state, initial)
        self._output = None if settings.output is None else Path(settings.shared()["output"])
        limit = settings.resilience.memory_limit_gb
        topology = settings.parallel.topology(client.hosts)
        self.planner = Planner(topology, state.sets, settings.parallel.shard_optimizer, limit and limit * 1e9)
        self.rebalancer = Rebalancer(self.planner, settings, lambda rank: client.send("drain", rank=rank))
        self.generation: Generation | None = None
        self.committed: Plan | None = None
        """None while this rank has no valid state."""
        self.progress = Progress()
        self.overlap = False
        """Whether the next step may sum gradients during backward: the last committed, and its ranks filled alike."""
        self.orders: Message = {}
        """The last commit message. Empty from the start of a transaction until it commits."""
        self.commits = 0
        """In this generation."""

    @property
    def intact(self) -> bool:
        """Whether the last transaction committed and its groups can go on."""
        return bool(self.orders) and not self.orders["changing"]

    def vote(self, digest: int, report: Message, idle: bool = False, **figures: object) -> None:
        """Returns once the transaction has committed; raises `Interrupted` if it never will."""
        assert self.generation is not None
        stepping = report["kind"] == "step"
        self.mesh.synchronize()
        with self._meter.doing("communication"):
            self.orders = self.generation.vote(
                lambda: self._reach("commit") if stepping else None,
                digest=digest,
                report=report if self._client.rank == self.rebalancer.leader else None,
                idle=idle,
                **figures,
            )
        self.commits += 1

    def close_mesh(self) -> None:
        """Leave the current generation, if there is one."""
        self.orders = {}
        if hasattr(self, "mesh"):
            self.mesh.close()

    def regroup(self) -> None:
        """Join the next generation and agree with it on the state to go on from. Call `close_mesh` first."""
        with self._meter.doing("communication"):
            self.generation = generation = self._client.next_generation(after=self.generation)
        self.commits = 0
        self.mesh = Mesh(self.planner.topology, self._client.rank, generation, self._backend, self._meter, self._reach)
        inventory = take_inventory(self.mesh.world, self.planner, self.committed, self.progress, self.overlap)
        if inventory is None or inventory.plan.lost():
            if self._saver.started:
                self._saver.wait()  # It may become the newest checkpoint, and remove the one before.
            found = agree_on_checkpoint(self.mesh.world, self._output, self.warn, inventory and inventory.progress)
            if found is None and generation.step > 0:
                raise JobError(f"the last copy of {describe_loss(inventory)} is lost, and there is no checkpoint")
            own = found is None or found[0].parent.parent == self._output
            return self._restore(found, "rollback" if generation.step else "resume", own)
        self.committed, self.progress = inventory.plan, inventory.progress
        self.overlap = inventory.overlap
        self.rebalancer.pace[~inventory.current] = 1
        self.rebalancer.replan(
            self.mesh.world, int(inventory.current.argmax()), generation.leaving, inventory.plan.workers
        )
        self.vote(self.committed.digest, {"kind": "regroup", "step": self.progress.step})

    def load(self, folder: Path) -> Manifest:
        """Replace the state with a checkpoint's."""
        try:
            manifest = intact(self.mesh.world, folder)
        except DamagedCheckpointError as error:
            raise InputError(f"cannot load {folder}: {error}") from None
        self._restore((folder, manifest), "resume", own=False)
        return manifest

    def warn(self, message: str) -> None:
        self._client.send("warning", message=message)

    def _restore(self, checkpoint: tuple[Path, Manifest] | None, event: str, own: bool) -> None:
        world, source = self.mesh.world, self._initial
        assert self.generation is not None
        if checkpoint is not None:
            source = reader = CheckpointReader(*checkpoint)
            reader.check_fits(self._state)
        self.committed, self.orders, self.overlap = None, {}, False
        self.rebalancer.replan(world, int(world.ranks[0]), self.generation.leaving, None)
        plan = Plan.settled(self.planner, self.rebalancer.target)
        self._state.rearrange(plan)
        with self._meter.doing("storage"):
            self._state.load(source)
        # In case the ranks built their ordinary tensors from other seeds.
        copies = self._state.fetch_replicated(world, int(plan.speeds.argmax())) if checkpoint is None else []
        progress = Progress() if checkpoint is None else checkpoint[1].progress
        if checkpoint is not None and not own:
            progress.fallback = (progress.step, str(checkpoint[0]))
        report = {"kind": "beginning" if checkpoint is None else event, "step": progress.step}
        self.vote(plan.digest, report | {"saved": own and checkpoint is not None})
        self._state.adopt_replicated(copies)  # Only the commit shows that they are not junk.
        self.committed, self.progress = plan, progress
