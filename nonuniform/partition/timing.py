"""The modelled time of a step under given `Shares`. docs/lending.md has the formulas.

Arrays are [teams, stages, replicas] for TP groups, [teams, stages] for EP groups, and [teams, replicas] for batches.
Only the four basic operations are used, which give the same bits on every host.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Mask
from nonuniform.partition.shares import Loans, Shares


class Overheads(NamedTuple):
    """The seconds that sharing work by tokens adds. Each is a number, or [teams, stages]."""

    reread: Floats | float = 0.0
    """Of a helper's pass: it goes through its weights again, with their launches and collectives."""
    latency: Floats | float = 0.0
    """Of a pass's round trips between a lender and its helpers."""
    wire: Floats | float = 0.0
    """Of one sample's round trips, through one rank's link between domains."""
    exchange: Floats | float = 0.0
    """Of a pooled pass that cuts sequences, for the earlier keys and values."""
    scores: Floats | float = 0.0
    """Of one sample's attention scores on one rank. The end of a cut sequence has more than its share of them."""

    def strided(self, stride: Floats | float) -> "Overheads":
        """If only one layer in `stride` lends."""
        return self._replace(reread=self.reread / stride, latency=self.latency / stride)


FREE = Overheads()


@dataclass(frozen=True, eq=False)
class Times:
    """The seconds of a forward and a backward pass in each group. A group without work has zeros."""

    attention: Floats
    """[teams, stages, replicas]: for each sample."""
    kept: Floats
    """[teams, stages, replicas]: for each sample, the other work that cannot be lent."""
    lendable: Floats
    """[teams, stages]: for each of the team's samples, its experts, and its MLPs if it is one replica."""
    fixed: Floats
    """[teams, stages]: for each pass, whatever its size."""
    ranks: Ints
    """[teams, stages, replicas]: those that take tokens."""
    settled: Mask
    """[teams]: whether each stage runs its own chunks, and only ranks that take tokens compute."""
    lanes: Ints | int = 1
    """[teams, stages, replicas]: attention's groups, each of which takes whole sequences unless the team is pooled."""
    overheads: Overheads = FREE
    interleave: int = 1
    layers: Ints | int = 1
    """[teams, stages]: the most MLPs or layers of experts that are alike in one chunk."""

    @cached_property
    def able(self) -> Mask:
        """[teams, replicas]: those that have a rank in each stage that their team uses."""
        working = self.ranks > 0
        return (working == working.any(axis=2, keepdims=True)).all(axis=1) & working.any(axis=1)

    @cached_property
    def pooled_sample(self) -> Floats:
        """[teams, stages]: the seconds for each sample, lendable work aside, if all ranks share its tokens."""
        return inverse(inverse(self.attention + self.kept).sum(axis=2))

    @cached_property
    def group_sample(self) -> Floats:
        """[teams, stages, replicas]: the seconds for each sample if the team's replicas take samples by their speed."""
        own = self.attention + self.kept
        return own * (1 + self.lendable * inverse(self.pooled_sample))[..., None]

    def faster(self, gain: Floats) -> "Times":
        """With each TP group's products `gain` [teams, stages, replicas] times as fast."""
        slowest = np.where(self.ranks > 0, gain, np.inf).min(axis=2)
        return replace(self, attention=self.attention / gain, kept=self.kept / gain, lendable=self.lendable / slowest)

    def at_home(self, sizes: Ints, pooled: Mask) -> Floats:
        """[teams, stages]: a pass of `sizes`, without its lendable work."""
        total, sizes = sizes.sum(axis=1)[:, None], sizes[:, None]
        # Every MoE layer is a barrier for its EP group, which so waits for its slowest replica.
        seconds = (sizes * self.kept + -(-sizes // self.lanes) * self.lanes * self.attention).max(axis=2)
        if pooled.any():
            cut = cut_share(total, self.ranks.sum(axis=2))
            extra = (cut > 0) * self.overheads.exchange + cut * (1 - cut) * self.overheads.scores
            seconds = np.where(pooled[:, None], total * self.pooled_sample + extra, seconds)
        return seconds + self.fixed

    def stride(self, shares: Shares) -> Floats:
        """[teams, stages]: that of `shares`, as far as a stage's chunks are long enough for it."""
        return np.clip(self.layers, 1, shares.stride)

    def not_lent(self, samples: Ints, stride: Floats) -> Floats:
        """[teams, stages]: the lendable work for `samples` [teams] in the layers that do not lend."""
        return samples[:, None] * self.lendable * (1 - 1 / stride)


class Lent(NamedTuple):
    """One pass's loans. The arrays are [teams, stages]."""

    lent: Floats
    """Samples' worth of tokens."""
    borrowed: Floats
    joined: Mask
    """The groups that lend or help."""
    lenders: tuple[Ints, Ints]
    """The team and the stage of each loan's lender."""
    helpers: tuple[Ints, Ints]

    @classmethod
    def of(cls, loans: Loans, samples: Ints, stages: int) -> "Lent":
        """For a pass in which the teams have so many `samples` [teams]."""
        teams = len(samples)
        amounts = loans.shares * samples[loans.lenders % teams]
        lent, borrowed = (np.bincount(groups, amounts, stages * teams).reshape(stages, teams).T for groups in loans[:2])
        lenders, helpers = ((groups % teams, groups // teams) for groups in loans[:2])
        joined = np.zeros((teams, stages), bool)
        joined[lenders] = joined[helpers] = True
        return cls(lent.astype(float), borrowed.astype(float), joined, lenders, helpers)

    def wait(self, own: Floats, home: Floats, helping: Floats, ranks: Ints, overheads: Overheads) -> Floats:
        """[teams, stages]: the seconds of the pass, once lenders and helpers have waited for each other.

        All are taken to wait for the slowest of them, or for the longest round trip.

        Args:
            own: Each group's seconds if it never waited.
            home: Those of them in which a lender's tokens cannot be away.
            helping: Those of them that a helper spends on borrowed tokens.
            ranks: Each group's ranks, which share its traffic.
            overheads: The link's figures.
        """
        if not self.joined.any():
            return own
        wire = (self.lent + self.borrowed) / np.maximum(ranks, 1) * overheads.wire
        trips = (home + overheads.latency)[self.lenders] + helping[self.helpers]
        trips += np.maximum(wire[self.lenders], wire[self.helpers])
        return np.where(self.joined, max(own[self.joined].max(), trips.max()), own)


def inverse(values: Floats) -> Floats:
    """1 / `values`, and 0 for 0."""
    return np.divide(1, values, out=np.zeros(values.shape), where=values > 0)


def cut_share(samples: Ints, ranks: Ints) -> Floats:
    """The part of a sequence that each of the `ranks` has beyond whole ones, if they share `samples` evenly."""
    ranks = np.maximum(ranks, 1)
    return samples % ranks / ranks


def team_loans(shares: Shares) -> Loans:
    """The loans between EP groups. The planner lends dense MLPs only where those are the TP groups, and then alike."""
    return shares.experts if len(shares.experts.shares) else shares.dense


def pass_runs(shares: Shares) -> Iterator[tuple[Ints, Ints]]:
    """Runs of equal passes, as `Shares.samples` cuts them: [teams] repeats, and [teams, replicas] sizes.

    Teams that have as many passes have the same runs. A pooled team's samples are listed with its first replica.
    """
    passes = shares.passes
    batch = shares.batch.reshape(len(passes), -1)
    if shares.pooled.any():
        batch = batch.copy()
        batch[shares.pooled, 0] = batch[shares.pooled].sum(axis=1)
        batch[shares.pooled, 1:] = 0
    size, larger = np.divmod(batch, np.maximum(passes, 1)[:, None])
    start = 0
    for stop in np.union1d(larger, passes).tolist():
        if stop > start:
            yield (stop - start) * (start < passes), (size + (larger > start)) * (start < passes)[:, None]
        start = stop


def step_seconds(times: Times, shares: Shares) -> float:
    """The slowest team's passes. Each takes as long as its slowest stage, and the pipeline fills and drains once."""
    loans, ranks = team_loans(shares), times.ranks.sum(axis=2)
    spent, stride = np.zeros(len(shares.passes)), times.stride(shares)
    overheads = times.overheads.strided(stride)
    for index, (repeats, sizes) in enumerate(pass_runs(shares)):
        samples, home = sizes.sum(axis=1), times.at_home(sizes, shares.pooled)
        stages = home + samples[:, None] * times.lendable
        if len(loans.shares):
            lent = Lent.of(loans, samples, stages.shape[1])
            helping = lent.borrowed * times.lendable + lent.joined * (lent.lent == 0) * overheads.reread
            home = home + times.not_lent(samples, stride)
            stages = lent.wait(stages - lent.lent * times.lendable + helping, home, helping, ranks, overheads)
        spent += repeats * stages.max(axis=1)
        if index == 0:
            spent += (repeats > 0) * (stages.sum(axis=1) - stages.max(axis=1)) / times.interleave
    return float(spent.max())
