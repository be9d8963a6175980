"""The experts' part of the `layout` event."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from moe.placement.token_split import expert_shares
from nonuniform.partition.layout import Floats, Ints, Scope
from nonuniform.partition.plan import Plan
from nonuniform.partition.planner import Planner


def describe_experts(planner: Planner, plan: Plan, batch: Ints, loads: Mapping[str, Floats]) -> dict[str, Any]:
    """For each MoE layer, `{expert: {rank: share of that expert's tokens}}`. Pass it to `Job` as `annotate`."""
    topology = planner.topology
    group_shares = batch.reshape(-1, topology.ep // topology.tp).sum(axis=1) / batch.sum()
    speeds = np.where(plan.speeds > 0, plan.speeds, 1)
    layers = []
    for name in (units.name for units in planner.sets if units.scope is Scope.GROUP):
        workers = plan.workers[name]
        shares = np.zeros(workers.shape)
        for span, group_share in zip(topology.spans(Scope.GROUP), group_shares, strict=True):
            if workers[:, span].any():
                shares[:, span] = group_share * expert_shares(loads.get(name), workers[:, span], speeds[span])
        layers.append(
            {
                str(expert): {str(rank): float(shares[expert, rank]) for rank in np.flatnonzero(holds)}
                for expert, holds in enumerate(workers)
            }
        )
    return {"experts": layers}
