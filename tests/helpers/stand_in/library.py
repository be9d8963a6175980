"""NCCL's calls, with its rules. Each rule is numbered where it is carried out.

1. A call returns before its work is done. The user guide, "CUDA Stream Semantics".
2. A dead peer need raise nothing: the kernel spins until it is aborted. src/device/primitives.h, checkAbort.
3. A non-blocking communicator is not ready when its constructor returns, or when a launch does: a thread of NCCL's
   puts the kernel on the stream later. Using it meanwhile is an error. src/group.cc, ncclGroupEndInternal, and
   src/init.cc, ncclCommEnsureReady.
4. The first send to a peer connects to it, as does the first receive, and is in progress until the peer launches too.
   So does each algorithm of the collectives, unless NCCL_RUNTIME_CONNECT is 0. src/group.cc, groupLaunch, and
   src/enqueue.cc, `initAlgoChannels`. Here large collectives have another algorithm than small ones.
5. A blocking communicator waits inside the call, and no thread may be inside a call during an abort. The user guide,
   "Fault Tolerance". Here the abort blocks until that call returns, as it does in torch, whose NCCLComm::waitReady
   holds the mutex that NCCLComm::abort needs (NCCLUtils.cpp).
6. An aborted kernel skips its copies but still signals its peers, so outputs are junk at both ends.
   src/device/prims_simple.h, `workSize = ncclShmem.aborted ? 0 : sliceSize`.
7. An abort sets its flag first. It then joins the communicator's launching thread and frees its memory, and either
   can wait for another communicator's stuck kernel. In a group, only the freeing is put off until the group's end.
   The group is its thread's alone. src/init.cc, ncclCommAbort and commReclaim; src/group.cc, ncclGroupDepth.
8. An abort frees the communicator. src/init.cc, commCleanup.
9. One thread launches, in an order that all ranks share. The user guide, "Thread Safety" and "Using multiple NCCL
   communicators concurrently". `record.check` looks at the order once the job has ended. The guide also wants
   NCCL_LAUNCH_ORDER_IMPLICIT; here, as without it, kernels on different streams run side by side.
10. A network error shows only in ncclCommGetAsyncError, and its kernels never end. The user guide, "Asynchronous errors
    and error handling".
11. Two ranks with the same host id may not share a GPU. src/init.cc, "Duplicate GPU detected", and src/misc/utils.cc,
    NCCL_HOSTID.
12. Communicators and connections allocate outside torch's cache. src/include/alloc.h. Here there is room for one only
    if that cache was emptied after the last vote or abort.
13. A call into CUDA can block behind a stuck kernel, so the thread that aborts must make none before that. torch's
    ProcessGroupNCCL.cpp, finishedGPUExecutionInternal. See `streams`.
"""

import asyncio
import ctypes
import functools
import os
import random
import threading
import time
from collections import Counter

from nccl.bindings import nccl
from nccl.bindings.nccl import Result

from stand_in import kernels
from stand_in.kernels import DTYPES, Kernel
from stand_in.network import Network
from stand_in.record import got_junk, launched, violate

FUNCTIONS = (
    *("get_version", "get_unique_id", "comm_init_rank_config"),
    *("comm_get_async_error", "comm_abort", "group_start", "group_end"),
    *("send", "recv", "all_gather", "reduce_scatter", "all_reduce", "broadcast"),
)
JUNK = "STAND_IN_JUNK"
_ABORTED = "aborted"
_SMALL_BYTES = 1024


class NCCLError(Exception):
    """The real one asks the library for its text."""

    def __init__(self, status):
        super().__init__(status)
        self.status = status


class Communicator:
    """Its coroutines run on the network's thread."""

    def __init__(self, library, name, size, rank, blocking):
        self.name, self.size, self.rank, self.blocking = name, size, rank, blocking
        self._library, self._network = library, library.network
        self.result = Result.Success
        self.flagged = self.freed = False
        self.callers = 0
        self.job = None
        """What NCCL's own thread is doing, and what follows when it is done."""
        self.polled = False
        self.connected = set()
        self.queue = {}
        """The kernels that have not ended, with the key of the message for each of their peers."""
        self.streams = set()
        self._launches = Counter()
        self._pids = None
        self._turn = asyncio.Lock()
        self._flag = asyncio.Event()

    async def initialise(self, root, card):
        network, host = self._network, os.environ.get("NCCL_HOSTID")
        network.send(root, (self.name, "hello", self.rank), (os.getpid(), host, card))
        if root == os.getpid():
            table = [await network.expect((self.name, "hello", rank)) for rank in range(self.size)]
            for pid, *_ in table:
                network.send(pid, (self.name, "table"), table)
        table = await network.expect((self.name, "table"))
        self._pids = [pid for pid, *_ in table]
        if len({tuple(place) for _, *place in table}) < self.size:  # Rule 11.
            self.result = Result.InvalidUsage

    def links(self, kernel):
        """The connections that `kernel` needs, each a peer and a name that both ends use."""
        if kernel.kind == "send":
            links = {(peer, f"from {self.rank}") for peer, places in kernel.sends.items() if places}
            links |= {(peer, f"from {peer}") for peer, places in kernel.receives.items() if places}
        elif os.environ.get("NCCL_RUNTIME_CONNECT") == "0":
            links = set()
        else:
            large = any(size > _SMALL_BYTES for places in kernel.receives.values() for _, size in places)
            links = {(peer, "ring" if large else "tree") for peer in kernel.peers}
        return {(peer, name) for peer, name in links if peer != self.rank}

    async def connect(self, links):  # Rule 4.
        for peer, kind in links:
            self._network.send(self._pids[peer], (self.name, "connect", self.rank, kind), None)
        for peer, kind in links:
            await self._network.expect((self.name, "connect", peer, kind))
        self.connected |= links

    def number(self, kernel):
        """Record the launch. Returns its number among those with each peer."""
        self._launches.update(kernel.peers)
        numbers = {peer: self._launches[peer] for peer in kernel.peers}
        launched(f"{self.name}:{min(p, self.rank)}-{max(p, self.rank)}:{n}" for p, n in numbers.items())
        return numbers

    async def run(self, kernel):
        async with self._turn:
            numbers = self.queue[kernel]
            parts = await self._exchange(kernel, numbers)
            if parts is None:  # Rule 6.
                for peer, number in numbers.items():
                    self._network.send(self._pids[peer], (self.name, _ABORTED, self.rank, number), None)
                if not self.flagged:
                    got_junk()
                kernel.end_with_junk(self._library.junk())
            else:
                kernel.end(parts)
            del self.queue[kernel]

    async def _exchange(self, kernel, numbers):
        """What each peer sent, or None if one of them or this rank has aborted."""
        network = self._network
        if self.result == Result.RemoteError:  # Rule 10.
            await self._flag.wait()
        if self._flag.is_set():
            return None
        for peer, number in numbers.items():
            network.send(self._pids[peer], (self.name, "data", self.rank, number), (kernel.kind, kernel.read(peer)))
        keys = [[(self.name, what, peer, number) for peer, number in numbers.items()] for what in ("data", _ABORTED)]
        arrived = asyncio.gather(*map(network.expect, keys[0]))
        flag = asyncio.ensure_future(self._flag.wait())
        await asyncio.wait([arrived, flag, *map(network.expect, keys[1])], return_when="FIRST_COMPLETED")  # Rule 2.
        flag.cancel()
        for key in (*keys[0], *keys[1]):
            network.discard(key)
        return dict(zip(numbers, arrived.result(), strict=True)) if arrived.done() else None

    def may_be_stuck(self):
        # A kernel stays in the queue for a moment after it has woken those who wait for it.
        return not self.flagged and any(not kernel.ended.is_set() for kernel in list(self.queue))

    def set_flag(self):
        self.flagged = True
        self._network.loop.call_soon_threadsafe(self._flag.set)


def _call(function):
    """Book the thread as inside a call on its communicator."""

    @functools.wraps(function)
    def call(library, *arguments):
        communicator = next(argument for argument in arguments if isinstance(argument, Communicator))
        if communicator.freed:  # Rule 8.
            violate(f"{function.__name__} was called on an aborted communicator")
            raise nccl.NCCLError(Result.InvalidArgument)
        communicator.callers += 1
        try:
            return function(library, *arguments)
        finally:
            communicator.callers -= 1

    return call


class Library:
    def __init__(self, cuda):
        self.cuda, self.network = cuda, Network()
        self.communicators = []
        cuda.may_be_stuck = lambda: any(other.may_be_stuck() for other in list(self.communicators))
        self.kinds = Counter()
        """The launches so far."""
        self._group = threading.local()
        self._launcher = None
        self._random = random.Random(os.getpid())

    def junk(self):
        """The kind that the environment names, or else any."""
        return kernels.JUNK[os.environ.get(JUNK) or self._random.choice(list(kernels.JUNK))]

    def get_version(self):
        return 22809

    def get_unique_id(self):
        return nccl.UniqueId.from_buffer(bytearray(os.getpid().to_bytes(8) + os.urandom(120)))

    def comm_init_rank_config(self, size, unique_id, rank, config):
        self._allocate()
        unique_id = bytes(unique_id)
        communicator = Communicator(self, unique_id[8:14].hex(), size, rank, blocking=config.blocking != 0)
        self.communicators.append(communicator)
        initialising = self.network.start(communicator.initialise(int.from_bytes(unique_id[:8]), self.cuda.card))
        self._begin(communicator, initialising, lambda: None)
        return communicator

    @_call
    def comm_get_async_error(self, communicator):
        if communicator.job is not None:
            future, then = communicator.job
            if not communicator.polled or not (future is None or future.done()):  # Rule 3.
                communicator.polled = True
                return Result.InProgress
            communicator.job = None
            then()
        return communicator.result

    @_call
    def _begin(self, communicator, future, then):
        communicator.job, communicator.polled = (future, then), False
        while communicator.blocking and self.comm_get_async_error(communicator) == Result.InProgress:  # Rule 5.
            time.sleep(0.001)

    def comm_abort(self, communicator):
        if communicator.freed:
            return violate("a communicator was aborted twice")
        while communicator.callers:  # Rule 5.
            time.sleep(0.001)
        communicator.set_flag()
        if communicator.job is not None:  # Rule 7.
            self._wait_for_kernels()
        if getattr(self._group, "depth", 0):
            self._group.aborted.append(communicator)
        else:
            self._free(communicator)

    def _allocate(self):
        if self.cuda.cached:  # Rule 12.
            violate("NCCL had to allocate while torch's cache held the GPU's memory")

    def _wait_for_kernels(self):
        while any(other.queue for other in self.communicators):
            time.sleep(0.001)

    def _free(self, communicator):
        self._wait_for_kernels()  # Rule 7.
        for stream in communicator.streams:
            stream.synchronize()
            self.cuda.streams.pop(stream.cuda_stream, None)
        if communicator.job is not None and communicator.job[0] is not None:
            communicator.job[0].cancel()
        self.network.loop.call_soon_threadsafe(self.network.forget, communicator.name)
        self.communicators.remove(communicator)
        communicator.freed = self.cuda.cached = True

    def group_start(self):
        if not getattr(self._group, "depth", 0):
            self._group.depth, self._group.aborted, self._group.kernels = 0, [], {}
        self._group.depth += 1

    def group_end(self):
        self._group.depth -= 1
        if not self._group.depth:
            for (communicator, stream), kernel in self._group.kernels.items():
                self._launch(communicator, kernel, stream)
            for communicator in self._group.aborted:
                self._free(communicator)
            self._group.aborted, self._group.kernels = [], {}

    @_call
    def send(self, address, count, datatype, peer, communicator, stream):
        self._grouped(communicator, stream).sends[peer].append((address, count * DTYPES[datatype].itemsize))

    @_call
    def recv(self, address, count, datatype, peer, communicator, stream):
        self._grouped(communicator, stream).receives[peer].append((address, count * DTYPES[datatype].itemsize))

    def _grouped(self, communicator, stream):
        assert self._group.depth, "the stand-in takes sends and receives only in a group"
        return self._group.kernels.setdefault((communicator, stream), Kernel("send"))

    @_call
    def all_gather(self, source, target, count, datatype, communicator, stream):
        kernel, size = Kernel("all_gather"), count * DTYPES[datatype].itemsize
        for peer in range(communicator.size):
            kernel.sends[peer].append((source, size))
            kernel.receives[peer].append((target + peer * size, size))
        self._launch(communicator, kernel, stream)

    @_call
    def reduce_scatter(self, source, target, count, datatype, operation, communicator, stream):
        self._reduce("reduce_scatter", source, target, count, datatype, operation, communicator, stream)

    @_call
    def all_reduce(self, source, target, count, datatype, operation, communicator, stream):
        self._reduce("all_reduce", source, target, count, datatype, operation, communicator, stream)

    def _reduce(self, kind, source, target, count, datatype, operation, communicator, stream):
        assert operation == nccl.RedOp.Sum
        kernel, size = Kernel(kind, DTYPES[datatype]), count * DTYPES[datatype].itemsize
        for peer in range(communicator.size):
            kernel.sends[peer].append((source + peer * size * (kind == "reduce_scatter"), size))
            kernel.receives[peer].append((target, size))
        self._launch(communicator, kernel, stream)

    @_call
    def broadcast(self, source, target, count, datatype, root, communicator, stream):
        kernel, size = Kernel("broadcast"), count * DTYPES[datatype].itemsize
        for peer in range(communicator.size):
            kernel.sends[peer] += [(source, size)] * (communicator.rank == root)
        kernel.receives[root].append((target, size))
        self._launch(communicator, kernel, stream)

    def _launch(self, communicator, kernel, handle):
        stream = self.cuda.streams[handle]
        self._launcher = self._launcher or threading.current_thread()
        if self._launcher is not threading.current_thread():  # Rule 9.
            violate(f"both {self._launcher.name} and {threading.current_thread().name} launched")
        if communicator.job is not None:  # Rule 3.
            violate("a communicator was used before it was ready")
            raise nccl.NCCLError(Result.InvalidArgument)
        if not stream.caught_up:  # Rule 1.
            violate("a kernel did not wait for the stream that computes its input")
        if not any(size for places in (*kernel.sends.values(), *kernel.receives.values()) for _, size in places):
            return  # src/enqueue.cc, taskAppend: "Empty collectives can be discarded."
        stream.caught_up = self.cuda.synchronized = False
        self.kinds[kernel.kind] += 1
        numbers = communicator.number(kernel)
        _spoil_outputs(kernel, stream)

        def enqueue():
            stream.kernels.append(kernel)
            communicator.streams.add(stream)
            communicator.queue[kernel] = numbers
            self.network.start(communicator.run(kernel))

        missing = communicator.links(kernel) - communicator.connected
        if missing:
            self._allocate()
        self._begin(communicator, self.network.start(communicator.connect(missing)) if missing else None, enqueue)


def _spoil_outputs(kernel, stream):
    """Rule 1: whoever reads an output before waiting for it finds NaN.

    One that is also an input has to stay. So does the input of a kernel that is before it on its stream.
    """
    inputs = {address for places in kernel.sends.values() for address, _ in places}
    earlier = [each for each in list(stream.kernels) if not each.ended.is_set()]
    unread = [place for each in earlier for places in each.sends.values() for place in places]
    for address, size in {place for places in kernel.receives.values() for place in places}:
        if address not in inputs and not any(address - length < start < address + size for start, length in unread):
            ctypes.memset(address, 0xFF, size)
