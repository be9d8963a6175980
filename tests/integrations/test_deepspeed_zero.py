"""ZeRO-2 and ZeRO-3, whose state is in pieces. The reference is stock DeepSpeed, which has no `MoE` under ZeRO-3."""

import json

import pytest
import torch
from harness import fault, slow
from test_deepspeed_like_stock import TOLERANCES

pytestmark = pytest.mark.timeout(180)
DENSE = {"gates": [], "dense_layers": 3}
AUTOEP = {"expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}}


def test_zero3_matches_stock_on_the_same_ranks(ds):
    options = DENSE | {"stage": 3, "zero_init": True, "seeds": True, "config": {"gradient_accumulation_steps": 3}}
    run = ds.train(4, **options)
    run.assert_matches(ds.train(4, stock=True, **options))
    (warning,) = run.warnings()
    assert "does not follow stage3_param_persistence_threshold" in warning


@pytest.mark.parametrize(
    "options",
    [
        {"passes": 2, "init": True},
        *slow({"passes": 1, "init": False, "dtype": "bfloat16"}, {"passes": 1, "init": True, "dtype": "half"}),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_habits_under_zero3(ds, options):
    words = ["partitioned.py", 4, json.dumps(options)]
    run, stock = ds.switched(*words), ds.switched(*words, stock=True)
    for rank, theirs in stock.results.items():
        ours = run.results[rank]
        assert ours["sizes"] == theirs["sizes"] and ours["read"].keys() == theirs["read"].keys()
        for name, values in theirs["read"].items():
            assert [value is None for value in ours["read"][name]] == [value is None for value in values], name
            flat = [
                torch.cat([torch.zeros(0), *(v.flatten() for v in each if v is not None)])
                for each in (ours["read"][name], values)
            ]
            assert (flat[0] - flat[1]).norm() <= TOLERANCES[options.get("dtype", "float32")] * flat[1].norm(), name


@pytest.mark.parametrize(
    ("stage", "model"),
    [
        (3, DENSE | {"zero_init": True, "recompute": "reentrant"}),
        (2, {"ep_size": 1, "dense_layers": 1}),
        *slow((3, {"ep_size": 1}), (3, {"ep_size": 2, "dense_layers": 1, "recompute": True})),
    ],
    ids=["3-dense", "2-experts", "3-experts", "3-resident-experts"],
)
def test_a_kill_and_a_rejoin_change_nothing(ds, stage, model):
    options = {"steps": 8, "evaluate": True} | model
    faults = [fault(2, 0, phase="backward"), fault(3, 0, "rejoin"), fault(7, 2, phase="commit")]
    run = ds.train(4, stage=stage, faults=faults, await_rejoin=3, **options)
    reference = ds.one_process(**{k: v for k, v in options.items() if k not in ("ep_size", "zero_init", "recompute")})
    assert run.sizes() == [4, 3, 4, 3] and sorted(run.results) == [0, 1, 3]
    assert [event["step"] for event in run.events("step")] == list(range(1, 9))
    run.assert_matches(reference)
    for result in run.results.values():
        for step, loss in result["evaluated"].items():
            assert loss == pytest.approx(reference.first["evaluated"][step], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_sharded_experts_of_several_groups_in_the_usual_loop(ds, stage):
    """An interrupted step is skipped, and the loader keeps the batch whole."""
    config = {"gradient_accumulation_steps": 2}
    options = {"loop": "loader", "steps": 8, "dense_layers": 1, "evaluate": True}
    faults = [fault(2, 1, phase="dispatch"), fault(3, 1, "rejoin"), fault(5, 4, phase="backward")]
    run = ds.train(6, config, stage=stage, faults=faults, await_rejoin=3, **options)
    assert run.sizes() == [6, 5, 6, 5] and run.first["skipped"] == [1, 5]
    run.assert_matches(ds.one_process(config=config, omit=[1, 5], **options), losses=False)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_autoep_with_sharded_experts(ds, stage):
    options = {"family": "mixtral", "steps": 4}
    run = ds.train(6, AUTOEP, stage=stage, faults=[fault(2, 3, phase="backward")], **options)
    assert run.sizes() == [6, 5]
    run.assert_matches(
        ds.one_process(config={"expert_parallel": AUTOEP["expert_parallel"] | {"autoep_size": 1}}, **options)
    )
