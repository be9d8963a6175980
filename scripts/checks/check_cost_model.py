"""Does the cost model, calibrated here, predict what a lost rank costs a real job? Exits 1 if off by over 10%.

Calibration sees only the fabric and healthy steps.
Layouts with a core for each rank are timed by the clock and compared with the whole predicted step.
Larger ones are compared by the critical path of their compute, in CPU time. Arguments such as 2x4 choose layouts.
The argument `lending` chooses the runs of `scripts/benchmark lending`, which are compared by their longest paths.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls

from moe.architecture import Architecture
from moe.cli.study import read_study
from moe.models.decoder import LanguageModel
from moe.placement import ExpertPolicy
from moe.placement.estimate import place_experts
from nonuniform import AdamW, Batching, Job
from nonuniform.config.loader import read_config
from nonuniform.coordinator.protocol import Launch
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.fork_server import ForkServer
from nonuniform.partition.hardware import PRESETS, Link
from nonuniform.partition.layout import Layout
from nonuniform.processes import usable_cores
from nonuniform.simulator.cost import CostModel
from nonuniform.simulator.parts import ExpertSpread
from nonuniform.simulator.planned import plan_step

sys.path.append(str(Path(__file__).resolve().parents[1]))
from benchmarks import lending
from benchmarks.bench import Bench

LAYOUTS = [(1, 2), (2, 1), (2, 2), (2, 3), (2, 4)]  # dp, tp; each loses its last rank
MODEL = {
    "hidden_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "vocab_size": 1024,
    "intermediate_size": 1024,
    "mlp_only_layers": [0],
    "num_experts": 12,
    "moe_intermediate_size": 256,
}
SEQ_LEN, BATCH, MICRO_BATCH = 128, 16, 8
PERIOD, SETTLING, ROUNDS = 8, 2, 4
"""The last rank leaves and returns in turn, so that a drift in the machine's speed hits both states."""
SHORT = 128
"""A second length of sequence, which tells a block's overhead from its products."""
TOLERANCE = 0.10


def work(request: dict) -> None:
    (dp, tp), periods = request["layout"], request["periods"]
    faults = [
        {"step": n * PERIOD + 1, "rank": dp * tp - 1, "action": ("rejoin", "drain")[n % 2]} for n in range(1, periods)
    ]
    layout = {"dp": dp, "tp": tp, "device": "cpu", "lend_tokens": False}
    model = LanguageModel(Architecture(**MODEL), policy=ExpertPolicy(copies=min(dp, 2), spare=1))
    torch.set_num_threads(1)
    if dp * tp <= usable_cores():  # The kernel can leave two busy ranks on one core for seconds.
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]})
    settings = {"parallel": layout, "migration": {"overlap": False}, "faults": faults}
    job = Job(model, AdamW(lr=1e-4), Batching(BATCH, request["micro_batch"]), settings)
    with Path(request["folder"], f"{job.rank}.jsonl").open("a", buffering=1) as log:
        for step in job.steps(periods * PERIOD):
            with step:
                for batch in step.micro_batches():
                    random = torch.Generator().manual_seed(batch.samples.start)
                    ids = torch.randint(MODEL["vocab_size"], (len(batch.samples), SEQ_LEN + 1), generator=random)
                    losses = model(ids, batch)
                    step.backward(losses.sum(), len(losses))
                with step.loading():  # Ends the last stretch.
                    print(json.dumps([step.number, step.mesh.meter.stretches()]), file=log)


class Times(NamedTuple):
    """Of a step. Each is a lower quartile over steps, since other load only ever adds time."""

    clock: float
    critical_path: float


def measure(dp: int, tp: int, micro_batch: int, periods: int, fork_server: ForkServer) -> list[Times]:
    """Healthy and, with more than one period, degraded."""
    events: list[dict] = []
    with tempfile.TemporaryDirectory() as folder:
        request = {"layout": [dp, tp], "micro_batch": micro_batch, "periods": periods, "folder": folder}
        outcome = run_job(
            Launch("check_cost_model:work", request, dp * tp), Cluster(), None, events.append, fork_server
        )
        assert outcome.status == "done", outcome.message
        logs = [Path(folder, f"{rank}.jsonl").read_text().splitlines() for rank in range(dp * tp)]
    stretches = [dict(map(json.loads, lines)) for lines in logs]

    settled: dict[int, list[dict]] = defaultdict(list)
    before, steady = 0, 0
    for event in (event for event in events if event["event"] == "step"):
        ranks = len(event["cpu_seconds"])
        before, steady = ranks, steady + 1 if ranks == before else 0
        if steady >= SETTLING and event["step"] % PERIOD != 1:
            settled[ranks].append(event)

    def times(ranks: int, steps: list[dict]) -> Times:
        # Planning and moving units add stretches at the start of some steps.
        each = [[own[step["step"]] for step in steps] for own in stretches[:ranks]]
        each = [np.quantile([step[-min(map(len, own)) :] for step in own], 0.25, axis=0) for own in each]
        # A stretch between two collectives lasts as long as it does on the replica's slowest rank.
        path = max(np.max(each[first : first + tp], axis=0).sum() for first in range(0, ranks, tp))
        return Times(np.quantile([step["seconds"] for step in steps], 0.25), path)

    return [times(*state) for state in settled.items()]


def model(dp: int, tp: int, micro_batch: int, **cluster: object) -> CostModel:
    values = {
        "model": MODEL,
        "data": {"seq_len": SEQ_LEN},
        "train": {"global_batch": BATCH, "micro_batch": micro_batch, "dtype": "float32"},
        "cluster": {"gpus": dp * tp, "domain": dp * tp, **cluster},
        "parallel": {"tp": tp, "lend_tokens": False},
    }
    study, _ = read_study(values)
    return CostModel(study, study.cluster.resolve(), place_experts)


def calibrated(dp: int, tp: int, sweep: Path, healthy: dict[int, Times]) -> CostModel:
    """The network from `sweep`; the compute rate and the overhead from healthy steps, by micro-batch."""
    terms = []
    for micro_batch in healthy:
        plain, burdened = (model(dp, tp, micro_batch, calibration=sweep, block_overhead_ms=ms) for ms in (0, 1))
        terms.append([plain.healthy.compute, burdened.healthy.compute - plain.healthy.compute])
    slower, overhead = nnls(terms, [times.critical_path for times in healthy.values()])[0]
    rate = {"tflops": plain.hardware.flops / 1e12 / slower, "efficiency": 1}
    return model(dp, tp, MICRO_BATCH, calibration=sweep, block_overhead_ms=overhead, **rate)


def predict(cost: CostModel) -> list[Times]:
    live = cost.whole.copy()
    live[-1] -= 1
    degraded = plan_step(cost, live).step
    return [Times(step.total, step.compute) for step in (cost.healthy, degraded)]


def expert_imbalance(steps: list[dict[int, dict]], tp: int) -> float:
    """In healthy `steps`: the rows of each layer's busiest rank in the slowest group, over the mean rank's."""
    rows = np.array([[ranks[rank]["expert_rows"] for rank in sorted(ranks)] for ranks in steps])
    if not rows.size:
        return 1.0
    by_group = rows.reshape(len(steps), -1, tp, rows.shape[2])
    return float(by_group.max(axis=2).mean(axis=2).max(axis=1).mean() / rows.mean())


def lending_errors(bench: Bench, case: lending.Case) -> Iterator[tuple[bool, float, float]]:
    """With and without lending: the measured and the predicted path of a damaged step, over a healthy one's."""
    jobs = lending.measure(bench, case)
    healthy, imbalance = lending.mean_path(jobs.healthy), expert_imbalance(jobs.healthy, case.tp)
    options = [f"data.seq_len={SHORT}", f"train.steps={SETTLING + ROUNDS}", bench.random_tokens]
    probes = bench.train(*case.overrides(), *options, recipe="traced").probes
    short = lending.mean_path([ranks for step, ranks in probes.items() if step > SETTLING])

    def place(experts: int, layout: Layout, live: int, copies: int, spare: int) -> ExpertSpread:
        """The router is as uneven as in the healthy job, which matters only where ranks share the experts."""
        spread = place_experts(experts, layout, live, copies, spare)
        return spread._replace(imbalance=spread.imbalance * imbalance) if live > 1 else spread

    def priced(*overrides: str, latency: float = 0, byte_seconds: float = 0, **figures: float) -> CostModel:
        study, _ = read_study(read_config(None, [*case.overrides(), "train.dtype=float32", *overrides]))
        links = dict.fromkeys(PRESETS["cpu"].links, Link(latency, 1 / max(byte_seconds, 1e-30)))
        return CostModel(study, replace(PRESETS["cpu"], links=links, **figures), place)

    # What follows the passes gives the memory's bandwidth.
    bandwidth = priced(memory_bandwidth=1).healthy.optimizer / (healthy.step - healthy.passes)
    # The two lengths give the rate and the overhead, and from the rest of their passes the collectives' two figures.
    lengths = [[], [f"data.seq_len={SHORT}"]]
    computing, seconds, sending = [], [], []
    for length, measured in zip(lengths, (healthy, short), strict=True):
        reading, products, blocks = (
            priced(*length, memory_bandwidth=bandwidth, flops=flops, block_overhead=overhead).healthy.compute
            for flops, overhead in ((1e30, 0), (1e9, 0), (1e30, 1))
        )
        computing.append([products - reading, blocks - reading])
        seconds.append(measured.compute - reading)
        steps = priced(*length, latency=1).healthy, priced(*length, byte_seconds=1e-9).healthy
        sending.append([step.tensor + step.expert for step in steps])
    slower, overhead = nnls(computing, seconds)[0]
    latency, nanoseconds = nnls(sending, [path.passes - path.compute for path in (healthy, short)])[0]
    figures = {"memory_bandwidth": bandwidth, "flops": 1e9 / slower, "block_overhead": overhead}
    figures |= {"latency": latency, "byte_seconds": nanoseconds * 1e-9}
    for lend, damaged in ((True, jobs.lending), (False, jobs.not_lending)):
        cost = priced(f"parallel.lend_tokens={str(lend).lower()}", **figures)
        live = cost.whole.copy()
        live[0] -= 1
        yield lend, lending.mean_path(damaged).step / healthy.step, plan_step(cost, live).step.total / healthy.step


def check_lending() -> float:
    """Returns the largest error."""
    worst = 0.0
    print("| Case | Lending | Measured | Predicted | Error |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, ForkServer(["moe.training.trainer", "benchmarks.probe"]) as server:
        bench = Bench(server, Path(folder), rounds=3)
        for name, case in lending.CASES.items():
            for lend, measured, predicted in lending_errors(bench, case):
                error = predicted / measured - 1
                cells = f"{'yes' if lend else 'no'} | {measured:.2f} | {predicted:.2f} | {error:+.1%}"
                print(f"| {name} | {cells} |", flush=True)
                worst = max(worst, abs(error))
    return worst


def check_layouts(layouts: list[tuple[int, ...]]) -> float:
    """Returns the largest error."""
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder, ForkServer(["check_cost_model"]) as fork_server:
        sweep = Path(folder, "fabric.json")
        fabric = ["fabric", "--nproc", str(max(usable_cores(), 2)), "--device", "cpu", "--output", sweep]
        subprocess.run([sys.executable, "-m", "moe.cli", *fabric], check=True, stdout=subprocess.DEVNULL)
        print("| dp x tp | Timed by | Measured | Predicted | Error |\n|---|---|---|---|---|")
        for dp, tp in layouts:
            real = measure(dp, tp, MICRO_BATCH, 2 * ROUNDS, fork_server)
            healthy = {MICRO_BATCH: real[0], 2: measure(dp, tp, 2, 1, fork_server)[0]}
            basis = "clock" if dp * tp <= usable_cores() else "critical_path"
            measured, predicted = (
                getattr(degraded, basis) / getattr(whole, basis)
                for whole, degraded in (real, predict(calibrated(dp, tp, sweep, healthy)))
            )
            error = predicted / measured - 1
            cells = f"{basis.replace('_', ' ')} | {measured:.2f} | {predicted:.2f} | {error:+.1%}"
            print(f"| {dp} x {tp} | {cells} |", flush=True)
            worst = max(worst, abs(error))
    return worst


def main() -> int:
    words = sys.argv[1:]
    layouts = [tuple(map(int, word.split("x"))) for word in words if word != "lending"] if words else LAYOUTS
    errors = [check_layouts(layouts)] if layouts else []
    if "lending" in words or not words:
        errors.append(check_lending())
    return int(max(errors) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
