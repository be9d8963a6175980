"""From the shares of loans to the rows that each rank sends to each other rank in a pass."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nonuniform.partition.layout import Floats, Groups, Ints, Mask, Scope
from nonuniform.partition.shares import Loans, Shares
from nonuniform.partition.splits import apportion

_ROWS_FOR_ROUNDING = 8
"""With so many lent rows for each rank, half a row more or less on each changes a loan by a sixteenth at most."""


class LentRows(NamedTuple):
    """One rank's part in the loans of a pass. The lists have an entry for each live rank of its group."""

    lends: bool
    """Otherwise it helps."""
    peers: dict[int, int]
    """The rows that it sends to each rank, or gets from each, in order."""
    kept: list[int]
    """In a lender: the rows that stay."""
    borrowed: list[int]
    """In a helper: the rows that arrive."""


def loans_by_scope(shares: Shares) -> dict[Scope, Loans]:
    """The kinds of loan that the step has, by the groups that they are between."""
    both = {Scope.REPLICA: shares.dense, Scope.GROUP: shares.experts}
    return {scope: loans for scope, loans in both.items() if len(loans.lenders)}


def lent_rows(
    loans: Loans, groups: Groups, members: Mask, speeds: Floats, tokens_of: Callable[[Ints], Ints], rank: int
) -> LentRows | None:
    """`rank`'s part in `loans`, which are between `groups`. None if its group neither lends nor helps.

    `members` and `speeds` are [world], and `tokens_of` gives the tokens that some live ranks have in the pass. It is
    asked only about the rank's own group and that group's lenders.
    """

    def live(group: int) -> Ints:
        return groups.ranks[group][members[groups.ranks[group]]]

    def table(lender: int) -> tuple[Ints, Ints, Ints]:
        """The rows of each of the lender's ranks, the helpers' ranks, and the rows that go [from, to] those."""
        tokens, its = tokens_of(live(lender)), loans.lenders == lender
        given = _given(tokens, loans.shares[its].sum(), speeds[live(lender)])
        takers = [live(helper) for helper in loans.helpers[its]]
        sizes = apportion(int(given.sum()), loans.shares[its]).tolist()
        taken = np.concatenate([apportion(size, speeds[ranks]) for size, ranks in zip(sizes, takers, strict=True)])
        return tokens, np.concatenate(takers), _overlaps(given, taken)

    group = int(groups.group_of[rank])
    own = live(group)
    if group in loans.lenders:
        tokens, takers, rows = table(group)
        return LentRows(True, _by_peer(takers, rows[own == rank][0]), (tokens - rows.sum(axis=1)).tolist(), [])
    if group not in loans.helpers:
        return None
    peers: dict[int, int] = {}
    borrowed = np.zeros(len(own), np.int64)
    for lender in np.unique(loans.lenders[loans.helpers == group]).tolist():
        _, takers, rows = table(lender)
        arriving = rows[:, np.isin(takers, own)]
        peers |= _by_peer(live(lender), arriving[:, own == rank][:, 0])
        borrowed += arriving.sum(axis=0)
    return LentRows(False, peers, [], borrowed.tolist())


def _given(tokens: Ints, share: float, speeds: Floats) -> Ints:
    """The rows that each of a lender's ranks gives. If they keep equally many, their collectives need no padding."""
    total = min(round(tokens.sum() * share), int(tokens.sum()))
    kept = round((tokens.sum() - total) / len(tokens))
    if speeds.min() == speeds.max() and total >= _ROWS_FOR_ROUNDING * len(tokens) and kept <= tokens.min():
        return tokens - kept
    return apportion(total, tokens.astype(float))


def _overlaps(given: Ints, taken: Ints) -> Ints:
    """[givers, takers]: the takers are served in order, so that each rank has few peers."""
    give_ends, take_ends = given.cumsum()[:, None], taken.cumsum()
    return np.maximum(np.minimum(give_ends, take_ends) - np.maximum(give_ends - given[:, None], take_ends - taken), 0)


def _by_peer(ranks: Ints, rows: Ints) -> dict[int, int]:
    return dict(zip(ranks[rows > 0].tolist(), rows[rows > 0].tolist(), strict=True))
