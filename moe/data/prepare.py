"""From what the user names to a file of token ids."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from moe.data.cache import Cache, fingerprint
from moe.data.ids import checked_blocks, map_megatron, map_npy
from moe.data.reader import TokenReader
from moe.data.text import Document, documents
from moe.data.tokenizer import Tokenizer, load_tokenizer
from moe.data.tokens import Summary, Tally, TokenFile, WholeFile
from nonuniform.errors import InputError, JobError

MEGATRON = (".bin", ".idx")
FORMATS = "text or .jsonl (a file or a folder), a .npy of token ids, or a Megatron .bin/.idx"


def prepare_tokens(
    path: str | Path | None,
    tokenizer: str = "bytes",
    *,
    text_key: str = "text",
    cache: str | Path | None = None,
    key: str = "data.path",
) -> TokenFile:
    """Check the data at `path` (None: the embedded text), tokenizing it unless that has been done.

    `key` is the config key that errors name. With ready-made ids, `tokenizer` only supplies its files.
    """
    encoder = load_tokenizer(tokenizer)
    try:
        tokens = _prepare(path, encoder, text_key, Cache(cache))
    except InputError as error:
        # Errors of the tokenizer and the cache already name their own key.
        raise InputError(str(error) if str(error).startswith("data.") else f"{key}: {error}") from None
    except OSError as error:
        raise InputError(
            f"{key}: cannot read {error.filename or path} ({error.strerror}). Check the path and its permissions."
        ) from None
    if tokens.count == 0:
        raise InputError(f"{key}: {path} holds no text. Give {FORMATS}.")
    return replace(tokens, tokenizer_files=encoder.files)


def _prepare(name: str | Path | None, tokenizer: Tokenizer, text_key: str, cache: Cache) -> TokenFile:
    if name is None:
        from pydoc_data.topics import topics

        embedded = [[topics[topic]] for topic in sorted(topics)]
        return _from_text(embedded, lambda: fingerprint([], tokenizer.identity, str(embedded)), tokenizer, cache)
    if name == "":
        raise InputError(f"the path is empty. Give {FORMATS}.")
    path = Path(os.path.expanduser(name))
    if pair := _megatron_pair(path):
        return _from_ids(map_megatron(*pair), list(pair), cache)
    if not path.exists():
        raise InputError(f"{path} does not exist (looked from {Path.cwd()}). Give {FORMATS}.")
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
    if path.is_file() and path.suffix.lower() == ".npy":
        return _from_ids(map_npy(path), [path], cache)
    files = list(_walk(path, {cache.folder})) if path.is_dir() else [path]
    return _from_text(
        documents(files, text_key), lambda: fingerprint(files, tokenizer.identity, text_key), tokenizer, cache
    )


def _megatron_pair(path: Path) -> tuple[Path, Path] | None:
    named = path.suffix in MEGATRON and path.is_file()
    data, index = (Path(f"{path.with_suffix('') if named else path}{suffix}") for suffix in MEGATRON)
    return (data, index) if named or (not path.exists() and (data.exists() or index.exists())) else None


def _walk(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    """Files in name order. Links are followed, except back into a folder that is being walked."""
    skipped = skipped | {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            if path.resolve() not in skipped:
                yield from _walk(path, skipped)
        elif path.suffix.lower() in (".npy", *MEGATRON):
            raise InputError(f"a folder is read as text, but {path} holds token ids. Name that file itself.")
        elif path.is_file():
            yield path
        else:
            raise InputError(f"{path} is a broken link, a pipe or a device. Move it out of the folder.")


def _from_text(texts: Iterable[Document], source: Callable[[], str], tokenizer: Tokenizer, cache: Cache) -> TokenFile:
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")
    return replace(_stored(tokenizer.encode(texts), dtype, source, cache), vocab_size=tokenizer.vocab_size)


def _from_ids(ids: np.memmap, files: list[Path], cache: Cache) -> TokenFile:
    blocks = checked_blocks(files[0], ids)
    if not ids.flags.c_contiguous:  # saved column by column, so rows cannot be mapped in place
        return _stored(blocks, np.dtype("<u4"), lambda: fingerprint(files), cache)

    def summarise() -> Summary:
        tally = Tally()
        for block in blocks:
            tally.add(block)
        return cache.conclude(tally)

    def described(summary: Summary) -> TokenFile:
        return _token_file(files[0].resolve(), ids.dtype, ids.offset, summary, cache)

    return _recalled_or_read(lambda: fingerprint(files), summarise, described, cache)


def _stored(blocks: Iterable[np.ndarray], dtype: np.dtype, source: Callable[[], str], cache: Cache) -> TokenFile:
    """The cached copy of `blocks`."""

    def described(summary: Summary) -> TokenFile:
        return _token_file(cache.path(summary, dtype), dtype, 0, summary, cache)

    return _recalled_or_read(source, lambda: cache.store(blocks, dtype), described, cache)


def _recalled_or_read(
    source: Callable[[], str], read: Callable[[], Summary], described: Callable[[Summary], TokenFile], cache: Cache
) -> TokenFile:
    """Calls `read` only if `source`, the data's fingerprint, is new, or the ids are no longer as remembered."""
    name = source()
    summary = cache.recall(name)
    if summary is None or not _is_intact(described, summary):
        summary = read()
        if source() != name:
            raise InputError("the data changed while it was being read. Start again once it is written.")
        cache.remember(name, summary)
    return described(summary)


def _token_file(path: Path, dtype: np.dtype, offset: int, summary: Summary, cache: Cache) -> TokenFile:
    whole = WholeFile(offset, summary.count, summary.digest, cache.checksums_path(summary), path.stat().st_mtime_ns)
    return TokenFile(path, dtype.str, offset, **asdict(summary), whole=whole)


def _is_intact(described: Callable[[Summary], TokenFile], summary: Summary) -> bool:
    """Whether a rank would accept the file."""
    try:
        TokenReader(described(summary))
    except (OSError, JobError):
        return False
    return True
