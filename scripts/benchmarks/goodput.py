"""Committed tokens under a kill every 30 s: live recovery against restarts from checkpoints."""

import contextlib
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.bench import MIXTRAL, Bench, spread
from nonuniform.metrics.events import read_events

SECONDS, KILLS = 60, (15, 45)
OPTIONS = [*MIXTRAL, "parallel={dp: 2, tp: 1}", "train.steps=1000000"]
TRAIN = [sys.executable, "-m", "moe.cli", "train", *OPTIONS]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--max-restarts=99"]


def kept_steps(command: list[str], output: Path, victim: str | None) -> np.ndarray:
    """Steps kept in the `SECONDS` after the second commit, and what they are worth in the run's own usual seconds.

    The latter takes the machine's drift out. `victim` is a `worker`, or all that torchrun started.
    """
    process = psutil.Popen([*command, f"output={output}"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while len(steps := list(read_events(output, "step"))) < 2:
            if process.poll() is not None:
                raise SystemExit(f"{' '.join(command)} failed")
            time.sleep(0.1)
        start = steps[1]["time"]
        for index, moment in enumerate(KILLS if victim else ()):
            time.sleep(start + moment - time.time())
            workers = {event["rank"]: event["pid"] for event in read_events(output, "worker")}
            (psutil.Process(workers[index % 2]) if victim == "worker" else process.children()[0]).kill()
        time.sleep(start + SECONDS + 5 - time.time())
    finally:
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
    steps = list(read_events(output, "step"))
    shutil.rmtree(output)
    last = [event for event in steps if event["time"] <= start + SECONDS][-1]
    following = next((event for event in steps if event["time"] > last["time"]), last)
    kept = last["step"] - 2 + np.interp(start + SECONDS, [last["time"], following["time"]], [0, following is not last])
    return np.array([kept, kept * np.median(np.diff([event["time"] for event in steps]))])


def goodput(bench: Bench) -> None:
    """committed tokens with a kill every 30 s, against torchrun restarts"""
    output, train = bench.folder / "goodput", [*TRAIN, bench.random_tokens]
    sides = {"live recovery": ([*train, "resilience.max_restarts=99"], "worker")}
    # The baseline is this same trainer, with its background checkpoints, so only the way of recovering differs.
    for every in (2, 5):
        command = [*TORCHRUN, "--no-python", *train, f"checkpoint.every={every}"]
        sides[f"restarts, a checkpoint every {every} steps"] = (command, "all")
    shares = []
    for _ in range(bench.rounds):
        unbroken = kept_steps(train, output, None)
        shares.append([kept_steps(command, output, victim) / unbroken for command, victim in sides.values()])
    for name, (plain, steadied) in zip(sides, np.transpose(shares, (1, 2, 0)), strict=True):
        print(f"  {name}: {spread(plain, '.1%')} of the unbroken run; {spread(steadied, '.1%')} at equal step times")
