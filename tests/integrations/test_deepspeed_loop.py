"""The usual loop through failures: what its forwards return, its own samplers, and the loss of rank 0."""

import csv
import json
import shlex
from pathlib import Path

import pytest
import torch
from harness import command, fault, slow
from safetensors.torch import load_file

pytestmark = pytest.mark.timeout(180)


@pytest.fixture
def epochs(ds):
    def run(faults=(), ours=None, stock=False, **options):
        return ds.switched("epochs.py", 4, json.dumps(options), faults=faults, ours=ours, stock=stock)

    return run


def assert_no_junk(run):
    assert max(error for result in run.results.values() for error in result["errors"]) < 1e-6


def monitored(run, name):
    with Path(run.first["folder"], "monitor", "job", f"Train_Samples_{name}.csv").open() as file:
        return [(int(samples), float(value)) for samples, value in list(csv.reader(file))[1:]]


@pytest.mark.parametrize("phase", ["dispatch", *slow("forward", "backward")])
def test_no_forward_returns_junk(epochs, phase):
    """Not in the pass that is interrupted, nor in the next of that step, nor on a rank that arrives or leaves."""
    faults = [fault(2, 1, phase=phase), fault(3, 1, "rejoin"), fault(6, 2, "drain")]
    run = epochs(faults, {"migration": {"budget_mb": 1e-5}}, passes=2, **{"await": 4})
    assert run.sizes() == [4, 3, 4, 3] and sorted(run.results) == [0, 1, 3]
    assert {result["skipped_steps"] for result in run.results.values()} == {1}
    assert_no_junk(run)


def test_no_forward_returns_junk_under_the_rules_of_nccl(epochs, on_stand_in):
    run = epochs([fault(2, 1, phase="dispatch"), fault(5, 2, phase="backward")], passes=2)
    assert run.sizes() == [4, 3, 2]
    assert_no_junk(run)


def test_a_newcomer_whose_own_sampler_is_elsewhere_is_refused(epochs):
    """Case 43."""
    run = epochs([fault(2, 1), fault(6, 1, "rejoin")], sampler=True, **{"await": 7})
    assert "its own DistributedSampler is at batch 1 of epoch 0" in run.events("failure")[1]["cause"]
    assert run.first["steps"] == 20 and len(run.warnings("those of a lost rank are left out")) == 1


def test_a_newcomer_that_skips_ahead_completes_the_epochs(epochs):
    run = epochs([fault(2, 1), fault(6, 1, "rejoin")], sampler=True, skip_ahead=True, **{"await": 7})
    assert run.sizes() == [4, 3, 4]
    for epoch in (2, 3):
        assert sorted(n for result in run.results.values() for n in result["samples"][epoch]) == list(range(80))


def test_losing_rank_0_loses_nothing(epochs, tmp_path):
    """Case 38."""
    run, stock = epochs([fault(3, 0, phase="commit")]), epochs(stock=True)
    assert not Path(run.first["folder"], "model.pt").exists()
    undone, how = [event["message"] for event in run.events("warning")][-2:]
    assert "rank 0 did not reach the end of the script" in undone
    words = shlex.split(how.partition("run: nonuniform ")[2])
    assert command(*words[:-1], tmp_path / "model").returncode == 0
    (exported,) = map(load_file, (tmp_path / "model").glob("*.safetensors"))
    assert all(torch.equal(exported[key], value) for key, value in run.weights().items())
    for name in ("lr", "train_loss"):
        ours, theirs = monitored(run, name), monitored(stock, name)
        assert dict(ours[:2]) == pytest.approx(dict(theirs[:2])) and ours[-1][0] == theirs[-1][0]
        assert len(ours) >= len(theirs) - 2  # Rank 0 took one step's lines with it, and the next step was skipped.


def test_a_relaunch_with_another_rate_is_told(epochs, tmp_path):
    """Case 45."""
    output = {"output": tmp_path / "run"}
    assert not epochs(ours=output).warnings("NOT with this launch's")
    (warning,) = epochs(ours=output, lr=0.5).warnings("NOT with this launch's")
    assert "lr of parameter group 0 is 0.5, and was 0.01" in warning


@pytest.mark.parametrize("stage", [0, 2])
def test_habits_go_on_through_kills(ds, stage):
    """Three survivors have different numbers of experts, and all copies of a weight must still get the same bits."""
    options = json.dumps({"stage": stage, "passes": 1, "ep_size": 4})
    faults = [fault(2, 1, phase="sync"), fault(9, 2, phase="backward")]
    run = ds.switched("habits.py", 4, options, faults=faults)
    assert run.sizes() == [4, 3, 2] and sorted(run.results) == [0, 3]
    assert len(run.weights()) == 13 and not run.events("corruption")
