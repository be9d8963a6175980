"""The parts of scripts/test_gpu. Without a GPU they are skipped, unless `--rehearse` puts them on the stand-in.

A line that a test prints with `figure` goes into the result file.
"""

import os
import signal
import warnings

import numpy as np
import pytest
import stand_in
import torch
import transformers
from harness import distance, fault, run_ranks, train
from test_huggingface import PLAIN, loss_of, starting_from

from moe import Architecture, LanguageModel
from moe.layers.grouped import grouped_linear
from nonuniform import AdamW, Batching, Job

CUDA = "parallel.device=cuda"
NCCL = [CUDA, "parallel.backend=nccl", "parallel.bucket_mb=0.01"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="the stand-in cannot show this")


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Where the test's own tensors go. A rehearsal has one card, like the smallest machine that this is for."""
    if request.config.getoption("--rehearse"):
        request.getfixturevalue("on_stand_in")
        monkeypatch.setenv(stand_in.GPUS, "card")
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


def figure(text):
    print(f"\nfigure: {text}")


def test_bfloat16_follows_transformers(fork_server, tmp_path, device):
    """Two steps of OLMoE, with the grouped kernel, against transformers in float32 on the same weights."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": 256, "num_experts": 8, "num_experts_per_tok": 2, "eos_token_id": 2}
    model = transformers.OlmoeForCausalLM(transformers.OlmoeConfig(**sizes)).bfloat16()
    model.save_pretrained(tmp_path / "model")
    np.save(tmp_path / "ids.npy", ids := np.random.default_rng(0).integers(0, 64, 2000))
    inputs = [starting_from(tmp_path / "model"), f"data.path={tmp_path / 'ids.npy'}", "data.seq_len=64", *PLAIN]
    options = ["train.dtype=bfloat16", "train.steps=2", "train.warmup_steps=0", "train.lr=1e-3", "train.weight_decay=0"]
    run = train(fork_server, tmp_path / "run", *inputs, *options, *NCCL, "parallel.dp=1")

    model.to(device, torch.float32).set_experts_implementation("eager")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0)
    batches = torch.from_numpy(ids).to(device).unfold(0, 65, 64).split(7)
    assert len(run.events("step")) == 2
    for event, batch in zip(run.events("step"), batches, strict=False):
        optimizer.zero_grad()
        (loss := loss_of(model, batch)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        errors = abs(event["loss"] / loss.item() - 1), abs(event["grad_norm"] / norm.item() - 1)
        figure("step {}: loss within {:.1e}, gradient norm within {:.1e}".format(event["step"], *errors))
        # bfloat16 keeps 8 bits. A loss is a mean of many roundings; in a gradient, near ties in the router count too.
        assert errors[0] < 2**-8 and errors[1] < 2**-5


def test_an_empty_expert_gets_a_zero_gradient(device):
    sizes = np.array([0, 40, 0, 0, 24, 0])
    rows, above = (torch.randn(64, width, device=device).bfloat16() for width in (128, 256))
    weights = torch.randn(6, 256, 128, device=device).bfloat16().requires_grad_()
    product = grouped_linear(rows, weights, sizes)
    torch.full_like(weights, torch.nan)  # Freed at once, so the gradient is likely to get this memory.
    product.backward(above)
    parts = zip(*(tensor.double().split(sizes.tolist()) for tensor in (above, rows)), strict=True)
    assert not weights.grad[torch.from_numpy(sizes == 0)].any()
    assert distance(weights.grad, torch.stack([part.T @ given for part, given in parts])) < 2**-8


@pytest.mark.parametrize("phase", ["dispatch", "backward", "recovery"])
def test_a_kill_over_nccl(fork_server, tmp_path, phase):
    # In the same replica, so that the other still has every unit.
    faults = [fault(3, 0), fault(3, 1, phase=phase)] if phase == "recovery" else [fault(3, 0, phase=phase)]
    run = train(fork_server, tmp_path, *NCCL, "train.steps=4", faults=faults)
    assert run.events("backend")[0]["backend"] == "nccl" and not run.events("rollback")
    assert [event["rank"] for event in run.events("failure")] == [each["rank"] for each in faults]
    run.assert_exact()
    steps = run.events("step")
    stall = steps[2]["time"] - run.events("fault")[0]["time"]
    figure(f"{stall:.2f} s from the kill to the next commit; a step takes {steps[1]['seconds']:.2f} s")


def test_a_rejoin_over_nccl(fork_server, tmp_path):
    layouts = []

    def stop_once_it_is_back(event):
        if event["event"] == "layout":
            layouts.append(sum(map(len, event["tp"])))
            if layouts[-2:] == [3, 4]:
                os.kill(os.getpid(), signal.SIGTERM)

    options = [*NCCL, "train.steps=100000", "train.schedule=constant", "train.lr=1e-4"]
    faults = [fault(2, 3, phase="sync"), fault(3, 3, "rejoin")]
    run = train(fork_server, tmp_path, *options, faults=faults, on_event=stop_once_it_is_back, status="stopped")
    assert run.degrees() == [[2, 2], [2, 1], [2, 2]]
    run.assert_exact(steps=run.events("step")[-1]["step"])
    figure(f"{run.events('layout')[-1]['time'] - run.events('fault')[-1]['time']:.2f} s until the rank was at work")


def test_a_freeze_over_nccl(fork_server, tmp_path):
    options = [*NCCL, "train.steps=3", "resilience.heartbeat_seconds=4"]
    run = train(fork_server, tmp_path, *options, faults=[fault(2, 0, "hang", "backward")])
    assert [event["rank"] for event in run.events("failure")] == [0]
    run.assert_exact()


def test_a_kill_over_gloo(fork_server, tmp_path):
    faults = [fault(2, 0, phase="backward")]
    run = train(fork_server, tmp_path, CUDA, "parallel.backend=gloo", "train.steps=3", faults=faults)
    assert run.degrees() == [[2, 2], [1, 2]]
    run.assert_exact()


def count_synchronisations(_):
    layer = LanguageModel(Architecture(num_hidden_layers=1), dtype=torch.bfloat16).layers[0].mlp
    job = Job(layer, AdamW(), Batching(1, 1))
    hidden = torch.randn(256, 128, device=job.device, dtype=torch.bfloat16, requires_grad=True)
    for step in job.steps(2):
        with step, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in step.micro_batches():
                torch.cuda.set_sync_debug_mode("warn")
                layer(hidden, batch.tokens(256)).sum().backward()
                torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 0


@needs_cuda
def test_a_moe_layer_on_one_rank_does_not_synchronise(fork_server):
    run_ranks(fork_server, count_synchronisations, 1)
