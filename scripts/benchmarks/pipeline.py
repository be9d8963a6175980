"""A pipeline's bubble against its formula, and its speed against `torch.distributed.pipelining`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import Bench, spread
from benchmarks.turns import read_turns
from nonuniform.coordinator.protocol import Launch
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster

_LARGE = {"width": 256, "layers": 8, "seq_len": 256, "micro_batch": 2, "passes": 8}
_SMALL = {"width": 64, "layers": 4, "seq_len": 32, "micro_batch": 1, "passes": 16}
_WARM_UP = 3
_STOCK = "import sys; from benchmarks.pipeline_ranks import stock; stock(sys.argv[1])"


def _run(bench: Bench, function: str, request: dict[str, Any]) -> None:
    job = Launch(f"benchmarks.pipeline_ranks:{function}", json.dumps(request), request["pp"])
    if (outcome := run_job(job, Cluster(), None, None, bench.fork_server)).status != "done":
        raise SystemExit(outcome.message)


def bubble(bench: Bench) -> None:
    """a pipeline's idle time on the critical path, against (pp - 1) / (interleave * passes)"""
    for pp, interleave, passes in ((2, 1, 4), (4, 1, 8), (4, 2, 8), (4, 2, 6)):
        folder = Path(tempfile.mkdtemp(dir=bench.folder))
        request = _LARGE | {"micro_batch": 1, "pp": pp, "interleave": interleave, "passes": passes}
        _run(bench, "timed", request | {"folder": str(folder), "steps": _WARM_UP + 3 * bench.rounds})
        logs = np.array([json.loads((folder / f"actions-{rank}.json").read_text()) for rank in range(pp)])
        logs = logs[:, _WARM_UP:]
        formula = (pp - 1) / (interleave * passes)
        each = [_idle_share(logs[:, step]) for step in range(logs.shape[1])]
        typical = _idle_share(np.median(logs, axis=1))
        print(f"  pp {pp}, interleave {interleave}, {passes} passes: the formula gives {formula:.3f}")
        print(f"    step by step {spread(each)}, or {np.median(each) / formula - 1:+.1%}")
        print(f"    from each action's median time {typical:.3f}, or {typical / formula - 1:+.1%}")
        # The formula is for equal stages. Each 1% by which the busiest exceeds the mean adds about 0.01.
        busy = logs[..., 3].sum(axis=2)
        print(f"    the busiest stage exceeds the mean by {spread(busy.max(0) / busy.mean(0) - 1, '.1%')}", flush=True)


def _idle_share(actions: np.ndarray) -> float:
    """The critical path over a stage's mean busy time, less 1.

    `actions` is [stages, actions, 4]: the chunk, the pass, whether it is a backward, and the CPU seconds, in the order
    in which each rank ran them. This replay uses nothing of the schedule's.
    """
    last = actions[..., 0].max()
    waiting, free, ends = actions.tolist(), [0.0] * len(actions), {}
    while any(waiting):
        for stage, own in enumerate(waiting):
            while own:
                chunk, index, backward, seconds = own[0]
                before = (chunk + 1, index, 1) if backward and chunk < last else (chunk - 1 + backward, index, 0)
                if before[0] >= 0 and before not in ends:
                    break
                free[stage] = ends[chunk, index, backward] = max(free[stage], ends.get(before, 0.0)) + seconds
                own.pop(0)
    return max(free) / actions[..., 3].sum(axis=1).mean() - 1


def pipelining(bench: Bench) -> None:
    """seconds a step on 2 stages, against torch.distributed.pipelining's 1F1B"""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += ["--master-port=29510", "--no-python"]
    for sizes, steps in ((_LARGE, 5), (_SMALL, 20)):
        folder = Path(tempfile.mkdtemp(dir=bench.folder))
        request = sizes | {"pp": 2, "interleave": 1, "folder": str(folder)}
        request["steps"] = 1 + _WARM_UP + steps * bench.rounds
        command = [*torchrun, sys.executable, "-c", _STOCK, json.dumps(request)]
        baseline = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
        try:
            _run(bench, "ours", request)
            baseline.wait(60)
        finally:
            baseline.terminate()
        (ours, losses), (stock, stock_losses) = (read_turns(folder, side)[:, _WARM_UP:] for side in (0, 1))
        print(
            "  {layers} layers of width {width}, {passes} passes of {micro_batch} x {seq_len} tokens:".format(**sizes)
        )
        print(f"    ours {spread(ours, '.4f')} s a step, stock {spread(stock, '.4f')} s")
        print(
            f"    speed-up {spread(stock / ours, '.2f')}; losses within {abs(losses - stock_losses).max():.1e}",
            flush=True,
        )
