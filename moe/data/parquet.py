"""Documents from Parquet files, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe.data.progress import Progress
from moe.data.rows import Document, needed_keys, row_document
from nonuniform.errors import InputError

BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20  # Without a buffer, the library reads a row group's whole column at once.


def parquet_documents(file: Path, text_key: str, progress: Progress) -> Iterator[Document]:
    import pyarrow.parquet  # slow to import, and most runs do not need it

    size = file.stat().st_size
    number = 0
    try:
        with pyarrow.parquet.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as table:
            columns = needed_keys(table.schema_arrow.names, text_key)
            for batch in table.iter_batches(BATCH_ROWS, columns=columns, use_threads=False):
                for row in batch.to_pylist():
                    number += 1
                    values = {key: _without_nulls(value) for key, value in row.items()}
                    yield row_document(values, text_key, file, "row", number)
                progress.reach(size * number // table.metadata.num_rows)
    except InputError as error:
        place = f"{file}, row {number}," if number else file
        raise InputError(f"{place} {error}") from None
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{file} cannot be read as Parquet ({error}). Copy it again, or correct its name.") from None


def _without_nulls(value: Any) -> Any:
    """A struct has the fields of all rows, so one tool call would get the arguments of every other, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
