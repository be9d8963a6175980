"""Reading ids from a file that may change under the job."""

import os
from pathlib import Path

import numpy as np

from moe.data import checksums
from moe.data.checksums import CHECKED_IDS, CHECKSUM_BYTES, Digest, checksum, keep_checksums
from moe.data.storage import OneFile, Shards, Storage, changed, open_for, read_bytes
from moe.data.tokens import TokenFile, WholeFile
from nonuniform.errors import JobError

PROBES, PROBES_IF_MODIFIED = 64, 4096
"""The blocks of a large file that are checked when it is opened, and if its date is not that of the launch."""
_SCANNED_AT_ONCE = 256 * CHECKED_IDS


class TokenReader:
    """Gives the ids that the file had at the job's launch, or raises a `JobError` that names the file.

    Making one checks all of a small file, and blocks from all over a large one. Each read checks its own blocks.
    Nothing is mapped, because a map of a file that is cut ends the process with SIGBUS.
    """

    def __init__(self, tokens: TokenFile) -> None:
        self.path = tokens.path
        self._checked = tokens.whole is not None
        self._whole = tokens.whole or WholeFile(tokens.offset, tokens.count, tokens.digest)
        self._first = (tokens.offset - self._whole.offset) // np.dtype(tokens.dtype).itemsize
        self._checksums = b""
        self._checksum_file: int | None = None
        """Where the checksums are instead, if there are too many to hold in every rank."""
        shards = self._whole.shards
        self._storage: Storage = Shards(shards) if shards else OneFile(tokens.path, tokens.dtype, self._whole)
        if self._checked:
            self._prove()

    def read(self, start: int, count: int) -> np.ndarray:
        """[count]: the ids from the `start`th on."""
        start += self._first
        blocks = range(start // CHECKED_IDS, (start + count - 1) // CHECKED_IDS + 1)
        skipped = start % CHECKED_IDS
        return self._checked_blocks(blocks)[skipped : skipped + count]

    def read_unchecked(self, start: int, count: int) -> np.ndarray:
        """As `read`, without reading whole blocks, for a caller that checks the values itself."""
        return self._ids(self._first + start, self._first + start + count)

    def disturbed(self) -> Path | None:
        """A file that has been written to, replaced or removed since it was opened."""
        return self._storage.disturbed()

    def _prove(self) -> None:
        blocks = -(-self._whole.count // CHECKED_IDS)
        kept = self._whole.checksums if self._whole.count > checksums.MOST_IDS_SCANNED else None
        if kept is not None and self._open_checksums(kept, blocks):
            modified = self._storage.modified_starts()
            spread = np.linspace(0, blocks - 1, PROBES_IF_MODIFIED if modified else PROBES).round().astype(int)
            for block in sorted({*spread.tolist(), *(start // CHECKED_IDS for start in modified)}):
                self._checked_blocks(range(block, block + 1))
            return
        digest = Digest()
        for start in range(0, self._whole.count, _SCANNED_AT_ONCE):
            digest.add(self._ids(start, start + _SCANNED_AT_ONCE))
        if digest.sha256() != self._whole.digest:
            raise changed(self._storage.name(0, self._whole.count), "it holds other tokens")
        self._checksums = digest.checksums()
        if kept is not None:
            keep_checksums(kept, self._checksums)

    def _open_checksums(self, path: Path, blocks: int) -> bool:
        try:
            file = open_for(self, path)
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
            how = f"tokens {first:,} to {first + len(ids) - 1:,} do not match their checksum{kept}"
            raise changed(self._storage.name(first, first + len(ids)), how)
        return ids

    def _expected(self, blocks: range) -> bytes:
        start = blocks.start * CHECKSUM_BYTES
        size = len(blocks) * CHECKSUM_BYTES
        if self._checksum_file is None:
            return self._checksums[start : start + size]
        try:
            return read_bytes(self._checksum_file, start, size)
        except OSError as error:
            name = self._storage.name(0, self._whole.count)
            raise JobError(f"cannot read {self._whole.checksums}, the checksums of {name}: {error.strerror}") from None

    def _ids(self, start: int, stop: int) -> np.ndarray:
        """Those ids of the whole file, as far as it goes, as `<u4`."""
        return self._storage.ids(start, min(stop, self._whole.count))
