"""Weights and optimizer state on their way to the ranks that one step's plan gives them to."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from nonuniform.comm.mesh import Mesh
from nonuniform.partition.moves import Moves, moves_between
from nonuniform.partition.plan import Plan
from nonuniform.partition.topology import Scope
from nonuniform.state.exchange import Parcel, Route, start_exchange
from nonuniform.state.model import ModelState
from nonuniform.state.rows import Rows
from nonuniform.state.sharded import WEIGHT, Shard

CHUNK_BYTES = 4 << 20
"""Most bytes that a rank sends or receives in one chunk, unless one unit's tensor is larger. Two are in flight."""


class _Piece(NamedTuple):
    shard: Shard
    rows: Rows
    moves: Moves
    awaited: bool
    """Whether this step computes with it."""


class Transfer:
    """Streams behind the step. Weights that the step computes with go first, in the model's order.

    With a sharded optimizer the same moves publish the last update from owners to the other holders.
    """

    def __init__(self, state: ModelState, committed: Plan, plan: Plan, mesh: Mesh) -> None:
        self._mesh, self._shards = mesh, state.shards
        self.bytes = sum(
            int((plan.holders[s.name] & ~committed.holders[s.name]).sum()) * s.weight_bytes
            + int((plan.owners[s.name] & ~committed.owners[s.name]).sum()) * s.state_bytes
            for s in state.sets
        )
        """Over the whole job, without what a sharded optimizer publishes on every step."""
        self._chunks: list[list[Parcel]] = []
        self._last_needed: dict[Shard, int] = {}
        self._futures: list[Future[None]] = []
        self._in_flight: list[Callable[[], None]] = []
        room, awaited = 0, True
        for piece in _split(_pieces(state, committed, plan)):
            size = piece.moves.heaviest() * piece.rows.row_bytes
            if size > room or piece.awaited != awaited:
                self._chunks.append([])
                room, awaited = CHUNK_BYTES, piece.awaited
            room -= size
            route = Route.of(piece.moves, mesh.rank)
            self._chunks[-1].append(Parcel(route, piece.rows, piece.rows))
            if piece.awaited and route.incoming:
                self._last_needed[piece.shard] = len(self._chunks) - 1

    def start(self) -> None:
        """Returns once the ordinary parameters are here, since nothing tells when those are used."""
        lane = self._mesh.lanes["migration"]
        self._futures = []
        for index in range(len(self._chunks)):
            # Chained, so that a chunk's success vouches for all before it.
            before = self._futures[-1] if index else None
            self._futures.append(lane.submit(partial(self._carry, index), after=before))
        for shard in self._shards:
            shard.await_arrival = partial(self._await, self._last_needed.get(shard))
            if shard.scope is Scope.RANK:
                shard.await_arrival()

    def finish(self) -> None:
        """Wait until all of this rank's sends and receives are done."""
        self._await(-1 if self._futures else None)

    def _await(self, index: int | None) -> None:
        if index is None:
            return
        future = self._futures[index]
        with nullcontext() if future.done() else self._mesh.meter.doing("migration"):
            future.result()

    def _carry(self, index: int) -> None:
        # The next chunk is sent before this one is unpacked, so that the link does not wait for the copying.
        for chunk in self._chunks[index + len(self._in_flight) : index + 2]:
            self._in_flight.append(start_exchange(self._mesh.migration, chunk))
        if self.bytes > 0 and index == len(self._chunks) // 2:
            self._mesh.meter.on_phase("migration")
        self._in_flight.pop(0)()


def _pieces(state: ModelState, committed: Plan, plan: Plan) -> Iterator[_Piece]:
    later = []
    for shard in sorted(state.shards, key=lambda shard: shard.scope is not Scope.RANK):
        have = committed.owners[shard.name] & plan.owners[shard.name]
        if not (plan.holders[shard.name] & ~have).any():
            continue
        weights = moves_between(have, plan.holders[shard.name])
        awaited = plan.workers[shard.name][weights.units, weights.destinations]
        optimizer_state = moves_between(have, plan.owners[shard.name])
        urgent, unhurried = weights.select(awaited), weights.select(~awaited)
        for tensor in shard.tensors.values():
            yield _Piece(shard, tensor.fields[WEIGHT], urgent, True)
            for field, rows in tensor.fields.items():
                later.append(_Piece(shard, rows, unhurried if field == WEIGHT else optimizer_state, False))
    yield from later


def _split(pieces: Iterator[_Piece]) -> Iterator[_Piece]:
    for piece in (piece for piece in pieces if len(piece.moves.units)):
        parts = min(-(-piece.moves.heaviest() * piece.rows.row_bytes // CHUNK_BYTES), len(piece.moves.units))
        for part in range(parts):
            yield piece._replace(moves=piece.moves.select(slice(part, None, parts)))
