"""What NCCL's calls do to memory. Like the real ones, they know their buffers only by address."""

import ctypes
import random
import threading
from collections import defaultdict

import torch
from nccl.bindings.nccl import DataType

from stand_in.record import violate

DTYPES = {
    DataType.Int8: torch.int8,
    DataType.Uint8: torch.uint8,
    DataType.Int32: torch.int32,
    DataType.Int64: torch.int64,
    DataType.Float16: torch.float16,
    DataType.Bfloat16: torch.bfloat16,
    DataType.Float32: torch.float32,
    DataType.Float64: torch.float64,
}


class Kernel:
    """One launch. It sends `sends[peer]` and gets `receives[peer]`, each a list of (address, size).

    With `summed`, a dtype, all that it receives is added up into the one place that `receives` names.
    """

    def __init__(self, kind, summed=None):
        self.kind, self.summed = kind, summed
        self.sends, self.receives = defaultdict(list), defaultdict(list)
        self.ended = threading.Event()
        self.delivered = False
        self._writes = []
        self._delivering = threading.Lock()

    @property
    def peers(self):
        return sorted({*self.sends, *self.receives})

    def read(self, peer):
        return [ctypes.string_at(address, size) for address, size in self.sends.get(peer, ())]

    def end(self, parts):
        """`parts` has what each peer sent."""
        for peer in self.peers:
            kind, sent = parts[peer]
            if kind != self.kind or [len(data) for data in sent] != [size for _, size in self.receives[peer]]:
                violate(f"its {self.kind} met a {kind} of other sizes")
                return self.end_with_junk(ones)
        if self.summed is None:
            places = (place for peer in self.peers for place in self.receives[peer])
            self._writes = list(zip(places, (data for peer in self.peers for data in parts[peer][1]), strict=True))
        else:
            terms = [torch.frombuffer(bytearray(parts[peer][1][0]), dtype=self.summed) for peer in self.peers]
            self._writes = [(self.receives[0][0], sum(terms[1:], terms[0]).view(torch.uint8).numpy().tobytes())]
        for (_, size), data in self._writes:
            _stale[size] = data
        self.ended.set()

    def end_with_junk(self, junk):
        self._writes = [(place, junk(place[1])) for places in self.receives.values() for place in places]
        self.ended.set()

    def deliver(self):
        """Write the outputs. This is put off until someone waits, so that reading too early never works."""
        with self._delivering:
            for (address, size), data in self._writes:
                ctypes.memmove(address, data, size)
            self._writes, self.delivered = [], True


_stale = {}


def ones(size):
    """NaN as a float, and -1 as an integer."""
    return b"\xff" * size


def zeros(size):
    return bytes(size)


def noise(size):
    return random.Random(size).randbytes(size)


def stale(size):
    """An earlier result of that size, as a reused buffer would have. It looks right."""
    return _stale.get(size) or zeros(size)


JUNK = {junk.__name__: junk for junk in (ones, stale, noise, zeros)}
