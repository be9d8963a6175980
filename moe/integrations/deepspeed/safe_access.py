"""`deepspeed.utils.safe_*` under ZeRO. They call methods that stock's optimizer puts on each parameter, as we do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moe.integrations.deepspeed.experts import AdoptedExperts
from moe.integrations.deepspeed.gradients import Gradients
from moe.integrations.deepspeed.optimizer import ClientOptimizer
from moe.integrations.deepspeed.stock_files import expert_layers
from moe.integrations.deepspeed.whole_weights import overwrite
from nonuniform.comm.group import Group
from nonuniform.comm.mesh import Mesh
from nonuniform.copies import to_device
from nonuniform.errors import InputError, JobError
from nonuniform.partition.layout import Ints
from nonuniform.partition.moves import Moves
from nonuniform.partition.plan import Plan
from nonuniform.runtime.loop_driver import LoopDriver
from nonuniform.runtime.step import Step
from nonuniform.state.exchange import Exchange, Parcel, Route
from nonuniform.state.pieces import PieceTensor
from nonuniform.state.rows import Rows, row_lookup
from nonuniform.state.sharded import MASTER, WEIGHT, ReplicatedTensor, Shard, ShardedTensor

_NO_GRADIENT = "a gradient is available only between the last engine.backward of a step and engine.step, as in stock"
_Key = tuple[ShardedTensor, str]


class SafeAccess:
    """As in stock, a new weight takes effect in the next update, and the model has the old one until then."""

    def __init__(self, driver: LoopDriver, rule: ClientOptimizer, gradients: Gradients) -> None:
        self._driver, self._job, self._rule, self._gradients = driver, driver.job, rule, gradients
        self._pending: dict[_Key, dict[int, Tensor]] = {}
        self._set_at = (0, 0)
        """The job's step and its number of ranks when the first of those values was set."""
        self._fetched: dict[tuple[_Key, int], Rows] = {}
        self._gradients_are_real: bool | None = None
        self._expert_gradients: dict[ShardedTensor, Rows] = {}
        """This rank's copy of its experts' summed gradients, where the job keeps those in pieces."""
        self._changed_gradients: set[ShardedTensor] = set()
        self._cut_experts = [
            (shard, tensor)
            for shard, tensor in self._job.state.model_tensors()
            if isinstance(shard, AdoptedExperts) and tensor.pieces is not None and tensor.trainable
        ]
        self._is_attached = False
        self.sets_at_once: Callable[[], bool] = lambda: False
        """Whether a new value of an ordinary float32 weight reaches the model before the update, as under ZeRO-3."""

    @property
    def pending(self) -> dict[_Key, dict[int, Tensor]]:
        """The values that the script has set, by unit. An update uses them up, and a rollback undoes them."""
        if not self._pending or self._set_at[0] != self._job.completed:
            self._pending, self._set_at = {}, (self._job.completed, self._job.mesh.world.size)
        return self._pending

    def forget(self) -> None:
        """Drop what has been asked of other ranks. All ranks call it at the same point, so that all ask again."""
        self._fetched, self._gradients_are_real = {}, None
        self._expert_gradients, self._changed_gradients = {}, set()

    def attach(self) -> None:
        """Give every trained parameter the methods, also those of experts that come to this rank later."""
        self._is_attached = True
        for shard, tensor in self._job.state.model_tensors():
            if not isinstance(shard, AdoptedExperts):
                vars(tensor.parameter).update(self._methods(shard, tensor, np.arange(shard.count), tensor.parameter))
        for experts in expert_layers(self._job.state):
            experts.mark_parameters(partial(self._methods, experts))

    def return_gradients(self, step: Step) -> None:
        """Bring what the script has set in its copy of the experts' gradients to their pieces. All ranks call it."""
        if not self._cut_experts or self._gradients.to_mean is None:
            return
        world = step.mesh.world
        told = world.stack_flags(tensor in self._changed_gradients for _, tensor in self._cut_experts)
        for shard, tensor in (self._cut_experts[index] for index in np.flatnonzero(told.any(axis=0))):
            assert tensor.pieces is not None
            offered = shard.ids[: len(shard.ids) * (tensor in self._changed_gradients)]
            arrived = _fetch(world, tensor, self._expert_gradients[tensor], offered, np.arange(tensor.count))
            gradient = tensor.pieces.gradient_rows()
            tensor.pieces.assign(gradient, _merged(world, step.plan, tensor.pieces, gradient, arrived))

    def before_update(self, step: Step) -> None:
        """Bring the pending values to their owners, for the update. All ranks call it together."""
        if not self._is_attached:
            return
        world, fields = step.mesh.world, (WEIGHT, *self._rule.moments)
        if not world.stack_flags([self.pending]).any():
            return
        places = [(shard, tensor, field) for shard, tensor in self._job.state.model_tensors() for field in fields]
        has_shrunk = bool(self.pending) and world.size < self._set_at[1]
        told = world.stack_flags((tensor, field) in self.pending for _, tensor, field in places)
        for shard, tensor, field in (places[index] for index in np.flatnonzero(told.any(axis=0))):
            values = self.pending.get((tensor, field), {})
            offered = np.array(list(values), np.int64)
            rows = _empty_rows(tensor, offered, world.device)
            for row, value in zip(rows.values, values.values(), strict=True):
                row.copy_(value)
            wanted = shard.owned if tensor.pieces is None else np.arange(tensor.count)
            arrived = _fetch(world, tensor, rows, offered, wanted)
            positions = np.flatnonzero(arrived.row_of[wanted] >= 0)
            if world.stack_flags([len(positions) < len(wanted) and has_shrunk]).any():
                raise JobError(f"a rank has left with the values that safe_set_* had set for its part of {tensor.name}")
            if (pieces := tensor.pieces) is None:
                self._rule.overwrites[tensor, field] = (
                    to_device(positions, world.device),
                    arrived.read(wanted[positions]),
                )
                continue
            step.transfer.finish()
            stored = pieces.exact if field == WEIGHT else pieces.fields[field]
            whole = _merged(world, step.plan, pieces, stored, arrived)
            if len(owned := np.flatnonzero(stored.row_of >= 0)):
                everything = torch.arange(len(owned), device=world.device)
                self._rule.overwrites[pieces, field] = everything, pieces.part_of(whole, owned)

    def after_step(self) -> None:
        self._rule.overwrites.clear()

    def _methods(self, shard: Shard, tensor: ShardedTensor, units: Ints, parameter: Tensor) -> dict[str, Any]:
        if not tensor.trainable:
            return {}
        place = shard, tensor, units, parameter.shape
        return {
            "_hp_mapping": None,
            "get_full_hp_param": partial(self._get, *place),
            "set_full_hp_param": partial(self._set, *place),
            "get_full_hp_grad": partial(self._get_gradient, *place),
            "set_full_hp_grad": partial(self._set_gradient, *place),
        }

    def _get(self, shard: Shard, tensor: ShardedTensor, units: Ints, shape: Any, key: str | None = None) -> Tensor:
        field = self._field(key)
        stored = MASTER if field == WEIGHT and MASTER in tensor.fields else field
        stays = tensor.pieces is None or self._job.state.fetcher.goes_stale
        is_here = (stored == WEIGHT and stays) or self._driver.arriving
        rows = tensor.fields[WEIGHT] if is_here else self._fetch_state(shard, tensor, stored)
        values = rows.read(units).to(tensor.state_dtype, copy=True)
        for row, unit in zip(values, units.tolist(), strict=True):
            row.copy_(self.pending.get((tensor, field), {}).get(unit, row))
        return values.view(shape)

    def _set(
        self, _: Shard, tensor: ShardedTensor, units: Ints, shape: Any, value: Tensor, key: str | None = None
    ) -> None:
        field = self._field(key)
        if self._driver.arriving:  # The job made this change when its scripts were at this line.
            return
        rows = (
            value.detach().to(self._job.device, tensor.state_dtype, copy=True).reshape(len(units), *tensor.unit_shape)
        )
        is_own_master = field == WEIGHT and isinstance(tensor, ReplicatedTensor) and MASTER not in tensor.fields
        if not (is_own_master and self.sets_at_once()):
            self.pending.setdefault((tensor, field), {}).update(zip(units.tolist(), rows, strict=True))
            return

        def share(mesh: Mesh) -> Tensor:
            if self._driver.step is not None:
                self._driver.step.transfer.finish()
            return mesh.world.copy_from(int(mesh.world.ranks[0]), rows)

        shared = self._driver.together(f"safe_set of {tensor.name[-48:]}", share)
        self._job.state.await_copy()
        self.pending.pop((tensor, field), None)
        overwrite(tensor, shared)

    def _get_gradient(self, _: Shard, tensor: ShardedTensor, units: Ints, shape: Any) -> Tensor:
        if (factor := self._to_mean()) is None or (rows := self._gradient_rows(tensor)) is None:
            return torch.zeros(shape, dtype=tensor.state_dtype, device=self._job.device)
        return (rows.read(units) * factor).view(shape)

    def _set_gradient(self, _: Shard, tensor: ShardedTensor, units: Ints, shape: Any, value: Tensor) -> None:
        if (factor := self._to_mean()) is None or self._driver.step is None:
            return
        rows = value.detach().to(self._job.device, tensor.state_dtype).reshape(len(units), *tensor.unit_shape) / factor
        if tensor in self._expert_gradients:
            self._expert_gradients[tensor].write(units, rows)
            self._changed_gradients.add(tensor)
        elif tensor.pieces is not None:
            tensor.pieces.assign(tensor.pieces.gradient_rows(), rows)
        else:
            tensor.gradient_rows().write(units, rows)
        self._gradients.changed = True

    def _to_mean(self) -> float | None:
        """None in a step that is interrupted."""
        if self._driver.is_open and self._gradients_are_real is None:
            self._gradients_are_real = self._driver.stands("safe_get_full_grad")
            # All at once, as ranks may have different numbers of experts to ask for.
            for shard, tensor in self._cut_experts if self._gradients.to_mean is not None else ():
                if self._gradients_are_real and (rows := self._gradient_rows(tensor)) is not None:
                    own = rows.read(shard.ids).clone()
                    self._expert_gradients[tensor] = Rows(own, row_lookup(shard.ids, tensor.count))
        if self._gradients_are_real is False:
            return None
        if not self._driver.is_open or self._gradients.to_mean is None:
            raise InputError(_NO_GRADIENT)
        return self._gradients.to_mean

    def _gradient_rows(self, tensor: ShardedTensor) -> Rows | None:
        """The summed gradient, which all ranks gather if it is in pieces. None if that finds the step interrupted."""
        if (pieces := tensor.pieces) is None:
            return tensor.gradient_rows()
        if tensor in self._expert_gradients:
            return self._expert_gradients[tensor]
        step = self._driver.step

        def gather(mesh: Mesh) -> Rows | None:
            if step is None or step.mesh is not mesh:
                return None
            whole = pieces.gather(pieces.gradient_rows(), step.plan.owners[pieces.shard_name], mesh.world)
            return Rows(whole, np.arange(tensor.count))

        rows = self._driver.together(f"safe_get of the gradient {tensor.name[-32:]}", gather)
        self._gradients_are_real = rows is not None
        return rows

    def _field(self, key: str | None) -> str:
        if key is not None and key not in self._rule.moments:
            raise InputError(f"the optimizer has no state {key!r}; it has {', '.join(self._rule.moments) or 'none'}")
        return key or WEIGHT

    def _fetch_state(self, shard: Shard, tensor: ShardedTensor, field: str) -> Rows:
        """All units that this rank holds come at once, as ranks may have different numbers of experts to ask for."""
        job = self._job
        if (rows := self._fetched.get(((tensor, field), job.completed))) is None:

            def fetch(mesh: Mesh) -> Rows:
                wanted = shard.held if isinstance(shard, AdoptedExperts) else np.arange(shard.count)
                if (pieces := tensor.pieces) is not None:
                    whole = pieces.gather(pieces.fields[field], job.plan.owners[pieces.shard_name], mesh.world)
                    return Rows(whole[wanted], row_lookup(wanted, tensor.count))
                owned = np.flatnonzero(job.plan.owners[shard.name][:, job.rank])
                return _fetch(mesh.world, tensor, tensor.fields[field], owned, wanted)

            rows = self._driver.together(f"safe_get of {tensor.name[-48:]}", fetch)
            if isinstance(shard, AdoptedExperts):
                self._fetched[(tensor, field), job.completed] = rows
        return rows


def _fetch(world: Group, tensor: ShardedTensor, rows: Rows, offered: Ints, wanted: Ints) -> Rows:
    """Those of the `wanted` units that some rank has `offered` in its `rows`. All ranks call it together."""
    units = np.arange(tensor.count)
    told = world.stack_flags([*np.isin(units, offered), *np.isin(units, wanted)])
    offers, wishes = np.split(told, 2, axis=1)
    takers, sent = np.nonzero(wishes & offers.any(axis=0))
    moves = Moves(sent, world.ranks[offers.argmax(axis=0)[sent]], world.ranks[takers])
    arriving = _empty_rows(tensor, sent[takers == world.index], world.device)
    Exchange(world, [Parcel(Route.of(moves, world.rank), rows, arriving)]).finish()
    return arriving


def _merged(world: Group, plan: Plan, pieces: PieceTensor, stored: Rows, new: Rows) -> Tensor:
    """[count, *unit_shape]: the whole of `stored`, with the `new` units in it. All ranks call it together."""
    whole = pieces.gather(stored, plan.owners[pieces.shard_name], world)
    units = np.flatnonzero(new.row_of >= 0)
    Rows(whole, np.arange(len(whole))).write(units, new.read(units))
    return whole


def _empty_rows(tensor: ShardedTensor, units: Ints, device: torch.device) -> Rows:
    values = torch.empty(len(units), *tensor.unit_shape, dtype=tensor.state_dtype, device=device)
    return Rows(values, row_lookup(units, tensor.count))
