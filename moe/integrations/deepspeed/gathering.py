"""`deepspeed.zero.GatheredParameters` on the parameters of a job."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from deepspeed.runtime.zero import GatheredParameters, ZeroParamStatus
from torch import Tensor

from moe.integrations.deepspeed.partitioned import TENSOR
from moe.integrations.deepspeed.usual_loop import UsualLoop
from moe.integrations.deepspeed.whole_weights import overwrite
from moe.integrations.deepspeed.zero3 import Forwards, gathered
from nonuniform.comm.mesh import Mesh
from nonuniform.errors import InputError, JobError
from nonuniform.runtime.loop_driver import LoopDriver
from nonuniform.state.checksums import checksums
from nonuniform.state.sharded import WEIGHT, ReplicatedTensor, Shard, ShardedTensor

_NAME = "GatheredParameters"
_STRANGERS = (
    "the script gathers parameters of zero.Init that initialize has not been given, and a rank has left with its part "
    "of them; build a second model with zero.Init(enabled=False), or make it a frozen part of the first"
)
_MODIFIER_GONE = (
    "GatheredParameters has modifier_rank={}, which is gone, so its changes would be lost; use "
    "modifier_rank=engine.live_ranks[0], or None if the block only reads"
)
_EXPERTS = "GatheredParameters cannot change the experts of {}, as each rank has others; use safe_set_full_fp32_param"
_IN_A_STEP = "GatheredParameters cannot change {} between a step's first forward and its engine.step"


class Gathering:
    """It takes over the methods of stock's class, which the script may have imported already."""

    def __init__(self, driver: LoopDriver, loop: UsualLoop, forwards: Forwards) -> None:
        self._forwards = forwards
        self._driver, self._loop, self._state = driver, loop, driver.job.state
        self._places = list(self._state.model_tensors())

    def install(self) -> None:
        stock_enter, stock_exit = GatheredParameters.__enter__, GatheredParameters.__exit__
        job = self._driver.job

        def enter(context: Any) -> None:
            context.block = ExitStack()
            if not context.enabled:
                return
            ours = [parameter for parameter in context.params if hasattr(parameter, TENSOR)]
            context.params = [parameter for parameter in context.params if not hasattr(parameter, TENSOR)]
            if context.params:
                if job.mesh.world.size < torch.distributed.get_world_size():
                    raise JobError(_STRANGERS)
                stock_enter(context)
                context.block.push(lambda *error: stock_exit(context, *error))
            if ours:
                context.block.enter_context(self._block(ours, context.src_rank))
            context.params += ours

        def leave(context: Any, *error: Any) -> None:
            listed = getattr(context, "params", [])
            context.params = [parameter for parameter in listed if not hasattr(parameter, TENSOR)]
            context.block.__exit__(*error)
            context.params = listed

        GatheredParameters.__enter__, GatheredParameters.__exit__ = enter, leave

    @contextmanager
    def _block(self, parameters: Sequence[Any], modifier: int | None) -> Iterator[None]:
        """As in stock, only what `modifier` changes outlasts it."""
        driver, fetched = self._driver, self._state.fetcher.weights
        if driver.unwinding or self._forwards.is_inside:  # In a forward or a backward, a use fetches the weight.
            yield
            return
        places = self._wanted({getattr(parameter, TENSOR) for parameter in parameters})
        with gathered(driver, [fetched[tensor] for _, tensor in places if tensor in fetched], _NAME):
            values = {tensor: tensor.fields[WEIGHT].values for _, tensor in places}
            kept = {tensor: own.clone() for tensor, own in values.items() if tensor not in fetched}
            before = [_checksum(own) for own in values.values()] if modifier is not None else []
            completed = driver.job.completed
            statuses = [parameter.ds_status for parameter in parameters]
            for parameter in parameters:
                parameter.ds_status = ZeroParamStatus.AVAILABLE
            try:
                yield
            finally:
                for parameter, status in zip(parameters, statuses, strict=True):
                    parameter.ds_status = status
            if driver.job.completed > completed and modifier is not None:
                raise InputError("a step cannot be taken inside GatheredParameters with a modifier_rank")
            if driver.job.completed != completed:
                return  # An update or a rollback has replaced the values.
            left = {tensor: _now(tensor, own) for tensor, own in values.items()}
            for tensor, own in kept.items():
                left[tensor] = left[tensor].clone()
                _restore(tensor, values[tensor], own)
            if modifier is not None and not driver.arriving:
                self._write(places, list(left.values()), before, modifier)

    def _wanted(self, tensors: set[ShardedTensor]) -> list[tuple[Shard, ShardedTensor]]:
        """With those of the other ranks, since one may have no expert of a layer."""
        wanted = np.array([tensor in tensors for _, tensor in self._places])
        if not self._driver.arriving:
            wanted = self._driver.together(_NAME, lambda mesh: mesh.world.stack_flags(wanted).sum(axis=0))
        return [self._places[index] for index in np.flatnonzero(wanted)]

    def _write(
        self, places: Sequence[tuple[Shard, ShardedTensor]], left: list[Tensor], before: list[Tensor], modifier: int
    ) -> None:
        """Make the values that `modifier` has `left` the job's. If it is gone, another rank's changes will do."""
        driver = self._driver
        changed = (torch.cat([_checksum(own) for own in left]) != torch.cat(before)).tolist()

        def share(mesh: Mesh) -> dict[int, Tensor] | None:
            world = mesh.world
            told = world.stack_flags(changed)
            source = modifier if modifier in world.ranks else int(world.ranks[0])
            indices = np.flatnonzero(told[world.ranks.searchsorted(source)]).tolist()
            if source != modifier and not indices:
                return None
            for shard, tensor in (places[index] for index in indices):
                if not isinstance(tensor, ReplicatedTensor):
                    raise InputError(_EXPERTS.format(shard.name))
                if self._loop.has_run:
                    raise InputError(_IN_A_STEP.format(tensor.name))
            if driver.step is not None:
                driver.step.transfer.finish()
            return {index: world.copy_from(source, left[index]) for index in indices}

        if (shared := driver.together(f"the end of {_NAME}", share)) is None:
            raise JobError(_MODIFIER_GONE.format(modifier))
        self._state.await_copy()
        for index, values in shared.items():
            overwrite(places[index][1], values)


def _now(tensor: ShardedTensor, shown: Tensor) -> Tensor:
    """The values that the script has left, which may have assigned to `parameter.data`."""
    if isinstance(tensor, ReplicatedTensor) and tensor.fields[WEIGHT].values is shown:
        return tensor.parameter.data.to(shown).reshape(shown.shape)
    return shown


def _restore(tensor: ShardedTensor, shown: Tensor, kept: Tensor) -> None:
    """Undo the script's changes to a weight that is on every rank."""
    if not torch.equal(shown, kept):
        shown.data.copy_(kept)
    if isinstance(tensor, ReplicatedTensor):
        tensor.parameter.data = shown.view(tensor.parameter.shape)


def _checksum(values: Tensor) -> Tensor:
    return checksums(values.contiguous().view(1, -1)) if values.numel() else values.new_zeros(1, dtype=torch.int64)
