"""Steps that are not finite, silent corruption of gradients, weights and moves, and the model after the last step."""

import time
from functools import partial

import numpy as np
import pytest
import torch
from harness import distance, fault, first_of, of_kind, run_ranks, train
from test_step_api import one_process, regression, squared_errors

from moe.training.recipe import native
from nonuniform import AdamW, Batching, Job
from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import checkpoint_step, list_checkpoints, read_manifest
from nonuniform.checkpoint.save import Saver
from nonuniform.comm.group import Group, Pending
from nonuniform.coordinator.client import Client
from nonuniform.runtime import job as job_module

THREE = "parallel.dp=3"
QUERY, NORM = "layers.1.attention.heads.query", "norm.weight"


def findings(run):
    return [(event["step"], event["rank"]) for event in run.events("corruption")]


def kinds(run, *wanted):
    return [(event["event"], event["step"]) for event in run.events() if event["event"] in wanted]


def damaging(setup, *damage):
    """Each of `damage` is (step, rank, tensor, field, change). It strikes once, just after that step's update."""
    update, due = job_module.apply_update, [each for each in damage if first_of(each[1])]

    def update_and_damage(state, optimizer, step, *figures):
        update(state, optimizer, step, *figures)
        for each in [each for each in due if each[0] == step]:
            due.remove(each)
            *_, name, field, change = each
            change(next(tensor for _, tensor in state.tensors() if tensor.name == name).fields[field].values)

    if due:
        job_module.apply_update = update_and_damage
    return native(setup)


def flip(values):
    """The lowest bit of one value."""
    values.view(-1).view(torch.uint8)[0] ^= 1


def poison(values):
    values.fill_(torch.nan)


def test_a_nan_is_redone_and_its_rank_named_then_evicted(fork_server, tmp_path):
    faults = [fault(2, 1, "nan"), fault(3, 2, "nan", "backward"), fault(4, 1, "nan", "sync")]
    run = train(fork_server, tmp_path, faults=faults)
    run.assert_exact()
    assert findings(run) == [(2, 1), (3, 2), (4, 1)]
    assert [event["what"].split()[1] for event in run.events("corruption")] == ["loss", "gradient", "gradient"]
    assert [event["rank"] for event in run.events("failure")] == [1]
    assert len(run.events("generation")) == 2, "a redo needs no new groups"


def bad_samples(setup):
    """The samples at positions 16 and 30 have no finite loss, whoever takes them."""
    recipe = native(setup)
    recipe.model.register_forward_hook(lambda _, given, loss: loss / 0 if {16, 30} & {*given[1].samples} else loss)
    return recipe


def test_a_bad_batch_stops_the_job_or_is_skipped_through_failures_and_resumes(fork_server, tmp_path):
    launch = partial(train, fork_server, tmp_path, "train.schedule=constant", recipe=f"{__name__}:bad_samples")
    run = launch(status="error")
    assert "step 3 has loss inf" in run.outcome.message and "positions 14 to 20" in run.outcome.message
    assert "on ranks 0, 1, with those at 14 to 17" in run.outcome.message
    assert kinds(run, "checkpoint", "corruption", "failure") == [("checkpoint", 2)]

    # The leader dies in the first step after a skip, and the next launch resumes after the second.
    faults = [fault(3, 0, phase="commit"), fault(4, 1, phase="commit")]
    launch("train.nonfinite=skip", "train.steps=4", faults=faults)
    run = launch("train.nonfinite=skip")
    skipped = [(event["step"], event["first_sample"], event["samples"]) for event in run.events("skipped")]
    assert skipped == [(2, 14, 7), (3, 28, 7)] and not findings(run)
    assert run.assert_exact().position == 8 * 7


def flipped_copies(setup):
    negate = torch.Tensor.neg_
    return damaging(
        setup, (1, 4, QUERY, "weight", flip), (3, 3, NORM, "weight", negate), (8, 5, QUERY, "exp_avg", flip)
    )


def test_verifying_traces_flipped_weights_and_wrong_gradients(fork_server, tmp_path):
    options = [THREE, "resilience.verify_every=2", "checkpoint.every=0", "train.steps=8"]
    faults = [fault(6, 1, "corrupt", "backward"), fault(6, 2, "corrupt"), fault(8, 0, "nan")]
    run = train(fork_server, tmp_path, *options, faults=faults, recipe=f"{__name__}:flipped_copies")
    run.assert_exact()
    assert findings(run) == [(2, 4), (4, 3), (6, 1), (6, 2), (8, 0), (9, 5)]
    assert all("repaired" in event["what"] for event in run.events("corruption") if event["rank"] > 2)
    assert not kinds(run, "failure", "rollback")


def tied_copies(setup):
    return damaging(setup, (4, 1, QUERY, "weight", flip))


@pytest.mark.slow
def test_copies_with_no_majority_send_the_job_back_to_a_verified_checkpoint(fork_server, tmp_path):
    options = ["resilience.verify_every=3", "checkpoint={every: 2, keep: 1}", "parallel.shard_optimizer=true"]
    faults = [fault(3, 2, "corrupt"), fault(6, 0, phase="sync")]
    run = train(fork_server, tmp_path, *options, faults=faults, recipe=f"{__name__}:tied_copies")
    run.assert_exact()
    assert findings(run) == [(3, 2), (5, None)] and "on ranks 1, 3 differ" in run.events("corruption")[1]["what"]
    saves = [("checkpoint", 2), ("rollback", 2), ("checkpoint", 4), ("checkpoint", 6)]
    assert kinds(run, "checkpoint", "rollback") == saves


def poisoned_copies(setup):
    start = Saver.start
    if Client.exists():  # Each save ends before the next step, however busy the machine is.
        Saver.start = lambda saver, *arguments: (start(saver, *arguments), saver.wait())
    return damaging(setup, (4, 1, QUERY, "weight", poison), (6, 2, QUERY, "exp_avg_sq", poison))


def test_state_that_is_not_finite_is_never_published(fork_server, tmp_path):
    published = []

    def look(event):
        if event["event"] in ("checkpoint", "warning"):
            published.append((event["event"], [checkpoint_step(folder) for folder in list_checkpoints(tmp_path)]))

    options = ["checkpoint={every: 2, keep: 1}"]
    run = train(fork_server, tmp_path, *options, recipe=f"{__name__}:poisoned_copies", on_event=look)
    run.assert_exact()
    assert findings(run) == [(5, 1), (7, 2)] and not kinds(run, "failure", "rollback")
    assert [step for _, step in kinds(run, "checkpoint")] == [2, 5, 6], "step 5 makes up for step 4"
    assert [f"{QUERY} is not finite" in event["message"] for event in run.events("warning")] == [True, True]
    assert all(steps and 4 not in steps for _, steps in published)


def garbling(setup):
    """One bit changes in the first state that rank 0 is sent, and in the first that the second rank 1 is."""
    start, recipe = Group.start_exchange, native(setup)
    due = [True] * (first_of(0) or (Client.exists() and Client.current().incarnation == 2))

    def garbled(group, values, send, receive):
        arrival = start(group, values, send, receive)
        if group.name.startswith("migration") and receive and due and due.pop():
            buffer = arrival()
            buffer[len(buffer) // 2] ^= 64
            return Pending(group, None, buffer)
        return arrival

    if due:
        Group.start_exchange = garbled
    recipe.model.register_forward_pre_hook(lambda _, given: time.sleep(0.3 * (given[1].mesh.world.size < 4)))
    return recipe


@pytest.mark.slow
def test_state_that_changes_on_its_way_is_sent_again_and_a_savers_device_error_evicts(fork_server, tmp_path):
    faults = [fault(2, 1, "device_error", "checkpoint"), fault(2, 1, "rejoin")]
    options = ["train.steps=16", "checkpoint.every=2"]
    run = train(fork_server, tmp_path, *options, faults=faults, recipe=f"{__name__}:garbling")
    run.assert_exact()
    assert [(event["rank"], "its device failed" in event["cause"]) for event in run.events("failure")] == [(1, True)]
    assert [rank for _, rank in findings(run)] == [None, 1]
    assert all("wrong checksum" in event["what"] for event in run.events("corruption"))


def keep_the_model(folder):
    model, data = regression(seed=0)
    settings = {"parallel": {"dp": 4, "shard_optimizer": True}, "output": folder, "migration": {"budget_mb": 1e-6}}
    settings["faults"] = [fault(49, 3), fault(50, 3, "rejoin")]  # Too late to get all its weights behind a step.
    job = Job(model, AdamW(lr=0.01), Batching(8, 2), settings)
    for until in (20, 50) if job.completed < 20 else (50,):
        for step in job.steps(until):
            with step:
                for batch in step.micro_batches():
                    step.backward(squared_errors(model, data[list(batch.samples)]).sum(), len(batch.samples))
            while job.completed == 49 and job.mesh.world.size < 4:
                job.transact(lambda _: time.sleep(0.05))
                job.recover()
        torch.save(model.state_dict(), f"{folder}/{job.rank}-{until}.pt")


def test_after_the_steps_every_ranks_model_is_current(fork_server, tmp_path):
    _, events = run_ranks(fork_server, keep_the_model, 4, str(tmp_path))
    assert len(of_kind(events, "fault")) == len(of_kind(events, "checkpoint")) == 2
    for folder in list_checkpoints(tmp_path):
        saved = CheckpointReader(folder, read_manifest(folder))
        paths = list(tmp_path.glob(f"*-{checkpoint_step(folder)}.pt"))
        assert len(paths) == 4
        for name, weight in (item for path in paths for item in torch.load(path).items()):
            assert torch.equal(weight.flatten(), saved.units(name).flatten()), name
    for name, weight in one_process().state_dict().items():
        assert distance(torch.load(tmp_path / "0-50.pt")[name], weight) < 1e-9


def unsteady(_):
    """Rank 0's kernels add in an order that varies, and from step 4 on, rank 1 is never right."""
    model, data = regression(seed=0)
    settings = {"resilience": {"verify_every": 1}, "faults": [fault(3, 0, "corrupt")]}
    job, random = Job(model, AdamW(), Batching(9, 3), settings), np.random.default_rng(0)
    for step in job.steps(5):
        with step:
            for batch in step.micro_batches():
                noise = [1e-6, 10 * (step.number >= 4), 0][job.rank] * random.standard_normal(71)
                rows = torch.dropout(data[list(batch.samples)], 0.1, True) * torch.from_numpy(1 + noise)
                step.backward(squared_errors(model, rows).sum(), len(batch.samples))


def test_noise_and_dropout_blame_nobody_and_a_rank_that_never_repeats_is_evicted(fork_server):
    _, events = run_ranks(fork_server, unsteady, 3)
    assert [(event["step"], event["rank"]) for event in of_kind(events, "corruption")][:3] == [(3, 0), (4, 1), (4, 1)]
    assert [event["rank"] for event in of_kind(events, "failure")] == [1] and len(of_kind(events, "step")) == 5
    assert ["rank 0's gradient varies" in event["message"] for event in of_kind(events, "warning")] == [True]
