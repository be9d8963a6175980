"""The learning rate of each step."""

import math

from moe.training.config import Train

_NOTABLE_CHANGE = 1e-3


def learning_rate(train: Train, step: int) -> float:
    """Of the `step`th step, from 1. A decay starts at the full rate, so that no step has rate 0."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    before_decay = train.warmup_steps if train.decay_steps is None else train.steps - train.decay_steps
    if train.schedule == "constant" or step <= before_decay + 1:
        return train.lr
    done = (step - 1 - before_decay) / (train.steps - before_decay)
    left = (1 + math.cos(math.pi * done)) / 2 if train.schedule == "cosine" else 1 - done
    return train.lr * (train.min_lr_ratio + (1 - train.min_lr_ratio) * left)


def of_matrices(train: Train) -> Train:
    """With the peak rate of Muon's matrices as `lr`."""
    return train if train.muon_lr is None else train.model_copy(update={"lr": train.muon_lr})


def jump_warning(before: Train, now: Train, step: int) -> str | None:
    """Says so if a run that was saved at `step` goes on at neither the rate that it had nor the one that was due."""
    if jump := _jump(before, now, step):
        rate = "the learning rate"
    elif jump := _jump(of_matrices(before), of_matrices(now), step):
        rate = "the learning rate of Muon's matrices"
    else:
        return None
    keys = ("steps", "lr", "muon_lr", "schedule", "warmup_steps", "decay_steps", "min_lr_ratio")
    changes = ", ".join(
        f"train.{key} was {getattr(before, key)}" for key in keys if getattr(before, key) != getattr(now, key)
    )
    return f"{rate} jumps {jump} ({changes})"


def _jump(before: Train, now: Train, step: int) -> str | None:
    last, due, coming = learning_rate(before, step), learning_rate(before, step + 1), learning_rate(now, step + 1)
    if any(math.isclose(coming, rate, rel_tol=_NOTABLE_CHANGE) for rate in (last, due)):
        return None
    return f"from {last:.4g} at step {step} to {coming:.4g} at step {step + 1}"
