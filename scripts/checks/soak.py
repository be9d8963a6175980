"""Train tiny float64 jobs under seeded random faults, and check every step against one process.

    python scripts/checks/soak.py [--seeds 20] [--first 0] [--steps 70] [--kills 60] [--thaws 0] [--stand-in]

The seeds take the layouts in turn, and each draws its own options.
It needs the `test` extra, and uses the tests' reference.
"""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests" / "helpers"))

import harness
import hosts
import stand_in

from moe.training.launch import launch
from nonuniform.checkpoint.format import newest_checkpoint
from nonuniform.config.schema import Phase
from nonuniform.coordinator.operator import LiveJob
from nonuniform.coordinator.server import Outcome
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.fork_server import ForkServer
from nonuniform.metrics.events import Event

DEADLINE_SECONDS = 600
# Threads of a generation end in the background, and an allocator keeps some of what was freed.
ALLOWED_GROWTH = {"threads": 2, "descriptors": 4, "MB": 20}
# Those that cost a deadline are drawn less often.
ACTIONS = {"kill": 5, "kill_coordinator": 5, "device_error": 3, "nan": 3, "drain": 2, "slow": 1, "hang": 1}
ACTIONS |= {"stall": 0.4, "cut": 0.3}
LAYOUTS: list[dict[str, Any]] = [
    {"dp": 2, "tp": 2},
    {"dp": 2, "tp": 2, "pp": 2},
    {"dp": 4, "tp": 2, "fsdp": True},
    {"dp": 2, "tp": 4, "degrees": {"attention": 2, "vocabulary": 1}},
    {"dp": 2, "tp": 3},
    {"dp": 4, "tp": 1},
    {"dp": 3, "tp": 1, "pp": 2, "interleave": 2},
    {"dp": 3, "tp": 2},
    {"dp": 2, "tp": 1, "pp": 3, "fsdp": True},
    {"dp": 1, "tp": 4},
    {"dp": 2, "tp": 2, "pp": 2, "degrees": {"attention": 1, "mlp": 1}},
    {"dp": 3, "tp": 1, "fsdp": True, "state_copies": 1},
    {"dp": 2, "tp": 2, "pp": 2, "fsdp": True, "degrees": {"mlp": 1}},
]
"""The seeds take them in turn."""
CAUSES = {
    "kill": "killed by SIGKILL|its connection closed$",
    "hang": "no heartbeat|it did not return to the new coordinator",
    "stall": "no progress",
    "device_error": "its device failed",
    "cut": "its data links are down",
    "nan": "it has produced wrong numbers again",
    "corrupt": "it has produced wrong numbers again",
}
"""The causes for which a worker may be evicted once a fault of each kind has hit it."""


class Result(NamedTuple):
    faults: Counter[str]
    rollbacks: int
    relaunches: int
    lending: int
    """The layouts in which tokens were lent."""
    compared: int
    """The processes that saw enough steps with all ranks for their growth to be judged."""
    growth: dict[str, float]
    """The most that any process grew, between the first and the last of its steps with all ranks at work."""


def draw_options(seed: int, steps: int) -> list[str]:
    draw = random.Random(seed)
    layout = LAYOUTS[seed % len(LAYOUTS)]
    dp, tp = layout["dp"], layout["tp"]
    verified = seed % 4 == 1  # A wrong gradient is found only in a step that is verified.
    options = {f"parallel.{key}": value for key, value in layout.items()} | {
        "parallel.ep": draw.choice([tp, dp * tp]),
        "parallel.shard_optimizer": draw.random() < 0.5 and "fsdp" not in layout,
        "parallel.lend_tokens": draw.choices([True, "auto", False], [4, 1, 1])[0],
        "model.tie_word_embeddings": draw.random() < 0.4,
        "train.micro_batch": draw.choice([1, 2] if "pp" in layout else [2, 4]),
        "migration.overlap": draw.random() < 0.8,
        "migration.budget_mb": draw.choice([0.03, 1024]),
        "migration.rebalance_every": draw.choice([0, 5]),
        "train.steps": steps,
        "train.schedule": "constant",
        "train.lr": 1e-3,
        "train.elastic_batch": draw.random() < 0.3,
        "train.recompute": draw.random() < 0.3,
        "validation": {"every": draw.choice([0, 7]), "samples": 5},
        "checkpoint.every": 4,
        "resilience": {"heartbeat_seconds": 2, "progress_seconds": 3, "straggler_steps": 3},
        "resilience.storage_seconds": 6,
        "resilience.startup_seconds": 20,  # A rank that is stuck in its first step gets this long.
        "resilience.verify_every": int(verified),
        "random_faults": {
            "seed": seed,
            "mean_steps_between": 1.2,
            "repair_steps": 3,
            "until_step": steps - 8,
            "actions": ACTIONS | ({"corrupt": 4} if verified else {}),
            "phases": [phase for phase in get_args(Phase) for _ in range(1 if phase == "recovery" else 2)],
            "most_at_once": 2,
        },
    }
    return [f"{key}={json.dumps(value)}" for key, value in options.items()]


class Usage:
    """Threads, descriptors and memory of each of the job's processes, at each step with all ranks."""

    def __init__(self) -> None:
        self._processes: dict[int | str, psutil.Process] = {"agent": psutil.Process()}
        self._series: dict[int, list[tuple[float, ...]]] = defaultdict(list)
        self._world = self.compared = 0

    def __call__(self, event: Event) -> None:
        if event["event"] == "start":
            self._world = event["world"]
        with contextlib.suppress(psutil.NoSuchProcess):
            if event["event"] in ("worker", "coordinator"):
                self._processes[event.get("rank", "coordinator")] = psutil.Process(event["pid"])
            elif event["event"] == "step" and len(event["cpu_seconds"]) == self._world:
                for process in self._processes.values():
                    now = (process.num_threads(), process.num_fds(), process.memory_info().rss / 1e6)
                    self._series[process.pid].append(now)

    def growth(self) -> dict[str, float]:
        """A leak raises the least that a process ever uses. It takes many generations to tell one from a plateau:
        the first steps start lazy threads, and an aborted step's connections may stay until the next regrouping.
        """
        thirds = [np.array_split(np.array(series), 3) for series in self._series.values() if len(series) >= 45]
        self.compared = len(thirds)
        grown = [last.min(axis=0) - first.max(axis=0) for first, _, last in thirds]
        return dict(zip(ALLOWED_GROWTH, np.max([np.zeros(3), *grown], axis=0).tolist(), strict=True))


def check_blame(events: list[Event]) -> None:
    """Raises if a worker was evicted or named for anything but a fault that had hit it."""
    hits: dict[int, set[str]] = defaultdict(set)
    for event in events:
        if event["event"] == "worker":
            hits[event["rank"]].clear()
        elif event["event"] == "fault" and event["action"] in CAUSES:
            hits[event["rank"]].add(event["action"])
        elif event["event"] == "failure":
            causes = (CAUSES[action] for action in hits[event["rank"]])
            assert any(re.match(cause, event["cause"]) for cause in causes), f"a healthy rank was evicted: {event}"
        elif event["event"] == "corruption" and event["rank"] is not None:
            assert hits[event["rank"]] & {"nan", "corrupt"}, f"a healthy rank was named: {event}"


def had_to_end(outcome: Outcome, faults: list[Event]) -> bool:
    """Faults that wait for a rare phase fire together. They can take, drain or spoil every rank, or hit a redo too."""
    if (redone := re.match(r"step (\d+) has .* also when it was redone", outcome.message)) is not None:
        return sum(fault["action"] == "nan" and fault["step"] == int(redone[1]) for fault in faults) >= 2
    if (last := re.match(r"the job cannot go on without rank (\d+), but it has produced", outcome.message)) is not None:
        return sum(fault["action"] in ("nan", "corrupt") and fault["rank"] == int(last[1]) for fault in faults) >= 2
    return outcome.status == "stopped" or outcome.message.startswith("no rank is left; the last")


def soak(fork_server: ForkServer, folder: Path, options: list[str], steps: int) -> Result:
    """Raises if the job fails, takes a wrong step, leaves a process behind or grows."""
    if stand_in.is_on():
        (records := folder / "stand-in").mkdir()
        os.environ.update(stand_in.environment(records))
    # One clean step first, so that there is a checkpoint to roll back to.
    harness.train(fork_server, folder, *options, "train.steps=1", "random_faults=null", "faults=null")
    run, usage = harness.Run(harness.configure(folder, *options)), Usage()
    while (outcome := launch(run.setup, Cluster(), usage, fork_server)).status != "done":
        assert had_to_end(outcome, run.events("fault")), outcome.message
        if newest_checkpoint(folder, checksums=False)[1].progress.step == steps:
            break
    run.assert_exact()
    assert not stand_in.is_on() or stand_in.check(records)
    assert not harness.alive(event["pid"] for event in run.events("worker"))
    faults = Counter(event["action"] for event in run.events("fault"))
    check_blame(run.events())
    growth = usage.growth()
    assert all(growth[key] <= most for key, most in ALLOWED_GROWTH.items()), growth
    lending = sum(bool(event["lent"]) for event in run.events("layout"))
    return Result(faults, len(run.events("rollback")), len(run.events("start")) - 2, lending, usage.compared, growth)


def endure(fork_server: ForkServer, folder: Path, kills: int) -> Result:
    """Random faults leave no worker alive for long. Here rank 0 outlives many generations, so a leak would show."""
    steps, phases = 20 + 8 * kills, ("backward", "forward", "sync", "commit", "dispatch")
    faults = [harness.fault(10 + 8 * n, 1 + n % 3, phase=phases[n % len(phases)]) for n in range(kills)]
    options = [f"train.steps={steps}", "train.lr=1e-4", "train.schedule=constant", f"resilience.max_restarts={kills}"]
    result = soak(fork_server, folder, [*options, f"faults={json.dumps(faults)}"], steps)
    assert result.faults == {"kill": kills} and result.compared >= 2, result
    return result


def thaw(folder: Path, cycles: int) -> None:
    """Freeze a rank and its agent until the rank is evicted, and wake both, so that it ends by itself."""
    options = ["train.steps=10000000", "train.schedule=constant", "train.lr=1e-6", "resilience.heartbeat_seconds=2"]
    options.append(f"resilience.max_restarts={cycles}")
    run = harness.Run(harness.configure(folder, *options, hosts=2))
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(harness.started("store", "--port", 0))
        address = harness.wait_for(lambda: re.search(r"127\.0\.0\.1:\d+", store.log()))[0]
        arguments = ["train", *harness.words(folder, *options, f"resilience.store={address}")]
        agents = [stack.enter_context(hosts.on_host(index, *arguments, hosts=2)) for index in range(2)]
        run.wait_for_steps()
        job = LiveJob.find(folder)

        def await_rank_2(status: str) -> int:
            """Returns its process, once it has had that status for two steps."""
            harness.wait_for(lambda: job.status()["ranks"][2]["status"] == status)
            step = job.status()["step"]
            harness.wait_for(lambda: job.status()["step"] >= step + 2)
            return job.status()["ranks"][2]["pid"]

        for _ in range(cycles):
            sleeper = await_rank_2("member")
            for pid in (agents[1].pid, sleeper):
                os.kill(pid, signal.SIGSTOP)
            await_rank_2("starting")
            os.kill(sleeper, signal.SIGCONT)
            harness.wait_for(lambda sleeper=sleeper: not harness.alive([sleeper]))
            agents[1].send_signal(signal.SIGCONT)
        await_rank_2("member")
        assert [event["rank"] for event in run.events("failure")] == [2] * cycles, agents[1].log()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--steps", type=int, default=70)
    parser.add_argument("--kills", type=int, default=60, help="that one worker must outlive, after the seeds")
    parser.add_argument("--thaws", type=int, default=0, help="of a frozen rank and its agent, at the end")
    parser.add_argument("--stand-in", action="store_true", help="over the tests' stand-in for NCCL, not gloo")
    args, results, failed = parser.parse_args(), [], []
    if args.stand_in:
        os.environ.update(stand_in.environment(""))  # Each run names its own folder.

    def hung(*_: object) -> None:
        raise SystemExit(f"the run in {folder} hung")

    signal.signal(signal.SIGALRM, hung)
    with ForkServer(["moe.training.trainer", "stand_in"]) as fork_server:
        for seed in range(args.first, args.first + args.seeds):
            folder = Path(tempfile.mkdtemp(prefix=f"soak-{seed}-"))
            signal.alarm(DEADLINE_SECONDS)
            try:
                results.append(result := soak(fork_server, folder, draw_options(seed, args.steps), args.steps))
            except AssertionError as error:
                failed.append(seed)
                print(f"seed {seed} FAILED, in {folder}: {error!r}", flush=True)
                continue
            print(
                f"seed {seed}: {dict(result.faults)}, {result.rollbacks} rollbacks, {result.relaunches} relaunches, "
                f"{result.lending} layouts with loans",
                flush=True,
            )
            shutil.rmtree(folder)
        if args.kills:
            folder = Path(tempfile.mkdtemp(prefix="soak-"))
            signal.alarm(DEADLINE_SECONDS + 10 * args.kills)
            endured = endure(fork_server, folder, args.kills)
            print(f"most growth of {endured.compared} processes that outlived {args.kills} kills: {endured.growth}")
            shutil.rmtree(folder)
    if args.thaws:
        folder = Path(tempfile.mkdtemp(prefix="soak-"))
        signal.alarm(DEADLINE_SECONDS + 20 * args.thaws)
        thaw(folder, args.thaws)
        print(f"{args.thaws} thaws evicted no other rank")
        shutil.rmtree(folder)
    faults = sum((result.faults for result in results), Counter[str]())
    rejoins, rollbacks = faults.pop("rejoin", 0), sum(result.rollbacks for result in results)
    del faults["slow"]  # The end of a slowdown is logged as one too, and would count as a fault.
    print(
        f"{len(results)} seeds exact: {faults.total()} faults {dict(faults)}, {rejoins} rejoins, {rollbacks} rollbacks"
    )
    sys.exit(f"failed seeds: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
