"""Which tokens the n-th sample of a run holds. Nothing here depends on rank or layout."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from moe.data.reader import TokenReader
from moe.data.tokens import TokenFile
from nonuniform.partition.layout import Ints

ROUNDS = 8


class Samples:
    """Sample i is `tokens[i*seq_len : (i+1)*seq_len + 1]`.

    A position counts samples since the start of the run, and wraps over epochs.
    """

    def __init__(self, tokens: TokenFile, seq_len: int, shuffle: bool, seed: int | str) -> None:
        self.tokens = tokens
        self.seq_len = seq_len
        self.shuffle = shuffle
        self.seed = seed
        self._reader: TokenReader | None = None

    def __len__(self) -> int:
        return max(self.tokens.count - 1, 0) // self.seq_len

    def __reduce__(self) -> tuple[type, tuple[TokenFile, int, bool, int | str]]:
        # An open file means nothing in another process.
        return Samples, (self.tokens, self.seq_len, self.shuffle, self.seed)

    def open(self) -> TokenReader:
        """Open the file now instead of at the first batch. Raises a `JobError` if it does not hold these tokens."""
        if self._reader is None:
            self._reader = TokenReader(self.tokens)
        return self._reader

    def readers(self) -> list[TokenReader]:
        return [self.open()]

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
        if not positions:
            return np.zeros((0, self.seq_len + 1), np.int64)
        starts = self.ids(positions) * self.seq_len
        reader = self.open()
        batch = np.empty((len(starts), self.seq_len + 1), np.int64)
        for row, start in zip(batch, starts.tolist(), strict=True):
            row[:] = reader.read(start, len(row))
        return batch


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
