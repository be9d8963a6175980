"""Wrong numbers: which attempts are set aside and repeated, and whom that shows up. See docs/wrong-numbers.md."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from nonuniform.coordinator.protocol import Report, Vote
from nonuniform.errors import Interrupted, JobError
from nonuniform.partition.layout import Ints, Mask
from nonuniform.runtime.auditor import Auditor
from nonuniform.runtime.blame import Finding, name_ranks, trace
from nonuniform.runtime.manager import Manager
from nonuniform.runtime.repeats import Repeats, Result
from nonuniform.runtime.step_planner import StepPlan
from nonuniform.runtime.totals import Totals
from nonuniform.state.checksums import sketch
from nonuniform.state.model import ModelState

_MOST_PASSES = 5
_MOST_SKIPS = 50
"""So many bad batches in a row point to the model, and not to the data."""
_ROUNDING = 8
"""In units of the gradients' precision."""
_PASSED = "was not finite, but the step passed when it was redone"


@dataclass
class _Case:
    """What the attempts at one batch have shown so far."""

    batch: Hashable = None
    repeatable: bool = True
    random_state: list[Tensor] = field(default_factory=list)
    """Of torch's generators, as its first attempt began."""
    set_aside_in: int | None = None
    """The generation of its last attempt, if that was set aside."""
    unconfirmed: list[int] = field(default_factory=list)
    """The ranks whose latest result equals none of their earlier ones."""
    some_repeat: bool | np.bool_ = False
    """Whether another rank has repeated a gradient."""
    not_finite: bool = False
    findings: list[Finding] = field(default_factory=list)
    """They hold if the batch passes in the end."""


class Inspector:
    """All members come to the same decisions, since each rests on figures that they have exchanged."""

    def __init__(self, manager: Manager, state: ModelState, auditor: Auditor, verify_every: int, skip: bool) -> None:
        self._manager, self._state, self._auditor = manager, state, auditor
        self._every, self._skip = verify_every, skip
        self._trained = [tensor for _, tensor in state.model_tensors() if tensor.trainable]
        precision = max((torch.finfo(tensor.state_dtype).eps for tensor in self._trained), default=0.0)
        self._repeats = Repeats(_ROUNDING * precision)
        self._case = _Case()
        self._skips = 0

    def verifies(self, training: bool) -> bool:
        """Whether the next attempt is at a step that has to be repeated."""
        return training and self._every > 0 and (self._manager.progress.step + 1) % self._every == 0

    def begin(self, planned: StepPlan, repeatable: bool) -> None:
        """Call it before an attempt computes. A repeat gets the random draws that the batch had before."""
        batch = (planned.number, planned.samples, planned.sync is None, repeatable)
        if batch != self._case.batch or not repeatable:
            self._case = _Case(batch, repeatable)
        case, generation = self._case, self._manager.generation.number
        if case.set_aside_in == generation:
            _set_random_state(case.random_state, self._state.device)
        else:  # Under another plan, each rank has another part of the gradient.
            case.random_state = _random_state(self._state.device)
            self._repeats.results.clear()
        case.set_aside_in = None

    def forget(self) -> None:
        """The next attempt is not a repeat."""
        self._case = _Case()

    def confirm(self, sums: Tensor) -> bool:
        """Compare this rank's loss and gradient with the earlier attempts'. Returns whether all ranks' are confirmed.

        If they are not finite, it returns True, and leaves them to the sum.
        """
        manager, world, repeats = self._manager, self._manager.mesh.world, self._repeats
        with world.meter.doing("optimizer"):
            sketches = [sketch(tensor.gradient_rows().values) for tensor in self._trained if tensor.pieces is None]
            sketches += self._state.fetcher.sketches()
        loss, gradient = np.split(world.to_host(torch.cat([sums[:1], *sketches])), [1])
        noise, comparison = repeats.noise, repeats.add(Result(loss, gradient))
        is_finite = np.isfinite(loss).all() and np.isfinite(gradient).all()
        finite, works, confirmed, odd_loss, odd_gradient = self._exchange([is_finite, gradient.any(), *comparison])
        if not noise and repeats.noise and (manager.is_leader or repeats.noise > 0.01):
            manager.warn(
                f"rank {world.rank}'s gradient varies by {repeats.noise:.1e} when a step is repeated, "
                "so verify_every finds only errors that are well above that"
            )
        if not finite.all():
            repeats.results.clear()
            return True
        if confirmed.all():
            self._case.findings += self._trace({"loss": odd_loss, "gradient": odd_gradient}, "changed in a repeat")
        self._case.unconfirmed, self._case.some_repeat = world.ranks[~confirmed].tolist(), (confirmed & works).any()
        return bool(confirmed.all())

    def set_aside(self, planned: StepPlan, totals: Totals | None, sums: Tensor, may_overflow: bool) -> bool:
        """Vote to end an attempt with no update: it is not confirmed, or its `totals` are not finite.

        Returns whether its batch is skipped.
        """
        self._case.set_aside_in = self._manager.generation.number
        if totals is not None:
            self._case.repeatable &= not may_overflow
            return self._reject(planned, totals, sums)
        if not self._auditor.audit():
            self._start_over()
        elif len(self._repeats.results) >= _MOST_PASSES:
            self._give_up()
        return False

    def repeat(self) -> None:
        """Vote to end a sound attempt with no update. The next one will have another gradient."""
        manager = self._manager
        self._case.set_aside_in = manager.generation.number
        self._repeats.results.clear()
        manager.vote(Vote(manager.generation.number, digest=0), Report("interlude", manager.progress.step))

    def accept(self, planned: StepPlan) -> None:
        """An attempt has committed, which shows that the earlier ones were wrong."""
        # One step must not count twice against a rank.
        for rank, what in {f if f.rank is None else f.rank: f for f in self._case.findings}.values():
            self._manager.report_corruption(rank, planned.number, what)
        self.forget()
        if planned.sync is not None:
            self._skips = 0

    def _reject(self, planned: StepPlan, totals: Totals, sums: Tensor) -> bool:
        """An attempt that is not finite is redone once. Then the job stops, or skips the batch and returns True."""
        manager, world, case = self._manager, self._manager.mesh.world, self._case
        if not manager.mesh.results_are_real():
            raise Interrupted
        norm = sums.new_zeros(()) if planned.sync is None else planned.sync.own_norm()
        own = world.to_host(~torch.stack([sums.sum(), norm]).isfinite())
        # A newcomer has not seen the earlier attempts, so the ranks pool what they remember.
        redone, weary, loss, gradient = self._exchange([case.not_finite, self._skips >= _MOST_SKIPS, *own])
        final = redone.any() or not case.repeatable
        skip = final and self._skip and planned.sync is not None and not weary.any()
        fields = {"first_sample": planned.samples.start, "samples": len(planned.samples)}
        if not self._auditor.audit(Report("skipped", manager.progress.step, fields) if skip else None):
            self._start_over()
        elif skip:
            manager.record_skip(planned.samples.stop)
            self._skips += 1
            return True
        elif final:
            again = ", also when it was redone" if case.repeatable else ""
            before = f", after {_MOST_SKIPS} batches in a row were skipped" if weary.any() else ""
            self._stop(
                f"{'the validation of ' if planned.sync is None else ''}step {planned.number} has loss {totals.loss} "
                f"and gradient norm {totals.grad_norm}{again}{before}; it was not applied. "
                + _locate(planned, world.ranks[loss if loss.any() else gradient])
            )
        else:
            case.not_finite = True
            found = self._trace({"loss": loss, "gradient": gradient}, _PASSED)
            case.findings += found or [Finding(None, f"a sum over ranks {_PASSED}")]
        return False

    def _start_over(self) -> None:
        """The attempts so far prove nothing, since they may have used state that has been repaired since."""
        self._case.not_finite, self._case.findings = False, []
        self._repeats.results.clear()

    def _give_up(self) -> None:
        """Some ranks get another result each time. One alone is blamed, and so soon evicted."""
        manager, number, ranks = self._manager, self._manager.progress.step + 1, self._case.unconfirmed
        self._repeats.results.clear()
        if len(ranks) == 1 and self._case.some_repeat:
            return manager.report_corruption(ranks[0], number, f"its gradient differed in {_MOST_PASSES} repeats")
        self._stop(
            f"step {number} gave {name_ranks(ranks)} another gradient in each of {_MOST_PASSES} repeats. Unless their "
            "hardware is at fault, make the loop compute the same from the same samples, or unset verify_every"
        )

    def _stop(self, message: str) -> NoReturn:
        manager = self._manager
        if manager.output is not None and not manager.reply.saved:
            manager.save()
        self.forget()
        raise JobError(message)

    def _exchange(self, flags: Sequence[object]) -> list[Mask]:
        """Each of this rank's `flags`, for all members."""
        return list(self._manager.mesh.world.stack_flags(flags).T)

    def _trace(self, signs: dict[str, Mask], how: str) -> list[Finding]:
        mesh = self._manager.mesh
        return trace(mesh.layout, mesh.world.ranks, signs, how)


def _locate(planned: StepPlan, ranks: Ints) -> str:
    """A sentence on the batch's samples, and on those of the replicas that `ranks` are in."""

    def span(start: int, stop: int) -> str:
        return str(start) if stop == start + 1 else f"{start} to {stop - 1}"

    text = f"Its samples are at positions {span(planned.samples.start, planned.samples.stop)}"
    layout, bounds = planned.plan.layout, planned.samples.start + np.append(0, planned.batch.cumsum())
    sizes = np.where(planned.shares.pooled[layout.team[ranks]], layout.team_size, 1)  # The replicas that share samples.
    firsts = layout.replica[ranks] // sizes * sizes
    runs = sorted({run for run in zip(bounds[firsts], bounds[firsts + sizes], strict=True) if run[0] < run[1]})
    if not 0 < len(runs) <= 8:
        return text
    shares = ", ".join(span(*run) for run in runs)
    return f"{text}, and it showed first on {name_ranks(ranks.tolist())}, with those at {shares}"


def _random_state(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def _set_random_state(states: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    if device.type == "cuda":
        torch.cuda.set_rng_state(states[1], device)
