"""The index of packed or masked data: for each sample, its pieces of the token file and what it counts.

It is kept in the cache as a token file is, with a digest and checksums: all `PIECE` records, then all `SAMPLE` records.
"""

import hashlib
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from moe.data import packing
from moe.data.cache import Cache, fingerprint
from moe.data.packing import Pieces, Rules, best_fit, windows
from moe.data.prepare import stored
from moe.data.progress import Progress
from moe.data.reader import TokenReader
from moe.data.tokens import Index, TokenFile
from nonuniform.partition.layout import Ints

WORD = np.dtype("<u4")
PIECE = np.dtype([("start", "<i8"), ("length", "<u4")])
SAMPLE = np.dtype([("first_piece", "<i8"), ("pieces", "<u4"), ("counted", "<u4"), ("tokens", "<u4"), ("crc", "<u4")])
_PIECE_WORDS = PIECE.itemsize // WORD.itemsize
_SAMPLE_WORDS = SAMPLE.itemsize // WORD.itemsize
_COPIED_BYTES = 1 << 22
_SEARCHED_AT_ONCE = 1 << 20


def indexed(tokens: TokenFile, rules: Rules, cache_folder: str | Path | None, what: str) -> TokenFile:
    """`tokens` with their index, which is built unless the cache has it. `what` names them in progress lines."""
    cache = Cache(cache_folder)
    name = fingerprint([], "index", tokens.digest, str(tuple(rules)), str(packing.WINDOW_TOKENS))
    notes = {"samples": 0, "counted": 0, "cuts": 0, "pieces": 0}
    file, found = stored(_words(tokens, rules, cache, notes, what), WORD, lambda: name, cache, lambda: notes)
    index = Index(file, rules.seq_len, rules.by_document, **found)
    if tokens.marked:
        return replace(tokens, index=index)
    return replace(
        tokens, index=index, digest=hashlib.sha256(f"{tokens.digest} {rules.end_token}".encode()).hexdigest()
    )


def has_documents(tokens: TokenFile, rules: Rules) -> bool:
    """Whether ready-made ids have the end-of-text token anywhere. It reads only as far as the first."""
    reader = TokenReader(tokens)
    starts = range(0, tokens.count, _SEARCHED_AT_ONCE)
    return any(rules.end_token in reader.read(start, min(_SEARCHED_AT_ONCE, tokens.count - start)) for start in starts)


def split_between_documents(tokens: TokenFile, fraction: float, rules: Rules) -> tuple[TokenFile, TokenFile]:
    """As `TokenFile.split`, but the cut moves back to the start of its document, unless that is far away."""
    cut = min(tokens.split(fraction)[0].count, tokens.count - 1)
    reach = min(max(rules.seq_len, tokens.count - cut), packing.MOST_WINDOW_TOKENS)
    first = max(cut - reach - 1, 0)
    begins = first + rules.begins(TokenReader(tokens).read(first, cut - first + 1))
    if len(begins):
        return tokens.split_at(int(begins[-1]))
    return tokens.split_at(0 if cut <= rules.seq_len else cut)


def _words(tokens: TokenFile, rules: Rules, cache: Cache, notes: dict[str, int], what: str) -> Iterator[np.ndarray]:
    width = np.dtype(tokens.dtype).itemsize
    progress = Progress(f"packing {what}", tokens.count * width)
    with tempfile.TemporaryFile(dir=cache.folder) as later:
        for pieces in windows(TokenReader(tokens).read, tokens.count, rules):
            if len(pieces.starts):
                piece_records, sample_records = _records(pieces, rules.seq_len, notes["pieces"], notes["samples"])
                notes["pieces"] += len(piece_records)
                notes["samples"] += len(sample_records)
                notes["counted"] += int(pieces.counted.sum())
                notes["cuts"] += int(pieces.is_cut.sum())
                later.write(sample_records.tobytes())
                progress.reach(int(pieces.starts[-1]) * width)
                yield piece_records.view(WORD)
        later.seek(0)
        while block := later.read(_COPIED_BYTES):
            yield np.frombuffer(block, WORD)


def _records(pieces: Pieces, seq_len: int, first_piece: int, first_sample: int) -> tuple[np.ndarray, np.ndarray]:
    sample_of = best_fit(pieces.lengths, seq_len + 1)
    order = np.argsort(sample_of, kind="stable")
    listed = np.zeros(len(order), PIECE)
    listed["start"] = pieces.starts[order]
    listed["length"] = pieces.lengths[order]
    sizes = np.bincount(sample_of)
    samples = np.zeros(len(sizes), SAMPLE)
    samples["first_piece"] = first_piece + sizes.cumsum() - sizes
    samples["pieces"] = sizes
    samples["counted"] = np.bincount(sample_of, pieces.counted)
    samples["tokens"] = np.minimum(np.bincount(sample_of, pieces.lengths), seq_len)
    samples["crc"] = [_crc(record.tobytes(), sample) for sample, record in enumerate(samples, first_sample)]
    return listed, samples


def _crc(record: bytes, sample: int) -> int:
    return zlib.crc32(record[: -WORD.itemsize], (sample + 1) % 2**32)


class IndexReader:
    def __init__(self, index: Index) -> None:
        self.reader = TokenReader(index.file)
        self._first = index.pieces * _PIECE_WORDS

    def pieces(self, sample: int) -> list[tuple[int, int]]:
        """The start and length of each."""
        record = self._checked_record(sample)
        words = self.reader.read(int(record["first_piece"]) * _PIECE_WORDS, int(record["pieces"]) * _PIECE_WORDS)
        return words.view(PIECE).tolist()

    def totals(self, samples: Ints) -> tuple[int, int]:
        """Their counted targets, and their tokens that are no padding.

        Every rank asks this of a step's whole batch. So a record has a checksum of its own, and is read alone.
        """
        numbers = samples.tolist()
        found = [self.reader.read_unchecked(self._place(sample), _SAMPLE_WORDS).tobytes() for sample in numbers]
        records = np.frombuffer(bytearray().join(found), SAMPLE)
        for at in np.flatnonzero(records["crc"] != np.array(list(map(_crc, found, numbers)))):
            records[at] = self._checked_record(numbers[at])
        return int(records["counted"].sum()), int(records["tokens"].sum())

    def _checked_record(self, sample: int) -> Any:
        return self.reader.read(self._place(sample), _SAMPLE_WORDS).view(SAMPLE)[0]

    def _place(self, sample: int) -> int:
        return self._first + sample * _SAMPLE_WORDS
