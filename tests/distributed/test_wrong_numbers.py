"""Steps that are not finite, silent corruption of gradients, weights and moves, and the model after the last step."""

import os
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
from nonuniform.comm.group import Group, Pending

THREE = "parallel.dp=3"
QUERY, NORM = "layers.1.attention.heads.query", "norm.weight"


def findings(run):
    return [(event["step"], event["rank"]) for event in run.events("corruption")]


def kinds(run, *wanted):
    return [(event["event"], event["step"]) for event in run.events() if event["event"] in wanted]


def damaging(setup, *damage):
    """Each of `damage` is (step, rank, tensor, field, change). It strikes once, just after that step's update."""
    import nonuniform.runtime.job as module

    update, due = module.apply_update, [each for each in damage if first_of(each[1])]

    def update_and_damage(state, optimizer, step, *figures):
        update(state, optimizer, step, *figures)
        for each in [each for each in due if each[0] == step]:
            due.remove(each)
            *_, name, field, change = each
            change(next(tensor for _, tensor in state.tensors() if tensor.name == name).fields[field].values)

    module.apply_update = update_and_damage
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
    return damaging(setup, (1, 4, QUERY, "weight", flip), (3, 3, NORM, "weight", negate), (6, 5, QUERY, "exp_avg", flip))


def test_verifying_traces_flipped_weights_and_wrong_gradients(fork_server, tmp_path):
    options = [THREE, "resilience.verify_every=2", "checkpoint.every=0"]
    faults = [fault(4, 1, "corrupt", "backward"), fault(6, 2, "corrupt"), fault(6, 0, "nan")]
    run = train(fork_server, tmp_path, *options, faults=faults, recipe=f"{__name__}:flipped_copies")
    run.assert_exact()
    # The repair in step 4 discards that attempt, and with it the wrong gradient of rank 1.
    assert findings(run) == [(2, 4), (4, 3), (6, 0), (7, 5)]
    assert all("repaired" in event["what"] for event in run.events("corruption") if event["rank"] > 2)
    assert not kinds(run, "failure", "rollback")
