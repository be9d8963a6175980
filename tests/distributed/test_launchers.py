"""Stopping a job under the real torchrun, and the Slurm example under a real Slurm."""

import os
import shlex
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from harness import ROOT, Run, configure, environment, started, wait_for, words
from namespaces import HEAD, Namespace, network_of
from slurm import CPUS, GPUS, MEGABYTES, Slurm

pytestmark = pytest.mark.slow
OPTIONS = ["train.steps=1000000", "train.schedule=constant", "train.lr=1e-4"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1", "--no-python"]
SMALL_NODE = ["--nodes=1", f"--gpus-per-node={GPUS}", f"--cpus-per-task={CPUS}", "--time=60"]
# A sitecustomize module. With it, a rank cannot finish writing its file until the test lets it.
SLOW_DISK = """
import os, pathlib, time

def fsync(descriptor, real=os.fsync, folder=pathlib.Path(__file__).parent):
    if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".safetensors"):
        (folder / "writing").touch()
        while not (folder / "go").exists():
            time.sleep(0.05)
    real(descriptor)

os.fsync = fsync
"""
SCRIPT = """
import sys
from moe.training.trainer import train_rank

train_rank(sys.argv[1])
"""


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.mark.parametrize(("command", "store"), [("train", None), ("train", f"{HEAD}:29600"), ("run", None)])
def test_a_save_and_stop_outlasts_torchrun(stack, tmp_path, command, store):
    """Both hosts get SIGTERM at once. The coordinator runs in the first agent, or by itself."""
    head, hosts = stack.enter_context(network_of(2))
    options = [*OPTIONS, f"resilience.store={store or 'null'}"]
    run = Run(configure(tmp_path / "run", *options, hosts=2))
    arguments = words(tmp_path / "run", *options)
    if command == "run":
        (tmp_path / "script.py").write_text(SCRIPT)
        arguments = ["--ranks", 2, tmp_path / "script.py", run.setup.model_dump_json()]
    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK)
    # torch 2.11 ignores the timeout, and waits 30 s.
    env = environment(PYTHONPATH=f"{ROOT}{os.pathsep}{tmp_path}", TORCH_ELASTIC_SHUTDOWN_TIMEOUT="2")
    if store:
        store_process = stack.enter_context(started("store", "--host", HEAD, prefix=head.enter))
    launchers = []
    for index, host in enumerate(hosts):
        prefix = [*host.enter, *TORCHRUN, "--nnodes=2", f"--node-rank={index}", "--master-addr=10.77.0.10"]
        launchers.append(stack.enter_context(started(command, *arguments, prefix=prefix, env=env)))
    run.wait_for_steps()

    for launcher in launchers:
        launcher.terminate()
    wait_for((tmp_path / "writing").exists)
    assert [launcher.wait(60) for launcher in launchers] == [1, 1]
    # A host that was signalled before the other may have handed over its units and left in time.
    assert any("forcefully exiting" in launcher.log() for launcher in launchers)
    assert not run.events("checkpoint")

    (tmp_path / "go").touch()
    wait_for(lambda: not any(host.pids() for host in (head, *hosts)))
    last = run.events("step")[-1]["step"]
    assert [event["step"] for event in run.events("checkpoint")] == [last]
    assert [event["status"] for event in run.events("end")] == ["stopped"]
    assert not run.events("failure")
    if store:
        assert store_process.wait(10) == 0
    run.assert_exact(steps=last)


@pytest.mark.parametrize("ending", ["ctrl-c", "killed child"])
def test_without_sigterm_no_process_outlasts_torchrun(stack, tmp_path, ending):
    host = Namespace(stack)
    options = [*OPTIONS, "parallel.dp=1"]
    run = Run(configure(tmp_path, *options))
    prefix = [*host.enter, *TORCHRUN, "--master-addr=127.0.0.1", "--master-port=29500"]
    launcher = stack.enter_context(started("train", *words(tmp_path, *options), prefix=prefix))
    run.wait_for_steps()
    assert set(run.pids().values()) < host.pids()
    if ending == "ctrl-c":
        launcher.send_signal(signal.SIGINT)
    else:
        psutil.Process(launcher.pid).children()[0].kill()
    assert launcher.wait(60) != 0
    wait_for(lambda: not host.pids(), 30)
    assert not run.events("checkpoint")
    assert "forcefully exiting" not in launcher.log()
    if ending == "ctrl-c":
        assert "interrupted" in launcher.log().splitlines()


def test_torchrun_gets_the_status_of_the_command(stack, tmp_path):
    prefix = [*Namespace(stack).enter, *TORCHRUN, "--master-addr=127.0.0.1", "--master-port=29500"]
    launcher = stack.enter_context(started("train", *words(tmp_path, "train.stepz=1"), prefix=prefix))
    assert launcher.wait(60) != 0
    assert "(exitcode: 2)" in launcher.log()


@pytest.fixture
def slurm(stack):
    # pytest's folders have names that are too long for Slurm's sockets.
    return Slurm(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))


def test_the_slurm_example_outlives_a_worker_and_stops_before_its_time_limit(slurm, tmp_path):
    options = [*OPTIONS, "checkpoint.every=20"]
    run = Run(configure(tmp_path, *options, "parallel.dp=1", f"parallel.tp={GPUS}"))
    job = slurm.submit(SMALL_NODE, words(tmp_path, *options))
    wait_for(lambda: run.events("checkpoint"))
    assert run.degrees() == [[GPUS]]
    assert slurm.show(job)["TRES"].startswith(f"cpu={CPUS},mem={MEGABYTES}M,")
    for pid in run.pids().values():
        assert len(os.sched_getaffinity(pid)) == CPUS

    os.kill(run.pids()[1], signal.SIGKILL)
    wait_for(lambda: run.degrees()[-1] == [GPUS - 1])
    run.wait_for_steps()
    # Less than five minutes are then left, which Slurm notices within 30 s.
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")
    assert slurm.wait(job) == ("COMPLETED", "0:0"), slurm.log(job)
    wait_for(lambda: slurm.host.pids() <= slurm.daemons)
    assert [event["rank"] for event in run.events("failure")] == [1]
    assert [event["status"] for event in run.events("end")] == ["stopped"]
    run.assert_exact(steps=run.events("step")[-1]["step"])


def test_scancel_can_save_and_stop_the_slurm_example(slurm, tmp_path):
    run = Run(configure(tmp_path, *OPTIONS, "parallel.dp=1", f"parallel.tp={GPUS}"))
    job = slurm.submit(SMALL_NODE, words(tmp_path, *OPTIONS))
    run.wait_for_steps()
    slurm.run("scancel", "--batch", "--signal=TERM", job)
    assert slurm.wait(job) == ("COMPLETED", "0:0"), slurm.log(job)
    run.assert_exact(steps=run.events("step")[-1]["step"])


def test_the_slurm_example_fails_if_its_config_is_refused(slurm, tmp_path):
    job = slurm.submit(SMALL_NODE, words(tmp_path, "train.stepz=1"))
    assert slurm.wait(job) == ("FAILED", "2:0"), slurm.log(job)
    assert "stepz" in slurm.log(job)


def test_a_command_typed_into_an_interactive_srun_runs_alone(slurm, tmp_path):
    arguments = shlex.join(words(tmp_path, "parallel.tp=1"))
    slurm.type_into(f"nonuniform train {arguments} >/dev/null; exit", "srun", "-n2", "--pty", "sh")
    Run(configure(tmp_path, "parallel.tp=1")).assert_exact()


def test_the_slurm_example_asks_for_cpus_for_every_gpu(slurm):
    fields = slurm.show(slurm.submit(["--hold", "--partition=large"], []))
    assert fields["TresPerNode"].endswith("gpu:8")
    assert fields["CPUs/Task"] == "64"
