"""Real jobs for tests. Ranks fork from one preloaded fork server; pytest-timeout gives each test its deadline."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import stand_in
import torch
from muon_reference import reference_for

from moe.training.config import Config
from moe.training.launch import launch
from moe.training.prepare import prepare
from moe.training.setup import NATIVE, Setup
from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import newest_checkpoint
from nonuniform.config.loader import read_config
from nonuniform.config.schema import parse
from nonuniform.coordinator.client import Client
from nonuniform.coordinator.protocol import Launch
from nonuniform.coordinator.server import Outcome
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster
from nonuniform.metrics.events import read_events

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "moe.cli"]
EXACT = 1e-9
# Nothing divides evenly, every router feature is on, and clipping is active.
TINY = [
    "model={hidden_size: 16, num_hidden_layers: 2, num_attention_heads: 4, num_key_value_heads: 2, head_dim: 4}",
    "model.intermediate_size=10",
    "model.moe_intermediate_size=6",
    "model.num_experts=7",
    "model.mlp_only_layers=[0]",
    "model.initializer_range=0.2",
    "router={aux_loss_coef: 0.05, z_loss_coef: 0.01, bias_update_rate: 0.01}",
    "data.seq_len=10",
    "train={steps: 6, global_batch: 7, micro_batch: 4, lr: 0.01, warmup_steps: 2, grad_clip: 0.5, dtype: float64}",
    "parallel={dp: 2, tp: 2, device: cpu}",
]


def slow(*values):
    """These values of a test's parameter, for the long matrix only."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def of_kind(events, kind):
    return [event for event in events if event["event"] == kind]


def first_of(rank):
    """Whether this is the first worker of that rank."""
    return Client.exists() and (Client.current().rank, Client.current().incarnation) == (rank, 1)


def fault(step, rank, action="kill", phase="forward", **more):
    return {"step": step, "rank": rank, "action": action, "phase": phase, **more}


def words(output, *overrides, faults=()):
    """Arguments for a tiny run."""
    device = ["parallel.device=auto"] if stand_in.is_on() else []
    return [*TINY, *device, f"output={output}", f"faults={json.dumps(list(faults))}", *overrides]


def configure(output, *overrides, faults=(), recipe=NATIVE, hosts=1):
    return prepare(parse(Config, read_config(None, words(output, *overrides, faults=faults))), hosts, recipe)


def train(fork_server, output, *overrides, faults=(), on_event=None, recipe=NATIVE, status="done", unfired=0):
    """Run the tiny job to its end, and check that it ended with `status` and that every fault fired."""
    setup = configure(output, *overrides, faults=faults, recipe=recipe)
    run = Run(setup, launch(setup, Cluster(), on_event, fork_server))
    assert run.outcome.status == status, run.outcome.message
    if status == "done":
        assert len(run.events("fault")) >= len(setup.config.all_faults()) - unfired, run.events("warning")
    return run


def run_ranks(fork_server, function, world, argument=None, status="done"):
    """Call a test module's `function(argument)` in each of `world` workers. Returns the outcome and events."""
    events = []
    job = Launch(f"{function.__module__}:{function.__name__}", argument, world)
    outcome = run_job(job, Cluster(), None, events.append, fork_server)
    assert outcome.status == status, outcome.message
    return outcome, events


def command(*arguments, timeout=120, **options):
    """Run `nonuniform ARGUMENTS` as a user would."""
    options = {"capture_output": True, "text": True, "env": environment(), **options}
    return subprocess.run([*COMMAND, *map(str, arguments)], timeout=timeout, **options)


@contextmanager
def started(*arguments, prefix=(), program=COMMAND, **options):
    """`nonuniform ARGUMENTS` in the background. Its output is in `process.log()`."""
    with tempfile.TemporaryFile("w+") as log:
        options = {"stdout": log, "stderr": log, "env": environment(), **options}
        process = subprocess.Popen([*prefix, *program, *map(str, arguments)], **options)
        process.log = lambda: os.pread(log.fileno(), 1 << 20, 0).decode()
        try:
            yield process
        finally:
            family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            for member in (process, *family):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def alive(pids):
    """Those of `pids` that still run."""
    running = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            running += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return running


def environment(**more):
    return {**os.environ, "PYTHONPATH": str(ROOT), **more}


def unpack_release(commit, folder):
    """Put that commit's packages into `folder`, or skip the test."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, "nonuniform", "moe"], capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the project's history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def distance(ours, theirs):
    ours, theirs = ours.double().flatten(), theirs.double().flatten()
    return float((ours - theirs).norm() / theirs.norm().clamp(min=1e-300))


@dataclass
class Run:
    setup: Setup
    outcome: Outcome | None = None

    def events(self, kind=None):
        return list(read_events(self.setup.config.output, kind))

    def pids(self):
        """Each rank's newest process."""
        return {event["rank"]: event["pid"] for event in self.events("worker")}

    def wait_for_steps(self, count=2):
        """Until `count` more steps have committed."""
        so_far = len(self.events("step"))
        wait_for(lambda: len(self.events("step")) >= so_far + count)

    def degrees(self):
        """The ranks per replica of each layout in turn."""
        degrees = [[len(ranks) for ranks in layout["tp"]] for layout in self.events("layout")]
        return [now for before, now in zip([None, *degrees], degrees, strict=False) if now != before]

    def checkpoint(self):
        return CheckpointReader(*newest_checkpoint(self.setup.config.output, checksums=True)[:2])

    def assert_exact(self, tolerance=EXACT, steps=None):
        """Every logged step, and the final weights and moments, are those of one process. Returns that process."""
        reference, sizes, starts = reference_for(self.setup), [], []
        for event in self.events():
            if event["event"] in ("rollback", "resume") and event["step"] < len(sizes):
                # An elastic batch may have other sizes from here on, so one process goes back too.
                reference, sizes, starts = reference_for(self.setup), sizes[: event["step"]], starts[: event["step"]]
                for size, reference.position in zip(sizes, starts, strict=True):
                    reference.step(size)
            elif event["event"] == "skipped":
                # After a rollback, the job may meet a batch again.
                assert sum(sizes[-1:] + starts[-1:]) <= event["first_sample"] <= reference.position
                reference.position = event["first_sample"] + event["samples"]
            elif event["event"] == "step":
                assert event["step"] == len(sizes) + 1, "a step was lost or repeated"
                assert self.setup.config.train.elastic_batch or event["samples"] == self.setup.config.train.global_batch
                sizes.append(event["samples"])
                starts.append(reference.position)
                reference.step(event["samples"])
                for key in ("loss", "grad_norm", "lr"):
                    right = reference.steps[-1][key]
                    assert event[key] == pytest.approx(right, rel=tolerance, abs=0), (key, event["step"])
            elif event["event"] == "load" and tolerance <= EXACT:
                assert event["tokens"] == reference.steps[event["step"] - 1]["counts"]
        assert len(sizes) == (steps or self.setup.config.train.steps)
        saved = self.checkpoint()
        for name, weight in reference.weights.items():
            for field in {"weight", *reference.optimizer.state[weight]} - {"step"}:
                assert distance(saved.units(name, field), reference.state(name, field)) <= tolerance, (name, field)
        for name, bias in reference.biases.items():
            assert torch.equal(saved.units(name).flatten(), bias), name
        return reference
