"""The caller's handle on one attempt at a step."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from types import TracebackType
from typing import Self

import torch
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.comm.side_losses import SideLosses
from nonuniform.comm.tokens import MicroBatch
from nonuniform.errors import InputError, Interrupted
from nonuniform.runtime.pipeline import Chunks, Forward, Walk, as_loss, run_backward
from nonuniform.runtime.step_planner import StepPlan


class Step:
    """One attempt at a step, which changes nothing unless it commits.

    Use it as `with step:`. Leaving the block commits it, or swallows the failure that aborted it.
    """

    def __init__(
        self,
        planned: StepPlan,
        mesh: Mesh,
        finish: Callable[[], object],
        side_losses: SideLosses,
        chunks: Chunks | None = None,
    ) -> None:
        self.number = planned.number
        """From 1. A validation has the number of the step whose weights it sees."""
        self.samples = planned.samples
        """The positions of the global batch in the run's stream of samples, or in the validation set."""
        self.training = planned.sync is not None
        self.committed = False
        self.set_aside = False
        """Whether it has ended with no failure and no update: to be repeated as a check, or as it was not finite."""
        self.skipped = False
        """Whether it was set aside as not finite, and the job goes on with the next batch."""
        self.gradient_scale = 1.0
        """The factor by which backward scales the gradient of the summed loss. The update divides by it."""
        self.may_overflow = False
        """Set it under loss scaling. An attempt that is not finite is then not redone, and no rank is blamed."""
        self.is_running = False
        """Whether the caller is inside its `with` block."""
        self.loss = self.grad_norm = float("nan")
        """The global mean loss, and its gradient's norm before clipping, once committed or skipped."""
        self.fields: dict[str, object] = {}
        """More JSON fields for its event in the log. Set them alike on all ranks."""
        self.batch, self.plan, self.transfer, self.mesh = planned.batch, planned.plan, planned.transfer, mesh
        self.sums = torch.zeros(2, dtype=torch.float64, device=mesh.device)
        """This rank's loss so far, and its number of terms."""
        self.side_losses = side_losses
        self._planned, self._sync, self._finish, self._chunks = planned, planned.sync, finish, chunks
        self._last = self._has_terms = False
        self._owes_ratio = False
        """Whether the other ranks expect this one in `_sum_ratio`."""

    def micro_batches(self) -> Iterator[MicroBatch]:
        """Yields this replica's passes. Run every one, also an empty one, since its peers need this rank."""
        self._refuse_with_stages("micro_batches")
        for batch in self._open_passes():
            self._begin_pass(batch)
            yield batch
        self._sum_ratio()

    def run_pipeline(self, forward: Forward) -> None:
        """Run forward and backward of all passes, through the layers of the job's `Pipeline`, with any `parallel.pp`.

        Args:
            forward: Called as `forward(batch, layers, hidden)` for each of this rank's chunks in each pass, also an
                empty one. `layers` is a range of positions in the pipeline's layers, and `hidden` their input
                [my tokens, width], or None for the first. It returns their output, or after the last layer the two
                arguments of `backward`.
        """
        if self._chunks is None:
            raise InputError("step.run_pipeline needs the model's layers; pass Job(pipeline=Pipeline(...))")
        if self.mesh.layout.pp == 1:
            for batch in self.micro_batches():
                self.backward(*as_loss(forward(batch, self._chunks.layers[0], None)))
            return
        self.side_losses.gradient_scale = self.gradient_scale
        walk = Walk(self._chunks, self._planned, self.mesh, forward, self._add_loss)
        walk.run(self._open_passes(), after_forwards=self._sum_ratio)
        self._sum_ratio()

    def micro_batch(self, samples: range, last: bool) -> MicroBatch:
        """Start a pass, in a loop that chooses its own.

        Args:
            samples: The pass's positions in the run's stream of samples.
            last: Whether it is the step's last pass, during whose backward the gradients are summed.
        """
        self._refuse_with_stages("micro_batch")
        batch = MicroBatch(samples, last, self.training, self.mesh, self.plan, self.side_losses)
        self._begin_pass(batch)
        return batch

    def loading(self) -> AbstractContextManager[None]:
        """Book the time in this block as data loading."""
        return self.mesh.meter.doing("data")

    def expect(self, count: float, tokens: int) -> None:
        """Spare a masked loss the repeat that finds the scale of the routers' losses. Call it alike on all ranks.

        Args:
            count: What all ranks' calls of `backward` in this step will add up to.
            tokens: All tokens of the step, on all ranks, without padding.
        """
        if not (0 <= count < math.inf and 0 <= tokens < math.inf):
            raise InputError(f"step.expect got {count} terms and {tokens} tokens; give the totals of the whole step")
        if self._has_terms:
            raise InputError("step.expect came after step.backward; call it before the step's first pass")
        self.side_losses.suggest((float(count) or 1.0) / (int(tokens) or 1))

    def backward(self, loss: Tensor, count: float | Tensor) -> None:
        """Add to the step's loss, which is the mean of all ranks' terms, and run backward if the step trains.

        Args:
            loss: The sum of this rank's terms in this pass.
            count: The number of those terms.
        """
        self._refuse_with_stages("backward")
        self._add_loss(loss, count)
        self._sum_ratio()
        if self._sync is not None:
            if self._last:
                self._sync.expect_last_backward()
            self.side_losses.gradient_scale = self.gradient_scale
            run_backward(loss, self.gradient_scale)

    @property
    def arrivals(self) -> int:
        """How often backward has given a weight a gradient in this attempt."""
        return 0 if self._sync is None else self._sync.arrivals

    def sum_gradients(self) -> None:
        """Sum the gradients over the ranks now, and not as the step commits. All ranks call this together."""
        assert self._sync is not None
        self._sum_ratio()
        self.mesh.reach("gradient")
        self._sync.launch_rest()
        self.transfer.finish()
        self._sync.wait()

    def undo_sum(self) -> None:
        """Call it after `sum_gradients`, before the gradients are added to or summed again."""
        assert self._sync is not None
        self._sync.undo()

    def commit(self) -> bool:
        """Finish the attempt, as leaving the `with` block does. Returns False if it was aborted or set aside."""
        with suppress(Interrupted):
            self._sum_ratio()
            self._finish()
        return self.committed

    def _open_passes(self) -> list[MicroBatch]:
        """This replica's passes, which the caller is about to run."""
        layout, shares = self.mesh.layout, self._planned.shares
        replica = int(layout.replica[self.mesh.rank])
        passes = int(shares.passes[replica // layout.team_size])
        self._owes_ratio = self.side_losses.varies and bool(shares.passes.max() <= 1)
        batches = []
        for index in range(passes):
            own = shares.samples(replica, index)
            samples, last = self.samples[own.start : own.stop], index == passes - 1
            batches.append(
                MicroBatch(samples, last, self.training, self.mesh, self.plan, self.side_losses, shares, index)
            )
        return batches

    def _begin_pass(self, batch: MicroBatch) -> None:
        self.mesh.world.check()
        self.mesh.announce_work(self.number, batch.samples)
        self.mesh.reach("forward")
        self._last = batch.last

    def _add_loss(self, loss: Tensor, count: float | Tensor) -> None:
        self.sums[0] += loss.detach()
        self.sums[1] += count
        self._has_terms = True

    def _refuse_with_stages(self, call: str) -> None:
        if (pp := self.mesh.layout.pp) > 1:
            raise InputError(
                f"step.{call} needs the whole model on each replica's TP group, but parallel.pp is {pp}; "
                "use step.run_pipeline, or set parallel.pp to 1"
            )

    def _sum_ratio(self) -> None:
        """With at most one pass a replica, the step's terms per token can be summed between forward and backward."""
        if not self._owes_ratio:
            return
        self._owes_ratio = False
        self.transfer.finish()  # A peer's forward may still wait for weights from this rank.
        by_chunk = [self.sums.new_full((), tokens) for tokens in self.side_losses.pass_tokens_by_chunk]
        summed = self.mesh.world.all_reduce(torch.stack([self.sums[1], *by_chunk]))
        count, tokens = summed[0], summed[1:].max()
        self.side_losses.suggest(count.where(count != 0, 1) / tokens.clamp(min=1))

    def __enter__(self) -> Self:
        self.is_running = True
        self._had_grad = torch.is_grad_enabled()
        torch.set_grad_enabled(self.training)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self.is_running = False
        torch.set_grad_enabled(self._had_grad)
        if error is None:
            self.commit()
            return False
        return self.mesh.may_be_junk(error)
