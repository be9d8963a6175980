"""Attention with all its options on uneven shards, against one float64 process."""

import numpy as np
import torch
from harness import distance, fault, of_kind, run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from nonuniform import AdamW, Batching, Job
from nonuniform.layers import Attention, LatentAttention, Llama3Scaling, YarnScaling

HIDDEN, SEQ_LEN, STEPS, BATCH = 11, 13, 4, 5


def layers():
    common = {"dtype": torch.float64, "init_std": 0.3}
    yarn = YarnScaling(4.0, 40, mscale=0.7, mscale_all_dim=1.3)
    options = {"qkv_bias": True, "output_bias": True, "sinks": True, "sliding_window": 4}
    latent = {"kv_rank": 5, "plain_dim": 3, "rotary_dim": 4, "value_dim": 5, "bias": True, "rope_scaling": yarn}
    return nn.ModuleList(
        [
            Attention(HIDDEN, 10, 2, 6, rope_scaling=yarn, **options, **common),
            Attention(HIDDEN, 2, 1, 6, rope_scaling=Llama3Scaling(8.0, 40), qk_norm="all", **options, **common),
            LatentAttention(HIDDEN, 5, query_rank=7, **latent, **common),
            LatentAttention(HIDDEN, 2, query_rank=None, **latent, **common),
        ]
    )


def fit(settings):
    """Each step's loss and gradient norm, and the heads and samples that this rank had in each pass."""
    model, generator = layers(), np.random.default_rng(0)
    inputs, targets = torch.from_numpy(generator.normal(size=(2, STEPS * BATCH, SEQ_LEN, HIDDEN)))
    numbers = (generator.random((STEPS * BATCH, SEQ_LEN)) < 0.2).cumsum(1)
    numbers[::3, -2:] = -1
    job = Job(model, AdamW(lr=0.05), Batching(BATCH, 1), settings)
    seen = {"steps": {}, "heads": [], "samples": []}
    for step in job.steps(STEPS):
        with step:
            for batch in step.micro_batches():
                samples = list(batch.samples)
                tokens = batch.tokens(SEQ_LEN, numbers[samples] if step.number % 2 else None)
                hidden = inputs[samples].flatten(0, 1)[tokens.mine].requires_grad_()
                for layer in model:
                    recompute = bool(settings) and step.number != 2
                    change = (
                        checkpoint(layer, hidden, tokens, use_reentrant=True) if recompute else layer(hidden, tokens)
                    )
                    hidden = hidden + change
                step.backward((hidden - targets[samples].flatten(0, 1)[tokens.mine]).square().sum(), len(hidden))
                seen["heads"].append([len(layer.heads.ids) for layer in model])
                seen["samples"].append(len(samples))
        if step.committed:
            seen["steps"][step.number] = [step.loss, step.grad_norm]
    return job, seen


def fit_through_a_kill(folder):
    """Replicas of one EP group run as many passes as each other, so an odd batch leaves one pass empty."""
    job, seen = fit(
        {"parallel": {"dp": 2, "tp": 3, "ep": 6}, "faults": [fault(3, 1, phase="backward")], "output": folder}
    )
    torch.save(seen, f"{folder}/{job.rank}.pt")


def test_every_step_equals_one_process_through_a_kill(fork_server, tmp_path):
    _, events = run_ranks(fork_server, fit_through_a_kill, 6, str(tmp_path))
    assert [event["rank"] for event in of_kind(events, "failure")] == [1]
    job, right = fit({})
    job.close()
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 2, 3, 4, 5)]
    for seen in ranks:
        for number in range(1, STEPS + 1):
            pairs = zip(torch.tensor(seen["steps"][number], dtype=torch.float64), right["steps"][number], strict=True)
            assert all(distance(ours, torch.tensor(theirs, dtype=torch.float64)) < 1e-9 for ours, theirs in pairs)
    fewest_heads = np.concatenate([seen["heads"] for seen in ranks]).min(0)
    assert fewest_heads.tolist() == [3, 0, 1, 0] and min(min(seen["samples"]) for seen in ranks) == 0
