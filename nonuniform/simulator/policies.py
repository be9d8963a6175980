"""The ways of going on with some GPUs down, and the throughput of each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Mask
from nonuniform.partition.splits import split_batch
from nonuniform.simulator.cost import CostModel, StepTime
from nonuniform.simulator.planned import bought_speed, plan_step

# The published NTP gives a damaged replica the batch that fits a healthy step. Its speed tells that only
# roughly (there is the bubble, and a slightly longer step may pay), so the best of these multiples is taken.
_TRIED = (0.8, 0.9, 1.0, 1.01, 1.03)


@dataclass(frozen=True)
class Policy:
    survivors: Literal["drop", "replace", "keep"]
    """What becomes of the GPUs beside a failed one."""
    live: bool = False
    """Whether it is the trainer's planner at work. Otherwise each failure restarts the job from a checkpoint."""
    elastic: bool = False
    pack: bool = False
    """Whether damaged domains are gathered in as few replicas as possible."""
    boost: bool = False

    @property
    def in_trainer(self) -> bool:
        return self.live and not self.pack


POLICIES = {
    "restart": Policy("drop", pack=True),
    "drop_replica": Policy("drop", elastic=True, pack=True),
    "spares": Policy("replace", pack=True),
    "ntp": Policy("keep", elastic=True, pack=True),
    "ntp_boost": Policy("keep", elastic=True, pack=True, boost=True),
    "nonuniform": Policy("keep", live=True),
    "nonuniform_elastic": Policy("keep", live=True, elastic=True),
    "nonuniform_timed": Policy("keep", live=True),
    "nonuniform_elastic_timed": Policy("keep", live=True, elastic=True),
    "nonuniform_repack": Policy("keep", live=True, pack=True),
    "nonuniform_elastic_repack": Policy("keep", live=True, elastic=True, pack=True),
    "nonuniform_boost": Policy("keep", live=True, boost=True),
    "nonuniform_boost_elastic": Policy("keep", live=True, elastic=True, boost=True),
    "nonuniform_boost_elastic_repack": Policy("keep", live=True, elastic=True, pack=True, boost=True),
}
"""The released `_timed` names are the plain ones, now that the trainer's shares follow modelled time."""
SHOWN = (
    "restart",
    "drop_replica",
    "spares",
    "ntp",
    "ntp_boost",
    "nonuniform",
    "nonuniform_elastic",
    "nonuniform_boost",
)
"""Those that a user would choose between."""


class Running(NamedTuple):
    """A damaged job between stalls. Both are shares of the healthy job's."""

    throughput: float
    batch: float


def swap_size(cost: CostModel) -> int:
    """The GPUs that change places together: a domain, or one stage of a team where that is smaller."""
    return math.gcd(cost.study.parallel.width, cost.hardware.domain)


def spares_needed(cost: CostModel, down: Mask) -> int:
    return int(down.reshape(-1, swap_size(cost)).any(axis=1).sum()) * swap_size(cost)


def run_damaged(cost: CostModel, policy: Policy, down: Mask, spare_gpus: int = 0) -> Running:
    """How the job runs under `policy` while the GPUs in `down` are out."""
    live = _live_ranks(cost, policy, down, spare_gpus)
    if not (live.any() if policy.live else live.all(axis=1).any()):
        return Running(0.0, 0.0)
    if policy.live:
        shares, step = plan_step(cost, live, policy.elastic, policy.boost)
        return _running(cost, shares.batch, step)
    boost = _boost(cost, live) if policy.boost else np.ones(live.shape)
    return max(_running(cost, batch, cost.step(live, batch, boost)) for batch in _batches(cost, policy, live, boost))


def _running(cost: CostModel, batch: Ints, step: StepTime) -> Running:
    share = float(batch.sum() / cost.even_batch.sum())
    return Running(min(share * cost.healthy.total / step.total, 1.0), share)  # Less TP can beat a poor healthy layout.


def _live_ranks(cost: CostModel, policy: Policy, down: Mask, spare_gpus: int) -> Ints:
    tp, size = cost.study.parallel.tp, swap_size(cost)
    if policy.pack:
        runs = down.reshape(-1, size)
        runs = runs[np.argsort(-runs.sum(axis=1), kind="stable")]
        if policy.survivors == "replace":
            runs = np.concatenate([runs[spare_gpus // size :], np.zeros_like(runs[: spare_gpus // size])])
        down = runs.ravel()
    live = tp - down.reshape(*cost.study.shape, tp).sum(axis=3)
    if policy.pack:
        live.sort(axis=2)  # So that a team's damaged stages belong to the same replicas.
    if policy.survivors == "keep":
        return cost.unparked(live) if policy.live else cost.within_memory(live)
    return live * (live == tp).all(axis=(1, 2), keepdims=True)


def _boost(cost: CostModel, live: Ints) -> Floats:
    """The speed that power buys each TP group, which has whole heads."""
    layout = cost.study.parallel
    needed = np.maximum(
        cost.replica[live].compute / cost.replica[layout.tp].compute,
        layout.width / np.maximum(live.sum(axis=2, keepdims=True), 1),
    )
    return bought_speed(cost, live, needed)


def _batches(cost: CostModel, policy: Policy, live: Ints, boost: Floats) -> Iterator[Ints]:
    """The splits of the batch that a policy which restarts may choose from."""
    tp, even = cost.study.parallel.tp, cost.even_batch
    speeds = _timed_speeds(cost, live, boost) if policy.survivors == "keep" else live
    speeds = speeds.min(axis=1).astype(float)  # A pipeline is as fast as its slowest stage.
    if not policy.elastic:
        yield split_batch(int(even.sum()), speeds.ravel()).reshape(even.shape)
        return
    # The larger shares of an uneven batch go to the fastest replicas.
    shares = np.empty_like(even)
    shares.flat[np.argsort(-speeds.ravel(), kind="stable")] = even.ravel()
    for multiple in _TRIED if policy.survivors == "keep" else (1.0,):
        fitting = np.floor(even.max() * speeds / tp * multiple + 1e-9).astype(np.int64)
        batch = np.where(speeds < tp, np.minimum(fitting, shares), shares)
        yield batch if batch.any() else shares * (speeds > 0)


def _timed_speeds(cost: CostModel, live: Ints, boost: Floats) -> Floats:
    """In ranks, from the seconds that a sequence takes if the others in its group slow down alike."""
    layout = cost.study.parallel

    def seconds(live: Ints, boost: Floats | float) -> Floats:
        replica, group = cost.replica[live], cost.group[live.sum(axis=2, keepdims=True)]
        ranks = np.maximum(live, 1)
        compute = (replica.compute + group.compute * live.sum(axis=2, keepdims=True) / ranks) / boost
        traffic = replica.traffic + group.traffic / ranks
        return np.maximum(compute, traffic) if layout.overlap else compute + traffic

    ratio = seconds(cost.whole[:1, :1], 1.0).max() / np.where(live > 0, seconds(live, boost), np.inf)
    return layout.tp * np.minimum(ratio, 1).round(9)
