"""The routers' losses, bias and load under padding and masks, in both scopes, and what the log says of them."""

import json
from contextlib import closing

import pytest
import router_script
import stand_in
import torch
from harness import EXACT, configure, distance, fault, of_kind, run_ranks, slow, train

from moe import Architecture, LanguageModel, Routing
from nonuniform import AdamW, Batching, InputError, Job
from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import newest_checkpoint
from nonuniform.metrics.events import read_events


def run(fork_server, output, scope, dp, tp, steps, *, expect=False, micro_batch=2, faults=(), ep=None):
    """Returns the events, once all steps so far have been found equal to one process's."""
    parallel = {"dp": dp, "tp": tp, "ep": ep, "device": "auto" if stand_in.is_on() else "cpu"}
    settings = {"output": str(output), "parallel": parallel, "faults": faults, "checkpoint": {"every": 2}}
    given = {"scope": scope, "steps": steps, "expect": expect, "micro_batch": micro_batch, "settings": settings}
    _, events = run_ranks(fork_server, router_script.loop, dp * tp, json.dumps(given))
    assert len(of_kind(events, "fault")) == len(faults)
    reference = router_script.OneProcess(scope)
    for _ in range(steps):
        reference.step()
    assert of_kind(events, "step")[-1]["step"] == steps
    for event in of_kind(events, "step"):
        for key in ("loss", "grad_norm", "aux_loss", "z_loss"):
            right = reference.steps[event["step"] - 1][key]
            assert event[key] == pytest.approx(right, rel=EXACT, abs=0), (key, event["step"])
    assert [event["tokens"] for event in of_kind(events, "load")] == [s["counts"] for s in reference.steps[9::10]]
    reader = CheckpointReader(*newest_checkpoint(output)[:2])
    for name, weight in reference.weights.items():
        assert distance(reader.units(name), weight.detach()) < EXACT, name
    for layer, bias in enumerate(reference.biases):
        assert torch.equal(reader.units(f"{layer}.router.bias").flatten(), bias)
    return events


def attempts(output):
    return json.loads((output / "attempts.json").read_text())


def is_warned(events):
    return any("step.expect" in event["message"] for event in of_kind(events, "warning"))


@pytest.mark.parametrize("scope", ["batch", *slow("sequence")])
def test_padding_counts_nowhere_through_a_kill_and_a_rejoin(fork_server, tmp_path, scope):
    faults = [fault(3, 1, phase="backward"), fault(4, 1, "rejoin")]
    events = run(fork_server, tmp_path, scope, 2, 2, 10, expect=True, faults=faults)
    assert attempts(tmp_path) == [1, 2, 3, 3, 4, 5, 6, 7, 8, 9, 10] and not is_warned(events)


@pytest.mark.slow
def test_the_last_steps_shares_outlive_a_rollback_and_a_resume_on_another_layout(fork_server, tmp_path):
    events = run(fork_server, tmp_path, "batch", 2, 2, 5, expect=True, faults=[fault(4, 0), fault(4, 2)])
    assert [event["step"] for event in of_kind(events, "rollback")] == [2]
    events = run(fork_server, tmp_path, "batch", 1, 3, 8)
    assert [event["step"] for event in of_kind(events, "resume")] == [5]


def test_with_one_pass_a_replica_a_changing_mask_soon_needs_no_repeat(fork_server, tmp_path):
    events = run(fork_server, tmp_path, "sequence", 2, 2, 6, micro_batch=5, faults=[fault(4, 3)])
    assert attempts(tmp_path) == [1, 1, 2, 2, 3, 4, 4, 5, 6] and not is_warned(events)


@pytest.mark.slow
def test_a_replica_without_a_pass_takes_part_in_the_early_sum(fork_server, tmp_path):
    run(fork_server, tmp_path, "sequence", 6, 1, 4, micro_batch=1, ep=1)
    assert attempts(tmp_path) == [1, 1, 2, 2, 3, 4]


@pytest.mark.slow
def test_the_early_sum_keeps_nccls_rules(fork_server, on_stand_in, tmp_path):
    run(fork_server, tmp_path, "batch", 2, 2, 6, micro_batch=5, faults=[fault(4, 3, phase="dispatch")])
    assert attempts(tmp_path) == [1, 1, 2, 2, 3, 4, 4, 5, 6]


def test_with_several_passes_a_changing_mask_is_repeated_and_warned_of(fork_server, tmp_path):
    events = run(fork_server, tmp_path, "sequence", 2, 1, 3)
    assert attempts(tmp_path) == [1, 1, 2, 2, 3, 3] and is_warned(events)


def test_the_trainer_takes_the_scope_and_refuses_to_go_on_with_another(fork_server, tmp_path):
    options = ["parallel={dp: 1, tp: 1}", "train.steps=2"]
    first, second = train(fork_server, tmp_path / "run", *options, "router.aux_loss_scope=batch").events("step")
    assert first["aux_loss"] == pytest.approx(1, rel=EXACT) and second["aux_loss"] > 1.001
    with pytest.raises(InputError, match=r"router\.aux_loss_scope was batch, not sequence"):
        configure(tmp_path / "run", *options)
    with pytest.raises(InputError, match=r"router\.aux_loss_scope is sequence, but train\.init_from"):
        configure(tmp_path / "stage", *options, f"train.init_from={tmp_path / 'run'}")


@pytest.mark.parametrize(
    ("sizes", "coefficient", "logged"),
    [({}, 0.01, ["aux_loss", "z_loss"]), ({}, 0, ["z_loss"]), ({"mlp_only_layers": [0, 1]}, 0.01, [])],
)
def test_a_loss_that_the_model_lacks_is_null(tmp_path, sizes, coefficient, logged):
    model = LanguageModel(Architecture(hidden_size=16, **sizes), Routing(aux_loss_coef=coefficient))
    with closing(Job(model, AdamW(), Batching(1, 1), {"output": tmp_path})) as job:
        for step in job.steps(1):
            with step:
                for batch in step.micro_batches():
                    step.backward(model(torch.arange(9)[None], batch).sum(), 8)
                with pytest.raises(InputError, match="before the step's first pass"):
                    step.expect(8, 8)
    (event,) = read_events(tmp_path, "step")
    assert [name for name in ("aux_loss", "z_loss") if event[name] is not None] == logged
