"""Applying a function to whole matrices whose units lie on many ranks. Each matrix is computed once in the job."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.partition.layout import Ints, Scope
from nonuniform.partition.moves import moves_between, one_holder, sync_homes
from nonuniform.partition.placement import Placement
from nonuniform.partition.planner import Placements
from nonuniform.state.exchange import Exchange, Parcel, Route
from nonuniform.state.rows import Rows, row_lookup
from nonuniform.state.sharded import ReplicatedTensor, Shard, ShardedTensor

_FEW_OWNERS = 2
"""So many get a result straight from the rank that has computed it. More get it through their DP group."""


def to_matrices(tensor: ShardedTensor, rows: Tensor) -> Tensor:
    """[units, *unit_shape] -> [matrices, outputs, inputs]. Unless each unit is a matrix, `rows` has all, in order."""
    if isinstance(tensor, ReplicatedTensor):
        return rows.view(1, *tensor.parameter.shape)
    parts = rows.view(len(rows), tensor.fused, -1, tensor.unit_shape[-1])
    if tensor.matrix == "unit":
        return parts.flatten(0, 1)
    whole = parts.transpose(0, 1).flatten(1, 2)
    return whole.mT if tensor.matrix == "columns" else whole


def to_units(tensor: ShardedTensor, matrices: Tensor) -> Tensor:
    """The inverse of `to_matrices`."""
    if tensor.matrix != "unit" and not isinstance(tensor, ReplicatedTensor):
        whole = matrices.mT if tensor.matrix == "columns" else matrices
        matrices = whole.unflatten(1, (tensor.count, -1)).transpose(0, 1)
    return matrices.reshape(-1, *tensor.unit_shape)


def matrix_shape(tensor: ShardedTensor) -> tuple[int, int]:
    """The outputs and inputs of each of the weight's matrices."""
    if isinstance(tensor, ReplicatedTensor):
        outputs, inputs = tensor.parameter.shape
        return outputs, inputs
    width = tensor.unit_shape[-1]
    height = tensor.unit_size // width // tensor.fused * (1 if tensor.matrix == "unit" else tensor.count)
    return (width, height) if tensor.matrix == "columns" else (height, width)


class _Task(NamedTuple):
    """Some matrices of one weight, as this rank sees them."""

    tensor: ShardedTensor
    workers: Ints
    """The rank that computes each of their units."""
    computed: Ints
    """The units whose matrices this rank computes."""
    gather: Route
    scatter: Route


class _Spread(NamedTuple):
    """How a weight's results get from one owner of each unit to its many others, as this rank sees it."""

    tensor: ShardedTensor
    summed: Ints
    """The units that this rank's DP group passes on."""
    seeded: Ints
    """Those of them whose result this rank has first."""
    own: Ints
    """Those of them that it owns."""
    unfold: Route
    """To the owners in other DP groups."""


class _Way(NamedTuple):
    """All that happens to one weight."""

    owners: bytes
    """The key of the placement that it is for."""
    tasks: list[_Task]
    spread: _Spread | None


class WholeMatrices:
    """All members of a generation make it, and call `apply` together.

    One owner of each matrix gathers it from the nearest owners of its units, and computes. Every owner then gets those
    very bits, so the copies stay identical also where two devices would round a product differently.
    """

    def __init__(self, weights: Mapping[ShardedTensor, tuple[Shard, torch.dtype]], mesh: Mesh) -> None:
        """`weights` has each one's set, and the type in which its matrices travel."""
        self._mesh, self._weights = mesh, weights
        # By size, so that the ranks that take turns get equal work at the same time.
        self._order = sorted(weights, key=lambda tensor: (tensor.matrix == "unit", -tensor.count * tensor.unit_size))
        self._ways: dict[ShardedTensor, _Way] = {}
        self._rounds: list[list[_Task]] = []
        self._buckets: list[tuple[Scope, list[_Spread]]] = []

    def route(self, owners: Placements) -> None:
        """Call it before `apply`. Only the weights whose owners have changed cost time."""
        changed = False
        for turn, tensor in enumerate(self._order):
            placement = owners[self._weights[tensor][0].name]
            if tensor not in self._ways or self._ways[tensor].owners != placement.key:
                self._ways[tensor], changed = self._find_way(tensor, placement, turn), True
        if changed:
            self._rounds, self._buckets = self._fill_rounds(), list(self._fill_buckets())

    def apply(
        self, read: Callable[[ShardedTensor, Ints], Tensor], function: Callable[[Tensor], Tensor]
    ) -> dict[ShardedTensor, Tensor]:
        """The results for the units that this rank owns, as [owned units, *unit_shape]. After an abort they are junk.

        Args:
            read: Gives the input's rows for some units that this rank owns.
            function: Takes and returns [matrices, outputs, inputs].
        """
        results = {tensor: self._rows(tensor, shard.owned) for tensor, (shard, _) in self._weights.items()}
        for tasks in self._rounds:
            self._compute(tasks, read, function, results)
        for scope, spreads in self._buckets:
            self._spread(scope, spreads, results)
        return {tensor: rows.values for tensor, rows in results.items()}

    def _find_way(self, tensor: ShardedTensor, owners: Placement, turn: int) -> _Way:
        workers = _workers(tensor, owners, turn)
        first, spread = self._ways_back(tensor, owners, workers)
        pieces = _pieces(tensor, workers, max(self._mesh.chunk_bytes // self._unit_bytes(tensor), 1))
        return _Way(owners.key, [self._task(tensor, units, workers, owners, first) for units in pieces], spread)

    def _fill_rounds(self) -> list[list[_Task]]:
        """In a round, no rank computes more than a chunk's bytes, unless one task has more."""
        rounds: list[list[_Task]] = []
        staged = np.zeros(self._mesh.layout.world)
        for task in (task for way in self._ways.values() for task in way.tasks):
            load = np.bincount(task.workers, minlength=len(staged)) * self._unit_bytes(task.tensor)
            if not rounds or (staged + load)[(staged > 0) & (load > 0)].max(initial=0) > self._mesh.chunk_bytes:
                rounds.append([])
                staged[:] = 0
            staged += load
            rounds[-1].append(task)
        return rounds

    def _fill_buckets(self) -> Iterator[tuple[Scope, list[_Spread]]]:
        filling: dict[tuple[Scope, torch.dtype], list[_Spread]] = defaultdict(list)
        filled: Counter[tuple[Scope, torch.dtype]] = Counter()
        for spread in (way.spread for way in self._ways.values() if way.spread is not None):
            shard, dtype = self._weights[spread.tensor]
            key, width = (shard.scope, dtype), self._mesh.layout.scopes[shard.scope].width
            filling[key].append(spread)
            filled[key] += shard.count * self._unit_bytes(spread.tensor) // width
            if filled[key] >= self._mesh.chunk_bytes:
                del filled[key]
                yield shard.scope, filling.pop(key)
        yield from ((scope, spreads) for (scope, _), spreads in filling.items())

    def _unit_bytes(self, tensor: ShardedTensor) -> int:
        return tensor.unit_size * self._weights[tensor][1].itemsize

    def _ways_back(self, tensor: ShardedTensor, owners: Placement, workers: Ints) -> tuple[Placement, _Spread | None]:
        """The owners that get each unit's result from its worker, and the way to the others, if there are any."""
        many = owners.sum(axis=1) > _FEW_OWNERS
        if not many.any():
            return owners, None
        rank, groups = self._mesh.rank, owners.groups
        crowds = owners & many[:, None]
        homes, folds = sync_homes(crowds, self._mesh.members)
        at_home = crowds & Placement.of_dp_groups(groups, homes)
        units = np.flatnonzero(many)
        nearest = moves_between(at_home, Placement.of_entries(groups, len(owners), units, workers[units]))
        seeds = workers.copy()
        seeds[nearest.units] = nearest.sources
        first = owners & ~many[:, None] | Placement.of_entries(groups, len(owners), units, seeds[units])
        summed = np.flatnonzero(homes == groups.dp_group_of[rank])
        seeded, own = np.flatnonzero(many & (seeds == rank)), np.flatnonzero(at_home[:, rank])
        return first, _Spread(tensor, summed, seeded, own, Route.of(folds.reverse(), rank))

    def _task(self, tensor: ShardedTensor, units: Ints, workers: Ints, owners: Placement, first: Placement) -> _Task:
        rank = self._mesh.rank
        working = Placement.of_entries(owners.groups, len(owners), units, workers[units])
        wanted = first & np.isin(np.arange(len(owners)), units)[:, None]
        computed = units[workers[units] == rank]
        gather, scatter = Route.of(moves_between(owners, working), rank), Route.of(moves_between(working, wanted), rank)
        if len(kept := computed[owners[:, rank][computed]]):
            for by_peer in (*gather, *scatter):
                by_peer[rank] = kept
        return _Task(tensor, workers[units], computed, gather, scatter)

    def _compute(
        self,
        tasks: Sequence[_Task],
        read: Callable[[ShardedTensor, Ints], Tensor],
        function: Callable[[Tensor], Tensor],
        results: Mapping[ShardedTensor, Rows],
    ) -> None:
        mesh, gathers, scatters = self._mesh, [], []
        with mesh.meter.doing("optimizer"):
            for tensor, _, computed, gather, scatter in tasks:
                given = np.concatenate([computed[:0], *gather.outgoing.values()])
                inputs, whole = self._rows(tensor, given), self._rows(tensor, computed)
                if len(given):
                    inputs.values.copy_(read(tensor, given))
                gathers.append(Parcel(gather, inputs, whole))
                scatters.append(Parcel(scatter, whole, results[tensor]))
        with mesh.meter.doing("communication"):
            Exchange(mesh.fold, gathers).finish()
        for task, (_, whole, _) in zip(tasks, scatters, strict=True):
            if len(task.computed):
                with mesh.meter.doing("optimizer"):
                    whole.values.copy_(to_units(task.tensor, function(to_matrices(task.tensor, whole.values))))
        with mesh.meter.doing("communication"):
            Exchange(mesh.fold, scatters).finish()

    def _spread(self, scope: Scope, spreads: Sequence[_Spread], results: Mapping[ShardedTensor, Rows]) -> None:
        """An all-reduce in which all members but one give zeros. Unlike a broadcast, each unit has its own source."""
        mesh = self._mesh
        sizes = [len(spread.summed) * spread.tensor.unit_size for spread in spreads]
        with mesh.meter.doing("communication"):
            flat = results[spreads[0].tensor].values.new_zeros(sum(sizes))
            summed = [
                Rows(part.view(len(units), *tensor.unit_shape), row_lookup(units, tensor.count))
                for (tensor, units, *_), part in zip(spreads, flat.split(sizes), strict=True)
            ]
            for spread, rows in zip(spreads, summed, strict=True):
                rows.write(spread.seeded, results[spread.tensor].read(spread.seeded))
            mesh.dp[scope].all_reduce(flat)
            unfolds = []
            for spread, rows in zip(spreads, summed, strict=True):
                results[spread.tensor].write(spread.own, rows.read(spread.own))
                unfolds.append(Parcel(spread.unfold, rows, results[spread.tensor]))
            Exchange(mesh.fold, unfolds).finish()

    def _rows(self, tensor: ShardedTensor, units: Ints) -> Rows:
        values = torch.empty(len(units), *tensor.unit_shape, dtype=self._weights[tensor][1], device=self._mesh.device)
        return Rows(values, row_lookup(units, tensor.count))


def _workers(tensor: ShardedTensor, owners: Placement, turn: int) -> Ints:
    """[units]: the rank that computes each unit's matrix."""
    if tensor.matrix == "unit":
        return one_holder(owners, turn)
    candidates = np.flatnonzero(owners.any(axis=0))
    return np.full(tensor.count, candidates[turn % len(candidates)])


def _pieces(tensor: ShardedTensor, workers: Ints, most: int) -> Iterator[Ints]:
    """The units, in parts that give no worker more than `most` of them, unless one matrix has more."""
    if tensor.matrix != "unit":
        yield np.arange(tensor.count)
        return
    order = workers.argsort(kind="stable")
    piece = (np.arange(len(order)) - workers[order].searchsorted(workers[order])) // most
    for index in range(piece.max() + 1):
        yield np.sort(order[piece == index])
