"""Which weights get optimizer state. It is settled at `initialize`, whatever the script freezes or unfreezes later."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from moe.integrations.deepspeed.experts import AdoptedExperts

Unfrozen = dict[str, Callable[[], bool]]
"""By name, each frozen weight that gets no optimizer state, and a test of whether the script has unfrozen it."""


@contextmanager
def as_trained(model: nn.Module, optimizer: torch.optim.Optimizer, wrapped: bool) -> Iterator[Unfrozen]:
    """Inside, just those weights require a gradient.

    A bare optimizer trains any weight of its groups that gets a gradient, and stock clips all gradients. Stock's
    wrappers know only the weights of its groups that were not frozen at the start.
    """
    listed = {parameter for group in optimizer.param_groups for parameter in group["params"]}

    def is_trained(parameter: Tensor) -> bool:
        if wrapped:
            return parameter in listed and parameter.requires_grad
        return parameter.is_floating_point() and (parameter in listed or parameter.requires_grad)

    left_out: Unfrozen = {}
    for path, experts in ((p, m) for p, m in model.named_modules() if isinstance(m, AdoptedExperts)):
        for name, (first, *_) in experts.originals.items():
            experts.set_trained(name, is_trained(first))
            if not is_trained(first):
                left_out[f"{path}.{name}"] = partial(_is_unfrozen, experts, name)
    flags = {parameter: parameter.requires_grad for parameter in model.parameters()}
    for name, parameter in model.named_parameters():
        if not is_trained(parameter) and not parameter.requires_grad:
            left_out[name] = partial(getattr, parameter, "requires_grad")
    for parameter in flags:
        parameter.requires_grad_(is_trained(parameter))
    try:
        yield left_out
    finally:
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)


def _is_unfrozen(experts: AdoptedExperts, name: str) -> bool:
    return name not in experts.frozen()
