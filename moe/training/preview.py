"""The layout that a job would have, from the planners that the job itself uses."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from moe.placement.describe import describe_experts
from moe.training.config import Config
from moe.training.memory import check_memory_limit, check_model_fits
from moe.training.plan_limits import bounded_effort, check_plannable
from nonuniform.errors import InputError
from nonuniform.metrics.events import Event
from nonuniform.partition.layout import Floats, Ints
from nonuniform.partition.plan import Plan
from nonuniform.partition.planner import Planner
from nonuniform.partition.shares import Shares
from nonuniform.partition.splits import replica_speeds
from nonuniform.partition.units import UnitSet
from nonuniform.runtime.describe import describe_layout
from nonuniform.runtime.describe_shares import describe_shares

MAX_LOADS_BYTES = 64 << 20


@dataclass(frozen=True)
class Preview:
    layout: Event
    memory: Ints
    """[world]: bytes of weights, gradients and optimizer state."""
    speeds: Floats
    """[dp]"""
    lost: dict[str, list[int]]
    """The units whose every copy was on a failed rank."""
    parameters: int


def preview(
    config: Config, hosts: int, failed: Sequence[int], loads: Sequence[Floats] | None, experts: bool = True
) -> Preview:
    """Plan the healthy job for `loads`, one [experts] for each MoE layer, and replan from it for `failed`.

    Without `experts`, the layout does not say how each expert's tokens are shared, which is most of a large one.
    """
    check_model_fits(config)
    check_plannable(config)
    copies = config.parallel.copies(hosts)
    import torch  # Only now, so that bad input is told quickly.

    from moe.training.describe import planned_shares, unit_parameters
    from moe.training.optimizer import configured_optimizer
    from moe.training.recipe import language_model
    from nonuniform.state.degrees import apply_degrees
    from nonuniform.state.model import find_shards, unit_set
    from nonuniform.state.rules import rule_for

    with bounded_effort():
        with torch.device("meta"):
            shards = find_shards(model := language_model(config, copies))
        apply_degrees(model, config.parallel.layout(hosts))
        rule = rule_for(configured_optimizer(config.train), model, torch.device("meta"))
        sets = [unit_set(shard, rule.needs) for shard in shards]
        measured = dict(zip((shard.name for shard in shards if shard.load), loads or (), strict=False))
        parameters = sum(shard.count * unit_parameters(shard) for shard in shards)
        planner = _planner(config, hosts, sets)
        divide = partial(planned_shares, config, planner, model, shards)
        return _plan(divide, planner, failed, measured, experts, parameters)


def _planner(config: Config, hosts: int, sets: list[UnitSet]) -> Planner:
    limit = config.resilience.memory_limit_gb
    planner = Planner(
        config.parallel.layout(hosts),
        sets,
        config.parallel.shard_optimizer,
        limit and limit * 1e9,
        fsdp=config.parallel.fsdp,
        state_copies=config.parallel.state_copies,
        share_heads=bool(config.parallel.lend_tokens),
    )
    if limit is not None:
        # If no replica fits, the planner would find that out by parking them one at a time.
        fullest = planner.layout.by_replica(planner.memory(planner.home)).max(axis=1)
        check_memory_limit(config, int(fullest.min()))
    return planner


def _plan(
    divide: Callable[[Plan], Shares],
    planner: Planner,
    failed: Sequence[int],
    measured: dict[str, Floats],
    experts: bool,
    parameters: int,
) -> Preview:
    layout = planner.layout
    target = planner.target(np.ones(layout.world), None, measured, thorough=True)
    alive = ~np.isin(np.arange(layout.world), failed)
    left = Plan.settled(planner, target).only(alive)
    if failed:
        target = planner.target(alive.astype(np.float64), left.computing, measured, thorough=True)
    plan, speeds = Plan.settled(planner, target), replica_speeds(layout, target.speeds)
    shares = divide(plan)
    batch = shares.batch
    event = describe_layout(planner, plan, batch) | describe_shares(layout, shares)
    if experts:
        event |= describe_experts(planner, plan, batch, measured)
    return Preview(event, planner.memory(target.placements), speeds, left.lost(), parameters)


def read_loads(path: Path, config: Config) -> list[Floats]:
    layers = len(config.model.moe_layers)
    wanted = f"{layers} lists (one for each MoE layer) of {config.model.num_experts} token counts"
    try:
        with path.open("rb") as file:
            if len(data := file.read(MAX_LOADS_BYTES + 1)) > MAX_LOADS_BYTES:
                raise InputError(f"--loads: {path} is over {MAX_LOADS_BYTES >> 20} MiB, the limit")
    except OSError as error:
        raise InputError(f"--loads: cannot read {path}: {error.strerror}") from None
    try:
        loads = np.array(json.loads(data), np.float64)
    except (ValueError, TypeError, RecursionError, OverflowError):
        raise InputError(f"--loads: {path} must be JSON: {wanted}") from None
    if loads.shape != (layers, config.model.num_experts) and (layers or loads.size):
        raise InputError(f"--loads: {path} has shape {list(loads.shape)}; it must hold {wanted}")
    if not ((loads >= 0) & (loads < 2**63)).all():
        raise InputError(f"--loads: {path} has a count that is negative or not finite")
    return list(loads)
