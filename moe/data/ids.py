"""Ready-made token ids: NumPy's .npy and Megatron's .bin with its .idx."""

import struct
from collections.abc import Iterator
from pathlib import Path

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


def map_npy(file: Path) -> np.memmap:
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


def map_megatron(data: Path, index: Path) -> np.memmap:
    """[tokens]: every sequence, in the order written."""
    for file in (data, index):
        if not file.is_file():
            raise InputError(
                f"{file} is missing. A Megatron data set needs its .bin and .idx side by side; save bare ids as .npy."
            )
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


def checked_blocks(file: Path, ids: np.ndarray) -> Iterator[np.ndarray]:
    """The ids row by row, in flat blocks."""
    flat = ids.reshape(-1) if ids.flags.c_contiguous else ids.flat
    for start in range(0, ids.size, BLOCK_IDS):
        block = flat[start : start + BLOCK_IDS]
        if int(block.min()) < 0 or int(block.max()) > MAX_ID:
            at = int(block.argmin() if block.min() < 0 else block.argmax())
            raise InputError(
                f"{file} holds the id {block[at]} at position {start + at:,}. Ids run from 0 to {MAX_ID:,}: "
                "remove padding and labels such as -100, and save in a type that is wide enough."
            )
        yield block


def _check_type(file: Path, dtype: np.dtype, size: int) -> None:
    if size == 0:
        raise InputError(f"{file} holds no tokens. Give a file with data in it.")
    if dtype.kind not in "iu":
        raise InputError(f"{file} holds {dtype.name} values. Save token ids as integers, such as int32.")
