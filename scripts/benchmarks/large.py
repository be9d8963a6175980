"""Planning for jobs of thousands of ranks. No rank is started."""

import os
import subprocess
import sys
import time

import numpy as np
import torch

from benchmarks.bench import ROOT, Bench, spread
from moe.placement.describe import describe_experts
from moe.training.config import Config
from moe.training.recipe import language_model
from nonuniform.checkpoint.format import Progress
from nonuniform.config.loader import read_config
from nonuniform.config.schema import parse
from nonuniform.partition.encoding import decode
from nonuniform.partition.plan import Plan, next_plan
from nonuniform.partition.planner import Planner, Target
from nonuniform.partition.splits import replica_speeds, split_batch
from nonuniform.runtime.describe import describe_layout
from nonuniform.runtime.rebalancer import encode_target
from nonuniform.runtime.recovery import encode_view
from nonuniform.state.model import find_shards, unit_set

QWEN = ROOT / "configs/qwen3_30b_a3b.yaml"


def planning(bench: Bench) -> None:
    """Qwen3-30B-A3B at TP 8: `nonuniform plan --failed` for 8,192 ranks, and replanning for 32,768"""
    for options in ([], ["parallel.ep=64"], ["parallel.shard_optimizer=true"]):
        seconds, peaks = zip(*(_plan_command(options) for _ in range(bench.rounds)), strict=True)
        print(f"  plan --failed 3 {' '.join(options)}: {spread(seconds, '.1f')} s, {max(peaks) / 1e6:.0f} MB at most")
    print("  replanning at 32,768 ranks:")
    _replan("one failure", [3], bench.rounds)
    _replan("one failure, with measured loads", [3], bench.rounds, measured=True)
    _replan("one failure, EP 64", [3], bench.rounds, "parallel.ep=64")
    _replan("one failure, sharded optimizer", [3], bench.rounds, "parallel.shard_optimizer=true")
    _replan("131 failures at once", np.random.default_rng(0).choice(32_768, 131, replace=False), bench.rounds)


def _plan_command(options: list[str]) -> tuple[float, int]:
    """The command's seconds, and its peak resident bytes."""
    start = time.perf_counter()
    words = [sys.executable, "-m", "moe.cli", "plan", QWEN, "parallel.dp=1024", *options, "--failed", "3"]
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def _replan(label: str, failed: list[int], rounds: int, *options: str, measured: bool = False) -> None:
    """Time what the leader does between two generations' first steps: the target, its message, and the next plan."""
    config = parse(Config, read_config(QWEN, ["parallel.dp=4096", "train.global_batch=32768", *options]))
    with torch.device("meta"):
        shards = find_shards(language_model(config, 2))
    layout = config.parallel.layout(hosts=4096)
    planner = Planner(layout, [unit_set(shard, 2) for shard in shards], config.parallel.shard_optimizer)
    random, ones = np.random.default_rng(0), np.ones(layout.world)
    loads = {shard.name: random.lognormal(10, 0.5, shard.count) for shard in shards if shard.load and measured}
    healthy = Plan.settled(planner, planner.target(ones, None, loads, thorough=True))
    alive = ~np.isin(np.arange(layout.world), failed)
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        left = healthy.only(alive)
        message = encode_target(planner, planner.target(1.0 * alive, left.computing, loads), ones, loads)
        (placements,), arrays = decode(planner, message)
        plan = next_plan(planner, left, Target(arrays["speeds"], placements), config.migration.budget_mb * 1e6)
        assert plan.digest != healthy.digest
        seconds.append(time.perf_counter() - start)
    batch = split_batch(config.train.global_batch, replica_speeds(layout, plan.speeds))
    event = describe_layout(planner, plan, batch) | describe_experts(planner, plan, batch, loads)
    sizes = len(message), len(encode_view(planner, plan, Progress(), False)), len(str(event))
    print(f"    {label}: {spread(seconds, '.2f')} s; kB of target, plan and event: {[round(n / 1e3) for n in sizes]}")
