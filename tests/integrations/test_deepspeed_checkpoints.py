"""Checkpoints of a DeepSpeed script: across numbers of ranks, to and from stock, and as the last resort."""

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


def assert_same_weights(ours, theirs):
    torch.testing.assert_close(ours.weights(), theirs.weights(), rtol=0, atol=0)


@pytest.mark.parametrize("stage", [0, 2])
def test_stock_loads_our_weights(ds, saved, stage):
    load = {"load_dir": saved[0], "load_module_only": True}
    assert_same_weights(ds.train(2, stock=True, stage=stage, steps=0, load=load), saved[1])


@pytest.mark.parametrize(("stage", "bf16"), [(0, False), (0, True), (2, True)])
def test_loads_the_weights_of_a_stock_checkpoint(ds, tmp_path, stage, bf16):
    config = {"bf16": {"enabled": bf16}}
    stock = ds.train(2, config, stock=True, stage=stage, steps=2, save={"step": 2, "folder": tmp_path})
    run = ds.train(3, config, ep_size=3, stage=1, steps=0, load={"load_dir": tmp_path})
    assert_same_weights(run, stock)
    assert run.first["first_step"] == 2 and run.first["client"] == (2, {1: "a"})
    assert run.first["last_lr"] == stock.first["last_lr"]
    assert len(run.warnings("the optimizer starts afresh")) == 1
    other = ds.train(1, experts=4, load={"load_dir": tmp_path}, status="refused")
    assert "holds another model" in other.outcome.message


def test_autoep_weights_go_to_stock_and_back(ds, tmp_path):
    autoep = {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}
    options = {"family": "mixtral", "config": {"expert_parallel": autoep}}
    ours = ds.train(2, steps=1, save={"step": 1, "folder": tmp_path / "ours"}, **options)
    load, save = {"load_dir": tmp_path / "ours", "load_module_only": True}, {"step": 1, "folder": tmp_path / "stock"}
    stock = ds.train(2, stock=True, steps=1, load=load, save=save, **options)
    again = ds.train(2, steps=1, load=load, **options)
    assert stock.first["losses"][0] == pytest.approx(again.first["losses"][0], abs=1e-5)
    assert stock.first["losses"][0] < ours.first["losses"][0] - 1e-3
    assert_same_weights(ds.train(1, steps=0, load={"load_dir": tmp_path / "stock"}, **options), stock)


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
