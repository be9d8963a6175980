"""The rows of loans: what one rank sends is what another expects, for any damage."""

from collections import Counter

import numpy as np
import pytest

from nonuniform.partition.layout import Layout, Scope
from nonuniform.partition.lent_rows import lent_rows
from nonuniform.partition.shares import Loans
from nonuniform.partition.splits import split_rows


@pytest.mark.parametrize("seed", range(30))
def test_both_ends_agree_and_the_shares_are_kept(seed):
    random = np.random.default_rng(seed)
    layout = Layout.build(6, int(random.integers(1, 9)))
    groups = layout.scopes[Scope.REPLICA]
    members = random.random(layout.world) < 0.8
    speeds = random.choice([0, 0.5, 1, 1], layout.world) * members
    members[groups.ranks[:, 0]], speeds[groups.ranks[:, 0]] = True, 1
    tokens = random.integers(0, random.choice([1, 3, 500]), layout.world) * (speeds > 0)
    loans = Loans(np.array([4, 4, 1, 1]), np.array([0, 5, 5, 2]), random.uniform(0.01, 0.5, 4))
    live = np.flatnonzero(members).tolist()
    parts = {rank: lent_rows(loans, groups, members, speeds, tokens.__getitem__, rank) for rank in live}

    assert {int(groups.group_of[rank]) for rank, part in parts.items() if part is None} == {3}
    sent, received, by_loan = {}, {}, Counter()
    for rank, part in filter(lambda item: item[1] is not None, parts.items()):
        own = [each for each in live if groups.group_of[each] == groups.group_of[rank]]
        totals = [sum(parts[each].peers.values()) for each in own]
        if part.lends:
            sent |= {(rank, peer): rows for peer, rows in part.peers.items()}
            assert part.kept == (tokens[own] - totals).tolist() and min(part.kept) >= 0
        else:
            received |= {(peer, rank): rows for peer, rows in part.peers.items()}
            assert part.borrowed == totals
            assert np.abs(totals - sum(totals) * speeds[own] / speeds[own].sum()).max() <= 4
    assert sent == received and all(speeds[helper] > 0 for _, helper in sent)
    for pair, rows in sent.items():
        by_loan[tuple(groups.group_of[list(pair)])] += rows
    for lender, helper, share in zip(*loans, strict=True):
        assert abs(by_loan[lender, helper] - share * tokens[groups.ranks[lender]].sum()) <= 2
    assert len(sent) <= 2 * 3 * layout.tp, "a rank has few peers"


def test_a_rank_looks_only_at_its_own_lenders():
    layout, asked = Layout.build(1000, 4), []
    loans = Loans(np.arange(0, 1000, 2), np.arange(1, 1000, 2), np.full(500, 0.25))

    def tokens_of(ranks):
        asked.append(ranks.tolist())
        return np.full(len(ranks), 100)

    part = lent_rows(loans, layout.scopes[Scope.REPLICA], np.ones(4000, bool), np.ones(4000), tokens_of, rank=13)
    assert part.peers == {9: 25} and asked == [[8, 9, 10, 11]]


@pytest.mark.parametrize(
    ("share", "speed", "kept"), [(0.235, 1, [261] * 3), (0.01, 1, [338, 339, 337]), (0.235, 0.9, [261, 262, 260])]
)
def test_equally_fast_ranks_keep_equally_many_rows_of_a_large_loan(share, speed, kept):
    groups, speeds = Layout.build(2, 3).scopes[Scope.REPLICA], np.array([1, 1, speed, 1, 1, 1])
    loans, tokens = Loans(np.array([0]), np.array([1]), np.array([share])), np.tile([342, 342, 340], 2)
    assert lent_rows(loans, groups, np.ones(6, bool), speeds, tokens.__getitem__, rank=0).kept == kept


@pytest.mark.parametrize("ranks", [1, 3, 7, 31])
def test_only_the_last_rank_is_short_of_rows_and_none_has_more_for_that(ranks):
    for total in (*range(70), 4096, 8192):
        rows = split_rows(total, np.ones(ranks))
        assert rows.sum() == total and rows.max() == -(-total // ranks) and rows.min() >= total // ranks / 2
        assert total < 4096 or (rows[:-1] == rows[0]).all()


def test_a_stage_without_ranks_has_no_rows():
    assert split_rows(0, np.ones(0)).tolist() == []
