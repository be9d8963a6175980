"""Checking the state that a job holds, moves and saves, and what follows if that is damaged."""

from collections.abc import Callable
from pathlib import Path

from nonuniform.checkpoint.format import list_checkpoints
from nonuniform.checkpoint.save import Saver
from nonuniform.coordinator.protocol import Commit, Corrupted, Report, Vote
from nonuniform.errors import Interrupted, JobError
from nonuniform.runtime.blame import explain
from nonuniform.runtime.manager import Manager
from nonuniform.state.audit import Damage, find_damage, repair
from nonuniform.state.model import ModelState
from nonuniform.state.transfer import Transfer

_MOST_ROLLBACKS = 2
"""For damage that comes back before the job has got past it."""


class Auditor:
    """Odd copies are repaired from the majority. Where there is none, the job goes back to a checkpoint."""

    def __init__(
        self, manager: Manager, state: ModelState, saver: Saver, tell: Callable[[Corrupted], None], verifying: bool
    ) -> None:
        """In a job that is `verifying`, each checkpoint follows an audit."""
        self._manager, self._state, self._saver = manager, state, saver
        self._tell, self._verifying = tell, verifying
        self._unsaved: int | None = None
        """A step whose checkpoint has not begun, because a failure cut short the audit before it."""
        self._due: tuple[int, bool] | None = None
        self._passed: Commit | None = None
        """The reply to the last audit's vote."""
        self._rollbacks = self._furthest_damage = 0

    @property
    def owes_save(self) -> bool:
        """Whether this rank knows of a checkpoint that the next step should make up for, with `start_save`."""
        return self._unsaved == self._manager.progress.step or self._saver.met_damage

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

    def note_save(self, owed: bool) -> None:
        """The step that has just committed is due for a checkpoint, or makes up for one that was `owed`."""
        self._due = self._manager.generation.number, owed

    def start_due_save(self) -> None:
        """Begin the checkpoint that has been noted, if any. If the job has regrouped since, the next step owes it."""
        manager, due, self._due = self._manager, self._due, None
        if due is None:
            return
        generation, owed = due
        if generation != manager.generation.number or not manager.has_committed:
            self._unsaved = manager.progress.step
        elif owed or self._verifying:
            self.start_save()
        else:
            manager.start_save()

    def start_save(self) -> None:
        """Audit, and begin a checkpoint of the run's own series. After a failure, it leaves the rank to regroup."""
        self._unsaved = self._manager.progress.step
        try:
            self.audit()
        except Interrupted:
            return self._manager.abort()
        self._unsaved = None
        self._manager.start_save()

    def save(self, folder: Path | None, all_call: Callable[[], bool] = lambda: True) -> None:
        """Save to `folder`, or else to the run's own series if that lacks this step. Damaged state is mended first.

        That takes collectives, so it is left out unless `all_call` says that every member is in this call.
        """
        manager = self._manager
        if self._verifying and self._passed is not manager.reply and all_call():
            self.audit()
        if folder is None and (manager.output is None or manager.reply.saved):
            return
        try:
            manager.save(folder)
        except JobError:
            if not all_call() or self.audit():  # If it passes, the cause was not a copy that is not finite.
                raise
            manager.save(folder)

    def check_arrivals(self, transfer: Transfer) -> None:
        """Abort if state has changed on its way to this rank. Its sender still has it, and the redo sends it again."""
        if not (senders := transfer.garbled()):
            return
        manager, rank = self._manager, self._manager.mesh.rank
        if manager.mesh.results_are_real():
            # Either end may be at fault. But a newcomer has nothing that the job would lose with it.
            blamed = None if manager.plan.uses(rank) else rank
            what = f"state from rank {senders[0]} has arrived at rank {rank} with a wrong checksum"
            self._tell(Corrupted(blamed, manager.progress.step + 1, what))
        manager.generation.fail(f"rank {rank} has received state with a wrong checksum")
        raise Interrupted

    def _repair(self, damage: list[Damage], vote: Callable[[], None]) -> None:
        manager, mesh = self._manager, self._manager.mesh
        try:
            with mesh.excusing_junk():
                transfer = repair(self._state, manager.plan, mesh, damage)
                transfer.start()
                transfer.finish()
                self.check_arrivals(transfer)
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
