"""The experts' part of the `layout` event."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from moe.placement.token_split import expert_shares
from nonuniform.partition.layout import Floats, Ints, Scope
from nonuniform.partition.plan import Plan
from nonuniform.partition.planner import Planner
from nonuniform.runtime.describe import described_replicas


def describe_experts(planner: Planner, plan: Plan, batch: Ints, loads: Mapping[str, Floats]) -> dict[str, Any]:
    """Make the `experts` field of a `layout` event. Pass this function to `Job` as `annotate`.

    Args:
        planner: The job's planner, which lists the sets of experts.
        plan: The step's plan.
        batch: [dp]: the samples of each replica.
        loads: The measured tokens of each expert, for the sets that have been measured.

    Returns:
        For each MoE layer, `{expert: {rank: share of that expert's tokens}}`.
    """
    layout = plan.layout
    groups = layout.scopes[Scope.GROUP]
    described = np.isin(layout.replica, described_replicas(plan, batch))
    group_shares = np.tile(batch.reshape(layout.teams, -1).sum(axis=1), layout.pp) / batch.sum()
    speeds = np.where(plan.speeds > 0, plan.speeds, 1)
    layers = []
    for name in (units.name for units in planner.sets if units.scope is Scope.GROUP):
        computing = plan.computing[name]
        layer: dict[str, dict[str, float]] = {str(expert): {} for expert in range(len(computing))}
        known: dict[bytes, Floats] = {}  # Most groups are alike.
        for group in np.unique(groups.group_of[described]):
            ranks = groups.ranks[group]
            if not (holds := computing[:, ranks]).any():
                continue
            if (key := holds.tobytes() + speeds[ranks].tobytes()) not in known:
                known[key] = expert_shares(loads.get(name), holds, speeds[ranks])
            for expert, slot in np.argwhere(holds & described[ranks]).tolist():
                layer[str(expert)][str(ranks[slot])] = float(group_shares[group] * known[key][expert, slot])
        layers.append(layer)
    return {"experts": layers}
