"""Reading a fault trace in InfiniteHBD's format."""

import json
import sys
from collections import defaultdict, deque
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter

from nonuniform.errors import InputError
from nonuniform.partition.layout import Floats, Ints
from nonuniform.simulator.json_file import read_json

_MOST_NAMED = 5


class _Record(BaseModel):
    node_id: str | int
    event_time: float = Field(ge=0, le=36_500)
    event_type: Literal["fault_start", "fault_end"]
    fault_type: object = None


class Trace(NamedTuple):
    """Fault i has node `nodes[i]` down from day `starts[i]` to day `ends[i]`."""

    nodes: Ints
    starts: Floats
    ends: Floats
    days: float


def read_trace(path: Path) -> Trace:
    """A fault that never ends lasts to the trace's end. One that never began was there at day 0, with a warning."""
    expected = "a JSON list of objects with node_id, event_time (in days) and event_type"
    records = read_json(path, TypeAdapter(list[_Record]), "failures.trace", expected)
    days = max((record.event_time for record in records), default=0.0)
    if days < 1e-3:
        raise InputError(f"failures.trace: {path} covers no time; it must be {expected}")
    numbers: dict[str, int] = {}
    ongoing: dict[int, deque[tuple[str, float]]] = defaultdict(deque)
    faults = []
    unmatched = []
    in_order = sorted(enumerate(records), key=lambda each: (each[1].event_time, each[1].event_type == "fault_end"))
    for index, record in in_order:
        node = numbers.setdefault(str(record.node_id), len(numbers))
        kind = json.dumps(record.fault_type, sort_keys=True)
        if record.event_type == "fault_start":
            ongoing[node].append((kind, record.event_time))
        elif ongoing[node]:
            ended = next((fault for fault in ongoing[node] if fault[0] == kind), ongoing[node][0])
            ongoing[node].remove(ended)
            faults.append((node, ended[1], record.event_time))
        else:
            faults.append((node, 0.0, record.event_time))
            unmatched.append(f"[{index}] (node_id {record.node_id!r}, day {record.event_time:g})")
    if unmatched:
        _warn_of_unmatched(path, tuple(unmatched))
    faults += [(node, start, days) for node, rest in ongoing.items() for _, start in rest]
    nodes, starts, ends = np.array(faults).T
    return Trace(nodes.astype(np.int64), starts, ends, days)


@cache  # A study reads its trace many times.
def _warn_of_unmatched(path: Path, events: tuple[str, ...]) -> None:
    more = f" and {len(events) - _MOST_NAMED} more" if len(events) > _MOST_NAMED else ""
    print(
        f"warning: failures.trace: {path}: no fault_start matches the fault_end at "
        f"{', '.join(events[:_MOST_NAMED])}{more}, so the node counts as down from day 0; "
        "correct the node_id, or add a fault_start at day 0",
        file=sys.stderr,
    )
