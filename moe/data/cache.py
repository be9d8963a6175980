"""Tokenized text, and what was learnt about files of ids, kept between starts."""

import contextlib
import filecmp
import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from moe.data import checksums
from moe.data.tokens import Summary, Tally
from nonuniform.errors import InputError

VERSION = 1  # raise it whenever the same files and settings would give other ids
SMALL_BYTES = 8 << 20
CLOCK_TICK_SECONDS = 2.0  # the coarsest file timestamps in use


def fingerprint(files: Sequence[Path], *settings: str) -> str:
    """A name that changes whenever the files or settings do, without reading large files."""
    stats = [file.stat() for file in files]
    marks: list[object]
    if sum(stat.st_size for stat in stats) <= SMALL_BYTES:
        marks = [(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files]
    else:
        # A second write within one tick would leave the timestamps as they are, so let the tick pass.
        age = time.time() - max(stat.st_ctime for stat in stats)
        time.sleep(min(max(CLOCK_TICK_SECONDS - age, 0), CLOCK_TICK_SECONDS))
        marks = [
            (str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for file, stat in zip(files, stats, strict=True)
        ]
    return hashlib.sha256(json.dumps([VERSION, settings, marks]).encode()).hexdigest()


class Cache:
    """A folder of ids named by their content, and of summaries named by their source's fingerprint.

    Files appear whole and never change, so any number of hosts can fill one folder without a lock.
    """

    def __init__(self, folder: str | Path | None) -> None:
        if folder is None:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nonuniform"
        self.folder = Path(os.path.expanduser(folder)).resolve()

    def recall(self, name: str) -> Summary | None:
        try:
            return Summary(**json.loads((self.folder / f"{name}.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def remember(self, name: str, summary: Summary) -> None:
        # Without a summary the next start is slower, which is no reason to refuse this one.
        with contextlib.suppress(OSError), self._draft() as draft:
            draft.write_text(json.dumps(asdict(summary)))
            draft.replace(self.folder / f"{name}.json")

    def path(self, summary: Summary, dtype: np.dtype) -> Path:
        return self.folder / f"{summary.digest}.{dtype.name}"

    def checksums_path(self, summary: Summary) -> Path:
        return self.folder / f"{summary.digest}.crc32"

    def conclude(self, tally: Tally) -> Summary:
        """The summary of a finished tally. The checksums of a large one are kept."""
        summary = tally.summary()
        if summary.count > checksums.MOST_IDS_SCANNED:
            checksums.keep_checksums(self.checksums_path(summary), tally.digest.checksums())
        return summary

    def holds(self, summary: Summary, dtype: np.dtype) -> bool:
        path = self.path(summary, dtype)
        return path.is_file() and path.stat().st_size == summary.count * dtype.itemsize

    def store(self, blocks: Iterable[np.ndarray], dtype: np.dtype) -> Summary:
        tally = Tally()
        try:
            with self._draft() as draft:
                with draft.open("wb") as out:
                    for block in blocks:
                        tally.add(block)
                        out.write(np.ascontiguousarray(block, dtype).data)
                    out.flush()
                    os.fsync(out.fileno())
                summary = self.conclude(tally)
                self._publish(draft, summary, dtype)
        except OSError as error:
            raise InputError(
                f"data.cache: cannot write to {self.folder} ({error.strerror}). "
                "Set data.cache to a writable folder with room for the tokens."
            ) from None
        return summary

    def _publish(self, draft: Path, summary: Summary, dtype: np.dtype) -> None:
        # A link never replaces: on NFS, that would pull the file from under a host that has it open.
        try:
            os.link(draft, self.path(summary, dtype))
        except OSError:
            if not self.holds(summary, dtype) or not filecmp.cmp(draft, self.path(summary, dtype), shallow=False):
                draft.replace(self.path(summary, dtype))

    @contextlib.contextmanager
    def _draft(self) -> Iterator[Path]:
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)
