"""The files that a path, a glob or a list of those stands for."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from nonuniform.errors import InputError

Paths = str | Path | Sequence[str | Path]

FORMATS = "text, .jsonl, .parquet, or token ids in .npy or .bin: a file, a folder, a glob or a list"
_MOST_LISTED = 3


def find_files(paths: Paths, skipped: Path) -> list[Path]:
    """In the order of the list, and in name order within a folder or glob. The folder `skipped` is left out."""
    if not _listed(paths):
        raise InputError(f"the list is empty. Give {FORMATS}.")
    return [file for name in _listed(paths) for file in _expand(name, skipped)]


def describe(paths: Paths | None) -> str:
    """For messages."""
    if paths is None:
        return "the embedded text"
    names = _listed(paths)
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _listed(paths: Paths) -> list[str]:
    return [str(paths)] if isinstance(paths, str | Path) else [str(path) for path in paths]


def _expand(name: str, skipped: Path) -> list[Path]:
    if not name:
        raise InputError(f"the path is empty. Give {FORMATS}.")
    path = Path(os.path.expanduser(name))
    if path.exists():
        found = [path]
    elif Path(f"{path}.bin").exists() or Path(f"{path}.idx").exists():
        return [Path(f"{path}.bin")]
    else:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            how = "matches no file" if glob.escape(name) != name else "does not exist"
            raise InputError(f"{path} {how} (looked from {Path.cwd()}). Give {FORMATS}.")
        found = [match for match in matches if not match.resolve().is_relative_to(skipped)]
    files = (file for each in found for file in _walk(each, {skipped}))
    # A glob may match both a folder and its files, and both halves of a Megatron data set.
    return list(dict.fromkeys(file.with_suffix(".bin") if file.suffix == ".idx" else file for file in files))


def _walk(path: Path, skipped: set[Path]) -> Iterator[Path]:
    """Files in name order. Links are followed, except back into a folder that is being walked."""
    if path.is_file():
        yield path
    elif path.is_dir():
        skipped = skipped | {path.resolve()}
        for inner in sorted(path.iterdir()):
            if not inner.name.startswith(".") and not (inner.is_dir() and inner.resolve() in skipped):
                yield from _walk(inner, skipped)
    else:
        raise InputError(f"{path} is a broken link, a pipe or a device. Save the data to a file, or leave it out.")
