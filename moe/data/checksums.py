"""The digest of a run of ids, and a checksum for each block of it."""

import contextlib
import hashlib
import os
import uuid
import zlib
from pathlib import Path

import numpy as np

CHECKED_IDS = 1 << 14
"""The ids under one checksum, and so the fewest that are read at once."""
CHECKSUM_BYTES = 4
MOST_IDS_SCANNED = 1 << 22
"""A file up to this size is read whole by each process. A larger one has its checksums in the cache."""


def checksum(ids: np.ndarray) -> bytes:
    """Of one block of ids, which must be contiguous and of type `<u4`."""
    return zlib.crc32(ids.data).to_bytes(CHECKSUM_BYTES, "little")


class Digest:
    """The SHA-256 and the blocks' checksums of ids that pass by in pieces of any size."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._checksums = bytearray()
        self._unfinished = np.zeros(0, "<u4")

    def add(self, ids: np.ndarray) -> None:
        # As one type, so that the same ids have the same digest in any format.
        ids = np.ascontiguousarray(ids, "<u4")
        self._hash.update(ids.data)
        if len(self._unfinished):
            ids = np.concatenate([self._unfinished, ids])
        finished = len(ids) - len(ids) % CHECKED_IDS
        for block in ids[:finished].reshape(-1, CHECKED_IDS):
            self._checksums += checksum(block)
        self._unfinished = ids[finished:].copy()

    def sha256(self) -> str:
        return self._hash.hexdigest()

    def checksums(self) -> bytes:
        last = checksum(self._unfinished) if len(self._unfinished) else b""
        return bytes(self._checksums) + last


def keep_checksums(path: Path, checksums: bytes) -> None:
    """Write them, whole or not at all. Without them a later process is slower, which is no reason to stop this one."""
    draft = path.with_name(f"{uuid.uuid4().hex}.partial")
    with contextlib.suppress(OSError):
        try:
            # On NFS, replacing a file would pull it from under a host that has it open.
            if path.is_file() and path.read_bytes() == checksums:
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as out:
                out.write(checksums)
                out.flush()
                os.fsync(out.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
