"""The layout that a job would have, from the planners that the job itself uses."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from moe.placement.describe import describe_experts
from moe.training.config import Config
from moe.training.memory import Duty, check_memory_limit, check_model_fits
from moe.training.plan_limits import bounded_effort, check_plannable
from nonuniform.errors import InputError
from nonuniform.metrics.events import Event
from nonuniform.partition.layout import Floats, Ints
from nonuniform.partition.plan import Plan
from nonuniform.partition.planner import Planner, Target
from nonuniform.partition.shares import Shares
from nonuniform.partition.splits import replica_speeds
from nonuniform.partition.timing import Lent, team_loans
from nonuniform.partition.units import UnitSet
from nonuniform.runtime.describe import describe_layout, described_replicas
from nonuniform.runtime.describe_shares import describe_shares

MAX_LOADS_BYTES = 64 << 20


@dataclass(frozen=True)
class Preview:
    layout: Event
    memory: Ints
    """[world]: bytes of weights, gradients and optimizer state."""
    peaks: dict[int, int]
    """Of the ranks that `layout` describes: their most bytes in a step, with activations and buffers."""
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
    from moe.training.footprint import Footprint
    from moe.training.optimizer import configured_optimizer
    from moe.training.recipe import language_model
    from nonuniform.runtime.pipeline import cut_for
    from nonuniform.state.degrees import apply_degrees
    from nonuniform.state.model import find_chunks, find_shards, unit_set
    from nonuniform.state.rules import rule_for

    with bounded_effort():
        with torch.device("meta"):
            shards = find_shards(model := language_model(config, copies))
        apply_degrees(model, config.parallel.layout(hosts))
        rule = rule_for(configured_optimizer(config.train), model, torch.device("meta"))
        sets = [unit_set(shard, rule.needs) for shard in shards]
        if (chunks := cut_for(model.pipeline(config.data.seq_len), model, config.parallel)) is not None:
            sets = [replace(units, chunks=own) for units, own in zip(sets, find_chunks(shards, chunks), strict=True)]
        measured = dict(zip((shard.name for shard in shards if shard.load), loads or (), strict=False))
        planner = _planner(config, hosts, sets)
        target, lost = _target(planner, failed, measured)
        plan = Plan.settled(planner, target)
        shares = planned_shares(config, planner, model, shards, plan)
        event = describe_layout(planner, plan, shares.batch) | describe_shares(plan.layout, shares)
        if experts:
            event |= describe_experts(planner, plan, shares.batch, measured)

        memory, on_gpu = planner.memory(target.placements), config.parallel.device != "cpu"
        footprint = Footprint(config.model, config.data.seq_len, model, rule.needs, on_gpu=on_gpu)
        peaks: dict[int, int] = {}
        for ranks, duty in _duties(plan, shares):
            beyond = footprint.beyond_state(config.parallel, config.train.recompute, duty)
            peaks |= {rank: int(memory[rank] + beyond) for rank in ranks}
        parameters = sum(shard.count * unit_parameters(shard) for shard in shards)
        return Preview(event, memory, peaks, replica_speeds(plan.layout, target.speeds), lost, parameters)


def _planner(config: Config, hosts: int, sets: list[UnitSet]) -> Planner:
    planner = config.planner(config.parallel.layout(hosts), sets)
    if planner.memory_limit is not None:
        # If no replica fits, the planner would find that out by parking them one at a time.
        fullest = planner.layout.by_replica(planner.memory(planner.home)).max(axis=1)
        check_memory_limit(config, int(fullest.min()))
    return planner


def _target(planner: Planner, failed: Sequence[int], loads: dict[str, Floats]) -> tuple[Target, dict[str, list[int]]]:
    """The placements without `failed`, and the units whose every copy those ranks had."""
    world = planner.layout.world
    target = planner.target(np.ones(world), None, loads, thorough=True)
    alive = ~np.isin(np.arange(world), failed)
    left = Plan.settled(planner, target).only(alive)
    if failed:
        target = planner.target(alive.astype(np.float64), left.computing, loads, thorough=True)
    return target, left.lost(planner.sharding.fetched)


def _duties(plan: Plan, shares: Shares) -> Iterator[tuple[list[int], Duty]]:
    """The ranks of each TP group that the `layout` event describes, and what each of them does."""
    layout = plan.layout
    working = layout.by_stage(plan.speeds > 0)
    first_pass = -(-shares.batch.reshape(layout.teams, -1).sum(axis=1) // np.maximum(shares.passes, 1))
    borrowed = Lent.of(team_loans(shares), first_pass, layout.pp).borrowed
    for replica in described_replicas(plan, shares.batch).tolist():
        team = replica // layout.team_size
        passes, pooled = int(shares.passes[team]), bool(shares.pooled[team])
        sequences = len(shares.samples(replica, 0)) if passes else 0
        for stage, ranks in enumerate(layout.by_stage(np.arange(layout.world))[:, replica].tolist()):
            live = max(working[stage, replica].sum(), 1)
            in_team = max(working[stage].reshape(layout.teams, -1)[team].sum(), 1)
            share = live / in_team if pooled else 1
            duty = Duty(plan.chunks_of(ranks[0]), passes, sequences * share, live / layout.tp, pooled)
            yield ranks, duty._replace(borrowed=borrowed[team, stage] / in_team, stride=shares.stride)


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
