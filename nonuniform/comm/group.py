"""A group of ranks whose collectives end with "done" or with `Interrupted`, never with a hang."""

import zlib
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.communicator import Communicator, Generation, Work
from nonuniform.errors import Interrupted
from nonuniform.metrics.timers import Meter, label
from nonuniform.partition.layout import Ints

COUNT_LIMIT = 1 << 32
_CHECKSUM_BYTES = 4


class Pending:
    """A collective that has been started. Call it to wait for the result."""

    def __init__(self, group: "Group", work: Work | None, result: Tensor) -> None:
        self._group, self._work, self._result = group, work, result

    def done(self) -> bool:
        return self._work is None or self._work.done()

    def __call__(self) -> Tensor:
        if self._work is not None:
            self._group.wait(self._work)
            self._work = None
        return self._result


class Group:
    """A group of one rank needs no communicator.

    The training thread starts the collectives of all groups, and any two ranks start those that they share in the same
    order. After an abort anywhere a result may be junk, so whatever steers the host is fetched with `stack_counts`,
    `stack_bytes` or `broadcast`, which check it.
    """

    def __init__(
        self,
        name: str,
        ranks: Sequence[int],
        rank: int,
        device: torch.device,
        generation: Generation,
        communicator: Communicator | None,
        meter: Meter,
    ) -> None:
        self.name = name
        self.ranks = np.array(ranks, np.int64)
        self.rank, self.index, self.size = rank, list(ranks).index(rank), len(ranks)
        self.device, self.meter = device, meter
        self.launches = 0
        """The number of collectives started so far."""
        self._generation, self._communicator = generation, communicator

    def start_all_to_all(self, values: Tensor, send: list[int], receive: list[int]) -> Pending:
        """Send `send[i]` rows to member i and get `receive[i]` from it."""
        if self.size == 1:
            return Pending(self, None, values)
        output = values.new_empty(sum(receive), *values.shape[1:])
        return self._start(lambda on: on.all_to_all(output, values.contiguous(), receive, send), output)

    def all_to_all(self, values: Tensor, send: list[int], receive: list[int]) -> Tensor:
        return self.start_all_to_all(values, send, receive)()

    def start_all_reduce(self, values: Tensor) -> Pending:
        """Sum the contiguous `values` in place. Every member gets the same bits."""
        if not values.numel():
            return Pending(self, None, values)
        return self._start(lambda on: on.all_reduce(values), values)

    def all_reduce(self, values: Tensor) -> Tensor:
        return self.start_all_reduce(values)()

    def stack(self, values: Tensor) -> Tensor:
        """[...] -> [size, ...]: every member's `values`."""
        if self.size == 1:
            return values[None]
        output = values.new_empty(self.size, *values.shape)
        if not values.numel():
            return output
        return self._start(lambda on: on.all_gather(output, values.contiguous()), output)()

    def gather(self, values: Tensor, rows: list[int]) -> Tensor:
        """[rows[index], ...] -> [sum(rows), ...]. Uneven parts travel padded to the longest."""
        if min(rows) == max(rows):
            return self.stack(values).flatten(0, 1)
        padded = self.stack(_pad([values], max(rows))[0])
        return torch.cat([part[:count] for part, count in zip(padded, rows, strict=True)])

    def reduce_scatter(self, values: Tensor, rows: list[int]) -> Tensor:
        """[sum(rows), ...] -> [rows[index], ...], summed over the members. Uneven parts travel padded."""
        if self.size == 1 or not values.numel():
            return values[: rows[self.index]]
        if min(rows) == max(rows):
            parts = values.contiguous().unflatten(0, (self.size, rows[0]))
        else:
            parts = _pad(values.split(rows), max(rows))
        output = parts.new_empty(parts.shape[1:])
        return self._start(lambda on: on.reduce_scatter(output, parts), output)()[: rows[self.index]]

    def copy_from(self, source: int, values: Tensor) -> Tensor:
        """A new tensor with the `values` of rank `source`. The others give one of the same shape and type."""
        output = values.clone(memory_format=torch.contiguous_format)
        if not output.numel():
            return output
        member = self.ranks.tolist().index(source)
        return self._start(lambda on: on.broadcast(output.view(-1).view(torch.uint8), member), output)()

    def stack_counts(self, counts: Tensor) -> Ints:
        """[n] -> [size, n] on the host. `counts` are int64, from 0 to below `COUNT_LIMIT`."""
        stamp = self._stamp() // 2
        stamps, stacked = np.divmod(self.to_host(self.stack(counts + stamp * COUNT_LIMIT)), COUNT_LIMIT)
        if (stamps != stamp).any():
            self._reject_junk()
        return stacked

    def stack_bytes(self, data: bytes) -> list[bytes]:
        """Every member's `data`, which have the same length."""
        stamp = self._stamp()
        return [self._unseal(row, stamp) for row in self.to_host(self.stack(self._seal(data, stamp)))]

    def broadcast(self, data: bytes | None, source: int) -> bytes:
        """The `data` of rank `source`, on every member."""
        data = data or b""
        size = int.from_bytes(self._broadcast_sized(len(data).to_bytes(8), source))
        return self._broadcast_sized(data if self.rank == source else bytes(size), source)

    def to_host(self, values: Tensor) -> np.ndarray:
        """Read a result. It is junk if a peer has aborted, in which case the transaction cannot commit."""
        with self.meter.doing("communication", values.is_cuda):
            result = values.cpu().numpy()
        self.check()
        return result

    def check(self) -> None:
        """Raise `Interrupted` if the generation is broken."""
        self._generation.check()

    def wait(self, work: Work) -> None:
        self.check()
        with self.meter.doing("communication"):
            work.wait()
        self.meter.ticks += 1

    def _start(self, launch: Callable[[Communicator], Work], result: Tensor) -> Pending:
        if self._communicator is None:
            return Pending(self, None, result)
        self.launches += 1
        with label("send"):
            return Pending(self, launch(self._communicator), result)

    def _broadcast_sized(self, data: bytes, source: int) -> bytes:
        stamp = self._stamp()
        # The others start from a wrong seal, in case nothing arrives.
        sealed = self._seal(data, stamp if self.rank == source else stamp ^ 1)
        return self._unseal(self.to_host(self.copy_from(source, sealed)), stamp)

    def _stamp(self) -> int:
        """32 bits that tell the next collective's data from junk, and from what an earlier one left in the buffer."""
        return zlib.crc32(f"{self._generation.number}/{self.name}/{self.launches}".encode())

    def _seal(self, data: bytes, stamp: int) -> Tensor:
        sealed = bytearray(data) + zlib.crc32(data, stamp).to_bytes(_CHECKSUM_BYTES)
        return torch.frombuffer(sealed, dtype=torch.uint8).to(self.device)

    def _unseal(self, sealed: np.ndarray, stamp: int) -> bytes:
        data = sealed[:-_CHECKSUM_BYTES].tobytes()
        if zlib.crc32(data, stamp) != int.from_bytes(sealed[-_CHECKSUM_BYTES:].tobytes()):
            self._reject_junk()
        return data

    def _reject_junk(self) -> NoReturn:
        self._generation.fail(f"rank {self.rank} received a message that its peers did not send")
        raise Interrupted


def _pad(parts: Sequence[Tensor], rows: int) -> Tensor:
    """[len(parts), rows, ...]: each part, followed by zeros."""
    padded = parts[0].new_empty(len(parts), rows, *parts[0].shape[1:])
    for place, part in zip(padded, parts, strict=True):
        place[: len(part)] = part
        place[len(part) :] = 0
    return padded
