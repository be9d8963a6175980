"""Documents from Parquet files, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

from moe.data.progress import Progress
from moe.data.rows import needed_keys, row_text
from nonuniform.errors import InputError

BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20  # Without a buffer, the library reads a row group's whole column at once.


def parquet_texts(file: Path, text_key: str, progress: Progress) -> Iterator[str]:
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
                    yield row_text(row, text_key)
                progress.reach(size * number // table.metadata.num_rows)
    except InputError as error:
        place = f"{file}, row {number}," if number else file
        raise InputError(f"{place} {error}") from None
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{file} cannot be read as Parquet ({error}). Copy it again, or correct its name.") from None
