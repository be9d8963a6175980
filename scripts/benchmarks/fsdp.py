"""FSDP's speed against torch's `fully_shard`, its memory, and the cost of its plans."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.bench import MIXTRAL, Bench, spread
from benchmarks.turns import read_turns
from moe.training.config import Config
from moe.training.recipe import language_model
from nonuniform.config.loader import load_config
from nonuniform.config.schema import MAX_SHARDING_RANKS
from nonuniform.coordinator.protocol import Launch
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster
from nonuniform.partition.layout import Layout
from nonuniform.partition.plan import Plan, next_plan
from nonuniform.partition.planner import Planner
from nonuniform.partition.units import UnitSet
from nonuniform.state.model import find_shards, unit_set

_MANY_TOKENS = {"width": 256, "layers": 8, "seq_len": 256, "micro_batch": 4, "passes": 2}
_FEW_TOKENS = {"width": 512, "layers": 8, "seq_len": 64, "micro_batch": 1, "passes": 1}
_WARM_UP = 3
_STOCK = "import sys; from benchmarks.fsdp_ranks import stock; stock(sys.argv[1])"
_DEEP = [*MIXTRAL, "model.num_hidden_layers=12", "model.num_experts=4", "data.seq_len=8"]
"""With so few tokens that activations do not count."""


def fully_shard(bench: Bench) -> None:
    """seconds a step on 2 ranks with one copy, against torch's fully_shard"""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += ["--master-port=29520", "--no-python"]
    for sizes in (_MANY_TOKENS, _FEW_TOKENS):
        folder = Path(tempfile.mkdtemp(dir=bench.folder))
        request = json.dumps(sizes | {"folder": str(folder), "steps": 1 + _WARM_UP + 5 * bench.rounds})
        command = [*torchrun, sys.executable, "-c", _STOCK, request]
        baseline = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
        try:
            outcome = run_job(
                Launch("benchmarks.fsdp_ranks:ours", request, 2), Cluster(), None, None, bench.fork_server
            )
            if outcome.status != "done":
                raise SystemExit(outcome.message)
            baseline.wait(60)
        finally:
            baseline.terminate()
        (ours, losses), (stock, stock_losses) = (read_turns(folder, side)[:, _WARM_UP:] for side in (0, 1))
        print("  {layers} layers of width {width}, {passes} x {micro_batch} x {seq_len} tokens a rank:".format(**sizes))
        print(f"    ours {spread(ours)} s a step, stock {spread(stock)} s")
        used = (np.diff([np.loadtxt(folder / f"cpu-{side}-{rank}") for rank in (0, 1)]).mean(0) for side in (0, 1))
        print("    CPU seconds a rank: ours {}, stock {}".format(*(spread(each[_WARM_UP:]) for each in used)))
        apart = abs(losses - stock_losses).max()
        print(f"    speed-up {spread(stock / ours, '.2f')}; losses within {apart:.1e}", flush=True)


def fsdp_memory(bench: Bench) -> None:
    """a rank's heap peak at dp 8, against a quarter of the state plus two layers, and against the planner"""
    sets = _sets(_DEEP)
    sizes = {units.name: units.count * (units.bytes + units.gradient_bytes) for units in sets}
    whole, layer = sum(sizes.values()), sum(size for name, size in sizes.items() if name.startswith("layers.0."))
    print(f"  the unsharded state has {whole / 1e6:.1f} MB, and a layer's {layer / 1e6:.1f} MB")
    for copies in (2, 1):
        options = [f"parallel={{dp: 8, tp: 1, fsdp: true, state_copies: {copies}}}"]
        options += ["train.global_batch=8", "train.steps=3"]
        run = bench.train(*_DEEP, *options, recipe="weighed")
        peak = run.series(lambda ranks: max(probe["heap"] for probe in ranks.values()), first=1).max()
        planner = Planner(Layout.build(8, 1), sets, fsdp=True, state_copies=copies)
        planned, aim = planner.memory(planner.home).max(), whole * copies / 8 + 2 * layer
        print(f"  state_copies {copies}: the fullest heap has {peak / 1e6:.1f} MB")
        print(
            f"    {peak / aim - 1:+.1%} against its share plus two layers, {peak / planned - 1:+.1%} against the plan"
        )


def fsdp_planning(bench: Bench) -> None:
    """seconds for the plan after one failure, at FSDP's limit of ranks"""
    layout = Layout.build(MAX_SHARDING_RANKS // 8, 8)
    planner = Planner(layout, _sets([*MIXTRAL, "model.num_hidden_layers=48"]), fsdp=True)
    healthy, seconds = Plan.settled(planner, planner.target(np.ones(layout.world))), []
    for rank in range(bench.rounds):
        began, alive = time.process_time(), np.arange(layout.world) != rank
        left = healthy.only(alive)
        next_plan(planner, left, planner.target(alive * 1.0, left.computing), budget=1e9)
        seconds.append(time.process_time() - began)
    print(f"  {layout.world} ranks: {spread(seconds)} s")


def _sets(overrides: list[str]) -> list[UnitSet]:
    config = load_config(Config, None, [*overrides, "model.vocab_size=256", "train.dtype=float32"])
    return [unit_set(shard, 2) for shard in find_shards(language_model(config, 2))]
