"""Imported by a fork server, this has each worker note its memory while it loads weights. It needs Linux."""

import json
import os
import re
from pathlib import Path

from nonuniform.state.model import ModelState, Source

LOG = "NONUNIFORM_LOADING_LOG"
_load = ModelState.load


def _status_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def _measured_load(state: ModelState, source: Source) -> None:
    Path("/proc/self/clear_refs").write_text("5")  # The kernel's peak of resident memory starts afresh.
    before = _status_bytes("VmRSS")
    _load(state, source)
    share = sum(rows.values.nbytes for _, tensor in state.tensors() for rows in tensor.fields.values())
    with open(os.environ[LOG], "a") as log:
        print(json.dumps({"before": before, "peak": _status_bytes("VmHWM"), "share": share}), file=log)


if LOG in os.environ:
    ModelState.load = _measured_load  # type: ignore[method-assign, assignment]
