"""What a migration costs on a slow link."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import NamedTuple

import numpy as np
from scipy.stats import sem

from benchmarks.bench import MIXTRAL, ONE_GROUP, Bench, Measured, faults, spread
from nonuniform.metrics.events import Event

_IN_NAMESPACE = "BENCHMARK_HAS_OWN_NETWORK"
_JOB = [*MIXTRAL, ONE_GROUP, "model.hidden_size=128", "model.num_hidden_layers=8", "train.lr=1e-6"]
_JOB += ["parallel.bucket_mb=0.5"]  # The last bucket starts when backward ends, so a slow link wants small ones.
_QUEUES = 128


class _Migration(NamedTuple):
    event: Event
    usual: float
    """The median wall time of the three steps before it."""
    added: float
    """All that its steps took beyond that."""


def _in_own_network(benchmark: Callable[[Bench], None]) -> Callable[[Bench], None]:
    """The link is slowed in a network namespace of our own."""

    @wraps(benchmark)
    def run(bench: Bench) -> None:
        if _IN_NAMESPACE in os.environ:
            subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "9000"], check=True)
            return benchmark(bench)
        again = [sys.executable, "-m", "benchmarks", benchmark.__name__, "--rounds", str(bench.rounds)]
        subprocess.run(["unshare", "--net", *again], env=os.environ | {_IN_NAMESPACE: "1"}, check=True)

    return run


@_in_own_network
def migration(bench: Bench) -> None:
    """the time that growing back exposes on a slow link, overlapped against blocking"""
    for sequences in (16, 48):
        batch = [f"train.global_batch={sequences}", f"train.micro_batch={sequences}"]
        _compare(bench, partial(_grow_back, bench, "probed", batch), receivers=1)


@_in_own_network
def migration_pinned(bench: Bench) -> None:
    """`migration`, with the copying and the kernel's TCP kept off the computing core"""
    batch = ["train.global_batch=48", "train.micro_batch=48"]
    _compare(bench, partial(_grow_back, bench, "pinned", batch), receivers=1)


@_in_own_network
def trade(bench: Bench) -> None:
    """the same for a swap of experts, where the copying takes its time from the computing cores"""
    _compare(bench, partial(_trade, bench, "trading", []), receivers=2)


@_in_own_network
def migration_device(bench: Bench) -> None:
    """`migration` on a simulated device, whose speed does not drift"""
    for tokens in (16, 48):
        batch = [f"data.seq_len={tokens}", "train.global_batch=1"]
        _compare(bench, partial(_grow_back, bench, "on_device", batch), receivers=1)


@_in_own_network
def trade_device(bench: Bench) -> None:
    """`trade` on a simulated device, which leaves the cores free to copy"""
    for tokens in (16, 48):
        batch = [f"data.seq_len={tokens}", "train.global_batch=2"]
        _compare(bench, partial(_trade, bench, "trading_on_device", batch), receivers=2)


def _grow_back(bench: Bench, recipe: str, batch: list[str], times: int, *overrides: str) -> list[_Migration]:
    """A rank is lost at the start, and returns. Its joining counts too. While it catches up, its core is free."""
    options = ["model.moe_intermediate_size=256", "migration.rebalance_every=0", "train.steps=6"]
    options += [bench.random_tokens, faults((1, 1, "kill"), (4, 1, "rejoin"))]
    runs = (bench.train(*_JOB, *options, *batch, *overrides, recipe=recipe) for _ in range(times))
    return [migration for run in runs for migration in _migrations(run, steps_after=0)]


def _trade(bench: Bench, recipe: str, batch: list[str], times: int, *overrides: str) -> list[_Migration]:
    """Two busy ranks swap experts. Those are few and wide, so that the tokens take little of the link."""
    period = 6
    options = ["model.num_experts=4", "model.moe_intermediate_size=2048", "train.global_batch=4"]
    options += [bench.random_tokens, f"migration.rebalance_every={period}", f"train.steps={period * (times + 1)}"]
    # The sources let go in the step after.
    return _migrations(bench.train(*_JOB, *options, *batch, *overrides, recipe=recipe), steps_after=1)


def _migrations(run: Measured, steps_after: int) -> list[_Migration]:
    seconds, found = dict(enumerate(run.step_seconds(first=2).tolist(), start=2)), []
    for event in run.events("migration"):
        first, last = event["first_step"], event["last_step"] + steps_after
        usual = float(np.median([seconds[first - back] for back in (1, 2, 3)]))
        found.append(_Migration(event, usual, sum(seconds[step] - usual for step in range(first, last + 1))))
    return found


def _compare(bench: Bench, run: Callable[..., list[_Migration]], receivers: int) -> None:
    free = run(2)
    moved, step = free[0].event["bytes"], float(np.mean([each.usual for each in free]))
    _limit_link(moved / step)
    print(f"  {moved / 1e6:.0f} MB over a link of {moved / step / 1e6:.0f} MB/s: one step of {step:.2f} s", flush=True)

    blocking = [each.event["exposed_seconds"] for each in run(2, "migration.overlap=false")]
    print(f"  blocking: training waits {spread(blocking, '.2f')} s", flush=True)
    for steps, times in ((1, 2), (2, 2 * bench.rounds)):
        overlapped = run(times, f"migration.budget_mb={1.04 * moved / steps / receivers / 1e6}")
        assert all(each.event["bytes"] == moved for each in overlapped), "a run ended before its migration did"
        print(f"  behind {steps} step(s) of {spread([each.usual for each in overlapped], '.2f')} s, of that:")
        for measure, exposed in {
            "exposed_seconds": [each.event["exposed_seconds"] for each in overlapped],
            "added time": [each.added for each in overlapped],
        }.items():
            shares = np.array(exposed) / np.median(blocking)
            mean = f"mean of {len(shares)}: {shares.mean():.0%}, standard error {sem(shares):.0%}"
            print(f"    {measure}: {spread(shares, '.0%')}; {mean}", flush=True)
    subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


def _limit_link(bytes_a_second: float) -> None:
    """Both directions share the rate. As in a host's fair queue, small packets go first and connections take turns."""
    rate, burst = f"{int(8 * bytes_a_second)}bit", "burst 128kb cburst 128kb"
    commands = [
        "qdisc add dev lo root handle 1: htb",
        f"class add dev lo parent 1: classid 1:1 htb rate {rate} {burst} quantum 9000",
    ]
    by_port = [f"ip sport {2 * queue} {2 * (_QUEUES - 1):#x}" for queue in range(_QUEUES)]
    for index, match in enumerate(["u16 0 0xfe00 at 2", *by_port]):
        name, share = f"1:{index + 2:x}", f"rate 8kbit burst 1 ceil {rate} cburst 128kb quantum 9000"
        commands += [
            f"class add dev lo parent 1:1 classid {name} htb {share} prio {min(index, 1)}",
            f"filter add dev lo parent 1: protocol ip prio 1 u32 match {match} flowid {name}",
        ]
    subprocess.run(["tc", "-batch", "-"], input="\n".join(commands), text=True, check=True)
