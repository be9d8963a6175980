"""Telling how far the first pass over the data has come."""

import contextlib
import sys
import time
from datetime import timedelta

LINE_SECONDS = 5.0


class Progress:
    """A line on stderr every few seconds, so data that is read at once gets none."""

    def __init__(self, what: str, total_bytes: int) -> None:
        self._what = what
        self._total = total_bytes
        self._finished = 0
        self._started = time.monotonic()
        self._said_at = self._started

    def reach(self, position: int) -> None:
        """So many bytes of the current file have been read."""
        now = time.monotonic()
        done = self._finished + position
        if now - self._said_at < LINE_SECONDS or not 0 < done <= self._total:
            return
        self._said_at = now
        left = timedelta(seconds=round((now - self._started) * (self._total / done - 1)))
        line = f"{self._what}: {done / self._total:.0%} of {self._total / 1e6:,.0f} MB, {left} left"
        with contextlib.suppress(OSError):  # A closed pipe is no fault of the data.
            print(line, file=sys.stderr, flush=True)

    def finish_file(self, size: int) -> None:
        self._finished += size
