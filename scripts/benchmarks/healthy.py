"""What a job costs while nothing fails."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.bench import FINE_GRAINED, MIXTRAL, ONE_GROUP, Bench, busiest, spread
from benchmarks.turns import SIDES, read_turns
from moe.integrations.huggingface.config import write_sizes
from moe.training.config import Config
from moe.training.prepare import prepare
from nonuniform.config.loader import load_config

_WARM_UP = 12
"""Steps that neither side is judged by, in which heaps grow and our experts find their places."""
_STOCK = "import json, sys; from benchmarks.stock import train_rank; train_rank(json.loads(sys.argv[1]))"


def _start_stock(bench: Bench, overrides: list[str], side: int, grouped: bool) -> subprocess.Popen[bytes]:
    """Under plain torchrun, with nothing of ours in the process but the data."""
    setup = prepare(load_config(Config, None, [*overrides, f"output={bench.folder / 'stock'}"]))
    request = {"setup": setup.model_dump_json(), "turns": str(bench.folder), "side": side}
    request["autoep"] = {"use_grouped_mm": grouped}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={29500 + side}", "--no-python"]
    command = [*torchrun, sys.executable, "-c", _STOCK, json.dumps(request)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})


def _save_model(overrides: list[str], folder: Path) -> None:
    import transformers

    config = load_config(Config, None, overrides)
    sizes = write_sizes(config.model, {"use_cache": False}, config.data.seq_len, "float32")
    transformers.set_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).save_pretrained(folder)


def deepspeed(bench: Bench) -> None:
    """tokens a second on 2 ranks, against stock DeepSpeed AutoEP"""
    # A job spends its life with its experts placed by load, so ours does that early. It has the default spare slot.
    placed = ["migration.rebalance_every=2"]
    # Neither side has a balance loss, without which the usual rate collapses the router within ten steps.
    steady = "train.lr=1e-6"
    for name, model in (
        ("16 experts, top-2", [*MIXTRAL, steady, *placed]),
        ("64 experts, top-8", [*MIXTRAL, *FINE_GRAINED, steady, *placed]),
        ("16 experts, not placed by load", [*MIXTRAL, steady, "migration.rebalance_every=0"]),
        ("16 experts, a collapsing router", [*MIXTRAL, *placed]),
    ):
        shared = replace(bench, folder=Path(tempfile.mkdtemp(dir=bench.folder)))
        _save_model(model, shared.folder / "model")
        # The same weights, samples and loss on both sides, so that their routers are as lopsided as each other.
        options = [option for option in model if not option.startswith("model")]
        options += [f"model.pretrained={shared.folder / 'model'}", "router.aux_loss_coef=0", bench.random_tokens]
        options += [ONE_GROUP, f"train.steps={1 + _WARM_UP + 5 * bench.rounds}"]
        baselines = [_start_stock(shared, options, side, grouped) for side, grouped in ((1, True), (2, False))]
        try:
            shared.train(*options, recipe="taking_turns")
            for baseline in baselines:
                baseline.wait(60)
        finally:
            for baseline in baselines:
                baseline.terminate()
        (ours, losses), *others = (read_turns(shared.folder, side)[:, _WARM_UP:] for side in range(SIDES))
        stock, stock_losses = min(others, key=lambda figures: np.median(figures[0]))
        kernels = " and ".join(f"{np.median(seconds):.3f}" for seconds, _ in others)
        print(f"  {name}: ours {spread(ours)} s a step, stock {spread(stock)} s (grouped and looped: {kernels})")
        print(
            f"    speed-up {spread(stock / ours, '.2f')}; losses within {abs(losses - stock_losses).max():.1e}",
            flush=True,
        )


def supervision(bench: Bench) -> None:
    """the cost of heartbeats, commit and event log"""
    store: list[float] = []
    run = bench.train(
        *MIXTRAL,
        ONE_GROUP,
        "train.steps=22",
        on_event=lambda event: store.append(time.process_time()) if event["event"] == "step" else None,
    )
    parts = {
        # The last rank to vote waits for nothing but the commit.
        "the vote's round trip": run.series(lambda ranks: min(probe["vote"] for probe in ranks.values())),
        "a worker's heartbeat thread": run.series(lambda ranks: max(probe["heartbeats"] for probe in ranks.values())),
        "the coordinator's and agent's CPU": np.diff(store[1:]),
    }
    for name, seconds in parts.items():
        print(f"  {name}: {spread(seconds * 1e3, '.2f')} ms a step")
    print(f"  all three, as if none overlapped: {spread(sum(parts.values()) / run.step_seconds(), '.2%')} of a step")


def verification(bench: Bench) -> None:
    """the cost of `verify_every: 100`, from verified and ordinary steps of the same runs"""
    every = 5  # Often, so that a short run has many. A verified step costs the same however rare it is.
    options = [*MIXTRAL, bench.random_tokens, "train.lr=1e-6", "migration.rebalance_every=0", "train.steps=42"]
    for name, layout in (("two replicas", "parallel={dp: 2, tp: 1}"), ("one EP group", ONE_GROUP)):
        extra, ordinary = [], []
        for _ in range(bench.rounds):
            seconds = bench.train(*options, layout, f"resilience.verify_every={every}").step_seconds()
            # Each verified step is compared with the two on either side of it, which met the same load.
            windows = seconds.reshape(-1, every)
            usual = np.delete(windows, 2, axis=1).mean(axis=1)
            extra += list(windows[:, 2] / usual - 1)
            ordinary += list(usual)
        print(f"  {name}: a step takes {spread(ordinary)} s, and a verified one {spread(extra, '.2f')} steps more")
        print(f"    so verify_every: 100 costs {np.mean(extra) / 100:.2%} (the mean of {len(extra)})", flush=True)


def scaling(bench: Bench) -> None:
    """time and memory at 10 times the tokens, experts or data"""
    usual = [*MIXTRAL, ONE_GROUP, "model.num_hidden_layers=2", "train.global_batch=4", "train.steps=5"]
    usual.append("train.micro_batch=20")
    figures = {}
    for name, change in {
        "usual": [],
        "tokens": ["train.global_batch=40"],
        "experts": ["model.num_experts=160"],
    }.items():
        seconds = np.median(bench.train(*usual, *change).series(busiest))
        heap = bench.train(*usual, *change, recipe="weighed").series(lambda ranks: ranks[0]["heap"]).max()
        figures[name] = np.array([seconds, heap])
    for name in ("tokens", "experts"):
        print("  10 x {}: {:.1f} x the time, {:.1f} x the memory".format(name, *figures[name] / figures["usual"]))

    prepared = []
    for megabytes in (50, 500):
        with (path := bench.folder / "text.txt").open("w") as text:
            text.writelines(f"{line:099}\n" for line in range(megabytes * 10_000))
        code = (
            "import resource, sys, time; from moe.data import Samples, prepare_tokens;"
            "start = time.process_time(); tokens = prepare_tokens(sys.argv[1], cache=sys.argv[2]);"
            "Samples(tokens, 256, True, 0).batch(range(16));"
            "print(time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
        )
        output = subprocess.check_output([sys.executable, "-c", code, path, bench.folder / "cache"])
        prepared.append(np.array(output.split(), float))
    print("  10 x data (500 MB): {:.1f} x the time, {:.1f} x the memory".format(*prepared[1] / prepared[0]))
