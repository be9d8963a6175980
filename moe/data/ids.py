"""Ready-made token ids: NumPy's .npy, Megatron's .bin with its .idx, llm.c's .bin, and ids without a header."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nonuniform.errors import InputError

BLOCK_IDS = 1 << 22
MAX_ID = 2**31 - 1

# Magic, version, type code, sequences, documents. Then come each sequence's length (int32), each
# sequence's offset in the .bin (int64), and the document boundaries (int64).
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_REBUILD = "Copy the pair again, or rebuild it with Megatron's tools/preprocess_data.py."

# 256 int32: magic, version, tokens, zeros. By magic, the version and the type of the ids.
_LLMC_HEADER = struct.Struct("<3i1012x")
_LLMC_TYPES = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_LLMC_MAGICS = range(20240000, 20260000)  # dates, also of its weights and its evaluation files

_START_BYTES = 1 << 12
_NOT_IDS = {
    "compressed; decompress it": re.compile(rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY"),
    "a zip archive, as `torch.save` and `numpy.savez` write; use `numpy.save`": re.compile(rb"PK\x03\x04"),
    "pickled; use `numpy.save`": re.compile(rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02\x03](cnumpy|\]q)", re.DOTALL),
    "Parquet; correct its name": re.compile(rb"PAR1"),
    "text, or a Git LFS pointer; correct its name, or run `git lfs pull`": re.compile(rb"[^\0-\x08\x0e-\x1f]{64,}\Z"),
}


class IdFile(NamedTuple):
    """Where a file's ids are. It holds nothing open, since there may be thousands."""

    path: Path
    dtype: np.dtype
    offset: int
    size: int
    by_columns: tuple[int, ...] | None = None
    """The shape of an array in Fortran order, whose rows cannot be read in place."""
    bare: bool = False


def locate_ids(file: Path, bare_dtype: str | None) -> IdFile:
    """By the file's own header or index if it has one, and else as `bare_dtype`."""
    index = file.with_suffix(".idx")
    if file.suffix == ".bin" and (index.exists() or not file.exists()):
        return _in_map(file, _map_megatron(file, index))
    with file.open("rb") as stream:
        start = stream.read(_START_BYTES)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _in_map(file, _map_npy(file))
    if int.from_bytes(start[:4], "little") in _LLMC_MAGICS and start[32:64] == bytes(32):
        return _in_llmc(file, start)
    return _without_header(file, start, bare_dtype)


def _in_map(file: Path, ids: np.memmap) -> IdFile:
    return IdFile(file, ids.dtype, ids.offset, ids.size, None if ids.flags.c_contiguous else ids.shape)


def _in_llmc(file: Path, start: bytes) -> IdFile:
    magic, version, count = _LLMC_HEADER.unpack_from(start.ljust(_LLMC_HEADER.size, b"\0"))
    known, dtype = _LLMC_TYPES.get(magic, (None, ""))
    if version != known:
        raise InputError(f"{file} is from llm.c (magic {magic}, version {version}), but is no file of tokens.")
    size = file.stat().st_size
    expected = _LLMC_HEADER.size + count * np.dtype(dtype).itemsize
    if size != expected:
        raise InputError(f"{file} has {size:,} bytes, but its llm.c header describes {expected:,}. Copy it again.")
    _check_type(file, np.dtype(dtype), count)
    return IdFile(file, np.dtype(dtype), _LLMC_HEADER.size, count)


def _without_header(file: Path, start: bytes, name: str | None) -> IdFile:
    if not start:
        raise InputError(f"{file} holds no tokens. Give a file with data in it.")
    for what, pattern in _NOT_IDS.items():
        if pattern.match(start):
            raise InputError(f"{file} cannot be read as token ids: it is {what}.")
    if name is None:
        megatron = f" If it is Megatron's, {file.with_suffix('.idx')} is missing." if file.suffix == ".bin" else ""
        raise InputError(
            f"{file} has no header that gives the type of its ids. "
            f"Set data.dtype to uint16 (as nanoGPT writes) or uint32.{megatron}"
        )
    dtype = np.dtype(name).newbyteorder("<")
    count, rest = divmod(file.stat().st_size, dtype.itemsize)
    if rest:
        raise InputError(f"{file} ends in the middle of a {name}. Copy it again, or correct data.dtype.")
    # The upper half of a wider id is 0 for most tokens, and at most 3 in a vocabulary of up to 262,144.
    ids = np.frombuffer(start, dtype)
    if len(ids) >= 32 and ids[1::2].max() <= 3 < np.median(ids[::2]):
        raise InputError(f"{file} holds ids wider than {name}: every second value is about 0. Correct data.dtype.")
    return IdFile(file, dtype, 0, count, bare=True)


def _map_npy(file: Path) -> np.memmap:
    """[tokens] or [rows, tokens]. Never unpickles."""
    try:
        ids = np.lib.format.open_memmap(file, "r")
    except OSError:
        raise
    except Exception as error:  # a damaged header fails in whichever parser meets it first
        raise InputError(
            f"{file} is pickled, cut short or not a NumPy array ({error}). "
            "Save one array of integers with `numpy.save`."
        ) from None
    if ids.ndim not in (1, 2):
        raise InputError(f"{file} has shape {ids.shape}. Save ids as [tokens] or [rows, tokens].")
    _check_type(file, ids.dtype, ids.size)
    return ids


def _map_megatron(data: Path, index: Path) -> np.memmap:
    """[tokens]: every sequence, in the order written."""
    for file in (data, index):
        if not file.is_file():
            raise InputError(f"{file} is missing. A Megatron data set needs its .bin and .idx side by side.")
    with index.open("rb") as stream:
        header = stream.read(_INDEX_HEADER.size)
    if len(header) < _INDEX_HEADER.size or not header.startswith(_INDEX_MAGIC):
        raise InputError(f"{index} is not a Megatron index. {_REBUILD}")
    _, version, code, sequences, documents = _INDEX_HEADER.unpack(header)
    if version != 1 or code not in _INDEX_TYPES:
        raise InputError(f"{index} has an unknown version ({version}) or type code ({code}). {_REBUILD}")
    extra = index.stat().st_size - (len(header) + 12 * sequences + 8 * documents)
    if extra < 0:
        raise InputError(f"{index} is cut short. {_REBUILD}")
    dtype = np.dtype(_INDEX_TYPES[code])
    _check_type(data, dtype, sequences)
    # Sequences lie end to end, so the last one tells the total.
    length = int(np.fromfile(index, "<i4", 1, offset=len(header) + 4 * (sequences - 1))[0])
    start = int(np.fromfile(index, "<i8", 1, offset=len(header) + 12 * sequences - 8)[0])
    size, expected = data.stat().st_size, start + length * dtype.itemsize
    if size != expected or size % dtype.itemsize:
        raise InputError(f"{data} has {size:,} bytes, but {index.name} describes {expected:,}. {_REBUILD}")
    _check_type(data, dtype, size)
    return np.memmap(data, dtype, "r")


def checked_blocks(file: IdFile) -> Iterator[np.ndarray]:
    """The ids row by row, in flat blocks."""
    for start in range(0, file.size, BLOCK_IDS):
        block = _block(file, start)
        if int(block.min()) < 0 or int(block.max()) > MAX_ID:
            at = int(block.argmin() if block.min() < 0 else block.argmax())
            mend = "correct data.dtype, or " if file.bare else ""
            raise InputError(
                f"{file.path} holds the id {block[at]} at position {start + at:,}. Ids run from 0 to {MAX_ID:,}: "
                f"{mend}remove padding and labels such as -100, and save in a type that is wide enough."
            )
        yield block


def _block(file: IdFile, start: int) -> np.ndarray:
    if file.by_columns:
        return np.memmap(file.path, file.dtype, "r", file.offset, file.by_columns, "F").flat[start : start + BLOCK_IDS]
    count = min(BLOCK_IDS, file.size - start)
    block = np.fromfile(file.path, file.dtype, count, offset=file.offset + start * file.dtype.itemsize)
    if len(block) < count:
        raise InputError(f"{file.path} changed while it was being read. Start again once it is written.")
    return block


def _check_type(file: Path, dtype: np.dtype, size: int) -> None:
    if size == 0:
        raise InputError(f"{file} holds no tokens. Give a file with data in it.")
    if dtype.kind not in "iu":
        raise InputError(f"{file} holds {dtype.name} values. Save token ids as integers, such as int32.")
