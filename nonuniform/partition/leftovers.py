"""Heads that do not divide among a damaged group's ranks are shared by tokens, so that none has a whole head more."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Mask
from nonuniform.partition.policy import Request, SymmetricPolicy
from nonuniform.partition.units import UnitSet, respread, spread

SHARING_BLOCKS = 2
"""A set of shared heads has about the launches of so many blocks: one for its keys' tokens, one for its queries'."""
_FEW_LEFTOVERS = 0.25
"""Of a rank's whole heads."""
_NEARLY_EVEN = 1.02
"""The busiest rank's work over the mean."""


def divide_heads(heads: int, speeds: Floats) -> tuple[Ints, Floats]:
    """For each rank of a group with these `speeds`: its whole heads, and its share of each leftover head's work.

    There are `heads - whole.sum()` leftovers. The shares are those if all working ranks share them all; they sum to 1,
    or to 0 without leftovers. A healthy group does not follow this, but spreads whole heads.
    """
    earned = heads * speeds / speeds.sum()
    whole = np.floor(earned + 1e-9).astype(np.int64)
    leftovers = heads - int(whole.sum())
    if not leftovers:
        return whole, np.zeros(len(speeds))
    return whole, np.maximum(earned - whole, 0) / leftovers


def sharing_ranks(heads: int, speeds: Floats) -> Mask:
    """[leftovers, ranks]: who shares each leftover head.

    Usually all working ranks share them all. But each holds, folds and updates what it shares: with 128 heads on 31
    ranks, as much again as its whole heads. So equally fast ranks divide into sets, each of which shares only some of
    the leftovers, as far as that keeps their work even.
    """
    whole, _ = divide_heads(heads, speeds)
    working, leftovers, sets = np.flatnonzero(speeds), heads - int(whole.sum()), 1
    for count in range(2, leftovers + 1) if np.ptp(speeds[working]) == 0 else ():
        if leftovers / sets <= _FEW_LEFTOVERS * whole.max():
            break
        most = whole.max() + leftovers / count / (len(working) // count)
        if leftovers % count == 0 and most <= _NEARLY_EVEN * heads / len(working):
            sets = count
    set_of = np.full(len(speeds), -1)
    set_of[working] = np.arange(len(working)) * sets // len(working)
    return (np.arange(leftovers) * sets // max(leftovers, 1))[:, None] == set_of


def head_shares(computing: Mask, speeds: Floats) -> Floats:
    """[heads, ranks]: the part of each head's work that each rank of a group does, given who is `computing` with it.

    A shared head is divided by what its ranks lack of the heads that their `speeds` earn. That agrees with
    `divide_heads` in a settled group, and serves any placement on the way there.
    """
    whole = computing[computing.sum(axis=1) == 1].sum(axis=0)
    lacking = len(computing) * speeds / (speeds.sum() or 1) - whole
    weights = computing * np.where(lacking > 1e-9, lacking, 0)
    for otherwise in (speeds, 1):
        weights = np.where(weights.any(axis=1, keepdims=True), weights, computing * otherwise)
    totals = weights.sum(axis=1, keepdims=True)
    return weights / np.where(totals > 0, totals, 1)


def shared_heads(computing: Mask) -> list[Ints]:
    """The heads that several ranks of a group are `computing` with [heads, ranks]: an array for each set of ranks."""
    by_ranks: dict[bytes, list[int]] = {}
    for head in np.flatnonzero(computing.sum(axis=1) > 1).tolist():
        by_ranks.setdefault(computing[head].tobytes(), []).append(head)
    return [np.array(heads) for heads in by_ranks.values()]


@dataclass(frozen=True)
class ShareLeftovers(SymmetricPolicy):
    """Each working rank gets the whole heads that its speed earns, and they share the rest; see `sharing_ranks`.

    Only a layer that divides a head's tokens among its ranks may have this policy. A healthy group is `spread`.
    """

    per_key: int = 1
    """The query heads of one key/value head."""
    samples = 1

    def __call__(self, request: Request) -> Mask:
        if request.home is None:
            return spread(request)
        placement = np.zeros_like(request.previous)
        for ranks in request.groups.ranks:
            speeds, home = request.speeds[ranks], request.home[:, ranks]
            if speeds.min() == speeds.max() > 0:
                placement[:, ranks] = home
            elif speeds.any():
                placement[:, ranks] = self._place(request.previous[:, ranks] & (speeds > 0), speeds, home)
        return placement

    def _place(self, previous: Mask, speeds: Floats, home: Mask) -> Mask:
        """All tables are [heads, ranks], of one group."""
        whole, _ = divide_heads(len(previous), speeds)
        # A head that was shared is everywhere already, so it displaces none that a rank has alone.
        alone = previous & (previous.sum(axis=1, keepdims=True) == 1)
        is_leftover = self._leftovers(previous, alone, whole)
        placement = np.zeros_like(previous)
        placement[is_leftover] = sharing_ranks(len(previous), speeds)
        if whole.any():
            rest = ~is_leftover
            placement[rest] = respread(alone[rest], whole.astype(np.float64), np.zeros(len(speeds)), home[rest])
        return placement

    def _leftovers(self, previous: Mask, alone: Mask, whole: Ints) -> Mask:
        """[heads]: from as few key/value groups as possible, those whose sharing moves the fewest units."""
        count = len(previous) - int(whole.sum())
        holders = previous.sum(axis=1)
        is_surplus = (alone & (alone.cumsum(axis=0) > whole)).any(axis=1)
        # Sharing a head spares a move for each rank that has it, and one if it had to move anyway.
        # A lost head wins a tie, since as a whole head it would make its new rank project one more key head in full.
        spared = holders + is_surplus + 1.25 * (holders == 0)
        best_of_each = -np.sort(-spared.reshape(-1, self.per_key), axis=1)[:, :count].sum(axis=1)
        groups = np.argsort(-best_of_each, kind="stable")[: -(-count // self.per_key)]
        candidates = (groups[:, None] * self.per_key + np.arange(self.per_key)).ravel()
        is_leftover = np.zeros(len(previous), bool)
        is_leftover[candidates[np.argsort(-spared[candidates], kind="stable")[:count]]] = True
        return is_leftover


def with_whole_heads(sets: Sequence[UnitSet]) -> list[UnitSet]:
    """The same sets, of which none shares its leftovers."""
    return [replace(units, policy=spread) if isinstance(units.policy, ShareLeftovers) else units for units in sets]
