"""Who lends how much to whom, so that the groups of each stage finish together."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Mask
from nonuniform.partition.shares import NO_LOANS, Loans, Shares
from nonuniform.partition.timing import Times, pass_runs

MOST_HELPERS, MOST_LENDERS = 16, 4
"""Of one lender, and of one helper. Each is a further peer in every exchange."""
MOST_LENT = 0.9
"""Of a lender's tokens in any layer."""
_STRIDES = 1, 2, 4, 8
_SHARE_STEP = 2.0**-14
_HALVINGS = 24


class _Stage(NamedTuple):
    """The groups of one stage that may lend or help. All are [groups], for a whole step, with times in seconds."""

    own: Floats
    lendable: Floats
    """For each sample."""
    samples: Floats
    most: Floats
    """The samples that it may lend."""
    reread: Floats
    away: Floats
    """A lender's time without any work that it could lend, but with the round trips' latency."""
    wire: Floats
    """For each sample."""

    def willing(self) -> "_Stage":
        """The same groups, with a second read so short that it keeps no group that is behind from lending."""
        lags = self.own - self.own.min()
        least = np.minimum(lags, self.most * self.lendable)[lags > 0].min(initial=np.inf)
        return self._replace(reread=np.minimum(self.reread, least / 2))

    def needs(self, level: float) -> Floats:
        """The samples that each group must lend to finish by `level`."""
        return np.maximum(self.own - level, 0) / self.lendable

    def slack(self, level: float) -> float:
        """The longest that a helper may take for all that it borrows, so that no round trip ends after `level`."""
        needs = self.needs(level)
        return float((level - self.away - self.reread - needs * self.wire)[needs > 0].min(initial=np.inf))

    def room(self, level: float) -> Floats:
        """The samples that each group can borrow and return in time, and still finish by `level`."""
        return np.maximum(np.minimum(level - self.own - self.reread, self.slack(level)), 0) / self.lendable

    def reaches(self, level: float) -> bool:
        needs, largest = self.needs(level), -np.sort(-self.room(level))
        # A lender's first helper may have given most of its room to the lender before.
        helpers = MOST_HELPERS - 1
        return bool(
            needs.sum() <= largest[: helpers * np.count_nonzero(needs)].sum()
            and needs.max() <= largest[:helpers].sum()
            and (needs <= self.most).all()
        )

    def level(self) -> float:
        """The earliest time by which all can finish."""
        low, high = float(self.own.min()), float(self.own.max())
        for _ in range(_HALVINGS if low < high else 0):
            middle = (low + high) / 2
            low, high = (low, middle) if self.reaches(middle) else (middle, high)
        return high

    def pairs(self, level: float) -> tuple[Ints, Ints, Floats]:
        """Lenders, helpers and shares: the largest needs are laid along the largest rooms."""
        needs, room = self.needs(level), self.room(level)
        lenders, helpers = (np.argsort(-each.round(9), kind="stable")[: (each > 0).sum()] for each in (needs, room))
        if not len(lenders) or not len(helpers):
            return NO_LOANS
        needed, offered = needs[lenders].cumsum(), room[helpers].cumsum()
        ends = np.union1d(needed, offered)
        ends = ends[ends <= min(needed[-1], offered[-1])]
        lender, helper = needed.searchsorted(ends), offered.searchsorted(ends)
        shares = np.floor(np.diff(ends, prepend=0) / self.samples[lenders[lender]] / _SHARE_STEP + 1e-3) * _SHARE_STEP
        lender, helper, shares = (each[shares > 0] for each in (lender, helper, shares))
        nth = np.arange(len(shares))
        few = (nth - lender.searchsorted(lender) < MOST_HELPERS) & (nth - helper.searchsorted(helper) < MOST_LENDERS)
        return lenders[lender[few]], helpers[helper[few]], shares[few]


def strides(layers: int) -> list[float]:
    """The candidates for `Shares.stride` in chunks of so many `layers`, from 1 up."""
    return sorted({layers / -(-layers // most) for most in _STRIDES})


def cut_into_runs(names: Sequence[str], stride: float) -> dict[str, int]:
    """`Shares.lends_for` of a chunk's sets that are alike. They are cut into even runs, and the last of each lends.

    The helpers gain on the lender until that layer, and in backward the lender on the helpers.
    """
    runs = -(-len(names) // math.ceil(stride))
    ends = [len(names) * nth // runs for nth in range(runs + 1)]
    return dict.fromkeys(names, 0) | {names[end - 1]: end - start for start, end in pairwise(ends)}


def choose_loans(times: Times, shares: Shares, teams: Mask, everywhere: bool) -> Loans:
    """Loans between the EP groups of `teams` [teams], for the equal numbers of passes and the stride in `shares`.

    Groups lend only as far as that brings the slowest stage forward, or with `everywhere` their own stage.
    """
    home = sum(repeats[:, None] * times.at_home(sizes, shares.pooled) for repeats, sizes in pass_runs(shares))
    samples = shares.batch.reshape(len(teams), -1).sum(axis=1, keepdims=True)
    stride = times.stride(shares)
    passes, overheads = shares.passes[:, None], times.overheads.strided(stride)
    own = home + samples * times.lendable
    most = MOST_LENT * samples / np.ceil(stride)
    away = home + times.not_lent(samples[:, 0], stride) + passes * overheads.latency
    wire = overheads.wire / np.maximum(times.ranks.sum(axis=2), 1)
    # In units of the longest time, and rounded, since they steer.
    unit = own.max()
    facts = own / unit, times.lendable / unit, samples, most, passes * overheads.reread / unit, away / unit, wire / unit
    table = np.array(np.broadcast_arrays(*facts)).round(12)

    members = [np.flatnonzero(teams & (column > 0)) for column in table[1].T]
    stages = {stage: _Stage(*table[:, among, stage]) for stage, among in enumerate(members) if len(among) > 1}
    if everywhere:
        stages = {stage: groups.willing() for stage, groups in stages.items()}
    levels = {stage: groups.level() for stage, groups in stages.items()}
    floor = 0.0 if everywhere else max([*levels.values(), table[0][~teams[:, None] | (table[1] == 0)].max(initial=0)])
    found = [NO_LOANS]
    for stage, groups in stages.items():
        lenders, helpers, parts = groups.pairs(max(levels[stage], floor))
        numbers = stage * len(teams) + members[stage]
        found.append(Loans(numbers[lenders], numbers[helpers], parts))
    return Loans(*map(np.concatenate, zip(*found, strict=True)))
