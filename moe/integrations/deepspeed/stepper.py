"""The two ways to step, and the experts' round trip inside either."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn

from moe.integrations.deepspeed.batches import GlobalBatch
from moe.integrations.deepspeed.experts import AdoptedExperts
from moe.integrations.deepspeed.notices import layout_notice
from moe.integrations.deepspeed.optimizer import ClientOptimizer
from moe.integrations.deepspeed.position import capture, fingerprints, restore
from moe.layers.dispatcher import Dispatch
from nonuniform.comm.tokens import MicroBatch
from nonuniform.errors import InputError, Interrupted
from nonuniform.partition.layout import Floats
from nonuniform.runtime.loop_driver import LoopDriver
from nonuniform.runtime.step import Step
from nonuniform.torch_private import map_tensors

LossFunction = Callable[[nn.Module, Any], Tensor | tuple[Tensor, Tensor | float]]
_LARGEST_OUTPUT = 50
_DIFFERENT_BATCHES = "passed different batches to train_batch; each must pass the global batch of engine.global_steps"


class Stepper:
    """Opens and closes a job's steps for an engine, and keeps the engine's counters in line with them."""

    def __init__(self, engine: DeepSpeedEngine, driver: LoopDriver, rule: ClientOptimizer, sharded: bool) -> None:
        self._engine, self.driver, self.rule, self._sharded = engine, driver, rule, sharded
        self._job = driver.job
        self._completed = -1
        self._noticed = driver.arriving
        self.first_step = self._job.completed
        """The job's step when this rank joined it."""
        self._weights: list[float] = []
        """This rank's samples in each backward pass of the usual loop's open step."""
        self._idle = False
        """Whether this pass is on samples that do not count."""
        layers = sum(isinstance(module, AdoptedExperts) for module in engine.module.modules())
        dense = (m for m in engine.module.modules() if isinstance(m, nn.Linear))
        self._dense_work = sum(module.weight.numel() for module in dense) // max(layers, 1)
        self.follow_job()

    def follow_job(self) -> bool:
        """If the job has gone to another step, as by a rollback, take the engine there and return True."""
        if jumped := self._completed != self._job.completed:
            self.go_to(self._job.extra)
        return jumped

    def go_to(self, position: dict[str, Any]) -> None:
        self._completed = self._job.completed
        restore(self._engine, self.rule, position)
        self.rule.list_parameters()

    def record(self) -> dict[str, Any]:
        """Tell the job where the engine is, for a newcomer or a checkpoint."""
        self._job.extra.update(position := capture(self._engine, self.rule))
        return position

    def applied(self, step: int) -> None:
        self._completed = step
        self.record()

    def train_batch(self, batch: GlobalBatch, loss_fn: LossFunction) -> Step | None:
        """The committed step, or None if the job was rolled back and the batch is no longer the next."""
        if self._weights:
            raise InputError("train_batch was called between engine.backward and the engine.step that applies it")
        self.driver.discard()
        same = {_DIFFERENT_BATCHES: batch.fingerprint()}
        while self._invite():
            self.driver.open(fingerprints(self.record()) | same, batch.size)
            with self.driver.attempt():
                if (step := self.driver.step) is not None:
                    for part in step.micro_batches():
                        self._train_part(step, part, batch, loss_fn)
            if (step := self._close()) is not None:
                return step
        return None

    def open(self) -> None:
        """Make sure that a step of the usual loop is open."""
        if not self.driver.is_open:
            self._invite()
            self.driver.open(fingerprints(self.record()), repeatable=False)

    def speeds(self) -> Floats:
        """[world], in the open step. Any will do in one that is interrupted."""
        self.open()
        step = self.driver.step
        return np.ones(self._engine.world_size) if step is None else step.plan.speeds

    def before_forward(self, *_: Any) -> None:
        if torch.is_grad_enabled() and not self.driver.unwinding:
            self.open()
            with self.driver.attempt():
                if (step := self.driver.step) is not None:
                    step.micro_batch(range(0), last=False)  # Only `step()` says which backward was the last.
                    self._idle = not self._weight(step)

    def after_forward(self, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        """In an interrupted step of the usual loop, keep junk in the output from tripping the script's own checks."""
        driver = self.driver
        if driver.unwinding or not driver.is_open or (driver.step and driver.step.mesh.results_are_real()):
            return output
        return map_tensors(_tamed, output)

    def backward(self, loss: Tensor, retain_graph: bool) -> None:
        """`loss` is the mean over this rank's micro-batch."""
        self.open()
        weight = 0 if (step := self.driver.step) is None else self._weight(step)
        self._weights.append(weight)
        if self._engine.training_dataloader is not None:
            self._engine.training_dataloader.settle()
        with self.driver.attempt():
            if step is not None:
                weighted = _weighted(loss, weight)
                step.backward(weighted.detach(), 0)
                weighted.backward(retain_graph=retain_graph)

    def step(self) -> Step | None:
        """Close the usual loop's step. None if it was interrupted, and so on every survivor."""
        if not self._weights:
            raise InputError("engine.step() has no gradients to apply; call engine.backward(loss), not loss.backward()")
        # Like stock, divide by gradient_accumulation_steps however many passes there were.
        count = self._engine.gradient_accumulation_steps() * sum(self._weights) / len(self._weights)
        self._weights = []
        if (step := self.driver.step) is not None:
            step.backward(torch.zeros((), device=self._job.device), count)
        if (step := self._close()) is None:
            # Recover now, so that the script sees whole weights and, after a rollback, the right step.
            self._publish()
        return step

    def discard(self) -> None:
        self.driver.discard()
        self._weights, self._idle = [], False

    def round_trip(self, experts: AdoptedExperts, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden], by `choices` and `weights` [tokens, k]."""

        def through(step: Step) -> Tensor:
            # A group whose ranks are all arriving or leaving has no experts at work.
            served = experts.computing[:, step.mesh.ep.ranks].any(axis=1).all()
            idle = not served or (self._idle and torch.is_grad_enabled())
            batch = MicroBatch(range(0), False, step.training, step.mesh, step.plan)
            dispatch = Dispatch(torch.full_like(choices, -1) if idle else choices, experts, batch)
            (trip,) = dispatch.trips
            rows = experts(trip.send(tokens)(), trip.counts.sizes)
            dispatch.count_in_backward(rows)
            step.mesh.meter.work += len(rows) * experts.work_per_row + len(tokens) * self._dense_work
            return trip.collect(rows)(weights)

        driver = self.driver
        if torch.is_grad_enabled():
            self.open()  # The script may have called a part of the model rather than the whole.
        if driver.is_open:
            try:
                if (step := driver.step) is not None:
                    with step.mesh.excusing_junk():
                        return through(step)
            except Interrupted:
                pass
            if driver.unwinding:
                raise Interrupted
        elif not driver.arriving:
            return driver.interlude("an evaluation", through, moving=True)
        return tokens * 0 * weights[:, :1].to(tokens.dtype)  # The script runs on, but nothing of this is kept.

    def _invite(self) -> bool:
        """False if the job has been rolled back."""
        jumped = self.follow_job()
        if (reply := self._job.reply) is None or reply.waiting or reply.changing:
            self.record()
        self.driver.invite()
        return not (self.follow_job() or jumped)

    def _close(self) -> Step | None:
        step, self._idle = self.driver.commit(), False
        if step is None:
            return None
        if self._sharded:
            self._publish()  # The script may read the weights now, so this cannot wait for the next step.
            self.follow_job()
        if not self._noticed and self.driver.job.is_leader and (notice := layout_notice(self._engine.module)):
            self.driver.warn(notice)
        self._noticed = True
        self.rule.list_parameters()
        return step

    def _publish(self) -> None:
        self.driver.interlude("the end of a step", lambda _: None)

    def _weight(self, step: Step) -> float:
        """A rank without speed may not have the weights yet."""
        dealt = getattr(self._engine.training_dataloader, "weight", None)
        samples = self._engine.train_micro_batch_size_per_gpu() if dealt is None else dealt
        return samples if step.plan.speeds[self._job.rank] > 0 else 0

    def _train_part(self, step: Step, part: MicroBatch, batch: GlobalBatch, loss_fn: LossFunction) -> None:
        # A user's model may not take an empty batch, yet this rank's experts must serve the pass.
        self._idle, start = not part.samples, part.samples.start - step.samples.start
        start, size = (0, self._engine.train_micro_batch_size_per_gpu()) if self._idle else (start, len(part.samples))
        result = loss_fn(self._engine.module, batch.part(start, start + size, self._job.device))
        loss, count = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError("loss_fn must return a slice's mean loss, or (sum, count), as a scalar with a gradient")
        if count is None:
            step.backward(_weighted(loss, len(part.samples)), len(part.samples))
        else:
            step.backward(_weighted(loss, not self._idle), 0 if self._idle else count)


def _tamed(values: Tensor) -> Tensor:
    """Finite, and small enough for a loss of it to be finite too."""
    return values.nan_to_num().clamp(-_LARGEST_OUTPUT, _LARGEST_OUTPUT) if values.is_floating_point() else values


def _weighted(loss: Tensor, weight: float) -> Tensor:
    """In at least float32. With no weight it is 0 even if `loss` is not a number."""
    loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
    return loss * weight if weight else loss.masked_fill(loss.new_ones((), dtype=torch.bool), 0)
