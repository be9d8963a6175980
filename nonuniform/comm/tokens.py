"""A replica's share of one pass, and each rank's slice of its tokens (sequence parallelism)."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from torch import Tensor

from nonuniform.comm import collectives
from nonuniform.comm.documents import Documents
from nonuniform.comm.group import Group
from nonuniform.comm.mesh import Mesh
from nonuniform.comm.side_losses import SideLosses
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints, Scope
from nonuniform.partition.plan import Plan
from nonuniform.partition.shares import Shares
from nonuniform.partition.splits import apportion, split_rows


class Scoped(Protocol):
    """A `Shard`."""

    scope: Scope
    has_view: bool


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward pass of this rank's replica, or of its team if that is pooled. There may be none."""

    samples: range
    """Positions in the run's stream of samples."""
    last: bool
    training: bool
    mesh: Mesh
    plan: Plan
    side_losses: SideLosses = field(default_factory=SideLosses)
    shares: Shares | None = None
    """The step's division of work, of which this is pass number `index`. None in a loop that chooses its own passes."""
    index: int = 0
    left_out: tuple[int, int] = (0, 0)
    """If it is `cropped`: how many of the pass's samples come before `samples`, and how many after."""

    def spread(self, seq_len: int, stage: int, replica: int) -> tuple[Ints, list[int]]:
        """The live ranks of `stage` that have the tokens of this pass of `replica`, in order, and how many each has.

        They are a TP group, or an EP group if the replica's team is pooled.
        """
        layout, pooled = self.mesh.layout, self._is_pooled(replica)
        ranks = layout.scopes[Scope.REPLICA].ranks[stage * layout.dp + replica]
        if pooled:
            ranks = layout.group(Scope.GROUP, ranks[0])
        ranks = ranks[self.mesh.members[ranks]]
        speeds = self.plan.speeds[ranks]
        samples = len(self.samples) + sum(self.left_out)
        if self.shares is not None:
            samples = len(self.shares.samples(replica, self.index))
        attention = layout.scope_of(Scope.ATTENTION)
        if pooled:
            return ranks, apportion(samples * seq_len, speeds).tolist()
        if attention is Scope.REPLICA:
            return ranks, split_rows(samples * seq_len, speeds).tolist()
        # Each of attention's groups takes whole sequences.
        firsts = np.flatnonzero(np.diff(layout.scopes[attention].group_of[ranks], prepend=-1))
        sequences = apportion(samples, np.add.reduceat(speeds, firsts))
        if len(firsts) == len(ranks):
            return ranks, (sequences * seq_len).tolist()
        rows = map(split_rows, (sequences * seq_len).tolist(), np.split(speeds, firsts[1:]))
        return ranks, np.concatenate(list(rows)).tolist()

    def tokens(self, seq_len: int, documents: Ints | Tensor | None = None) -> "TokenSlice":
        """Share out the tokens among the ranks of the TP group, or of a pooled team's EP group, by speed.

        Args:
            seq_len: The tokens of each sample.
            documents: For packed sequences, [samples, seq_len] on the host: for each token, a number that changes
                where a document begins, or -1 for padding. Attention and positions restart at each document.
        """
        mesh, packed = self.mesh, None
        if documents is not None:
            numbers, shape = np.asarray(documents), (len(self.samples), seq_len)
            if numbers.shape != shape:
                raise InputError(f"documents has the shape {numbers.shape}, but the pass has {shape}")
            packed = Documents(numbers, mesh.device)
        _, rows = self.spread(seq_len, int(mesh.layout.stage[mesh.rank]), int(mesh.layout.replica[mesh.rank]))
        group = mesh.ep if self.pooled else mesh.tp
        return _slice(self, seq_len, group, rows, -self.left_out[0] * seq_len, [], packed)

    @property
    def pooled(self) -> bool:
        """Whether the tokens are spread over the EP group, wherever sequences end."""
        return self._is_pooled(int(self.mesh.layout.replica[self.mesh.rank]))

    def cropped(self, seq_len: int) -> "MicroBatch":
        """The same pass with only the samples that attention and the vocabulary need on this rank.

        With narrow `parallel.degrees` or a pooled team, that spares loading the samples of the other ranks.

        Args:
            seq_len: The tokens of each sample.
        """
        scopes = [self.mesh.layout.scope_of(part) for part in (Scope.ATTENTION, Scope.VOCABULARY)]
        if Scope.REPLICA in scopes and not self.pooled:
            return self
        tokens = self.tokens(seq_len)
        spans = [tokens.in_scope(scope).span for scope in scopes]
        return self._part(_samples_of(slice(min(s.start for s in spans), max(s.stop for s in spans)), seq_len))

    def _part(self, kept: slice) -> "MicroBatch":
        before, after = self.left_out
        left_out = before + kept.start, after + len(self.samples) - kept.stop
        return replace(self, samples=self.samples[kept], left_out=left_out)

    def _is_pooled(self, replica: int) -> bool:
        return self.shares is not None and bool(self.shares.pooled[replica // self.mesh.layout.team_size])


@dataclass(frozen=True)
class TokenSlice:
    """Between blocks, this rank has the rows `mine` of the micro-batch's [samples * seq_len] tokens.

    The members of `group` have the rows `span` between them, `rows[i]` each, in order.
    """

    batch: MicroBatch
    seq_len: int
    rows: list[int]
    mine: slice
    turns: list[int] = field(default_factory=list)
    """The places in this pass's backward at which a transfer is in flight, for work that can wait until then."""
    documents: Documents | None = None
    """None if each sample is one document, without padding."""
    group: Group = field(kw_only=True)
    """The TP group, or a pooled team's EP group. In a view from `within`, it is a narrower one."""

    @property
    def mesh(self) -> Mesh:
        return self.batch.mesh

    @cached_property
    def span(self) -> slice:
        """The rows of the whole group. They may reach beyond a cropped batch, on both sides."""
        start = self.mine.start - sum(self.rows[: self.group.index])
        return slice(start, start + sum(self.rows))

    def within(self, shard: Scoped) -> "TokenSlice":
        """The same tokens, as a slice of the group that holds `shard` whole. It gathers and sums in that group only.

        Args:
            shard: A `Shard` whose scope is the TP group or a part of it.
        """
        if not shard.has_view:
            shard.has_view = True
        return self.in_scope(shard.scope)

    def in_scope(self, scope: Scope) -> "TokenSlice":
        """`within`, for any shard of `scope`."""
        group = self.mesh.token_groups[scope]
        if group is self.group:
            return self
        if scope not in self._views:
            first = self.group.index - group.index
            rows, start = self.rows[first : first + group.size], self.span.start + sum(self.rows[:first])
            self._views[scope] = _slice(self.batch, self.seq_len, group, rows, start, self.turns, self.documents)
        return self._views[scope]

    @cached_property
    def _views(self) -> dict[Scope, "TokenSlice"]:
        return {}

    def cropped(self) -> "TokenSlice":
        """The same slice, of a batch that has only the samples in which the group has tokens."""
        return self._cropped or self

    @cached_property
    def _cropped(self) -> "TokenSlice | None":
        """None if nothing is left out, since a slice that held itself would outlive its pass."""
        kept = _samples_of(self.span, self.seq_len)
        if kept.start <= 0 and kept.stop >= len(self.batch.samples):
            return None
        documents = None if self.documents is None else self.documents.of_samples(kept)
        start = self.span.start - kept.start * self.seq_len
        return _slice(self.batch._part(kept), self.seq_len, self.group, self.rows, start, self.turns, documents)

    def loose(self, rows: list[int], group: Group) -> "TokenSlice":
        """A slice of other rows in this pass, which belong to no sample, for layers that treat each token alone.

        Args:
            rows: How many each member has.
            group: The ranks that have them.
        """
        return _slice(self.batch, self.seq_len, group, rows, 0, self.turns, None)

    def gather(self, values: Tensor) -> Tensor:
        """[my tokens, ...] -> [the group's tokens, ...]"""
        return collectives.gather(values, self.rows, self.group)

    def reduce_scatter(self, values: Tensor) -> Tensor:
        """[the group's tokens, ...], a partial sum -> [my tokens, ...]"""
        return collectives.reduce_scatter(values, self.rows, self.group)

    def count_work(self, multiply_adds: int) -> None:
        """Report a layer's work, so that a busy rank is not taken for a slow one.

        Args:
            multiply_adds: Those of this rank's forward pass.
        """
        self.mesh.meter.work += multiply_adds


def _slice(
    batch: MicroBatch,
    seq_len: int,
    group: Group,
    rows: list[int],
    start: int,
    turns: list[int],
    documents: Documents | None,
) -> TokenSlice:
    """This rank's slice, where the first member's rows begin at `start`."""
    start += sum(rows[: group.index])
    return TokenSlice(batch, seq_len, rows, slice(start, start + rows[group.index]), turns, documents, group=group)


def _samples_of(tokens: slice, seq_len: int) -> slice:
    """The samples that the rows `tokens` lie in. An empty run inside a sample lies in that sample."""
    return slice(tokens.start // seq_len, -(-tokens.stop // seq_len))
