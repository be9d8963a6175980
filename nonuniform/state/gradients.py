"""Gradient sync: every holder of a unit ends with the same bits of the sum over its holders."""

import itertools
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.copies import to_device
from nonuniform.errors import InputError, JobError
from nonuniform.partition.layout import Ints, Layout, Scope
from nonuniform.partition.moves import one_holder
from nonuniform.partition.plan import Plan
from nonuniform.state.bucket import Bucket, BucketSum, Homes
from nonuniform.state.model import ModelState
from nonuniform.state.pieces import Pieces, PieceTensor
from nonuniform.state.sharded import ReplicatedTensor, Shard, ShardedTensor


class GradientSync:
    """The buckets of one plan. They launch in a fixed order, last chunk first, as the last backward pass fills them.

    That keeps the ranks' collectives in one order only if the ranks of a replica, and of an EP group, fill each
    bucket between the same two collectives of theirs, and lenders and helpers between the same two exchanges. They do
    if they use the same weights; `fill_order` tells.
    """

    def __init__(self, state: ModelState, plan: Plan, mesh: Mesh, bucket_bytes: float) -> None:
        self._mesh, self._state, self._plan = mesh, state, plan
        self._buckets: list[Bucket] = []
        self._positions: dict[int, range] = {}
        """Of each chunk's buckets. A tied weight is summed with its lowest chunk, whose backward is last."""
        self._counted: list[tuple[ShardedTensor, Ints]] = []
        by_chunk: dict[int, list[tuple[Shard, Homes]]] = defaultdict(list)
        known: dict[tuple[Scope, int, bytes, bytes], Homes | None] = {}  # Most layers are placed alike.
        local = set(state.local)
        turns: dict[int, Iterator[int]] = {}
        state.fetcher.on_gradient = self._arrived
        for index, shard in reversed(list(enumerate(state.shards))):
            holders = plan.holders[shard.name]
            placed = shard.scope, shard.count, holders.key, plan.computing[shard.name].key
            in_buckets = not isinstance(shard, Pieces)  # The fetcher sums those.
            if in_buckets and placed not in known:
                known[placed] = Homes.find(shard, plan, mesh)
            if in_buckets and (homes := known[placed]) is not None:
                by_chunk[min(state.sets[index].chunks)].append((shard, homes))
            for tensor in _trained(shard):
                tensor.on_gradient = self._arrived if shard in local else _refuse_gradient
            # Sets of one size take turns to be counted in the norm. Turns by unit would need copies of the rows.
            turn = next(turns.setdefault(shard.count * state.sets[index].gradient_bytes, itertools.count(len(turns))))
            if shard in local:
                counted = np.flatnonzero(holders.pick(np.arange(shard.count), np.full(shard.count, turn)) == mesh.rank)
                self._counted += [(tensor, counted) for tensor in _trained(shard)]
        for chunk in reversed(range(plan.layout.chunks)):
            start = len(self._buckets)
            self._buckets += _fill_buckets(by_chunk[chunk], plan.layout, bucket_bytes)
            self._positions[chunk] = range(start, len(self._buckets))
        self._takes_part = [
            any(len(homes.summed) or len(homes.others) for _, homes in bucket.members) for bucket in self._buckets
        ]
        self._paused: list[ReplicatedTensor] = []
        self._bucket_of = {tensor: i for i, bucket in enumerate(self._buckets) for tensor, _ in bucket.members}
        self.begin()

    def begin(self, overlap: bool = False, differed: bool = False) -> None:
        """Start an attempt. Without `overlap`, no bucket starts before `launch_rest`.

        `differed` says that the ranks have once filled their buckets at different points, and so may again.
        """
        self._resume_hooks()
        # With FSDP the buckets are small, and would share a communicator with its launches.
        self._overlap, self._differed = overlap and not self._state.fetcher.weights, differed
        self._sharing: list[Callable[[], object]] = []
        self._sums: list[BucketSum | None] = []
        """None for a bucket in which this rank has no part."""
        self._awaited: dict[int, set[ShardedTensor]] = {}
        """For each bucket whose last backward has begun, the tensors that have yet to get their gradient."""
        self._own_norms: list[Tensor] = []
        self.arrivals = 0
        self._is_summed = False
        self._filled_at: list[list[int]] = []
        """For each full bucket, how many collectives each of the mesh's `token_groups` had started by then."""
        self._lent_by: list[Counter[Scope]] = []
        """Likewise, the exchanges of loans."""
        self._mesh.loan_exchanges.clear()

    def pause_hooks(self) -> None:
        """Until a last backward, spare ordinary parameters their hooks, which can cost a fifth of a small pass."""
        ordinary = (tensor for tensor, _ in self._counted if isinstance(tensor, ReplicatedTensor))
        self._paused += [tensor for tensor in ordinary if tensor.pause_collecting()]

    def expect_last_backward(self, chunk: int = 0) -> None:
        """Call it before a chunk's last backward, whose hooks then launch its buckets."""
        self._resume_hooks()
        for index in self._positions[chunk]:
            self._awaited[index] = {tensor for tensor, _ in self._buckets[index].members}

    def launch_through(self, chunk: int) -> None:
        """Launch what is left of the buckets of `chunk` and of the later chunks, unless there is no overlap.

        Every rank calls it where that chunk's last backward has its place in the global order, whether it runs the
        chunk or not, and before it starts the transfer that follows.
        """
        self._resume_hooks()
        while len(self._filled_at) < self._positions[chunk].stop:
            self._note_filled()
            if self._overlap:
                self._launch_next()

    def launch_rest(self) -> None:
        if self._is_summed:
            return
        self._state.fetcher.end()
        self._sharing = self._state.fetcher.start_sharing()
        self.launch_through(0)
        while len(self._sums) < len(self._buckets):
            self._launch_next()
        with self._mesh.meter.doing("communication"):
            for _ in range(BucketSum.STAGES - 1):
                self._advance()
        self._mesh.reach("sync")

    def fill_order(self, loans: Collection[Scope]) -> list[int]:
        """Digests of when the buckets filled, among the launches of each of the `token_groups`, and of `loans`."""
        groups = len(self._mesh.token_groups)
        if self._differed:
            return [-1 - self._mesh.rank] * (groups + len(loans))  # Unlike any peer's, which tells newcomers too.
        lent = (np.array([counts[scope] for counts in self._lent_by]) for scope in loans)
        return [zlib.crc32(counts.tobytes()) for counts in (*np.array(self._filled_at).reshape(-1, groups).T, *lent)]

    def wait(self) -> None:
        """Wait for all sums."""
        with self._mesh.meter.doing("communication"):
            while self._sharing:
                self._sharing.pop()()
            while self._sums:
                if (under_way := self._sums.pop(0)) is not None:
                    under_way.finish()
        self._is_summed = True

    def undo(self) -> None:
        """After `wait`: leave each unit's sum with one rank, so that another sum gives it back with all added since."""
        self._state.fetcher.resume()  # Only a piece's server counts in its sum.
        for shard, tensor in self._state.tensors():
            if tensor.trainable and not isinstance(tensor, PieceTensor):
                gradient = tensor.gradient_rows()
                others = np.flatnonzero(one_holder(self._plan.computing[shard.name]) != self._mesh.rank)
                rows = gradient.row_of[others]
                gradient.values.index_fill_(0, to_device(rows[rows >= 0], self._mesh.device), 0)
        arrivals = self.arrivals
        self.begin(differed=self._differed)
        self.arrivals = arrivals

    def finish(self) -> Tensor:
        """Wait for all sums. Returns this rank's part of the squared norm, which counts each unit once."""
        self.wait()
        norms = [torch.zeros(1, dtype=torch.float64, device=self._mesh.device)]
        for tensor, units in self._counted:
            if len(units):
                rows = tensor.gradient_rows().read(units).flatten(1)
                norms.append(torch.linalg.vector_norm(rows, dim=1))
        return torch.cat(norms).square().sum()

    def own_norm(self) -> Tensor:
        """After `finish`: the norm of this rank's gradient as it was before the sum."""
        own = (t for t, _ in self._counted if t not in self._bucket_of and not isinstance(t, PieceTensor))
        unsummed = (t.gradient for t in own if t.gradient is not None)
        zero = torch.zeros((), dtype=torch.float64, device=self._mesh.device)
        sent = [*self._own_norms, *self._state.fetcher.own_norms]
        return torch.stack([zero, *sent, *map(torch.linalg.vector_norm, unsummed)]).norm()

    def _resume_hooks(self) -> None:
        while self._paused:
            self._paused.pop().resume_collecting()

    def _arrived(self, tensor: ShardedTensor) -> None:
        self.arrivals += 1
        if self.arrivals == (len(self._counted) + 1) // 2:
            self._mesh.reach("backward")
        if (index := self._bucket_of.get(tensor, -1)) not in self._awaited:
            return
        if index < len(self._filled_at):
            raise JobError(
                f"{tensor.name} got more gradient after its sum had begun; "
                "a weight shared between reentrant checkpoints needs use_reentrant=False"
            )
        self._awaited[index].discard(tensor)
        while self._awaited.get(len(self._filled_at)) == set():
            self._note_filled()
            if self._overlap:
                self._launch_next()

    def _note_filled(self) -> None:
        self._filled_at.append([group.launches for group in self._mesh.token_groups.values()])
        self._lent_by.append(self._mesh.loan_exchanges.copy())

    def _launch_next(self) -> None:
        """Each launch takes the buckets before it one stage further, so the order does not depend on timing."""
        index = len(self._sums)
        if not self._takes_part[index] and not any(self._sums[1 - BucketSum.STAGES :]):
            self._sums.append(None)
            return
        self._mesh.reach("gradient")
        with self._mesh.meter.doing("communication"):
            self._advance()
            launched = BucketSum(self._buckets[index], self._mesh) if self._takes_part[index] else None
        self._sums.append(launched)
        if launched is not None:
            self._own_norms += launched.own_norms

    def _advance(self) -> None:
        for under_way in filter(None, self._sums[1 - BucketSum.STAGES :]):
            under_way.advance()


def _trained(shard: Shard) -> list[ShardedTensor]:
    return [tensor for tensor in shard.tensors.values() if tensor.trainable]


def _fill_buckets(shards: Sequence[tuple[Shard, Homes]], layout: Layout, bucket_bytes: float) -> list[Bucket]:
    """In the order of their last tensors, in which backward is expected to fill them."""
    members = [(shard, tensor, homes) for shard, homes in shards for tensor in _trained(shard)]
    filling: dict[tuple[Scope, torch.dtype], Bucket] = {}
    ends: dict[Bucket, int] = {}
    for position, (shard, tensor, homes) in enumerate(members):
        size = shard.count * tensor.unit_size * tensor.state_dtype.itemsize // layout.scopes[shard.scope].width
        key, bucket = (shard.scope, tensor.state_dtype), Bucket(shard.scope)
        if 2 * size < bucket_bytes:  # A larger tensor has a bucket to itself, and so is summed without a copy.
            bucket = filling.pop(key, bucket)
            if bucket.bytes + size < bucket_bytes:
                filling[key] = bucket
        bucket.members.append((tensor, homes))
        bucket.bytes += size
        ends[bucket] = position
    return sorted(ends, key=ends.__getitem__)


def _refuse_gradient(tensor: ShardedTensor) -> NoReturn:
    raise InputError(
        f"{tensor.name} is used by a chunk that does not list it; list its module in each chunk that runs it"
    )
