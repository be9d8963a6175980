"""A run of token ids on disk."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from moe.data.checksums import Digest

MARK_BITS = 2
"""In a marked file, each value is `id << MARK_BITS`, plus these:"""
BEGINS = 1  # it is a document's first token
IGNORED = 2  # predicting it does not count in the loss


@dataclass(frozen=True)
class Shard:
    """One of several files whose ids are read end to end."""

    path: Path
    dtype: str
    offset: int
    count: int
    modified_ns: int


@dataclass(frozen=True)
class WholeFile:
    """What a whole file of ids held when the job was launched."""

    offset: int
    count: int
    digest: str
    checksums: Path | None = None  # where the cache keeps those of its blocks, if it is large
    modified_ns: int | None = None
    shards: tuple[Shard, ...] = ()  # if there are any, the file is their ids joined, and the path names the first


@dataclass(frozen=True)
class Index:
    """The samples of packed or masked data, at one `seq_len`."""

    file: "TokenFile"
    seq_len: int
    by_document: bool
    samples: int
    pieces: int
    counted: int  # targets, in all samples
    cuts: int  # the places at which a piece ends before its document does


@dataclass(frozen=True)
class TokenFile:
    """Where the ids are and what is known of them. Small enough to hand to every worker."""

    path: Path
    dtype: str
    offset: int  # bytes before the first id
    count: int
    max_id: int  # of the whole file, also after a split
    digest: str  # the same for the same ids, whatever the file's name, format or integer type
    vocab_size: int | None = None  # the tokenizer's; None for ready-made ids
    whole: WholeFile | None = None  # the same after a split; None in older checkpoints
    marked: bool = False  # whether the stored values have marks
    stop_tokens: tuple[int, ...] = ()  # those that end its completions and assistant's turns
    index: Index | None = None

    def open(self) -> np.ndarray:
        """The ids, as a read-only memory map of shape [count], or a copy of shards or marked ids. It checks nothing."""
        if self.count == 0:  # mmap refuses an empty range
            return np.frombuffer(b"", self.dtype)
        if self.whole is not None and self.whole.shards:
            parts = [np.fromfile(each.path, each.dtype, each.count, offset=each.offset) for each in self.whole.shards]
            first = self.offset // np.dtype(self.dtype).itemsize
            return np.concatenate([part.astype("<u4") for part in parts])[first : first + self.count]
        values = np.memmap(self.path, self.dtype, "r", self.offset, (self.count,))
        return values >> MARK_BITS if self.marked else values

    def holds_type(self, dtype: str) -> bool:
        """Whether any of these are ready-made ids of that type."""
        shards = self.whole.shards if self.whole else ()
        types = [shard.dtype for shard in shards] or [self.dtype]
        return self.vocab_size is None and any(np.dtype(each).name == dtype for each in types)

    def split(self, fraction: float) -> tuple["TokenFile", "TokenFile"]:
        """The head, for training, and the last `fraction` of the ids, for validation."""
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be from 0 to 1, not {fraction}")
        return self.split_at(self.count - round(self.count * fraction))

    def split_at(self, cut: int) -> tuple["TokenFile", "TokenFile"]:
        if self.index is not None:
            raise ValueError("these tokens have an index; split them before it is built")
        return self._part(0, cut), self._part(cut, self.count)

    def _part(self, start: int, stop: int) -> "TokenFile":
        if stop - start == self.count:
            return self
        return replace(
            self,
            offset=self.offset + start * np.dtype(self.dtype).itemsize,
            count=stop - start,
            digest=hashlib.sha256(f"{self.digest}[{start}:{stop}]".encode()).hexdigest(),
        )


class Tally:
    """The count, largest id and digest of ids that pass by in blocks."""

    def __init__(self) -> None:
        self.count = 0
        self.max_id = 0
        self.digest = Digest()

    def add(self, ids: np.ndarray) -> None:
        self.count += ids.size
        self.max_id = max(self.max_id, int(ids.max(initial=0)))
        self.digest.add(ids)

    def summary(self) -> "Summary":
        return Summary(self.count, self.max_id, self.digest.sha256())


@dataclass(frozen=True)
class Summary:
    """What takes a full pass over the ids to learn, and is therefore cached."""

    count: int
    max_id: int
    digest: str
    notes: dict[str, Any] = field(default_factory=dict)  # what else the pass found
