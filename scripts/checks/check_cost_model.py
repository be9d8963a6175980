"""Does the cost model, calibrated here, predict what a lost rank costs a real job? Exits 1 if off by over 10%.

Calibration sees only the fabric and healthy steps.
Layouts with a core for each rank are timed by the clock and compared with the whole predicted step.
Larger ones are compared by the critical path of their compute, in CPU time. Arguments such as 2x4 choose layouts.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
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
from nonuniform.coordinator.protocol import Launch
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.fork_server import ForkServer
from nonuniform.partition.splits import split_batch
from nonuniform.processes import usable_cores
from nonuniform.simulator.cost import CostModel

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
TOLERANCE = 0.10


def work(request: dict) -> None:
    (dp, tp), periods = request["layout"], request["periods"]
    faults = [
        {"step": n * PERIOD + 1, "rank": dp * tp - 1, "action": ("rejoin", "drain")[n % 2]} for n in range(1, periods)
    ]
    layout = {"dp": dp, "tp": tp, "device": "cpu"}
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
        "parallel": {"tp": tp},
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
    degraded = cost.step(live, split_batch(BATCH, live.ravel().astype(float))[:, None])
    return [Times(step.total, step.compute) for step in (cost.healthy, degraded)]


def main() -> int:
    worst, layouts = 0.0, [tuple(map(int, word.split("x"))) for word in sys.argv[1:]] or LAYOUTS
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
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
