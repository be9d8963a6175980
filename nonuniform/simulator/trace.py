"""Reading a fault trace in InfiniteHBD's format."""

import json
from collections import defaultdict, deque
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter

from nonuniform.errors import InputError
from nonuniform.partition.layout import Floats, Ints
from nonuniform.simulator.json_file import read_json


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
    """A fault that never ends lasts to the end of the trace; one that never began was there at day 0."""
    expected = "a JSON list of objects with node_id, event_time (in days) and event_type"
    records = read_json(path, TypeAdapter(list[_Record]), "failures.trace", expected)
    days = max((record.event_time for record in records), default=0.0)
    if days < 1e-3:
        raise InputError(f"failures.trace: {path} covers no time; it must be {expected}")
    numbers: dict[str, int] = {}
    ongoing: dict[int, deque[tuple[str, float]]] = defaultdict(deque)
    faults = []
    for record in sorted(records, key=lambda record: (record.event_time, record.event_type == "fault_end")):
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
    faults += [(node, start, days) for node, rest in ongoing.items() for _, start in rest]
    nodes, starts, ends = np.array(faults).T
    return Trace(nodes.astype(np.int64), starts, ends, days)
