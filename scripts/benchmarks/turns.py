"""Jobs that run side by side and take turns, step by step, so that a drifting machine treats them alike."""

import contextlib
import json
import os
import select
import time
from pathlib import Path

import numpy as np

SIDES = 3
"""Our trainer, and the baseline with each of its two expert kernels."""
_PATIENCE_SECONDS = 120


class Turns:
    """One rank of job `side`. It hands its core to the same rank of the next job. Job 0 goes last."""

    def __init__(self, folder: Path, side: int, rank: int, sides: int = SIDES) -> None:
        self._own, self._next = (_pipe(folder / f"turn-{job}-{rank}") for job in (side, (side + 1) % sides))
        self._log, self._last = folder / f"seconds-{side}-{rank}.jsonl", side == 0
        self._began: float | None = None

    def end_step(self, loss: float, final: bool) -> None:
        """Call it after each step. The first step, which all jobs take at once, is not timed."""
        if self._began is not None:
            with self._log.open("a") as log:
                print(json.dumps([time.perf_counter() - self._began, loss]), file=log)
        if self._began is not None or self._last:
            os.write(self._next, b".")
        # After the final step the turn goes round once more, so that no job exits during another's step.
        if final and self._last:
            return
        if not select.select([self._own], [], [], _PATIENCE_SECONDS)[0]:
            raise TimeoutError("the other job did not finish its turn")
        os.read(self._own, 1)
        if final:
            os.write(self._next, b".")
        self._began = time.perf_counter()


def _pipe(path: Path) -> int:
    with contextlib.suppress(FileExistsError):
        os.mkfifo(path)
    return os.open(path, os.O_RDWR)


def read_turns(folder: Path, side: int) -> np.ndarray:
    """[2, steps]: the seconds and the loss of a job's timed steps, each a mean over its ranks."""
    logs = [list(map(json.loads, path.read_text().splitlines())) for path in folder.glob(f"seconds-{side}-*")]
    return np.mean(logs, axis=0).T
