"""The partition core: splits, even placement, gradient homes, owners and staged plans."""

import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moe.placement import ExpertPolicy
from nonuniform.errors import JobError
from nonuniform.partition.layout import Layout, Scope
from nonuniform.partition.moves import moves_between, one_holder, sync_homes
from nonuniform.partition.owners import choose_owners
from nonuniform.partition.placement import Placement
from nonuniform.partition.plan import Plan, next_plan
from nonuniform.partition.planner import Planner
from nonuniform.partition.splits import apportion, batch_efficiency, split_batch
from nonuniform.partition.units import UnitSet

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
seeds = st.integers(0, 2**32 - 1)
speed_lists = st.lists(st.sampled_from([0, 0.1, 0.5, 0.75, 1, 1, 3]), min_size=1, max_size=4).filter(any)


def random_layout(rng):
    tp, per_group, groups = rng.integers(1, 5), rng.integers(1, 3), rng.integers(1, 7)
    dp = per_group * groups
    hosts = rng.choice([None, *(h for h in range(1, dp * tp + 1) if dp * tp % h == 0)])
    layout = Layout.build(dp, tp, tp * per_group, hosts)
    if rng.random() < 0.5:
        return layout
    order = rng.permutation(layout.world)  # A rank's number says nothing about its place.
    return Layout(layout.stage, layout.replica[order], layout.slot[order], layout.domain[order], layout.ep)


def domain_counts(layout, placement):
    return np.array([len(set(layout.domain[row])) for row in np.asarray(placement)])


def random_holders(rng, members):
    holders = (rng.random((12, len(members))) < rng.choice([0.1, 0.5])) & members
    holders[np.arange(12), rng.choice(np.flatnonzero(members), 12)] = True
    return holders


def random_members(rng, world):
    return (rng.random(world) < 0.8) | (np.arange(world) == rng.integers(world))


@seeded
@given(st.integers(0, 9), speed_lists)
def test_apportion_finishes_as_early_as_any_split(total, speeds):
    speeds = np.array(speeds, float)
    counts, able = apportion(total, speeds), speeds > 0
    splits = np.array(list(itertools.product(range(total + 1), repeat=able.sum())))
    assert counts.sum() == total and not counts[~able].any()
    best = (splits[splits.sum(axis=1) == total] / speeds[able]).max(axis=1).min()
    assert (counts[able] / speeds[able]).max() == pytest.approx(best)


@seeded
@given(st.integers(1, 64), st.lists(st.integers(0, 4), min_size=1, max_size=5).filter(any))
def test_an_elastic_batch_is_never_larger_or_less_efficient(total, degrees):
    speeds = np.array(degrees, float)
    whole, elastic = split_batch(total, speeds), split_batch(total, speeds, healthy_speed=4)
    assert 0 < elastic.sum() <= whole.sum() == total
    assert batch_efficiency(elastic, speeds) >= batch_efficiency(whole, speeds)


@seeded
@given(st.integers(1, 101), seeds)
def test_spread_holds_every_unit_evenly_and_moves_the_fewest(count, seed):
    rng = np.random.default_rng(seed)
    layout = random_layout(rng)
    planner = Planner(layout, [UnitSet("units", count, Scope.REPLICA)])
    home = held = np.asarray(planner.home["units"])
    for _ in range(5):
        live = random_members(rng, layout.world)
        before = held & live
        previous = Placement.of(layout.scopes[Scope.REPLICA], before)
        held = np.asarray(planner.target(1.0 * live, {"units": previous}).placements["units"])
        assert not held[:, ~live].any()
        for span in layout.scopes[Scope.REPLICA].ranks:
            if live[span].all():
                assert (held[:, span] == home[:, span]).all()
            elif live[span].any():
                assert (held[:, span].sum(axis=1) == 1).all()
                assert np.ptp(held[:, span].sum(axis=0)[live[span]]) <= 1
                had, (share, larger) = before[:, span].sum(axis=0), divmod(count, live[span].sum())
                keepable = np.minimum(had, share).sum() + min(larger, (had > share).sum())
                assert (held & before)[:, span].sum() == keepable


@pytest.mark.parametrize(("count", "ranks"), [(16, 3), (30, 8), (101, 4)])
def test_sizes_that_do_not_divide(count, ranks):
    held = Planner(Layout.build(1, ranks), [UnitSet("units", count, Scope.REPLICA)]).home["units"]
    assert (held.sum(axis=1) == 1).all() and np.ptp(held.sum(axis=0)) == 1


@pytest.mark.parametrize("speeds", [[1, 1, 1], [1, 0, 1, 1]])
def test_remainders_rotate_over_the_layers(speeds):
    layers = [UnitSet(f"layer{i}", 8, Scope.REPLICA) for i in range(12)]
    target = Planner(Layout.build(1, len(speeds)), layers).target(np.array(speeds))
    assert sum(map(np.asarray, target.placements.values())).sum(axis=0).tolist() == [32 * speed for speed in speeds]


def test_key_heads_follow_their_query_heads():
    sets = [UnitSet("query", 8, Scope.REPLICA), UnitSet("key", 2, Scope.REPLICA, follows="query")]
    placed = Planner(Layout.build(1, 4), sets).target(np.array([1, 0, 1, 1])).placements
    for rank in range(4):
        assert set(np.flatnonzero(placed["key"][:, rank])) == set(np.flatnonzero(placed["query"][:, rank]) // 4)


def test_a_replica_over_the_memory_limit_is_parked():
    planner = Planner(Layout.build(2, 2), [UnitSet("units", 4, Scope.REPLICA, 10)], memory_limit=30)
    assert planner.target(np.array([1, 0, 1, 1])).speeds.tolist() == [0, 0, 1, 1]
    with pytest.raises(JobError, match="memory_limit"):
        planner.target(np.array([1, 0, 1, 0]))


@seeded
@given(seeds)
def test_moves_bring_exactly_what_is_lacking_from_ranks_that_have_it(seed):
    rng = np.random.default_rng(seed)
    have, want = random_holders(rng, np.ones(6, bool)), random_holders(rng, np.ones(6, bool))
    groups = Layout.build(3, 2).scopes[Scope.REPLICA]
    moves = moves_between(Placement.of(groups, have), Placement.of(groups, want))
    nearby = have[moves.units, moves.destinations ^ 1]
    assert ((moves.sources == moves.destinations ^ 1) == nearby).all()
    assert have[moves.units, moves.sources].all()
    assert sorted(zip(moves.units, moves.destinations, strict=True)) == list(map(tuple, np.argwhere(want & ~have)))
    assert have[np.arange(12), one_holder(Placement.of(groups, have), seed % 5)].all()


@seeded
@given(seeds)
def test_fold_reduce_and_unfold_give_every_holder_the_sum(seed):
    rng = np.random.default_rng(seed)
    layout = random_layout(rng)
    members = random_members(rng, layout.world)
    holders = random_holders(rng, members)
    groups = layout.scopes[Scope.REPLICA]
    homes, folds = sync_homes(Placement.of(groups, holders), members)
    gradients = rng.integers(1, 1000, holders.shape) * holders
    expected = gradients.sum(axis=1, keepdims=True) * holders

    assert holders[folds.units, folds.destinations].all()
    np.add.at(gradients, (folds.units, folds.destinations), gradients[folds.units, folds.sources])
    for unit in np.flatnonzero(homes >= 0):
        slot = layout.slot == homes[unit]
        gradients[unit, slot] = gradients[unit, slot].sum() * holders[unit, slot]
    gradients[folds.units, folds.sources] = gradients[folds.units, folds.destinations]
    assert (gradients == expected).all()
    most_in_a_slot = holders[:, groups.ranks].sum(axis=1).max(axis=1)
    assert len(folds.units) == holders.sum() - most_in_a_slot.sum()


@seeded
@given(seeds, st.integers(1, 3))
def test_owners_are_holders_in_as_many_domains_as_possible(seed, copies):
    rng = np.random.default_rng(seed)
    layout = random_layout(rng)
    holders = random_holders(rng, random_members(rng, layout.world))

    def choose(holders):
        placement = Placement.of(layout.scopes[Scope.REPLICA], holders)
        return np.asarray(choose_owners(layout, placement, placement, copies, offset=3))

    owners = choose(holders)
    assert not (owners & ~holders).any()
    assert (owners.sum(axis=1) == np.minimum(holders.sum(axis=1), copies)).all()
    assert (domain_counts(layout, owners) == np.minimum(domain_counts(layout, holders), copies)).all()

    left = holders & (np.arange(layout.world) != rng.integers(layout.world))
    assert not (owners & left & ~choose(left)).any()


def test_a_healthy_job_shares_its_optimizer_state_evenly():
    planner = Planner(Layout.build(4, 2), [UnitSet("units", 64, Scope.REPLICA)], shard_optimizer=True)
    owners = Plan.settled(planner, planner.target(np.ones(8))).owners["units"]
    assert owners.sum(axis=0).tolist() == [16] * 8


def random_planner(rng):
    copies = int(rng.integers(1, 3))
    policy = ExpertPolicy(copies, int(rng.integers(2)))
    sets = [
        UnitSet("norm", 1, Scope.RANK, 1, 2),
        UnitSet("query", 6, Scope.REPLICA, 2, 4),
        UnitSet("key", 2, Scope.REPLICA, 2, 4, follows="query"),
        UnitSet("columns", rng.integers(1, 12), Scope.REPLICA, 1, 2),
        UnitSet("experts", rng.integers(1, 9), Scope.GROUP, 4, 8, policy=policy, copies=copies),
    ]
    return Planner(random_layout(rng), sets, shard_optimizer=rng.random() < 0.5)


def without(plan, rank):
    """The committed plan after `rank` is lost."""
    return plan.only(np.arange(len(plan.speeds)) != rank)


def whole(plan):
    """The plan with plain arrays, so that the checks do not rest on the operations that made it."""
    roles = ("computing", "holders", "owners")
    tables = {role: {name: np.asarray(each) for name, each in getattr(plan, role).items()} for role in roles}
    return SimpleNamespace(speeds=plan.speeds, **tables)


def assert_safe_step(planner, committed, plan, live):
    layout = planner.layout
    for units in planner.sets:
        computing, holders, owners = (field[units.name] for field in (plan.computing, plan.holders, plan.owners))
        assert not holders[:, ~live].any() and not ((computing | owners) & ~holders).any()
        assert owners.any(axis=1).all()
        assert planner.shard_optimizer or (owners == holders).all()
        for span in layout.scopes[units.scope].ranks:
            count = computing[:, span].sum(axis=1)
            if plan.speeds[span].any():
                assert (count == 1).all() if units.name in ("query", "columns") else count.all()
    assert (plan.computing["key"].repeat(3, axis=0) >= plan.computing["query"]).all()
    assert (plan.computing["norm"] >= plan.computing["query"].any(axis=0)).all()
    assert plan.speeds.any()


def assert_within_budget(planner, committed, plan, target, budget):
    """Lost redundancy goes first, and a rank gets more than the budget only as a single unit."""
    sent, count = np.zeros((2, planner.layout.world))
    optional = waiting = False
    for units in planner.sets:
        name, goal = units.name, np.asarray(target.placements[units.name])
        held, holders = committed.holders[name], plan.holders[name]
        behind = holders & ~held & ~plan.computing[name]
        sent, count = sent + behind.sum(axis=0) * units.bytes, count + behind.sum(axis=0)
        domains = partial(domain_counts, planner.layout)
        needed = np.minimum(domains(goal), units.copies)
        exposed = domains(held & (target.speeds > 0)) < needed
        optional |= behind[~exposed].any()
        waiting |= (goal & ~holders)[exposed].any()
        assert (domains(holders) >= np.minimum(domains(held), needed)).all()
        assert (plan.owners[name] & committed.owners[name]).any(axis=1).all()
        assert (domains(plan.owners[name]) >= np.minimum(domains(committed.owners[name]), needed)).all()
    assert ((sent <= budget) | (count == 1)).all()
    assert not (optional and waiting)


@settings(seeded, max_examples=120)
@given(seeds, st.sampled_from([None, 1, 12, 40, 10**6]))
def test_plans_stay_safe_and_settle_through_losses_drains_and_returns(seed, budget):
    rng = np.random.default_rng(seed)
    planner = random_planner(rng)
    world = planner.layout.world
    speeds, live, loads = np.ones(world), np.ones(world, bool), None
    target = planner.target(speeds)
    plan = Plan.settled(planner, target)

    def step(committed):
        plan = next_plan(planner, committed, target, budget)
        assert_safe_step(planner, whole(committed), whole(plan), live)
        assert_within_budget(planner, whole(committed), whole(plan), target, budget or 0)
        return plan

    for _ in range(8):
        rank, event = rng.integers(world), rng.choice(["lose", "drain", "return", "slow", "measure"])
        others = np.delete(speeds, rank).any()
        if event == "lose" and others and not without(plan, rank).lost():
            plan, speeds[rank], live[rank] = without(plan, rank), 0, False
        elif event == "drain" and others:
            speeds[rank] = 0
        elif event == "return":
            rank = speeds.argmin()
            speeds[rank], live[rank] = 1, True
        elif event == "slow":
            speeds[rank] *= 0.5
        elif event == "measure":
            loads = {"experts": rng.lognormal(10, 1, planner.sets[-1].count)}
        target = planner.target(speeds, plan.computing, loads)
        for _ in range(rng.integers(3)):
            plan = step(plan)

    for _ in range(100):
        if plan.digest == Plan.settled(planner, target).digest:
            assert step(plan).digest == plan.digest
            return
        plan = step(plan)
    pytest.fail("the plan never reached its target")


@settings(seeded, max_examples=40)
@given(seeds)
def test_without_a_loss_nothing_is_waited_for_and_state_is_within_the_budget_too(seed):
    rng, budget = np.random.default_rng(seed), 12
    planner = random_planner(rng)
    speeds = np.ones(planner.layout.world)
    plan, rank = Plan.settled(planner, planner.target(speeds)), rng.integers(len(speeds))
    for speed in (0, 1, 0.4) if len(speeds) > 1 else ():
        speeds[rank] = speed
        target = planner.target(speeds, plan.computing)
        while (following := next_plan(planner, plan, target, budget)).digest != plan.digest:
            sent = np.zeros(len(speeds))
            for units in planner.sets:
                name = units.name
                assert not (following.computing[name] & ~plan.holders[name]).any()
                sent += (following.holders[name] & ~plan.holders[name]).sum(axis=0) * units.weight_bytes
                sent += (following.owners[name] & ~plan.owners[name]).sum(axis=0) * units.state_bytes
            assert sent.max() <= budget
            plan = following
