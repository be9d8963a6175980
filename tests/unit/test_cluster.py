"""What the variables of torchrun and Slurm mean."""

import os
import pty
import subprocess
from pathlib import Path

import pytest
from harness import wait_for

from moe.cli import main
from nonuniform.errors import InputError
from nonuniform.launcher.cluster import Cluster

SRUN = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}


@pytest.mark.parametrize(
    "arguments", [["train"], ["train", "parallel={dp: 1, tp: 1}"], ["run", "--nproc=1", __file__], ["fabric"]]
)
def test_a_refusal_names_slurm_and_the_way_to_run_alone(tmp_path, monkeypatch, capsys, arguments):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in SRUN.items():
        monkeypatch.setenv(name, value)
    assert main(arguments) == 2
    assert "Slurm's srun started, unset SLURM_STEP_NUM_TASKS" in capsys.readouterr().err


@pytest.mark.parametrize(("shell", "agents"), [(["sh"], 1), (["sh", "-i"], 1), (["sh", "-c", "read line"], 2)])
def test_only_a_command_typed_into_sruns_shell_runs_alone(shell, agents):
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(shell, stdin=terminal, stdout=terminal, stderr=terminal, start_new_session=True) as task:
        try:
            variables = SRUN | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(task.pid)}
            wait_for(Path(f"/proc/{task.pid}/cmdline").read_bytes)
            assert Cluster.detect(variables).agents == agents
        finally:
            task.kill()
            os.close(keyboard)
            os.close(terminal)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_NUM_TASKS": "2"},
        SRUN | {"SLURM_STEP_NUM_TASKS": "2(x3)"},
        SRUN | {"SLURM_PROCID": "2"},
        SRUN | {"SLURM_STEP_NUM_NODES": "0"},
        {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "any"},
        {"TORCHELASTIC_RUN_ID": "none"},
    ],
)
def test_variables_that_make_no_sense_are_refused(variables):
    with pytest.raises(InputError, match="torchrun or Slurm"):
        Cluster.detect(variables)
