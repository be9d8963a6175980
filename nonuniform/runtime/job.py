"""The step API. Our trainer and every plug-in drive a `Job`; none has a recovery loop of its own."""

import gc
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from msgspec.structs import asdict
from torch import Tensor, nn

from nonuniform.checkpoint.format import check_replaceable, checkpoint_folder
from nonuniform.checkpoint.save import Saver
from nonuniform.comm.mesh import Mesh
from nonuniform.config.schema import Fault, Settings
from nonuniform.coordinator.protocol import (
    Answer,
    Commit,
    FaultFired,
    Join,
    Joining,
    PowerChanged,
    Report,
    Split,
    StageTimes,
    Vote,
)
from nonuniform.errors import InputError, Interrupted, JobError
from nonuniform.fusion import compile_regions
from nonuniform.metrics.peaks import peak_flops, peak_memory
from nonuniform.metrics.timers import Meter
from nonuniform.partition.lent_rows import loans_by_scope
from nonuniform.partition.plan import Plan
from nonuniform.power.controller import Boost, PowerLimit
from nonuniform.processes import usable_cores
from nonuniform.runtime.auditor import Auditor
from nonuniform.runtime.connect import common_sizes, connect
from nonuniform.runtime.describe import Annotate
from nonuniform.runtime.device import await_backend, claim_device
from nonuniform.runtime.faults import Injector, SlowedMeter
from nonuniform.runtime.gatherer import Gatherer
from nonuniform.runtime.inspector import Inspector
from nonuniform.runtime.lending import Lending, check_lending, keep_extended_heads_whole, share_planner
from nonuniform.runtime.manager import Manager, State
from nonuniform.runtime.pipeline import Chunks, Pipeline, cut_for
from nonuniform.runtime.rates import Rates, Scheduler
from nonuniform.runtime.side_scale import SideScale
from nonuniform.runtime.step import Step
from nonuniform.runtime.step_planner import Batching, StepPlan, StepPlanner
from nonuniform.runtime.totals import Totals, total_up
from nonuniform.state.degrees import apply_degrees
from nonuniform.state.model import Fsdp, ModelState, Source
from nonuniform.state.optimizer import apply_update, gradient_divisor
from nonuniform.state.rules import AnyOptimizer, rule_for
from nonuniform.state.seeded import SeededWeights
from nonuniform.state.torch_optimizer import TorchOptimizer
from nonuniform.state.transfer import to_all_members

T = TypeVar("T")
_CANNOT_REPEAT = (
    "resilience.verify_every repeats steps, which this loop cannot do; unset it, or under DeepSpeed use "
    "engine.train_batch instead of engine.step"
)


class Job:
    """One rank's handle on a training job that outlives its ranks.

        job = Job(model, AdamW(lr=1e-3), Batching(global_batch=32, micro_batch=4))
        for step in job.steps(1000):
            with step:
                for batch in step.micro_batches():
                    step.backward(summed_loss(model, batch.samples), count=len(batch.samples))

    The model's `Shard`s are spread over the ranks; its ordinary parameters and buffers are replicated.
    When the constructor returns, this rank is a member and `completed` is the job's step.
    In a process that `nonuniform run` did not start, the job has one rank.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: AnyOptimizer,
        batching: Batching,
        settings: Settings | Mapping[str, Any] | None = None,
        *,
        initial: Source | None = None,
        metadata: Mapping[str, Any] | None = None,
        annotate: Annotate | None = None,
        by_invitation: bool = False,
        clip: float | None = None,
        schedulers: Sequence[Scheduler] = (),
        pipeline: Pipeline | None = None,
        lending: Lending | None = None,
    ) -> None:
        """Join the job.

        Args:
            model: Built alike on every rank.
            optimizer: `AdamW`, `Muon`, an element-wise torch optimizer, or a rule of your own.
            batching: The sizes of a step and of a pass.
            settings: The shared config sections. By default each rank is a replica, and nothing is saved.
            initial: The source of the first weights. The default is `SeededWeights(0)`.
            metadata: JSON to keep in each checkpoint.
            annotate: Makes more fields for `layout` events.
            by_invitation: Newcomers join only at a `transact` that invites them, not at any commit.
            clip: With a torch optimizer: the most that the gradient's global norm may be.
            schedulers: With a torch optimizer: the schedulers that the script steps, whose state the job keeps.
            pipeline: The model's layers, for `Step.run_pipeline`. `parallel.pp` above 1 needs them.
            lending: Lets a damaged job lend and pool tokens. Without it, replicas only get whole samples.
        """
        client, settings = connect(settings, model, batching)
        check_lending(settings, lending)
        chunks = cut_for(pipeline, model, settings.parallel)
        self._client, self.rank = client, client.rank
        self._batching, self._by_invitation = batching, by_invitation
        self.device = claim_device(client, settings.parallel)
        meter_class = SlowedMeter if settings.faults or settings.random_faults else Meter
        self._meter = meter = meter_class(self.device, client.local_world > usable_cores())
        apply_degrees(model, settings.parallel.layout())
        keep_extended_heads_whole(model)
        self._optimizer = rule_for(optimizer, model, self.device, clip, schedulers)
        fsdp = Fsdp(settings.parallel.fsdp, settings.parallel.state_copies, settings.parallel.grown(client.hosts))
        self._state = state = ModelState(model, self._optimizer.needs, client.rank, self.device, chunks, fsdp)
        self._chunks = None if pipeline is None else Chunks.of(pipeline, len(chunks or [model]), state.model_sets)
        self._peak_flops = peak_flops(self.device, [tensor.dtype for _, tensor in state.tensors() if tensor.trainable])
        client.at_finish.callback(state.release)
        if self.device.type == "cuda":
            compile_regions(model, self.device)

        client.pulse = meter.pulse
        joining = client.ask(Join(settings.shared(), by_invitation, common_sizes(batching, lending)), Joining)
        faults = {index: Fault(**fault) for index, fault in joining.faults.items()}
        self._injector = Injector(faults, lambda index, step: client.ask(FaultFired(index, step), Answer), meter)
        self._saver = Saver(client, state, meter, dict(metadata or {}), partial(self._injector.reach, "checkpoint"))
        backend = await_backend(client, self.device, settings.resilience)
        source = initial or SeededWeights(0)
        self._manager = Manager(
            client, settings, backend, meter, state, source, self._saver, self._reach, self._forget_attempt
        )
        limit = PowerLimit(self.device, settings.power.dry_run, lambda **told: client.send(PowerChanged(**told)))
        shares = share_planner(
            self._manager.planner, model, state.model_shards, settings, lending, backend.name == "gloo"
        )
        boost = Boost(shares, settings.power, client.rank, limit)
        self._step_planner = StepPlanner(self._manager, state, settings, batching, annotate, boost, shares)
        self._verify_every = settings.resilience.verify_every
        self._auditor = Auditor(self._manager, state, self._saver, client.send, verifying=self._verify_every > 0)
        self._inspector = Inspector(
            self._manager, state, self._auditor, self._verify_every, batching.nonfinite == "skip"
        )
        self._side_scale = SideScale(self._manager)
        self._gatherer = Gatherer(self._manager, state, settings.parallel, by_invitation)
        self._free_again = self._was_set_aside = False
        self._last_step: Callable[[], Step | None] = lambda: None
        self._rates = None
        if isinstance(optimizer, torch.optim.Optimizer):
            assert isinstance(self._optimizer, TorchOptimizer)
            self._rates = Rates(optimizer, schedulers, self._manager, state)
            client.at_finish.enter_context(self._optimizer.guard(strict=True))
        self._manager.retry(self._follow_rates)

    @property
    def completed(self) -> int:
        """The number of committed steps. It goes down only in a rollback."""
        return self._manager.progress.step

    @property
    def extra(self) -> dict[str, Any]:
        """JSON state of the caller's. Change it alike on all ranks; it reaches newcomers and checkpoints."""
        return self._manager.progress.extra

    @property
    def is_leader(self) -> bool:
        """True on exactly one live rank. That may be another one after the job has regrouped."""
        return self._manager.is_leader

    @property
    def mesh(self) -> Mesh:
        """This rank's process groups in the current generation."""
        return self._manager.mesh

    @property
    def state(self) -> ModelState:
        """This rank's shards of the model and the optimizer."""
        return self._state

    @property
    def plan(self) -> Plan:
        """The committed plan."""
        return self._manager.plan

    @property
    def idle_ranks(self) -> list[int]:
        """The members that take no samples as their weights are on the move: newcomers, and those that are leaving."""
        manager = self._manager
        arriving = (manager.rebalancer.target.speeds > 0) & (manager.plan.speeds == 0)
        return arriving.nonzero()[0].tolist() + manager.reply.leaving

    @property
    def checkpoint(self) -> Path | None:
        """The folder in which the committed step was saved, if it was: in the run's own series, or else by `save`."""
        manager = self._manager
        if manager.output is not None and (own := checkpoint_folder(manager.output, self.completed)).is_dir():
            return own
        step, folder = manager.progress.fallback or (None, "")
        return Path(folder) if step == self.completed and os.path.isdir(folder) else None

    @property
    def reply(self) -> Commit | None:
        """The coordinator's reply to the last vote. None while a step is open, and after an abort."""
        return self._manager.reply if self._manager.has_committed else None

    @property
    def orders(self) -> dict[str, Any]:
        """The released form of `reply`: a dictionary, which is empty for None. Clearing it calls `abort`."""
        return _Orders(self)

    def steps(self, until: int) -> Iterator[Step]:
        """Yields one `Step` for each attempt. One that fails, or is set aside, is yielded again.

        Args:
            until: The steps stop once this one is committed and checkpointed, or when the job is asked to stop.
                Every rank's model then has the last step's weights; with `parallel.fsdp`, see `gathered`.
        """
        while not self.conclude(until):
            if self._manager.state is not State.READY:
                self.recover()
            elif (step := self.begin(training=not self._validation_due(until))) is not None:
                yield step
                if not (step.committed or step.set_aside or step.mesh.broken):
                    raise JobError("a step was left unfinished: run each one inside `with step:`")

    def conclude(self, until: int, with_model: bool = True) -> bool:
        """Returns whether no step is left to do. If so, the last one is in a checkpoint. All ranks call this together.

        Args:
            until: The last step.
            with_model: Whether every rank's model must then have that step's weights too.
        """
        manager = self._manager
        self._resume_control()

        def attempt() -> bool:
            if self._validation_due(until) or not (self.completed >= until or manager.reply.stop):
                return False
            self._gatherer.await_others()
            self._auditor.save(None)
            if with_model:
                self._make_model_current()
            return True

        # A job that is over needs no new groups, even if a change of membership was announced with its last commit.
        return manager.retry(attempt, at_once=manager.has_committed)

    def recover(self) -> None:
        """Regroup if the last attempt did not commit, or the membership is changing. The job may roll back."""
        self._refuse_inside_step("recover")
        self._resume_control()
        self._manager.retry(self._follow_rates)

    def abort(self) -> None:
        """Give up the attempt that is under way, on all ranks. The next `recover` regroups."""
        self._manager.abort()

    def begin(self, training: bool = True, samples: int | None = None, repeatable: bool = True) -> Step | None:
        """Start one attempt, in a loop that cannot use `steps`. Call `recover` first.

        Args:
            training: False for a validation, which has no update.
            samples: Replaces the size of the batch. A validation of none is not logged.
            repeatable: Whether the loop takes the same batch again if this attempt does not commit. If not, an attempt
                that is not finite is not redone, and `verify_every` is refused.

        Returns:
            None if it was aborted at once. It is also aborted if it raises `Interrupted`, or `commit` is false.
        """
        self._resume_control()
        attempt = self._attempt(training, samples, repeatable, finish=lambda: next(attempt, None))
        try:
            return next(attempt)
        except Interrupted:
            return None

    def transact(self, work: Callable[[Mesh], T], invite: bool = False) -> T:
        """Run `work` on all ranks, between steps or inside one, until one generation has finished it.

        Args:
            work: Gets the mesh. It is repeated if a rank is lost, and its last result is returned.
            invite: Lets waiting newcomers in afterwards, in a job made `by_invitation`.
        """

        def attempt() -> T:
            self.mesh.world.check()
            with self.mesh.excusing_junk():
                result = work(self.mesh)
            vote = Vote(self._manager.generation.number, digest=0)
            self._manager.vote(vote, Report("interlude", self.completed, invite=invite))
            return result

        return self._manager.retry(attempt, at_once=True)

    @contextmanager
    def gathered(self, parameters: Iterable[Tensor] | None = None) -> Iterator[None]:
        """Between steps: a block in which ordinary parameters have their whole, current values, to be read.

        All ranks call this together. It does nothing without FSDP, a pipeline or a sharded optimizer.

        Args:
            parameters: The default is all of the model's, which each rank then needs the memory for.
        """
        self._refuse_inside_step("gathered")
        wanted = self._gatherer.select(parameters)
        values = self.transact(partial(self._gatherer.gather, wanted)) if any(wanted) else {}
        with self._state.showing(values):
            yield

    def retry(self, work: Callable[[], T]) -> T:
        """Recover and call `work`, again and again until it returns without raising `Interrupted`.

        Args:
            work: Must return only after a commit, so that all ranks repeat it equally often. If its `step.commit()`
                is false, it must raise `Interrupted`.
        """
        self._refuse_inside_step("retry")
        self._resume_control()

        def until_applied() -> T:
            while True:
                self._was_set_aside = False
                try:
                    return work()
                except Interrupted:
                    # A regrouping would lose the results that the repeat is to be compared with.
                    if not (self._was_set_aside and self._manager.state is State.READY):
                        raise

        return self._manager.retry(until_applied)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the committed state to a checkpoint, and wait until it is whole. All ranks call this together.

        Args:
            folder: A new or empty folder that all hosts share, or an earlier checkpoint, which is replaced.
        """
        self._refuse_inside_step("save")
        check_replaceable(Path(folder))
        self._resume_control()
        manager, generation = self._manager, self._manager.generation

        def all_call() -> bool:
            """A newcomer of a later generation starts at the top of its loop."""
            is_unchanged = manager.generation is generation and manager.state is State.READY
            return self._by_invitation or (is_unchanged and not self._gatherer.others_wait)

        manager.retry(partial(self._auditor.save, Path(folder).resolve(), all_call), at_once=manager.has_committed)

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint, whatever layout wrote it. All ranks call this together.

        Args:
            folder: The checkpoint's folder.
        """
        self._refuse_inside_step("load")
        self._resume_control()
        self._manager.retry(partial(self._manager.load, Path(folder).resolve()))
        self._follow_rates()
        self._step_planner.restart()
        self._inspector.forget()

    def close(self) -> None:
        """Leave the job, so that this process can go on alone. Returning from the script does the same."""
        self._manager.close()

    def _attempt(
        self, training: bool, samples: int | None, repeatable: bool, finish: Callable[[], object]
    ) -> Iterator[Step]:
        """One attempt at a step. It pauses at its `yield` while the caller computes, and `finish` resumes it.

        Until the vote has been answered, any line may raise `Interrupted`, and the committed state is unchanged.
        """
        manager, mesh, state, inspector = self._manager, self.mesh, self._state, self._inspector

        # Plan. The weights that move start on their way.
        self._gatherer.await_others()
        overlap, verified = manager.open_step(training), inspector.verifies(training)
        with mesh.excusing_junk():
            planned = self._step_planner.plan(training, samples, overlap and not verified)
        inspector.begin(planned, repeatable)
        if self._rates is not None:
            self._rates.begin()

        # Compute. The gradient buckets are launched as backward fills them.
        step = Step(planned, mesh, finish, self._side_scale.guess(planned), self._chunks)
        self._last_step = weakref.ref(step)
        yield step

        if self._verify_every and training and not repeatable:
            raise InputError(_CANNOT_REPEAT)

        # Sum, unless the attempt is only there to be compared with its repeat.
        with mesh.excusing_junk():
            mesh.reach("gradient")
            state.fetcher.end()
            totals = self._sum(planned, step) if not verified or inspector.confirm(step.sums) else None
            state.fetcher.check()
            planned.transfer.finish()
            self._auditor.check_arrivals(planned.transfer)
        if totals is None or not totals.are_finite:
            self._step_planner.set_aside(planned)
            step.skipped = inspector.set_aside(planned, totals, step.sums, step.may_overflow)
            if step.skipped and totals is not None:
                step.loss, step.grad_norm = totals.loss, totals.grad_norm
            step.set_aside = self._was_set_aside = True
            return
        if self._side_scale.needs_repeat(planned, totals, repeatable):
            self._step_planner.set_aside(planned)
            inspector.repeat()
            step.set_aside = self._was_set_aside = True
            return

        # Prepare what the update needs from other ranks.
        divisor = (totals.count or 1.0) * step.gradient_scale
        if training:
            self._prepare_update(planned, totals, divisor)

        # Vote.
        report = self._step_planner.report(planned, totals, self._optimizer.learning_rate)
        report.fields = (totals.side.means if training else {}) | step.fields | report.fields
        reply = manager.vote(self._vote_for(planned.plan), report)

        # Update. It is local, so every survivor gets to the same state.
        self._meter.reset()
        step.committed, step.loss, step.grad_norm = True, totals.loss, totals.grad_norm
        if training:
            with self._meter.doing("optimizer"):
                apply_update(state, self._optimizer, step.number, divisor, totals.grad_norm)
                state.commit_tallies(totals.tallies)
                state.clear_gradients()
            self._side_scale.commit(planned, totals)
            manager.record_step(planned.plan, step.number, step.samples.stop, totals.filled_alike)
        else:
            manager.record_evaluation(planned.plan, validated=bool(step.samples))
        self._step_planner.observe(planned, totals)
        inspector.accept(planned)
        if totals.save_owed or reply.save:
            self._auditor.note_save(totals.save_owed)
        if self._rates is None:
            self._auditor.start_due_save()
        else:
            self._rates.commit()  # The checkpoint waits, since the script has yet to step its schedulers.

    def _prepare_update(self, planned: StepPlan, totals: Totals, divisor: float) -> None:
        mesh, rule = self.mesh, self._optimizer
        with mesh.excusing_junk(), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            if self._rates is not None:
                self._rates.check(totals)
            rule.prepare(self._state, planned.plan, mesh, gradient_divisor(rule, divisor, totals.grad_norm))

    def _resume_control(self) -> None:
        """The script has called the job again, so it has done all that it does for the last attempt."""
        if self._rates is not None:
            self._rates.end()
            self._auditor.start_due_save()

    def _follow_rates(self) -> None:
        if self._rates is not None:
            self._rates.follow()

    def _sum(self, planned: StepPlan, step: Step) -> Totals:
        sync = planned.sync
        if sync is not None:
            sync.launch_rest()
            if self._rates is not None:
                self._rates.count()
        planned.transfer.finish()  # First, so that sums which queue behind it count as its cost.
        squares = step.sums.new_zeros(()) if sync is None else sync.finish() / step.gradient_scale**2
        loans = {} if sync is None else loans_by_scope(planned.shares)
        fill_order = [0] * len(self.mesh.token_groups) if sync is None else sync.fill_order(loans)
        refined = self._manager.rebalancer.has_refinement
        save_owed = sync is not None and self._auditor.owes_save
        side = step.side_losses.sums(self.device)
        return total_up(self.mesh, step.sums, squares, self._state.tallies, fill_order, refined, save_owed, side, loans)

    def _make_model_current(self) -> None:
        """Bring each rank the weights that the next step would have."""
        if not self._step_planner.is_settled or self._state.fetcher.goes_stale:
            step = self.begin(training=False, samples=0)
            if step is None or not step.commit():
                raise Interrupted
        manager, mesh = self._manager, self.mesh
        if not (transfer := to_all_members(self._state, manager.plan, mesh)).is_empty:
            with mesh.excusing_junk():
                transfer.start()
                transfer.finish()
                self._auditor.check_arrivals(transfer)
            manager.vote(Vote(manager.generation.number, digest=0), Report("interlude", self.completed))

    def _refuse_inside_step(self, call: str) -> None:
        if (step := self._last_step()) is not None and step.is_running:
            raise InputError(f"job.{call} cannot be called inside `with step:`; call it after that block")

    def _vote_for(self, plan: Plan) -> Vote:
        """This rank's vote for a step under `plan`, with its figures for the log."""
        meter, spent = self._meter, self._meter.seconds
        seconds = time.perf_counter() - meter.started
        split = Split(
            communication=spent["communication"] + spent["migration"],
            data=spent["data"],
            optimizer=spent["optimizer"],
            storage=spent["storage"] + spent["verdict"],
        )
        leaving, times = self.rank in self._manager.rebalancer.leaving, meter.stage_times()
        return Vote(
            self._manager.generation.number,
            plan.digest,
            idle=leaving and not plan.uses(self.rank) and not self._saver.busy,
            seconds=seconds,
            cpu_seconds=time.process_time() - meter.cpu_started,
            split=split._replace(compute=seconds - sum(split)),
            # A rank that takes no tokens holds up nobody while it waits, and its source waits as long.
            exposed=spent["migration"] * bool(plan.speeds[self.rank]),
            routed=meter.routed,
            memory=peak_memory(self.device),
            peak_flops=self._peak_flops,
            stage=None if times is None else StageTimes(int(plan.layout.replica[self.rank]), *times),
        )

    def _validation_due(self, until: int) -> bool:
        progress, every = self._manager.progress, self._batching.validate_every
        if not every or progress.validated >= progress.step or self._manager.reply.stop:
            return False
        return progress.step >= until or progress.step % every == 0

    def _forget_attempt(self) -> None:
        self._step_planner.abandon()
        self._optimizer.abandon()
        _free_aborted_work()
        self._free_again = True

    def _reach(self, phase: str) -> None:
        if phase == "forward" and self._free_again:
            self._free_again = False
            _free_aborted_work()  # Only now has the caller's loop let go of the aborted step, and so of its gradients.
        if phase == "gradient":
            if (step := self._last_step()) is not None and step.training:
                self._injector.spoil(self._state, step.sums[0], step.number)
        elif phase != "recovery":
            self._injector.reach(phase, self.completed + 1)
        elif (generation := self._manager.generation).number > 1:
            self._injector.reach(phase, generation.step + 1)


class _Orders(dict[str, Any]):
    def __init__(self, job: Job) -> None:
        super().__init__({} if job.reply is None else {"kind": "commit", **asdict(job.reply)})
        self._job = job

    def clear(self) -> None:
        super().clear()
        self._job.abort()


def _free_aborted_work() -> None:
    # Autograd keeps the tasks of a failed backward, with their activations, until another one runs.
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), requires_grad=True).neg().backward()
    gc.collect()  # Tracebacks form cycles that hold tensors and connections.
