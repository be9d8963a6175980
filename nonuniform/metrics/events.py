"""The run folder's event log. The coordinator is its only writer."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nonuniform.errors import InputError
from nonuniform.metrics.appender import Appender, warn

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
    degrees, absent = event["degrees"], set(event["absent"])
    size = degrees.get("pp", 1) * degrees["tp"]
    starts = range(0, degrees["dp"] * size, size)
    replicas = [[rank for rank in range(start, start + size) if rank not in absent] for start in starts]
    return event | {
        "tp": replicas,
        "batch": [size for count, size in event["batch_runs"] for _ in range(count)],
        "speeds": {str(rank): 1.0 for ranks in replicas for rank in ranks} | event["speeds"],
    }


class EventLog:
    """Holds events back until the run folder is known, which a user's script may say late.

    While the disk keeps up, an event is in the file when `emit` returns, so it outlives this process. Otherwise it
    waits in memory. Events that find that memory full are left out, and a `warning` in their place counts them.
    """

    def __init__(self, listener: Callable[[Event], None]) -> None:
        self._listener = listener
        self._early: list[Event] | None = []
        self._appender: Appender | None = None
        self._has_steps = False
        self._left_out = 0

    def open(self, run_dir: Path | None) -> None:
        """Append to the log in `run_dir` from now on, starting with the events so far."""
        self.close()
        if run_dir is not None:
            try:
                self._open_file(run_dir)
            except OSError as error:
                raise InputError(f"output: cannot write {run_dir / EVENTS}: {error.strerror}") from None
        early = self._early or []
        self._early = None
        for event in early:
            self._write(event)

    def emit(self, event: str, **fields: Any) -> Event:
        record = _record(event, **fields)
        if self._early is not None:
            self._early.append(record)
        else:
            self._write(record)
        self._listener(record)
        return record

    def has_earlier_steps(self) -> bool:
        """Whether the log has a `step` event. It does not touch the disk."""
        return self._has_steps

    def close(self) -> None:
        """Wait a bounded time for the events that are not written yet, and say on stderr if some never are."""
        if self._appender is None:
            return
        if self._left_out:
            warn(self._gap())
            self._appender.append(_line(_record("warning", message=self._gap())))
        self._appender.close()
        self._appender = None
        self._has_steps = False
        self._left_out = 0

    def _open_file(self, run_dir: Path) -> None:
        descriptor = os.open(run_dir / EVENTS, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            size = os.fstat(descriptor).st_size
            torn = size > 0 and os.pread(descriptor, 1, size - 1) != b"\n"
            self._has_steps = size > 0 and any(read_events(run_dir, "step"))
        except OSError:
            os.close(descriptor)
            raise
        self._appender = Appender(run_dir / EVENTS, descriptor)
        if torn:
            self._appender.append(b"\n")

    def _write(self, record: Event) -> None:
        if self._appender is None:
            return
        self._has_steps |= record["event"] == "step"
        lines = _line(record)
        if self._left_out:
            lines = _line(_record("warning", time=record["time"], message=self._gap())) + lines
        if self._appender.append(lines):
            self._left_out = 0
        else:
            self._left_out += 1

    def _gap(self) -> str:
        return f"{self._left_out} events are missing from {EVENTS}: its disk took no lines until their memory was full"


def _record(event: str, **fields: Any) -> Event:
    return {"event": event, "time": time.time(), **fields}


def _line(record: Event) -> bytes:
    return json.dumps(record).encode() + b"\n"
