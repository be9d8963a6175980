"""Which part of a job this agent runs, as torchrun or Slurm tells it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from nonuniform.coordinator.connection import Address, parse_address
from nonuniform.errors import InputError

MAX_LOCAL_RANKS = 256


@dataclass(frozen=True)
class Cluster:
    """This is agent `index` of `agents`, which are spread evenly over `hosts`."""

    index: int = 0
    agents: int = 1
    hosts: int = 1
    master: Address | None = None

    @classmethod
    def detect(cls, env: Mapping[str, str] = os.environ) -> "Cluster":
        master = (env["MASTER_ADDR"], int(env.get("MASTER_PORT", 29500))) if "MASTER_ADDR" in env else None
        if "TORCHELASTIC_RUN_ID" in env:
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["GROUP_WORLD_SIZE"]), master)
        if "SLURM_STEP_NUM_TASKS" in env:  # Set by srun, not in the batch script around it.
            return cls(
                int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_STEP_NUM_NODES"]), master
            )
        return cls()

    def ranks(self, world: int) -> range:
        if world % self.agents:
            raise InputError(
                f"{world} ranks cannot be shared evenly by {self.agents} launcher tasks; start one task per host"
            )
        if world // self.agents > MAX_LOCAL_RANKS:
            raise InputError(
                f"this host would start {world // self.agents} ranks, and the limit is {MAX_LOCAL_RANKS}; "
                "lower parallel.dp x parallel.tp (or --nproc), or launch on more hosts"
            )
        return range(self.index * world // self.agents, (self.index + 1) * world // self.agents)

    def coordinator_address(self, configured: str | None) -> tuple[Address, Address | None]:
        """Where the coordinator is, and where to listen if it is this agent's to run."""
        if configured is not None:
            return parse_address(configured), None
        if self.agents == 1:
            return ("127.0.0.1", 0), ("127.0.0.1", 0)
        if self.master is None:
            raise InputError("several hosts need a coordinator: set resilience.store (or --store), or MASTER_ADDR")
        # The launcher's own store has MASTER_PORT.
        address = (self.master[0] if self.hosts > 1 else "127.0.0.1", self.master[1] + 1)
        listen = ("0.0.0.0" if self.hosts > 1 else "127.0.0.1", address[1])
        return address, listen if self.index == 0 else None
