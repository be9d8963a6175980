"""The parts of the checks for wrong numbers that need no second process."""

import itertools

import numpy as np
import pytest
import torch
from test_step_api import regression, squared_errors

from moe.training.config import Config
from nonuniform import AdamW, Batching, Job
from nonuniform.config.schema import parse
from nonuniform.errors import InputError, Interrupted, JobError
from nonuniform.metrics.events import read_events
from nonuniform.partition.layout import Layout
from nonuniform.runtime.blame import trace
from nonuniform.runtime.repeats import Repeats, Result
from nonuniform.state.audit import judge
from nonuniform.state.checksums import are_sound, checksums
from nonuniform.state.optimizer import Owned
from nonuniform.state.sharded import Init, ShardedTensor


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("width", [6, 4096])
def test_a_checksum_depends_on_every_bit_and_place_of_its_row_alone(dtype, width):
    rows = torch.randn(3, width, generator=torch.Generator().manual_seed(0)).to(dtype)
    right = checksums(rows)
    assert torch.equal(checksums(rows[1:]), right[1:]) and not len(checksums(rows[:0]))
    changed = [-rows[:1], rows[:1].flip(1), rows[:1].roll(2, 1)]
    for bit in range(8 * dtype.itemsize):
        changed.append(rows[:1].clone())
        changed[-1].view(torch.uint8)[0, bit // 8 - dtype.itemsize] ^= 1 << bit % 8
    assert len({int(checksums(row)) >> 33 for row in [rows[:1], *changed]}) == 1 + len(changed)


def test_only_a_tensor_that_is_not_trained_may_be_infinite():
    rows = torch.tensor([[3e38, 3e38], [-torch.inf, 0], [0, torch.inf], [torch.nan, 0]])
    assert are_sound(rows, trained=True).tolist() == [True, False, False, False]
    assert are_sound(rows, trained=False).tolist() == [True, True, True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_unit_is_updated_to_the_same_bits_in_any_row(dtype):
    tensor = ShardedTensor(99, (7,), dtype, Init(), decay=True, trainable=True)
    whole = torch.rand(4, 99, 7, dtype=dtype, generator=torch.Generator().manual_seed(0))
    parts = [part.clone() for part in whole.split([1, 2, 16, *[5] * 16], dim=1)]
    for weight, gradient, *moments in (whole, *parts):
        AdamW().update([Owned(tensor, weight, gradient, moments)], step=3, divisor=3.3)
    assert torch.equal(torch.cat(parts, dim=1), whole)


@pytest.mark.parametrize(
    ("marks", "wrong", "repairable"),
    [
        ([5, 6, 5, 0], [1], True),
        ([0, 1, 5, 1], [1, 3], True),
        ([5, 0, 6, 0], [0, 2], False),
        ([5, 5, 6, 6], [0, 1, 2, 3], False),
        ([5, 5, 6, 7], [0, 1, 2, 3], False),
        ([0, 0, 1, 0], [2], False),
    ],
)
def test_most_of_the_finite_copies_must_agree(marks, wrong, repairable):
    damage = judge("set", 0, np.arange(4), np.array(marks))  # 0 has no copy, and 1 has one that is not finite.
    assert (damage.ranks, damage.repairable) == (wrong, repairable)


def test_only_the_earliest_sign_in_each_group_names_a_rank():
    ranks = np.arange(1, 8)
    signs = {"loss": np.isin(ranks, [1, 4, 5]), "gradient": np.isin(ranks, [1, 4, 5, 7])}
    found = trace(Layout.build(4, 2), ranks, signs, "was wrong")
    assert [finding.rank for finding in found] == [1, None, 7] and "ranks 4, 5" in found[1].what
    found = trace(Layout.build(3, 1), np.arange(3), {"loss": np.array([True, False, True])}, "was wrong")
    assert [finding.rank for finding in found] == [None], "most ranks do not go wrong at once"


def test_noisy_kernels_cost_a_third_pass_once_and_hide_no_large_error():
    random, repeats = np.random.default_rng(0), Repeats(rounding=1e-6)
    gradient = random.standard_normal(1000)

    def add(error=0.0):
        return repeats.add(Result(np.ones(1), gradient * (1 + 1e-3 * random.standard_normal(1000)) + error))

    assert [add() for _ in range(3)] == [(False, False, False)] * 2 + [(True, False, False)]
    for _ in range(100):
        repeats.results.clear()
        assert [add(), add()][-1] == (True, False, False)
    repeats.results.clear()
    assert [add(), add(0.1), add()] == [(False, False, False)] * 2 + [(True, False, True)]


def run(job, model, until, factor=lambda step: 1):
    data = regression(seed=0)[1]
    for step in job.steps(until):
        with step:
            for batch in step.micro_batches():
                step.backward(squared_errors(model, data[list(batch.samples)]).sum() * factor(step), 1)


def test_verifying_changes_no_bit_of_a_run_with_dropout_and_running_statistics():
    states = []
    for every in (0, 2):
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.BatchNorm1d(70).double(), regression(seed=0)[0])
        job = Job(model, AdamW(), Batching(8, 4), {"resilience": {"verify_every": every}})
        run(job, model, 4)
        job.close()
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_loop_of_retries_gets_through_a_verified_step():
    model, attempts = torch.nn.Linear(1, 1), []
    job = Job(model, AdamW(), Batching(1, 1), {"resilience": {"verify_every": 1}})

    def attempt(repeatable=True):
        attempts.append(step := job.begin(repeatable=repeatable))
        step.backward(model(torch.ones(1)).sum(), 1)
        if not step.commit():
            raise Interrupted

    job.retry(attempt)
    assert [(step.set_aside, step.committed) for step in attempts] == [(True, False), (False, True)]
    with pytest.raises(InputError, match="verify_every repeats steps"):
        attempt(repeatable=False)
    job.close()


def test_a_job_stops_if_it_would_skip_or_repeat_for_ever(tmp_path):
    model = regression(seed=0)[0]
    powers = itertools.count()
    job = Job(model, AdamW(), Batching(2, 2, nonfinite="skip"), {"output": tmp_path, "resilience": {"verify_every": 3}})
    with pytest.raises(JobError, match=r"step 2 has loss nan.*after 50 batches in a row were skipped"):
        run(job, model, 2, lambda step: torch.nan if step.number == 2 else 1)
    with pytest.raises(JobError, match="step 3 gave rank 0 another gradient in each of 5 repeats"):
        run(job, model, 3, lambda _: 2 ** next(powers))
    job.close()
    assert len(list(read_events(tmp_path, "skipped"))) == 50
    assert [event["step"] for event in read_events(tmp_path, "checkpoint")] == [1, 2]


def test_damage_to_an_only_copy_is_rolled_back_unless_it_returns(tmp_path):
    model = regression(seed=0)[0]
    job = Job(model, AdamW(), Batching(2, 2))

    def poison(step):
        model[0].bias.data[0] += torch.nan if step.number == 3 else 0
        return 1

    run(job, model, 2)
    job.save(tmp_path)
    with pytest.raises(JobError, match=r"0.bias on rank 0 are not finite; going back to a checkpoint has not helped"):
        run(job, model, 4, poison)
    job.close()


def test_settings_that_cannot_be_honoured_are_refused():
    model = torch.nn.Linear(1, 1)
    with pytest.raises(InputError, match="nonfinite"):
        Batching(1, 1, nonfinite="ignore")
    for section, key, value in (("resilience", "etcd", "127.0.0.1:1"), ("parallel", "max_dp", 2)):
        with pytest.raises(InputError, match=f"{section}.{key} can be used only under"):
            Job(model, AdamW(), Batching(1, 1), {section: {key: value}})
    with pytest.raises(InputError, match="elastic"):
        Job(model, AdamW(), Batching(1, 1, elastic=True), {"parallel": {"max_dp": 2}})
    with pytest.raises(InputError, match="elastic_batch"):
        parse(Config, {"train": {"elastic_batch": True}, "parallel": {"max_dp": 3}})
