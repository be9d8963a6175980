"""With no fault, the plug-in takes the steps that stock DeepSpeed takes."""

import pytest
import torch
from deepspeed_harness import CLIP
from harness import distance, slow

pytestmark = pytest.mark.timeout(120)


@pytest.mark.parametrize("stage", [0, *slow(1), 2])
def test_matches_stock_on_the_same_ranks(ds, stage):
    """Each rank has its own seed, and the balance loss is on, so both must also share out the batch alike."""
    options = {"stage": stage, "seeds": True, "balance": 0.05, "config": {"gradient_accumulation_steps": 3}}
    run = ds.train(4, **options)
    run.assert_matches(ds.train(4, stock=True, **options))
    assert len(run.results) == 4 and len(run.warnings("balance loss")) == len(run.warnings()) == 1


def test_clipping_is_that_of_one_process(ds):
    run = ds.train(4)
    run.assert_matches(ds.one_process())
    assert min(step["grad_norm"] for step in run.events("step")) > CLIP
    assert run.warnings() == []


def test_gates_that_drop_tokens_and_a_residual_layer(ds):
    drops = {"min_capacity": 1, "capacity_factor": 0.7, "use_rts": False, "top2_2nd_expert_sampling": False}
    gates = [drops | {"k": 1}, drops | {"k": 2, "use_residual": True}, drops | {"k": 3}]
    options = {"gates": gates, "recompute": True, "optimizer": "SGD", "evaluate": True}
    run, stock = ds.train(2, **options), ds.train(2, stock=True, **options)
    run.assert_matches(stock)
    assert run.first["evaluated"] == pytest.approx(stock.first["evaluated"], abs=1e-5)
    assert len(run.warnings("capacity drops")) == len(run.warnings("depends on the layout")) == 1


def test_the_usual_loop_with_the_loader_and_the_configs_optimizer(ds):
    """It crosses an epoch, whose last batch is short."""
    config = {
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9, "warmup_min_lr": 1e-3}},
    }
    options = {"loop": "loader", "optimizer": None, "stage": 1}
    run = ds.train(2, config, **options)
    config["optimizer"]["params"]["torch_adam"] = True  # Stock's own kernel takes a minute to compile.
    stock = ds.train(2, config, stock=True, **options)
    run.assert_matches(stock)
    assert [run.results[rank]["samples"] for rank in (0, 1)] == [stock.results[rank]["samples"] for rank in (0, 1)]


def test_counts_that_do_not_divide_and_masked_tokens(ds):
    """7 experts on 3 ranks, which take 4, 3 and 3 samples in passes of at most 2."""
    options = {"experts": 7, "masked": True, "config": {"train_batch_size": 10}}
    reference = ds.one_process(**options)
    options["config"] = options["config"] | {"train_micro_batch_size_per_gpu": 2}
    run = ds.train(3, ep_size=3, ours={"parallel": {"expert_copies": 1}}, **options)
    run.assert_matches(reference)
    assert sorted(sum(key.endswith("gain") for key in r["weights"]) for r in run.results.values()) == [4, 5, 5]
    (warning,) = run.warnings()
    assert "just one copy" in warning and "rollback" in warning


def test_bfloat16(ds):
    """As far from float32 as stock's bfloat16 is."""
    options = {"stage": 2, "config": {"bf16": {"enabled": True}}, "gates": [{"k": 8, "drop_tokens": False}]}
    run, stock = ds.train(2, **options), ds.train(2, stock=True, **options)
    assert list(run.first["losses"].values()) == pytest.approx(list(stock.first["losses"].values()), abs=0.01)
    ours, theirs = run.weights(), stock.weights()
    assert {key: value.dtype for key, value in ours.items()} == {key: value.dtype for key, value in theirs.items()}
    assert ours["head.weight"].dtype == torch.bfloat16
    assert distance(*(torch.cat([w[key].flatten() for key in theirs]) for w in (ours, theirs))) < 2**-8


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_autoep_matches_stock(ds, family):
    autoep = {"enabled": True, "autoep_size": 2, "preset_model": family, "use_grouped_mm": False}
    options = {"family": family, "seeds": True, "steps": 4, "config": {"expert_parallel": autoep}}
    ds.train(2, **options).assert_matches(ds.train(2, stock=True, **options))
