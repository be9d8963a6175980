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
from nonuniform.state.sharded import WEIGHT, Shard, ShardedTensor


def save_model(
    engine: DeepSpeedEngine, stepper: Stepper, folder: str | os.PathLike[str], name: str, exclude_frozen: bool
) -> bool:
    """All ranks call it, and the first live one writes. False if a failure rolled the job back meanwhile."""
    driver, job = stepper.driver, stepper.driver.job
    path = Path(folder) / name
    if driver.arriving:
        return False

    def write(mesh: Mesh) -> None:
        rows = gather(mesh.world, job.plan, job.state.shards, int(mesh.world.ranks[0]))
        if mesh.world.index != 0:
            return
        if not mesh.results_are_real():
            raise Interrupted
        weights = {
            key: rows[entry].view(entry.parameter.shape) if isinstance(entry, ShardedTensor) else entry
            for key, entry in dense_entries(engine.module, job.state, exclude_frozen).items()
        }
        for layer in expert_layers(job.state):
            weights |= _expert_entries(layer, rows, exclude_frozen)
        with mesh.meter.doing("storage"):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(weights, path, job.rank)

    try:
        driver.together("save_16bit_model", write)
    except (OSError, RuntimeError) as error:
        raise JobError(f"{path} could not be written: {error}") from None
    return not stepper.follow_job()


def state_dict(
    engine: DeepSpeedEngine, destination: dict[str, Any] | None, prefix: str, keep_vars: bool, exclude_frozen: bool
) -> dict[str, Any]:
    """It involves no other rank, as in stock, so it needs every expert here."""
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


def gather(world: Group, plan: Plan, shards: Iterable[Shard], receiver: int) -> dict[ShardedTensor, Tensor]:
    """Each weight of `shards` as [count, *unit_shape] in the host memory of `receiver`, and empty on the other ranks.

    It comes from the owners, whose values are those of the last committed step at any moment, and one weight at a time,
    so that the receiver's device needs little room.
    """
    gathered = {}
    for shard in shards:
        units = np.arange(shard.count)
        moves = Moves(units, plan.owners[shard.name].pick(units, units), np.full_like(units, receiver))
        for tensor in shard.tensors.values():
            weight = tensor.fields[WEIGHT]
            whole = weight.values.new_empty(tensor.count * (world.rank == receiver), *tensor.unit_shape)
            Exchange(world, [Parcel(Route.of(moves, world.rank), weight, Rows(whole, units))]).finish()
            gathered[tensor] = whole.cpu()
    return gathered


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
