"""The workers of `pipeline.py`. Both sides train the same plain torch model, whose layers are all alike."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.turns import Turns
from nonuniform import AdamW, Batching, Job, MicroBatch, Pipeline, Step
from nonuniform.partition.schedule import Action
from nonuniform.runtime.pipeline import Walk

_ADAMW = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.0}
_CLIP, _HEADS = 1.0, 4


class Block(nn.Module):
    def __init__(self, width: int, seq_len: int) -> None:
        super().__init__()
        self.seq_len = seq_len
        self.qkv, self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, width]"""
        heads = self.qkv(hidden).view(-1, self.seq_len, 3, _HEADS, hidden.shape[1] // _HEADS).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.output(attended.transpose(1, 2).reshape_as(hidden))
        return hidden + self.mlp(hidden)


def _build(request: dict[str, Any]) -> tuple[nn.Sequential, Tensor, Tensor]:
    """The model, and the inputs and targets [passes, tokens, width] of every step."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(request["width"], request["seq_len"]) for _ in range(request["layers"])))
    return model, *torch.randn(2, request["passes"], request["micro_batch"] * request["seq_len"], request["width"])


def _our_steps(request: dict[str, Any]) -> Iterator[Step]:
    model, inputs, targets = _build(request)
    blocks = list(model)
    job = Job(
        model,
        AdamW(**_ADAMW, clip=_CLIP),
        Batching(request["passes"] * request["micro_batch"], request["micro_batch"]),
        {"parallel": {"dp": 1, "pp": request["pp"], "interleave": request["interleave"], "device": "cpu"}},
        pipeline=Pipeline(model, request["seq_len"], request["width"]),
    )

    def forward(batch: MicroBatch, layers: range, hidden: Tensor | None) -> Tensor | tuple[Tensor, int]:
        hidden = inputs[batch.index] if hidden is None else hidden
        for layer in layers:
            hidden = blocks[layer](hidden)
        if layers.stop < len(blocks):
            return hidden
        return F.mse_loss(hidden, targets[batch.index], reduction="sum"), hidden.numel()

    for step in job.steps(request["steps"]):
        with step:
            step.run_pipeline(forward)
        yield step


def ours(argument: str) -> None:
    request = json.loads(argument)
    turns = Turns(Path(request["folder"]), 0, int(os.environ["RANK"]), sides=2)
    for step in _our_steps(request):
        turns.end_step(step.loss, final=step.number == request["steps"])


def timed(argument: str) -> None:
    """Logs each action with its CPU time, which includes this rank's part in the transfers around it."""
    request, run, pass_on = json.loads(argument), Walk._run, Walk._pass_on
    steps: list[list[list[float]]] = [[]]
    posting = [0.0]

    def timed_run(walk: Walk, action: Action, batch: MicroBatch) -> Tensor | None:
        began = time.thread_time()
        result = run(walk, action, batch)
        steps[-1].append([*map(int, action), time.thread_time() - began + posting[0]])
        posting[0] = 0.0
        return result

    def timed_pass_on(walk: Walk, action: Action, batch: MicroBatch, result: Tensor | None) -> None:
        began = time.thread_time()
        pass_on(walk, action, batch, result)
        if result is None:
            posting[0] += time.thread_time() - began
        else:
            steps[-1][-1][-1] += time.thread_time() - began

    Walk._run, Walk._pass_on = timed_run, timed_pass_on
    for _ in _our_steps(request):
        steps.append([])
    Path(request["folder"], f"actions-{os.environ['RANK']}.json").write_text(json.dumps(steps[:-1]))


def stock(argument: str) -> None:
    """Under plain torchrun. Like ours, it clips by the global norm, and every rank learns the loss."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    request, rank = json.loads(argument), int(os.environ["RANK"])
    dist.init_process_group("gloo")
    model, inputs, targets = _build(request)
    own = model[len(model) // 2 :] if rank else model[: len(model) // 2]
    schedule = Schedule1F1B(PipelineStage(own, rank, 2, torch.device("cpu")), request["passes"], F.mse_loss)
    weights = list(own.parameters())
    optimizer = torch.optim.AdamW(weights, **_ADAMW, fused=True)
    turns = Turns(Path(request["folder"]), 1, rank, sides=2)
    for step in range(request["steps"]):
        losses: list[Tensor] = []
        if rank:
            schedule.step(target=targets.flatten(0, 1), losses=losses, return_outputs=False)
        else:
            schedule.step(inputs.flatten(0, 1))
        norm = nn.utils.get_total_norm([weight.grad for weight in weights])
        totals = torch.stack([norm.square(), torch.stack(losses).mean().detach() if rank else torch.zeros(())])
        dist.all_reduce(totals)
        nn.utils.clip_grads_with_norm_(weights, _CLIP, totals[0].sqrt())
        optimizer.step()
        optimizer.zero_grad()
        turns.end_step(totals[1].item(), final=step + 1 == request["steps"])
    dist.destroy_process_group()
