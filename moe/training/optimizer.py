"""The optimizer that a run's config asks for."""

from functools import partial

from torch import nn

from moe.training.schedule import learning_rate
from moe.training.setup import Setup
from nonuniform import AdamW
from nonuniform.state.optimizer import Optimizer


def optimizer_for(setup: Setup, model: nn.Module) -> Optimizer:
    train = setup.config.train
    lr = partial(learning_rate, train)
    return AdamW(lr, train.betas, train.eps, train.weight_decay, train.grad_clip, earlier_steps=setup.earlier_steps)
