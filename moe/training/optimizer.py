"""The optimizer that a run's config asks for."""

from functools import partial

from moe.training.config import Train
from moe.training.schedule import learning_rate, of_matrices
from nonuniform import AdamW, Muon


def configured_optimizer(train: Train, earlier_steps: int = 0) -> AdamW | Muon:
    shared = partial(learning_rate, train), train.betas, train.eps, train.weight_decay, train.grad_clip
    if train.optimizer == "adamw":
        return AdamW(*shared, earlier_steps=earlier_steps)
    return Muon(
        *shared,
        matrix_lr=partial(learning_rate, of_matrices(train)),
        momentum=train.muon_momentum,
        adjust_lr_fn=train.muon_adjust_lr,
        earlier_steps=earlier_steps,
    )
