"""What a migration costs on a slow link."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.bench import MIXTRAL, ONE_GROUP, Bench, Measured, faults, spread
from nonuniform.runtime.events import Event

_IN_NAMESPACE = "BENCHMARK_HAS_OWN_NETWORK"
_JOB = [*MIXTRAL, ONE_GROUP, "model.hidden_size=128", "model.num_hidden_layers=8", "train.lr=1e-6"]
_JOB += ["parallel.bucket_mb=0.5"]  # The last bucket starts when backward ends, so a slow link wants small ones.


def _grow_back(bench: Bench, times: int, *overrides: str) -> Measured:
    """A rank leaves and returns, again and again. While it catches up, it has a core to copy with."""
    period, turns = 12, []
    for start in range(0, times * period, period):
        turns += [(start + 1, 1, "drain"), (start + 8, 1, "rejoin")]
    options = ["model.moe_intermediate_size=256", "train.micro_batch=16", "migration.rebalance_every=0"]
    options += [bench.random_tokens, f"train.steps={times * period}", faults(*turns)]
    return bench.train(*_JOB, *options, *overrides)


def _trade(bench: Bench, times: int, *overrides: str) -> Measured:
    """Two busy ranks swap experts. Those are few and wide, so that the tokens take little of the link."""
    period = 7
    options = ["model.num_experts=4", "model.moe_intermediate_size=2048", "train.global_batch=4"]
    options += [bench.random_tokens, f"migration.rebalance_every={period}", f"train.steps={period * (times + 1)}"]
    return bench.train(*_JOB, *options, *overrides, recipe="trading")


def migration(bench: Bench) -> None:
    """the time that growing back exposes on a slow link, overlapped against blocking"""
    _compare(bench, "migration", partial(_grow_back, bench), receivers=1)


def trade(bench: Bench) -> None:
    """the same for a swap of experts, where the copying takes its time from the computing cores"""
    _compare(bench, "trade", partial(_trade, bench), receivers=2)


def _compare(bench: Bench, name: str, run: Callable[..., Measured], receivers: int) -> None:
    if _IN_NAMESPACE not in os.environ:  # The link is slowed in a network namespace of our own.
        again = [sys.executable, "-m", "benchmarks", name, "--rounds", str(bench.rounds)]
        subprocess.run(["unshare", "--net", *again], env=os.environ | {_IN_NAMESPACE: "1"}, check=True)
        return
    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "9000"], check=True)
    free = run(1)
    (event,) = _arrivals(free)
    moved, step = event["bytes"], _usual(_seconds(free), event)
    _limit_link(moved / step)
    print(f"  {moved / 1e6:.0f} MB over a link of {moved / step / 1e6:.0f} MB/s: one step of {step:.2f} s", flush=True)

    blocking = [event["exposed_seconds"] for event in _arrivals(run(2, "migration.overlap=false"))]
    print(f"  blocking: training waits {spread(blocking, '.2f')} s", flush=True)
    for steps in (1, 2):
        overlapped = run(2 * bench.rounds, f"migration.budget_mb={1.04 * moved / steps / receivers / 1e6}")
        events = _arrivals(overlapped)
        print(f"  behind {max(event['last_step'] - event['first_step'] + 1 for event in events)} step(s), of that:")
        for measure, exposed in {
            "exposed_seconds": [event["exposed_seconds"] for event in events],
            "added time not computing": [_added(_idle_seconds(overlapped), event) for event in events],
            "added time": [_added(_seconds(overlapped), event) for event in events],
        }.items():
            print(f"    {measure}: {spread(exposed / np.median(blocking), '.0%')}", flush=True)


def _limit_link(bytes_a_second: float) -> None:
    """Both directions share the rate. Packets under 512 bytes go first, as they would in a host's fair queue."""
    rate, burst = f"{int(8 * bytes_a_second)}bit", "burst 128kb cburst 128kb"
    commands = [
        "qdisc add dev lo root handle 1: htb default 3",
        f"class add dev lo parent 1: classid 1:1 htb rate {rate} {burst} quantum 9000",
        f"class add dev lo parent 1:1 classid 1:2 htb rate 1mbit ceil {rate} {burst} quantum 9000 prio 0",
        f"class add dev lo parent 1:1 classid 1:3 htb rate 1mbit ceil {rate} {burst} quantum 9000 prio 1",
        "filter add dev lo parent 1: protocol ip u32 match u16 0 0xfe00 at 2 flowid 1:2",
    ]
    subprocess.run(["tc", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _seconds(run: Measured) -> dict[int, float]:
    """Wall time by step."""
    return dict(enumerate(run.step_seconds(first=2).tolist(), start=2))


def _idle_seconds(run: Measured) -> dict[int, float]:
    """The part of it in which the busiest training thread did not run. A drifting CPU does not change this."""
    return {
        step: seconds - max(sum(probe["phases"]) for probe in run.probes[step].values())
        for step, seconds in _seconds(run).items()
    }


def _usual(by_step: dict[int, float], migration: Event) -> float:
    """The median of the three steps before it."""
    return float(np.median([by_step[migration["first_step"] - back] for back in (1, 2, 3)]))


def _added(by_step: dict[int, float], migration: Event) -> float:
    """All that its steps took beyond the usual, which includes a newcomer's joining."""
    steps = range(migration["first_step"], migration["last_step"] + 1)
    return sum(by_step[step] - _usual(by_step, migration) for step in steps)


def _arrivals(run: Measured) -> list[Event]:
    """The migrations that are not a leaving rank's."""
    migrations, drains = run.events("migration"), run.events("left")
    return migrations[1::2] if drains else migrations
