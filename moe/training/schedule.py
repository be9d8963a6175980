"""The learning rate of each step."""

import math

from moe.training.config import Train


def learning_rate(train: Train, step: int) -> float:
    """Of the `step`th step, from 1. The cosine starts at the full rate, so that no step has rate 0."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    if train.schedule == "constant":
        return train.lr
    done = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    return train.lr * (train.min_lr_ratio + (1 - train.min_lr_ratio) * (1 + math.cos(math.pi * done)) / 2)
