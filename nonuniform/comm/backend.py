"""All that is specific to gloo or NCCL."""

import contextlib
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from nonuniform.errors import InputError

POLL = timedelta(milliseconds=10)
# The store, not the backend, decides who is too slow.
NEVER = timedelta(days=7)
_LEAST_PATIENCE_SECONDS = 3600.0


class Generation(Protocol):
    """One membership, as its groups see it."""

    members: tuple[int, ...]
    broken: threading.Event

    def post(self, key: str, value: bytes, ranks: Sequence[int]) -> None:
        """Leave a small message for `ranks`."""

    def fetch(self, key: str) -> bytes:
        """Wait for a message, or raise `Interrupted`."""

    def has(self, key: str) -> bool: ...

    def fail(self, reason: str) -> None:
        """Mark the generation broken without blaming a rank."""


@dataclass(frozen=True)
class Backend:
    device: torch.device
    nccl: bool
    address: str
    """Where peers can reach this host."""
    connect_seconds: float
    patience: timedelta
    """The timeout of a collective. Only that frees a gloo thread whose connection closed in the middle of a message."""

    @classmethod
    def choose(cls, device: str, address: str, connect_seconds: float, longest_wait: float = 0) -> "Backend":
        """CUDA with NCCL if each rank of this host has a GPU, CUDA with gloo if they share, else CPU."""
        patience = timedelta(seconds=min(max(2 * longest_wait, _LEAST_PATIENCE_SECONDS), NEVER.total_seconds()))
        gpus = 0 if device == "cpu" else torch.cuda.device_count()
        if not gpus:
            if device == "cuda":
                raise InputError("parallel.device is cuda, but torch sees no GPU; set it to auto or cpu")
            return cls(torch.device("cpu"), False, address, connect_seconds, patience)
        chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(chosen)
        # The watchdog's default, and torchrun's, is to end the process on an error.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        nccl = dist.is_nccl_available() and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= gpus
        return cls(chosen, nccl, address, connect_seconds, NEVER if nccl else patience)


class _Mailbox(dist.Store):
    """The store through which one group's members swap addresses. Its waits end with the generation."""

    def __init__(self, generation: Generation, prefix: str, ranks: Sequence[int]) -> None:
        super().__init__()
        self._generation, self._prefix, self._ranks = generation, prefix, ranks

    def set(self, key: str, value: bytes | str) -> None:
        self._generation.post(self._prefix + key, value.encode() if isinstance(value, str) else value, self._ranks)

    def get(self, key: str) -> bytes:
        return self._generation.fetch(self._prefix + key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(self._generation.has(self._prefix + key) for key in keys)

    def clone(self) -> "_Mailbox":
        return self


class Communicator:
    """A stand-alone process group. Only this object refers to it, so that one thread decides its end."""

    def __init__(self, backend: Backend, generation: Generation, name: str, ranks: Sequence[int], index: int):
        self._nccl, self._index, self._size = backend.nccl, index, len(ranks)
        self._patience = backend.patience
        self._store = _Mailbox(generation, f"{name}/", ranks)
        self._group: Any
        if backend.nccl:
            nccl = dist.ProcessGroupNCCL.Options()
            nccl._timeout, nccl.config.blocking = NEVER, 0
            self._group = dist.ProcessGroupNCCL(self._store, index, len(ranks), nccl)
            self._group.eager_connect_single_device(backend.device)
        else:
            gloo_class: Any = dist.ProcessGroupGloo
            interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
            where = {"interface": interface} if interface else {"hostname": backend.address}
            gloo = gloo_class._Options()
            gloo._devices, gloo._threads = [gloo_class.create_device(**where, lazy_init=False)], 1
            gloo._timeout = timedelta(seconds=backend.connect_seconds)
            self._group = gloo_class(self._store, index, len(ranks), gloo)

    def all_to_all(self, output: torch.Tensor, values: torch.Tensor, receive: list[int], send: list[int]) -> Any:
        options = dist.AllToAllOptions()
        options.timeout = self._patience
        return self._group.alltoall_base(output, values, receive, send, options)

    def all_reduce(self, values: torch.Tensor) -> Any:
        options = dist.AllreduceOptions()
        options.timeout = self._patience
        return self._group.allreduce([values], options)

    def finished(self, work: Any) -> bool:
        """Wait briefly. True once later work on this thread will see the result; raises if it failed."""
        if self._nccl:
            return bool(work.wait())  # Orders the stream. A host that then blocks is freed by `abort`.
        try:
            return bool(work.wait(POLL))
        except RuntimeError:
            return bool(work.is_completed() and work.wait())

    @staticmethod
    def abort(communicators: Sequence["Communicator"]) -> None:
        """Make operations in flight end, here and at the peers."""
        if communicators and communicators[0]._nccl:
            # Aborted one by one, communicators can deadlock on each other.
            communicators[0]._group._group_start()
            for communicator in communicators:
                communicator._group.abort()
            communicators[0]._group._group_end()
            return
        for communicator in communicators:
            # gloo's own abort does nothing, but a receive that times out closes the connections.
            for peer in set(range(communicator._size)) - {communicator._index}:
                with contextlib.suppress(RuntimeError):
                    communicator._group.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))

    def destroy(self) -> None:
        """May block until the backend's threads have ended."""
        self._group = None
