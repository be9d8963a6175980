"""Documents from text and JSON Lines files, in bounded memory."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, TextIO

from xopen import xopen

from moe.data.progress import Progress
from moe.data.rows import Document, row_document
from nonuniform.errors import InputError

BLOCK_CHARS = 1 << 16
MAX_LINE_CHARS = 64 << 20
MAX_NESTING = 100

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_BRACKET = re.compile(r"[][{}]")
_LFS_POINTER = "version https://git-lfs.github.com/spec/"
# Python refuses very long integers. Others must stay integers, since a chat template writes a tool call's arguments.
_JSON = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 600 else float(digits), strict=False)

# Bytes that do not decode become NUL, which no text holds. One check then finds both, and on which line.
codecs.register_error("nonuniform.nul", lambda error: ("\0", error.end))  # type: ignore[attr-defined]


def text_blocks(file: Path, progress: Progress, check_name: bool) -> Iterator[str]:
    with _open(file, check_name) as (stream, raw):
        line = 1
        while block := stream.read(BLOCK_CHARS):
            _check_decoded(block, file, line)
            line += block.count("\n")
            progress.reach(raw.tell())
            yield block


def refuse_json_lines(file: Path, text_key: str) -> None:
    """Under the name of a text file, their keys, quotes and escapes would be trained on."""
    with _open(file, check_name=True) as (stream, _):
        start = stream.read(BLOCK_CHARS).lstrip()
        if start.startswith(_LFS_POINTER):
            raise InputError(f"{file} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if not start.startswith("{"):
            return
        lines = (start + stream.readline(MAX_LINE_CHARS) + stream.readline(MAX_LINE_CHARS)).split("\n")
    first, *second = [_object_in(line) for line in lines[:2]]
    if first and ({text_key, "completion", "messages"} & first.keys() or any(second)):
        raise InputError(f"{file} holds JSON Lines, but is named like plain text. Put .jsonl in its name.")


def _object_in(line: str) -> dict[str, object]:
    try:
        value = _JSON.decode(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def line_documents(file: Path, text_key: str, progress: Progress, check_name: bool) -> Iterator[Document]:
    with _open(file, check_name) as (stream, raw):
        unreported = 0
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARS + 1), ""), 1):
            unreported += len(line)
            if unreported >= BLOCK_CHARS:
                unreported = 0
                progress.reach(raw.tell())
            _check_decoded(line, file, number)
            try:
                record = _record(line, text_key)
                document = [] if record is None else row_document(record, text_key, file, "line", number)
            except InputError as error:
                raise InputError(f"{file}, line {number}, {error}") from None
            yield document


def _record(line: str, text_key: str) -> dict[str, object] | None:
    """None for a blank line."""
    if len(line.removesuffix("\n")) > MAX_LINE_CHARS:
        raise InputError(f"is longer than {MAX_LINE_CHARS:,} characters. Split it into several documents.")
    line = line.removeprefix("\ufeff").rstrip()  # files joined with `cat` keep their marks
    if not line:
        return None
    if _too_deep(line):
        raise InputError(f"is nested more than {MAX_NESTING} levels deep. Keep only the text field.")
    mend = f"Write one object on each line, such as {json.dumps({text_key: '...'}, ensure_ascii=False)}."
    try:
        record = _JSON.decode(line)
    except json.JSONDecodeError as error:
        raise InputError(f"is not valid JSON ({error.msg}: column {error.colno}). {mend}") from None
    if not isinstance(record, dict):
        raise InputError(f"is not a JSON object. {mend}")
    return record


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
            "Save text as UTF-8. Parquet needs .parquet in its name, and token ids without a header need data.dtype."
        )


@contextmanager
def _open(file: Path, check_name: bool) -> Iterator[tuple[TextIO, BinaryIO]]:
    """Decompressed, decoded, without a byte-order mark, and with every line ending as LF. Also the file beneath."""
    try:
        # Of a file that is opened by its number, the library sees only the content.
        with (
            file.open("rb") as named,
            named if check_name else open(named.fileno(), "rb", closefd=False) as raw,
            xopen(raw, "rb", threads=0) as binary,
        ):
            start = binary.peek(4)  # type: ignore[attr-defined]
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
            with io.TextIOWrapper(binary, encoding, "nonuniform.nul") as stream:
                yield stream, raw
    except InputError:
        raise
    except Exception as error:  # each decompressor has types of its own
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"cannot read {file} ({error.strerror}). Check the file's permissions.") from None
        raise InputError(
            f"{file} is damaged, or not compressed as its name says ({error}). Copy it again, or correct its name."
        ) from None
