"""Communicators over NCCL's own calls, through NVIDIA's nccl4py.

torch's process group is not used: it waits for a communicator while holding the lock that an abort needs, and its
watchdog ends the process after a network error. Here every communicator is non-blocking, so that no call waits for
a peer, and one lock keeps calls and aborts apart.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ipaddress import ip_address
from itertools import accumulate
from typing import Any

import torch
from nccl.bindings import nccl
from torch import Tensor

from nonuniform.comm import gpu
from nonuniform.comm.communicator import Generation
from nonuniform.errors import InputError, Interrupted

_LEAST_VERSION = 22700
_SPIN_SECONDS = 0.002
"""A launch takes microseconds unless it has to connect. After this long, the wait for it sleeps between looks."""
_BYTE = nccl.DataType.Uint8
_SUM = nccl.RedOp.Sum
_TYPES = {
    torch.int8: nccl.DataType.Int8,
    torch.uint8: nccl.DataType.Uint8,
    torch.int32: nccl.DataType.Int32,
    torch.int64: nccl.DataType.Int64,
    torch.float16: nccl.DataType.Float16,
    torch.bfloat16: nccl.DataType.Bfloat16,
    torch.float32: nccl.DataType.Float32,
    torch.float64: nccl.DataType.Float64,
}
_REFUSED_VARIABLES = {
    "NCCL_COMM_BLOCKING": "a blocking communicator cannot be aborted safely",
    "NCCL_COMM_ID": "each communicator needs an address of its own",
}


def check_library() -> None:
    """Raise an `InputError` unless NCCL can be loaded and used."""
    try:
        version = nccl.get_version()
    except Exception as error:  # The bindings and their library finder each have classes of their own.
        raise InputError(f"cannot load NCCL ({error}); use a CUDA build of torch, or parallel.backend=gloo") from None
    if version < _LEAST_VERSION:
        raise InputError(f"NCCL's version is {version}, but 2.27 is needed; upgrade it, or set parallel.backend=gloo")
    for name, reason in _REFUSED_VARIABLES.items():
        if os.environ.get(name, "0") != "0":
            raise InputError(f"unset {name}: {reason}")


def configure(rank: int, address: str, shared: bool) -> None:
    """Set NCCL's variables, which it reads once. `shared` says that some ranks of the job share a GPU."""
    if ip_address(address).is_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if shared:
        # NCCL refuses two ranks of one host on one GPU. As hosts of their own they talk over its network transport.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank-{rank}"


class NcclCommunicators:
    """See `Communicators`."""

    def __init__(self, generation: Generation, device: torch.device) -> None:
        self.generation, self.device = generation, device
        self._communicators: list[NcclCommunicator] = []
        self._calling = threading.Lock()
        gpu.cuda.empty_cache()  # NCCL allocates outside torch's cache, which may have taken all of the GPU.

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Hold off an abort, for calls into NCCL. Raises `Interrupted` if the generation is broken, or they fail."""
        with self._calling:
            self.generation.check()
            try:
                yield
            except nccl.NCCLError as error:
                self.generation.fail(f"NCCL failed: {error}")
                raise Interrupted from None

    def connect(self, name: str, ranks: Sequence[int], index: int, all_pairs: bool) -> "NcclCommunicator":
        if index == 0:
            with self.calling():
                unique_id = nccl.get_unique_id()
            self.generation.post(name, bytes(unique_id), ranks)
        shared_id = bytearray(self.generation.fetch(name))
        config = nccl.Config()
        config.blocking = 0
        with self.calling():
            communicator = NcclCommunicator(self, nccl.comm_init_rank_config(len(ranks), shared_id, index, config))
            self._communicators.append(communicator)
        communicator.wait_until_ready()
        self._warm_up(communicator, len(ranks), all_pairs)
        return communicator

    def synchronize(self) -> None:
        gpu.cuda.synchronize(self.device)

    def watch(self) -> bool:
        gpu.cuda.set_device(self.device)  # A thread's default is GPU 0, where a call would make a context.
        try:
            with self.calling():
                waiting = [communicator.is_waiting() for communicator in self._communicators]
        except Interrupted:
            return False
        return any(waiting)

    def abort(self) -> None:
        gpu.cuda.set_device(self.device)
        with self._calling:
            # An abort sets a flag that ends the communicator's kernels. It then waits for a launch in progress, and
            # for its memory to be freed; another communicator's stuck kernel holds up both. A group puts off the
            # freeing, and at most one launch is in progress, so in this order all flags are set before any wait.
            nccl.group_start()
            for communicator in sorted(self._communicators, key=lambda communicator: communicator.in_progress):
                nccl.comm_abort(communicator.handle)
            nccl.group_end()
        self.synchronize()
        for communicator in self._communicators:
            communicator.unawaited.clear()

    def _warm_up(self, communicator: "NcclCommunicator", size: int, all_pairs: bool) -> None:
        """NCCL makes connections and loads kernels at their first use. That should not be in a step."""
        one = torch.zeros(1, device=self.device)
        each = torch.zeros(size, 1, device=self.device)
        communicator.all_gather(each, one).wait()
        communicator.reduce_scatter(one, each).wait()
        communicator.all_reduce(one).wait()
        if all_pairs:
            communicator.all_to_all(torch.empty_like(each), each, [1] * size, [1] * size).wait()
        self.synchronize()  # No kernel may be waiting for a peer while the next communicator allocates.


class NcclCommunicator:
    """See `Communicator`. It has a stream of its own, so its kernels overlap with compute and with the others'."""

    def __init__(self, owner: NcclCommunicators, handle: Any) -> None:
        self._owner, self.handle = owner, handle
        self._stream = gpu.cuda.Stream(owner.device, priority=-1)
        self._last_event: Any = None
        self.in_progress = True
        """Whether NCCL's own thread may still be working on the last call."""
        self.unawaited: dict[NcclWork, Sequence[Tensor]] = {}
        """Keeps each operation's tensors from being reused until it has been waited for, or aborted."""

    def all_to_all(self, output: Tensor, values: Tensor, receive: list[int], send: list[int]) -> "NcclWork":
        def launch(handle: Any, stream: int) -> None:
            nccl.group_start()
            try:
                for call, tensor, rows in ((nccl.send, values, send), (nccl.recv, output, receive)):
                    for peer, address, size in _parts(tensor, rows):
                        call(address, size, _BYTE, peer, handle, stream)
            finally:
                nccl.group_end()

        return self._start(launch, output, values)

    def all_gather(self, output: Tensor, values: Tensor) -> "NcclWork":
        arguments = (values.data_ptr(), output.data_ptr(), values.nbytes, _BYTE)
        return self._start(lambda *where: nccl.all_gather(*arguments, *where), output, values)

    def reduce_scatter(self, output: Tensor, values: Tensor) -> "NcclWork":
        arguments = (values.data_ptr(), output.data_ptr(), output.numel(), _TYPES[values.dtype], _SUM)
        return self._start(lambda *where: nccl.reduce_scatter(*arguments, *where), output, values)

    def all_reduce(self, values: Tensor) -> "NcclWork":
        arguments = (values.data_ptr(), values.data_ptr(), values.numel(), _TYPES[values.dtype], _SUM)
        return self._start(lambda *where: nccl.all_reduce(*arguments, *where), values)

    def broadcast(self, values: Tensor, source: int) -> "NcclWork":
        arguments = (values.data_ptr(), values.data_ptr(), values.nbytes, _BYTE, source)
        return self._start(lambda *where: nccl.broadcast(*arguments, *where), values)

    def wait_until_ready(self) -> None:
        """Wait for the last call to be carried out, without holding off an abort."""
        began = time.monotonic()
        while self.in_progress:
            with self._owner.calling():
                self.in_progress = self._is_in_progress()
            if self.in_progress:
                time.sleep(0 if time.monotonic() - began < _SPIN_SECONDS else _SPIN_SECONDS)

    def is_waiting(self) -> bool:
        """Whether a call or a kernel has yet to end. Raises `NCCLError` after an asynchronous error."""
        return self._is_in_progress() or not (self._last_event is None or self._last_event.query())

    def current_stream(self) -> Any:
        return gpu.cuda.current_stream(self._owner.device)

    def _is_in_progress(self) -> bool:
        result = nccl.comm_get_async_error(self.handle)
        if result not in (nccl.Result.Success, nccl.Result.InProgress):
            raise nccl.NCCLError(result)
        return result == nccl.Result.InProgress

    def _start(self, launch: Callable[[Any, int], None], *tensors: Tensor) -> "NcclWork":
        work = NcclWork(self)
        self._stream.wait_stream(self.current_stream())
        with self._owner.calling():
            self.unawaited[work] = tensors
            self.in_progress = True
            launch(self.handle, self._stream.cuda_stream)
        # Only then is the kernel on the stream. It also keeps the launches of all communicators in one order.
        self.wait_until_ready()
        work.event = self._last_event = self._stream.record_event()
        return work


class NcclWork:
    """See `Work`."""

    event: Any

    def __init__(self, communicator: NcclCommunicator) -> None:
        self._communicator = communicator

    def done(self) -> bool:
        return bool(self.event.query())

    def wait(self) -> None:
        self._communicator.current_stream().wait_event(self.event)
        self._communicator.unawaited.pop(self, None)


def _parts(tensor: Tensor, rows: list[int]) -> Iterator[tuple[int, int, int]]:
    """The peer, address and bytes of each part of `tensor` that is not empty. Peer i has the next `rows[i]` rows."""
    row_bytes = tensor.shape[1:].numel() * tensor.element_size()
    for peer, (count, end) in enumerate(zip(rows, accumulate(rows), strict=True)):
        if count * row_bytes:
            yield peer, tensor.data_ptr() + (end - count) * row_bytes, count * row_bytes
