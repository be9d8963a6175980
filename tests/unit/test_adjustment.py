"""The token split against brute force and a linear program."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from moe.placement.token_split import expert_shares, imbalance, split_tokens

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
seeds = st.integers(0, 2**32 - 1)


def random_case(seed, most_experts, most_ranks, most_tokens):
    rng = np.random.default_rng(seed)
    experts, ranks = rng.integers(1, most_experts + 1), rng.integers(1, most_ranks + 1)
    holds = rng.random((experts, ranks)) < rng.choice([0.05, 0.2, 0.6])
    holds[np.arange(experts), rng.integers(ranks, size=experts)] = True
    counts = (rng.random(experts) ** 3 * (most_tokens + 1)).astype(np.int64)
    speeds = rng.choice([1, 1, 1, 0.5, 0.3, 0.77], ranks) if rng.random() < 0.5 else np.ones(ranks)
    return counts, holds, speeds * (holds.any(axis=0) | (rng.random(ranks) < 0.5))


def finish(split, speeds):
    return (split.sum(axis=0)[speeds > 0] / speeds[speeds > 0]).max()


def best_fractional_finish(loads, holds, speeds):
    experts, ranks = np.nonzero(holds)
    on_rank = np.column_stack((np.arange(len(speeds))[:, None] == ranks, -speeds))
    of_expert = np.column_stack((np.arange(len(loads))[:, None] == experts, np.zeros(len(loads))))
    return linprog(np.eye(len(ranks) + 1)[-1], on_rank, np.zeros(len(speeds)), of_expert, loads).fun


def assert_valid(split, counts, holds):
    assert split.dtype == np.int64
    assert (split >= 0).all() and not split[~holds].any()
    assert (split.sum(axis=1) == counts).all()


@seeded
@given(seeds)
def test_no_whole_number_split_finishes_sooner(seed):
    counts, holds, speeds = random_case(seed, 5, 4, 9)
    totals = {(0,) * len(speeds)}
    for expert in np.repeat(np.arange(len(counts)), counts):
        steps = np.eye(len(speeds), dtype=int)[holds[expert]]
        totals = {tuple(total + step) for total, step in itertools.product(totals, steps)}
    split = split_tokens(counts, holds, speeds)
    assert_valid(split, counts, holds)
    assert finish(split, speeds) == pytest.approx(min(finish(np.array([t]), speeds) for t in totals))


@seeded
@given(seeds)
def test_large_splits_are_within_a_token_of_the_linear_program(seed):
    counts, holds, speeds = random_case(seed, 64, 16, 10**6)
    split = split_tokens(counts, holds, speeds)
    assert_valid(split, counts, holds)
    assert finish(split, speeds) <= best_fractional_finish(counts, holds, speeds) + 1 / speeds[speeds > 0].min()


@seeded
@given(seeds)
def test_shares_sum_to_one_and_reach_the_optimum(seed):
    counts, holds, speeds = random_case(seed, 32, 8, 50)
    loads = counts / 7
    shares = expert_shares(loads, holds, speeds)
    assert np.allclose(shares.sum(axis=1), 1) and not shares[~holds].any()
    best = best_fractional_finish(loads, holds, speeds)
    assert finish(loads[:, None] * shares, speeds) == pytest.approx(best, rel=1e-6, abs=1e-9)


def test_eight_experts_load_three_ranks_evenly():
    holds = np.zeros((8, 3), bool)
    holds[0:3, 0] = holds[2:6, 1] = holds[5:8, 2] = True
    assert split_tokens(np.full(8, 30), holds, np.ones(3)).sum(axis=0).tolist() == [80, 80, 80]
    assert imbalance(np.ones(8), holds, np.ones(3)) == pytest.approx(1)
    assert np.allclose(expert_shares(None, holds, np.ones(3)).sum(axis=0), 8 / 3)


def test_only_an_idle_expert_may_lack_a_holder():
    holds = np.array([[True, True], [False, False]])
    assert split_tokens(np.array([4, 0]), holds, np.ones(2)).tolist() == [[2, 2], [0, 0]]
    with pytest.raises(ValueError, match=r"experts \[1\]"):
        split_tokens(np.array([4, 1]), holds, np.ones(2))
