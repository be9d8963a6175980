"""From what the user names to a file of token ids."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from moe.data.cache import Cache, fingerprint
from moe.data.documents import documents
from moe.data.files import FORMATS, Paths, describe, find_files
from moe.data.ids import IdFile, checked_blocks, locate_ids
from moe.data.kinds import Kind, kind_of, was_plain_text
from moe.data.marks import Marker
from moe.data.progress import Progress
from moe.data.reader import TokenReader
from moe.data.rows import Completion, Conversation, Document, Text
from moe.data.tokenizer import Tokenizer, load_tokenizer
from moe.data.tokens import MARK_BITS, Shard, Summary, Tally, TokenFile, WholeFile
from nonuniform.errors import InputError, JobError

MAX_SHARDS = 100_000  # Their list travels to every worker, and into each checkpoint.


def prepare_tokens(
    path: Paths | None,
    tokenizer: str = "bytes",
    *,
    text_key: str = "text",
    cache: str | Path | None = None,
    key: str = "data.path",
    dtype: str | None = None,
    check_names: bool = True,
    by_document: bool = False,
) -> TokenFile:
    """Check the data at `path` (None: the embedded text), tokenizing it unless that has been done.

    `key` is the config key that errors name. With ready-made ids, `tokenizer` only supplies its files.
    `dtype` is that of ids without a header. Without `check_names`, what release 0.1 read as plain text still is.
    The result is marked if any row has a completion or messages, or if it is text and `by_document` is set.
    """
    encoder = load_tokenizer(tokenizer)
    try:
        tokens = _prepare(path, encoder, text_key, dtype, check_names, by_document, Cache(cache))
    except InputError as error:
        # Errors of the tokenizer and the cache already name their own key.
        raise InputError(str(error) if str(error).startswith("data.") else f"{key}: {error}") from None
    except OSError as error:
        raise InputError(
            f"{key}: cannot read {error.filename or describe(path)} ({error.strerror}). "
            "Check the path and its permissions."
        ) from None
    if tokens.count == 0:
        raise InputError(f"{key}: {describe(path)} holds no text. Give {FORMATS}.")
    return tokens


def has_rows(path: Paths, cache: str | Path | None) -> bool:
    """Whether any of the files is JSON Lines or Parquet."""
    return any(kind_of(file, bare_ids=False) in ("lines", "parquet") for file in find_files(path, Cache(cache).folder))


def _prepare(
    paths: Paths | None,
    tokenizer: Tokenizer,
    text_key: str,
    dtype: str | None,
    check_names: bool,
    by_document: bool,
    cache: Cache,
) -> TokenFile:
    if paths is None:
        from pydoc_data.topics import topics

        embedded = [[topics[topic]] for topic in sorted(topics)]
        return _from_documents(lambda: embedded, [], [tokenizer.identity, str(embedded)], by_document, tokenizer, cache)
    files = find_files(paths, cache.folder)
    kinds = [_kind(file, dtype, check_names) for file in files]
    named = list(zip(files, kinds, strict=True))
    if "ids" in kinds:
        return _from_ids([locate_ids(file, dtype) for file in _only_ids(named)], describe(paths), cache)
    read = partial(documents, named, text_key, check_names, describe(paths))
    settings = [tokenizer.identity, text_key, str(check_names), *kinds]
    return _from_documents(read, files, settings, by_document, tokenizer, cache)


def _kind(file: Path, dtype: str | None, check_names: bool) -> Kind:
    kind = kind_of(file, bare_ids=dtype is not None)
    return "text" if kind == "lines" and not check_names and was_plain_text(file) else kind


def _only_ids(files: list[tuple[Path, Kind]]) -> list[Path]:
    ids = [file for file, kind in files if kind == "ids"]
    for file, kind in files:
        if kind != "ids" and file.stem.lower() != "readme":
            raise InputError(
                f"{ids[0]} holds token ids, but {file} does not. "
                f"Name only the ids, with a glob such as '{ids[0].parent}/*{ids[0].suffix}'."
            )
    if len(ids) > MAX_SHARDS:
        raise InputError(f"there are {len(ids):,} files of token ids, and the limit is {MAX_SHARDS:,}. Join some.")
    return ids


class _NeedsMarks(Exception):
    """A row is no plain text."""


def _from_documents(
    read: Callable[[], Iterable[Document]],
    files: list[Path],
    settings: list[str],
    by_document: bool,
    tokenizer: Tokenizer,
    cache: Cache,
) -> TokenFile:
    """Only the rows tell whether there are loss masks, so the first row with one starts the pass again."""
    size = tokenizer.vocab_size
    marked_source = partial(fingerprint, files, *settings, f"marked {by_document}", tokenizer.chat_identity)
    if not by_document and cache.recall(marked_source()) is None:
        with contextlib.suppress(_NeedsMarks):
            blocks = tokenizer.encode(map(_plain, read()))
            tokens, _ = stored(blocks, _type_below(size), partial(fingerprint, files, *settings), cache)
            return replace(tokens, vocab_size=size)
    marker = Marker(tokenizer)
    dtype = _type_below(size << MARK_BITS)
    tokens, notes = stored(marker.encode(read()), dtype, marked_source, cache, marker.notes)
    if notes["unanswered"]:
        print(
            f"warning: {notes['first']} has no turn with the role `assistant`, so nothing in it counts in the loss; "
            f"there are {notes['unanswered']:,} such rows",
            file=sys.stderr,
        )
    return replace(
        tokens, max_id=tokens.max_id >> MARK_BITS, vocab_size=size, marked=True, stop_tokens=tuple(notes["stops"])
    )


def _plain(document: Document) -> Text:
    if isinstance(document, Completion | Conversation):
        raise _NeedsMarks
    return document


def _type_below(limit: int) -> np.dtype:
    return np.min_scalar_type(limit - 1).newbyteorder("<")


def _from_ids(files: list[IdFile], what: str, cache: Cache) -> TokenFile:
    def source() -> str:
        return fingerprint([file.path for file in files], *(f"{f.dtype.str} {f.offset} {f.size}" for f in files))

    blocks = _id_blocks(files, what)
    if any(file.by_columns for file in files):
        return stored(blocks, np.dtype("<u4"), source, cache)[0]

    def summarise() -> Summary:
        tally = Tally()
        for block in blocks:
            tally.add(block)
        return cache.conclude(tally)

    def described(summary: Summary) -> TokenFile:
        if len(files) == 1:
            return _token_file(files[0].path.resolve(), files[0].dtype, files[0].offset, summary, cache)
        shards = tuple(Shard(f.path.resolve(), f.dtype.str, f.offset, f.size, f.path.stat().st_mtime_ns) for f in files)
        whole = WholeFile(0, summary.count, summary.digest, cache.checksums_path(summary), shards=shards)
        return TokenFile(shards[0].path, "<u4", 0, summary.count, summary.max_id, summary.digest, whole=whole)

    return described(_recalled_or_read(source, summarise, described, cache))


def _id_blocks(files: list[IdFile], what: str) -> Iterator[np.ndarray]:
    progress = Progress(f"checking {what}", sum(file.size * file.dtype.itemsize for file in files))
    for file in files:
        done = 0
        for block in checked_blocks(file):
            done += block.nbytes
            progress.reach(done)
            yield block
        progress.finish_file(done)


def stored(
    blocks: Iterable[np.ndarray],
    dtype: np.dtype,
    source: Callable[[], str],
    cache: Cache,
    notes: Callable[[], dict[str, Any]] = dict,
) -> tuple[TokenFile, dict[str, Any]]:
    """The cached copy of `blocks`, and what `notes` gave once they had been read."""

    def read() -> Summary:
        summary = cache.store(blocks, dtype)
        return replace(summary, notes=notes())

    def described(summary: Summary) -> TokenFile:
        return _token_file(cache.path(summary, dtype), dtype, 0, summary, cache)

    summary = _recalled_or_read(source, read, described, cache)
    return described(summary), summary.notes


def _recalled_or_read(
    source: Callable[[], str], read: Callable[[], Summary], described: Callable[[Summary], TokenFile], cache: Cache
) -> Summary:
    """Calls `read` only if `source`, the data's fingerprint, is new, or the ids are no longer as remembered."""
    name = source()
    summary = cache.recall(name)
    if summary is None or not _is_intact(described, summary):
        summary = read()
        if source() != name:
            raise InputError("the data changed while it was being read. Start again once it is written.")
        cache.remember(name, summary)
    return summary


def _token_file(path: Path, dtype: np.dtype, offset: int, summary: Summary, cache: Cache) -> TokenFile:
    whole = WholeFile(offset, summary.count, summary.digest, cache.checksums_path(summary), path.stat().st_mtime_ns)
    return TokenFile(path, dtype.str, offset, summary.count, summary.max_id, summary.digest, whole=whole)


def _is_intact(described: Callable[[Summary], TokenFile], summary: Summary) -> bool:
    """Whether a rank would accept the file."""
    try:
        TokenReader(described(summary))
    except (OSError, JobError):
        return False
    return True
