"""Attention in a pooled pass, where a rank's tokens may begin inside a sequence that ranks before it have begun."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from nonuniform.comm import collectives
from nonuniform.comm.tokens import TokenSlice
from nonuniform.errors import JobError
from nonuniform.layers.token_run import token_run, whole_samples
from nonuniform.state.sharded import Shard


def cuts_sequences(tokens: TokenSlice) -> bool:
    """Whether the pass is pooled, and some rank's tokens end inside a sequence. All of its ranks agree."""
    return tokens.batch.pooled and any(rows % tokens.seq_len for rows in tokens.rows)


class CutSequences:
    """Fetches the earlier tokens that this rank's tokens see. They go only between ranks that share a sequence.

    Args:
        tokens: The slice of the pooled group.
        heads: Attention's heads, of which a rank with tokens has all.
        window: A token sees only this many tokens, itself included.
    """

    def __init__(self, tokens: TokenSlice, heads: Shard, window: int | None) -> None:
        self.tokens = own = tokens.within(heads).cropped()
        """This rank's tokens alone, among the samples that they lie in."""
        if own.group.size > 1:
            raise JobError("a pass is pooled, but attention is shared among several ranks")
        self._group, self._window = tokens.group, window
        self._documents = own.documents or whole_samples(len(own.batch.samples), own.seq_len, own.mesh.device)
        self.run = token_run(self._documents, own.mine.start, own.mine.stop)
        self._send, self._receive = self._counts(tokens.rows)

    def with_earlier(self, values: Tensor) -> Tensor:
        """[my tokens, ...] -> [the earlier tokens that they see, and then my tokens, ...]"""
        return self.start_fetch(values)()

    def start_fetch(self, values: Tensor) -> Callable[[], Tensor]:
        """Start `with_earlier`, and return the call that finishes it."""
        outgoing = torch.cat([values[:0], *(values[-count:] for count in self._send if count)])
        earlier = collectives.start_all_to_all(outgoing, self._send, self._receive, self._group)
        return lambda: torch.cat([earlier(), values])

    def _counts(self, rows: list[int]) -> tuple[list[int], list[int]]:
        """How many of this rank's last tokens each member gets, and how many of each member's this rank gets."""
        index, run = self._group.index, self.run
        bounds = list(accumulate(rows, initial=run.start - sum(rows[:index])))
        send, receive = [0] * len(rows), [0] * len(rows)
        first = run.first_key(self._window)
        for member in reversed(range(index)):
            if bounds[member + 1] <= first:
                break
            receive[member] = bounds[member + 1] - max(bounds[member], first)
        for member in range(index + 1, len(rows)):
            if bounds[member] >= self._documents.bounds[-1]:
                break
            if rows[member]:
                first = token_run(self._documents, bounds[member], bounds[member] + 1).first_key(self._window)
                send[member] = max(run.stop - max(first, run.start), 0)
        return send, receive
