"""How a worker gets its device from the coordinator, and then the job's backend."""

from functools import cache
from ipaddress import ip_address

import torch

from nonuniform import cpu
from nonuniform.comm import gpu
from nonuniform.comm.backend import Backend
from nonuniform.config.schema import Parallel, Resilience
from nonuniform.coordinator.client import Client
from nonuniform.coordinator.embedded import EmbeddedClient
from nonuniform.coordinator.protocol import AskDevice, Device
from nonuniform.errors import InputError

_LEAST_PATIENCE_SECONDS = 3600.0
_MOST_PATIENCE_SECONDS = 7 * 24 * 3600.0


def claim_device(client: Client, parallel: Parallel) -> torch.device:
    """The device that this rank is bound to. A rank whose GPU is gone, or fails its test, is evicted."""
    return _claim(client, parallel.device, parallel.backend)


@cache  # A plug-in needs the device before it makes its job.
def _claim(client: Client, kind: str, backend: str) -> torch.device:
    try:
        visible = [] if kind == "cpu" else gpu.visible()
    except RuntimeError as error:
        client.give_up(f"its GPUs cannot be listed: {error}")
    if not visible and (kind == "cuda" or backend == "nccl"):
        setting = "device is cuda" if kind == "cuda" else "backend is nccl"
        raise InputError(f"parallel.{setting}, but torch sees no GPU; set it to auto")
    uuid = client.ask(AskDevice(client.rank % client.local_world, visible), Device).gpu
    if uuid is None:
        if not isinstance(client, EmbeddedClient):  # Another program's process keeps its allocator as it is.
            cpu.keep_freed_memory()
        return torch.device("cpu")
    try:
        device = gpu.take(visible.index(uuid))
    except RuntimeError as error:
        client.give_up(f"its GPU failed a test ({uuid}): {error}")
    if backend != "gloo":
        from nonuniform.comm import nccl

        nccl.check_library()
    # Otherwise a thread of autograd's would start the collectives of backward.
    torch.autograd.set_multithreading_enabled(False)
    return device


def await_backend(client: Client, device: torch.device, limits: Resilience) -> Backend:
    """Wait until this rank is a member. By then the coordinator has chosen the backend."""
    client.wait_until(lambda: client.generation is not None)
    assert client.generation is not None
    choice = client.generation.choice
    if choice.backend == "nccl":
        from nonuniform.comm import nccl

        # The first of several hosts may reach its own coordinator on loopback too.
        on_loopback = client.hosts == 1 and ip_address(client.local_address).is_loopback
        nccl.configure(client.rank, on_loopback, choice.shared)
    longest_wait = max(limits.startup_seconds, limits.storage_seconds, limits.progress_seconds or 0)
    return Backend(
        choice.backend,
        device,
        client.local_address,
        connect_seconds=max(limits.heartbeat_seconds, 3),
        patience=min(max(2 * longest_wait, _LEAST_PATIENCE_SECONDS), _MOST_PATIENCE_SECONDS),
        abort_seconds=limits.abort_seconds,
    )
