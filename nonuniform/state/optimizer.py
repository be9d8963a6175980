"""The update: purely local, and the same on every owner of a unit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from nonuniform.comm.mesh import Mesh
from nonuniform.errors import InputError
from nonuniform.partition.plan import Plan
from nonuniform.state.model import ModelState, Needs
from nonuniform.state.sharded import MASTER, WEIGHT, ShardedTensor
from nonuniform.torch_private import divide_all, is_view

_VECTOR = 16
"""The values in a CPU's widest register."""


class Owned(NamedTuple):
    """The rows of one tensor that this rank updates, all [owned units, *unit_shape]."""

    tensor: ShardedTensor
    weight: Tensor
    gradient: Tensor
    moments: list[Tensor]


class Optimizer(Protocol):
    """An update rule that treats each unit by itself."""

    @property
    def moments(self) -> Sequence[str]:
        """The names of its state tensors, each shaped like the weight and starting at zero."""

    @property
    def clip(self) -> float | None:
        """The most that the gradient's norm may be."""

    def learning_rate(self, step: int) -> float: ...

    def update(self, rows: Sequence[Owned], step: int, divisor: float) -> None:
        """Take the `step`th step (from 1) in place, with each gradient divided by `divisor`."""


class Rule(ABC):
    """What a job needs of any optimizer, for one model."""

    clip: float | None
    """The most that the gradient's norm may be."""

    @abstractmethod
    def needs(self, tensor: ShardedTensor) -> Needs:
        """What it keeps for a weight that is trained."""

    @abstractmethod
    def learning_rate(self, step: int) -> float: ...

    def prepare(self, state: ModelState, plan: Plan, mesh: Mesh, divisor: float) -> None:  # noqa: B027
        """Fetch what `update` needs from other ranks, and change no state. All members call it before they vote."""

    def abandon(self) -> None:  # noqa: B027
        """Forget what `prepare` has kept, between two generations."""

    @abstractmethod
    def update(self, rows: Sequence[Owned], step: int, divisor: float) -> None:
        """As for an `Optimizer`."""


class UnitRule(Rule):
    """The rule of an `Optimizer`."""

    clip = property(lambda self: self._optimizer.clip)  # type: ignore[assignment]

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def needs(self, tensor: ShardedTensor) -> Needs:
        if tensor.pieces is not None and not getattr(self._optimizer, "elementwise", False):
            raise InputError(
                f"parallel.fsdp gives {type(self._optimizer).__name__} flat pieces in place of units; if it updates "
                "each value by itself, give it the attribute `elementwise = True`, and otherwise unset parallel.fsdp"
            )
        return Needs(self._optimizer.moments)

    def learning_rate(self, step: int) -> float:
        return self._optimizer.learning_rate(step)

    def update(self, rows: Sequence[Owned], step: int, divisor: float) -> None:
        self._optimizer.update(rows, step, divisor)


@dataclass(frozen=True)
class AdamW:
    """Fused AdamW.

    Args:
        lr: The learning rate: a number, or a function of the step, from 1.
        betas: The decay rates of the two moments.
        eps: Added to the root of the second moment.
        weight_decay: Decoupled weight decay. Ordinary parameters that are vectors are not decayed.
        clip: The most that the gradient's global norm may be, or None for no limit.
        earlier_steps: The steps that the moments had taken before this job's first. The bias correction counts them.
    """

    lr: float | Callable[[int], float] = 1e-3
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0.1
    clip: float | None = 1.0
    earlier_steps: int = 0

    moments = ("exp_avg", "exp_avg_sq")
    elementwise = True

    def learning_rate(self, step: int) -> float:
        return self.lr(step) if callable(self.lr) else self.lr

    def update(self, rows: Sequence[Owned], step: int, divisor: float) -> None:
        with in_whole_vectors(rows) as pieces:
            self._update(pieces, step, divisor)

    def _update(self, rows: Sequence[Owned], step: int, divisor: float) -> None:
        for decay, dtype in {(owned.tensor.decay, owned.weight.dtype) for owned in rows}:
            group = [owned for owned in rows if (owned.tensor.decay, owned.weight.dtype) == (decay, dtype)]
            gradients, device = [owned.gradient for owned in group], group[0].weight.device
            # The kernel can divide on its way, but only by a float32.
            if dtype == torch.float64:
                divide_all(gradients, divisor)
            number = partial(torch.full, dtype=torch.float32, device=device)  # Whatever the script's default type.
            adamw(
                [owned.weight for owned in group],
                gradients,
                [owned.moments[0] for owned in group],
                [owned.moments[1] for owned in group],
                [],
                list(number((len(group),), self.earlier_steps + step - 1.0).unbind()),
                fused=True,
                grad_scale=None if dtype == torch.float64 else number((), divisor),
                amsgrad=False,
                beta1=self.betas[0],
                beta2=self.betas[1],
                lr=self.learning_rate(step),
                weight_decay=self.weight_decay if decay else 0.0,
                eps=self.eps,
                maximize=False,
            )


@contextmanager
def in_whole_vectors(rows: Sequence[Owned]) -> Iterator[list[Owned]]:
    """`rows` in pieces that an element-wise rule updates to the same bits, wherever a unit lies among them.

    On a CPU, torch's fused kernels round the values after a tensor's last whole vector in another way. Ranks have their
    units in different rows, so the copies would drift apart. Those values are therefore updated in a padded copy.
    """
    pieces, tails = [], []
    for owned in rows:
        odd = owned.weight.numel() % _VECTOR
        if not odd or not owned.weight.is_cpu or owned.tensor.count == 1:
            pieces.append(owned)
            continue
        flat = [owned.weight.view(-1), owned.gradient.flatten(), *(moment.view(-1) for moment in owned.moments)]
        padded = [F.pad(values[-odd:], (0, _VECTOR - odd)) for values in flat]
        tails += [(values[-odd:], copy[:odd]) for values, copy in zip(flat, padded, strict=True)]
        for weight, gradient, *moments in (padded, [values[:-odd] for values in flat]):
            if len(weight):
                pieces.append(Owned(owned.tensor, weight, gradient, moments))
    yield pieces
    for tail, updated in tails:
        tail.copy_(updated)


def gradient_divisor(rule: Rule, count: float, norm: float) -> float:
    """What averages and clips a gradient that is summed over `count` terms, and whose mean has `norm`."""
    return count * (max((norm + 1e-6) / rule.clip, 1.0) if rule.clip else 1.0)


@torch.no_grad()
def apply_update(state: ModelState, rule: Rule, step: int, count: float, norm: float) -> None:
    """Update the units that this rank owns, from gradients summed over `count` terms whose mean has `norm`."""
    owning = [(shard.owned, tensor) for shard, tensor in state.tensors() if tensor.trainable and len(shard.owned)]
    rows = [
        Owned(
            tensor,
            tensor.exact.read(units),
            tensor.gradient_rows().read(units),
            [tensor.fields[moment].values for moment in tensor.moments],
        )
        for units, tensor in owning
    ]
    state.await_copy()
    rule.update(rows, step, gradient_divisor(rule, count, norm))
    for (units, tensor), owned in zip(owning, rows, strict=True):
        if MASTER in tensor.fields or not is_view(owned.weight):
            tensor.fields[WEIGHT].write(units, owned.weight)
