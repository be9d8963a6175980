"""The planner of a step's `Shares`, for the trainer and the simulator alike. See docs/lending.md."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Mask
from nonuniform.partition.loans import choose_loans, strides
from nonuniform.partition.shares import NO_LOANS, Shares
from nonuniform.partition.splits import apportion, split_batch
from nonuniform.partition.timing import Overheads, Times, inverse, step_seconds

WIDEST_PASS = 1.5
"""In micro-batches: the most that a replica takes in one pass, so that the step need not have a further one.

One sample more than usual is always allowed.
"""
_WORTHWHILE = 1.001
"""A division that is more involved must be this much faster."""


@dataclass(frozen=True)
class Rules:
    """What the planner may do with a step."""

    samples: int
    micro_batch: int
    dp: int
    """The replicas of the healthy job. With `max_dp`, more may come."""
    healthy: Times
    """Of one healthy team."""
    elastic: bool = False
    lend: Literal["auto"] | bool = False
    dense: bool = False
    """Whether the model has dense MLPs or shared experts."""
    experts: bool = False
    pools: bool = False
    """Whether attention's degree is 1."""
    fetch_keys: bool = False
    """As in `Shares`."""
    equal_passes: bool = False
    """As FSDP needs."""

    @property
    def tp(self) -> int:
        return int(self.healthy.ranks.max())


def plan_shares(times: Times, rules: Rules, damaged: Mask) -> Shares:
    """The division of a step with the most samples for each modelled second.

    Args:
        times: Of the job as it is.
        rules: The step's size, and what is allowed.
        damaged: [teams]: those with a rank that is missing or slow.
    """
    present = times.able.any(axis=1)
    if not rules.samples or (not (damaged & present).any() and times.able.sum() >= rules.dp):
        return whole_samples(apportion(rules.samples, times.able.ravel().astype(float)), len(damaged), rules)
    tried = strides(int(np.max(times.layers, initial=1))) if rules.lend else []
    if rules.lend is True:
        # A longer stride leaves less work to hide the link behind, so the link's real figures choose it.
        tried = [plan_shares(times, replace(rules, lend="auto"), damaged).stride] if len(tried) > 1 else tried
        times = replace(times, overheads=Overheads(reread=times.overheads.reread))
    candidates = list(_candidates(times, rules, damaged, tried))
    if rules.lend is True:
        candidates = [each for each in candidates if len(each.dense.shares) + len(each.experts.shares)] or candidates
    best, best_rate = candidates[0], 0.0
    for candidate in candidates if len(candidates) > 1 else ():
        rate = int(candidate.batch.sum()) / step_seconds(times, candidate)
        if round(best_rate / rate * _WORTHWHILE, 9) < 1:
            best, best_rate = candidate, rate
    return best


def needed_speed(times: Times, healthy: Times) -> Floats:
    """[teams, stages, replicas]: how much faster each TP group must be to keep a healthy one's pace."""
    own = (times.attention + times.kept) * inverse(healthy.attention + healthy.kept)
    if times.ranks.shape[2] == 1:
        needed = times.group_sample * inverse(healthy.group_sample)
    else:
        needed = np.maximum(own, (times.lendable * inverse(healthy.lendable))[..., None])
    return np.maximum(needed, 1).round(9)


def whole_samples(batch: Ints, teams: int, rules: Rules) -> Shares:
    """Each replica takes its `batch` [dp], at most `micro_batch` in a pass."""
    passes = -(-batch.reshape(teams, -1).max(axis=1) // rules.micro_batch)
    return _shares(batch, passes, np.zeros(teams, bool), rules)


def _shares(batch: Ints, passes: Ints, pooled: Mask, rules: Rules) -> Shares:
    passes = np.full_like(passes, passes.max()) if rules.equal_passes else passes
    return Shares(batch.ravel(), passes, pooled, fetch_keys=rules.fetch_keys)


def _candidates(times: Times, rules: Rules, damaged: Mask, loan_strides: list[float]) -> Iterator[Shares]:
    """The simpler ones first."""
    teams, _, replicas = times.ranks.shape
    pools = bool(rules.lend) and rules.pools and rules.tp * replicas > 1
    widens = bool(rules.lend) and rules.tp * replicas == 1
    ways = [] if rules.lend is True and (pools or widens) else [False]
    for by_tokens in ways + [True] * (pools or widens):
        for nth, batch in enumerate(_batches(times, rules, pools and by_tokens)):
            shares = whole_samples(batch, teams, rules)
            if by_tokens:
                shares = _widened(times, rules, batch.reshape(teams, -1), damaged, pools)
            if nth == 0 or shares.pooled.any():  # The later batches rely on sharing by tokens.
                yield shares
            for stride in loan_strides:
                if (lending := _with_loans(times, rules, replace(shares, stride=stride))) is not None:
                    yield lending


def _batches(times: Times, rules: Rules, pooling: bool) -> Iterator[Ints]:
    """[dp]: by modelled speed, and then as if loans made every replica that can lend as fast as a healthy one."""
    healthy_passes = _healthy_passes(times, rules)
    healthy = _speeds(rules.healthy, rules.healthy.group_sample, healthy_passes).max() / rules.tp
    speeds = (_speeds(times, times.group_sample, healthy_passes) / healthy).round(6)
    if pooling:
        # All ranks of a pooled team take tokens, also those of a replica that lacks a stage.
        team = _speeds(times, (times.pooled_sample + times.lendable)[..., None], healthy_passes) / healthy
        speeds = np.where(times.settled[:, None], team * inverse(times.able.sum(axis=1, keepdims=True)), speeds)
    speeds = np.where(times.able, np.maximum(speeds, 1e-6), 0)
    whole = replace(rules, elastic=False)
    choices = [(rules, speeds)]
    if rules.lend:
        even = np.where(times.able & times.settled[:, None], rules.tp - (rules.tp - speeds) / 1e3, speeds)
        choices += [(whole, speeds)] * rules.elastic + [(whole, even)]
        if rules.elastic and (fewer := int(times.able.sum()) * -(-rules.samples // rules.dp)) < rules.samples:
            choices.append((replace(whole, samples=fewer), even))
    batches = (_split(times, size, shared_by, pooling) for size, shared_by in choices)
    yield from {batch.tobytes(): batch for batch in batches}.values()


def _speeds(times: Times, seconds: Floats, passes: int) -> Floats:
    """[teams, replicas], from each stage's `seconds` for a sample: the slowest stage, and the bubble."""
    slowest = seconds.max(axis=1)
    return inverse(slowest + (seconds.sum(axis=1) - slowest) / times.interleave / passes)


def _split(times: Times, rules: Rules, speeds: Floats, pooling: bool) -> Ints:
    """[dp], for the replicas' `speeds` [teams, replicas], counted in healthy ranks."""
    healthy = rules.tp if rules.elastic else None
    if not pooling or speeds.shape[1] == 1:
        return split_batch(rules.samples, speeds.ravel(), healthy)
    # A pooled team's time follows its total, and that of any other team its fullest replica.
    takers = np.where(times.settled[:, None], 0, speeds)
    takers[times.settled, 0] = speeds[times.settled].sum(axis=1)
    counts = split_batch(rules.samples, takers.ravel().round(6), healthy).reshape(speeds.shape)
    size, larger = np.divmod(counts.sum(axis=1, keepdims=True), np.maximum(times.able.sum(axis=1, keepdims=True), 1))
    spread = (size + (times.able.cumsum(axis=1) <= larger)) * times.able
    return np.where(times.settled[:, None], spread, counts).ravel()


def _healthy_passes(times: Times, rules: Rules) -> int:
    return -(-rules.samples // (max(rules.dp, int(times.able.sum())) * rules.micro_batch))


def _widened(times: Times, rules: Rules, batch: Ints, damaged: Mask, pools: bool) -> Shares:
    """With no more passes than a healthy step has, wherever that keeps them within `WIDEST_PASS`."""
    healthy_passes, total = _healthy_passes(times, rules), batch.sum(axis=1)
    replicas = np.maximum((times.ranks > 0).sum(axis=2).min(axis=1), 1)
    passes = -(-batch.max(axis=1) // rules.micro_batch)
    pooled = times.settled & (total > 0) & pools
    passes = np.where(pooled, -(-total // (replicas * rules.micro_batch)), passes)
    usual = rules.micro_batch * replicas
    fits = -(-total // healthy_passes) <= np.maximum(WIDEST_PASS * usual, usual + 1)
    widened = np.where(fits & (pooled | (not pools)), np.minimum(passes, healthy_passes), passes)
    # A healthy team whose samples divide among its ranks in every pass has nothing to gain.
    divides = total % np.maximum(widened * times.ranks.sum(axis=2).max(axis=1), 1) == 0
    return _shares(batch, widened, pooled & (damaged | ~divides), rules)


def _with_loans(times: Times, rules: Rules, shares: Shares) -> Shares | None:
    """None if nobody would lend."""
    teams = times.settled & shares.batch.reshape(len(shares.passes), -1).any(axis=1)
    if teams.sum() < 2:
        return None
    passes = np.where(teams, shares.passes[teams].max(), shares.passes)
    loans = choose_loans(times, replace(shares, passes=passes), teams, everywhere=rules.lend is True)
    if not len(loans.shares):
        return None
    joined = np.isin(np.arange(len(teams)), np.append(loans.lenders, loans.helpers) % len(teams))
    return replace(
        shares,
        passes=np.where(joined, shares.passes[joined].max(), shares.passes),
        dense=loans if rules.dense and times.ranks.shape[2] == 1 else NO_LOANS,
        experts=loans if rules.experts else NO_LOANS,
    )
