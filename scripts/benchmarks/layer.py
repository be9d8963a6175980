"""One MoE layer, forward and backward, beside the one of `transformers`. On a GPU if there is one."""

import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.bench import Bench, spread
from moe import Architecture, LanguageModel, Routing
from nonuniform import AdamW, Batching, Job, Step
from nonuniform.coordinator.protocol import Launch
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster


def moe_layer(bench: Bench) -> None:
    """the MoE layer against the one of transformers"""
    result = bench.folder / "layer.json"
    outcome = run_job(Launch(f"{__name__}:time_both", str(result), 1), Cluster(), fork_server=bench.fork_server)
    if outcome.exit_code:
        raise SystemExit(outcome.message)
    what, ours, theirs = json.loads(result.read_text())
    print(f"  {what}: ours {spread(ours, '.1f')} ms, transformers {spread(theirs, '.1f')} ms")
    print(f"    speed-up {spread(np.divide(theirs, ours), '.2f')}")


def time_both(result: str) -> None:
    from transformers import Qwen3MoeConfig, Qwen3MoeModel

    gpu = torch.cuda.is_available()
    dtype, hidden, width, tokens = (torch.bfloat16, 2048, 768, 16384) if gpu else (torch.float32, 256, 64, 2048)
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "num_experts": 64, "num_experts_per_tok": 8}
    sizes |= {"num_hidden_layers": 1, "vocab_size": 8}
    ours = LanguageModel(Architecture(**sizes), Routing(aux_loss_coef=0), dtype=dtype).layers[0].mlp
    job = Job(ours, AdamW(lr=0), Batching(1, 1))
    theirs = Qwen3MoeModel(Qwen3MoeConfig(**sizes)).layers[0].mlp.to(job.device, dtype)
    inputs = torch.randn(tokens, hidden, device=job.device, dtype=dtype, requires_grad=True)

    def milliseconds(work: Callable[[], object]) -> float:
        torch.accelerator.synchronize() if gpu else None
        start = time.perf_counter()
        work()
        torch.accelerator.synchronize() if gpu else None
        return (time.perf_counter() - start) * 1e3

    def our_pass(step: Step) -> None:
        for batch in step.micro_batches():
            step.backward(ours(inputs, batch.tokens(tokens)).square().sum(), tokens)

    times = []
    for step in job.steps(23):
        theirs.zero_grad()
        with step:
            mine = milliseconds(lambda step=step: our_pass(step))
        times.append((mine, milliseconds(lambda: theirs(inputs[None]).square().sum().backward())))
    what = f"{tokens} tokens, hidden {hidden}, 64 experts of {width}, top-8, {dtype} on {job.device.type}"
    Path(result).write_text(json.dumps([what, *zip(*times[3:], strict=True)]))
