"""One float64 process under `torch.optim.Muon`, on matrices that are shaped as in a Hugging Face model."""

from unittest import mock

import torch
from reference import Reference

ROWS = ("heads.query", "kv_heads.key", "kv_heads.value", "columns.gate", "columns.up")
COLUMNS = ("heads.output", "columns.down")


def reference_for(setup):
    reference, train = Reference(setup), setup.config.train
    if train.optimizer == "muon":
        ratio = 1 if train.muon_lr is None else train.muon_lr / train.lr
        options = {"momentum": train.muon_momentum, "adjust_lr_fn": train.muon_adjust_lr}
        reference.optimizer = WithMuon(
            reference.optimizer, reference.weights, ratio, weight_decay=train.weight_decay, **options
        )
    return reference


def in_own_precision():
    """torch's Muon rounds to bfloat16 by this one call."""
    return mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)


def matrices_of(name, values):
    """Views of the hidden matrices in one of the model's tensors, each [outputs, inputs]."""
    if name.endswith(ROWS):
        return [values.flatten(0, 1)]
    if name.endswith(COLUMNS):
        return [values.flatten(0, 1).T]
    if name.endswith("experts.gate_up"):
        return [half for expert in values for half in expert.chunk(2)]
    return list(values) if name.endswith("experts.down") else []


class WithMuon:
    """Takes the hidden matrices out of `adamw`. Their rate is `ratio` times its own."""

    def __init__(self, adamw, weights, ratio, **options):
        self.adamw, self.ratio, self.param_groups, self.state = adamw, ratio, adamw.param_groups, adamw.state
        self.hidden = {name: weight for name, weight in weights.items() if matrices_of(name, weight)}
        self.views = {name: matrices_of(name, weight.detach()) for name, weight in self.hidden.items()}
        for group in self.param_groups:
            group["params"] = [weight for weight in group["params"] if weight not in set(self.hidden.values())]
        self.muon = torch.optim.Muon([view for views in self.views.values() for view in views], **options)
        for name, weight in self.hidden.items():
            self.state[weight]["momentum_buffer"] = momentum = torch.zeros_like(weight)
            for view, part in zip(self.views[name], matrices_of(name, momentum), strict=True):
                self.muon.state[view]["momentum_buffer"] = part

    def zero_grad(self):
        self.adamw.zero_grad()
        for weight in self.hidden.values():
            weight.grad = None

    def step(self):
        self.adamw.step()
        self.muon.param_groups[0]["lr"] = self.ratio * self.param_groups[0]["lr"]
        for name, weight in self.hidden.items():
            for view, gradient in zip(self.views[name], matrices_of(name, weight.grad), strict=True):
                view.grad = gradient
        with in_own_precision():
            self.muon.step()
