"""A whole step in one process with Qwen3's vocabulary, beside `transformers`, on CPUs."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.bench import Bench, spread
from moe import Architecture, LanguageModel, Routing
from nonuniform import AdamW, Batching, Job
from nonuniform.coordinator.protocol import Launch
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster

SIZES = {"hidden_size": 256, "moe_intermediate_size": 512, "num_experts": 16, "num_experts_per_tok": 2}
SIZES |= {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 151_936}
_WARM_UP = 3


def large_vocabulary(bench: Bench) -> None:
    """a whole step in one process with Qwen3's vocabulary, against transformers"""
    result = bench.folder / "vocabulary.json"
    request = json.dumps([str(result), _WARM_UP + 3 * bench.rounds])
    outcome = run_job(Launch(f"{__name__}:time_steps", request, 1), Cluster(), fork_server=bench.fork_server)
    if outcome.exit_code:
        raise SystemExit(outcome.message)
    ours, *others = np.array(json.loads(result.read_text()))[_WARM_UP:].T
    print(f"  ours: {spread(ours, '.2f')} s")
    for where, theirs in zip(("a process of its own", "our worker, which keeps freed memory"), others, strict=True):
        print(f"  transformers in {where}: {spread(theirs, '.2f')} s; speed-up {spread(theirs / ours, '.2f')}")


def time_steps(request: str) -> None:
    result, steps = json.loads(request)
    ours, ids = LanguageModel(Architecture(**SIZES), Routing(aux_loss_coef=0)), _ids()
    job = Job(ours, AdamW(lr=1e-6), Batching(4, 4), {"parallel": {"device": "cpu"}})
    their_step, times = _their_step(), []
    command = [sys.executable, "-m", __name__, str(torch.get_num_threads())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as stock:
        for step in job.steps(steps):
            start = time.perf_counter()
            with step:
                for batch in step.micro_batches():
                    step.backward(ours(ids, batch).sum(), ids[:, 1:].numel())
            seconds = time.perf_counter() - start
            print(file=stock.stdin, flush=True)
            times.append((seconds, float(stock.stdout.readline()), their_step()))
    Path(result).write_text(json.dumps(times))


def _ids() -> torch.Tensor:
    return torch.randint(SIZES["vocab_size"], (4, 257), generator=torch.Generator().manual_seed(0))


def _their_step() -> Callable[[], float]:
    """A call that takes a step and returns its seconds."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    model, ids = Qwen3MoeForCausalLM(Qwen3MoeConfig(**SIZES, use_cache=False)), _ids()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step() -> float:
        start = time.perf_counter()
        torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    return step


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]))
    step = _their_step()
    for _ in sys.stdin:
        print(step(), flush=True)
