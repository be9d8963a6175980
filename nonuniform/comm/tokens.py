"""A replica's share of one pass, and each rank's slice of its tokens (sequence parallelism)."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from nonuniform.comm import collectives
from nonuniform.comm.documents import Documents
from nonuniform.comm.mesh import Mesh
from nonuniform.comm.side_losses import SideLosses
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints, Scope
from nonuniform.partition.plan import Plan
from nonuniform.partition.shares import Shares
from nonuniform.partition.splits import apportion


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward pass of this rank's replica. There may be none."""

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

    def spread(self, seq_len: int, stage: int, replica: int) -> tuple[Ints, list[int]]:
        """The live ranks of `stage` that have the tokens of this pass of `replica`, in order, and how many each has."""
        layout = self.mesh.layout
        ranks = layout.scopes[Scope.REPLICA].ranks[stage * layout.dp + replica]
        ranks = ranks[self.mesh.members[ranks]]
        samples = self.samples if self.shares is None else self.shares.samples(replica, self.index)
        return ranks, apportion(len(samples) * seq_len, self.plan.speeds[ranks]).tolist()

    def tokens(self, seq_len: int, documents: Ints | Tensor | None = None) -> "TokenSlice":
        """Share out the tokens among the ranks of the TP group, by speed.

        Args:
            seq_len: The tokens of each sample.
            documents: For packed sequences, [samples, seq_len] on the host: for each token, a number that changes
                where a document begins, or -1 for padding. Attention and positions restart at each document.
        """
        packed = None
        if documents is not None:
            numbers, shape = np.asarray(documents), (len(self.samples), seq_len)
            if numbers.shape != shape:
                raise InputError(f"documents has the shape {numbers.shape}, but the pass has {shape}")
            packed = Documents(numbers, self.mesh.device)
        replica = self.mesh.tp
        rows = apportion(len(self.samples) * seq_len, self.plan.speeds[replica.ranks]).tolist()
        start = sum(rows[: replica.index])
        return TokenSlice(self, seq_len, rows, slice(start, start + rows[replica.index]), documents=packed)


@dataclass(frozen=True)
class TokenSlice:
    """Between blocks, this rank has the rows `mine` of the micro-batch's [samples * seq_len] tokens."""

    batch: MicroBatch
    seq_len: int
    rows: list[int]
    mine: slice
    turns: list[int] = field(default_factory=list)
    """The places in this pass's backward at which a transfer is in flight, for work that can wait until then."""
    documents: Documents | None = None
    """None if each sample is one document, without padding."""

    @property
    def mesh(self) -> Mesh:
        return self.batch.mesh

    def gather(self, values: Tensor) -> Tensor:
        """[my tokens, ...] -> [all tokens, ...]"""
        return collectives.gather(values, self.rows, self.mesh.tp)

    def reduce_scatter(self, values: Tensor) -> Tensor:
        """[all tokens, ...], a partial sum -> [my tokens, ...]"""
        return collectives.reduce_scatter(values, self.rows, self.mesh.tp)

    def count_work(self, multiply_adds: int) -> None:
        """Report a layer's work, so that a busy rank is not taken for a slow one.

        Args:
            multiply_adds: Those of this rank's forward pass.
        """
        self.mesh.meter.work += multiply_adds
