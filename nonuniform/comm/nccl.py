"""Communicators over NCCL's own calls, through NVIDIA's nccl4py.

torch's process group is not used: it waits for a communicator while holding the lock that an abort needs, and its
watchdog ends the process after a network error. Here every communicator is non-blocking, so that no call waits for
a peer, and one lock keeps calls and aborts apart.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from typing import Any

import torch
from nccl.bindings import nccl
from torch import Tensor

from nonuniform.comm import gpu
from nonuniform.comm.communicator import Communicator, Generation, Guard, Parts
from nonuniform.errors import InputError, Interrupted

_LEAST_VERSION = 22700
_SPIN_SECONDS = 0.002
"""A launch takes microseconds unless it has to connect. After this long, the wait for it sleeps between looks."""
_BACKGROUND_BLOCKS = 16
"""The most thread blocks of a kernel that runs behind the step. Several such communicators can be at work
beside those for tokens, and their kernels must all fit on the GPU: one that waits for room may hold up a peer's."""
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


def configure(rank: int, on_loopback: bool, shared: bool) -> None:
    """Set NCCL's variables, which it reads once.

    `on_loopback` says that the whole job is on this host's loopback, and `shared` that some ranks share a GPU.
    """
    # Otherwise each algorithm allocates its buffers at its first use, when activations may have filled the GPU.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    if on_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if shared:
        # NCCL refuses two ranks of one host on one GPU. As hosts of their own they talk over its network transport.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank-{rank}"


class NcclCommunicators:
    """See `Communicators`."""

    leaves_junk = True

    def __init__(self, generation: Generation, device: torch.device) -> None:
        self.generation, self.device = generation, device
        self._communicators: list[NcclCommunicator] = []
        self._calling = threading.Lock()
        self._probe = threading.Thread()
        self._launches = self._probed = 0

    @contextmanager
    def calling(self, guard: Guard) -> Iterator[None]:
        """Hold off an abort, for calls into NCCL. Raises `Interrupted` if `guard` is broken, or they fail."""
        with self._calling:
            guard.check()
            try:
                yield
            except nccl.NCCLError as error:
                guard.fail(f"NCCL failed: {error}")
                if error.status == nccl.Result.UnhandledCudaError:  # The others may come from a peer.
                    self.generation.give_up(f"its device failed: {error}")
                raise Interrupted from None

    def connect(self, name: str, ranks: Sequence[int], index: int, for_tokens: bool) -> "NcclCommunicator":
        if index == 0:
            with self.calling(self.generation):
                unique_id = nccl.get_unique_id()
            self.generation.post(name, bytes(unique_id), ranks)
        shared_id = bytearray(self.generation.fetch(name))
        config = nccl.Config()
        config.blocking = 0
        if not for_tokens:
            config.max_ctas = _BACKGROUND_BLOCKS
        _make_room()
        with self.calling(self.generation), gpu.cuda.device(self.device):
            communicator = NcclCommunicator(self, nccl.comm_init_rank_config(len(ranks), shared_id, index, config))
            self._communicators.append(communicator)
        communicator.wait_until_ready()
        self._warm_up(communicator, len(ranks), for_tokens)
        return communicator

    def adopt(self, communicator: Communicator) -> None:
        assert isinstance(communicator, NcclCommunicator)
        communicator.owner, communicator.guard = self, self.generation
        self._communicators.append(communicator)

    def synchronize(self) -> None:
        gpu.cuda.synchronize(self.device)

    def watch(self) -> bool:
        # No call into CUDA: even a query can block, with the interpreter's lock, behind a thread that frees memory.
        try:
            with self.calling(self.generation):
                in_progress = [communicator.is_in_progress() for communicator in self._communicators]
        except Interrupted:
            return False
        if any(in_progress) or self._probe.is_alive():
            return True
        before, self._launches = self._launches, sum(communicator.launches for communicator in self._communicators)
        if self._probed < self._launches == before:  # The host has stopped launching. Is its device behind?
            self._probed = self._launches
            self._probe = threading.Thread(target=self._wait_for_streams, name="nonuniform.probe", daemon=True)
            self._probe.start()
        return False

    def abort(self, keep: Collection[Communicator] = ()) -> None:
        with self._calling:
            # An abort sets a flag that ends the communicator's kernels. It then waits for a launch in progress, and
            # for its memory to be freed; another communicator's stuck kernel holds up both. A group puts off the
            # freeing, and at most one launch is in progress, so in this order all flags are set before any wait.
            nccl.group_start()
            for communicator in sorted(self._communicators, key=lambda communicator: communicator.in_progress):
                if communicator not in keep:
                    nccl.comm_abort(communicator.handle)
            gpu.cuda.set_device(self.device)  # A thread's default is GPU 0, where NCCL would make a context.
            nccl.group_end()
        self.synchronize()
        for communicator in self._communicators:
            communicator.unawaited.clear()
        self._communicators = [communicator for communicator in self._communicators if communicator in keep]

    def _wait_for_streams(self) -> None:
        with suppress(RuntimeError):  # The training thread meets a device's error too, and reports it.
            for communicator in list(self._communicators):
                communicator.stream.synchronize()

    def _warm_up(self, communicator: "NcclCommunicator", size: int, for_tokens: bool) -> None:
        """NCCL connects pairs of ranks, and CUDA loads kernels, at their first use. That should not be in a step."""
        one = torch.zeros(1, device=self.device)
        each = torch.zeros(size, 1, device=self.device)
        communicator.all_gather(each, one).wait()
        communicator.reduce_scatter(one, each).wait()
        communicator.all_reduce(one).wait()
        if for_tokens:
            communicator.all_to_all(torch.empty_like(each), each, [1] * size, [1] * size).wait()
        self.synchronize()  # No kernel may be waiting for a peer while the next communicator allocates.


class NcclCommunicator:
    """See `Communicator`. It has a stream of its own, so its kernels overlap with compute and with the others'."""

    def __init__(self, owner: NcclCommunicators, handle: Any) -> None:
        self.owner, self.handle = owner, handle
        self.guard: Guard = owner.generation
        self.stream = gpu.cuda.Stream(owner.device, priority=-1)
        self.launches = 0
        self._connected: set[tuple[Callable[..., None], int]] = set()
        """NCCL connects to a peer at the first send to it, and again at the first receive."""
        self.in_progress = True
        """Whether NCCL's own thread may still be working on the last call."""
        self.unawaited: dict[NcclWork, Sequence[Tensor]] = {}
        """Keeps each operation's tensors from being reused until it has been waited for, or aborted."""

    def all_to_all(self, output: Tensor, values: Tensor, receive: list[int], send: list[int]) -> "NcclWork":
        calls = [(nccl.send, *part) for part in _parts(values, send)]
        calls += [(nccl.recv, *part) for part in _parts(output, receive)]
        return self._send_and_receive(calls, output, values)

    def exchange(self, sends: Parts, receives: Parts) -> "NcclWork":
        calls = [(nccl.send, peer, tensor.data_ptr(), tensor.nbytes) for peer, tensor in sends]
        calls += [(nccl.recv, peer, tensor.data_ptr(), tensor.nbytes) for peer, tensor in receives]
        return self._send_and_receive(calls, *(tensor for _, tensor in (*sends, *receives)))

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

    def is_idle(self, seconds: float) -> bool:
        # A thread of its own makes the call into CUDA, which may block until the abort.
        drained = threading.Event()

        def drain() -> None:
            with suppress(RuntimeError):
                self.stream.synchronize()
                drained.set()

        threading.Thread(target=drain, name="nonuniform.probe", daemon=True).start()
        try:
            return drained.wait(seconds) and not self.in_progress and not self.is_in_progress()
        except nccl.NCCLError:
            return False

    def wait_until_ready(self) -> None:
        """Wait for the last call to be carried out, without holding off an abort."""
        began = time.monotonic()
        while self.in_progress:
            with self.owner.calling(self.guard):
                self.in_progress = self.is_in_progress()
            if self.in_progress:
                time.sleep(0 if time.monotonic() - began < _SPIN_SECONDS else _SPIN_SECONDS)

    def current_stream(self) -> Any:
        return gpu.cuda.current_stream(self.owner.device)

    def is_in_progress(self) -> bool:
        """Raises `NCCLError` after an asynchronous error. It makes no call into CUDA."""
        result = nccl.comm_get_async_error(self.handle)
        if result not in (nccl.Result.Success, nccl.Result.InProgress):
            raise nccl.NCCLError(result)
        return result == nccl.Result.InProgress

    def _send_and_receive(
        self, calls: Sequence[tuple[Callable[..., None], int, int, int]], *held: Tensor
    ) -> "NcclWork":
        """Each of `calls` is NCCL's send or receive, a peer, an address and a number of bytes."""
        if new := {(call, peer) for call, peer, _, _ in calls} - self._connected:
            self._connected |= new
            _make_room()

        def launch(handle: Any, stream: int) -> None:
            nccl.group_start()
            try:
                for call, peer, address, size in calls:
                    call(address, size, _BYTE, peer, handle, stream)
            finally:
                nccl.group_end()

        return self._start(launch, *held)

    def _start(self, launch: Callable[[Any, int], None], *tensors: Tensor) -> "NcclWork":
        work = NcclWork(self)
        self.stream.wait_stream(self.current_stream())
        with self.owner.calling(self.guard):
            self.unawaited[work] = tensors
            self.in_progress = True
            self.launches += 1
            launch(self.handle, self.stream.cuda_stream)
        # Only then is the kernel on the stream. It also keeps the launches of all communicators in one order.
        self.wait_until_ready()
        work.event = self.stream.record_event()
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


def _make_room() -> None:
    """NCCL allocates outside torch's cache, which may have taken all of the GPU."""
    gpu.cuda.empty_cache()


def _parts(tensor: Tensor, rows: list[int]) -> Iterator[tuple[int, int, int]]:
    """The peer, address and bytes of each part of `tensor` that is not empty. Peer i has the next `rows[i]` rows."""
    row_bytes = tensor.shape[1:].numel() * tensor.element_size()
    for peer, (count, end) in enumerate(zip(rows, accumulate(rows), strict=True)):
        if count * row_bytes:
            yield peer, tensor.data_ptr() + (end - count) * row_bytes, count * row_bytes
