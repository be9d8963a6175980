"""Gradient sync: every holder of a unit ends with the same bits of the sum over its holders."""

from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.errors import JobError
from nonuniform.partition.moves import one_holder, sync_homes
from nonuniform.partition.plan import Plan
from nonuniform.partition.topology import Ints, Scope
from nonuniform.state.exchange import Parcel, Route, exchange
from nonuniform.state.model import ModelState
from nonuniform.state.rows import Rows, row_lookup
from nonuniform.state.sharded import Shard, ShardedTensor


class _Homes(NamedTuple):
    """How one set's gradients reach their all-reduce, as seen from this rank."""

    summed: Ints
    """The units that this rank's slot sums."""
    row_of: Ints
    own: Ints
    """Those of them that this rank holds."""
    folds: Route | None
    """None if no rank of the job folds. A holder that does not work on a unit has only zeros, and sends none."""
    unfolds: Route | None


class _Bucket:
    """Gradients of one scope and precision that are folded, reduced and unfolded together."""

    def __init__(self, scope: Scope) -> None:
        self.scope, self.bytes = scope, 0
        self.members: list[tuple[ShardedTensor, _Homes]] = []

    def launch(self, mesh: Mesh) -> Future[None]:
        homes = [home for _, home in self.members]
        gradients = [tensor.gradient_rows() for tensor, _ in self.members]
        sizes = [len(home.summed) * tensor.unit_size for tensor, home in self.members]
        flat = gradients[0].values.new_empty(sum(sizes))
        sums = [
            Rows(part.view(len(home.summed), *tensor.unit_shape), home.row_of)
            for (tensor, home), part in zip(self.members, flat.split(sizes), strict=True)
        ]
        rows = list(zip(homes, gradients, sums, strict=True))
        folds = [Parcel(home.folds, gradient, total) for home, gradient, total in rows if home.folds is not None]
        unfolds = [Parcel(home.unfolds, total, gradient) for home, gradient, total in rows if home.unfolds is not None]

        def fold() -> None:
            for home, gradient, total in rows:
                if len(home.own) < len(home.summed):
                    total.values.zero_()
                    total.write(home.own, gradient.read(home.own))
                else:
                    gradient.read_into(home.own, total.values)
            if folds:
                exchange(mesh.fold, folds, Rows.add)

        def unfold() -> None:
            if unfolds:
                exchange(mesh.unfold, unfolds)
            for home, gradient, total in rows:
                gradient.write(home.own, total.read(home.own))

        folded = mesh.lanes["fold"].submit(fold)
        reduced = mesh.lanes["reduce"].submit(lambda: mesh.slots[self.scope].all_reduce(flat), after=folded)
        return mesh.lanes["unfold"].submit(unfold, after=reduced)


class GradientSync:
    """The buckets of one plan. They launch in a fixed order, as the last backward pass fills them."""

    def __init__(self, state: ModelState, plan: Plan, mesh: Mesh, bucket_bytes: float) -> None:
        self._mesh = mesh
        self._members = np.isin(np.arange(mesh.topology.world), mesh.world.ranks)
        self._buckets: list[_Bucket] = []
        self._counted: list[tuple[ShardedTensor, Ints]] = []
        filling: dict[tuple[Scope, torch.dtype], _Bucket] = {}
        known: dict[tuple[Scope, bytes, bytes], _Homes | None] = {}  # Most layers are placed alike.
        for index, shard in reversed(list(enumerate(state.shards))):
            holders, width = plan.holders[shard.name], mesh.topology.width(shard.scope)
            counted = np.flatnonzero(one_holder(holders, index)[:, mesh.rank])
            placed = shard.scope, holders.tobytes(), plan.workers[shard.name].tobytes()
            if placed not in known:
                known[placed] = self._homes(shard, plan)
            homes = known[placed]
            for tensor in (tensor for tensor in shard.tensors.values() if tensor.trainable):
                tensor.on_gradient = self._arrived
                self._counted.append((tensor, counted))
                if homes is not None:
                    key = (shard.scope, tensor.state_dtype)
                    bucket = filling.setdefault(key, _Bucket(shard.scope))
                    bucket.members.append((tensor, homes))
                    bucket.bytes += shard.count * tensor.unit_size * tensor.state_dtype.itemsize // width
                    if bucket.bytes >= bucket_bytes:
                        self._buckets.append(filling.pop(key))
        self._buckets += filling.values()
        self._bucket_of = {tensor: i for i, bucket in enumerate(self._buckets) for tensor, _ in bucket.members}
        self.begin()

    def begin(self) -> None:
        """Start an attempt."""
        self._launched: list[Future[None]] = []
        self._awaited: list[set[ShardedTensor]] | None = None
        self._arrivals = 0

    def expect_last_backward(self) -> None:
        self._awaited = [{tensor for tensor, _ in bucket.members} for bucket in self._buckets]

    def launch_rest(self) -> None:
        while len(self._launched) < len(self._buckets):
            self._launch_next()
        self._mesh.meter.on_phase("sync")

    def finish(self) -> Tensor:
        """Wait for all sums. Returns this rank's part of the squared norm, which counts each unit once."""
        with self._mesh.meter.doing("communication"):
            for future in self._launched:
                future.result()
        norms = [torch.zeros(1, dtype=torch.float64, device=self._mesh.device)]
        for tensor, units in self._counted:
            if len(units):
                rows = tensor.gradient_rows().read(units).flatten(1)
                norms.append(torch.linalg.vector_norm(rows, dim=1))
        return torch.cat(norms).square().sum()

    def _homes(self, shard: Shard, plan: Plan) -> _Homes | None:
        topology, rank = self._mesh.topology, self._mesh.rank
        holders, width = plan.holders[shard.name], topology.width(shard.scope)
        workers = plan.workers[shard.name]
        homes, away = sync_homes(holders, self._members, width, workers)
        if (homes < 0).all():
            return None
        summed = np.flatnonzero(homes == rank % width)
        folds, unfolds = (
            Route.of(moves, rank) if len(moves.units) else None
            for moves in (away.select(workers[away.units, away.sources]), away.reverse())
        )
        return _Homes(summed, row_lookup(summed, shard.count), summed[holders[summed, rank]], folds, unfolds)

    def _arrived(self, tensor: ShardedTensor) -> None:
        self._arrivals += 1
        if self._arrivals == (len(self._counted) + 1) // 2:
            self._mesh.meter.on_phase("backward")
        if self._awaited is None or (index := self._bucket_of.get(tensor)) is None:
            return
        if index < len(self._launched):
            raise JobError(
                f"{tensor.name} got more gradient after its sum had begun; "
                "a weight shared between reentrant checkpoints needs use_reentrant=False"
            )
        self._awaited[index].discard(tensor)
        while len(self._launched) < len(self._buckets) and not self._awaited[len(self._launched)]:
            self._launch_next()

    def _launch_next(self) -> None:
        self._launched.append(self._buckets[len(self._launched)].launch(self._mesh))
