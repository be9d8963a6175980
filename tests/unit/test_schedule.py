"""The pipeline's schedule and the cut of layers, against formulas and brute force."""

import itertools

import numpy as np
import pytest

from nonuniform.errors import InputError
from nonuniform.partition.schedule import Action, Schedule, cut_layers, schedule

SHAPES = [(1, 1), *itertools.product((2, 3, 4, 7), (1, 2, 3))]


@pytest.mark.parametrize(("pp", "interleave"), SHAPES)
def test_any_number_of_passes_has_a_whole_order_with_the_published_bubble(pp, interleave):
    chunks = pp * interleave
    for passes, training in itertools.product(range(3 * pp + 2), (True, False)):
        made = Schedule(pp, interleave, passes, training)
        chain = [(chunk, False) for chunk in range(chunks)]
        chain += [(chunk, True) for chunk in reversed(range(chunks)) if training]
        assert len(made.order) == passes * len(chain)
        for index in range(passes):
            assert [(a.chunk, a.backward) for a in made.order if a.pass_index == index] == chain
        for link in chain:
            assert [a.pass_index for a in made.order if (a.chunk, a.backward) == link] == list(range(passes))
        if passes >= pp or (passes and interleave == 1):
            assert made.bubble == pytest.approx((pp - 1) / (interleave * passes))
        if passes:
            busy = interleave * passes * (1 + 2 * training)
            assert made.duration([1] * chunks, [2] * chunks) == pytest.approx(busy * (1 + made.bubble))


def test_two_stages_take_forwards_and_backwards_in_turn():
    def of(stage):
        return " ".join("FB"[a.backward] + str(a.pass_index) for a in schedule(2, 1, 3).order if a.chunk == stage)

    assert of(0) == "F0 F1 B0 F2 B1 B2"
    assert of(1) == "F0 B0 F1 B1 F2 B2"


def test_a_receive_comes_before_the_action_during_which_its_data_are_due():
    order = schedule(2, 1, 4).order
    assert order.index(Action(0, 1, False)) < order.index(Action(1, 0, True))


def test_the_activations_that_a_stage_holds():
    assert schedule(4, 1, 16).most_held().tolist() == [4, 3, 2, 1]
    assert schedule(4, 1, 2).most_held().tolist() == [2, 2, 2, 1]
    assert schedule(4, 1, 16, False).most_held().tolist() == [0] * 4
    assert schedule(4, 2, 16).most_held()[0] == 4 * (1 + 3 / (4 * 2))  # arXiv 2205.05198, section 4.2.3
    assert schedule(2, 1, 8).most_held([10, 1]).tolist() == [20, 1]
    assert schedule(2, 1, 8).most_held([10, 1], np.array([1, 1])).tolist() == [0, 21]


def test_the_duration_follows_the_slowest_stage_a_takeover_and_the_transfers():
    made = schedule(2, 1, 8)
    assert made.duration([1, 2], [2, 4]) == 8 * 6 + 3
    assert made.duration([1, 1], [2, 2], np.array([0, 0]), transfer=5) == 8 * 6
    assert schedule(3, 1, 1).duration([1] * 3, [2] * 3, transfer=0.5) == 9 + 4 * 0.5


def test_a_rank_of_a_large_pipeline_walks_only_what_concerns_it():
    made = schedule(16, 4, 128)
    own = (5, 21, 37, 53)
    assert len(made.concerning(own)) < len(made.order) / 7
    assert made.concerning(own) is schedule(16, 4, 128).concerning(own)


def test_a_cut_is_the_best_of_all():
    random = np.random.default_rng(0)
    for _ in range(200):
        costs = random.integers(0, 9, random.integers(1, 9))
        chunks = int(random.integers(1, len(costs) + 1))
        cut = cut_layers(costs, chunks)
        assert [layer for run in cut for layer in run] == list(range(len(costs)))
        assert len(cut) == chunks and all(cut)
        bounds = itertools.combinations(range(1, len(costs)), chunks - 1)
        best = min(max(part.sum() for part in np.split(costs, each)) for each in bounds)
        assert max(costs[run].sum() for run in cut) == best


def test_a_cut_is_even_and_spares_the_early_chunks():
    assert list(map(len, cut_layers([0.3] * 10, 4))) == [2, 2, 3, 3]
    assert list(map(len, cut_layers([0, 1, 1, 1, 1, 1, 9], 3))) == [3, 3, 1]


def test_more_chunks_than_layers_are_refused():
    with pytest.raises(InputError, match=r"parallel\.pp x parallel\.interleave is 4.*only 3 layers"):
        cut_layers([1, 1, 1], 4)
