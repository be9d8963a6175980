"""The update rule for each kind of optimizer that a job takes."""

import torch
from torch import nn

from nonuniform.errors import InputError
from nonuniform.state.muon import Muon, MuonRule
from nonuniform.state.optimizer import Optimizer, Rule, UnitRule
from nonuniform.state.torch_optimizer import TorchOptimizer

AnyOptimizer = Optimizer | Muon | torch.optim.Optimizer | Rule


def rule_for(
    optimizer: AnyOptimizer, model: nn.Module, device: torch.device, clip: float | None = None, schedulers: object = ()
) -> Rule:
    """`clip` and `schedulers` are for a torch optimizer. The others have their own settings for both."""
    if isinstance(optimizer, torch.optim.Optimizer):
        if clip is not None and not clip > 0:
            raise InputError(f"clip is {clip}; it must be above 0, or None for no limit")
        return TorchOptimizer(optimizer, model, clip, device)
    name = type(optimizer).__name__
    if clip is not None:
        raise InputError(f"Job's `clip` is for a torch optimizer; give {name} its own")
    if schedulers:
        raise InputError(f"Job's `schedulers` are for a torch optimizer; give {name} a function of the step as `lr`")
    if isinstance(optimizer, Rule):
        return optimizer
    if isinstance(optimizer, Muon):
        return MuonRule(optimizer, model)
    if not hasattr(optimizer, "moments"):
        raise InputError(f"a {name} is not an optimizer; pass one AdamW, Muon or torch.optim optimizer")
    return UnitRule(optimizer)
