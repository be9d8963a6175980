"""Documents from text and JSON Lines files, in bounded memory."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import TextIO

from nonuniform.errors import InputError

Document = Iterable[str]  # its text, in blocks

BLOCK_CHARS = 1 << 16
MAX_LINE_CHARS = 64 << 20
MAX_NESTING = 100
JSON_LINES = (".jsonl", ".ndjson", ".json")

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_BRACKET = re.compile(r"[][{}]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON = json.JSONDecoder(parse_int=float, strict=False)  # float, as Python refuses very long integers

# Bytes that do not decode become NUL, which no text holds. One check then finds both, and on which line.
codecs.register_error("nonuniform.nul", lambda error: ("\0", error.end))  # type: ignore[attr-defined]


def documents(files: Iterable[Path], text_key: str) -> Iterator[Document]:
    """One document for each text file and each JSON line. Use up each before taking the next."""
    for file in files:
        if file.name.lower().removesuffix(".gz").endswith(JSON_LINES):
            yield from ([text] for text in _records(file, text_key))
        else:
            yield _blocks(file)


def _blocks(file: Path) -> Iterator[str]:
    with _open(file) as stream:
        line = 1
        while block := stream.read(BLOCK_CHARS):
            _check_decoded(block, file, line)
            line += block.count("\n")
            yield block


def _records(file: Path, text_key: str) -> Iterator[str]:
    with _open(file) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARS + 1), ""), 1):
            _check_decoded(line, file, number)
            try:
                text = _record_text(line, text_key)
            except InputError as error:
                raise InputError(f"{file}, line {number}, {error}") from None
            yield text


def _record_text(line: str, text_key: str) -> str:
    if len(line.removesuffix("\n")) > MAX_LINE_CHARS:
        raise InputError(f"is longer than {MAX_LINE_CHARS:,} characters. Split it into several documents.")
    line = line.removeprefix("\ufeff").rstrip()  # files joined with `cat` keep their marks
    if not line:
        return ""
    if _too_deep(line):
        raise InputError(f"is nested more than {MAX_NESTING} levels deep. Keep only the text field.")
    mend = f"Write one object on each line, such as {json.dumps({text_key: '...'}, ensure_ascii=False)}."
    try:
        record = _JSON.decode(line)
    except json.JSONDecodeError as error:
        raise InputError(f"is not valid JSON ({error.msg}: column {error.colno}). {mend}") from None
    if not isinstance(record, dict):
        raise InputError(f"is not a JSON object. {mend}")
    if text_key not in record:
        keys = ", ".join(repr(key[:40]) for key in list(record)[:10]) or "none"
        raise InputError(f"has no key {text_key!r} (its keys: {keys}). Add it, or set data.text_key.")
    text = record[text_key]
    if not isinstance(text, str):
        raise InputError(f"has no string under {text_key!r}. Remove the line, or set data.text_key.")
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise InputError(f"holds half of a surrogate pair, {half[0]!a}. Remove that escape.")
    return text


def _too_deep(line: str) -> bool:
    if line.count("[") + line.count("{") <= MAX_NESTING:
        return False
    steps = (1 if bracket[0] in "[{" else -1 for bracket in _BRACKET.finditer(_STRING.sub("", line)))
    return any(depth > MAX_NESTING for depth in accumulate(steps))


def _check_decoded(text: str, file: Path, first_line: int) -> None:
    if (at := text.find("\0")) >= 0:
        line = first_line + text.count("\n", 0, at)
        raise InputError(
            f"{file}, line {line}, is binary or in an unknown encoding. "
            "Save it as UTF-8 text or JSON Lines; token ids belong in .npy or Megatron .bin/.idx files."
        )


@contextmanager
def _open(file: Path) -> Iterator[TextIO]:
    """Decompressed, decoded, without a byte-order mark, and with every line ending as LF."""
    try:
        with file.open("rb") as raw:
            binary = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            start = binary.read(4)
            binary.seek(0)
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
            with io.TextIOWrapper(binary, encoding, "nonuniform.nul") as stream:
                yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{file} is a damaged gzip file ({error}). Copy or compress it again.") from None
    except OSError as error:
        raise InputError(f"cannot read {file} ({error.strerror}). Check the file's permissions.") from None
