"""`nonuniform status`"""

import argparse
import json
from collections import deque
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from moe.cli.display import summarise_layout
from nonuniform.coordinator.operator import LiveJob, NotRunningError
from nonuniform.coordinator.protocol import Json
from nonuniform.metrics.events import expand_layout, read_events

_STATES = {"member": "training", "ready": "joining", "wanted": "awaited"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    try:
        status = {"running": True} | LiveJob.find(args.run_dir).status()
    except NotRunningError:
        last = deque(read_events(args.run_dir, "step"), maxlen=1)
        status = {"running": False, "step": last[0]["step"] if last else 0}
    if args.json:
        print(json.dumps(status))
    elif status["running"]:
        _show(status)
    else:
        print(f"no job is running in {args.run_dir}; the last committed step was {status['step']}")
    return 0


def _show(status: Json) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    last, layout, saved = status["last_step"], expand_layout(status["layout"]), status["checkpoint"]
    figures = f", loss {last['loss']:.4f}, {last['seconds']:.3f} s a step" if last else ""
    checkpoint = "no checkpoint yet" if saved is None else f"checkpoint at step {saved}"
    console.print(f"running: step {status['step']}{figures}; {checkpoint}", soft_wrap=True)
    if status["spares"]:
        console.print(f"spare hosts: {status['spares']}")
    if layout:
        console.print(f"layout: {summarise_layout(layout)}", soft_wrap=True)
    headings = ("rank", "state", "host", "pid", "speed", "restarts", "doing")
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
    for rank in status["ranks"]:
        state = _STATES.get(rank["status"], rank["status"])
        speed = layout.get("speeds", {}).get(str(rank["rank"]), 0)
        live = (rank["host"], rank["pid"], f"{speed:g}", rank["restarts"], rank["activity"])
        state = "draining" if rank["leaving"] and state == "training" else state
        table.add_row(str(rank["rank"]), state, *map(str, live if rank["pid"] and state != "empty" else ()))
    console.print(table)
