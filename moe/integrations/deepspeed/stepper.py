"""Opening and closing a job's steps for an engine, and the exact way to take one."""

from collections.abc import Callable, Iterator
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
from moe.integrations.deepspeed.wrapper import loss_scale
from moe.integrations.deepspeed.zero2 import Reductions
from nonuniform.errors import InputError
from nonuniform.runtime.loop_driver import LoopDriver
from nonuniform.runtime.step import Step

LossFunction = Callable[[nn.Module, Any], Tensor | tuple[Tensor, Tensor | float]]
_DIFFERENT_BATCHES = "passed different batches to train_batch; each must pass the global batch of engine.global_steps"


class Stepper:
    """Keeps the engine's counters in line with the job's steps."""

    def __init__(self, engine: DeepSpeedEngine, driver: LoopDriver, rule: ClientOptimizer, sharded: bool) -> None:
        self._engine, self.driver, self.rule, self._sharded = engine, driver, rule, sharded
        self._job = driver.job
        self._completed = -1
        self._noticed = driver.arriving
        self.first_step = self._job.completed
        """The job's step when this rank joined it."""
        self.idle = False
        """Whether this pass is on samples that do not count, and keeps them from the experts."""
        has_experts = any(isinstance(module, AdoptedExperts) for module in engine.module.modules())
        self.is_local = not has_experts or self._job.mesh.layout.ep == 1
        """Whether a forward needs no other rank."""
        self.reductions = Reductions(driver, self.is_local)
        self.follow_job()

    def follow_job(self) -> bool:
        """If the job has gone to another step, as by a rollback, take the engine there and return True."""
        if jumped := self._completed != self._job.completed:
            self.go_to(self._job.extra)
        return jumped

    def go_to(self, position: dict[str, Any]) -> None:
        self._completed = self._job.completed
        restore(self._engine, self.rule, position)

    def record(self) -> dict[str, Any]:
        """Tell the job where the engine is, for a newcomer or a checkpoint."""
        self._job.extra.update(position := capture(self._engine, self.rule))
        return position

    def applied(self, step: int) -> None:
        self._completed = step
        self.record()

    def train_batch(self, batch: GlobalBatch, loss_fn: LossFunction) -> Step | None:
        """The committed or skipped step, or None if the job was rolled back and the batch is no longer the next."""
        self.discard()
        same = {_DIFFERENT_BATCHES: batch.fingerprint()}
        # A rank that evaluates alone cannot wait for its weights then.
        while self.invite(settle=self.is_local):
            self.driver.open(fingerprints(self.record()) | same, batch.size)
            with self.driver.attempt():
                if (step := self.driver.step) is not None:
                    self._train(step, batch, loss_fn)
            if (step := self.close()) is not None:
                return step
        return None

    def invite(self, settle: bool) -> bool:
        """Let in the ranks that wait. Returns False if the job has been rolled back.

        With `settle`, newcomers get all their weights now, and ranks that are leaving hand over theirs.
        """
        jumped = self.follow_job()
        while True:
            if (reply := self._job.reply) is None or reply.waiting or reply.changing:
                self.record()
            self.driver.invite()
            jumped |= self.follow_job()
            idle = self._job.idle_ranks
            settle |= self._job.mesh.world.ranks[0] in idle  # Scripts save and log on that rank.
            if not (settle and idle):
                return not jumped
            self.driver.move()
            jumped |= self.follow_job()

    def close(self) -> Step | None:
        """The open step, committed or skipped. None if it was interrupted, and so on every survivor."""
        step, self.idle = self.driver.commit(), False
        if step is None or step.skipped:
            return step
        if self._sharded:
            self.publish()  # The script may read the weights now, so this cannot wait for the next step.
            self.follow_job()
        if not self._noticed and self.driver.job.is_leader and (notice := layout_notice(self._engine.module)):
            self.driver.warn(notice)
        self._noticed = True
        return step

    def discard(self) -> None:
        self.driver.discard()
        self.idle = False

    def refresh(self) -> None:
        """After a load under ZeRO-2, which has reached only the pieces: bring the model the weights too."""
        fetcher = self._job.state.fetcher
        if fetcher.goes_stale:
            fetcher.is_outdated = True
            self.publish()

    def publish(self) -> None:
        """Recover if need be, and bring every rank the current weights."""
        self.driver.interlude("the end of a step", lambda _: None)

    def _train(self, step: Step, batch: GlobalBatch, loss_fn: LossFunction) -> None:
        losses = self._losses(step, batch, loss_fn)
        # Ranks agree on the scale between their first forward and its backward, also those that have no pass.
        loss, count, samples = next(losses, (None, 0, 0))
        if self._engine.fp16_enabled():
            terms = batch.size * _terms_per_sample(step, float(count), samples)
            step.gradient_scale = loss_scale(self._engine) * self._engine.world_size / terms
            step.may_overflow = True
        while loss is not None:
            with self.reductions.in_backward():
                step.backward(loss, count)
            loss, count, _ = next(losses, (None, 0, 0))
        self.reductions.send_late(step)

    def _losses(
        self, step: Step, batch: GlobalBatch, loss_fn: LossFunction
    ) -> Iterator[tuple[Tensor, Tensor | float, int]]:
        """For each of this rank's passes: its summed loss, the number of terms in that, and its number of samples."""
        for part in step.micro_batches():
            # A user's model may not take an empty batch, yet this rank's experts must serve the pass.
            self.idle, samples = not part.samples, len(part.samples)
            start = 0 if self.idle else part.samples.start - step.samples.start
            size = samples or self._engine.train_micro_batch_size_per_gpu()
            result = loss_fn(self._engine.module, batch.part(start, start + size, self._job.device))
            loss, count = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                raise InputError(
                    "loss_fn must return a slice's mean loss, or (sum, count), as a scalar with a gradient"
                )
            if count is None:
                yield weighted(loss, samples), samples, samples
            else:
                yield weighted(loss, not self.idle), 0 if self.idle else count, samples


def weighted(loss: Tensor, weight: float) -> Tensor:
    """In at least float32. With no weight it is 0 even if `loss` is not a number."""
    loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
    return loss * weight if weight else loss.masked_fill(loss.new_ones((), dtype=torch.bool), 0)


def _terms_per_sample(step: Step, terms: float, samples: int) -> float:
    """Over all ranks' first passes, so that a loss scale means the same for a sum over tokens as for a mean."""
    stacked = step.mesh.world.stack_bytes(np.array([terms, samples], np.float64).tobytes())
    terms, samples = np.frombuffer(b"".join(stacked)).reshape(-1, 2).sum(axis=0)
    return float(max(terms, 1) / max(samples, 1))
