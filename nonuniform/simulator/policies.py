"""The ways of going on with some GPUs down, and the throughput of each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from nonuniform.partition.boost import allot_power, sustained_speed
from nonuniform.partition.layout import Floats, Ints, Mask
from nonuniform.partition.splits import split_batch
from nonuniform.simulator.cost import CostModel

# The published NTP gives a damaged replica the batch that fits a healthy step. Its speed tells that only
# roughly (there is the bubble, and a slightly longer step may pay), so the best of these multiples is taken.
_TRIED = (0.8, 0.9, 1.0, 1.01, 1.03)


@dataclass(frozen=True)
class Policy:
    survivors: Literal["drop", "replace", "keep"]
    """What becomes of the GPUs beside a failed one."""
    live: bool = False
    """Otherwise each failure restarts the job from a checkpoint."""
    elastic: bool = False
    pack: bool = False
    """Whether damaged domains are gathered in as few replicas as possible."""
    boost: bool = False
    timed: bool = False
    """Whether batch shares follow modelled step times. The trainer's follow the number of ranks."""

    @property
    def in_trainer(self) -> bool:
        return self.live and not (self.pack or self.timed)


POLICIES = {
    "restart": Policy("drop", pack=True),
    "drop_replica": Policy("drop", elastic=True, pack=True),
    "spares": Policy("replace", pack=True),
    "ntp": Policy("keep", elastic=True, pack=True, timed=True),
    "ntp_boost": Policy("keep", elastic=True, pack=True, boost=True, timed=True),
    "nonuniform": Policy("keep", live=True),
    "nonuniform_elastic": Policy("keep", live=True, elastic=True),
    "nonuniform_timed": Policy("keep", live=True, timed=True),
    "nonuniform_elastic_timed": Policy("keep", live=True, elastic=True, timed=True),
    "nonuniform_repack": Policy("keep", live=True, pack=True),
    "nonuniform_elastic_repack": Policy("keep", live=True, elastic=True, pack=True),
    "nonuniform_boost": Policy("keep", live=True, boost=True),
    "nonuniform_boost_elastic": Policy("keep", live=True, elastic=True, boost=True),
    "nonuniform_boost_elastic_repack": Policy("keep", live=True, elastic=True, pack=True, boost=True),
}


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
    if not live.all(axis=1).any():
        return Running(0.0, 0.0)
    needed, boost = _boost(cost, live) if policy.boost else (np.ones(live.shape), np.ones(live.shape))
    results = []
    for batch in _batches(cost, policy, live, needed, boost):
        share = float(batch.sum() / cost.even_batch.sum())
        throughput = share * cost.healthy.total / cost.step(live, batch, boost).total
        results.append(Running(min(throughput, 1.0), share))  # Less TP can beat a poor healthy layout.
    return max(results)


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
        return cost.within_memory(live)
    return live * (live == tp).all(axis=(1, 2), keepdims=True)


def _boost(cost: CostModel, live: Ints) -> tuple[Floats, Floats]:
    """The speed that each replica's survivors need in each stage, and the speed that their power buys."""
    layout, power = cost.study.parallel, cost.study.power
    needed = np.maximum(
        cost.replica[live].compute / cost.replica[layout.tp].compute,
        layout.width / np.maximum(live.sum(axis=2, keepdims=True), 1),
    )
    domains = np.arange(live.size) * layout.tp // cost.hardware.domain
    wanted = needed.ravel() ** (1 / power.speed_exponent)
    allotted = allot_power(wanted, live.ravel(), domains, layout.tp, power.max_power, power.domain_budget)
    return needed, allotted.reshape(live.shape) ** power.speed_exponent


def _batches(cost: CostModel, policy: Policy, live: Ints, needed: Floats, boost: Floats) -> Iterator[Ints]:
    """The splits of the batch that the policy may choose from."""
    tp, even = cost.study.parallel.tp, cost.even_batch
    speeds = _timed_speeds(cost, live, boost) if policy.timed else live
    if policy.boost and not policy.timed:
        speeds = sustained_speed(boost, needed, live, tp)
    speeds = speeds.min(axis=1).astype(float)  # A pipeline is as fast as its slowest stage.
    if policy.live or not policy.elastic:
        healthy = tp if policy.elastic else None
        yield split_batch(int(even.sum()), speeds.ravel(), healthy).reshape(even.shape)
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
