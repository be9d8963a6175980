"""The transaction that checks the committed state, and what follows if that is damaged."""

from collections.abc import Callable

from nonuniform.checkpoint.format import list_checkpoints
from nonuniform.checkpoint.save import Saver
from nonuniform.coordinator.protocol import Commit, Report, Vote
from nonuniform.errors import Interrupted, JobError
from nonuniform.runtime.blame import explain
from nonuniform.runtime.manager import Manager
from nonuniform.state.audit import Damage, find_damage, repair
from nonuniform.state.model import ModelState

_MOST_ROLLBACKS = 2
"""For damage that comes back before the job has got past it."""


class Auditor:
    """Odd copies are repaired from the majority. Where there is none, the job goes back to a checkpoint."""

    def __init__(self, manager: Manager, state: ModelState, saver: Saver) -> None:
        self._manager, self._state, self._saver = manager, state, saver
        self._passed: Commit | None = None
        self._rollbacks = self._furthest_damage = 0

    @property
    def is_fresh(self) -> bool:
        """Whether the last transaction was an audit."""
        return self._passed is self._manager.reply and self._manager.has_committed

    def audit(self, if_sound: Report | None = None) -> bool:
        """Compare all copies, and vote. Returns whether they were sound, as they are now in any case.

        The vote is for `if_sound`, if they were. Raises `Interrupted` unless it commits, and after dropping the state.
        """
        manager, mesh, step = self._manager, self._manager.mesh, self._manager.progress.step
        mesh.world.check()
        with mesh.excusing_junk():
            damage = find_damage(self._state, manager.plan, mesh)
        report = Report("interlude", step) if damage or if_sound is None else if_sound

        def vote() -> None:
            manager.vote(Vote(manager.generation.number, digest=0), report)

        repairable = all(each.repairable for each in damage)
        if damage and repairable:
            self._repair(damage, vote)
        else:
            vote()
        findings = explain(damage)
        for rank, what in findings:
            manager.report_corruption(rank, step + 1, what)
        if not repairable:
            self._roll_back(findings[-1].what)
        if step >= self._furthest_damage:
            self._rollbacks = 0
        self._passed = manager.reply
        return not damage

    def _repair(self, damage: list[Damage], vote: Callable[[], None]) -> None:
        manager, mesh = self._manager, self._manager.mesh
        try:
            with mesh.excusing_junk():
                transfer = repair(self._state, manager.plan, mesh, damage)
                transfer.start()
                transfer.finish()
                if transfer.garbled():
                    raise Interrupted
            vote()
        except Interrupted:
            if any(mesh.rank in each.ranks for each in damage):
                manager.discard_state()  # It may have written junk, which must not pass for committed state.
            raise

    def _roll_back(self, what: str) -> None:
        manager = self._manager
        step, output = manager.progress.step, manager.output
        saved = self._saver.started or manager.progress.fallback or (output is not None and list_checkpoints(output))
        manager.discard_state()
        self._rollbacks, self._furthest_damage = self._rollbacks + 1, max(self._furthest_damage, step)
        if not saved:
            raise JobError(f"after step {step}, {what}; there is no checkpoint to go back to")
        if self._rollbacks > _MOST_ROLLBACKS:
            raise JobError(f"after step {step}, {what}; going back to a checkpoint has not helped")
        raise Interrupted
