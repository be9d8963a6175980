"""The file or files that hold a run of ids. Nothing here checks the ids."""

import bisect
import os
import weakref
from collections.abc import Sequence
from itertools import accumulate, cycle, islice
from pathlib import Path
from typing import Protocol

import numpy as np

from moe.data.tokens import Shard, WholeFile
from nonuniform.errors import JobError

SHARDS_WATCHED_AT_ONCE = 16
_FLAGS = os.O_RDONLY | os.O_NONBLOCK  # A pipe in the file's place would block for ever.


class Storage(Protocol):
    def ids(self, start: int, stop: int) -> np.ndarray:
        """As `<u4`. Raises a `JobError` if they cannot be read."""

    def name(self, start: int, stop: int) -> str:
        """The file to blame if those ids are wrong."""

    def modified_starts(self) -> list[int]:
        """The first id of each file whose date, when it was opened, was not that of the launch."""

    def disturbed(self) -> Path | None:
        """A file that has been written to, replaced or removed since it was opened."""


class OneFile:
    """It stays open, so renaming, replacing or deleting it changes nothing."""

    def __init__(self, path: Path, dtype: str, whole: WholeFile) -> None:
        self._shard = Shard(path, dtype, whole.offset, whole.count, whole.modified_ns or 0)
        try:
            self._file = open_for(self, path)
            self._opened = os.fstat(self._file)
        except OSError as error:
            raise _unreadable(path, error) from None

    def ids(self, start: int, stop: int) -> np.ndarray:
        try:
            return _read_ids(self._file, self._shard, start, stop)
        except OSError as error:
            raise _unreadable(self._shard.path, error) from None

    def name(self, start: int, stop: int) -> str:
        return str(self._shard.path)

    def modified_starts(self) -> list[int]:
        return [] if self._opened.st_mtime_ns == self._shard.modified_ns else [0]

    def disturbed(self) -> Path | None:
        return self._shard.path if _differs(self._shard.path, self._opened) else None


class Shards:
    """Each is opened for each read, since there may be more than a process can keep open."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._starts = [0, *accumulate(shard.count for shard in shards)]
        self._opened = [_stat(shard) for shard in shards]
        self._in_turn = cycle(range(len(shards)))

    def ids(self, start: int, stop: int) -> np.ndarray:
        parts = []
        for index in self._holding(start, stop):
            shard = self._shards[index]
            first = self._starts[index]
            try:
                with open(os.open(shard.path, _FLAGS), "rb", buffering=0) as file:
                    parts.append(_read_ids(file.fileno(), shard, max(start - first, 0), min(stop - first, shard.count)))
            except OSError as error:
                raise _unreadable(shard.path, error) from None
        return np.concatenate(parts)

    def name(self, start: int, stop: int) -> str:
        holding = self._holding(start, stop)
        suspects = [
            index
            for index in holding
            if self._was_modified(index) or _differs(self._shards[index].path, self._opened[index])
        ]
        first, *others = [self._shards[index].path for index in suspects or holding]
        return f"{first} (or a later one, up to {others[-1]})" if others else str(first)

    def modified_starts(self) -> list[int]:
        return [self._starts[index] for index in range(len(self._shards)) if self._was_modified(index)]

    def disturbed(self) -> Path | None:
        """Looks at only the next few, so that a step does not wait for thousands."""
        for index in islice(self._in_turn, min(SHARDS_WATCHED_AT_ONCE, len(self._shards))):
            if _differs(self._shards[index].path, self._opened[index]):
                return self._shards[index].path
        return None

    def _holding(self, start: int, stop: int) -> range:
        return range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop))

    def _was_modified(self, index: int) -> bool:
        return self._opened[index].st_mtime_ns != self._shards[index].modified_ns


def open_for(owner: object, path: Path) -> int:
    """A descriptor that is closed with its `owner`."""
    descriptor = os.open(path, _FLAGS)
    weakref.finalize(owner, os.close, descriptor).atexit = False  # A thread may still be reading ahead then.
    return descriptor


def read_bytes(descriptor: int, start: int, size: int) -> bytes:
    """Fewer bytes only if the file ends."""
    data = b""
    while len(data) < size and (more := os.pread(descriptor, size - len(data), start + len(data))):
        data += more
    return data


def changed(name: str | Path, how: str) -> JobError:
    return JobError(
        f"the token file {name} has changed since the job was launched: {how}; "
        "restore it, delete what is damaged in data.cache, or train on the new data with another output"
    )


def _read_ids(descriptor: int, shard: Shard, start: int, stop: int) -> np.ndarray:
    width = np.dtype(shard.dtype).itemsize
    size = (stop - start) * width
    data = read_bytes(descriptor, shard.offset + start * width, size)
    if len(data) < size:
        raise changed(shard.path, "it is cut short")
    return np.frombuffer(data, shard.dtype).astype("<u4")


def _stat(shard: Shard) -> os.stat_result:
    try:
        stat = shard.path.stat()
    except OSError as error:
        raise _unreadable(shard.path, error) from None
    if stat.st_size < shard.offset + shard.count * np.dtype(shard.dtype).itemsize:
        raise changed(shard.path, "it is cut short")
    return stat


def _unreadable(path: Path, error: OSError) -> JobError:
    return JobError(f"cannot read the token file {path}: {error.strerror}; every host needs it at that path")


def _differs(path: Path, opened: os.stat_result) -> bool:
    try:
        return _stamp(path.stat()) != _stamp(opened)
    except OSError:
        return True


def _stamp(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
