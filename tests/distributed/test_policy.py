"""Failures that are not a clean death: who is evicted, and what is saved when the job has to end."""

import ctypes
import dataclasses
import os
import signal
import threading
import time

import pytest
import torch
from harness import distance, fault, first_of, of_kind, run_ranks, slow, train
from test_step_api import one_process, regression, squared_errors

from moe.training.recipe import native
from nonuniform import AdamW, Batching, Job
from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import newest_checkpoint
from nonuniform.coordinator.client import Client
from nonuniform.launcher.children import Children

QUICK = "resilience.heartbeat_seconds=1.5"


def failed(events):
    return [event["rank"] for event in of_kind(events, "failure")]


def fit(folder, trouble, steps=50, **resilience):
    """Train the regression, and call `trouble(step, samples)` in each pass."""
    model, data = regression(seed=0)
    job = Job(model, AdamW(lr=0.01), Batching(8, 2), {"output": folder, "resilience": resilience})
    for step in job.steps(steps):
        with step:
            for batch in step.micro_batches():
                trouble(step.number, batch.samples)
                step.backward(squared_errors(model, data[list(batch.samples)]).sum(), len(batch.samples))
    return job


def assert_saved(folder, steps):
    found = newest_checkpoint(folder, checksums=True)
    assert found is not None and found[1].progress.step == steps
    saved = CheckpointReader(*found[:2])
    for name, weight in one_process(steps).state_dict().items():
        assert distance(saved.units(name).flatten()[: weight.numel()], weight) < 1e-9, name


def test_two_devices_fail_in_one_step(fork_server, tmp_path):
    faults = [fault(3, 1, "device_error", "backward"), fault(3, 4, "device_error")]
    run = train(fork_server, tmp_path, "parallel.dp=3", faults=faults)
    assert sorted(failed(run.events())) == [1, 4] and not run.events("rollback")
    assert all("uncorrectable ECC" in event["cause"] for event in run.events("failure"))
    assert "its device failed" in run.events("broken")[0]["reason"]
    run.assert_exact()


def fail_on_rank_1(folder):
    def trouble(step, samples):
        if step > 1 and os.environ["RANK"] == "1" and samples:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`")
        time.sleep(0.02)

    fit(folder, trouble, max_restarts=5)


def test_a_rank_whose_device_keeps_failing_is_retired(fork_server, tmp_path):
    _, events = run_ranks(fork_server, fail_on_rank_1, 3, str(tmp_path))
    assert failed(events) == [1, 1] and [event["rank"] for event in of_kind(events, "retired")] == [1]
    assert len(of_kind(events, "worker")) == 4
    assert_saved(tmp_path, 50)


def have_a_bad_replacement(arguments):
    folder, how = arguments
    replacement = Client.current().incarnation > 1
    if replacement and how == "data":
        open(f"{folder}/missing.npy").close()

    def trouble(step, samples):
        if step == 3 and first_of(1):
            os.kill(os.getpid(), signal.SIGKILL)
        if replacement and how == "first step":
            raise OSError("the data's mount is gone")
        time.sleep(0.02)

    fit(folder, trouble, max_restarts=1)


@pytest.mark.parametrize("how", ["first step", *slow("folder", "data", "coordinator")])
def test_a_replacement_that_cannot_start_is_evicted(fork_server, tmp_path, monkeypatch, how):
    fork = Children.fork

    def fork_badly(children, request):
        if request.incarnation > 1 and how == "folder":
            request.launch = dataclasses.replace(request.launch, directory=str(tmp_path / "missing"))
        elif request.incarnation > 1 and how == "coordinator":
            request.coordinator, request.relay = None, "\0nobody-listens"
        fork(children, request)

    monkeypatch.setattr(Children, "fork", fork_badly)
    _, events = run_ranks(fork_server, have_a_bad_replacement, 3, [str(tmp_path), how])
    assert failed(events) == [1, 1] and "could not start" in of_kind(events, "failure")[1]["cause"]
    assert_saved(tmp_path, 50)


@pytest.mark.slow
def test_a_rank_whose_links_are_down_is_found_by_probing(fork_server, tmp_path):
    run = train(fork_server, tmp_path, QUICK, "resilience.progress_seconds=2", faults=[fault(3, 2, "cut")])
    assert failed(run.events()) == [2] and "data links are down" in run.events("failure")[0]["cause"]
    assert not run.events("rollback")
    run.assert_exact()


def stall_everywhere(folder):
    os.dup2(os.open(f"{folder}/stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)

    def stuck_in_this_function(step, samples):
        if step == 3:
            threading.Event().wait()

    fit(folder, stuck_in_this_function, heartbeat_seconds=1.5, progress_seconds=1.5)


@pytest.mark.parametrize("world", [2, *slow(1)])
def test_a_job_in_which_every_rank_stalls_ends_with_their_stacks(fork_server, tmp_path, world):
    outcome, events = run_ranks(fork_server, stall_everywhere, world, str(tmp_path), status="error")
    assert "no progress" in outcome.message and sorted(failed(events)) == list(range(world))
    assert (tmp_path / "stderr").read_text().count("in stuck_in_this_function") == world


@pytest.mark.slow
def test_a_drain_that_would_not_fit_is_refused(fork_server, tmp_path):
    options = ["parallel={dp: 1, tp: 2}", "resilience.memory_limit_gb=0.0003", "train.steps=10"]
    run = train(fork_server, tmp_path, *options, faults=[fault(2, 0, "drain"), fault(6, 0, "drain")])
    assert ["the drain of rank 0 is refused" in event["message"] for event in run.events("warning")] == [True] * 2
    assert run.degrees() == [[2]] and not run.events("left")
    run.assert_exact()


ERRORS = {
    "out of memory": lambda: torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    "KeyError": lambda: KeyError("labels"),
    "called exit(3)": lambda: SystemExit(3),
    "exited with status 4": lambda: os._exit(4),
}


def raise_on_one_rank(arguments):
    folder, how = arguments

    def trouble(step, samples):
        if step == 4 and os.environ["RANK"] == "1":
            raise ERRORS[how]()

    fit(folder, trouble)


@pytest.mark.parametrize("how", ["KeyError", *slow("out of memory", "called exit(3)", "exited with status 4")])
def test_the_committed_step_is_saved_when_a_rank_raises(fork_server, tmp_path, how):
    outcome, events = run_ranks(fork_server, raise_on_one_rank, 3, [str(tmp_path), how], status="error")
    assert how in outcome.message and not failed(events)
    assert_saved(tmp_path, 3)


def raising_recipe(setup):
    """Rank 0 raises in step 4 if there is one replica, and runs out of memory while rank 1 is gone."""
    recipe = native(setup)

    def hook(module, arguments):
        batch = arguments[-1]
        if batch.mesh.rank == 0 and setup.config.parallel.dp == 1 and batch.samples.start >= 21:
            raise KeyError("labels")
        if batch.mesh.rank == 0 and batch.samples and not batch.plan.speeds[1]:
            raise ERRORS["out of memory"]()

    recipe.model.register_forward_pre_hook(hook)
    return recipe


def test_the_rank_that_raised_saves_its_only_copy(fork_server, tmp_path):
    run = train(fork_server, tmp_path, "parallel.dp=1", recipe=f"{__name__}:raising_recipe", status="error")
    assert "KeyError" in run.outcome.message
    run.assert_exact(steps=3)


@pytest.mark.slow
def test_a_survivor_that_cannot_hold_its_larger_share_is_parked(fork_server, tmp_path):
    faults = [fault(2, 1), fault(6, 1, "rejoin")]
    run = train(fork_server, tmp_path, "train.steps=40", faults=faults, recipe=f"{__name__}:raising_recipe")
    assert failed(run.events()) == [1] and "parked" in run.events("warning")[0]["message"]
    assert run.degrees()[-2:] == [[0, 2], [2, 2]] and not run.events("rollback")
    run.assert_exact()


def crash_on_a_sample(folder):
    fit(folder, lambda step, samples: 27 in samples and ctypes.string_at(0), max_restarts=20)


def test_a_batch_that_kills_whichever_rank_takes_it_is_named(fork_server, tmp_path):
    outcome, events = run_ranks(fork_server, crash_on_a_sample, 4, str(tmp_path), status="error")
    first, _, last = outcome.message.split("positions ")[1].split(",")[0].partition(" to ")
    assert 24 < int(first) <= 27 <= int(last or first) < 31 and len(failed(events)) == 3
    assert_saved(tmp_path, 3)


def work_on_alone(arguments):
    folder, how = arguments
    job = fit(folder, lambda step, samples: None, steps=2, heartbeat_seconds=1, progress_seconds=1)
    job.close()
    if job.rank == 0:
        time.sleep(4)
        assert how != "fails"
        open(f"{folder}/result", "w").close()


@pytest.mark.slow
def test_work_after_leaving_the_job_has_no_deadline_and_its_error_counts(fork_server, tmp_path):
    run_ranks(fork_server, work_on_alone, 2, [str(tmp_path / "a"), "works"])
    assert (tmp_path / "a/result").exists()
    outcome, _ = run_ranks(fork_server, work_on_alone, 2, [str(tmp_path / "b"), "fails"], status="error")
    assert "rank 0 exited with status 1" in outcome.message


def fail_in_the_update(arguments):
    folder, ranks = arguments
    failing = [int(os.environ["RANK"]) in ranks]

    class HalfDone(AdamW):
        def update(self, rows, step, divisor):
            if step == 3 and failing and failing.pop():
                super().update(rows[:1], step, divisor)
                job.mesh.world._generation.fail("a link is down")  # Which excuses any error.
                raise torch.OutOfMemoryError("CUDA out of memory")
            super().update(rows, step, divisor)

    model, data = regression(seed=0)
    job = Job(model, HalfDone(lr=0.01), Batching(8, 2), {"output": folder, "checkpoint": {"every": 1}})
    for step in job.steps(6):
        with step:
            for batch in step.micro_batches():
                step.backward(squared_errors(model, data[list(batch.samples)]).sum(), len(batch.samples))
            step.commit()


@pytest.mark.parametrize("ranks", [[0, 1], *slow([1])])
def test_half_an_update_is_never_taken_for_the_step_before(fork_server, tmp_path, ranks):
    _, events = run_ranks(fork_server, fail_in_the_update, 2, [str(tmp_path), ranks])
    assert of_kind(events, "broken") and len(of_kind(events, "rollback")) == (ranks == [0, 1])
    assert_saved(tmp_path, 6)
