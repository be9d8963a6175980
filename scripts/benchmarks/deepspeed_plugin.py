#!/usr/bin/env python3
"""Measure the DeepSpeed plug-in against stock DeepSpeed: step time, memory, and the stall after a kill.

    python scripts/benchmarks/deepspeed_plugin.py [--steps N] [--width N] [--tokens N]

Both sides run the model of train_deepspeed_moe.py (8 experts, ep_size=2, top-2) in the usual loop, from the same
launcher. They are alive together and take one step each in turn, so that a drift in the machine's speed hits both.
The gate has DeepSpeed's default capacity, so stock pads next to nothing. With more ranks than cores, read the CPU
seconds rather than the wall time.
"""

import argparse
import json
import os
import resource
import socket
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from nonuniform.coordinator.protocol import Launch
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.fork_server import ForkServer
from nonuniform.launcher.script import rendezvous
from nonuniform.metrics.events import Event

LENGTH, WARM_UP, KILLED_AT, PATIENCE = 128, 3, 3, 300


class Case(NamedTuple):
    ranks: int
    stage: int
    copies: int | None
    """Of each expert. None is stock, which has one in each expert group."""


RACES = [[Case(2, 0, copies) for copies in (None, 1, 2)]]
RACES += [[Case(4, stage, copies) for copies in (None, 2)] for stage in (0, 1, 2)]


def worker(case: Case, address: str | None, width: int, tokens: int) -> None:
    """Take a step whenever the socket at `address` says so. Without one, train through a kill."""
    import deepspeed
    import torch
    from train_deepspeed_moe import LanguageModel, batch_for, loss_fn

    from moe.integrations.deepspeed import initialize

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    warnings.simplefilter("ignore", FutureWarning)  # Stock ZeRO calls deprecated collectives.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    torch.manual_seed(0)
    model = LanguageModel(width, LENGTH, {"k": 2, "top2_2nd_expert_sampling": False})
    faults = [] if address else [{"step": KILLED_AT, "rank": 1, "action": "kill", "phase": "backward"}]
    config = {
        "train_micro_batch_size_per_gpu": tokens // LENGTH,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True, "fused": True}},
        # Stock's default buckets of 500M elements would cost it time and memory on a model this small.
        "zero_optimization": {"stage": case.stage, "reduce_bucket_size": 2**22, "allgather_bucket_size": 2**22},
        "nonuniform": {"parallel": {"expert_copies": case.copies}, "faults": faults},
    }
    engine, optimizer, _, _ = (initialize if case.copies else deepspeed.initialize)(model=model, config=config)
    if address is None:
        while engine.global_steps < KILLED_AT + 4:
            engine.train_batch(batch_for(engine.global_steps, engine.train_batch_size(), LENGTH), loss_fn)
        return

    def state_bytes() -> int:
        if case.copies:
            fields = (field for _, tensor in engine.job.state.tensors() for field in tensor.fields.items())
            return sum(rows.values.nbytes for name, rows in fields if name != "weight")
        state = [t for entry in getattr(optimizer, "optimizer", optimizer).state.values() for t in entry.values()]
        return sum(tensor.nbytes for tensor in state + getattr(optimizer, "single_partition_of_fp32_groups", []))

    with socket.socket(socket.AF_UNIX) as judge:
        judge.connect(address)
        while judge.recv(1):
            batch = batch_for(engine.global_steps, engine.train_batch_size(), LENGTH)
            wall, cpu = time.perf_counter(), time.process_time()
            engine.backward(loss_fn(engine, batch.chunk(case.ranks)[engine.global_rank].to(engine.device)))
            engine.step()
            peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
            if engine.device.type == "cuda":
                torch.cuda.synchronize()
                peak = torch.cuda.max_memory_allocated()
            figures = [time.perf_counter() - wall, time.process_time() - cpu, state_bytes(), peak]
            judge.sendall(json.dumps(figures).encode())


def run(fork_server: ForkServer, case: Case, address: str | None, args: argparse.Namespace) -> list[Event]:
    events: list[Event] = []
    words = [__file__, "--worker", json.dumps([case, address, args.width, args.tokens])]
    launch = Launch("nonuniform.launcher.script:run_script", words, case.ranks)
    if (outcome := run_job(launch, Cluster(), None, events.append, fork_server)).status != "done":
        print(f"{case}: {outcome.message}", file=sys.stderr)
    return events


def race(fork_servers: list[ForkServer], cases: list[Case], args: argparse.Namespace) -> dict[Case, list[list[float]]]:
    """For each case and step: wall seconds, CPU seconds over all ranks, and a rank's most state and peak bytes."""
    ranks: dict[Case, list[socket.socket]] = {}
    steps: dict[Case, list[list[float]]] = {case: [] for case in cases}
    with tempfile.TemporaryDirectory() as folder, rendezvous(Cluster()), ThreadPoolExecutor(3) as jobs:
        with ExitStack() as connections:
            for index, case in enumerate(cases):
                listener = connections.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(address := str(Path(folder, str(index))))
                listener.listen()
                jobs.submit(run, fork_servers[index], case, address, args)
                ranks[case] = [connections.enter_context(listener.accept()[0]) for _ in range(case.ranks)]
            for turn in range(WARM_UP + args.steps):
                for case in cases[:: -1 if turn % 2 else 1]:
                    for rank in ranks[case]:
                        rank.sendall(b".")
                    wall, cpu, state, peak = zip(*(json.loads(rank.recv(4096)) for rank in ranks[case]), strict=True)
                    steps[case].append([max(wall), sum(cpu), max(state), max(peak)])
        return {case: figures[WARM_UP:] for case, figures in steps.items()}


def spread(values: list[float], scale: float = 1.0, digits: int = 2) -> str:
    low, middle, high = (f"{value * scale:.{digits}f}" for value in statistics.quantiles(values, n=4))
    return f"{middle} ({low}-{high})"


def main(args: argparse.Namespace) -> None:
    steps: dict[Case, list[list[float]]] = {}
    load = os.getloadavg()[0]
    with ExitStack() as stack:
        fork_servers = [stack.enter_context(ForkServer(["moe.integrations.deepspeed"])) for _ in range(3)]
        socket.setdefaulttimeout(PATIENCE)
        for cases in RACES:
            steps |= race(fork_servers, cases, args)
        stalls = [run(fork_servers[0], Case(4, stage, 2), None, args) for stage in (0, 1, 2)]

    print(f"{os.cpu_count()} cores, load {load:.1f} at the start; median (quartiles) of {args.steps} steps\n")
    print("| Ranks | ZeRO | Engine | Step, ms | Against stock | CPU, ms | Against stock | Optimizer, MB | Peak, MB |")
    print("|---" * 9 + "|")
    for case, figures in steps.items():
        cells: list[Any] = [case.ranks, case.stage, f"ours, expert_copies={case.copies}" if case.copies else "stock"]
        for clock in (0, 1):
            ours, stock = ([step[clock] for step in steps[c]] for c in (case, case._replace(copies=None)))
            ratios = [a / b for a, b in zip(ours, stock, strict=True)]
            cells += [spread(ours, 1e3, 0), spread(ratios) if case.copies else ""]
        print("| " + " | ".join(map(str, [*cells, *(f"{size / 1e6:.0f}" for size in figures[-1][2:])])) + " |")

    print("\n| ZeRO | Kill to next commit, s | A step on the 3 survivors, s |\n|---|---|---|")
    for stage, events in enumerate(stalls):
        killed = next(event["time"] for event in events if event["event"] == "fault")
        after = [event for event in events if event["event"] == "step" and event["time"] > killed]
        step = (after[-1]["time"] - after[0]["time"]) / (len(after) - 1)
        print(f"| {stage} | {after[0]['time'] - killed:.2f} | {step:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=16, help="timed, on each side")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=1024, help="per rank and step")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.steps < 2 or arguments.width % 4 or arguments.width < 4 or arguments.tokens < LENGTH:
        parser.error(f"--steps must be at least 2, --width a multiple of 4, and --tokens at least {LENGTH}")
    if arguments.worker is None:
        main(arguments)
    else:
        worker(Case(*arguments.worker[0]), *arguments.worker[1:])
