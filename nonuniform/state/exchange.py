"""Sending the rows of many tensors between pairs of ranks. Gradient folds and migration both use it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nonuniform.comm.group import Group
from nonuniform.partition.layout import Ints, Mask
from nonuniform.partition.moves import Moves
from nonuniform.state.checksums import checksums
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


def start_unpacked(group: Group, parcels: Sequence[Parcel], add: bool) -> Callable[[], None]:
    """Send each parcel's rows for each peer as a message of their own. Returns the call that waits for them.

    Adjacent rows travel without a copy. So the sources must not change meanwhile, and an abort may leave junk in the
    destinations. With `add`, what arrives is added to those.
    """
    sends, receives, deliveries = [], [], []
    for route, source, destination in parcels:
        sends += [(peer, source.read(units)) for peer, units in route.outgoing.items()]
        for peer, units in route.incoming.items():
            place = None if add else destination.view(units)
            if place is None:
                place = destination.values.new_empty(len(units), *destination.values.shape[1:])
                deliveries.append(partial(destination.add if add else destination.write, units, place))
            receives.append((peer, place))
    arrival = group.start_messages(*([part for part in parts if part[1].numel()] for parts in (sends, receives)))

    def finish() -> None:
        arrival()
        while deliveries:
            deliveries.pop(0)()

    return finish


class Exchange:
    """Sends copies of the parcels, in one message for each peer. The ranks at both ends make one with the same list.

    On other ranks it does nothing. If it is `sealed`, each message begins with its checksum.
    """

    def __init__(self, group: Group, parcels: Sequence[Parcel], sealed: bool = False) -> None:
        outgoing = _Packing([(parcel.route.outgoing, parcel.source) for parcel in parcels], sealed)
        self._incoming = _Packing([(parcel.route.incoming, parcel.destination) for parcel in parcels], sealed)
        self.garbled: list[tuple[int, Tensor]] = []
        """After `finish`, each sealed message's sender, and whether it has changed on the way."""
        buffer = torch.empty(sum(outgoing.sizes.values()), dtype=torch.uint8, device=group.device)
        for rows, units, part in outgoing.parts(buffer):
            rows.read_into(units, part)
        for _, seal, checksum in outgoing.seals(buffer):
            seal.copy_(checksum)
        self._arrival = group.start_exchange(buffer, outgoing.sizes, self._incoming.sizes)

    def done(self) -> bool:
        """Whether `finish` would not have to wait."""
        return self._arrival.done()

    def finish(self) -> None:
        """Wait for the parcels and deliver them. Call it once."""
        buffer = self._arrival()
        self.garbled = [(peer, (seal != checksum).any()) for peer, seal, checksum in self._incoming.seals(buffer)]
        for rows, units, part in self._incoming.parts(buffer):
            rows.write(units, part)


class _Packing:
    """Where each peer's rows of each tensor lie in a buffer of bytes."""

    def __init__(self, contents: Sequence[tuple[dict[int, Ints], Rows]], sealed: bool) -> None:
        self._seal_bytes = _ALIGNMENT * sealed
        self._entries = sorted(
            ((peer, rows, units) for by_peer, rows in contents for peer, units in by_peer.items()),
            key=lambda entry: entry[0],
        )
        self.sizes: dict[int, int] = {}
        for peer, rows, units in self._entries:
            self.sizes[peer] = self.sizes.get(peer, self._seal_bytes) + _padded(len(units) * rows.row_bytes)

    def parts(self, buffer: Tensor) -> Iterator[tuple[Rows, Ints, Tensor]]:
        start, last_peer = 0, None
        for peer, rows, units in self._entries:
            start, last_peer = start + self._seal_bytes * (peer != last_peer), peer
            size = len(units) * rows.row_bytes
            part = buffer[start : start + size].view(rows.values.dtype)
            yield rows, units, part.view(len(units), *rows.values.shape[1:])
            start += _padded(size)

    def seals(self, buffer: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each peer, the place of its message's checksum, and the checksum of what the message holds now."""
        if self._seal_bytes and self.sizes:
            for peer, message in zip(self.sizes, buffer.split(list(self.sizes.values())), strict=True):
                seal, content = message[: self._seal_bytes], message[self._seal_bytes :]
                yield peer, seal.view(torch.int64), checksums(content.view(torch.int32)[None])


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
