"""`save_16bit_model` and `module_state_dict`: the model's state dict as stock has it with `ep_size=1`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from deepspeed import DeepSpeedEngine
from torch import Tensor

from moe.integrations.deepspeed.experts import AdoptedExperts, ModuleExperts
from moe.integrations.deepspeed.stepper import Stepper
from moe.integrations.deepspeed.stock_files import dense_entries, expert_layers, frozen_keys, write_file
from nonuniform.comm.group import Group
from nonuniform.comm.mesh import Mesh
from nonuniform.errors import InputError, Interrupted, JobError
from nonuniform.partition.moves import Moves
from nonuniform.partition.plan import Plan
from nonuniform.state.exchange import Exchange, Parcel, Route
from nonuniform.state.rows import Rows
from nonuniform.state.sharded import MASTER, WEIGHT, Shard, ShardedTensor


def save_model(
    engine: DeepSpeedEngine, stepper: Stepper, folder: str | os.PathLike[str], name: str, exclude_frozen: bool
) -> bool:
    """All ranks call it, and the first live one writes. False if a failure rolled the job back meanwhile."""
    driver, job = stepper.driver, stepper.driver.job
    path = Path(folder) / name
    if driver.arriving:
        return False

    def write(mesh: Mesh) -> None:
        weights = _whole_state_dict(engine, mesh.world, int(mesh.world.ranks[0]), exclude_frozen)
        if weights is None:
            return
        if not mesh.results_are_real():
            raise Interrupted
        with mesh.meter.doing("storage"):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(weights, path, job.rank)

    try:
        driver.together("save_16bit_model", write)
    except (OSError, RuntimeError) as error:
        raise JobError(f"{path} could not be written: {error}") from None
    return not stepper.follow_job()


def consolidated(engine: DeepSpeedEngine, stepper: Stepper, exclude_frozen: bool) -> dict[str, Any] | None:
    """All ranks call it. The leader and the first live rank get the whole state dict, and the others None."""

    def collect(mesh: Mesh) -> dict[str, Any] | None:
        world = mesh.world
        receivers = world.ranks[world.stack_flags([engine.is_leader or world.index == 0])[:, 0]].tolist()
        found = {rank: _whole_state_dict(engine, world, rank, exclude_frozen) for rank in receivers}
        return found.get(world.rank)

    return None if stepper.driver.arriving else stepper.driver.together("consolidating the weights", collect)


def _whole_state_dict(
    engine: DeepSpeedEngine, world: Group, receiver: int, exclude_frozen: bool
) -> dict[str, Any] | None:
    """None on all ranks but the `receiver`."""
    state = engine.job.state
    entries = dense_entries(engine.module, state, exclude_frozen)
    listed = {entry for entry in entries.values() if isinstance(entry, ShardedTensor)}
    wanted = [(s, t) for s, t in state.model_tensors() if t in listed or isinstance(s, AdoptedExperts)]
    rows = gather(world, engine.job.plan, wanted, receiver)
    if world.rank != receiver:
        return None
    weights = {
        key: rows[entry].view(entry.parameter.shape) if isinstance(entry, ShardedTensor) else entry
        for key, entry in entries.items()
    }
    for layer in expert_layers(state):
        weights |= _expert_entries(layer, rows, exclude_frozen)
    return weights


def state_dict(
    engine: DeepSpeedEngine, destination: dict[str, Any] | None, prefix: str, keep_vars: bool, exclude_frozen: bool
) -> dict[str, Any]:
    """It involves no other rank, as in stock, so it needs every expert here."""
    if engine.zero_optimization_partition_weights():
        raise InputError("module_state_dict has no weights under ZeRO-3; call engine.save_16bit_model on every rank")
    layers = expert_layers(engine.job.state)
    if any(size > 1 for size in engine.stock_layout.ep_sizes.values()) or any(len(e.ids) < e.count for e in layers):
        raise InputError(
            "module_state_dict would lack the experts of other ranks; call engine.save_16bit_model on every rank for "
            "the whole model, or engine.module.state_dict() for this rank's part"
        )
    weights = engine.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
    for layer in layers:
        if not isinstance(layer, ModuleExperts):
            for key in (key for number in range(layer.count) for key in layer.stock_keys(number)):
                del weights[prefix + key]
            rows = {tensor: tensor.fields[WEIGHT].read(np.arange(layer.count)) for tensor in layer.tensors.values()}
            weights |= {prefix + key: value for key, value in _expert_entries(layer, rows, exclude_frozen).items()}
    for key in frozen_keys(engine.module) if exclude_frozen else ():
        weights.pop(prefix + key, None)
    return weights


def gather(
    world: Group, plan: Plan, tensors: Iterable[tuple[Shard, ShardedTensor]], receiver: int
) -> dict[ShardedTensor, Tensor]:
    """Each of the model's `tensors` as [count, *unit_shape], in the host memory of `receiver`. The others get none.

    It comes from the owners, whose values are those of the last committed step at any moment, and one weight at a time,
    so that the receiver's device needs little room.
    """
    gathered = {}
    for shard, tensor in tensors:
        stored = tensor.pieces or tensor
        owners = plan.owners[shard.name if tensor.pieces is None else tensor.pieces.shard_name]
        units, weight = np.arange(stored.count), stored.fields[WEIGHT]
        moves = Moves(units, owners.pick(units, units), np.full_like(units, receiver))
        whole = weight.values.new_empty(stored.count * (world.rank == receiver), *stored.unit_shape)
        Exchange(world, [Parcel(Route.of(moves, world.rank), weight, Rows(whole, units))]).finish()
        if world.rank == receiver:
            values = whole.flatten()[: tensor.count * tensor.unit_size].to("cpu", copy=stored is not tensor)
            gathered[tensor] = values.view(tensor.count, *tensor.unit_shape)
    return gathered


def overwrite(tensor: ShardedTensor, values: Tensor) -> None:
    """Give an ordinary weight and its master weight the whole `values`, as far as this rank has them."""
    stored = tensor.pieces or tensor
    for rows in (stored.fields[field] for field in (WEIGHT, MASTER) if field in stored.fields):
        if tensor.pieces is not None:
            tensor.pieces.assign(rows, values)
        else:
            units = np.flatnonzero(rows.row_of >= 0)
            rows.write(units, Rows(values.view(tensor.count, -1), np.arange(tensor.count)).read(units))


def _expert_entries(
    layer: AdoptedExperts, rows: Mapping[ShardedTensor, Tensor], exclude_frozen: bool
) -> dict[str, Tensor]:
    excluded = layer.frozen() & layer.live.keys() if exclude_frozen else set()  # Parameters, but not buffers.
    kept = {name: rows[tensor] for name, tensor in layer.tensors.items() if name not in excluded}
    if not isinstance(layer, ModuleExperts):  # AutoEP stacks its experts.
        return {layer.tensors[name].name: values for name, values in kept.items()}
    return {
        key: kept[name][number].view(layer.shapes[name])
        for number in range(layer.count)
        for key, name in layer.stock_keys(number).items()
        if name in kept
    }
