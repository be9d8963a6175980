"""The job's own expert placement and router adjustment, as the cost model asks for them."""

from functools import cache

import numpy as np

from moe.placement import ExpertPolicy
from moe.placement.token_split import imbalance
from nonuniform.partition.layout import Layout, Scope
from nonuniform.partition.planner import Planner
from nonuniform.partition.units import UnitSet
from nonuniform.simulator.parts import ExpertSpread, survivors


def place_experts(experts: int, layout: Layout, live: int, copies: int, spare: int) -> ExpertSpread:
    """One group with `live` ranks left, whose experts are all equally busy."""
    if copies == 1:  # Then replicas make no difference, and layouts can share the answer.
        layout = Layout.build(1, layout.world)
    return _place(experts, layout, live, copies, spare)


@cache
def _place(experts: int, layout: Layout, live: int, copies: int, spare: int) -> ExpertSpread:
    units = UnitSet("experts", experts, Scope.GROUP, policy=ExpertPolicy(copies, spare), copies=copies)
    speeds, loads = (
        survivors(layout.world, live),
        np.full(experts, 1e6),
    )  # So many tokens that no excess passes for noise.
    target = Planner(layout, [units]).target(speeds, loads={"experts": loads}, thorough=True)
    holds = np.asarray(target.placements["experts"])
    return ExpertSpread(imbalance(loads, holds, speeds), float(holds.sum() / live))
