"""From one committed step to the next: its plan, its share of the batch, and what moves behind it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from torch import Tensor

from nonuniform.config.schema import Settings
from nonuniform.coordinator.protocol import Report
from nonuniform.errors import InputError
from nonuniform.partition.layout import Floats, Ints
from nonuniform.partition.plan import Plan, next_plan
from nonuniform.partition.shares import Shares
from nonuniform.partition.workload import SharePlanner
from nonuniform.power.controller import Boost
from nonuniform.runtime.describe import Annotate, describe_layout
from nonuniform.runtime.describe_shares import describe_shares
from nonuniform.runtime.manager import Manager
from nonuniform.runtime.totals import Totals
from nonuniform.state.gradients import GradientSync
from nonuniform.state.model import ModelState
from nonuniform.state.transfer import Transfer

_LOAD_EVENT_STEPS = 10
_NO_OVERLAP = "the ranks of a group use different weights in a pass, so gradients are summed only after backward"


@dataclass(frozen=True)
class Batching:
    """The sizes of a step.

    Args:
        global_batch: The samples of a step, over all replicas.
        micro_batch: The most samples that a replica takes in one pass. With `Lending`, a damaged job may take up to
            half as many again, or one more.
        elastic: Whether the batch may shrink while the job is damaged.
        validate_every: If set, `Job.steps` also yields a validation after so many steps, and at the end.
        validation_samples: The samples of a validation.
        nonfinite: Whether the job saves and stops at a batch that is not finite when it is redone, or skips it.
    """

    global_batch: int
    micro_batch: int
    elastic: bool = False
    validate_every: int = 0
    validation_samples: int = 0
    nonfinite: Literal["stop", "skip"] = "stop"

    def __post_init__(self) -> None:
        if min(self.global_batch, self.micro_batch) < 1:
            raise InputError(f"global_batch and micro_batch must be at least 1, not {self}")
        if self.nonfinite not in ("stop", "skip"):
            raise InputError(f"nonfinite must be 'stop' or 'skip', not {self.nonfinite!r}")


@dataclass(frozen=True)
class StepPlan:
    """All that is decided before an attempt computes."""

    number: int
    samples: range
    shares: Shares
    plan: Plan
    transfer: Transfer
    sync: GradientSync | None
    """None unless the step trains."""

    @property
    def batch(self) -> Ints:
        """[dp]: the samples of each replica."""
        return self.shares.batch


class StepPlanner:
    """Derives each step from the committed plan and the target.

    Once the target is reached, every step reuses the same plan, buckets and routes.
    """

    def __init__(
        self,
        manager: Manager,
        model: ModelState,
        settings: Settings,
        batching: Batching,
        annotate: Annotate | None,
        boost: Boost,
        share_planner: SharePlanner,
    ) -> None:
        self._manager, self._model, self._batching = manager, model, batching
        self._annotate, self._boost, self._share_planner = annotate, boost, share_planner
        self._budget = settings.migration.budget_mb * 1e6 if settings.migration.overlap else None
        self._staging_bytes = 2 * (self._budget or 0)  # For what a rank receives, and as much that it sends.
        self._bucket_bytes = settings.parallel.bucket_mb * 1e6
        self._fills_differ = False
        """Whether a step has shown that gradients cannot be summed during backward; see `GradientSync`."""
        self._set_aside: StepPlan | None = None
        self.restart()

    def abandon(self) -> None:
        """Undo an aborted attempt: restore the model's buffers, which junk may have reached, and free its memory."""
        self._restore_buffers()
        self._model.fetcher.abandon()
        if self._transfer is not None:
            self._transfer.abandon()
        if self._sync is not None:
            self._sync[1].begin()
        self.restart()

    def set_aside(self, step: StepPlan) -> None:
        """Undo an attempt that will not be applied. The next one has the same plan, and makes its moves again."""
        self._restore_buffers()
        self._manager.mesh.meter.routed = 0
        self._set_aside = step

    @property
    def is_settled(self) -> bool:
        """Whether the model's rows are those of the committed plan, with none still to arrive."""
        return self._last is self._manager.plan and self._set_aside is None

    def restart(self) -> None:
        """Forget all that was derived from the last generation's groups."""
        self._transfer: Transfer | None = None
        """That of the last attempt."""
        self._steady: Transfer | None = None
        """The transfer of every step, once the target is reached."""
        self._sync: tuple[int, GradientSync] | None = None
        """With the digest of its plan."""
        self._shares: dict[bool, tuple[tuple[int, int], Shares]] = {}
        """For training and for validation, with the digest of their plan and their size."""
        self._refined = False
        self._published = False
        """Whether all holders have the current weights, because no update has followed the last transfer."""
        self._buffer_copies: list[tuple[Tensor, Tensor]] = []
        self._reported: Plan | None = None
        self._last: Plan | None = None
        self._set_aside = None
        self._boost.restart()
        self._model.free_gradients()

    def plan(self, training: bool, size: int | None, overlap: bool) -> StepPlan:
        """Plan an attempt on `size` samples, or on the usual number, and start the moves behind it.

        With `overlap`, its gradients are summed during backward.
        """
        manager, model, mesh = self._manager, self._model, self._manager.mesh
        mesh.world.check()
        if self._set_aside is not None:
            plan, transfer, self._set_aside = self._set_aside.plan, self._set_aside.transfer, None
        elif size == 0 and self.is_settled:
            # With no work to hide behind, optional moves wait for the next step.
            plan = manager.plan
            transfer = self._steady or Transfer(model, plan, plan, mesh, self._staging_bytes)
        else:
            plan, transfer = self._next_plan(manager.reply.leaving)
        self._transfer = transfer
        self._boost.aim(plan, mesh.world.ranks)
        if self._sync is None or self._sync[0] != plan.digest:
            with mesh.meter.doing("migration"):
                self._sync = (plan.digest, GradientSync(model, plan, mesh, self._bucket_bytes))
        self._sync[1].begin(overlap, self._fills_differ)
        model.drop_unheld()
        model.clear_gradients()
        model.clear_tallies()
        self._buffer_copies = model.copy_buffers()
        is_published = self._published and transfer is self._steady
        if not is_published:
            transfer.start()
        self._published = False
        if self._budget is None:
            transfer.finish()
        model.fetcher.begin(plan, mesh, training, sketching=not overlap, unchanged=is_published)

        progress, batching = manager.progress, self._batching
        if training:
            shares = self._divide(plan, size or batching.global_batch, training)
            samples = range(progress.samples, progress.samples + int(shares.batch.sum()))
            return StepPlan(progress.step + 1, samples, shares, plan, transfer, self._sync[1])
        samples = range(batching.validation_samples if size is None else size)
        return StepPlan(progress.step, samples, self._divide(plan, len(samples), training), plan, transfer, None)

    def report(self, step: StepPlan, totals: Totals, learning_rate: Callable[[int], float]) -> Report:
        """What the log should say of the step, its layout and its moves."""
        manager, plan, reported = self._manager, step.plan, self._reported
        if step.sync is None:
            report = Report("validation" if step.samples else "interlude", step.number, {"loss": totals.loss})
        else:
            report = Report("step", step.number, {"loss": totals.loss, "grad_norm": totals.grad_norm})
            report.fields["lr"] = learning_rate(step.number)
            report.fields |= {"tokens": round(totals.count), "samples": len(step.samples)}
            if step.number % _LOAD_EVENT_STEPS == 0 and (loads := self._loads(totals)):
                with np.errstate(invalid="ignore"):  # After an abort they may be junk, which is never logged.
                    report.loads = [load.astype(np.int64).tolist() for load in loads.values()]
        if not manager.is_leader or plan is reported:
            return report
        target = manager.rebalancer.target.placements
        target = {**target, **manager.planner.sharding.owners(target)}
        report.moved = step.transfer.bytes
        report.more_to_move = any((goal & ~plan.holders[name]).any() for name, goal in target.items())
        if step.sync is not None and (reported is None or not plan.computes_like(reported)):
            report.layout = describe_layout(manager.planner, plan, step.batch)
            report.layout |= describe_shares(plan.layout, step.shares)
            if self._annotate is not None:
                report.layout |= self._annotate(manager.planner, plan, step.batch, manager.rebalancer.loads)
        return report

    def observe(self, step: StepPlan, totals: Totals) -> None:
        """Take the figures of a committed step, for the steps after it."""
        manager = self._manager
        self._last, self._buffer_copies, self._refined = step.plan, [], totals.refined
        self._published = step.sync is None
        manager.generation.is_lending = False
        if step.sync is None:
            return
        known, self._fills_differ = self._fills_differ, not totals.filled_alike
        if self._fills_differ and not known and manager.is_leader:
            manager.warn(_NO_OVERLAP)
        batch_changes = self._boost.observe(totals.seconds, totals.work)
        if batch_changes:
            self._shares.clear()
        self._reported = None if batch_changes else step.plan
        manager.rebalancer.observe(manager.mesh.rank, step.number, self._loads(totals), totals.seconds, totals.work)

    def _divide(self, plan: Plan, samples: int, training: bool) -> Shares:
        """Planned anew only when the plan, the size or the measured boost has changed."""
        batching, generation, key = self._batching, self._manager.generation, (plan.digest, samples)
        if training not in self._shares or self._shares[training][0] != key:
            planner = replace(self._share_planner, lend=False) if generation.plain_shares else self._share_planner
            elastic, gain = batching.elastic and training, self._boost.gain
            self._shares[training] = key, planner.shares(plan, samples, batching.micro_batch, elastic, gain)
        shares = self._shares[training][1]
        has_tokens = bool(plan.speeds[self._manager.mesh.rank])
        generation.is_lending = has_tokens and not shares.are_plain(batching.micro_batch)
        return shares

    def _next_plan(self, leaving: list[int]) -> tuple[Plan, Transfer]:
        manager, rebalancer, committed = self._manager, self._manager.rebalancer, self._manager.plan
        if leaving != rebalancer.leaving:
            rebalancer.replan(manager.mesh.world, rebalancer.leader, leaving, committed.computing)
        elif self._refined:
            rebalancer.adopt_refinement(manager.mesh.world)
        elif self._steady is not None:
            return committed, self._steady

        with manager.mesh.meter.doing("migration"):
            plan = next_plan(manager.planner, committed, rebalancer.target, self._budget)
            if plan.digest == committed.digest:
                plan = committed
            manager.make_way_for(plan)
            transfer = Transfer(self._model, committed, plan, manager.mesh, self._staging_bytes)
        self._steady = transfer if plan is committed else None
        return plan, transfer

    def _restore_buffers(self) -> None:
        for buffer, copy in self._buffer_copies:
            buffer.copy_(copy)
        self._buffer_copies = []

    def _loads(self, totals: Totals) -> dict[str, Floats]:
        counted = dict(zip(self._model.tallies, totals.tallies, strict=True))
        return {shard.name: counted[shard.load] for shard in self._model.model_shards if shard.load is not None}
