"""The CPU time of one attention layer with 4 heads, on the 3 ranks that are left of 4."""

import json
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.bench import Bench, spread
from nonuniform import AdamW, Batching, Job
from nonuniform.coordinator.protocol import Launch
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster
from nonuniform.layers import Attention

HIDDEN, HEADS, TOKENS = 512, 4, 2048
CASES = list(product((4, 2), (2048, 256)))
"""The key heads, and the length of a sequence."""
_WARM_UP = 4


class WholeHeads(Attention):
    """A subclass shares no heads."""


def shared_heads(bench: Bench) -> None:
    """the busiest rank's attention with 4 heads on 3 ranks, over an even third"""
    for key_heads, seq_len in CASES:
        alone, healthy, damaged = (_seconds(bench, *ranks, key_heads, seq_len) for ranks in ((1, 1), (4, 4), (4, 3)))
        print(f"  {key_heads} key heads, {TOKENS // seq_len} x {seq_len} tokens")
        for name, seconds in (("one process, which has no collectives", alone), ("4 healthy ranks", healthy)):
            third = np.median(seconds.sum(axis=0)) / 3
            shared, whole = (spread(each, ".2f") for each in damaged.max(axis=0).T / third)
            print(f"    over a third of {name} ({third * 1e3:.1f} ms): shared heads {shared}, whole heads {whole}")


def _seconds(bench: Bench, ranks: int, left: int, key_heads: int, seq_len: int) -> np.ndarray:
    """[ranks that are left, steps, 2]: with shared heads, and with whole ones."""
    (folder := bench.folder / f"heads-{ranks}-{left}-{key_heads}-{seq_len}").mkdir()
    request = json.dumps([str(folder), ranks, left, key_heads, seq_len, _WARM_UP + 3 * bench.rounds])
    outcome = run_job(Launch(f"{__name__}:time_layers", request, ranks), Cluster(), fork_server=bench.fork_server)
    if outcome.exit_code:
        raise SystemExit(outcome.message)
    return np.array([json.loads(path.read_text())[_WARM_UP:] for path in folder.iterdir()])


def time_layers(request: str) -> None:
    """Forward and backward on the training thread, with its part in the layer's collectives but not its waits."""
    folder, ranks, left, key_heads, seq_len, steps = json.loads(request)
    sizes = HIDDEN, HEADS, key_heads, HIDDEN // HEADS
    layers = nn.ModuleList(kind(*sizes, dtype=torch.float32) for kind in (Attention, WholeHeads))
    settings = {
        "parallel": {"dp": 1, "tp": ranks, "device": "cpu"},
        "faults": [{"step": 1, "rank": 3, "action": "drain"}] * (left < ranks),
    }
    job, times = Job(layers, AdamW(lr=1e-6), Batching(TOKENS // seq_len, TOKENS // seq_len), settings), []
    for step in job.steps(steps):
        with step:
            tokens, seconds = step.micro_batch(step.samples, last=False).tokens(seq_len), []
            hidden = torch.randn(tokens.mine.stop - tokens.mine.start, HIDDEN, requires_grad=True)
            for layer in layers:
                start = time.thread_time()
                step.backward(layer(hidden, tokens).sum(), len(hidden))
                seconds.append(time.thread_time() - start)
        times.append(seconds)
    if len(times) == steps:
        (Path(folder) / str(job.rank)).write_text(json.dumps(times))
