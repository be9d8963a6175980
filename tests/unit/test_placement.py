"""The expert policy: redundancy, places, balance and moves."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import Bounds, LinearConstraint, milp

from moe.placement import ExpertPolicy
from moe.placement.overload import overflow
from moe.placement.token_split import imbalance
from nonuniform.config.schema import Settings
from nonuniform.partition.layout import Layout, Scope
from nonuniform.partition.placement import Placement
from nonuniform.partition.planner import Planner
from nonuniform.partition.units import UnitSet
from nonuniform.runtime.rebalancer import Rebalancer
from nonuniform.runtime.refiner import refine

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=80)
seeds = st.integers(0, 2**32 - 1)


class Job:
    """One layer of experts, replanned as ranks come and go."""

    def __init__(self, experts, layout, copies=1, spare=1):
        self.layout, self.copies, self.spare = layout, copies, spare
        layer = UnitSet("experts", experts, Scope.GROUP, policy=ExpertPolicy(copies, spare))
        self.planner = Planner(layout, [layer])
        self.home = self.held = np.asarray(self.planner.home["experts"])

    def plan(self, speeds=None, loads=None, thorough=True, lost=()):
        """Replan, and return how many copies must be sent."""
        self.speeds = np.ones(self.layout.world) if speeds is None else np.array(speeds, float)
        self.speeds[list(lost)] = 0
        before = self.held
        previous = Placement.of(self.layout.scopes[Scope.GROUP], before)
        measured = None if loads is None else {"experts": np.array(loads, float)}
        target = self.planner.target(self.speeds, {"experts": previous}, measured, thorough)
        self.held = np.asarray(target.placements["experts"])
        return (self.held & ~before).sum()

    def balance(self, loads):
        return imbalance(np.array(loads, float), self.held, self.speeds)


def random_job(rng):
    tp, per_group, groups = rng.integers(1, 5), rng.integers(1, 4), rng.integers(1, 7)
    dp = per_group * groups
    hosts = rng.choice([None, *(h for h in range(1, dp * tp + 1) if dp * tp % h == 0)])
    return Job(rng.integers(1, 14), Layout.build(dp, tp, tp * per_group, hosts), rng.integers(1, 4), rng.integers(3))


def random_speeds(rng, world):
    speeds = rng.choice([0, 1, 1, 1, 1, 1, 0.4] if rng.random() < 0.5 else [0, 1, 1, 1], world).astype(float)
    speeds[rng.integers(world)] = 1
    return speeds


def random_loads(rng, experts):
    kinds = rng.lognormal(10, 0.7, experts), np.zeros(experts), 1e4 * (np.arange(experts) == 0)
    return kinds[rng.choice(3, p=[0.7, 0.1, 0.2])]


def skewed(seed, experts=64):
    return np.random.default_rng(seed).lognormal(10, 0.5, experts)


def assert_legal(job):
    live, domains = job.speeds > 0, job.layout.domain
    assert not job.held[:, ~live].any()
    for span in job.layout.scopes[Scope.GROUP].ranks:
        assert job.held[:, span].any(axis=1).all() or not live[span].any()
    assert min(len(set(domains[row])) for row in job.held) >= min(job.copies, len(set(domains[live])))


@seeded
@given(seeds, st.booleans())
@pytest.mark.slow
def test_every_plan_is_legal_and_a_second_plan_moves_nothing(seed, measured):
    rng = np.random.default_rng(seed)
    job = random_job(rng)
    for _ in range(3):
        loads = random_loads(rng, len(job.home)) if measured else None
        arguments = random_speeds(rng, job.layout.world), loads, rng.random() < 0.4
        job.plan(*arguments)
        assert_legal(job)
        first = job.held
        job.plan(*arguments)
        assert (job.held == first).all()
    job.plan()
    assert (job.held == job.home).all()


@seeded
@given(seeds, st.booleans())
def test_places_are_exceeded_only_for_redundancy(seed, measured):
    rng = np.random.default_rng(seed)
    dp, tp, experts = rng.integers(1, 4), rng.integers(1, 5), rng.integers(1, 14)
    job = Job(experts, Layout.build(dp, tp, dp * tp), rng.integers(1, 4), rng.integers(3))
    for _ in range(3):
        job.plan(random_speeds(rng, dp * tp), random_loads(rng, experts) if measured else None, rng.random() < 0.3)
        sizes = (job.speeds > 0).reshape(dp, tp).sum(axis=1)
        needed = experts * min(job.copies, np.count_nonzero(sizes))
        places = max(
            -(-needed // (dp * tp)) + job.spare, -(-(2 * needed + sizes.sum() * (job.spare > 0)) // (2 * sizes.sum()))
        )
        while np.minimum(sizes * places, experts).sum() < needed:
            places += 1
        assert job.held.sum(axis=0).max() <= places
        assert measured or job.held.sum() == needed


@seeded
@given(st.integers(1, 40), st.permutations(range(8)))
def test_without_loads_counts_are_even_and_only_lost_experts_move(experts, order):
    job = Job(experts, Layout.build(1, 8))
    for gone in range(1, 8):
        lost = job.held[:, order[gone - 1]].sum()
        assert job.plan(lost=order[:gone]) == lost
        assert np.ptp(job.held.sum(axis=0)[job.speeds > 0]) <= 1
    moves = job.plan(lost=order[:6])
    assert moves == job.held[:, order[6]].sum() == experts // 2


def test_remainders_rotate_over_the_layers():
    layers = [UnitSet(f"layer{i}", 8, Scope.GROUP, policy=ExpertPolicy(1, 1)) for i in range(12)]
    for speeds in ([1, 1, 1], [1, 0, 1, 1]):
        target = Planner(Layout.build(1, len(speeds)), layers).target(np.array(speeds))
        assert sum(map(np.asarray, target.placements.values())).sum(axis=0).tolist() == [32 * speed for speed in speeds]


def test_a_slow_rank_gets_less():
    job = Job(14, Layout.build(1, 4))
    job.plan([1, 1, 1, 0.5])
    assert job.held.sum(axis=0).tolist() == [4, 4, 4, 2]
    job.plan([1, 1, 0.3, 1], skewed(0, 14))
    assert job.balance(skewed(0, 14)) <= 1.02


def test_groups_on_one_host_do_not_count_as_two_copies():
    job = Job(8, Layout.build(4, 2, hosts=2), copies=2)
    assert job.home.sum(axis=1).tolist() == [4] * 8
    job = Job(8, Layout.build(2, 6, hosts=3), copies=2)
    assert job.home.sum() == 16 and all(len(set(job.layout.domain[row])) == 2 for row in job.home)


def test_the_last_group_takes_on_the_copies_of_a_lost_one():
    job = Job(8, Layout.build(4, 2, 4), copies=2)
    assert job.plan(lost=range(4)) == 8
    assert_legal(job)


@pytest.mark.parametrize(("ranks", "spare"), [(8, 2), (16, 1), (32, 1)])
def test_balance_and_moves_after_a_failure(ranks, spare):
    job, loads = Job(64, Layout.build(1, ranks), spare=spare), skewed(ranks)
    job.plan(loads=loads)
    assert job.balance(loads) <= 1.02
    healthy, lost = job.held, job.held[:, 3].sum()
    for thorough, goal in ((False, 1.10), (True, 1.02)):
        job.held = healthy
        assert job.plan(loads=loads, thorough=thorough, lost=[3]) <= 1.5 * lost
        assert job.balance(loads) <= goal
        assert job.held.sum(axis=0).max() <= 64 // ranks + spare
    job.plan(loads=loads)
    assert job.balance(loads) <= 1.02 and job.held[:, 3].any()


def best_balance(loads, ranks, places):
    """By a mixed-integer program over shares, holders and the busiest rank's load."""
    experts = len(loads)
    cells = experts * ranks
    by_expert, by_rank = np.kron(np.eye(experts), np.ones(ranks)), np.kron(np.ones(experts), np.eye(ranks))
    share, holder, busiest = np.split(np.eye(2 * cells + 1), [cells, 2 * cells])
    constraints = [
        LinearConstraint(by_expert @ share, 1, 1),
        LinearConstraint(share - holder, ub=0),
        LinearConstraint(by_rank @ holder, ub=places),
        LinearConstraint((by_rank * np.repeat(loads / loads.sum(), ranks)) @ share - busiest, ub=0),
    ]
    return ranks * milp(busiest[0], constraints=constraints, integrality=holder.sum(0), bounds=Bounds(0, 1)).fun


@pytest.mark.parametrize(("seed", "spare"), list(itertools.product(range(4), (0, 1))))
def test_small_groups_come_within_the_tolerance_of_the_optimum(seed, spare):
    job, loads = Job(8, Layout.build(1, 4), spare=spare), skewed(seed, 8) ** 1.5
    for lost in ([], [1]):
        job.plan(loads=loads, lost=lost)
        assert job.balance(loads) <= 1.02 * best_balance(loads, 4 - len(lost), 2 + spare + len(lost))


@pytest.mark.parametrize("loads", [[1e5] * 8, [7e5] + [1e5] * 7])
def test_eight_experts_load_three_survivors_evenly(loads):
    job = Job(8, Layout.build(1, 4))
    job.plan(loads=loads, lost=[3])
    assert job.balance(loads) <= 1.015


def test_further_copies_give_way_to_the_memory_limit():
    layer = UnitSet("experts", 8, Scope.GROUP, policy=ExpertPolicy(1, 1), weight_bytes=1)
    for limit, fullest in ((4, 4), (3, 3)):
        planner = Planner(Layout.build(1, 4), [layer], memory_limit=limit)
        target = planner.target(np.array([1, 1, 1, 0]), loads={"experts": np.full(8, 1e5)}, thorough=True)
        assert target.speeds.tolist() == [1, 1, 1, 0] and planner.memory(target.placements).max() == fullest


def test_losing_a_rank_with_only_extra_copies_still_rebalances():
    job, loads = Job(4, Layout.build(1, 4)), [6e4, 6e4, 1e4, 1e4]
    for thorough in (False, True):
        job.held = np.array([[1, 0, 0, 1], [0, 1, 0, 1], [0, 0, 1, 0], [1, 0, 0, 0]], bool)
        assert job.plan(loads=loads, thorough=thorough, lost=[3]) == 2
        assert job.balance(loads) <= 1.02


def test_one_busy_expert_goes_to_every_rank():
    job = Job(8, Layout.build(1, 4))
    assert job.plan(loads=[1e4, 0, 0, 0, 0, 0, 0, 0]) == 3
    assert job.held[0].all()


def test_nothing_moves_if_the_busiest_rank_cannot_be_helped():
    job = Job(8, Layout.build(1, 4), spare=0)
    assert job.plan(loads=[9e4, 0, 2e4, 2e4, 1e3, 1e3, 1e3, 1e3]) == 0


@pytest.mark.parametrize(("spare", "lost"), list(itertools.product((0, 1), ([], [2]))))
def test_sampling_noise_moves_nothing(spare, lost):
    rng, loads = np.random.default_rng(0), skewed(1, 32)
    job = Job(32, Layout.build(1, 8), spare=spare)
    job.plan(loads=loads, lost=lost)
    for _ in range(10):
        assert job.plan(loads=rng.multinomial(200_000, loads / loads.sum()), lost=lost) == 0


def test_groups_match_before_a_failure_and_after_the_return():
    job, loads = Job(16, Layout.build(3, 4), copies=2), skewed(2, 16)
    job.plan(loads=loads)
    healthy = job.held
    assert (healthy == np.tile(healthy[:, :4], 3)).all()
    job.plan(loads=loads, thorough=False, lost=[1, 5])
    assert (job.held[:, :4] == job.held[:, 4:8]).all() and (job.held[:, 8:] == healthy[:, 8:]).all()
    job.plan(loads=loads, thorough=False)
    assert (job.held == healthy).all()


@seeded
@given(seeds)
def test_overflow_is_that_of_the_worst_set_of_ranks(seed):
    rng = np.random.default_rng(seed)
    loads, limits, cases = rng.integers(0, 50, 6), rng.integers(0, 60, 4), rng.random((3, 6, 4)) < 0.2
    cases[:, np.arange(6), rng.integers(4, size=6)] = True
    subsets = np.array(list(itertools.product((False, True), repeat=4)))
    worst = [max(loads[~holds[:, ~s].any(axis=1)].sum() - limits[s].sum() for s in subsets) for holds in cases]
    assert overflow(loads, cases, limits).tolist() == worst


def test_frequent_rebalancing_does_not_chase_the_noise_of_steady_loads():
    planner = Planner(Layout.build(1, 2), [UnitSet("experts", 16, Scope.GROUP, policy=ExpertPolicy(1, 0))])
    rebalancer = Rebalancer(planner, Settings(migration={"rebalance_every": 2}), tell=None)
    random, placed, moved = np.random.default_rng(0), planner.home, []
    shares = random.dirichlet(np.where(placed["experts"][:, 0], 4, 2))
    for step in range(1, 121):
        # Tokens come in runs that choose alike, as those of one sequence do.
        rebalancer.observe(1, step, {"experts": 16.0 * random.multinomial(512, shares)}, np.ones(2), np.ones(2))
        if step % 2 == 0:
            before, placed = placed, refine(planner, np.ones(2), placed, rebalancer.loads).placements
            moved.append((placed["experts"] & ~before["experts"]).sum())
    assert sum(moved[:20]) > 0 and sum(moved[20:]) <= 2, moved
