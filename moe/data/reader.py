"""Reading ids from a file that may change under the job."""

import os
import weakref
from pathlib import Path

import numpy as np

from moe.data import checksums
from moe.data.checksums import CHECKED_IDS, CHECKSUM_BYTES, Digest, checksum, keep_checksums
from moe.data.tokens import TokenFile, WholeFile
from nonuniform.errors import JobError

PROBES, PROBES_IF_MODIFIED = 64, 4096
"""The blocks of a large file that are checked when it is opened, and if its date is not that of the launch."""
_SCANNED_AT_ONCE = 256 * CHECKED_IDS


class TokenReader:
    """Gives the ids that the file had at the job's launch, or raises a `JobError` that names the file.

    Making one checks all of a small file, and blocks from all over a large one. Each read checks its own blocks. The
    file stays open, so renaming, replacing or deleting it changes nothing. It is not mapped, because a map of a file
    that is cut ends the process with SIGBUS.
    """

    def __init__(self, tokens: TokenFile) -> None:
        self._path = tokens.path
        self._dtype = np.dtype(tokens.dtype)
        self._checked = tokens.whole is not None
        self._whole = tokens.whole or WholeFile(tokens.offset, tokens.count, tokens.digest)
        self._first = (tokens.offset - self._whole.offset) // self._dtype.itemsize
        self._checksums = b""
        self._checksum_file: int | None = None
        """Where the checksums are instead, if there are too many to hold in every rank."""
        try:
            self._file = self._open(self._path)
            self._opened = os.fstat(self._file)
        except OSError as error:
            raise self._unreadable(error) from None
        if self._checked:
            self._prove()

    def read(self, start: int, count: int) -> np.ndarray:
        """[count]: the ids from the `start`th on."""
        start += self._first
        blocks = range(start // CHECKED_IDS, (start + count - 1) // CHECKED_IDS + 1)
        skipped = start % CHECKED_IDS
        return self._checked_blocks(blocks)[skipped : skipped + count]

    def is_disturbed(self) -> bool:
        """Whether the file has been written to, replaced or removed since it was opened."""
        try:
            return _stamp(self._path.stat()) != _stamp(self._opened)
        except OSError:
            return True

    def _prove(self) -> None:
        blocks = -(-self._whole.count // CHECKED_IDS)
        kept = self._whole.checksums if self._whole.count > checksums.MOST_IDS_SCANNED else None
        if kept is not None and self._open_checksums(kept, blocks):
            probes = PROBES if self._opened.st_mtime_ns == self._whole.modified_ns else PROBES_IF_MODIFIED
            for block in np.unique(np.linspace(0, blocks - 1, probes).round().astype(int)).tolist():
                self._checked_blocks(range(block, block + 1))
            return
        digest = Digest()
        for start in range(0, self._whole.count, _SCANNED_AT_ONCE):
            digest.add(self._ids(start, start + _SCANNED_AT_ONCE))
        if digest.sha256() != self._whole.digest:
            raise self._changed("it holds other tokens")
        self._checksums = digest.checksums()
        if kept is not None:
            keep_checksums(kept, self._checksums)

    def _open_checksums(self, path: Path, blocks: int) -> bool:
        try:
            file = self._open(path)
            if os.fstat(file).st_size != blocks * CHECKSUM_BYTES:
                return False
        except OSError:
            return False
        self._checksum_file = file
        return True

    def _checked_blocks(self, blocks: range) -> np.ndarray:
        ids = self._ids(blocks.start * CHECKED_IDS, blocks.stop * CHECKED_IDS)
        if not self._checked:
            return ids
        found = b"".join(checksum(ids[at : at + CHECKED_IDS]) for at in range(0, len(ids), CHECKED_IDS))
        if found != self._expected(blocks):
            first = blocks.start * CHECKED_IDS
            kept = "" if self._checksum_file is None else f" in {self._whole.checksums}"
            raise self._changed(f"tokens {first:,} to {first + len(ids) - 1:,} do not match their checksum{kept}")
        return ids

    def _expected(self, blocks: range) -> bytes:
        start = blocks.start * CHECKSUM_BYTES
        size = len(blocks) * CHECKSUM_BYTES
        if self._checksum_file is None:
            return self._checksums[start : start + size]
        try:
            return _read(self._checksum_file, start, size)
        except OSError as error:
            raise JobError(
                f"cannot read {self._whole.checksums}, the checksums of {self._path}: {error.strerror}"
            ) from None

    def _ids(self, start: int, stop: int) -> np.ndarray:
        """Those ids of the whole file, as far as it goes, as `<u4`."""
        size = (min(stop, self._whole.count) - start) * self._dtype.itemsize
        try:
            data = _read(self._file, self._whole.offset + start * self._dtype.itemsize, size)
        except OSError as error:
            raise self._unreadable(error) from None
        if len(data) < size:
            raise self._changed("it is cut short")
        return np.frombuffer(data, self._dtype).astype("<u4")

    def _open(self, path: Path) -> int:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe in the file's place would block for ever.
        weakref.finalize(self, os.close, descriptor).atexit = False  # A thread may still be reading ahead then.
        return descriptor

    def _changed(self, how: str) -> JobError:
        return JobError(
            f"the token file {self._path} has changed since the job was launched: {how}; "
            "restore it, delete what is damaged in data.cache, or train on the new data with another output"
        )

    def _unreadable(self, error: OSError) -> JobError:
        return JobError(f"cannot read the token file {self._path}: {error.strerror}; every host needs it at that path")


def _read(descriptor: int, start: int, size: int) -> bytes:
    """Fewer bytes only if the file ends."""
    data = b""
    while len(data) < size and (more := os.pread(descriptor, size - len(data), start + len(data))):
        data += more
    return data


def _stamp(stat: os.stat_result) -> tuple[int, ...]:
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
