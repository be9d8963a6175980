"""Appending lines to a file whose disk may be slow, stalled or full."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

MOST_WAITING_BYTES = 256 << 20
"""The memory for lines that the disk has not taken yet."""
WAIT_SECONDS = 0.25
"""The longest that `append` waits for its lines to be written."""
CLOSE_SECONDS = 45.0
"""The longest that `close` waits for the lines that are left."""
SLOW_SECONDS, SLOW_WRITES = 0.02, 3
"""After so many writes in a row that took so long, `append` does not wait until one is quick again."""

_RETRY_SECONDS = 0.05
_MOST_BYTES_A_WRITE = 1 << 20


class Appender:
    """Writes lines in order and once, on a thread of its own, which takes over `descriptor`."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path = path
        self._descriptor = descriptor
        self._changed = threading.Condition()
        self._waiting = bytearray()
        self._slow_writes = 0
        self._error: str | None = None
        """Why the last write failed, if it did."""
        self._closed = False
        self._thread = threading.Thread(target=self._write_until_closed, name="nonuniform.events", daemon=True)
        self._thread.start()

    def append(self, lines: bytes) -> bool:
        """Return once `lines` are written or, if the disk is not keeping up, queued. False if there is no room."""
        with self._changed:
            behind = bool(self._waiting)
            if behind and len(self._waiting) + len(lines) > MOST_WAITING_BYTES:
                return False
            self._waiting += lines
            self._changed.notify_all()
            if not behind and self._slow_writes < SLOW_WRITES:
                self._changed.wait_for(lambda: not self._waiting or self._error is not None, WAIT_SECONDS)
        return True

    def close(self) -> None:
        """Wait a bounded time for the lines that are left, and say on stderr if they are given up."""
        deadline = time.monotonic() + CLOSE_SECONDS
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, CLOSE_SECONDS)
            self._closed = True
            self._changed.notify_all()
            unwritten, cause = self._waiting.count(b"\n"), self._error or "its file system does not answer"
        if unwritten:
            warn(f"gave up on the last {unwritten} lines of {self._path} after {CLOSE_SECONDS:g} s: {cause}")
        # A network file system may send the lines, or refuse them, only when the file is closed.
        self._thread.join(max(deadline - time.monotonic(), 0))

    def _write_until_closed(self) -> None:
        while data := self._oldest():
            start = time.monotonic()
            try:
                written = os.write(self._descriptor, data)
            except OSError as error:
                self._note_failure(error)
                time.sleep(_RETRY_SECONDS)
            else:
                self._note_written(written, time.monotonic() - start)
        try:
            os.close(self._descriptor)
        except OSError as error:
            warn(f"cannot write {self._path}: {error.strerror}; its last lines may be missing")

    def _oldest(self) -> bytearray:
        """Many lines at once, so that a disk on which each write is slow still catches up. Empty once closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            return self._waiting[: 0 if self._closed else _MOST_BYTES_A_WRITE]

    def _note_written(self, count: int, seconds: float) -> None:
        with self._changed:
            del self._waiting[:count]
            self._slow_writes = self._slow_writes + 1 if seconds > SLOW_SECONDS else 0
            self._error = None
            self._changed.notify_all()

    def _note_failure(self, error: OSError) -> None:
        with self._changed:
            is_news = self._error is None
            self._error = error.strerror or repr(error)
            self._changed.notify_all()
        if is_news:
            warn(f"cannot write {self._path}: {error.strerror}; its lines wait in memory until that is mended")


def warn(message: str) -> None:
    """Print a warning, if stderr takes it: it may be on the same full disk."""
    with contextlib.suppress(OSError, ValueError):
        print(f"warning: {message}", file=sys.stderr)
