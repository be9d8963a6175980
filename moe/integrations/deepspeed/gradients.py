"""The job's gradients in `parameter.grad` wherever stock has them there, so that a script can read and change them."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moe.integrations.deepspeed.experts import AdoptedExperts
from moe.integrations.deepspeed.optimizer import ClientOptimizer
from moe.integrations.deepspeed.zero2 import Reductions
from nonuniform.errors import InputError
from nonuniform.runtime.loop_driver import LoopDriver
from nonuniform.runtime.step import Step
from nonuniform.state.checksums import checksums
from nonuniform.state.sharded import WEIGHT, ReplicatedTensor, Shard, ShardedTensor

_DIVERGED = (
    "the ranks changed the summed gradients in different ways, as clip_grad_norm_ does where ranks have different "
    "experts. Stock would let their copies of the weights drift apart; set gradient_clipping in the config instead"
)


class _Shown(NamedTuple):
    tensor: ShardedTensor
    values: Tensor
    """The gradient's rows, or a copy of them in the weight's type."""
    parts: list[tuple[Tensor, Tensor]]
    """Each parameter, with the view of `values` that it was given."""
    checksum: Tensor | None
    """None if a change needs no action. `grad.data` can be changed without a trace in its version."""


class Gradients:
    """Those of the usual loop's open step."""

    def __init__(self, driver: LoopDriver, rule: ClientOptimizer, reductions: Reductions) -> None:
        self._driver, self._state, self._rule, self._reductions = driver, driver.job.state, rule, reductions
        self._shown: list[_Shown] = []
        self.to_mean: float | None = None
        """Once they are summed over the ranks: the factor that makes them stock's, those of the scaled mean loss."""
        self.changed = False
        """Whether the script has changed them since."""

    def forget(self) -> None:
        for shown in self._shown:
            for parameter, _ in shown.parts:
                parameter.grad = None
        self._shown, self.to_mean, self.changed = [], None, False

    def sum(self, step: Step, scale: float) -> None:
        """Sum them over the ranks. Stock's would be `scale` times the gradient of the summed loss."""
        self._driver.together("the last backward of a step", lambda _: None)
        self._reductions.send_late(step)
        step.sum_gradients()
        self.to_mean = scale / step.gradient_scale

    def show(self, step: Step | None) -> None:
        """Put them in `grad`. With no `step`, as it is interrupted, they are zeros."""
        if step is not None and self.to_mean not in (None, 1):
            for _, tensor in self._trained():
                tensor.gradient_rows().values.mul_(self.to_mean)
            step.gradient_scale *= self.to_mean
            self.to_mean = 1
        for shard, tensor in self._trained():
            if step is None:
                values = torch.zeros_like(tensor.fields[WEIGHT].values)
            else:
                values = tensor.gradient_rows().values.to(tensor.dtype)
            parts = [part for part in _parts(shard, tensor, values) if part[0].requires_grad]
            for parameter, view in parts:
                parameter.grad = view.detach()  # Another object, since a script may assign to `grad.data`.
            watched = step is not None and (self.to_mean is not None or tensor.dtype != tensor.state_dtype)
            if parts:
                self._shown.append(_Shown(tensor, values, parts, _checksum(values) if watched else None))

    def before_backward(self) -> None:
        """Make them ready to be added to."""
        step, summed = self._driver.step, self.to_mean is not None
        if step is not None:
            self._take_back()
            if summed:
                step.undo_sum()
        self.forget()

    def before_update(self, step: Step) -> None:
        """Take over the script's changes, so that all copies of a weight get one update. All ranks call it together."""
        self._driver.together("engine.step", lambda _: None)
        cleared, tensors = self._take_back(), [tensor for _, tensor in self._trained()]
        changed, *absent = step.mesh.world.stack_flags([self.changed, *(tensor in cleared for tensor in tensors)]).T
        is_summed = self.to_mean is not None
        if not is_summed:
            self._reductions.send_late(step)
        self._rule.cleared = {t for t, ranks in zip(tensors, absent, strict=True) if is_summed and ranks.any()}
        if is_summed and changed.any():
            self._refuse_divergence(step)
            step.undo_sum()  # The second sum brings the changes to the copies that no script sees.

    def _take_back(self) -> set[ShardedTensor]:
        """Returns the tensors whose `grad` the script has set to None."""
        cleared, differences = set(), {}
        for shown in self._shown:
            for parameter, view in shown.parts:
                if parameter.grad is None:
                    view.zero_()
                elif parameter.grad.data_ptr() != view.data_ptr():
                    view.copy_(parameter.grad.detach())
            if all(parameter.grad is None for parameter, _ in shown.parts):
                cleared.add(shown.tensor)
            if shown.checksum is not None:
                differences[shown.tensor] = _checksum(shown.values) != shown.checksum
        differing = torch.cat(list(differences.values())).tolist() if differences else []
        edited = {tensor for tensor, differs in zip(differences, differing, strict=True) if differs}
        for shown in self._shown:
            if shown.tensor in edited and shown.tensor.dtype != shown.tensor.state_dtype:
                shown.tensor.gradient_rows().values.copy_(shown.values)
        self.changed |= bool(edited)
        return cleared

    def _refuse_divergence(self, step: Step) -> None:
        world = step.mesh.world
        dense = [t.gradient_rows().values for _, t in self._trained() if isinstance(t, ReplicatedTensor)]
        own = zlib.crc32(world.to_host(torch.cat([_checksum(values) for values in dense])).tobytes()) if dense else 0
        told = zip(world.stack_bytes(own.to_bytes(4)), step.plan.speeds[world.ranks], strict=True)
        if len({checksum for checksum, speed in told if speed}) > 1 and step.mesh.results_are_real():
            raise InputError(_DIVERGED)

    def _trained(self) -> Iterator[tuple[Shard, ShardedTensor]]:
        return ((shard, tensor) for shard, tensor in self._state.tensors() if tensor.trainable)


def _parts(shard: Shard, tensor: ShardedTensor, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The script's parameters for `tensor`, each with its view of `rows` [held, *unit_shape]."""
    if isinstance(shard, AdoptedExperts):
        return shard.live_parts(tensor, rows)
    return [(tensor.parameter, rows.view_as(tensor.parameter))]


def _checksum(values: Tensor) -> Tensor:
    return checksums(values.reshape(1, -1))
