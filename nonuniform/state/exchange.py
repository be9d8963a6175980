"""Sending the rows of many tensors between pairs of ranks. Gradient folds and migration both use it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nonuniform.comm.group import Group
from nonuniform.partition.layout import Ints, Mask
from nonuniform.partition.moves import Moves
from nonuniform.state.rows import Rows

_ALIGNMENT = 16


class Route(NamedTuple):
    """One rank's part in a list of moves: unit ids by peer."""

    outgoing: dict[int, Ints]
    incoming: dict[int, Ints]

    @classmethod
    def of(cls, moves: Moves, rank: int) -> "Route":
        def by_peer(mine: Mask, peers: Ints) -> dict[int, Ints]:
            units, peers = moves.units[mine], peers[mine]
            return {peer: units[peers == peer] for peer in sorted(set(peers.tolist()))}

        sent, received = moves.sources == rank, moves.destinations == rank
        return cls(by_peer(sent, moves.destinations), by_peer(received, moves.sources))

    def reverse(self) -> "Route":
        return Route(self.incoming, self.outgoing)


class Parcel(NamedTuple):
    route: Route
    source: Rows
    destination: Rows


Deliver = Callable[[Rows, Ints, Tensor], None]


class Exchange:
    """Sends the parcels. The ranks at both ends make one with the same list; on other ranks it does nothing."""

    def __init__(self, group: Group, parcels: Sequence[Parcel], deliver: Deliver = Rows.write) -> None:
        outgoing = _Packing([(parcel.route.outgoing, parcel.source) for parcel in parcels])
        self._incoming = _Packing([(parcel.route.incoming, parcel.destination) for parcel in parcels])
        self._deliver = deliver
        buffer = torch.empty(sum(outgoing.sizes.values()), dtype=torch.uint8, device=group.device)
        for rows, units, part in outgoing.parts(buffer):
            rows.read_into(units, part)
        self._arrival = group.start_exchange(buffer, outgoing.sizes, self._incoming.sizes)

    def done(self) -> bool:
        """Whether `finish` would not have to wait."""
        return self._arrival.done()

    def finish(self) -> None:
        """Wait for the parcels and deliver them. Call it once."""
        for rows, units, part in self._incoming.parts(self._arrival()):
            self._deliver(rows, units, part)


class _Packing:
    """Where each peer's rows of each tensor lie in a buffer of bytes."""

    def __init__(self, contents: Sequence[tuple[dict[int, Ints], Rows]]) -> None:
        self._entries = sorted(
            ((peer, rows, units) for by_peer, rows in contents for peer, units in by_peer.items()),
            key=lambda entry: entry[0],
        )
        self.sizes: Counter[int] = Counter()
        for peer, rows, units in self._entries:
            self.sizes[peer] += _padded(len(units) * rows.row_bytes)

    def parts(self, buffer: Tensor) -> Iterator[tuple[Rows, Ints, Tensor]]:
        start = 0
        for _, rows, units in self._entries:
            size = len(units) * rows.row_bytes
            part = buffer[start : start + size].view(rows.values.dtype)
            yield rows, units, part.view(len(units), *rows.values.shape[1:])
            start += _padded(size)


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
