"""Goodput: the work that a job keeps, as a share of what it would do if nothing failed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nonuniform.errors import InputError
from nonuniform.partition.layout import Floats
from nonuniform.simulator.cost import CostModel
from nonuniform.simulator.failures import History, failure_history, states
from nonuniform.simulator.policies import POLICIES, Policy, run_damaged, spares_needed
from nonuniform.simulator.study import Failures

DAY = 86_400


class Goodput(NamedTuple):
    """The first three add up to 1."""

    goodput: float
    degraded: float
    """Lost while running: GPUs that are down, dropped, waiting for others, or standing by as spares."""
    stalled: float
    """Lost in restarts, regroups and redone work."""
    batch: float
    """The mean share of the global batch that a step takes."""


@dataclass(frozen=True)
class Simulation:
    policies: dict[str, Goodput]
    failed: Floats
    """The share of GPUs that are down in each sampled state."""
    spare_gpus: int
    history: History | None


def simulate(
    cost: CostModel, policies: Mapping[str, Policy] = POLICIES, failures: Failures | None = None
) -> Simulation:
    """Throughput is averaged over sampled states. Stalls are counted for every failure and repair."""
    study, failures = cost.study, failures or cost.study.failures
    check_layout(cost)
    history = failure_history(failures, study.gpus)
    spare_gpus = study.recovery.spare_gpus
    if spare_gpus is None:
        spare_gpus = max(spares_needed(cost, down) for down in states(failures, study.gpus, history))

    failed, running = [], []
    for down in states(failures, study.gpus, history):
        failed.append(down.mean())
        distinct = {policy: run_damaged(cost, policy, down, spare_gpus) for policy in set(policies.values())}
        running.append([distinct[policy] for policy in policies.values()])

    results = {}
    for (name, policy), (throughput, batch) in zip(policies.items(), np.mean(running, axis=0), strict=True):
        if policy.survivors == "replace":
            throughput *= study.gpus / (study.gpus + spare_gpus)
        kept = 1.0 if history is None else _time_kept(cost, policy, history)
        results[name] = Goodput(*map(float, (throughput * kept, 1 - throughput, throughput * (1 - kept), batch)))
    return Simulation(results, np.array(failed), spare_gpus, history)


def check_layout(cost: CostModel) -> None:
    study, hardware, width = cost.study, cost.hardware, cost.study.parallel.width
    if hardware.domain % width and width % hardware.domain:
        raise InputError(
            f"parallel.{'ep' if study.parallel.ep else 'tp'} ({width}) and cluster.domain ({hardware.domain}) "
            "must divide one way or the other; to leave GPUs of each domain unused, lower cluster.domain"
        )
    if study.train.global_batch < study.dp:
        raise InputError(
            f"train.global_batch is {study.train.global_batch:,} sequences, too few for {study.dp:,} replicas; "
            "raise it, or raise parallel.tp or parallel.pp"
        )
    if cost.healthy_memory > hardware.memory:
        raise InputError(
            f"this layout needs {cost.healthy_memory / 1e9:,.1f} GB on each GPU, which has "
            f"{hardware.memory / 1e9:,.1f} GB (cluster.memory_gb); `nonuniform plan` lists layouts that fit"
        )


def time_kept(starts: Floats, stalls: Floats, end: float, checkpoint_every: float = 0) -> float:
    """The share of [0, `end`] whose work is kept, if a stall of `stalls[i]` begins at each of `starts`.

    A stall during another begins afresh. With `checkpoint_every`, each loses the work since a checkpoint.
    """
    order = np.argsort(starts)
    resumed = np.maximum.accumulate(np.append(0, (starts + stalls)[order]))
    stretches = np.maximum(np.append(starts[order], end) - resumed, 0)
    redone = (stretches[:-1] % checkpoint_every).sum() if checkpoint_every else 0
    return float((stretches.sum() - redone) / end)


def _time_kept(cost: CostModel, policy: Policy, history: History) -> float:
    study, recovery = cost.study, cost.study.recovery
    failures, end = history.within(history.starts) * DAY, history.days * DAY
    if not policy.live:  # Repaired GPUs come back for free, as if at the next restart.
        stalls = np.full(len(failures), recovery.restart_seconds)
        return time_kept(failures, stalls, end, recovery.checkpoint_seconds)

    # Repacking moves whole stages behind the steps, and then takes a second regroup.
    regroup = recovery.regroup_seconds * (1 + policy.pack)
    # At worst one survivor fetches all that the lost rank had, and the aborted step was nearly done.
    fetching = cost.healthy_memory / cost.hardware.links["across", "all_to_all"].bandwidth
    stalls = np.full(len(failures), regroup + fetching + cost.healthy.total)
    repairs = history.within(history.ends) * DAY
    kept = time_kept(np.append(failures, repairs), np.append(stalls, np.full(len(repairs), regroup)), end)
    if study.parallel.state_copies == 1 or study.dp == 1:  # No second copy, so each failure is a rollback too.
        kept *= time_kept(failures, np.zeros_like(failures), end, recovery.checkpoint_seconds)
    return kept
