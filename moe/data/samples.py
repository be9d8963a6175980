"""Which tokens the n-th sample of a run holds. Nothing here depends on rank or layout."""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moe.data.index import IndexReader
from moe.data.reader import TokenReader
from moe.data.tokens import IGNORED, MARK_BITS, TokenFile
from nonuniform.partition.layout import Ints, Mask

ROUNDS = 8
PADDING = -1


class Batch(NamedTuple):
    ids: Ints
    """[samples, seq_len + 1]: inputs are `[:, :-1]` and targets `[:, 1:]`."""
    counted: Mask | None = None
    """[samples, seq_len]: whether each target counts in the loss. None if the data has no masks."""
    documents: Ints | None = None
    """[samples, seq_len]: the number of each input's document in its sample, or -1 for padding. None in a stream."""


class Totals(NamedTuple):
    counted: int
    """Targets that count in the loss."""
    tokens: int
    """Inputs that are no padding."""


class Samples:
    """Sample i is `tokens[i*seq_len : (i+1)*seq_len + 1]`, or the pieces that the tokens' index lists for it.

    A position counts samples since the start of the run, and wraps over epochs.
    """

    def __init__(self, tokens: TokenFile, seq_len: int, shuffle: bool, seed: int | str) -> None:
        if (tokens.marked or tokens.index) and not (tokens.index and tokens.index.seq_len == seq_len):
            raise ValueError(f"packed or masked tokens need an index for a seq_len of {seq_len}")
        self.tokens = tokens
        self.seq_len = seq_len
        self.shuffle = shuffle
        self.seed = seed
        self.has_masks = tokens.index is not None
        self._reader: TokenReader | None = None
        self._index: IndexReader | None = None

    def __len__(self) -> int:
        if self.tokens.index is not None:
            return self.tokens.index.samples
        return max(self.tokens.count - 1, 0) // self.seq_len

    def __reduce__(self) -> tuple[type, tuple[TokenFile, int, bool, int | str]]:
        # An open file means nothing in another process.
        return Samples, (self.tokens, self.seq_len, self.shuffle, self.seed)

    def open(self) -> TokenReader:
        """Open the file now instead of at the first batch. Raises a `JobError` if it does not hold these tokens."""
        if self._reader is None:
            self._index = None if self.tokens.index is None else IndexReader(self.tokens.index)
            self._reader = TokenReader(self.tokens)
        return self._reader

    def readers(self) -> list[TokenReader]:
        tokens = self.open()
        return [tokens] if self._index is None else [tokens, self._index.reader]

    def ids(self, positions: range) -> Ints:
        """The sample at each position."""
        if not positions:
            return np.zeros(0, np.int64)
        if len(self) == 0:
            raise ValueError(f"{self.tokens.count} tokens hold no sample of {self.seq_len} + 1")
        steps = np.arange(len(positions), dtype=np.int64)
        epochs, ids = np.divmod(positions.start + steps * positions.step, len(self))
        if self.shuffle:
            for epoch in np.unique(epochs):
                within = epochs == epoch
                ids[within] = permute(ids[within], len(self), f"{self.seed}/{epoch}")
        return ids

    def batch(self, positions: range) -> Ints:
        """[len(positions), seq_len + 1]: inputs are `[:, :-1]` and targets `[:, 1:]`."""
        return self.read(positions).ids

    def read(self, positions: range) -> Batch:
        """The ids, with their loss masks and documents if they have any. Padding has the id 0."""
        values = np.zeros((len(positions), self.seq_len + 1), np.int64)
        pieces = np.full(values.shape, PADDING)
        for row, sample in enumerate(self.ids(positions).tolist()):
            at = 0
            for number, (start, length) in enumerate(self._pieces(sample)):
                values[row, at : at + length] = self.open().read(start, length)
                pieces[row, at : at + length] = number
                at += length
        if self.tokens.index is None:
            return Batch(values)
        documents = pieces[:, :-1]
        counted = (documents == pieces[:, 1:]) & (documents != PADDING)
        if self.tokens.marked:
            counted &= (values[:, 1:] & IGNORED) == 0
            values >>= MARK_BITS
        return Batch(values, counted, documents if self.tokens.index.by_document else None)

    def totals(self, positions: range) -> list[Totals]:
        """For each source, of which there is one. It reads no token."""
        self.open()
        if self._index is None:
            return [Totals(len(positions) * self.seq_len, len(positions) * self.seq_len)]
        return [Totals(*self._index.totals(self.ids(positions)))]

    def _pieces(self, sample: int) -> list[tuple[int, int]]:
        """The start and length of each."""
        self.open()
        return [(sample * self.seq_len, self.seq_len + 1)] if self._index is None else self._index.pieces(sample)


def permute(indices: Ints, size: int, key: str) -> Ints:
    """Where a permutation of `range(size)`, chosen by `key`, sends `indices`.

    A Feistel network permutes the next power of four; a value that lands beyond `size` goes through
    again. That takes no table and no NumPy generator, whose streams may change between releases.
    Resumed runs rely on this order, so it is part of the checkpoint format.
    """
    round_keys = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * ROUNDS), "<u8")
    bits = max(((size - 1).bit_length() + 1) // 2, 1)
    half, mask = np.uint64(bits), np.uint64((1 << bits) - 1)
    values = indices.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (_mix(right + round_key) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= np.uint64(size)]
    return values.astype(np.int64)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser: every input bit affects every output bit."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
