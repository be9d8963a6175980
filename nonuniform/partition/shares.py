"""How one step's work is divided: each replica's samples, the passes, and the tokens that are lent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Layout, Mask


class Loans(NamedTuple):
    """In each pass, group `lenders[i]` has `shares[i]` of its tokens computed by group `helpers[i]`.

    That is a mean over the layers; see `Shares.stride`. Both groups are in one stage, run only that stage's own chunks,
    and have as many passes. No group both lends and helps.
    """

    lenders: Ints
    helpers: Ints
    shares: Floats


NO_LOANS = Loans(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))


@dataclass(frozen=True, eq=False)
class Shares:
    """Every rank derives the same from the plan."""

    batch: Ints
    """[dp]: the samples of each replica. In a pooled team only their sum counts."""
    passes: Ints
    """[teams]"""
    pooled: Mask
    """[teams]: whether a pass's samples are the whole team's, with their tokens spread over the EP group."""
    dense: Loans = NO_LOANS
    """Of the dense MLPs' tokens, between TP groups."""
    experts: Loans = NO_LOANS
    """Of the experts' tokens, between EP groups."""
    fetch_keys: bool = False
    """Whether latent attention fetches a cut sequence's earlier keys and values, instead of expanding their latents."""
    seq_len: int | None = None
    """The tokens of a sample by which loans are sized, since a helper does not know those of its lenders."""
    stride: float = 1.0
    """One layer in so many lends, and for all of them, so that the helpers read only that layer's weights again."""
    lends_for: Mapping[str, int] = field(default_factory=dict)
    """By the name of an MLP's or experts' set: for how many layers it lends. The default is 1."""

    @classmethod
    def plain(cls, layout: Layout, batch: Ints, micro_batch: int) -> "Shares":
        """Each replica takes its whole samples, at most `micro_batch` in a pass."""
        passes = -(-batch.reshape(layout.teams, -1).max(axis=1) // micro_batch)
        return cls(batch, passes, np.zeros(layout.teams, bool))

    @property
    def widest_pass(self) -> int:
        """The most samples that a replica has in one pass."""
        largest = self.batch.reshape(len(self.passes), -1).max(axis=1)
        return int((-(-largest // np.maximum(self.passes, 1))).max())

    def are_plain(self, micro_batch: int) -> bool:
        """Whether nothing is lent or pooled, and no pass has over `micro_batch` samples of a replica."""
        by_tokens = self.pooled.any() or len(self.dense.shares) or len(self.experts.shares)
        return not by_tokens and self.widest_pass <= micro_batch

    def samples(self, replica: int, index: int) -> range:
        """The positions in the step's batch of a replica's `index`th pass. The first passes are the larger."""
        team_size = len(self.batch) // len(self.passes)
        team = replica // team_size
        first, end = (team * team_size, (team + 1) * team_size) if self.pooled[team] else (replica, replica + 1)
        size, larger = divmod(int(self.batch[first:end].sum()), int(self.passes[team]))
        start = int(self.batch[:first].sum()) + index * size + min(index, larger)
        return range(start, start + size + (index < larger))
