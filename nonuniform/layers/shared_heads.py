"""How the ranks that compute with the same heads divide a pass's tokens, and exchange those heads' keys and values."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.collectives import start_all_to_all
from nonuniform.comm.documents import Documents
from nonuniform.comm.tokens import TokenSlice
from nonuniform.layers.token_run import token_run, whole_samples
from nonuniform.partition.layout import Floats, Ints, Mask
from nonuniform.partition.leftovers import head_shares, shared_heads
from nonuniform.state.sharded import Shard


class SharedHeads:
    """Heads that one set of ranks computes with, as one rank of the group sees them.

    A rank outside the set has no heads and no tokens of them. It goes through the same operations all the same, so
    that the group's collectives and gradient buckets keep one order.

    Queries are cut to equalise all their work, which grows with the keys that they see. Keys and values cost the same
    for each token, so they are cut by number, and no rank waits for a longer run.
    """

    def __init__(
        self, ids: Ints, members: Mask, shares: Floats, tokens: TokenSlice, window: int | None, token_cost: int
    ) -> None:
        """`members` and `shares` are [the group's ranks]. A query's products cost as much as `token_cost` scores."""
        self.ids, self.members = ids, members
        self._group, self._window = tokens.group, window
        index = tokens.group.index
        self.mine = ids if members[index] else ids[:0]
        """The heads, if this rank is among their ranks."""
        documents = tokens.documents or whole_samples(len(tokens.batch.samples), tokens.seq_len, tokens.mesh.device)
        work = _work_before(documents, window, token_cost)
        portions = np.append(0, shares.cumsum())
        portions /= portions[-1]
        self._query_bounds = work.searchsorted(portions * work[-1])
        self._key_bounds = np.round(portions * (len(work) - 1)).astype(np.int64)
        self.queries = token_run(documents, *self._query_bounds[index : index + 2].tolist())
        """The tokens whose queries and output this rank computes."""
        self.keys = token_run(documents, *self._key_bounds[index : index + 2].tolist())
        """Those whose keys and values it projects."""
        self.seen = slice(self.queries.first_key(window), self.queries.stop)
        """Those whose keys and values its queries see."""
        self.scores = int(work[self.queries.stop] - work[self.queries.start]) - token_cost * len(self.queries)
        """The pairs of a query and a key that this rank computes for each head."""

    def start_exchange(self, key_value: Tensor) -> Callable[[], Tensor]:
        """Send [len(keys), ...] to the ranks whose queries see it. The result waits for the tokens `seen`."""
        starts, stops = self._query_bounds[:-1], self._query_bounds[1:]
        firsts, busy = stops.copy(), starts < stops
        firsts[busy] = self.queries.documents.starts[starts[busy]]
        if self._window is not None:
            firsts = np.maximum(firsts, starts - self._window + 1)
        lows, highs = (np.clip(edges - self.keys.start, 0, len(self.keys)).tolist() for edges in (firsts, stops))
        wanted = [key_value[low:high] for low, high in zip(lows, highs, strict=True) if low < high]
        send = [high - low for low, high in zip(lows, highs, strict=True)]
        receive = np.diff(self._key_bounds.clip(self.seen.start, self.seen.stop)).tolist()
        return start_all_to_all(torch.cat(wanted or [key_value[:0]]), send, receive, self._group)


def find_shared(heads: Shard, tokens: TokenSlice, window: int | None, token_cost: int) -> list[SharedHeads]:
    """The heads that several ranks of the tokens' group compute with, by their sets of ranks."""
    ranks = tokens.group.ranks
    if len(ranks) == 1:
        return []
    computing = heads.computing[:, ranks]
    if not (sets := shared_heads(computing)):
        return []
    shares = head_shares(computing, tokens.batch.plan.speeds[ranks])
    return [SharedHeads(ids, computing[ids[0]], shares[ids[0]], tokens, window, token_cost) for ids in sets]


def whole_heads(heads: Shard, sharing: list[SharedHeads]) -> Ints:
    """Those of this rank's heads that it does not share."""
    return np.setdiff1d(heads.ids, np.concatenate([shared.ids for shared in sharing]), assume_unique=True)


@lru_cache(maxsize=8)
def _work_before(documents: Documents, window: int | None, token_cost: int) -> Ints:
    """[tokens + 1]: the work of one head for all queries before each token, counted in scores."""
    seen = token_run(documents, 0, len(documents.starts)).keys_seen(window)
    return np.append(0, (seen + token_cost).cumsum())
