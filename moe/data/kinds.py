"""What a file holds, by its name."""

import re
from pathlib import Path
from typing import Literal

Kind = Literal["text", "lines", "parquet", "ids"]

_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
# The number of a shard may follow the suffix: train.jsonl.00, train.jsonl.aa, train.json-00000-of-00008.
_LINES = re.compile(r"\.(jsonl|jsonlines|ndjson)|\.json([\W\d_]|of|part)*$")
_PARQUET = re.compile(r"\.(parquet|parq|pq)([\W\d_]|of|part|gzip|gz|snappy|zstd|zst)*$")
_IDS = re.compile(r"\.(npy|bin)$")
_TEXT = re.compile(r"\.(txt|text|md)$")
_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")
_BYTES_LOOKED_AT = 1 << 16


def kind_of(file: Path, bare_ids: bool) -> Kind:
    """With `bare_ids`, a binary file holds ids unless its name says otherwise."""
    name = file.name.lower()
    stem = _COMPRESSED.sub("", name)
    if _IDS.search(stem):
        return "ids"
    if _PARQUET.search(name):
        return "parquet"
    if _LINES.search(stem):
        return "lines"
    if bare_ids and stem == name and not _TEXT.search(name) and _is_binary(file):
        return "ids"
    return "text"


def was_plain_text(file: Path) -> bool:
    """Whether release 0.1, which knew only gzip and three suffixes of JSON Lines, could take it for text."""
    name = file.name.lower().removesuffix(".gz")
    return not name.endswith((".jsonl", ".ndjson", ".json", ".zst", ".zstd", ".bz2", ".xz"))


def _is_binary(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(_BYTES_LOOKED_AT)
    return b"\0" in start and not start.startswith(_BYTE_ORDER_MARKS)
