"""Tokens [tokens, hidden] through the experts that they chose, and summed by their weights, both [tokens, k]."""

import torch
from torch import Tensor

from moe.integrations.deepspeed.experts import AdoptedExperts
from moe.layers.dispatcher import Dispatch
from moe.layers.permutation import Fanout
from nonuniform.comm.tokens import MicroBatch
from nonuniform.runtime.step import Step


def through_group(step: Step, experts: AdoptedExperts, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """All ranks of the EP group call it together."""
    # A group whose ranks are all arriving or leaving has no experts at work.
    if not experts.computing[:, step.mesh.ep.ranks].any(axis=1).all():
        choices = torch.full_like(choices, -1)
    dispatch = Dispatch(choices, experts, MicroBatch(range(0), False, step.training, step.mesh, step.plan))
    (trip,) = dispatch.trips
    rows = experts(trip.send(tokens)(), trip.counts.sizes)
    dispatch.count_in_backward(rows)
    step.mesh.meter.work += len(rows) * experts.work_per_row
    return trip.collect(rows)(weights)


def through_own_experts(experts: AdoptedExperts, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """On a rank that computes with all the experts. It needs no step and no other rank."""
    flat = choices.flatten().long() % (experts.count + 1)  # Dropped choices sort last.
    sizes = flat.bincount(minlength=experts.count + 1)[:-1].cpu().numpy()
    fanout = Fanout(flat.argsort(stable=True)[: sizes.sum()], *choices.shape)
    return fanout.combine(experts(fanout.spread(tokens), sizes), weights)
