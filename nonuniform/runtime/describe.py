"""A plan as the `layout` event tells it."""

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from nonuniform.metrics.events import MOST_RANKS_IN_FULL
from nonuniform.partition.layout import Floats, Ints, Mask, Scope
from nonuniform.partition.leftovers import ShareLeftovers, head_shares, shared_heads
from nonuniform.partition.placement import ranks_in
from nonuniform.partition.plan import Plan
from nonuniform.partition.planner import Planner

Annotate = Callable[[Planner, Plan, Ints, Mapping[str, Floats]], dict[str, Any]]
"""Makes more fields from the planner, the plan, the batch of each replica and the measured loads."""
_MOST_REPLICAS_DESCRIBED = 8


def described_replicas(plan: Plan, batch: Ints) -> Ints:
    """The replicas whose units the event lists. In a large job: a few that differ, then one with the usual `batch`."""
    layout = plan.layout
    if layout.world <= MOST_RANKS_IN_FULL:
        return np.arange(layout.dp)
    damaged = np.unique(layout.replica[plan.speeds != 1])
    differs = np.zeros(layout.dp, bool)
    for placement in plan.computing.values():
        differs[layout.replica[placement.groups.ranks[placement.differing]]] = True
    differs[damaged] = False
    unusual = np.concatenate([damaged, np.flatnonzero(differs)])
    usual = np.setdiff1d(np.arange(layout.dp), unusual)
    usual = usual[np.argsort(-np.bincount(batch[usual])[batch[usual]], kind="stable")]
    return np.concatenate([unusual[: _MOST_REPLICAS_DESCRIBED - 1], usual[:1]])


def _describe_shared_heads(planner: Planner, plan: Plan, described: Ints) -> dict[str, list[dict[str, Any]]]:
    """By set: the heads that several of the `described` ranks compute with, and each rank's share of their work."""
    found: dict[str, list[dict[str, Any]]] = {}
    for units in (units for units in planner.sets if isinstance(units.policy, ShareLeftovers)):
        placement = plan.computing[units.name]
        groups = np.unique(placement.groups.group_of[described])
        for ranks, computing in zip(placement.groups.ranks[groups], placement.of_groups(groups), strict=True):
            for heads in shared_heads(computing):
                members = computing[heads[0]]
                shares = head_shares(computing, plan.speeds[ranks])[heads[0], members].round(4)
                by_rank = dict(zip(map(str, ranks[members]), shares.tolist(), strict=True))
                found.setdefault(units.name, []).append({"heads": heads.tolist(), "shares": by_rank})
    return found


def describe_layout(planner: Planner, plan: Plan, batch: Ints) -> dict[str, Any]:
    """The fields of the `layout` event for `plan`, whose replicas take `batch` [dp] samples."""
    layout = plan.layout
    sharded = {units.name: plan.computing[units.name] for units in planner.sets if units.scope is not Scope.RANK}
    active = (plan.speeds > 0) | ranks_in(sharded.values(), layout.world)
    replicas = layout.by_replica(np.arange(layout.world))
    described = replicas[described_replicas(plan, batch)].ravel()
    described = described[active[described]]
    keys = list(map(str, described.tolist()))
    counts = {name: placement[:, described].sum(axis=0).tolist() for name, placement in sharded.items()}
    shards = {name: dict(zip(keys, each, strict=True)) for name, each in counts.items()}
    if layout.world <= MOST_RANKS_IN_FULL:
        fields: dict[str, Any] = {
            "tp": [ranks[active[ranks]].tolist() for ranks in replicas],
            "batch": batch.tolist(),
            "speeds": dict(zip(keys, plan.speeds[described].tolist(), strict=True)),
        }
    else:
        fields = {
            "compact": True,
            "degrees": {"dp": layout.dp, "tp": layout.tp} | ({"pp": layout.pp} if layout.pp > 1 else {}),
            "absent": np.flatnonzero(~active).tolist(),
            "batch_runs": [[len(list(run)), size] for size, run in groupby(batch.tolist())],
            "speeds": {str(rank): float(plan.speeds[rank]) for rank in np.flatnonzero(active & (plan.speeds != 1))},
            "described": described_replicas(plan, batch).tolist(),
        }
    if shared := _describe_shared_heads(planner, plan, described):
        fields["shared_heads"] = shared
    layers = _layers_by_chunk(planner)
    stages = [_describe_stages(plan, replica, active, layers) for replica in described_replicas(plan, batch)]
    return fields | {"stages": stages, "shards": shards, "experts": []}


def _describe_stages(plan: Plan, replica: int, active: Mask, layers: list[set[int]]) -> list[dict[str, list[int]]]:
    """The active ranks of each stage of `replica`, and the chunks and layers that they run."""
    layout, stages = plan.layout, []
    for ranks in layout.scopes[Scope.REPLICA].ranks[replica :: layout.dp]:
        chunks = plan.chunks_of(ranks[0]) if active[ranks].any() else ()
        own = sorted(layer for chunk in chunks for layer in layers[chunk])
        stages.append({"ranks": ranks[active[ranks]].tolist(), "chunks": list(chunks), "layers": own})
    return stages


def _layers_by_chunk(planner: Planner) -> list[set[int]]:
    """A set's layer is the first number in its name, as in `layers.3.attention`."""
    layers: list[set[int]] = [set() for _ in range(planner.layout.chunks)]
    for units in planner.sets:
        if len(units.chunks) == 1 and (numbers := [part for part in units.name.split(".") if part.isdecimal()]):
            layers[units.chunks[0]].add(int(numbers[0]))
    return layers
