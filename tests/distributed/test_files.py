"""Jobs whose token file changes, or whose event log cannot be written."""

import fcntl
import os
import re
import resource
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from harness import Run, configure, environment, fault, first_of, slow, started, train, wait_for, words

from moe.training.launch import launch
from moe.training.recipe import native
from nonuniform.errors import InputError
from nonuniform.launcher.cluster import Cluster
from nonuniform.metrics.events import EVENTS, read_events

on_both_backends = pytest.mark.parametrize("backend", ["gloo", *slow("stand_in")], indirect=True)
IDS = np.random.default_rng(0).integers(256, size=5000).astype("<u2")
PAIR = "parallel.tp=1"
ENDLESS = ["train.steps=1000000", "train.schedule=constant", "train.lr=1e-4"]


@pytest.fixture
def tokens(tmp_path):
    np.save(path := tmp_path / "ids.npy", IDS)
    return path


def changing_the_tokens(setup):
    """In step 2, rank 0 does to the file what the run folder's name says."""
    recipe, path, how = native(setup), setup.tokens.path, setup.config.output.name

    def change(module, arguments):
        step, done = arguments[1].samples.start // 7 + 1, path.with_name("changed")
        if step == 2 and first_of(0) and not done.exists():
            done.touch()
            if how == "cut":
                os.truncate(path, 1000)
                return
            if how != "rewritten":
                path.unlink()
            with path.open("r+b" if how == "rewritten" else "wb") as file:
                np.save(file, IDS[::-1])
        if step == 5 and how == "restarted":  # The job must not end before the newcomer has tried.
            wait_for(lambda: len(list(read_events(setup.config.output, "failure"))) == 2, 30)

    recipe.model.register_forward_pre_hook(change)
    return recipe


CHANGING = "test_files:changing_the_tokens"


@on_both_backends
@pytest.mark.parametrize("how", ["rewritten", *slow("cut")])
def test_a_token_file_that_changes_in_place_stops_the_job(fork_server, tmp_path, tokens, how):
    output, options = tmp_path / how, [PAIR, f"data.path={tokens}"]
    run = train(fork_server, output, *options, recipe=CHANGING, status="error")
    assert f"the token file {tokens} has changed" in run.outcome.message
    assert 1 <= len(run.events("step")) <= 3  # Step 3 may have been read ahead.
    np.save(tokens, IDS)
    train(fork_server, output, *options, recipe=CHANGING).assert_exact()


@on_both_backends
def test_a_job_warns_of_a_replaced_token_file_and_keeps_its_own(fork_server, tmp_path, tokens):
    options = [PAIR, f"data.path={tokens}"]
    run = train(fork_server, tmp_path / "replaced", *options, recipe=CHANGING)
    (warning,) = run.events("warning")
    assert str(tokens) in warning["message"] and not np.array_equal(np.load(tokens), IDS)
    with pytest.raises(InputError, match=f"another run.*{re.escape(str(tokens))}"):
        configure(tmp_path / "replaced", *options, recipe=CHANGING)
    np.save(tokens, IDS)
    run.assert_exact()


@on_both_backends
@pytest.mark.slow
def test_a_newcomer_that_finds_other_tokens_is_evicted(fork_server, tmp_path, tokens):
    options = [PAIR, f"data.path={tokens}", "resilience.max_restarts=1"]
    run = train(fork_server, tmp_path / "restarted", *options, recipe=CHANGING, faults=[fault(3, 1)])
    assert [event["rank"] for event in run.events("failure")] == [1, 1]
    assert f"the token file {tokens} has changed" in run.events("failure")[1]["cause"]
    np.save(tokens, IDS)
    run.assert_exact()


@pytest.mark.slow
def test_a_host_with_other_tokens_is_refused(fork_server, tmp_path, tokens):
    """Slurm is stood in for by its environment variables. A copy of the tokens under another name will do."""
    np.save(other := tmp_path / "other.npy", IDS[::-1])
    np.save(copy := tmp_path / "copy.npy", IDS.astype("<i4"))
    run = Run(configure(tmp_path / "run", PAIR, f"data.path={tokens}"))
    with ExitStack() as stack:
        store = stack.enter_context(started("store", "--port", 0))
        address = wait_for(lambda: re.search(r"127\.0\.0\.1:\d+", store.log()))[0]

        def task(number, path):
            slurm = environment(SLURM_PROCID=number, SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NUM_NODES="2")
            arguments = words(tmp_path / "run", PAIR, f"data.path={path}", f"resilience.store={address}")
            return stack.enter_context(started("train", *arguments, env=slurm))

        first = task("0", tokens)
        wait_for(lambda: run.events("start"))
        refused = task("1", other)
        assert refused.wait(60) == 2 and f"differs from the job in data.path ({other})" in refused.log()
        second = task("1", copy)
        assert [first.wait(90), second.wait(30)] == [0, 0], first.log()
    run.assert_exact()


@on_both_backends
def test_training_goes_on_while_the_log_is_stalled(fork_server, tmp_path):
    """The log is a small pipe, which nobody reads until the last step has committed and a heartbeat is overdue."""
    setup, path = configure(tmp_path, PAIR, "train.steps=20", "resilience.heartbeat_seconds=1.5"), tmp_path / EVENTS
    os.mkfifo(path)
    trained = threading.Event()

    def read_late(pipe):
        trained.wait(90)
        time.sleep(2)
        parts = [os.read(pipe, 1 << 20)]
        while not re.search(rb'"event": "end".*\n', b"".join(parts)) and select.select([pipe], [], [], 30)[0]:
            parts.append(os.read(pipe, 1 << 20))
        return parts

    def watch(event):
        if event["event"] == "step" and event["step"] == 20:
            trained.set()

    with path.open("r+b", buffering=0) as pipe, ThreadPoolExecutor(1) as thread:
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
        reading = thread.submit(read_late, pipe.fileno())
        run = Run(setup, launch(setup, Cluster(), watch, fork_server))
        parts = reading.result()
    assert run.outcome.status == "done", run.outcome.message
    assert b'"step": 15,' not in parts[0]
    path.unlink()
    path.write_bytes(b"".join(parts))
    assert not run.events("failure")
    run.assert_exact()


@on_both_backends
@pytest.mark.slow
def test_training_goes_on_while_the_log_cannot_grow(fork_server, tmp_path):
    run = Run(configure(tmp_path, PAIR, *ENDLESS))
    with started("train", *words(tmp_path, PAIR, *ENDLESS)) as job:
        run.wait_for_steps(20)
        writer = next((event["pid"] for event in run.events("coordinator")), job.pid)
        usual = resource.prlimit(writer, resource.RLIMIT_FSIZE)
        resource.prlimit(writer, resource.RLIMIT_FSIZE, ((tmp_path / EVENTS).stat().st_size + 999, usual[1]))
        wait_for(lambda: "File too large" in job.log())
        logged = len(run.events("step"))
        wait_for(lambda: max(map(int, re.findall(r"step +(\d+)", job.log()))) > logged + 10)
        assert len(run.events("step")) == logged
        resource.prlimit(writer, resource.RLIMIT_FSIZE, usual)
        job.terminate()
        assert job.wait(60) == 0, job.log()
    assert len(run.events()) == len((tmp_path / EVENTS).read_bytes().splitlines()) and not run.events("failure")
    run.assert_exact(steps=run.events("step")[-1]["step"])
