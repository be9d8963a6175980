"""The coordinator's side of a checkpoint: it collects the writers' reports and writes the manifest last."""

import asyncio
import shutil
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from nonuniform.checkpoint.format import DamagedCheckpointError, FileRecord, Manifest, prune, publish, read_manifest
from nonuniform.config.schema import Settings
from nonuniform.message import Message
from nonuniform.metrics.events import EventLog


class Written(Message):
    """A rank has written its part of a checkpoint to the folder `staging`, or has none."""

    staging: str
    folder: str
    step: int
    generation: int
    periodic: bool
    """Whether it is one of the run's own series."""
    writers: list[tuple[int, int]]
    """The ranks that the checkpoint waits for, as ranges."""
    manifest: dict[str, Any] | None
    """From the first of them."""
    files: dict[str, dict[str, Any]]
    error: str | None = None


class Verdict(Message):
    """How an attempt at a checkpoint has ended. `retry` means that a writer was lost."""

    staging: str
    verdict: Literal["saved", "failed", "retry"]
    error: str | None


@dataclass
class _Attempt:
    request: Written
    awaited: set[int]
    """The writers that have not reported."""
    live: list[int]
    """A stack with those of them that may still report, among others."""
    manifest: Manifest | None = None
    files: dict[str, FileRecord] = field(default_factory=dict)
    error: str | None = None


class CheckpointCommitter:
    """Ends every attempt with one `Verdict` for all ranks."""

    def __init__(
        self, settings: Settings, log: EventLog, alive: Callable[[int, int], bool], announce: Callable[[Verdict], None]
    ) -> None:
        self._settings, self._log, self._alive, self._announce = settings, log, alive, announce
        self._attempts: dict[str, _Attempt] = {}
        self._concluded: deque[str] = deque(maxlen=64)
        self._disk = ThreadPoolExecutor(1, "nonuniform.checkpoints")
        self._publishing: set[asyncio.Task[None]] = set()
        self.newest: int | None = None
        """The step of the run's newest checkpoint."""
        self._owed = False
        self.on_verdict: Callable[[Written, Verdict], None] = lambda request, verdict: None

    def due(self, step: int) -> bool:
        """Whether a checkpoint should start now that `step` has committed."""
        every, owed, self._owed = self._settings.checkpoint.every, self._owed, False
        return self._settings.output is not None and (owed or (every > 0 and step % every == 0))

    def report(self, rank: int, message: Written) -> None:
        if (staging := message.staging) in self._concluded:
            return
        if staging not in self._attempts:
            writers = [writer for ends in message.writers for writer in range(*ends)]
            self._attempts[staging] = _Attempt(message, set(writers), writers)
        attempt = self._attempts[staging]
        attempt.awaited.discard(rank)
        attempt.files |= {name: FileRecord(**record) for name, record in message.files.items()}
        attempt.error = attempt.error or message.error
        if message.manifest is not None:
            attempt.manifest = Manifest(**message.manifest)
        self.review()

    def recall(self, verdict: Verdict) -> None:
        """Repeat an earlier coordinator's verdict, which some ranks may have missed."""
        if verdict.staging not in self._concluded:
            self._concluded.append(verdict.staging)
            self._announce(verdict)

    def review(self) -> None:
        """Conclude the attempts whose writers have all reported or gone."""
        for staging, attempt in list(self._attempts.items()):
            live, generation = attempt.live, attempt.request.generation
            while live and not (live[-1] in attempt.awaited and self._alive(live[-1], generation)):
                live.pop()
            if not live:
                self._concluded.append(staging)
                task = asyncio.ensure_future(self._conclude(Path(staging), self._attempts.pop(staging)))
                self._publishing.add(task)
                task.add_done_callback(self._publishing.discard)

    def holding_up(self) -> set[int]:
        """The ranks that have yet to report on a checkpoint that a script asked for, and so waits for."""
        return {rank for attempt in self._attempts.values() if not attempt.request.periodic for rank in attempt.awaited}

    async def close(self) -> None:
        await asyncio.gather(*self._publishing)
        self._disk.shutdown()

    async def _conclude(self, staging: Path, attempt: _Attempt) -> None:
        step, folder = attempt.request.step, Path(attempt.request.folder)
        await asyncio.get_running_loop().run_in_executor(self._disk, self._settle_files, staging, folder, attempt)
        verdict: Literal["saved", "failed", "retry"]
        if attempt.awaited:
            verdict, self._owed = "retry", self._owed or attempt.request.periodic
        elif attempt.error is not None:
            verdict = "failed"
            self._log.emit("warning", message=f"the checkpoint of step {step} was not written: {attempt.error}")
        else:
            verdict, self.newest = "saved", step if attempt.request.periodic else self.newest
            self._log.emit("checkpoint", step=step, path=str(folder))
        self._announce(concluded := Verdict(str(staging), verdict, attempt.error))
        self.on_verdict(attempt.request, concluded)

    def _settle_files(self, staging: Path, folder: Path, attempt: _Attempt) -> None:
        if not attempt.awaited and attempt.error is None and attempt.manifest is not None:
            try:
                if staging.exists() or not _holds(folder, attempt.files):
                    for name in attempt.files:
                        (staging / name).stat()  # Missing if the hosts do not share this folder.
                    publish(staging, folder, attempt.manifest.model_copy(update={"files": attempt.files}))
                if attempt.request.periodic and self._settings.output is not None:
                    prune(self._settings.output, folder, self._settings.checkpoint.keep)
            except OSError as error:
                attempt.error = str(error)
        shutil.rmtree(staging, ignore_errors=True)


def _holds(folder: Path, files: dict[str, FileRecord]) -> bool:
    """Whether these files are published already, by a coordinator that died before it could say so."""
    try:
        return read_manifest(folder).files == files
    except DamagedCheckpointError:
        return False
