"""A plan as the `layout` event tells it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Scope
from nonuniform.partition.plan import Plan
from nonuniform.partition.planner import Planner

Annotate = Callable[[Planner, Plan, Ints, Mapping[str, Floats]], dict[str, Any]]
"""Makes more fields from the planner, the plan, the batch of each replica and the measured loads."""


def describe_layout(planner: Planner, plan: Plan, batch: Ints) -> dict[str, Any]:
    """`tp` has the ranks that take part; `shards` has the number of units that each works on."""
    counts = {s.name: plan.workers[s.name].sum(axis=0) for s in planner.sets if s.scope is not Scope.RANK}
    active = np.any([plan.speeds > 0, *(count > 0 for count in counts.values())], axis=0)
    ranks = np.flatnonzero(active).tolist()
    return {
        "tp": [(span.start + np.flatnonzero(active[span])).tolist() for span in planner.topology.spans(Scope.REPLICA)],
        "batch": batch.tolist(),
        "speeds": {str(rank): float(plan.speeds[rank]) for rank in ranks},
        "shards": {name: {str(rank): int(count[rank]) for rank in ranks} for name, count in counts.items()},
        "experts": [],
    }
