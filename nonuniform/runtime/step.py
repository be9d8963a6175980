"""One attempt at a step. It changes nothing unless it commits."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import TracebackType
from typing import Self

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.comm.tokens import MicroBatch
from nonuniform.coordinator.protocol import Message
from nonuniform.errors import Interrupted, JobError
from nonuniform.partition.layout import Floats, Ints, Scope
from nonuniform.partition.plan import Plan
from nonuniform.partition.splits import apportion
from nonuniform.state.gradients import GradientSync
from nonuniform.state.model import ModelState
from nonuniform.state.transfer import Transfer


@dataclass(frozen=True)
class Totals:
    """An attempt's sums over all ranks. Every rank has the same bits."""

    count: float
    loss: float
    grad_norm: float
    refined: bool
    """Whether the leader has a new target ready."""
    filled_alike: bool
    """Whether the ranks of each replica and expert group filled their gradient buckets at the same points."""
    seconds: Floats
    work: Floats
    tallies: list[Floats]


class Step:
    """Use it as `with step:`. Leaving the block commits it, or swallows the failure that aborted it."""

    def __init__(
        self,
        number: int,
        samples: range,
        batch: Ints,
        micro_batch: int,
        plan: Plan,
        mesh: Mesh,
        state: ModelState,
        transfer: Transfer,
        sync: GradientSync | None,
        commit: Callable[["Step"], None],
    ) -> None:
        self.number = number
        """From 1. A validation has the number of the step whose weights it sees."""
        self.samples = samples
        """The positions of the global batch in the run's stream of samples, or in the validation set."""
        self.training = sync is not None
        self.committed = False
        self.loss = self.grad_norm = float("nan")
        """The global mean loss, and its gradient's norm before clipping, once committed."""
        self.batch, self.plan, self.mesh, self.transfer = batch, plan, mesh, transfer
        self._micro_batch, self._state, self._sync, self._commit = micro_batch, state, sync, commit
        self._sums = torch.zeros(2, dtype=torch.float64, device=mesh.device)
        self._last = False

    def micro_batches(self) -> Iterator[MicroBatch]:
        """This replica's passes. Run every one, also an empty one: its group counts on this rank."""
        topology = self.mesh.topology
        replica, per_group = self.mesh.rank // topology.tp, topology.ep // topology.tp
        passes = -(-int(self.batch.reshape(-1, per_group)[replica // per_group].max()) // self._micro_batch)
        start = self.samples.start + int(self.batch[:replica].sum())
        for index, size in enumerate(apportion(int(self.batch[replica]), np.ones(passes)).tolist()):
            yield self.micro_batch(range(start, start + size), last=index == passes - 1)
            start += size

    def micro_batch(self, samples: range, last: bool) -> MicroBatch:
        """Start a pass, in a loop that makes its own. Gradients are summed during the backward of the `last`."""
        self.mesh.world.check()
        self.mesh.reach("forward")
        self._last = last
        return MicroBatch(samples, last, self.training, self.mesh, self.plan)

    def loading(self) -> AbstractContextManager[None]:
        """Book the time in this block as data loading."""
        return self.mesh.meter.doing("data")

    def backward(self, loss: Tensor, count: float | Tensor) -> None:
        """Add this rank's `loss`, a sum of `count` terms. The step's loss is the mean of all ranks' terms."""
        self._sums[0] += loss.detach()
        self._sums[1] += count
        if self._sync is not None:
            if self._last:
                self._sync.expect_last_backward()
            if loss.requires_grad:
                loss.backward()

    def commit(self) -> bool:
        """Finish the attempt, as leaving the `with` block does. False if it was aborted."""
        try:
            self._commit(self)
        except Interrupted:
            return False
        return True

    def __enter__(self) -> Self:
        self._had_grad = torch.is_grad_enabled()
        torch.set_grad_enabled(self.training)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        torch.set_grad_enabled(self._had_grad)
        if error is None:
            self.commit()
            return False
        return self.mesh.may_be_junk(error)

    def total_up(self, refined: bool) -> Totals:
        """Finish all that the update needs from other ranks."""
        mesh, meter, world = self.mesh, self.mesh.meter, self.mesh.topology.world
        if self._sync is not None:
            self._sync.launch_rest()
        self.transfer.finish()  # First, so that sums which queue behind it count as its cost.
        squares = self._sync.finish() if self._sync is not None else self._sums.new_zeros(())
        fill_order = self._sync.fill_order() if self._sync is not None else [0, 0]
        by_rank = np.zeros((4, world))
        with meter.doing("communication"):
            by_rank[:, mesh.rank] = sum(meter.stretches()), meter.work, *fill_order
            parts = [self._sums, squares[None], torch.from_numpy(np.append(refined, by_rank)).to(mesh.device)]
            summed = mesh.world.to_host(
                mesh.world.all_reduce(torch.cat(parts + [t.partial for t in self._state.tallies]))
            )
        sizes = [4, *[world] * len(by_rank), *(tally.size for tally in self._state.tallies)]
        sums, seconds, work, in_replica, in_group, *tallies = np.split(summed, np.cumsum(sizes)[:-1])
        loss, count, squared, ready = sums
        terms = count or 1.0
        alike = _alike(mesh, Scope.REPLICA, in_replica) and _alike(mesh, Scope.GROUP, in_group)
        totals = Totals(
            float(count), float(loss / terms), float(squared**0.5 / terms), ready > 0, alike, seconds, work, tallies
        )
        if not np.isfinite([totals.loss, totals.grad_norm]).all():
            raise JobError(
                f"step {self.number} has loss {totals.loss} and gradient norm {totals.grad_norm}; it was not applied"
            )
        return totals

    def own_figures(self) -> Message:
        """This rank's part of the step's log record."""
        meter = self.mesh.meter
        seconds, spent = time.perf_counter() - meter.started, meter.seconds
        split = {
            "communication": spent["communication"] + spent["migration"],
            "data": spent["data"],
            "optimizer": spent["optimizer"],
            "storage": spent["storage"] + spent["verdict"],
        }
        return {
            "seconds": seconds,
            "cpu_seconds": time.process_time() - meter.cpu_started,
            "split": {"compute": seconds - sum(split.values()), **split},
            # A rank that takes no tokens holds up nobody while it waits, and its source waits as long.
            "exposed": spent["migration"] * bool(self.plan.speeds[self.mesh.rank]),
            "routed": meter.routed,
        }


def _alike(mesh: Mesh, scope: Scope, values: Floats) -> bool:
    """Whether the live ranks of each replica, or of each group, have equal `values` [world]."""
    ranks = mesh.world.ranks
    neighbours = np.diff(ranks // mesh.topology.width(scope)) == 0
    return bool((values[ranks[1:]] == values[ranks[:-1]])[neighbours].all())
