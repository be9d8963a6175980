"""The trainer's planner of shares, asked about a simulated job."""

from typing import NamedTuple

import numpy as np

from nonuniform.partition.boost import allot_power
from nonuniform.partition.layout import Floats, Ints, Scope
from nonuniform.partition.share_planner import Rules, needed_speed, plan_shares
from nonuniform.partition.shares import Shares
from nonuniform.partition.timing import Times
from nonuniform.simulator.cost import CostModel, StepTime
from nonuniform.simulator.prices import stage_share
from nonuniform.simulator.study import Study


class Planned(NamedTuple):
    shares: Shares
    step: StepTime


def plan_step(cost: CostModel, live: Ints, elastic: bool = False, boost: bool = False) -> Planned:
    """What the trainer does with `live` [teams, stages, replicas] ranks, and how long that takes."""
    study, layout = cost.study, cost.study.parallel
    times, healthy = _times(cost, live), _times(cost, cost.whole[:1])
    gain = bought_speed(cost, live, needed_speed(times, healthy)) if boost else np.ones(live.shape)
    rules = Rules(
        study.train.global_batch,
        study.train.micro_batch,
        study.dp,
        healthy,
        elastic,
        lend=layout.lend_tokens,
        dense=any(part.scope is Scope.MLP for part in study.model.parts),
        experts=study.model.moe_layers > 0,
        pools=layout.degree(Scope.ATTENTION) == 1,
        fetch_keys=cost.cutting.fetch_keys,
        equal_passes=bool(layout.fsdp),
    )
    shares = plan_shares(times.faster(gain), rules, (cost.whole - live).sum(axis=(1, 2)) > 0)
    return Planned(shares, cost.planned_step(live, shares, gain))


def bought_speed(cost: CostModel, live: Ints, needed: Floats) -> Floats:
    """The speed that each TP group's power buys, of that which it has `needed`."""
    layout, power = cost.study.parallel, cost.study.power
    domains = np.arange(live.size) * layout.tp // cost.hardware.domain
    wanted = needed.ravel() ** (1 / power.speed_exponent)
    allotted = allot_power(wanted, live.ravel(), domains, layout.tp, power.max_power, power.domain_budget)
    return allotted.reshape(live.shape) ** power.speed_exponent


def _times(cost: CostModel, live: Ints) -> Times:
    """Only what the trainer knows too. It does not price a group's own traffic, or the experts' imbalance."""
    _, replica, group, _ = cost.priced(live)
    alone = live.shape[2] == 1
    mlp, exposed = replica.times(alone), not cost.study.parallel.overlap
    return Times(
        attention=replica.attention,
        kept=np.maximum(replica.compute - replica.attention - mlp.mlp_compute, 0),
        lendable=group.compute / group.imbalance + mlp.mlp_compute[..., 0],
        fixed=replica.fixed.max(axis=2) + group.fixed,
        ranks=live,
        settled=live.sum(axis=2).min(axis=1) > 0,
        lanes=cost.lanes(live),
        overheads=cost.loan_link._replace(
            reread=group.fixed + mlp.mlp_fixed[..., 0] + exposed * (group.latency + mlp.mlp_latency[..., 0]),
            exchange=cost.cutting.redone + exposed * cost.cutting.traffic,
            scores=cost.cutting.scores,
        ),
        interleave=cost.study.parallel.interleave,
        layers=_layers_alike(cost.study),
    )


def _layers_alike(study: Study) -> int:
    """As in `Times`."""
    mlps = [part.layers for part in study.model.parts if part.scope is Scope.MLP and study.shape[2] == 1]
    in_stage = round(max([study.model.moe_layers, *mlps]) * stage_share(study))
    return max(in_stage // study.parallel.interleave, 1)
