"""From one committed step to the next: its plan, its share of the batch, and what moves behind it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from nonuniform.config.schema import Settings
from nonuniform.coordinator.protocol import Message
from nonuniform.errors import InputError
from nonuniform.partition.layout import Floats, Ints
from nonuniform.partition.plan import Plan, next_plan
from nonuniform.partition.splits import replica_speeds, split_batch
from nonuniform.power.controller import Boost
from nonuniform.runtime.describe import Annotate, describe_layout
from nonuniform.runtime.manager import Manager
from nonuniform.runtime.step import Step, Totals
from nonuniform.state.gradients import GradientSync
from nonuniform.state.model import ModelState
from nonuniform.state.transfer import Transfer

_LOAD_EVENT_STEPS = 10


@dataclass(frozen=True)
class Batching:
    """Samples per step, and most samples per replica and pass. An `elastic` batch may shrink when damaged."""

    global_batch: int
    micro_batch: int
    elastic: bool = False
    validate_every: int = 0
    """If set, `Job.steps` also yields validations over `validation_samples`: this often, and at the end."""
    validation_samples: int = 0

    def __post_init__(self) -> None:
        if min(self.global_batch, self.micro_batch) < 1:
            raise InputError(f"global_batch and micro_batch must be at least 1, not {self}")


class StepPlanner:
    """Once the target is reached, every step reuses the same plan, buckets and routes."""

    def __init__(
        self,
        manager: Manager,
        state: ModelState,
        settings: Settings,
        batching: Batching,
        annotate: Annotate | None,
        boost: Boost,
    ) -> None:
        self._manager, self._state, self._batching, self._annotate = manager, state, batching, annotate
        self._boost = boost
        self._budget = settings.migration.budget_mb * 1e6 if settings.migration.overlap else None
        self._staging_bytes = 2 * (self._budget or 0)  # For what a rank receives, and as much that it sends.
        self._bucket_bytes = settings.parallel.bucket_mb * 1e6
        self._fills_differ = False
        """Whether a step has shown that gradients cannot be summed during backward; see `GradientSync`."""
        self.restart()

    def abandon(self) -> None:
        """Undo what an aborted attempt did to the model's buffers, which junk may have reached, and `restart`."""
        for buffer, copy in self._buffer_copies:
            buffer.copy_(copy)
        self.restart()

    def restart(self) -> None:
        """Forget all that was derived from the last generation's groups."""
        self._steady: Transfer | None = None
        self._sync: tuple[int, GradientSync] | None = None
        self._refined = self._published = False
        self._buffer_copies: list[tuple[Tensor, Tensor]] = []
        self._reported: Plan | None = None
        self._last: Plan | None = None
        self._boost.restart()
        self._state.clear_gradients()

    def begin(self, training: bool, commit: Callable[[Step], None], size: int | None = None) -> Step:
        manager, state, mesh = self._manager, self._state, self._manager.mesh
        leaving, manager.orders = manager.orders["leaving"], {}
        mesh.world.check()
        if size == 0 and (plan := self._last) is not None and plan is manager.committed:
            # With no work to hide behind, optional moves wait for the next step.
            transfer = self._steady or Transfer(state, plan, plan, mesh, self._staging_bytes)
        else:
            plan, transfer = self._next_plan(leaving)
        self._boost.aim(plan, mesh.world.ranks)
        if self._sync is None or self._sync[0] != plan.digest:
            with mesh.meter.doing("migration"):
                self._sync = (plan.digest, GradientSync(state, plan, mesh, self._bucket_bytes))
        self._sync[1].begin(manager.overlap, self._fills_differ)
        if training:
            manager.overlap = False  # If this step deadlocks, its redo must not.
        state.clear_gradients()
        state.clear_tallies()
        self._buffer_copies = state.copy_buffers()
        if not (self._published and transfer is self._steady):
            transfer.start()
        self._published = False
        if self._budget is None:
            transfer.finish()

        progress = manager.progress
        if training:
            batch = self._batch(plan, size or self._batching.global_batch)
            number, samples = progress.step + 1, range(progress.samples, progress.samples + int(batch.sum()))
        else:
            number, samples = progress.step, range(self._batching.validation_samples if size is None else size)
            batch = split_batch(len(samples), replica_speeds(mesh.topology, plan.speeds))
        sync = self._sync[1] if training else None
        return Step(number, samples, batch, self._batching.micro_batch, plan, mesh, state, transfer, sync, commit)

    def report(self, step: Step) -> Message:
        """What the log should say of the step's layout and moves."""
        manager, plan, reported = self._manager, step.plan, self._reported
        if step.mesh.rank != manager.rebalancer.leader or plan is reported:
            return {}
        target = manager.rebalancer.target.placements
        report: Message = {
            "moved": step.transfer.bytes,
            "more_to_move": any((goal & ~plan.holders[name]).any() for name, goal in target.items()),
        }
        if step.training and (reported is None or not plan.computes_like(reported)):
            report["layout"] = describe_layout(manager.planner, plan, step.batch)
            if self._annotate is not None:
                report["layout"] |= self._annotate(manager.planner, plan, step.batch, manager.rebalancer.loads)
        return report

    def load_report(self, step: Step, totals: Totals) -> Message:
        if step.number % _LOAD_EVENT_STEPS or not (loads := self._loads(totals)):
            return {}
        return {"loads": [load.astype(np.int64).tolist() for load in loads.values()]}

    def commit(self, step: Step, totals: Totals) -> None:
        self._manager.committed = self._last = step.plan
        self._buffer_copies = []
        self._refined = totals.refined
        self._published = not step.training  # No update has followed its transfer.
        if step.training:
            self._judge_overlap(step, totals)
            reshared = self._boost.observe(totals.seconds, totals.work)
            self._reported = None if reshared else step.plan
            self._manager.rebalancer.observe(
                step.mesh.rank, step.number, self._loads(totals), totals.seconds, totals.work
            )

    def _judge_overlap(self, step: Step, totals: Totals) -> None:
        known, self._fills_differ = self._fills_differ, not totals.filled_alike
        self._manager.overlap = totals.filled_alike
        if self._fills_differ and not known and step.mesh.rank == self._manager.rebalancer.leader:
            self._manager.warn(
                "the ranks of a group use different weights in a pass, so gradients are summed only after backward"
            )

    def _next_plan(self, leaving: list[int]) -> tuple[Plan, Transfer]:
        manager, rebalancer, committed = self._manager, self._manager.rebalancer, self._manager.committed
        assert committed is not None
        if leaving != rebalancer.leaving:
            rebalancer.replan(manager.mesh.world, rebalancer.leader, leaving, committed.workers)
        elif self._refined:
            rebalancer.adopt_refinement(manager.mesh.world)
        elif self._steady is not None:
            return committed, self._steady

        with manager.mesh.meter.doing("migration"):
            plan = next_plan(manager.planner, committed, rebalancer.target, self._budget)
            plan = committed if plan.digest == committed.digest else plan
            # What this rank drops now is gone even if the step aborts.
            manager.committed = committed.within(plan)
            self._state.rearrange(plan)
            transfer = Transfer(self._state, committed, plan, manager.mesh, self._staging_bytes)
        self._steady = transfer if plan is committed else None
        return plan, transfer

    def _batch(self, plan: Plan, size: int) -> Ints:
        topology = self._manager.planner.topology
        healthy = topology.tp if self._batching.elastic else None
        return split_batch(size, self._boost.speeds(plan), healthy)

    def _loads(self, totals: Totals) -> dict[str, Floats]:
        counted = dict(zip(self._state.tallies, totals.tallies, strict=True))
        return {shard.name: counted[shard.load] for shard in self._state.shards if shard.load is not None}
