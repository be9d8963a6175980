"""A real Slurm of one node, whose daemons run in a network namespace and keep their files in one folder."""

import getpass
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest
from harness import ROOT, environment, wait_for
from namespaces import HEAD, Namespace

CPUS, GPUS, MEGABYTES = 2, 3, 4000
PROGRAMS = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch", "srun", "scancel", "scontrol", "sinfo")
# With TaskPluginParam=Cores, a task is bound to no more CPUs than srun asks for.
# The nodes of the partition `large` do not exist. They let Slurm accept a job of the example's own sizes.
CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
TaskPluginParam=Cores
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=small NodeAddr=127.0.0.1 CPUs={cpus} RealMemory={megabytes} Gres=gpu:{gpus}
NodeName=large[1-4] NodeAddr=127.0.1.[1-4] CPUs=128 RealMemory={megabytes} Gres=gpu:8 State=DOWN
PartitionName=small Nodes=small Default=YES
PartitionName=large Nodes=large[1-4]
"""


class Slurm:
    def __init__(self, stack, folder):
        if missing := [name for name in PROGRAMS if not shutil.which(name)]:
            pytest.skip(f"Slurm is not installed (Debian's slurm-wlm): there is no {missing[0]}")
        if not set(range(CPUS)) <= os.sched_getaffinity(0):
            pytest.skip(f"Slurm's node needs the first {CPUS} CPUs")
        self.folder = folder
        self.host = Namespace(stack)
        self.host.ip(f"addr add {HEAD}/32 dev lo")  # Slurm resolves no name on a host that has only 127.0.0.1.
        path = f"{folder}{os.pathsep}{os.environ['PATH']}"
        self._env = environment(SLURM_CONF=str(folder / "slurm.conf"), PATH=path)
        self._write_files()
        self.run("mungekey", f"--keyfile={folder}/munge.key")
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self._start(stack, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        self._start(stack, "slurmctld", "-D")
        self._start(stack, "slurmd", "-D", "-N", "small")
        wait_for(lambda: self.run("sinfo", "--noheader", "--partition=small", "--format=%t") == "idle")
        self.daemons = self.host.pids()

    def _write_files(self):
        folder = self.folder
        config = CONFIG.format(folder=folder, user=getpass.getuser(), cpus=CPUS, gpus=GPUS, megabytes=MEGABYTES)
        (folder / "slurm.conf").write_text(config)
        (folder / "gres.conf").write_text(f"NodeName=small Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
        for index in range(GPUS):
            (folder / f"gpu{index}").symlink_to(os.devnull)
        (folder / "nonuniform").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m moe.cli "$@"\n')
        (folder / "nonuniform").chmod(0o755)

    def _start(self, stack, *command):
        daemon = stack.enter_context(subprocess.Popen([*self.host.enter, *command], env=self._env, cwd=self.folder))
        stack.callback(daemon.kill)

    def run(self, *command):
        options = {"env": self._env, "cwd": self.folder, "stdout": subprocess.PIPE, "text": True, "timeout": 60}
        return subprocess.run([*self.host.enter, *command], check=True, **options).stdout.strip()

    def type_into(self, line, *command):
        """Run `command` on a terminal and type `line`, which must end it. Its output must fit the terminal's buffer."""
        keyboard, terminal = pty.openpty()
        with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb", buffering=0):
            keys.write(f"{line}\n".encode())
            options = {"env": self._env, "cwd": self.folder, "stdin": terminal, "stdout": terminal, "timeout": 120}
            subprocess.run([*self.host.enter, *command], check=True, **options)

    def submit(self, options, arguments):
        """Submit the example, and return the job's id."""
        return self.run("sbatch", "--parsable", *options, ROOT / "configs" / "slurm.sbatch", *arguments)

    def show(self, job):
        """The fields of `scontrol show job`."""
        return dict(re.findall(r"(\S+?)=(\S*)", self.run("scontrol", "show", "job", job)))

    def log(self, job):
        return (self.folder / f"slurm-{job}.out").read_text()

    def wait(self, job):
        """The job's last state, and its `status:signal`."""
        wait_for(lambda: self.show(job)["JobState"] not in ("PENDING", "RUNNING", "SIGNALING", "COMPLETING"), 120)
        fields = self.show(job)
        return fields["JobState"], fields["ExitCode"]
