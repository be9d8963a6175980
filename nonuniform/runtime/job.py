"""The step API. Our trainer and every plug-in drive a `Job`; none has a recovery loop of its own."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from nonuniform.checkpoint.format import checkpoint_folder
from nonuniform.checkpoint.save import Saver
from nonuniform.comm.mesh import Mesh
from nonuniform.config.schema import Fault, Settings, parse
from nonuniform.coordinator.client import Client
from nonuniform.coordinator.embedded import EmbeddedClient
from nonuniform.coordinator.protocol import Message
from nonuniform.errors import InputError, Interrupted, JobError
from nonuniform.metrics.timers import Meter
from nonuniform.power.controller import Boost, PowerLimit
from nonuniform.processes import usable_cores
from nonuniform.runtime.describe import Annotate
from nonuniform.runtime.device import await_backend, claim_device
from nonuniform.runtime.faults import Injector
from nonuniform.runtime.manager import Manager
from nonuniform.runtime.step import Step, Totals
from nonuniform.runtime.step_planner import Batching, StepPlanner
from nonuniform.state.model import ModelState, Source
from nonuniform.state.optimizer import Optimizer, apply_update
from nonuniform.state.seeded import SeededWeights
from nonuniform.state.sharded import Shard

T = TypeVar("T")
_last_in_process = contextlib.ExitStack()
"""Closes the job of a plain process, even one whose constructor failed."""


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
        optimizer: Optimizer,
        batching: Batching,
        settings: Settings | Mapping[str, Any] | None = None,
        *,
        initial: Source | None = None,
        metadata: Mapping[str, Any] | None = None,
        annotate: Annotate | None = None,
        by_invitation: bool = False,
    ) -> None:
        """Join the job.

        Args:
            model: Built alike on every rank.
            optimizer: The update rule, such as `AdamW`.
            batching: The sizes of a step and of a pass.
            settings: The shared config sections. By default each rank is a replica, and nothing is saved.
            initial: The source of the first weights. The default is `SeededWeights(0)`.
            metadata: JSON to keep in each checkpoint.
            annotate: Makes more fields for `layout` events.
            by_invitation: Newcomers join only at a `transact` that invites them, not at any commit.
        """
        launched = Client.exists()
        if not isinstance(settings, Settings):
            world = Client.current().world if launched else 1
            settings = parse(Settings, {"parallel": {"dp": world}, **(settings or {})})
        if not launched:
            _check_plain_process(settings, model)
            _last_in_process.close()  # So that a notebook's cell can run again.
        self._client = client = Client.current() if launched else EmbeddedClient()
        if not launched:
            _last_in_process.callback(client.finish)
        if settings.parallel.world != client.world:
            raise InputError(
                f"parallel.dp x parallel.tp is {settings.parallel.world}, but {client.world} ranks were started"
            )
        shared = settings.shared()
        self.rank, self._optimizer, self._batching = client.rank, optimizer, batching
        self._output = None if shared["output"] is None else Path(shared["output"])
        self.device = claim_device(client, settings.parallel)
        self._meter = meter = Meter(self.device, client.local_world > usable_cores())
        self._state = ModelState(model, optimizer.moments, client.rank, self.device)
        if not launched:
            _last_in_process.callback(self._state.release)

        client.pulse = meter.pulse
        answer = client.ask("join", settings=shared, by_invitation=by_invitation)
        faults = {int(i): Fault(**fault) for i, fault in answer["faults"].items()}
        self._injector = Injector(
            faults,
            record=lambda index, step: client.ask("fault", index=index, step=step),
            slow_down=lambda factor: setattr(meter, "slowdown", factor),
        )
        self._saver = Saver(
            client, self._state, meter, dict(metadata or {}), partial(self._injector.reach, "checkpoint")
        )
        backend = await_backend(client, self.device, settings.resilience)
        source = initial or SeededWeights(0)
        self._manager = Manager(client, settings, backend, meter, self._state, source, self._saver, self._reach)
        limit = PowerLimit(self.device, settings.power.dry_run, lambda **told: client.send("power", told=told))
        boost = Boost(self._manager.planner, settings.power, client.rank, limit)
        self._step_planner = StepPlanner(self._manager, self._state, settings, batching, annotate, boost)
        self._free_again = False
        self.recover()

    @property
    def completed(self) -> int:
        """The number of committed steps. It goes down only in a rollback."""
        return self._manager.progress.step

    @property
    def extra(self) -> dict[str, Any]:
        """JSON state of the caller's. Change it alike on all ranks; it reaches newcomers and checkpoints."""
        return self._manager.progress.extra

    @property
    def mesh(self) -> Mesh:
        return self._manager.mesh

    @property
    def state(self) -> ModelState:
        return self._state

    @property
    def orders(self) -> Message:
        """The coordinator's reply to the last vote: whether newcomers are `waiting`, and whether to `stop`."""
        return self._manager.orders

    def steps(self, until: int) -> Iterator[Step]:
        """Yields one `Step` for each attempt. A failed attempt is yielded again.

        Stops once step `until` is committed and checkpointed, or the job is asked to stop.
        """
        manager, every = self._manager, self._batching.validate_every
        while True:
            progress, stopping = manager.progress, manager.orders.get("stop", False)
            validate = every > 0 and progress.validated < progress.step and not stopping
            validate &= progress.step >= until or progress.step % max(every, 1) == 0
            if manager.orders and not validate and (progress.step >= until or stopping):
                if self._output is None or manager.orders["saved"] or self._save_and_wait(None):
                    return
            elif not manager.intact:
                self.recover()
            elif (step := self.begin(training=not validate)) is not None:
                yield step
                if not step.committed and not step.mesh.broken:
                    raise JobError("a step was left unfinished: run each one inside `with step:`")

    def recover(self) -> None:
        """Regroup if the last attempt was aborted or the membership is changing. It may roll back."""
        while not self._manager.intact:
            self._manager.close_mesh()
            # Before the new communicators are made, which need memory of their own.
            self._step_planner.abandon()
            _free_aborted_work()
            with contextlib.suppress(Interrupted):
                self._manager.regroup()
                self._free_again = True
                self._meter.reset()

    def begin(self, training: bool = True, samples: int | None = None) -> Step | None:
        """Start one attempt, for loops that cannot use `steps`. None if it was aborted at once.

        Call `recover` first. If the attempt raises `Interrupted`, or `commit` is false, it is aborted.
        `samples` replaces the size of the batch. A validation of none is not logged.
        """
        try:
            return self._step_planner.begin(training, self._commit, samples)
        except Interrupted:
            return None

    def transact(self, work: Callable[[Mesh], T], invite: bool = False) -> T:
        """Repeat `work`, on all ranks, until one membership has finished it. It may come inside a step."""
        while True:
            with contextlib.suppress(Interrupted):
                self.mesh.world.check()
                with self.mesh.excusing_junk():
                    result = work(self.mesh)
                self._manager.vote(0, {"kind": "interlude", "step": self.completed, "invite": invite})
                return result
            self._manager.orders = {}
            self.recover()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the committed state to `folder` and wait until it is whole. All ranks call this together."""
        while not (self._manager.orders and self._save_and_wait(Path(folder).resolve())):
            self.recover()
        self._manager.progress.fallback = (self.completed, str(Path(folder).resolve()))

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Go on from the checkpoint in `folder`, whatever layout wrote it. All ranks call this together."""
        while True:
            self.recover()
            try:
                self._manager.load(Path(folder).resolve())
                return self._step_planner.restart()
            except Interrupted:
                self._manager.orders = {}

    def close(self) -> None:
        """Leave the job, so that this process can go on alone. Returning from the script does the same."""
        generation = self._manager.generation
        assert generation is not None
        if not self._manager.orders:
            # Collectives may be in flight, so the coordinator has to end the generation first.
            self._manager.close_mesh()
        self._client.finish()
        generation.end()
        self._manager.close_mesh()
        self._state.release()

    def _commit(self, step: Step) -> None:
        manager, rebalancer = self._manager, self._manager.rebalancer
        with step.mesh.excusing_junk():
            totals = step.total_up(rebalancer.has_refinement)
        report = self._step_planner.report(step) | self._record(step, totals)
        idle = self.rank in rebalancer.leaving and not step.plan.uses(self.rank) and not self._saver.busy
        manager.vote(step.plan.digest, report, idle, **step.own_figures())

        # From here on all is local, so every survivor gets to the same state.
        self._meter.reset()
        step.committed, step.loss, step.grad_norm = True, totals.loss, totals.grad_norm
        if step.training:
            with self._meter.doing("optimizer"):
                apply_update(self._state, self._optimizer, step.number, totals.count or 1.0, totals.grad_norm)
                self._state.commit_tallies(totals.tallies)
                self._state.clear_gradients()
            manager.progress.step, manager.progress.samples = step.number, step.samples.stop
        elif step.samples:
            manager.progress.validated = step.number
        self._step_planner.commit(step, totals)
        if manager.orders["save"]:
            self._start_save(None)

    def _record(self, step: Step, totals: Totals) -> Message:
        if not step.training:
            kind = "validation" if step.samples else "interlude"
            return {"kind": kind, "step": step.number, "fields": {"loss": totals.loss}}
        fields = {
            "loss": totals.loss,
            "grad_norm": totals.grad_norm,
            "lr": self._optimizer.learning_rate(step.number),
            "tokens": round(totals.count),
            "samples": len(step.samples),
        }
        return {"kind": "step", "step": step.number, "fields": fields} | self._step_planner.load_report(step, totals)

    def _start_save(self, folder: Path | None) -> None:
        manager = self._manager
        assert manager.committed is not None and manager.generation is not None
        periodic = folder is None
        if folder is None:
            assert self._output is not None
            folder = checkpoint_folder(self._output, self.completed)
        self._saver.start(
            folder, manager.committed, manager.progress, manager.generation.number, manager.commits, periodic
        )

    def _save_and_wait(self, folder: Path | None) -> bool:
        """False if a writer was lost, after which the ranks must regroup."""
        self._start_save(folder)
        verdict = self._saver.wait()
        if verdict["verdict"] == "failed":
            raise JobError(f"the checkpoint of step {self.completed} could not be written: {verdict['error']}")
        if verdict["verdict"] == "retry":
            self._manager.orders = {}
        return verdict["verdict"] == "saved"

    def _reach(self, phase: str) -> None:
        if phase == "forward" and self._free_again:
            self._free_again = False
            _free_aborted_work()  # Only now has the caller's loop let go of the aborted step, and so of its gradients.
        if (generation := self._manager.generation) is not None and (phase != "recovery" or generation.number > 1):
            self._injector.reach(phase, (generation.step if phase == "recovery" else self.completed) + 1)


def _check_plain_process(settings: Settings, model: nn.Module) -> None:
    """Refuse what only the launcher can do, and a model whose shards a new job would draw anew."""
    shards = (module for module in model.modules() if isinstance(module, Shard))
    if any(tensor.fields for shard in shards for tensor in shard.tensors.values()):
        raise InputError("this model's shards belong to an earlier job; build it again, and resume from `output`")
    launching = {
        "parallel.dp x parallel.tp above 1": settings.parallel.world > 1,
        "faults": settings.faults,
        "random_faults": settings.random_faults,
        "resilience.store": settings.resilience.store,
        "resilience.max_restarts": settings.resilience.max_restarts,
    }
    for key, value in launching.items():
        if value:
            raise InputError(f"{key} can be used only under `nonuniform run --nproc {settings.parallel.world} SCRIPT`")


def _free_aborted_work() -> None:
    # Autograd keeps the tasks of a failed backward, with their activations, until another one runs.
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), requires_grad=True).neg().backward()
    gc.collect()  # Tracebacks form cycles that hold tensors and connections.
