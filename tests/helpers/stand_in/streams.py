"""The part of `torch.cuda` that the product uses around NCCL. The CPU's own work is the current stream."""

import contextlib
import threading
from types import SimpleNamespace

from stand_in.record import violate


def _forbid_other_threads(call):
    if threading.current_thread() is not threading.main_thread():
        violate(f"{threading.current_thread().name} called {call}, which can block behind a stuck kernel")


class Event:
    def __init__(self, kernels):
        self._kernels = kernels

    def query(self):
        _forbid_other_threads("Event.query")
        return all(kernel.ended.is_set() for kernel in self._kernels)

    def synchronize(self):
        """As with cudaEventSynchronize, nothing but the kernels' end frees the caller."""
        for kernel in self._kernels:
            kernel.ended.wait()
            kernel.deliver()


class Stream:
    def __init__(self):
        self.cuda_stream = id(self)
        self.kernels = []
        self.caught_up = False
        """Whether it has waited for the current stream since its last kernel."""

    def wait_stream(self, other):
        self.caught_up = True

    def wait_event(self, event):
        event.synchronize()

    def synchronize(self):
        Event(list(self.kernels)).synchronize()

    def record_event(self):
        self.kernels = [kernel for kernel in self.kernels if not kernel.delivered]
        return Event(list(self.kernels))


class Cuda:
    def __init__(self, cards):
        self._cards = cards
        self._current = Stream()
        self.streams = {}
        self.card = None
        self.synchronized = True
        """Whether the host has waited for all kernels."""
        self.cached = False
        """Whether torch's allocator holds memory that it does not use."""
        self.may_be_stuck = lambda: False

    def is_available(self):
        return bool(self._cards())

    def init(self):
        pass

    def device_count(self):
        return len(self._cards())

    def get_device_properties(self, index):
        return SimpleNamespace(uuid=self._cards()[index])

    def device(self, device):
        return contextlib.nullcontext()

    def set_device(self, index):
        if self.may_be_stuck():
            _forbid_other_threads("set_device")
        # The stand-in's devices are all the CPU, which has no index.
        if isinstance(index, int):
            self.card = self._cards()[index]

    def current_stream(self, device=None):
        return self._current

    def Stream(self, device=None, priority=0):
        stream = Stream()
        self.streams[stream.cuda_stream] = stream
        return stream

    def synchronize(self, device=None):
        for stream in list(self.streams.values()):
            stream.synchronize()
        self.synchronized = True

    def empty_cache(self):
        self.cached = False
