"""Which pieces of a token file share a sample. Resumed runs rely on it, so it is part of the checkpoint format."""

import bisect
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from moe.data.tokens import BEGINS, IGNORED
from nonuniform.partition.layout import Ints, Mask

WINDOW_TOKENS = 1 << 22
WINDOW_SAMPLES = 128
"""For long sequences, the window grows to so many of them."""
MOST_WINDOW_TOKENS = 1 << 25


class Rules(NamedTuple):
    seq_len: int
    by_document: bool
    marked: bool
    """Whether the values have marks. Else they are ids, and documents end at `end_token`."""
    end_token: int | None = None

    def begins(self, values: np.ndarray) -> Ints:
        """Where a document begins, but for the first value."""
        return 1 + np.flatnonzero(values[1:] & BEGINS if self.marked else values[:-1] == self.end_token)


class Pieces(NamedTuple):
    """Each is [pieces]. A piece of n tokens has n - 1 targets."""

    starts: Ints
    lengths: Ints
    counted: Ints
    """Its targets that count in the loss."""
    is_cut: Mask
    """Whether its document goes on. The next piece then begins with this one's last token, so no target is lost."""


def windows(read: Callable[[int, int], np.ndarray], count: int, rules: Rules) -> Iterator[Pieces]:
    """The pieces of `count` values, a few million at a time. `read(start, count)` gives values."""
    room = rules.seq_len + 1
    size = max(WINDOW_TOKENS, min(WINDOW_SAMPLES * rules.seq_len, MOST_WINDOW_TOKENS)) + room
    start = 0
    while start < count - 1:
        values = read(start, min(size, count - start))
        pieces = _pieces(values, rules)
        # A piece near the window's end may go on beyond it, so the next window begins there.
        settled = len(pieces.starts)
        if start + len(values) < count:
            settled = int(np.searchsorted(pieces.starts, len(values) - room))
        kept = np.arange(settled)
        if not rules.by_document:
            kept = kept[pieces.lengths[:settled] == room]
        yield Pieces(start + pieces.starts[kept], pieces.lengths[kept], pieces.counted[kept], pieces.is_cut[kept])
        start += int(pieces.starts[settled]) if settled < len(pieces.starts) else len(values) - 1


def _pieces(values: np.ndarray, rules: Rules) -> Pieces:
    """A document of one token has no target, and gives no piece."""
    begins = np.append(0, rules.begins(values)) if rules.by_document else np.zeros(1, np.int64)
    ends = np.append(begins[1:], len(values))
    parts = -(-(ends - begins - 1) // rules.seq_len)
    part = np.arange(parts.sum()) - (parts.cumsum() - parts).repeat(parts)
    starts = begins.repeat(parts) + part * rules.seq_len
    left = ends.repeat(parts) - starts
    lengths = np.minimum(left, rules.seq_len + 1)
    counted = lengths - 1
    if rules.marked:
        ignored = np.cumsum((values & IGNORED) != 0, dtype=np.int32)
        counted -= ignored[starts + lengths - 1] - ignored[starts]
    return Pieces(starts, lengths, counted, left > lengths)


def best_fit(lengths: Ints, room: int) -> Ints:
    """[pieces]: the sample of each. Samples are numbered in the order of their first pieces.

    From the longest down, each piece goes into the fullest sample that has room for it.
    """
    samples = np.empty(len(lengths), np.int64)
    by_gap: dict[int, list[int]] = {}
    gaps: list[int] = []  # the keys of `by_gap`, sorted
    opened = 0
    order = np.argsort(-lengths, kind="stable")
    for piece, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect.bisect_left(gaps, length)
        if at == len(gaps):
            sample, gap = opened, room
            opened += 1
        else:
            gap = gaps[at]
            sample = by_gap[gap].pop()
            if not by_gap[gap]:
                del by_gap[gap], gaps[at]
        samples[piece] = sample
        gap -= length
        if gap not in by_gap:
            by_gap[gap] = []
            bisect.insort(gaps, gap)
        by_gap[gap].append(sample)
    first_pieces = np.unique(samples, return_index=True)[1]
    return np.argsort(np.argsort(first_pieces))[samples]
