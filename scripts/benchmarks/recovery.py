"""What a change of layout costs while it happens."""

import sys
import time
from contextlib import ExitStack

import numpy as np

from benchmarks.bench import MIXTRAL, ROOT, Bench, faults, spread
from nonuniform.metrics.events import Event

_KILL = {"step": 4, "rank": 3, "action": "kill"}
_LEASE_SECONDS = 3


def stall(bench: Bench) -> None:
    """seconds from a kill or a freeze to the next commit, on the demo's model"""
    for action, heartbeat, allowance in (("kill", 10, 0.5), ("hang", 2, 2 + 1)):
        stalls, steps = [], []
        for index in range(2 * bench.rounds):
            phase = ("forward", "dispatch", "backward", "sync", "commit")[index % 5]
            fault = faults({"step": 10, "rank": 3 * index % 8, "action": action, "phase": phase})
            options = ["train.steps=13", f"resilience.heartbeat_seconds={heartbeat}", fault]
            run = bench.train(*options, config=ROOT / "configs/demo.yaml")
            fired = run.events("fault")[0]["time"]
            # A step that the rank had already voted for does not count.
            stalls.append(next(e["time"] for e in run.events("step") if len(e["cpu_seconds"]) == 7) - fired)
            steps.append(np.median(run.step_seconds()[:7]))
        limit = 2 * np.median(steps) + allowance
        print(f"  {action}: {spread(stalls)} s; a step takes {np.median(steps):.3f} s, so the limit is {limit:.2f} s")


def takeover(bench: Bench) -> None:
    """seconds from the coordinator's death, or its host's, to the next step that begins after it"""
    stalls = []
    for index in range(2 * bench.rounds):
        phase = ("commit", "backward")[index % 2]
        fault = faults({"step": 10, "rank": 3 * index % 8, "action": "kill_coordinator", "phase": phase})
        run = bench.train("train.steps=13", fault, config=ROOT / "configs/demo.yaml")
        stalls.append(_first_step_under_successor(run.log) - run.events("fault")[0]["time"])
    print(f"  one host: {spread(stalls)} s; a step takes {np.median(run.step_seconds()[:7]):.3f} s", flush=True)
    stalls = [_lose_host(bench, index) for index in range(2 * bench.rounds)]
    print(f"  two hosts and etcd, with a lease of {_LEASE_SECONDS} s: {spread(stalls)} s")


def _first_step_under_successor(log: list[Event]) -> float:
    """Its time. A step whose votes the successor found waiting does not count."""
    successor = max(index for index, event in enumerate(log) if event["event"] == "coordinator")
    regrouped = next(index for index, event in enumerate(log) if index > successor and event["event"] == "generation")
    return next(event["time"] for event in log[regrouped:] if event["event"] == "step")


def _lose_host(bench: Bench, index: int) -> float:
    sys.path.append(str(ROOT / "tests/helpers"))
    import harness
    import hosts
    from namespaces import Namespace

    (folder := bench.folder / f"takeover-{index}").mkdir()
    options = ["train.steps=1000000", f"resilience.heartbeat_seconds={_LEASE_SECONDS}"]
    run = harness.Run(harness.configure(folder / "run", *options, hosts=2))
    with ExitStack() as stack:
        enter = Namespace(stack).enter
        address = stack.enter_context(hosts.etcd(folder, prefix=enter)).address
        arguments = ["train", *harness.words(folder / "run", *options, f"resilience.etcd={address}")]
        first, _ = (stack.enter_context(hosts.on_host(host, *arguments, hosts=2, prefix=enter)) for host in range(2))
        run.wait_for_steps(20 + index)
        lost = time.time()
        hosts.lose_host(first)
        harness.wait_for(lambda: run.degrees()[-1] == [0, 2])
        run.wait_for_steps()
        return _first_step_under_successor(run.events()) - lost


def memory(bench: Bench) -> None:
    """a survivor's peak memory in recovery, and the sharded optimizer's memory"""
    options = [*MIXTRAL, "parallel={dp: 2, tp: 4}", "train.steps=8", faults({**_KILL, "phase": "backward"})]
    options += [bench.random_tokens, "migration.rebalance_every=0"]  # So that the later steps have the same layout.
    ratios = []
    for _ in range(bench.rounds):
        run = bench.train(*options, recipe="weighed")
        for rank in run.probes[8]:
            heap = run.series(lambda ranks, rank=rank: ranks[rank]["heap"], first=1)
            ratios.append(heap[3:5].max() / heap[5:].max())
    print(f"  peak in recovery over the peak of later steps: {spread(ratios)}, over all survivors")

    options = [*MIXTRAL, "parallel={dp: 4, tp: 1}", "train.global_batch=4", "train.steps=6", faults(_KILL)]
    runs = [bench.train(*options, f"parallel.shard_optimizer={sharded}") for sharded in (False, True)]
    whole, sharded = (max(probe["optimizer"] for probe in run.probes[2].values()) / 1e6 for run in runs)
    print(f"  optimizer state of the fullest of 4 ranks: {whole:.1f} MB, sharded {sharded:.1f} MB", end="")
    print(f" ({sharded / whole:.1%}); rollbacks after a kill: {len(runs[1].events('rollback'))}")


def many_ranks(bench: Bench) -> None:
    """a real job of 32 ranks through two kills: its exactness, and the communicators that it rebuilds"""
    sys.path.append(str(ROOT / "tests/helpers"))
    import harness  # It has the tiny float64 model, and the process that the job is compared with.

    phases = ("forward", "dispatch", "backward", "sync", "commit")
    for index in range(bench.rounds):
        kills = [harness.fault(3, 5, phase=phases[index % 5]), harness.fault(5, 18, phase=phases[(index + 2) % 5])]
        options = ["parallel={dp: 8, tp: 4, device: cpu}", "train.global_batch=29", "resilience.heartbeat_seconds=60"]
        run = harness.train(bench.fork_server, bench.folder / f"many-{index}", *options, faults=kills)
        run.assert_exact()
        assert len(run.events("failure")) == 2 and not run.events("rollback")
        first, *later = run.events("generation")
        rebuilt = [f"{event['built']} of {event['built'] + event['kept']}" for event in later if event["ranks"] >= 30]
        where = " and ".join(kill["phase"] for kill in kills)
        print(
            f"  kills in {where}: exact; {first['built']} communicators, rebuilt {', then '.join(rebuilt)}", flush=True
        )
