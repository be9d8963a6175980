"""Order, aborts and junk under NCCL's rules, on the stand-in. The slow tests run the other files' jobs on it too."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import stand_in
import torch
from harness import ROOT, distance, environment, fault, first_of, of_kind, run_ranks, slow, train
from nccl.bindings import nccl
from stand_in import kernels, library
from torch import nn

from moe.training.recipe import native
from nonuniform import AdamW, Batching, Job
from nonuniform.comm.collectives import gather
from nonuniform.comm.group import Group
from nonuniform.coordinator.client import Client
from nonuniform.coordinator.protocol import Warn

pytestmark = [pytest.mark.usefixtures("on_stand_in"), pytest.mark.timeout(120)]
MANY_BUCKETS = "parallel.bucket_mb=0.001"
PATIENT = "resilience.progress_seconds=600"
"""So that no deadline mends what the code under test should."""


def failures(run):
    return [(event["rank"], event["cause"]) for event in run.events("failure")]


@pytest.mark.parametrize("phase", ["backward", *slow("dispatch", "sync")])
def test_folds_sums_tokens_and_migration_keep_one_order(fork_server, tmp_path, on_stand_in, phase):
    options = [MANY_BUCKETS, PATIENT, "parallel.tp=3", "train.micro_batch=2", "migration.budget_mb=0.01"]
    run = train(fork_server, tmp_path, *options, faults=[fault(3, 1, phase=phase), fault(4, 5, "drain")])
    assert run.events("backend")[0]["backend"] == "nccl" and stand_in.check(on_stand_in) > 1000
    assert failures(run) == [(1, "killed by SIGKILL")] and not run.events("warning")
    run.assert_exact()


def use_other_weights(_):
    """At times rank 1 leaves out the last layer, so it cannot tell when the first bucket is full."""
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(3, 3, bias=False) for _ in range(2))
    settings = {"parallel": {"dp": 2, "tp": 2, "bucket_mb": 1e-6}, "faults": [fault(3, 2)]}
    job = Job(model, AdamW(), Batching(4, 4), settings)
    for step in job.steps(5):
        with step:
            for _ in step.micro_batches():
                hidden = gather(model[0](torch.ones(1, 3)), [1] * step.mesh.tp.size, step.mesh.tp)
                skips = job.rank == 1 and step.number in (1, 4)
                step.backward((hidden if skips else model[1](hidden)).sum(), 1)


def test_ranks_that_use_different_weights_keep_one_order(fork_server):
    _, events = run_ranks(fork_server, use_other_weights, 4)
    (warning,) = of_kind(events, "warning")
    assert "only after backward" in warning["message"]


def note_which_steps_overlap(_):
    model = nn.Linear(1, 1)
    job = Job(model, AdamW(), Batching(3, 3), {"faults": [fault(3, 2), fault(4, 2, "rejoin")]})
    late, sizes = [], []
    for step in job.steps(60):
        with step:
            for batch in step.micro_batches():
                before = step.mesh.fold.launches
                step.backward(model(torch.ones(1)).sum(), len(batch.samples))
                overlapped = step.mesh.fold.launches > before
                time.sleep(0.02)
        if step.committed and job.rank == 0:
            late += [step.number] * (not overlapped)
            sizes.append(step.mesh.world.size)
    assert job.rank or (late, sizes[2], sizes[-1]) == ([1, 3], 2, 3), (late, sizes)


def test_gradients_wait_for_backward_only_in_the_first_step_and_in_a_redo(fork_server):
    run_ranks(fork_server, note_which_steps_overlap, 3)


def look_at_a_new_mesh(_):
    mesh = Job(nn.Identity(), AdamW(), Batching(2, 1), {"parallel": {"dp": 2, "tp": 2}}).mesh
    assert (mesh.replica, mesh.group, mesh.slots) == (mesh.tp, mesh.ep, mesh.dp)  # The released names.
    replica, *others = stand_in.activate().communicators
    assert replica.connected == {(1 - mesh.tp.index, way) for way in ("from 0", "from 1")}
    assert len(others) == 4 and os.environ["NCCL_RUNTIME_CONNECT"] == "0"


def test_communicators_are_connected_before_the_first_step(fork_server):
    run_ranks(fork_server, look_at_a_new_mesh, 4)


def abort_hangs(setup):
    if first_of(2):
        stand_in.activate()
        nccl.comm_abort = lambda _: threading.Event().wait()
    return native(setup)


def test_a_rank_that_cannot_abort_exits(fork_server, tmp_path):
    options = [PATIENT, "parallel.dp=3", "resilience.abort_seconds=2"]
    run = train(fork_server, tmp_path, *options, faults=[fault(2, 1)], recipe="test_nccl:abort_hangs")
    assert failures(run) == [(1, "killed by SIGKILL"), (2, "its communicators were not aborted within 2 s")]
    run.assert_exact()


def launch_into_two_dead_ends(_):
    job = Job(nn.Linear(1, 1), AdamW(), Batching(2, 1), {"resilience": {"abort_seconds": 5}})
    if job.rank == 1:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    def launch(mesh):
        if mesh.world.size == 2:
            mesh.migration.start_all_reduce(torch.ones(1))  # Its kernel is stuck.
            mesh.fold.all_to_all(torch.ones(2), [1, 1], [1, 1])  # It is stuck in connecting.

    job.transact(launch)


def test_the_communicator_that_is_launching_is_aborted_last(fork_server):
    _, events = run_ranks(fork_server, launch_into_two_dead_ends, 2)
    assert [event["rank"] for event in of_kind(events, "failure")] == [1]


def once(method, replacement, when):
    """Have the stand-in's communicators do `replacement` first, the first time that `when()` holds."""
    real, told = getattr(library.Communicator, method), Client.current()

    async def replaced(communicator, *arguments):
        if when():
            setattr(library.Communicator, method, real)
            told.send(Warn(f"{replacement.__name__} fired"))
            await replacement(communicator)
        return await real(communicator, *arguments)

    setattr(library.Communicator, method, replaced)


def network_fails(setup):
    async def network_error(communicator):
        await asyncio.sleep(0.05)  # By then the training thread is blocked behind the kernel.
        communicator.result = nccl.Result.RemoteError

    if first_of(2):
        once("_exchange", network_error, lambda: stand_in.activate().kinds.total() > 150)
    return native(setup)


def connecting_hangs(setup):
    async def silence(_):
        await asyncio.Event().wait()

    if first_of(2):
        once("initialise", silence, lambda: True)
    return native(setup)


@pytest.mark.parametrize(
    ("recipe", "limit"), [("network_fails", PATIENT), ("connecting_hangs", "resilience.progress_seconds=2")]
)
def test_broken_communicators_are_rebuilt_and_no_rank_is_lost(fork_server, tmp_path, recipe, limit):
    run = train(fork_server, tmp_path, limit, recipe=f"test_nccl:{recipe}")
    assert "fired" in run.events("warning")[0]["message"] and not failures(run)
    run.assert_exact()


def wait_outside_a_collective(_):
    limits = {"progress_seconds": 1, "heartbeat_seconds": 1.5}
    job = Job(nn.Linear(1, 1), AdamW(), Batching(3, 1), {"resilience": limits, "faults": [fault(3, 2, "stall")]})
    for step in job.steps(3):
        with step:
            list(step.micro_batches())
            step.mesh.world.start_all_reduce(torch.ones(1))
            stand_in.activate().cuda.synchronize()  # As a script's `loss.item()` would.


def test_ranks_that_are_blocked_behind_their_gpu_are_not_taken_for_stuck(fork_server):
    _, events = run_ranks(fork_server, wait_outside_a_collective, 3)
    assert [event["rank"] for event in of_kind(events, "failure")] == [2]


def dies_after_sending(setup):
    """Otherwise only one peer may get its last message, and the two then wait in different collectives."""
    if first_of(2):
        os.kill = lambda *arguments, real=os.kill: time.sleep(0.5) or real(*arguments)
    return native(setup)


@pytest.mark.parametrize("junk", ["stale", *slow(*(junk for junk in kernels.JUNK if junk != "stale"))])
@pytest.mark.parametrize(("phase", "layout"), [("dispatch", "{dp: 2, tp: 3}"), ("sync", "{dp: 3, tp: 1}")])
def test_junk_from_a_peers_abort_ends_nothing(fork_server, tmp_path, on_stand_in, monkeypatch, junk, phase, layout):
    """Rank 0 aborts before rank 1 has heard of the failure."""
    monkeypatch.setenv(library.JUNK, junk)
    options = [f"parallel={layout}", "train.steps=3"]
    run = train(
        fork_server, tmp_path, *options, faults=[fault(2, 2, phase=phase)], recipe="test_nccl:dies_after_sending"
    )
    assert stand_in.count_junk(on_stand_in) and failures(run) == [(2, "killed by SIGKILL")]
    run.assert_exact()


def distrust_a_sum(where):
    job = Job(nn.Linear(1, 1), AdamW(), Batching(3, 1))

    def count_ranks(mesh):
        if job.rank == 2:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        assert mesh.world.all_reduce(torch.ones(1)).item() == mesh.world.size

    if where == "transact":
        job.transact(count_ranks)
    for step in job.steps(1):
        with step:
            count_ranks(step.mesh)


@pytest.mark.parametrize("where", ["step", "transact"])
def test_an_error_that_junk_causes_in_a_script_ends_nothing(fork_server, on_stand_in, monkeypatch, where):
    monkeypatch.setenv(library.JUNK, "ones")
    _, events = run_ranks(fork_server, distrust_a_sum, 3, where)
    assert stand_in.count_junk(on_stand_in) and len(of_kind(events, "step")) == 1


def keep_running_statistics(_):
    model = nn.BatchNorm1d(1, momentum=0.5)
    job = Job(model, AdamW(), Batching(3, 1), {"faults": [fault(2, 2)]})
    for step in job.steps(3):
        with step:
            list(step.micro_batches())
            model(step.mesh.world.all_reduce(torch.ones(2, 1)) / step.mesh.world.size)
    assert (model.running_mean.item(), model.num_batches_tracked.item()) == (1 - 0.5**3, 3)


def test_junk_does_not_stay_in_a_models_buffers(fork_server, on_stand_in, monkeypatch):
    monkeypatch.setenv(library.JUNK, "ones")
    run_ranks(fork_server, keep_running_statistics, 3)
    assert stand_in.count_junk(on_stand_in)


def lose_the_source_of_the_first_weights(folder):
    def die(*_):
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    if first_of(0):
        Group.copy_from = lambda group, source, values, real=Group.copy_from: (
            die() if values.is_floating_point() else real(group, source, values)
        )
    torch.manual_seed(int(os.environ["RANK"]))
    model = nn.Linear(5, 5)
    job = Job(model, AdamW(), Batching(3, 1))
    torch.save(model.weight.detach(), f"{folder}/{job.rank}.pt")


@pytest.mark.parametrize("junk", ["noise", "zeros"])
def test_junk_never_becomes_the_first_weights(fork_server, tmp_path, on_stand_in, monkeypatch, junk):
    monkeypatch.setenv(library.JUNK, junk)
    run_ranks(fork_server, lose_the_source_of_the_first_weights, 3, str(tmp_path))
    torch.manual_seed(1)
    built = nn.Linear(5, 5).weight.detach()
    assert stand_in.count_junk(on_stand_in)
    assert [distance(torch.load(tmp_path / f"{rank}.pt"), built) for rank in (1, 2)] == [0, 0]


@pytest.mark.slow
def test_the_job_for_one_gpu_at_a_small_size(tmp_path):
    sizes = ["model.hidden_size=64", "model.moe_intermediate_size=16", "model.num_hidden_layers=1", "data.seq_len=64"]
    arguments = ["train", ROOT / "configs/olmoe_one_gpu.yaml", *sizes, "model.vocab_size=256", f"output={tmp_path}"]
    variables = environment(PYTHONPATH=f"{ROOT}:{ROOT / 'tests/helpers'}", STAND_IN_GPUS="card")
    del variables["STAND_IN_FOLDER"]
    done = subprocess.run([sys.executable, "-m", "stand_in", *arguments], env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "all by NCCL's rules" in done.stderr, done.stderr
    events = [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    assert [(event["backend"], event["shared"]) for event in of_kind(events, "backend")] == [("nccl", True)]
    assert [event["action"] for event in of_kind(events, "fault")] == ["kill", "rejoin"]
    assert of_kind(events, "layout")[-1]["tp"] == [[0], [1]] and not of_kind(events, "rollback")
    losses = [event["loss"] for event in of_kind(events, "step")]
    assert losses[-1] < losses[0]


@pytest.mark.skipif(not shutil.which("cc") or torch.version.cuda is not None, reason="needs cc, and no real NCCL")
def test_the_real_bindings_pass_our_arguments_on(tmp_path):
    """The stand-in replaces nccl4py's functions. Here they are kept, over a library that prints its calls."""
    mock = tmp_path / "libnccl.so.2"
    subprocess.run(
        ["cc", "-shared", "-fPIC", f"-Wl,-soname,{mock.name}", ROOT / "tests/helpers/doubles/nccl.c", "-o", mock],
        check=True,
    )
    variables = environment(PYTHONPATH=f"{ROOT}:{ROOT / 'tests/helpers'}")
    script = [sys.executable, ROOT / "tests/helpers/doubles/call_nccl.py", mock]
    done = subprocess.run(script, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "init ranks=3 rank=0 id=5..9 magic=cafebeef blocking=0",
        "all_gather count=4 type=1",
        "reduce_scatter count=1 type=7 op=0",
        "all_reduce count=1 type=7 op=0",
        "send peer=0 count=8 type=1 first=1",
        "send peer=2 count=16 type=1 first=2",
        "recv peer=1 count=24 type=1",
        "all_reduce count=5 type=9 op=0",
        "broadcast count=40 type=1 root=2",
        "failed: NCCL failed: RemoteError (6): mock",
        "abort depth=1",
    ]
