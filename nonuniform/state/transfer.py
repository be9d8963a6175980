"""Weights and optimizer state on their way to the ranks that one step's plan gives them to."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.partition.layout import Scope
from nonuniform.partition.moves import Moves, moves_between
from nonuniform.partition.placement import Placement
from nonuniform.partition.plan import Plan
from nonuniform.state.exchange import Exchange, Parcel, Route
from nonuniform.state.model import ModelState
from nonuniform.state.pieces import Pieces
from nonuniform.state.rows import Rows
from nonuniform.state.sharded import WEIGHT, Shard


class _Traffic:
    """Some moves, and what `rank` needs to know of them. The fields of a set's tensors share it."""

    def __init__(self, moves: Moves, rank: int) -> None:
        self.moves, self._rank = moves, rank
        self.heaviest = moves.heaviest()
        self.route = Route.of(moves, rank)
        self.ends = np.concatenate([moves.sources, moves.destinations])

    def split(self, parts: int) -> list["_Traffic"]:
        if parts == 1:
            return [self]
        return [_Traffic(self.moves.select(slice(part, None, parts)), self._rank) for part in range(parts)]


class _Piece(NamedTuple):
    shard: Shard
    rows: Rows
    traffic: _Traffic
    awaited: bool
    """Whether this step computes with it."""


class Transfer:
    """Streams behind the step. Weights that the step computes with go first, in the model's order.

    With a sharded optimizer the same moves publish the last update from owners to the other holders.

    Chunks start only in `start` and `finish`, which all ranks reach at the same point of their other collectives.
    `start` sends the weights that the step needs, and as much else as fits into `staging_bytes` on every rank.
    """

    def __init__(self, state: ModelState, committed: Plan, plan: Plan, mesh: Mesh, staging_bytes: float) -> None:
        self._mesh, self._shards = mesh, state.local
        self.bytes = sum(
            _gained(committed.holders[s.name], plan.holders[s.name]) * s.weight_bytes
            + _gained(committed.owners[s.name], plan.owners[s.name]) * s.state_bytes
            for s in state.sets
        )
        """Over the whole job, without what a sharded optimizer publishes on every step."""
        self._chunks: list[list[Parcel]] = []
        self._needed: dict[Shard, int] = {}
        """How many chunks must have arrived before this rank computes with a set."""
        self._early = 0
        """The number of chunks that `start` sends."""
        self._in_flight: deque[Exchange] = deque()
        self._started = 0
        self._garbled: list[tuple[int, Tensor]] = []
        chunk_bytes = mesh.chunk_bytes
        room, awaited = 0, True
        staged, most_staged = np.zeros(mesh.layout.world), 0
        for piece in _split(_pieces(state, committed, plan), chunk_bytes):
            route, ends = piece.traffic.route, piece.traffic.ends
            size = piece.traffic.heaviest * piece.rows.row_bytes
            if size > room or piece.awaited != awaited:
                self._chunks.append([])
                room, awaited = chunk_bytes, piece.awaited
            room -= size
            self._chunks[-1].append(Parcel(route, piece.rows, piece.rows))
            if piece.awaited and route.incoming:
                self._needed[piece.shard] = len(self._chunks)
            if not piece.awaited:
                np.add.at(staged, ends, piece.rows.row_bytes)
                most_staged = max(most_staged, staged[ends].max())
            if most_staged <= staging_bytes:
                self._early = len(self._chunks)

    @property
    def is_empty(self) -> bool:
        """Whether no rank of the job sends anything."""
        return not self._chunks

    def start(self) -> None:
        """Returns once the ordinary parameters are here, since nothing tells when those are used."""
        self._started, self._garbled = 0, []
        with self._mesh.meter.doing("migration", self._early > 0):
            while self._started < self._early:
                self._start_chunk()
        for shard in self._shards:
            shard.await_arrival = partial(self._deliver, self._needed.get(shard, 0))
            if shard.scope is Scope.RANK:
                shard.await_arrival()

    def finish(self) -> None:
        """Send the rest, and wait until all of this rank's sends and receives are done."""
        while self._started < len(self._chunks):
            # The next chunk is sent before the last is unpacked, so that the link does not wait for the copying.
            with self._mesh.meter.doing("migration"):
                self._start_chunk()
            self._deliver(self._started - 1)
        self._deliver(self._started)

    def garbled(self) -> list[int]:
        """After `finish`: the ranks whose state has arrived here with a wrong checksum. It waits for the device."""
        if not self._garbled:
            return []
        senders, wrong = zip(*self._garbled, strict=True)
        return np.unique(np.array(senders)[self._mesh.world.to_host(torch.stack(wrong))]).tolist()

    def abandon(self) -> None:
        """Let go of the chunks in flight, once their communicator is aborted."""
        self._in_flight.clear()

    def _start_chunk(self) -> None:
        # What is only published lasts for one step, like a gradient, and is no more worth a checksum.
        self._in_flight.append(Exchange(self._mesh.migration, self._chunks[self._started], sealed=self.bytes > 0))
        if self.bytes > 0 and self._started == len(self._chunks) // 2:
            self._mesh.reach("migration")
        self._started += 1

    def _deliver(self, needed: int) -> None:
        """Unpack the first `needed` chunks. Others that have arrived are unpacked too, which frees their buffers."""
        in_flight = self._in_flight
        while in_flight and (self._started - len(in_flight) < needed or in_flight[0].done()):
            with self._mesh.meter.doing("migration"):
                (exchange := in_flight.popleft()).finish()
                self._garbled += exchange.garbled


def to_all_members(state: ModelState, plan: Plan, mesh: Mesh) -> Transfer:
    """The last update on its way to all holders, and the ordinary tensors to the members that hold none, too."""
    state.allocate_unheld()
    ordinary = [s.name for s in state.shards if s.scope is Scope.RANK and not isinstance(s, Pieces)]
    everywhere = {name: plan.holders[name] | mesh.members for name in ordinary}
    return Transfer(state, plan, replace(plan, holders={**plan.holders, **everywhere}), mesh, staging_bytes=0)


def _gained(before: Placement, after: Placement) -> int:
    return 0 if after is before else int((after & ~before).sum())


def _pieces(state: ModelState, committed: Plan, plan: Plan) -> Iterator[_Piece]:
    later = []
    for shard in sorted(state.shards, key=lambda shard: shard.scope is not Scope.RANK):
        have = committed.owners[shard.name] & plan.owners[shard.name]
        if have.key == plan.holders[shard.name].key:
            continue  # The usual case, which the search for moves would slow down.
        weights = moves_between(have, plan.holders[shard.name])
        awaited = plan.computing[shard.name][weights.units, weights.destinations]
        owners = plan.owners[shard.name]
        optimizer_state = weights if owners.key == plan.holders[shard.name].key else moves_between(have, owners)
        urgent, unhurried, moments = (
            _Traffic(moves, state.rank)
            for moves in (weights.select(awaited), weights.select(~awaited), optimizer_state)
        )
        for tensor in shard.tensors.values():
            yield _Piece(shard, tensor.fields[WEIGHT], urgent, True)
            for field, rows in tensor.fields.items():
                later.append(_Piece(shard, rows, unhurried if field == WEIGHT else moments, False))
    yield from later


def _split(pieces: Iterator[_Piece], chunk_bytes: int) -> Iterator[_Piece]:
    for piece in pieces:
        traffic = piece.traffic
        parts = min(-(-traffic.heaviest * piece.rows.row_bytes // chunk_bytes), len(traffic.moves.units))
        for part in traffic.split(parts):
            yield piece._replace(traffic=part)
