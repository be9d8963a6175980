"""The coordinator dies, freezes and is pestered, and the job goes on."""

import contextlib
import os
import random
import resource
import signal
import socket
import stat
import threading

import psutil
import pytest
from harness import fault, train

from nonuniform.coordinator.connection import Connection
from nonuniform.coordinator.operator import LiveJob
from nonuniform.coordinator.secret import DENIED, ENROL, TOKEN_BYTES, WrongSecretError


def assert_taken_over(run, times, failures=()):
    coordinators = run.events("coordinator")
    assert [event["epoch"] for event in coordinators] == list(range(1, times + 2))
    assert len({os.getpid(), *(event["pid"] for event in coordinators)}) == times + 2
    assert [event["rank"] for event in run.events("failure")] == list(failures)
    assert not run.events("rollback") and not run.events("resume")
    run.assert_exact()


def test_a_coordinator_that_dies_having_told_none_some_or_nearly_all_ranks_of_a_commit(fork_server, tmp_path):
    faults = [fault(step, told, "kill_coordinator", "commit") for step, told in ((1, 2), (3, 0), (4, 1), (6, 3))]
    assert_taken_over(train(fork_server, tmp_path, "checkpoint.every=3", faults=faults), times=4)


def test_a_successor_knows_the_newest_checkpoint(fork_server, tmp_path):
    """Without one, a job of one replica would stop instead of evicting the rank that is named twice."""
    faults = [fault(7, 0, "kill_coordinator"), fault(8, 1, "nan", "backward"), fault(9, 1, "nan", "backward")]
    run = train(fork_server, tmp_path, "parallel.dp=1", "train.steps=10", "checkpoint.every=5", faults=faults)
    assert [event["step"] for event in run.events("rollback")] == [5] and not run.events("warning")
    run.assert_exact()


@pytest.mark.slow
def test_a_coordinator_that_dies_in_every_other_phase(fork_server, tmp_path):
    phases = ("forward", "dispatch", "backward", "sync", "checkpoint")
    faults = [fault(2 + 2 * index, index % 4, "kill_coordinator", phase) for index, phase in enumerate(phases)]
    faults += [
        fault(13, 1),
        fault(13, 0, "kill_coordinator", "recovery"),
        fault(13, 2, "kill_coordinator", "migration"),
    ]
    options = ["train.steps=40", "checkpoint.every=5", "resilience.max_restarts=1"]
    run = train(fork_server, tmp_path, *options, faults=faults)
    assert run.degrees()[-1] == [2, 2]
    assert_taken_over(run, times=7, failures=[1])


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "with_rank"), [(signal.SIGKILL, 0), (signal.SIGSTOP, None)])
def test_a_signal_from_outside_at_any_moment(fork_server, tmp_path, sent, with_rank):
    pids = {}

    def strike():
        for key in {"coordinator", with_rank} - {None}:
            os.kill(pids[key], sent)

    def watch(event):
        if event["event"] in ("worker", "coordinator"):
            pids[event.get("rank", "coordinator")] = event["pid"]
        elif event["event"] == "step" and event["step"] == 2:
            threading.Timer(random.Random(sent).uniform(0, 0.05), strike).start()

    run = train(fork_server, tmp_path, "train.steps=15", "resilience.heartbeat_seconds=2", on_event=watch)
    assert_taken_over(run, times=1, failures=[] if with_rank is None else [with_rank])


def test_strangers_get_nothing_and_cost_little(fork_server, tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    seen = {}

    def pester(stack):
        job, coordinator = LiveJob.find(tmp_path), psutil.Process(seen["pid"])
        seen["secret"], before = job.secret, coordinator.memory_info().rss
        assert stat.S_IMODE((tmp_path / "secret").stat().st_mode) == 0o600
        for _ in range(1100):
            stack.enter_context(socket.create_connection(job.address, 10))
        with pytest.raises(ConnectionError), socket.create_connection(job.address, 10) as flood:
            for _ in range(200):
                flood.sendall(b"x" * 1_000_000)
        with pytest.raises(WrongSecretError):
            Connection.to(job.address, "0" * 64, 10)
        with socket.create_connection(job.address, 10) as sock, sock.makefile("rb") as answers:
            sock.sendall(ENROL)
            assert answers.read()[TOKEN_BYTES:] == DENIED
        assert job.status()["step"] >= 1
        assert coordinator.num_fds() < 200 and coordinator.memory_info().rss - before < 20e6
        family = psutil.Process().children(recursive=True)
        assert not any(job.secret in " ".join(process.cmdline()) for process in family if process.is_running())
        return True

    def watch(event):
        if event["event"] == "coordinator":
            seen["pid"] = event["pid"]
        elif event["event"] == "step" and event["step"] == 1:
            threading.Thread(target=pester_and_stop).start()

    def pester_and_stop():
        try:
            seen["passed"] = pester(stack)
        finally:
            os.kill(seen["pid"], signal.SIGTERM)

    with contextlib.ExitStack() as stack:
        options = ["train.steps=100000", "train.schedule=constant", "train.lr=1e-4", "checkpoint.every=2"]
        run = train(fork_server, tmp_path, *options, on_event=watch, status="stopped")
    assert seen["passed"] and not run.events("failure") and not run.events("warning")
    assert not any(seen["secret"].encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    run.assert_exact(steps=run.events("step")[-1]["step"])
