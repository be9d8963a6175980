"""A worker's state machine, and the one owner of its committed plan and progress."""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import TypeVar

from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import DamagedCheckpointError, Manifest, Progress, checkpoint_folder
from nonuniform.checkpoint.load import agree_on_checkpoint, intact
from nonuniform.checkpoint.save import Saver
from nonuniform.comm.backend import Backend
from nonuniform.comm.mesh import Mesh
from nonuniform.config.schema import Settings
from nonuniform.coordinator.client import Client, Generation
from nonuniform.coordinator.protocol import Answer, Commit, Corrupted, Failed, Probed, Report, Vote, Warn
from nonuniform.errors import InputError, Interrupted, JobError
from nonuniform.metrics.timers import Meter
from nonuniform.partition.plan import Plan
from nonuniform.runtime.rebalancer import Rebalancer
from nonuniform.runtime.recovery import MailGroup, describe_loss, take_inventory
from nonuniform.state.model import ModelState, Source

T = TypeVar("T")


class State(Enum):
    """Only the training thread changes it, and never on news of a failure alone.

    A rank that hears the news early must not regroup at another point of its program than its peers do.
    """

    BROKEN = auto()
    """The rank has no groups that it can use, as at the start and after an abort."""
    REGROUPING = auto()
    """It is joining a generation and agreeing on the state to go on from."""
    READY = auto()
    """Its last transaction committed, and its groups go on."""
    CHANGING = auto()
    """Its last transaction committed, and the coordinator has announced another membership."""
    OPEN = auto()
    """It has begun a step or a load, which has not committed."""
    CLOSED = auto()


_COMMITTED = {State.READY, State.CHANGING}
_NEXT = {
    State.BROKEN: {State.REGROUPING},
    State.REGROUPING: _COMMITTED,
    State.READY: {State.OPEN, *_COMMITTED},
    State.CHANGING: {State.OPEN},
    State.OPEN: _COMMITTED,
    State.CLOSED: set(),
}
"""Besides these, every state but CLOSED can lead to BROKEN and to CLOSED."""


class Manager:
    """Steps, regroupings and loads are transactions: the members vote, and each applies the result by itself."""

    mesh: Mesh
    generation: Generation
    reply: Commit
    """The coordinator's reply to the last vote that committed."""

    def __init__(
        self,
        client: Client,
        settings: Settings,
        backend: Backend,
        meter: Meter,
        model: ModelState,
        initial: Source,
        saver: Saver,
        reach: Callable[[str], None],
        forget_attempt: Callable[[], None],
    ) -> None:
        """`reach` hears of each phase, for injected faults. `forget_attempt` is called between two generations."""
        self._client, self._backend, self._meter, self._saver = client, backend, meter, saver
        self._model, self._initial = model, initial
        self._reach, self._forget_attempt = reach, forget_attempt
        self.output = None if settings.output is None else Path(settings.shared()["output"])
        self.planner = settings.planner(settings.parallel.grown(client.hosts), model.model_sets)
        self.rebalancer = Rebalancer(self.planner, settings, client.send)
        self._state = State.BROKEN
        self._joined = False
        """Whether there is a `generation` and a `mesh` yet."""
        self._plan: Plan | None = None
        self._progress = Progress()
        self._overlap = False
        """Whether the next step may sum gradients during backward: the last committed, and its ranks filled alike."""
        self.restores = 0
        """How often all state has been replaced: at the start, by a rollback, or by a load."""
        self._commits = 0
        """In this generation."""
        self._updating = False
        """Whether a step has committed and is not yet applied, so that an error now leaves neither state whole."""
        client.save_at_end = self._await_last_save

    @property
    def state(self) -> State:
        return self._state

    @property
    def has_committed(self) -> bool:
        """Whether the last transaction committed, and no other has begun."""
        return self._state in _COMMITTED

    @property
    def plan(self) -> Plan:
        """The committed plan."""
        assert self._plan is not None
        return self._plan

    @property
    def progress(self) -> Progress:
        return self._progress

    @property
    def is_leader(self) -> bool:
        return self._client.rank == self.rebalancer.leader

    def retry(self, work: Callable[[], T], at_once: bool = False) -> T:
        """Call `work` in the state READY, until it returns. Whenever it raises `Interrupted`, regroup and repeat it.

        With `at_once`, the first call is made in whatever state the rank is.
        """
        while True:
            try:
                if at_once or self._state is State.READY:
                    return work()
                self._regroup()
            except Interrupted:
                self.abort()
            at_once = False

    def abort(self) -> None:
        """Give up the transaction that is under way, and with it the generation."""
        self._enter(State.BROKEN)
        if self._joined:
            self.generation.fail(f"rank {self._client.rank} has abandoned a transaction")

    def discard_state(self) -> None:
        """Abort, and regroup as a rank that holds nothing. Units that no other rank has come from a checkpoint."""
        self._plan = None
        self.abort()

    def report_corruption(self, rank: int | None, step: int, what: str) -> None:
        """Log wrong numbers from `rank`, which is evicted the second time. All members call it."""
        if self.is_leader:
            self._client.send(Corrupted(rank, step, what))

    def open_step(self, training: bool) -> bool:
        """Begin an attempt at a step. Returns whether it may sum gradients during backward."""
        self._enter(State.OPEN)
        overlap = self._overlap
        if training:
            self._overlap = False  # If this step deadlocks, its redo must not.
        return overlap

    def make_way_for(self, plan: Plan) -> None:
        """Drop the units that `plan` takes from this rank, for good, and make room for those that it brings."""
        kept, self._plan = self.plan.within(plan), None  # It holds nothing for certain if the next line raises.
        self._model.rearrange(plan)
        self._plan = kept

    def vote(self, vote: Vote, report: Report) -> Commit:
        """Vote for the transaction, which the leader's `report` describes. Raises `Interrupted` unless it commits."""
        vote.report = report if self.is_leader else None
        if not self._commits:
            vote.communicators = (self.mesh.counts["kept"], self.mesh.counts["built"])
        self.mesh.synchronize()
        with self._meter.doing("communication"):
            self._updating = report.kind == "step"
            try:
                self.reply = self.generation.vote(vote, report, self._after_sending_vote)
            except Interrupted:
                self._updating = False
                raise
        self._commits += 1
        self._enter(State.CHANGING if self.reply.changing else State.READY)
        return self.reply

    def record_step(self, plan: Plan, number: int, samples: int, filled_alike: bool) -> None:
        """Training step `number` has committed under `plan`, and the run has now seen so many `samples`."""
        self._plan, self._overlap, self._updating = plan, filled_alike, False
        self._progress.step, self._progress.samples = number, samples
        self._model.forget_initial()
        self._client.has_worked |= bool(plan.speeds[self._client.rank])

    def record_evaluation(self, plan: Plan, validated: bool) -> None:
        """A step without an update has committed under `plan`."""
        self._plan = plan
        if validated:
            self._progress.validated = self._progress.step

    def record_skip(self, samples: int) -> None:
        """A batch has been left out, and the run has now passed so many `samples`."""
        self._progress.samples = samples

    def start_save(self, folder: Path | None = None) -> None:
        """Begin to write the committed state to `folder`, or else to the run's own series of checkpoints."""
        periodic = folder is None
        if folder is None:
            assert self.output is not None
            folder = checkpoint_folder(self.output, self._progress.step)
        self._saver.start(folder, self.plan, self._progress, self.generation.number, self._commits, periodic)
        if self.reply.save_first:
            self._saver.wait()

    def save(self, folder: Path | None = None) -> None:
        """Like `start_save`, but wait until the checkpoint is whole. Raises `Interrupted` if a writer is lost."""
        self.start_save(folder)
        result = self._saver.wait()
        if result.verdict == "failed":
            raise JobError(f"the checkpoint of step {self._progress.step} could not be written: {result.error}")
        if result.verdict == "retry":
            raise Interrupted
        if folder is not None:
            self._progress.fallback = (self._progress.step, str(folder))

    def load(self, folder: Path) -> None:
        """Replace the committed state with that of the checkpoint in `folder`."""
        try:
            manifest = intact(self.mesh.world, folder)
        except DamagedCheckpointError as error:
            raise InputError(f"cannot load {folder}: {error}") from None
        reader = self._open(folder, manifest)
        self._enter(State.OPEN)
        self._restore(reader, self._progress_of(folder, manifest, own=False), Report("resume", manifest.progress.step))

    def close(self) -> None:
        """Leave the job."""
        if self._state is State.CLOSED:
            return
        if not self.has_committed:
            self.mesh.close()  # Collectives may be in flight, so the coordinator has to end the generation first.
        self._enter(State.CLOSED)
        self._client.finish()
        self.generation.end()
        self.mesh.close()
        self.mesh.end_kept()

    def warn(self, message: str) -> None:
        self._client.send(Warn(message))

    def _after_sending_vote(self) -> None:
        if self._updating:
            self._reach("commit")

    def _enter(self, state: State) -> None:
        if self._state is State.CLOSED:
            raise JobError("this job is closed")
        if state not in _NEXT[self._state] | {State.BROKEN, State.CLOSED}:
            raise JobError("the last attempt has not committed; call `job.recover()` before the next")
        self._state = state

    def _regroup(self) -> None:
        """Leave the generation, join the next, and agree with its members on the state to go on from."""
        if self._updating:  # An error has cut the update short, so this rank's state is of no step.
            self._plan, self._updating = None, False
        self.abort()
        self._enter(State.REGROUPING)
        self._connect()
        generation, world = self.generation, self.mesh.world
        self.rebalancer.parked = generation.parked
        inventory = take_inventory(world, self.planner, self._plan, self._progress, self._overlap)
        if inventory is not None and not inventory.plan.lost(self.planner.sharding.fetched):
            self._plan, self._progress, self._overlap = inventory.plan, inventory.progress, inventory.overlap
            self.rebalancer.pace[~inventory.current] = 1
            leader = int(inventory.current.argmax())
            self.rebalancer.replan(world, leader, generation.leaving, inventory.plan.computing)
            self.vote(Vote(generation.number, self._plan.digest), Report("regroup", self._progress.step))
            if self.reply.save_first:
                self.start_save()
        else:
            if self._saver.started:
                self._saver.wait()  # It may become the newest checkpoint, and remove the one before.
            reached = self._progress if inventory is None else inventory.progress
            found = agree_on_checkpoint(world, self.output, self.warn, reached)
            if found is not None:
                own = found[0].parent.parent == self.output
                report = Report("rollback" if generation.step else "resume", found[1].progress.step, saved=own)
                self._restore(self._open(*found), self._progress_of(*found, own), report)
            elif generation.step == 0:
                self._restore(self._initial, Progress(), Report("beginning", 0))
            else:
                lost = describe_loss(self.planner, inventory)
                raise JobError(f"the last copy of {lost} is lost, and there is no checkpoint")
        self._meter.reset()

    def _connect(self) -> None:
        before = self.mesh if self._joined else None
        self.generation = self._leave_for_next_generation()
        self.mesh = self._mesh_for(self.generation)
        self._joined, self._commits = True, 0
        self.mesh.connect(before)

    def _leave_for_next_generation(self) -> Generation:
        """The next one that trains. The rank plays its part in any probe or last save before it."""
        generation = None
        if self._joined:
            self.mesh.close()
            generation = self.generation
        self._forget_attempt()  # Before the new communicators are made, which need memory of their own.
        while True:
            with self._meter.doing("communication"):
                generation = self._client.next_generation(after=generation)
            if generation.purpose == "train":
                return generation
            with suppress(Interrupted):
                (self._probe if generation.purpose == "probe" else self._save_for_end)(generation)

    def _mesh_for(self, generation: Generation) -> Mesh:
        return Mesh(self.planner.layout, self._client.rank, generation, self._backend, self._meter, self._reach)

    def _probe(self, generation: Generation) -> None:
        rank = self._client.rank
        for pair in (pair for pair in generation.pairs if rank in pair):
            mesh = self._mesh_for(generation)
            try:
                mesh.probe(partner=sum(pair) - rank)
                self._client.send(Probed(generation.number))
                with self._meter.doing("communication"):
                    generation.over.wait()
            finally:
                mesh.close()

    def _await_last_save(self) -> None:
        """This rank's program has raised an error. It never returns, since the job's end ends the process."""
        self.abort()
        client = self._client
        with self._meter.doing("communication"):
            client.wait_until(lambda: client.generation is not None and client.generation.purpose == "save")
        self._leave_for_next_generation()

    def _save_for_end(self, generation: Generation) -> None:
        """Save what the members hold between them. They talk through the coordinator, as their links may be down."""
        members, own = MailGroup(generation, self._client.rank, self._meter), None if self._updating else self._plan
        inventory = take_inventory(members, self.planner, own, self._progress, overlap=False)
        if inventory is None or inventory.plan.lost(self.planner.sharding.fetched) or self.output is None:
            if members.rank == members.ranks[0]:
                self.warn(f"the job cannot save before it ends: it has lost {describe_loss(self.planner, inventory)}")
            self._client.ask(Failed("error", "it has nothing to save"), Answer)  # The answer ends the process.
            return
        folder = checkpoint_folder(self.output, inventory.progress.step)
        self._saver.start(folder, inventory.plan, inventory.progress, generation.number, 0, periodic=True)
        self._saver.wait()

    def _open(self, folder: Path, manifest: Manifest) -> CheckpointReader:
        reader = CheckpointReader(folder, manifest)
        reader.check_fits(self._model)
        if self.mesh.rank == self.mesh.world.ranks[0] and (warning := reader.other_moments(self._model)):
            self.warn(warning)
        return reader

    @staticmethod
    def _progress_of(folder: Path, manifest: Manifest, own: bool) -> Progress:
        """A checkpoint from outside the run's own series is remembered, so that a rollback can find it."""
        fallback = manifest.progress.fallback if own else (manifest.progress.step, str(folder))
        return manifest.progress.model_copy(update={"fallback": fallback})

    def _restore(self, source: Source, progress: Progress, report: Report) -> None:
        """Replace all state with that of `source`, as one transaction."""
        world = self.mesh.world
        self._plan, self._overlap = None, False
        self.rebalancer.replan(world, int(world.ranks[0]), self.generation.leaving, None)
        plan = Plan.settled(self.planner, self.rebalancer.target)
        self._model.rearrange(plan)
        with self._meter.doing("storage"):
            self._model.load(source)
        # In case the ranks built their ordinary tensors from other seeds.
        first = int(plan.speeds.argmax())
        copies = self._model.fetch_replicated(world, first, source) if source is self._initial else []
        self.vote(Vote(self.generation.number, plan.digest), report)
        self._model.adopt_replicated(copies)  # Only the commit shows that they are not junk.
        self._plan, self._progress = plan, progress
        self.restores += 1
