"""A rank's device, and the library that its job communicates with."""

from dataclasses import dataclass

import torch

from nonuniform.comm.communicator import Communicators, Generation
from nonuniform.comm.gloo import GlooCommunicators


@dataclass(frozen=True)
class Backend:
    name: str
    """gloo or nccl."""
    device: torch.device
    address: str
    """Where peers can reach this host."""
    connect_seconds: float
    """How long gloo tries to reach a peer whose address it has."""
    patience: float
    """The seconds after which a gloo collective times out."""
    abort_seconds: float
    """How long an abort may take before the worker gives up."""

    @property
    def chunk_bytes(self) -> int:
        """The most that a rank sends or receives in one chunk of a migration, unless one unit's tensor is larger.

        A chunk should keep the link busy for a millisecond, which is more than the host needs to start the next: that
        is 64 MiB at 400 Gb/s for NCCL, and 4 MiB at 25 Gb/s for gloo's TCP.
        """
        return 64 << 20 if self.name == "nccl" else 4 << 20

    def open(self, generation: Generation) -> Communicators:
        if self.name == "gloo":
            return GlooCommunicators(generation, self.address, self.connect_seconds, self.patience)
        from nonuniform.comm.nccl import NcclCommunicators  # A job on CPUs does not need nccl4py.

        return NcclCommunicators(generation, self.device)
