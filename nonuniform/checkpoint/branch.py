"""Giving a new run another run's checkpoint as its own step 0. No torch here, since a launcher does it."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nonuniform.checkpoint.format import BRANCHED, Manifest, Progress, checkpoint_folder, flush, publish, staging_folder
from nonuniform.errors import InputError

_COPIES_AT_ONCE = 16


def state_digest(manifest: Manifest) -> str:
    """Of a checkpoint's tensor files, and not of its position or settings."""
    hashes = [record.sha256 for _, record in sorted(manifest.files.items())]
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()


@contextmanager
def branching(
    source: Path, manifest: Manifest, run_dir: Path, metadata: dict[str, Any]
) -> Iterator[Callable[[], None]]:
    """Gather the files of `source` in `run_dir`, and yield a call that makes them its checkpoint of step 0.

    Gathering can take long, and disturbs no job. The call is quick, and must wait until `run_dir` is locked.
    """
    folder = checkpoint_folder(run_dir, 0)
    staging = staging_folder(folder, uuid.uuid4().hex)
    first = manifest.model_copy(update={"progress": Progress(), "metadata": metadata | {BRANCHED: True}})

    def commit() -> None:
        with _explained(source, folder):
            publish(staging, folder, first)

    try:
        with _explained(source, folder), ThreadPoolExecutor(_COPIES_AT_ONCE) as threads:
            staging.mkdir(parents=True)
            list(threads.map(lambda name: _link_or_copy(source / name, staging / name), manifest.files))
        yield commit
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _explained(source: Path, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot take the checkpoint {source} into {folder.parent}: {error}") from None


def _link_or_copy(source: Path, target: Path) -> None:
    """A checkpoint's files are never written again, so two runs can share them."""
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)
        flush(target)
