"""Checkpoints of a DeepSpeed script: across numbers of ranks, and as the last resort."""

import pytest
import torch
from harness import fault

pytestmark = pytest.mark.timeout(120)
ONE_COPY = {"parallel": {"expert_copies": 1}}


@pytest.fixture(scope="module")
def saved(ds, tmp_path_factory):
    """Written at step 3 by the survivors of a rank that died while writing it."""
    folder = tmp_path_factory.mktemp("saved")
    (folder / "global_step3").mkdir()
    (folder / "global_step3" / "notes.txt").write_text("the user's")
    run = ds.train(4, stage=1, steps=3, save={"step": 3, "folder": folder}, faults=[fault(3, 2, phase="checkpoint")])
    assert (folder / "global_step3" / "notes.txt").exists() and len(run.results) == 3
    return folder, run


@pytest.mark.parametrize(("world", "stage"), [(1, 0), (3, 2)])
def test_loads_on_another_number_of_ranks(ds, saved, world, stage):
    run = ds.train(world, stage=stage, ep_size=world, load={"load_dir": saved[0]})
    assert run.first["first_step"] == 3 and run.first["client"] == (3, {1: "a"})
    run.assert_matches(ds.one_process())


@pytest.mark.parametrize("stage", [0, 2])
def test_stock_loads_our_weights_on_another_number_of_ranks(ds, saved, stage):
    load = {"load_dir": saved[0], "load_module_only": True}
    stock = ds.train(2, stock=True, stage=stage, steps=0, load=load)
    torch.testing.assert_close(stock.weights(), saved[1].weights(), rtol=0, atol=0)


def test_losing_the_only_copy_rolls_back_to_the_scripts_checkpoint(ds, tmp_path):
    run = ds.train(2, ours=ONE_COPY, save={"step": 2, "folder": tmp_path}, faults=[fault(5, 0)])
    assert [event["step"] for event in run.events("rollback")] == [2]
    assert [event["step"] for event in run.events("step")] == [1, 2, 3, 4, 3, 4, 5, 6]
    run.assert_matches(ds.one_process())


def test_losing_the_only_copy_without_a_checkpoint_says_so(ds):
    run = ds.train(2, ours=ONE_COPY, faults=[fault(2, 1)], status="error")
    assert "deepspeed_moe.experts" in run.outcome.message and "no checkpoint" in run.outcome.message


@pytest.mark.slow
def test_output_resumes_with_the_scheduler_and_the_loader(ds, tmp_path, saved):
    options = {"loop": "loader", "ours": {"output": tmp_path}}
    ds.train(2, steps=3, **options)
    run = ds.train(1, **options)
    assert run.first["first_step"] == 3
    run.assert_matches(ds.one_process(loop="loader"))
    overwritten = ds.train(1, steps=0, load={"load_dir": saved[0]}, **options)
    assert overwritten.first["first_step"] == 3 and len(overwritten.warnings("had resumed at step 6")) == 1
