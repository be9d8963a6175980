"""The guess at a step's terms per token, and the repeat that corrects it. See `SideLosses`."""

from collections.abc import Hashable

from nonuniform.comm.side_losses import SideLosses
from nonuniform.runtime.manager import Manager
from nonuniform.runtime.step_planner import StepPlan
from nonuniform.runtime.totals import Totals

_MEND = "call step.expect(count, tokens) before the first backward, with the figures of the whole step"
_SLOW = f"steps are computed twice, since the share of tokens that count in the loss changes; {_MEND}"
_INEXACT = (
    "the routers' losses do not have their set strength, since the share of tokens that count in the loss changes, and "
    f"the loop does not repeat a step with the same count; {_MEND}"
)


class SideScale:
    """All members decide alike: from the totals, and from what they have seen together in this generation."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._measured: dict[Hashable, float] = {}
        """The terms per token of the batch that is being repeated."""
        self._said: set[str] = set()

    def guess(self, planned: StepPlan) -> SideLosses:
        progress, chunks = self._manager.progress, planned.plan.layout.chunks
        if (measured := self._measured.get(self._key(planned))) is not None:
            return SideLosses(measured, is_final=True, chunks=chunks)
        varies = progress.terms_per_token_vary and planned.sync is not None
        return SideLosses(progress.terms_per_token, varies=varies, chunks=chunks)

    def needs_repeat(self, planned: StepPlan, totals: Totals, repeatable: bool) -> bool:
        if totals.side.were_scaled_right(totals.count):
            return False
        if not repeatable or self._key(planned) in self._measured:
            self._warn_once(_INEXACT)
            return False
        self._measured = {self._key(planned): totals.side.terms_per_token(totals.count)}
        if self._manager.progress.terms_per_token_vary:
            self._warn_once(_SLOW)
        return True

    def commit(self, planned: StepPlan, totals: Totals) -> None:
        """A training step has committed. The next is guessed to be like it."""
        progress = self._manager.progress
        # The first masked step is always a surprise, also if the mask's share is constant.
        if self._key(planned) in self._measured and progress.terms_per_token != 1:
            progress.terms_per_token_vary = True
        self._measured = {}
        if totals.side.tokens:
            progress.terms_per_token = totals.side.terms_per_token(totals.count)

    def _key(self, planned: StepPlan) -> Hashable:
        return self._manager.generation.number, planned.number, planned.samples

    def _warn_once(self, message: str) -> None:
        if message not in self._said and self._manager.is_leader and self._manager.mesh.results_are_real():
            self._said.add(message)
            self._manager.warn(message)
