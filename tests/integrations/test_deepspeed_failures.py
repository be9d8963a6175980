"""Real signals to the ranks of a DeepSpeed script. The reference is stock DeepSpeed in one unbroken process."""

import pytest
from harness import fault, slow

pytestmark = pytest.mark.timeout(120)

PHASES = ["forward", "backward", "commit", "sync"]


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("stage", [*slow(0), 1, *slow(2)])
def test_a_kill_changes_nothing(ds, stage, phase):
    rank = (stage + PHASES.index(phase)) % 4
    run = ds.train(4, stage=stage, faults=[fault(3, rank, phase=phase)])
    assert run.sizes() == [4, 3] and rank not in run.results and len(run.results) == 3
    assert [event["step"] for event in run.events("step")] == [1, 2, 3, 4, 5, 6]
    run.assert_matches(ds.one_process())


def test_the_last_update_is_published_though_its_owner_dies(ds):
    run = ds.train(4, stage=2, faults=[fault(6, 1, phase="commit")])
    assert len(run.results) == 3
    run.assert_matches(ds.one_process())


@pytest.mark.parametrize("stage", [*slow(0), 2])
def test_a_rank_rejoins_a_script_that_evaluates_and_communicates(ds, stage):
    """The optimizer was built before `initialize`, and every expert still trains after it has moved."""
    options = {"steps": 10, "evaluate": True}
    faults = [fault(2, 0, phase="dispatch"), fault(4, 0, "rejoin")]
    run = ds.train(4, stage=stage, faults=faults, collectives=True, await_rejoin=4, **options)
    reference = ds.one_process(**options)
    run.assert_matches(reference)
    newcomer = run.results[0]
    assert run.sizes() == [4, 3, 4] and newcomer["first_step"] >= 3 and run.events("migration")
    assert any("deepspeed_experts" in key for key in newcomer["weights"])
    assert all(result["listed"] for result in run.results.values())
    assert newcomer["scheduler_lr"] == run.first["scheduler_lr"] == reference.first["scheduler_lr"]
    assert run.first["evaluated"] == pytest.approx(reference.first["evaluated"], abs=1e-5)
    assert run.first["summed"][2] == [None, 1, 2, 3] and newcomer["summed"][9] == [0, 1, 2, 3]


def test_a_rank_rejoins_a_group_that_has_none_left(ds):
    options = {"steps": 8, "evaluate": True}
    faults = [fault(2, 2), fault(3, 3), fault(4, 3, "rejoin")]
    run, reference = ds.train(4, faults=faults, await_rejoin=4, **options), ds.one_process(**options)
    assert run.sizes() == [4, 3, 2, 3]
    run.assert_matches(reference)
    for step, loss in run.results[3]["evaluated"].items():
        assert loss == pytest.approx(reference.first["evaluated"][step], abs=1e-5)


def test_one_expert_group_survives_a_freeze_and_a_drain(ds):
    faults = [fault(2, 1, "hang", "backward"), fault(3, 2, "drain")]
    run = ds.train(4, ep_size=4, stage=1, ours={"resilience": {"heartbeat_seconds": 2}}, faults=faults)
    assert run.sizes() == [4, 3, 2] and len(run.warnings("a second copy is kept")) == 1
    run.assert_matches(ds.one_process())


@pytest.mark.parametrize(("stage", "phase"), [(0, "forward"), (1, "backward"), (2, "sync")])
@pytest.mark.slow
def test_the_usual_loop_skips_the_interrupted_step(ds, stage, phase):
    """Its loader keeps the batch whole, and a newcomer finds its place in it."""
    config, faults = {"gradient_accumulation_steps": 2}, [fault(2, 1, phase=phase), fault(3, 1, "rejoin")]
    options = {"loop": "loader", "steps": 10, "collectives": stage == 1}
    run = ds.train(4, config, stage=stage, faults=faults, await_rejoin=3, **options)
    assert run.sizes() == [4, 3, 4]
    assert [result["skipped"] for result in run.results.values()] == [[1], [], [1], [1]]
    assert [result["skipped_steps"] for result in run.results.values()] == [1] * 4
    run.assert_matches(ds.one_process(config=config, loop="loader", steps=10, omit=[1]), losses=False)


def test_the_usual_loop_with_its_own_data_goes_on(ds):
    run = ds.train(4, loop="usual", faults=[fault(3, 0, phase="backward")])
    assert [result["skipped"] for result in run.results.values()] == [[2]] * 3
    assert list(run.first["losses"]) == [0, 1, 3, 4, 5] and len(run.weights()) == len(ds.one_process().weights())
    assert len(run.warnings("all_reduce now covers 3 ranks")) == 1


def test_train_batch_repeats_steps_with_wrong_numbers(ds):
    faults = [fault(2, 1, "corrupt"), fault(3, 2, "nan"), fault(4, 3, "nan", "backward")]
    run = ds.train(4, stage=1, ours={"resilience": {"verify_every": 2}}, faults=faults)
    assert [(event["step"], event["rank"]) for event in run.events("corruption")] == [(2, 1), (3, 2), (4, 3)]
    run.assert_matches(ds.one_process())


@pytest.mark.slow
def test_the_usual_loop_cannot_repeat_a_step(ds):
    run = ds.train(2, loop="usual", ours={"resilience": {"verify_every": 100}}, status="refused")
    assert "use engine.train_batch" in run.outcome.message and not run.events("step")
    run = ds.train(2, loop="usual", faults=[fault(2, 1, "nan")], status="error")
    assert "step 2 has loss nan" in run.outcome.message and "on rank 1" in run.outcome.message


def test_autoep_survives(ds):
    """5 experts, which stock could not share out. The reference is transformers' own model."""
    options = {"family": "mixtral", "experts": 5, "steps": 4}
    autoep = {"expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral"}}
    run = ds.train(4, autoep, stage=1, faults=[fault(2, 3, phase="backward")], **options)
    assert run.sizes() == [4, 3]
    assert run.first["losses"] == pytest.approx(ds.one_process(**options).first["losses"], abs=1e-5)


@pytest.mark.parametrize("masked", [True, *slow(False)])
def test_loss_scaling_in_train_batch_follows_a_kill_and_a_rejoin(ds, masked):
    """The first steps overflow, and the scale has grown again before the newcomer gets it."""
    config = {"fp16": {"enabled": True, "initial_scale_power": 22, "loss_scale_window": 3, "hysteresis": 1}}
    options = {"stage": 1, "steps": 16, "masked": masked, "gates": [{"k": 8, "drop_tokens": False}]}
    faults = [fault(2, 1, phase="backward"), fault(3, 1, "rejoin")]
    run = ds.train(4, config, faults=faults, await_rejoin=13, **options)
    skipped = run.first["skipped"]
    assert run.sizes() == [4, 3, 4] and skipped[:3] == [0, 1, 2] and len(skipped) <= 10
    assert len({(result["scale"], result["skipped_steps"]) for result in run.results.values()}) == 1
    # The reference is float32, and passes over the same batches.
    reference = ds.one_process(omit=skipped, **options | {"stage": 0})
    assert run.first["losses"] == pytest.approx(reference.first["losses"], rel=2**-9)
