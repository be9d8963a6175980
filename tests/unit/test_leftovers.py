"""The placement of leftover heads, and the division of their work."""

import numpy as np
import pytest

from nonuniform.partition.layout import Layout, Scope
from nonuniform.partition.leftovers import ShareLeftovers, divide_heads, head_shares
from nonuniform.partition.plan import Plan, next_plan
from nonuniform.partition.planner import Planner
from nonuniform.partition.units import UnitSet, spread
from nonuniform.runtime.describe import describe_layout


def planner_for(dp, tp, heads, kv_heads, policy=None, **options):
    sets = [
        UnitSet("heads", heads, Scope.REPLICA, 10, policy=policy or ShareLeftovers(heads // kv_heads)),
        UnitSet("keys", kv_heads, Scope.REPLICA, 10, follows="heads"),
    ]
    return Planner(Layout.build(dp, tp), sets, **options)


def without(world, *lost):
    return 1.0 - np.isin(np.arange(world), lost)


def table(target):
    return np.asarray(target.placements["heads"])


@pytest.mark.parametrize("seed", range(40))
def test_no_rank_has_a_whole_head_more_than_its_speed_earns(seed):
    rng = np.random.default_rng(seed)
    tp, kv_heads, per_key = (int(rng.integers(low, high)) for low, high in ((2, 34), (1, 10), (1, 17)))
    heads = kv_heads * per_key
    planner = planner_for(2, tp, heads, kv_heads)
    placements = planner.home
    for _ in range(5):
        speeds = np.append(rng.choice([0, 0.4, 0.85, 1], tp, p=[0.2, 0.05, 0.05, 0.7]), np.ones(tp))
        speeds[rng.permutation(tp)[:2]] = 0, 1
        target = planner.target(speeds, placements)
        placements, own = target.placements, speeds[:tp]
        computing = table(target)[:, :tp]
        assert np.array_equal(table(target)[:, tp:], planner.home["heads"][:, np.arange(tp, 2 * tp)])

        is_shared, earned = computing.sum(axis=1) > 1, heads * own / own.sum()
        whole = computing[~is_shared].sum(axis=0)
        sets = np.unique(computing[is_shared], axis=0)
        assert computing.any(axis=1).all() and (not len(sets) or (sets.sum(axis=0) == (own > 0)).all())
        assert (whole <= earned + 1e-6).all() and (whole > earned - 1).all()
        assert len(set(np.flatnonzero(is_shared) // per_key)) == -(-is_shared.sum() // per_key)
        shares = head_shares(computing, own)
        assert shares.sum(axis=1) == pytest.approx(1) and (shares.sum(axis=0) <= 1.02 * earned + 1e-9).all()
        assert len(sets) > 1 or shares.sum(axis=0) == pytest.approx(earned)

        priced_whole, priced_share = divide_heads(heads, own)
        assert np.array_equal(priced_whole, whole) and whole + is_shared.sum() * priced_share == pytest.approx(earned)
        assert np.array_equal(table(planner.target(speeds, placements)), table(target))
    assert np.array_equal(table(planner.target(np.ones(2 * tp), placements)), planner.home["heads"])


@pytest.mark.parametrize(("tp", "heads", "kv_heads"), [(4, 4, 2), (32, 128, 8), (32, 128, 128), (8, 64, 8), (8, 32, 8)])
def test_after_a_loss_only_the_lost_heads_move(tp, heads, kv_heads):
    planner = planner_for(1, tp, heads, kv_heads)
    home = np.asarray(planner.home["heads"])
    for lost in range(tp):
        arriving = table(planner.target(without(tp, lost))) & ~home
        assert np.array_equal(arriving.any(axis=1), home[:, lost])


@pytest.mark.parametrize(("lost", "sets"), [([5], [7, 8, 8, 8]), ([5, 20], [3, 3, 4, 4, 4, 4, 4, 4])])
def test_in_a_wide_group_each_rank_holds_only_one_leftover_head(lost, sets):
    computing = table(planner_for(1, 32, 128, 128).target(without(32, *lost)))
    assert sorted(computing.sum(axis=1)[computing.sum(axis=1) > 1]) == sets
    assert np.array_equal(computing.sum(axis=0), 5 * without(32, *lost))


def test_a_stragglers_surplus_is_what_is_shared():
    planner = planner_for(1, 4, 32, 8)
    arriving = table(planner.target(np.array([1, 0.9, 1, 1]))) & ~np.asarray(planner.home["heads"])
    assert arriving.sum(axis=0).tolist() == [1, 0, 1, 1]


def test_a_healthy_group_has_whole_heads_even_if_they_do_not_divide():
    sharing, plain = planner_for(2, 3, 4, 2), planner_for(2, 3, 4, 2, spread)
    for speed in (1.0, 0.5):
        assert np.array_equal(table(sharing.target(np.full(6, speed))), plain.home["heads"])


def test_without_sharing_heads_are_spread():
    speeds = without(8, 1)
    plain = table(planner_for(2, 4, 4, 2, spread).target(speeds))
    assert np.array_equal(table(planner_for(2, 4, 4, 2, share_heads=False).target(speeds)), plain)
    assert not np.array_equal(table(planner_for(2, 4, 4, 2).target(speeds)), plain)


@pytest.mark.parametrize(("limit", "most", "working"), [(80, 4, 15), (79, 3, 15), (59, 2, 8)])
def test_sharing_is_given_up_before_a_replica_is_parked(limit, most, working):
    # Of 16 heads on 7 ranks, each has 2 and shares 2. Spread, the fullest has 3.
    target = planner_for(2, 8, 16, 16, memory_limit=limit).target(without(16, 1))
    assert table(target).sum(axis=0).max() == most and target.speeds.sum() == working


def test_on_the_way_to_a_target_all_of_each_heads_work_is_done_once():
    planner = planner_for(1, 6, 14, 7)
    plan, sets_of_ranks = Plan.settled(planner, planner.target(without(6, 1))), set()
    for speeds in (without(6, 1, 3), without(6, 0), np.ones(6)):
        target = planner.target(speeds, plan.computing)
        for _ in range(40):
            plan = next_plan(planner, plan, target, budget=10)
            computing = np.asarray(plan.computing["heads"])
            shares = head_shares(computing, plan.speeds)
            assert shares.sum(axis=1) == pytest.approx(1) and not shares[~computing].any()
            sets_of_ranks.add(len({row.tobytes() for row in computing if row.sum() > 1}))
        assert np.array_equal(computing, table(target))
    assert sets_of_ranks >= {0, 1}


def test_the_layout_event_names_the_shared_heads():
    planner = planner_for(2, 4, 4, 2)
    healthy, damaged = (
        describe_layout(planner, Plan.settled(planner, planner.target(speeds)), np.array([1, 1]))
        for speeds in (np.ones(8), without(8, 5))
    )
    assert "shared_heads" not in healthy
    assert damaged["shared_heads"] == {"heads": [{"heads": [1], "shares": dict.fromkeys("467", 0.3333)}]}
