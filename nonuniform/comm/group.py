"""A group of ranks whose collectives end with "done" or with `Interrupted`, never with a hang."""

import zlib
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.communicator import Communicator, Generation, Parts, Work
from nonuniform.copies import to_device
from nonuniform.errors import Interrupted
from nonuniform.metrics.timers import Meter, label
from nonuniform.partition.layout import Ints

COUNT_LIMIT = 1 << 32
_CHECKSUM_BYTES = 4
_CALLS_REMEMBERED = 32


class Call(NamedTuple):
    """A collective without its data."""

    method: str
    """Of `Communicator`."""
    dtype: torch.dtype
    shapes: list[Sequence[int]]
    """Of its tensors."""
    arguments: Sequence[int | list[int]]
    """The rest."""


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
        self.recent: deque[Call] = deque(maxlen=_CALLS_REMEMBERED)
        """The last of those."""
        self.launching = False
        self.in_doubt = False
        """Whether a launch has raised an error, so that it may or may not have happened."""
        self._generation, self.communicator = generation, communicator
        self._unawaited: Pending | None = None

    def start_exchange(self, values: Tensor, send: Mapping[int, int], receive: Mapping[int, int]) -> Pending:
        """Send the next `send[r]` rows to each rank r in turn, and get `receive[r]` rows from each.

        Only those ranks take part, so it is not counted in `launches`.
        """
        self.check()
        output = values.new_empty(sum(receive.values()), *values.shape[1:])
        sends = dict(zip(send, values.split(list(send.values())), strict=False))
        receives = dict(zip(receive, output.split(list(receive.values())), strict=False))
        if self.rank in sends:
            receives.pop(self.rank).copy_(sends.pop(self.rank))
        if self.communicator is None or not (sends or receives):
            return Pending(self, None, output)
        with label("send"):
            return Pending(self, self.communicator.exchange(self._by_member(sends), self._by_member(receives)), output)

    def wait_later(self, pending: Pending) -> None:
        """Keep an exchange whose result nobody needs until the next call, which waits for it and frees its buffer."""
        earlier, self._unawaited = self._unawaited, pending
        if earlier is not None:
            earlier()

    def start_messages(self, sends: Parts, receives: Parts) -> Pending:
        """Send each contiguous tensor of `sends` to its rank, and fill each of `receives` from its rank.

        Two ranks list the messages between them in the same order, and none is empty. Only those ranks take part.
        """
        self.check()
        nothing = torch.empty(0)
        if self.communicator is None or not (sends or receives):
            return Pending(self, None, nothing)
        sends, receives = ([(self._members[rank], part) for rank, part in parts] for parts in (sends, receives))
        with label("send"):
            return Pending(self, self.communicator.exchange(sends, receives), nothing)

    def start_all_to_all(self, values: Tensor, send: list[int], receive: list[int]) -> Pending:
        """Send `send[i]` rows to member i and get `receive[i]` from it."""
        if self.size == 1:
            return Pending(self, None, values)
        output = values.new_empty(sum(receive), *values.shape[1:])
        return self._start("all_to_all", [output, values.contiguous()], list(map(int, receive)), list(map(int, send)))

    def all_to_all(self, values: Tensor, send: list[int], receive: list[int]) -> Tensor:
        return self.start_all_to_all(values, send, receive)()

    def start_all_reduce(self, values: Tensor) -> Pending:
        """Sum the contiguous `values` in place. Every member gets the same bits."""
        if not values.numel():
            return Pending(self, None, values)
        return self._start("all_reduce", [values])

    def all_reduce(self, values: Tensor) -> Tensor:
        return self.start_all_reduce(values)()

    def stack(self, values: Tensor) -> Tensor:
        """[...] -> [size, ...]: every member's `values`."""
        if self.size == 1:
            return values[None]
        output = values.new_empty(self.size, *values.shape)
        if not values.numel():
            return output
        return self._start("all_gather", [output, values.contiguous()])()

    def gather(self, values: Tensor, rows: list[int]) -> Tensor:
        """[rows[index], ...] -> [sum(rows), ...]. Uneven parts travel padded to the longest."""
        longest = max(rows)
        padded = self.stack(values if len(values) == longest else _pad([values], longest)[0])
        if all(count == longest for count in rows[:-1]):
            return padded.flatten(0, 1)[: sum(rows)]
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
        return self._start("reduce_scatter", [output, parts])()[: rows[self.index]]

    def copy_from(self, source: int, values: Tensor) -> Tensor:
        """A new tensor with the `values` of rank `source`. The others give one of the same shape and type."""
        output = values.clone(memory_format=torch.contiguous_format)
        if not output.numel():
            return output
        self._start("broadcast", [output.view(-1).view(torch.uint8)], int(self.ranks.searchsorted(source)))()
        return output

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

    def stack_flags(self, flags: Iterable[object]) -> np.ndarray:
        """[members, flags]: whether each of every member's `flags` is true. All have the same number."""
        return np.frombuffer(b"".join(self.stack_bytes(bytes(map(bool, flags)))), bool).reshape(self.size, -1)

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
        self.check()  # If the generation broke meanwhile, a peer may have ended the collective with zeros.
        self.meter.ticks += 1

    def is_idle(self, seconds: float) -> bool:
        """Whether all `launches` have ended, or do within `seconds`. Ask only once the generation is broken."""
        settled = not self.launching and not self.in_doubt
        return settled and self.communicator is not None and self.communicator.is_idle(seconds)

    def make_up(self, call: Call) -> None:
        """Start `call` on zeros, so that the members that started it before the generation broke can end it."""
        tensors = [torch.zeros(tuple(shape), dtype=call.dtype, device=self.device) for shape in call.shapes]
        self._launch(call.method, tensors, call.arguments)

    def _start(self, method: str, tensors: list[Tensor], *arguments: int | list[int]) -> Pending:
        """Call the communicator's `method`, whose result is the first of `tensors`."""
        if self.communicator is None:
            return Pending(self, None, tensors[0])
        # Set before the check: once the generation is broken and this is false, `launches` is final.
        self.launching = True
        try:
            self.check()
            with label("send"):
                work = self._launch(method, tensors, arguments)
            self.recent.append(Call(method, tensors[0].dtype, [tensor.shape for tensor in tensors], arguments))
        finally:
            self.launching = False
        return Pending(self, work, tensors[0])

    def _launch(self, method: str, tensors: list[Tensor], arguments: Sequence[int | list[int]]) -> Work:
        try:
            work = getattr(self.communicator, method)(*tensors, *arguments)
        except BaseException:
            self.in_doubt = True
            raise
        self.launches += 1
        return work

    @cached_property
    def _members(self) -> dict[int, int]:
        return {rank: index for index, rank in enumerate(self.ranks.tolist())}

    def _by_member(self, by_rank: Mapping[int, Tensor]) -> Parts:
        return [(int(self.ranks.searchsorted(rank)), part) for rank, part in by_rank.items() if part.numel()]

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
        return to_device(torch.frombuffer(sealed, dtype=torch.uint8), self.device)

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
