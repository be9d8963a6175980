"""The workers of `fsdp.py`. Both sides train the same plain torch model."""

import json
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.pipeline_ranks import Block
from benchmarks.turns import Turns
from nonuniform import AdamW, Batching, Job

_ADAMW = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.0}
_CLIP = 1.0


def _build(request: dict[str, Any], rank: int) -> tuple[nn.ModuleList, Tensor, Tensor]:
    """The blocks, and this rank's inputs and targets [passes, tokens, width] of every step."""
    torch.manual_seed(0)
    blocks = nn.ModuleList(Block(request["width"], request["seq_len"]) for _ in range(request["layers"]))
    tokens = request["micro_batch"] * request["seq_len"]
    return blocks, *torch.randn(2, 2, request["passes"], tokens, request["width"])[rank]


def _note_cpu(request: dict[str, Any], side: int, rank: int) -> None:
    """On a busy machine only this says anything."""
    with Path(request["folder"], f"cpu-{side}-{rank}").open("a") as log:
        print(time.process_time(), file=log)


def ours(argument: str) -> None:
    request, rank = json.loads(argument), int(os.environ["RANK"])
    blocks, inputs, targets = _build(request, rank)
    model = nn.Sequential(*blocks)
    job = Job(
        model,
        AdamW(**_ADAMW, clip=_CLIP),
        Batching(2 * request["passes"] * request["micro_batch"], request["micro_batch"]),
        {"parallel": {"dp": 2, "fsdp": True, "state_copies": 1, "device": "cpu"}},
    )
    turns = Turns(Path(request["folder"]), 0, rank, sides=2)
    for step in job.steps(request["steps"]):
        with step:
            for batch in step.micro_batches():
                output = model(inputs[batch.index])
                step.backward(F.mse_loss(output, targets[batch.index], reduction="sum"), output.numel())
        _note_cpu(request, 0, rank)
        turns.end_step(step.loss, final=step.number == request["steps"])


def stock(argument: str) -> None:
    """Under plain torchrun. Like ours, it clips by the global norm, and every rank learns the loss."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    request, rank = json.loads(argument), int(os.environ["RANK"])
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    blocks, inputs, targets = _build(request, rank)
    model = nn.Sequential(*blocks)
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), **_ADAMW, fused=True)
    turns = Turns(Path(request["folder"]), 1, rank, sides=2)
    for step in range(request["steps"]):
        total = torch.zeros(())
        for given, target in zip(inputs, targets, strict=True):
            loss = F.mse_loss(model(given), target) / len(inputs)
            loss.backward()
            total += loss.detach() / 2
        dist.all_reduce(total)
        nn.utils.clip_grad_norm_(model.parameters(), _CLIP)
        optimizer.step()
        optimizer.zero_grad()
        _note_cpu(request, 1, rank)
        turns.end_step(total.item(), final=step + 1 == request["steps"])
    dist.destroy_process_group()
