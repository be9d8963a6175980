"""The run folder's event log. The coordinator is its only writer."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nonuniform.errors import InputError

Event = dict[str, Any]
EVENTS = "events.jsonl"
MOST_RANKS_IN_FULL = 1024
"""In a larger job, events that would list every rank are compact."""


def read_events(run_dir: Path, kind: str | None = None) -> Iterator[Event]:
    """The log's events, or those of one kind. A line torn by a crash is skipped."""
    mark = f'"{kind}"'.encode() if kind else b""
    with contextlib.suppress(FileNotFoundError), (run_dir / EVENTS).open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                if mark in line and kind in (None, (event := json.loads(line)).get("event")):
                    yield event


def expand_layout(event: Event) -> Event:
    """A `layout` event with `tp`, `batch` and `speeds` in full, also if it is compact."""
    if not event.get("compact"):
        return event
    dp, tp, absent = event["degrees"]["dp"], event["degrees"]["tp"], set(event["absent"])
    replicas = [[rank for rank in range(index * tp, (index + 1) * tp) if rank not in absent] for index in range(dp)]
    return event | {
        "tp": replicas,
        "batch": [size for count, size in event["batch_runs"] for _ in range(count)],
        "speeds": {str(rank): 1.0 for ranks in replicas for rank in ranks} | event["speeds"],
    }


class EventLog:
    """Holds events back until the run folder is known, which a user's script may say late."""

    def __init__(self, listener: Callable[[Event], None]) -> None:
        self._listener = listener
        self._early: list[Event] | None = []
        self._run_dir: Path | None = None
        self._descriptors: list[int] = []
        self._torn = self._failing = False

    def open(self, run_dir: Path | None) -> None:
        """Append to the log in `run_dir` from now on, starting with the events so far."""
        if run_dir is not None:
            try:
                self._descriptors.append(log := os.open(run_dir / EVENTS, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666))
                self._torn = os.pread(log, 1, max(os.fstat(log).st_size - 1, 0)) not in (b"", b"\n")
            except OSError as error:
                self.close()
                raise InputError(f"output: cannot write {run_dir / EVENTS}: {error.strerror}") from None
        self._run_dir, early, self._early = run_dir, self._early or [], None
        for event in early:
            self._write(event)

    def emit(self, event: str, **fields: Any) -> Event:
        record = {"event": event, "time": time.time(), **fields}
        if self._early is not None:
            self._early.append(record)
        else:
            self._write(record)
        self._listener(record)
        return record

    def has_earlier_steps(self) -> bool:
        return self._run_dir is not None and any(read_events(self._run_dir, "step"))

    def close(self) -> None:
        self._run_dir = None
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _write(self, record: Event) -> None:
        if self._run_dir is None:
            return
        line = b"\n" * self._torn + json.dumps(record).encode() + b"\n"
        try:
            self._torn, self._failing = os.write(self._descriptors[-1], line) < len(line), False
        except OSError as error:
            if not self._failing:
                print(f"warning: cannot write {self._run_dir / EVENTS}: {error.strerror}", file=sys.stderr)
            self._failing = True
