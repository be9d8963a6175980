"""The step API as an outside loop uses it, and what a bug in such a loop does."""

import ctypes
import dataclasses
import os
import time
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from harness import distance, fault, of_kind, run_ranks
from torch import nn

from moe import Architecture, LanguageModel
from moe.layers.dispatcher import Dispatch
from nonuniform import AdamW, Batching, Init, Job, Lending, Scope, Shard


def regression(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(70, 64), nn.Tanh(), nn.Linear(64, 1)).double()
    return model, torch.randn(400, 71, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def squared_errors(model, rows):
    return (model(rows[:, 1:])[:, 0] - rows[:, 0]).square()


def one_process(steps=50):
    """The model after so many steps of plain torch."""
    model, data = regression(seed=0)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    for rows in data.split(8)[:steps]:
        optimizer.zero_grad()
        squared_errors(model, rows).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model


def train_ordinary_module(folder):
    model, data = regression(seed=int(os.environ["RANK"]))  # Rank 0's weights must prevail.
    faults = [fault(2, 0, phase="backward"), fault(4, 0, "rejoin")]
    job = Job(model, AdamW(lr=0.01), Batching(8, 2), {"faults": faults, "output": folder})
    for step in job.steps(50):
        with step:
            for batch in step.micro_batches():
                step.backward(squared_errors(model, data[list(batch.samples)]).sum(), len(batch.samples))
    torch.save(model.state_dict(), f"{folder}/{job.rank}.pt")


def test_an_ordinary_module_survives_and_its_copies_stay_identical(fork_server, tmp_path):
    _, events = run_ranks(fork_server, train_ordinary_module, 3, str(tmp_path))
    assert [event["rank"] for event in of_kind(events, "failure")] == [0]
    assert of_kind(events, "layout")[-1]["tp"] == [[0], [1], [2]] and len(of_kind(events, "worker")) == 4
    copies = [torch.load(tmp_path / f"{rank}.pt") for rank in range(3)]
    for name, weight in one_process().state_dict().items():
        assert distance(copies[0][name], weight) < 1e-9
        assert torch.equal(copies[0][name], copies[1][name]) and torch.equal(copies[0][name], copies[2][name])


def norm_of_four_units(placement):
    units = Shard(4, Scope.GROUP, policy=lambda request: np.array(placement, bool).T)
    units.add("weight", (1,), torch.float64, Init())
    job = Job(nn.ModuleList([units]), AdamW(), Batching(1, 1), {"parallel": {"dp": 1, "tp": 2}})
    parts = torch.tensor([2.0, 4, 6, 8]) / torch.tensor(placement).sum(0)
    for step in job.steps(1):
        with step:
            for _ in step.micro_batches():
                step.backward((units["weight"][:, 0] * parts[units.ids]).sum(), count=0.5)
        assert step.grad_norm == pytest.approx(120**0.5, rel=1e-15)


@pytest.mark.parametrize("second", [[0, 0, 1, 1], [0, 0, 0, 1], [0, 0, 0, 0], "duplicated"])
def test_the_norm_counts_each_unit_once(fork_server, second):
    placement = [[1, 1, 1, 0], [0, 0, 1, 1]] if second == "duplicated" else [[1 - held for held in second], second]
    _, events = run_ranks(fork_server, norm_of_four_units, 2, placement)
    assert of_kind(events, "step")[0]["grad_norm"] == pytest.approx(120**0.5)


def uneven_dispatch(stale):
    model = LanguageModel(Architecture(hidden_size=16, num_hidden_layers=1, num_experts=7))
    job = Job(model, AdamW(), Batching(1, 1), {"parallel": {"dp": 1, "tp": 3}})
    experts, tokens = model.layers[0].mlp.experts, [5, 7, 0][job.rank]
    for step in job.steps(1):
        with step:
            for batch in step.micro_batches():
                if stale and job.rank == 1:
                    batch = dataclasses.replace(batch, plan=dataclasses.replace(batch.plan, speeds=np.arange(3.0)))
                hidden, choices = torch.randn(tokens, 4, requires_grad=True), torch.randint(7, (tokens, 2))
                (trip,) = Dispatch(choices, experts, batch).trips
                rows = trip.send(hidden)() * torch.from_numpy(experts.ids.repeat(trip.counts.sizes))[:, None]
                result = trip.collect(rows)(torch.ones(tokens, 2))
                step.backward(result.sum(), tokens)
                torch.testing.assert_close(result, hidden * choices.sum(1, keepdim=True))
                torch.testing.assert_close(hidden.grad, choices.sum(1, keepdim=True).expand(-1, 4).float())


def test_ranks_with_5_7_and_0_tokens_dispatch_and_a_stale_plan_is_named(fork_server):
    assert of_kind(run_ranks(fork_server, uneven_dispatch, 3, False)[1], "step")[0]["tokens"] == 12
    assert "different plans" in run_ranks(fork_server, uneven_dispatch, 3, True, status="error")[0].message


def misbehave(how):
    model, data = regression(seed=0)
    job = Job(model, AdamW(), Batching(8, 2), {"resilience": {"max_restarts": 3}})
    for step in job.steps(5):
        with step:
            for batch in step.micro_batches():
                loss = squared_errors(model, data[list(batch.samples)]).sum()
                if 16 in batch.samples:
                    loss = loss * BUGS[how]()
                step.backward(loss, len(batch.samples))


BUGS = {
    "ZeroDivisionError": lambda: 1 / 0,
    "cannot be multiplied": lambda: torch.ones(2, 3) @ torch.ones(2, 3),
    "has loss nan": lambda: float("nan"),
    "called exit(3)": partial(exit, 3),
    "exited with status 4": partial(os._exit, 4),
    "points to a bug": lambda: ctypes.string_at(0),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_ends_the_job_instead_of_evicting_rank_after_rank(fork_server, bug):
    outcome, events = run_ranks(fork_server, misbehave, 4, bug, status="error")
    assert bug in outcome.message and outcome.exit_code == 1
    assert len(of_kind(events, "step")) == 2
    assert len(of_kind(events, "failure")) == (3 if bug == "points to a bug" else 0)


def dawdle(_):
    model, data = regression(seed=0)
    late = os.environ["RANK"] == "1"
    time.sleep(2 * late)
    job = Job(model, AdamW(), Batching(8, 8), {"resilience": {"heartbeat_seconds": 1}})
    for step in job.steps(3):
        with step:
            for batch in step.micro_batches():
                time.sleep(3 * (late and step.number == 2))
                with step.loading():
                    time.sleep(step.number == 3)
                step.backward(squared_errors(model, data[list(batch.samples)]).sum(), len(batch.samples))


def test_a_slow_start_and_a_long_step_evict_nobody_and_the_split_shows_them(fork_server):
    _, events = run_ranks(fork_server, dawdle, 2)
    assert not of_kind(events, "failure") and of_kind(events, "step")[1]["seconds"] > 3
    # Each is a mean over the two ranks. In step 2 one slept while the other waited, and in step 3 both loaded.
    _, uneven, loading = (event["split"] for event in of_kind(events, "step"))
    assert uneven["compute"] >= 1.5 and uneven["communication"] > 1 > uneven["data"]
    assert loading["data"] >= 1 > loading["compute"]


class Saved:
    def __init__(self, tensor):
        self.tensor = tensor.detach()


def train_and_look_for_leftovers(phase):
    sizes = Architecture(hidden_size=16, num_hidden_layers=4, num_attention_heads=2, moe_intermediate_size=8)
    model, living = LanguageModel(sizes), weakref.WeakValueDictionary()
    job = Job(model, AdamW(), Batching(4, 4), {"parallel": {"dp": 2, "tp": 2}, "faults": [fault(2, 1, phase=phase)]})

    def watch(thing):
        living[id(thing)] = thing
        return thing

    for step in job.steps(3):
        with step, torch.autograd.graph.saved_tensors_hooks(lambda t: watch(Saved(t)), lambda saved: saved.tensor):
            for batch in step.micro_batches():
                assert step.number != 2 or not living, f"{len(living)} activations or gradients are left"
                step.backward(model(torch.zeros(len(batch.samples), 9, dtype=torch.long), batch).sum(), 1)
                [watch(tensor.gradient) for _, tensor in job.state.tensors() if tensor.gradient is not None]


@pytest.mark.parametrize("phase", ["backward", "sync"])
def test_the_redo_starts_without_the_aborted_steps_tensors(fork_server, phase):
    _, events = run_ranks(fork_server, train_and_look_for_leftovers, 4, phase)
    assert [event["rank"] for event in of_kind(events, "failure")] == [1]


def save_on_the_leader_alone(folder):
    limits = {"progress_seconds": 1, "heartbeat_seconds": 2}
    job = Job(torch.nn.Linear(1, 1), AdamW(), Batching(2, 1), {"resilience": limits})
    for step in job.steps(2):
        with step:
            pass
        if job.is_leader:
            job.save(folder)


def test_a_save_on_only_some_ranks_ends_the_job_by_name(fork_server, tmp_path):
    outcome, _ = run_ranks(fork_server, save_on_the_leader_alone, 2, str(tmp_path / "saved"), status="error")
    assert "rank 1 did not call job.save" in outcome.message


def join_with_own_size(name):
    sizes = {"global_batch": 8, "micro_batch": 2, "seq_len": 16}
    sizes[name] += int(os.environ["RANK"])
    lending = Lending(sizes.pop("seq_len"))
    Job(nn.Linear(2, 1), AdamW(), Batching(**sizes), lending=lending)


@pytest.mark.parametrize("name", ["global_batch", "seq_len"])
def test_ranks_that_would_divide_a_step_differently_are_refused(fork_server, name):
    outcome, _ = run_ranks(fork_server, join_with_own_size, 2, name, status="refused")
    assert f"{name} is " in outcome.message and "give all ranks the same" in outcome.message
