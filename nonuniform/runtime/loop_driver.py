"""Keeps the ranks of a user's script at the same line of it, whatever fails in between.

Unlike a loop over `Job.steps`, a script also evaluates, saves and runs collectives of its own, and it cannot be
unwound to the start of a step. So ranks regroup only inside calls that they all leave by the same commit, and
newcomers are let in only where a step begins.
"""

import contextlib
import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn, TypeVar

import torch

from nonuniform.comm.mesh import Mesh
from nonuniform.coordinator.client import Client
from nonuniform.coordinator.policy import Failure
from nonuniform.coordinator.protocol import Answer, Failed, Warn
from nonuniform.errors import InputError, Interrupted, JobError
from nonuniform.runtime.job import Job
from nonuniform.runtime.step import Step

T = TypeVar("T")
_HEADER_BYTES = 128
_END = "the end of the script"
_FINAL_FOLDERS = Path("runs")
_RANK_0_LOST = "rank 0 did not reach the end of the script, so any saving under `if rank == 0` there was NOT done"


class _Alone(Exception):
    """This rank's script has ended, and the others go on."""


@contextlib.contextmanager
def _lasting_tensors() -> Iterator[None]:
    """Weights that move or are restored during a script's `inference_mode` must still be able to train."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class LoopDriver:
    """Drives a `Job` made `by_invitation`. Every call names what it does, and the ranks compare the names.

    If ranks that started together differ, the job ends with an error. A newcomer that differs is evicted.
    """

    def __init__(self, job: Job) -> None:
        self.job, self._client = job, Client.current()
        assert self._client.generation is not None
        self.arriving = job.rank in self._client.generation.invited
        """True in a newcomer until its first step. Meanwhile the others wait in that step, and it acts alone."""
        self.is_open = False
        self.unwinding = False
        """Whether the caller can take `Interrupted`, because it will abandon the open step."""
        self.ended = False
        self._cut_short = False
        """Whether this rank's script was ended because the others' were."""
        self._final_folder = _FINAL_FOLDERS.resolve() / f"final-{self._client.run}"
        self._step: Step | None = None
        self._warned: set[str] = set()

    @property
    def step(self) -> Step | None:
        """The open step, unless it has been interrupted."""
        return None if self._step is None or self._step.mesh.broken else self._step

    def warn(self, message: str) -> None:
        self._client.send(Warn(message))

    def warn_once(self, message: str, leader_only: bool = False) -> None:
        """With `leader_only`, all ranks call it."""
        if message not in self._warned and (self.job.is_leader or not leader_only):
            self.warn(message)
        self._warned.add(message)

    def leave(self, reason: str) -> NoReturn:
        """Have this rank evicted, as a newcomer that cannot take its place."""
        self._client.give_up(reason, Failure.UNFIT)

    def invite(self) -> None:
        """Let in the ranks that are waiting. Call it before `open`; like any regrouping, it may roll back."""
        self.job.recover()
        while (reply := self.job.reply) is not None and reply.waiting:
            self.arriving = False
            self.job.transact(lambda mesh: self._compare(mesh, "a training step", {}), invite=True)
            self.job.recover()
        if reply is not None and reply.stop:
            self.arriving = False
            raise SystemExit(0)

    def open(self, same: Mapping[str, int], samples: int | None = None, repeatable: bool = True) -> None:
        """Begin a training step. `same` maps a complaint to a number on which all ranks must agree.

        It is `repeatable` if the caller opens it again, with the same batch, until it commits.
        """
        self.arriving = False
        try:
            self._compare(self.job.mesh, "a training step", same)
            self._step = self.job.begin(samples=samples, repeatable=repeatable)
        except Interrupted:
            # Not tried again: a peer may have got through, and be on its way to the end of the step.
            self.job.abort()
        self.is_open = True

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A part of the open step that a failure may cut short."""
        self.unwinding = True
        try:
            yield
        except Exception as error:
            if not self.excuses(error):
                raise
        finally:
            self.unwinding = False

    def excuses(self, error: Exception) -> bool:
        """Whether a failure has interrupted the open step, and so may have caused `error`."""
        return (step := self.step) is None or step.mesh.may_be_junk(error)

    def stands(self, what: str) -> bool:
        """Whether the open step has got to this point, which `what` names, on all ranks. All get the same answer."""
        return self.together(what, lambda mesh: self._step is not None and self._step.mesh is mesh)

    def commit(self) -> Step | None:
        """Close the open step. Either every survivor gets it back, committed or skipped, or none does.

        After None, call `invite` or `interlude` next.
        """
        step, self._step, self.is_open = self.step, None, False
        return step if step is not None and (step.commit() or step.skipped) else None

    def discard(self) -> None:
        """Close the open step, if there is one, without an update."""

        def finish_moves(_: Mesh) -> None:
            if (step := self.step) is not None:
                step.transfer.finish()

        if self.is_open:
            self.together("leaving a step unfinished", finish_moves)
            self._step, self.is_open = None, False

    def together(self, what: str, work: Callable[[Mesh], T]) -> T:
        """Run `work` on every rank, inside or between steps, and repeat it if a rank is lost. `what` names it."""

        def named(mesh: Mesh) -> T:
            self._compare(mesh, what, {})
            return work(mesh)

        with _lasting_tensors():
            return named(self.job.mesh) if self.unwinding else self.job.transact(named)

    @_lasting_tensors()
    def interlude(self, what: str, work: Callable[[Step], T], moving: bool = False) -> T:
        """Like `together`, between steps, for `work` that needs the model: lost units are back, weights current.

        If `moving`, the layout also goes on towards its target, as it does behind a step.
        """

        def attempt() -> T:
            self._compare(self.job.mesh, what, {})
            if (step := self.job.begin(training=False, samples=None if moving else 0)) is None:
                raise Interrupted
            with step.mesh.excusing_junk():
                result = work(step)
            if not step.commit():
                raise Interrupted
            return result

        return self.job.retry(attempt)

    def move(self) -> None:
        """Between steps, move as many weights as would move behind one."""
        self.arriving = False
        self.interlude("a training step or an evaluation", lambda _: None, moving=True)

    def end(self) -> None:
        """Wait for the other ranks' scripts to end, and write the last checkpoint."""
        if self.ended or self.arriving:
            return
        self.ended = True
        # Not booked as waiting for a peer, since one rank may have long work of its own to finish.
        with contextlib.suppress(_Alone), self.job.mesh.meter.doing("storage"):
            try:
                whole = self.together(_END, self._ran_to_end)
            except JobError as error:
                return self.warn(f"after the script had ended, {error}")
            try:
                self.job.conclude(self.job.completed, with_model=False)
            except JobError as error:  # `atexit` would only print it.
                self._client.ask(Failed("error", str(error)), Answer)  # The answer ends the process.
            self._leave_final_checkpoint(rank_0_ended=0 in whole)

    def _ran_to_end(self, mesh: Mesh) -> list[int]:
        """The ranks whose scripts have run to their last line."""
        cut_short = mesh.world.stack_flags([self._cut_short])[:, 0]
        return mesh.world.ranks[~cut_short].tolist()

    def _leave_final_checkpoint(self, rank_0_ended: bool) -> None:
        """Save the last step unless it is saved, as with `output`. Say what a lost rank 0 may have left undone."""
        job, lines = self.job, []

        def is_saved(mesh: Mesh) -> bool:
            return bool(mesh.world.stack_flags([job.checkpoint is not None]).all())

        try:
            if job.completed and not job.transact(is_saved):
                job.save(self._final_folder)
        except (JobError, InputError) as error:
            lines.append(f"the job has left no final checkpoint: {error}")
        if not rank_0_ended:
            lines.append(_RANK_0_LOST)
        if not rank_0_ended and (folder := job.checkpoint) is not None:
            lines.append(f"to get the final model, run: nonuniform export {shlex.quote(str(folder))} OUT_DIR")
        for line in lines if job.is_leader else ():
            self.warn(line)

    def _compare(self, mesh: Mesh, what: str, same: Mapping[str, int]) -> None:
        text = json.dumps([what[:64], *same.values()]).encode().ljust(_HEADER_BYTES)
        while len(set(headers := mesh.world.stack_bytes(text))) > 1:
            ranks, told = mesh.world.ranks.tolist(), [json.loads(header) for header in headers]
            assert self._client.generation is not None
            joined = [self._client.generation.invited.get(rank, 0) for rank in ranks]
            elders = [index for index, generation in enumerate(joined) if generation == min(joined)]
            eldest, own = elders[0], mesh.world.index
            dissent = next((index for index in elders if told[index] != told[eldest]), None)
            # Whoever stays in this loop waits in the next exchange, for the others to leave or to catch up.
            if what == _END and (dissent is not None or told[eldest][0] != _END):
                raise _Alone
            if dissent is not None:
                if all(told[index][0] != _END for index in elders):
                    raise InputError(_disagreement(ranks, told, eldest, dissent, list(same)))
            elif told[own] != told[eldest]:
                if told[eldest][0] == _END:
                    self._cut_short = True
                    raise SystemExit(0)  # A newcomer that counts its steps from 0 has more to go than the job.
                self.leave(_disagreement(ranks, told, eldest, own, list(same)))


def _disagreement(ranks: list[int], told: list[list[object]], one: int, other: int, complaints: list[str]) -> str:
    if told[one][0] != told[other][0] or len(told[one]) != len(told[other]):
        return (
            f"rank {ranks[one]} is at {told[one][0]} while rank {ranks[other]} is at {told[other][0]}; all ranks must "
            "make the same calls, and a rank that rejoins must take its place in the loop from the job's step"
        )
    # This rank may be at yet another call, and so not know what the two were comparing.
    differing = (c for c, a, b in zip(complaints, told[one][1:], told[other][1:], strict=False) if a != b)
    return f"ranks {ranks[one]} and {ranks[other]} {next(differing, 'disagree')}"
