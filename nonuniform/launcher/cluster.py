"""Which part of a job this agent runs, as torchrun, Slurm or the `deepspeed` launcher tells it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nonuniform.coordinator.connection import Address, parse_address
from nonuniform.errors import InputError

MAX_LOCAL_RANKS = 256
_ALONE = "To run on this host alone from a shell that Slurm's srun started, unset SLURM_STEP_NUM_TASKS"
_UNSET = "to run on this host alone, unset TORCHELASTIC_RUN_ID, SLURM_STEP_NUM_TASKS and MASTER_ADDR"


@dataclass(frozen=True)
class Cluster:
    """This is agent `index` of `agents`, which are spread evenly over `hosts`."""

    index: int = 0
    agents: int = 1
    hosts: int = 1
    master: Address | None = None

    @classmethod
    def detect(cls, env: Mapping[str, str] = os.environ) -> "Cluster":
        master = None
        if "MASTER_ADDR" in env:
            master = (env["MASTER_ADDR"], _number(env, "MASTER_PORT") if "MASTER_PORT" in env else 29500)
        if "TORCHELASTIC_RUN_ID" in env:
            names = ("RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE")
        elif started_by_deepspeed(env):
            names = ("RANK", "WORLD_SIZE", "CROSS_SIZE")
        elif "SLURM_STEP_NUM_TASKS" in env and not _in_interactive_shell(env):
            # Set by srun, not in the batch script around it.
            names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES")
        else:
            return cls()
        index, agents, hosts = (_number(env, name) for name in names)
        if index >= agents or not 1 <= hosts <= agents:
            found = ", ".join(f"{name}={env[name]}" for name in names)
            raise InputError(f"the variables of torchrun or Slurm do not fit each other ({found}); {_UNSET}")
        return cls(index, agents, hosts, master)

    def ranks(self, world: int) -> range:
        if world % self.agents:
            raise InputError(
                f"{world} ranks cannot be shared evenly by {self.agents} launcher tasks of torchrun or Slurm; "
                f"start one task per host. {_ALONE}"
            )
        if world // self.agents > MAX_LOCAL_RANKS:
            raise InputError(
                f"this host would start {world // self.agents} ranks, and the limit is {MAX_LOCAL_RANKS}; "
                "lower parallel.dp, parallel.pp or parallel.tp (or --nproc), or launch on more hosts"
            )
        return range(self.index * world // self.agents, (self.index + 1) * world // self.agents)

    def coordinator_address(self, configured: str | None) -> tuple[Address, Address | None]:
        """Where the coordinator is, and where to listen if it is this agent's to run."""
        if configured is not None:
            return parse_address(configured), None
        if self.agents == 1:
            return ("127.0.0.1", 0), ("127.0.0.1", 0)
        if self.master is None:  # torchrun always names one.
            raise InputError(
                f"Slurm's variables say that srun started this command {self.agents} times, and several tasks need a "
                f"coordinator: set resilience.store (or --store), or MASTER_ADDR. {_ALONE}"
            )
        # The launcher's own store has MASTER_PORT.
        address = (self.master[0] if self.hosts > 1 else "127.0.0.1", self.master[1] + 1)
        listen = ("0.0.0.0" if self.hosts > 1 else "127.0.0.1", address[1])
        return address, listen if self.index == 0 else None


def started_by_deepspeed(env: Mapping[str, str] = os.environ) -> bool:
    """Whether the `deepspeed` launcher started this process."""
    return all(name in env for name in ("CROSS_SIZE", "LOCAL_SIZE", "RANK"))


def _number(env: Mapping[str, str], name: str) -> int:
    text = env.get(name, "").strip()
    if not text.isdecimal() or len(text) > 9:
        found = repr(env[name]) if name in env else "not set"
        raise InputError(f"{name} is {found}, where torchrun or Slurm would give a number; set it or, {_UNSET}")
    return int(text)


def _in_interactive_shell(env: Mapping[str, str]) -> bool:
    """Whether this command was typed into the shell of `srun --pty bash`, so that no other task runs it.

    The variables cannot tell: an `srun` in that shell passes SLURM_PTY_PORT on to its own tasks. So this looks at the
    task itself, which must be reading a terminal and have been given no script or command.
    """
    if "SLURM_PTY_PORT" not in env or not env.get("SLURM_TASK_PID", "").isdecimal():
        return False
    task = Path("/proc", env["SLURM_TASK_PID"])
    try:
        arguments = (task / "cmdline").read_bytes().split(b"\0")[1:-1]
        on_terminal = os.readlink(task / "fd" / "0").startswith("/dev/pts/")
    except OSError:
        return False
    return on_terminal and all(argument.startswith(b"-") for argument in arguments)
