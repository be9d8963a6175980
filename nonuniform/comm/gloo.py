"""Communicators over torch's gloo."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from nonuniform import torch_private
from nonuniform.comm.communicator import POLL_SECONDS, Communicator, Generation, Guard, Parts
from nonuniform.errors import Interrupted

_POLL = timedelta(seconds=POLL_SECONDS)
_TAGS = 1 << 30
_ONE_ROUND_BYTES = 1 << 20
"""Below this, a ring's many rounds cost more than sending everything to everyone."""


class GlooCommunicators:
    """See `Communicators`.

    `address` is where peers can reach this host. `patience` is the timeout of a collective: only that frees a gloo
    thread whose connection closed in the middle of a message.
    """

    leaves_junk = False

    def __init__(self, generation: Generation, address: str, connect_seconds: float, patience: float) -> None:
        self._generation = generation
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        self._where = {"interface": interface} if interface else {"hostname": address}
        self._connect_timeout = timedelta(seconds=connect_seconds)
        self._patience = timedelta(seconds=patience)
        self._communicators: list[GlooCommunicator] = []
        self._changing = threading.Lock()

    def connect(self, name: str, ranks: Sequence[int], index: int, for_tokens: bool) -> "GlooCommunicator":
        generation = self._generation
        connected: Future[GlooCommunicator] = Future()

        def construct() -> None:
            mailbox = _Mailbox(generation, f"{name}/", ranks)
            try:
                group = torch_private.gloo_group(mailbox, index, len(ranks), self._where, self._connect_timeout)
            except Exception as error:
                return generation.fail(f"could not connect the ranks: {error}")
            with self._changing:
                if not generation.broken.is_set():
                    self._communicators.append(GlooCommunicator(group, mailbox, generation, self._patience))
                    connected.set_result(self._communicators[-1])

        # The constructor blocks on a dead peer, and nothing can interrupt it.
        threading.Thread(target=construct, name="nonuniform.connect", daemon=True).start()
        while not wait([connected], POLL_SECONDS).done:
            generation.check()
        return connected.result()

    def adopt(self, communicator: Communicator) -> None:
        assert isinstance(communicator, GlooCommunicator)
        communicator.guard = self._generation
        self._communicators.append(communicator)

    def synchronize(self) -> None:
        """A wait already blocks the host."""

    def watch(self) -> bool:
        """A wait raises gloo's errors, and the meter knows of it."""
        return False

    def abort(self, keep: Collection[Communicator] = ()) -> None:
        """In the background, since closing is slow and an operation in flight writes only to the tensors it holds."""
        with self._changing:
            for communicator in self._communicators:
                communicator.unawaited.clear()
                if communicator not in keep:  # Side by side, since one may have to wait out its timeout.
                    threading.Thread(target=communicator.close, name="nonuniform.teardown", daemon=True).start()
            self._communicators = [communicator for communicator in self._communicators if communicator in keep]


class GlooCommunicator:
    """See `Communicator`. Only this object keeps the process group, so that one thread decides its end."""

    def __init__(self, group: Any, mailbox: dist.Store, guard: Guard, patience: timedelta) -> None:
        self._group, self.guard, self._patience = group, guard, patience
        self._mailbox = mailbox  # The group does not keep its Python half alive.
        self._index, self._size = group.rank(), group.size()
        self._calling = threading.Lock()
        self._messages: Counter[tuple[str, int]] = Counter()
        """How many have been sent to each peer, and received from it. The count is the next one's tag."""
        self.unawaited: set[GlooWork] = set()
        self._waiters = _Waiters()

    def is_idle(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        works = list(self.unawaited)
        while not all(work.done() for work in works):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return not any(work.has_failed() for work in works)

    def exchange(self, sends: Parts, receives: Parts) -> "GlooWork":
        # Unlike its collectives, gloo's send and receive take only host memory.
        outgoing = [(peer, tensor.cpu()) for peer, tensor in sends]
        incoming = [(peer, each if each.is_cpu else torch.empty_like(each, device="cpu")) for peer, each in receives]

        def copy_to_device() -> None:
            for (_, tensor), (_, on_host) in zip(receives, incoming, strict=True):
                if on_host is not tensor:
                    tensor.copy_(on_host)

        works = []
        with self._calling:
            self.guard.check()
            try:
                for method, parts in (("recv", incoming), ("send", outgoing)):
                    for peer, tensor in parts:
                        self._messages[method, peer] += 1
                        tag = 1 + self._messages[method, peer] % _TAGS
                        works.append(getattr(self._group, method)([tensor], peer, tag))
            except RuntimeError as error:
                _interrupt(self.guard, error)
            messages = _Messages(works, self._patience, self._waiters)
        return GlooWork(messages, self.guard, self.unawaited).then(copy_to_device)

    def all_to_all(self, output: Tensor, values: Tensor, receive: list[int], send: list[int]) -> "GlooWork":
        return self._start("alltoall_base", dist.AllToAllOptions(), output, values, receive, send)

    def all_gather(self, output: Tensor, values: Tensor) -> "GlooWork":
        if values.nbytes <= _ONE_ROUND_BYTES:
            return self.all_to_all(output, values.expand_as(output).contiguous(), [], [])
        options = torch_private.all_gather_options()
        return self._start(torch_private.ALL_GATHER_SINGLE, options, output.view(-1), values.view(-1))

    def reduce_scatter(self, output: Tensor, values: Tensor) -> "GlooWork":
        # gloo's own is an all-reduce, which sends twice as much.
        parts = torch.empty_like(values)
        return self.all_to_all(parts, values, [], []).then(lambda: torch.sum(parts, 0, out=output))

    def all_reduce(self, values: Tensor) -> "GlooWork":
        if values.nbytes * self._size <= _ONE_ROUND_BYTES:
            parts = values.new_empty(self._size, *values.shape)
            return self.all_gather(parts, values).then(lambda: torch.sum(parts, 0, out=values))
        return self._start("allreduce", dist.AllreduceOptions(), [values])

    def broadcast(self, values: Tensor, source: int) -> "GlooWork":
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._start("broadcast", options, [values])

    def close(self) -> None:
        """Call it once nothing more will be started. It blocks until gloo's threads have ended."""
        with self._calling:
            group, self._group = self._group, None
        self._waiters.close()
        # gloo's own abort does nothing, but a receive that times out closes the connections.
        for peer in set(range(self._size)) - {self._index}:
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))

    def _start(self, method: str, options: Any, *arguments: Any) -> "GlooWork":
        options.timeout = self._patience
        with self._calling:
            self.guard.check()
            try:
                return GlooWork(getattr(self._group, method)(*arguments, options), self.guard, self.unawaited)
            except RuntimeError as error:
                _interrupt(self.guard, error)


class _Waiters:
    """Threads for calls that block. They are used again, since starting one takes longer than a small message."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle: list[None] = []
        """An entry for each thread that has no call. A list's `append` and `pop` need no lock."""

    def start(self, call: Callable[[], None]) -> None:
        """Run `call` at once. Only one thread may ask, and not after `close`."""
        self._calls.put(call)
        if self._idle:
            self._idle.pop()
        else:
            threading.Thread(target=self._serve, name="nonuniform.wait", daemon=True).start()

    def close(self) -> None:
        """Let each thread end after its call."""
        self._calls.put(None)

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            call()
            del call  # It holds the tensors.
            self._idle.append(None)
        self._calls.put(None)


class _Messages:
    """Sends and receives, as one piece of gloo's work.

    A thread waits for them, since they cannot be polled: a wait that times out closes the connections.
    """

    def __init__(self, works: list[Any], patience: timedelta, waiters: _Waiters) -> None:
        self._ended = threading.Event()
        self._error: str | None = None
        waiters.start(partial(self._wait_for, works, patience))

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def wait(self, timeout: timedelta | None = None) -> bool:
        ended = self._ended.wait(None if timeout is None else timeout.total_seconds())
        if self._error is not None:
            raise RuntimeError(self._error)
        return ended

    def _wait_for(self, works: list[Any], patience: timedelta) -> None:
        while works:
            try:
                works.pop(0).wait(patience)
            except RuntimeError as error:
                self._error = str(error)
                self._ended.set()
        self._ended.set()


class GlooWork:
    """See `Work`."""

    def __init__(self, work: Any, guard: Guard, unawaited: set["GlooWork"]) -> None:
        self._work, self._guard, self._unawaited = work, guard, unawaited
        unawaited.add(self)
        self._afterwards: Callable[[], object] = lambda: None

    def then(self, afterwards: Callable[[], object]) -> "GlooWork":
        """Have `wait` end with `afterwards`."""
        self._afterwards = afterwards
        return self

    def done(self) -> bool:
        return bool(self._work.is_completed())

    def wait(self) -> None:
        while not self._ends_soon():
            self._guard.check()
        self._unawaited.discard(self)
        self._afterwards()

    def has_failed(self) -> bool:
        """Call it once it is done."""
        try:
            return not self._work.wait()
        except RuntimeError:
            return True

    def _ends_soon(self) -> bool:
        with contextlib.suppress(RuntimeError):  # A timeout and a failure look alike.
            return bool(self._work.wait(_POLL))
        try:
            return self.done() and bool(self._work.wait())
        except RuntimeError as error:
            _interrupt(self._guard, error)


def _interrupt(guard: Guard, error: RuntimeError) -> NoReturn:
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
        raise error
    guard.fail(str(error))
    raise Interrupted from None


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
