"""The documents in files of any kind of text."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from moe.data.kinds import Kind
from moe.data.parquet import parquet_documents
from moe.data.progress import Progress
from moe.data.rows import Document
from moe.data.text import line_documents, refuse_json_lines, text_blocks


def documents(files: Sequence[tuple[Path, Kind]], text_key: str, check_names: bool, what: str) -> Iterator[Document]:
    """One document for each text file and each row. Use up each before taking the next."""
    sizes = [file.stat().st_size for file, _ in files]
    progress = Progress(f"tokenizing {what}", sum(sizes))
    for (file, kind), size in zip(files, sizes, strict=True):
        if kind == "parquet":
            yield from parquet_documents(file, text_key, progress)
        elif kind == "lines":
            yield from line_documents(file, text_key, progress, check_names)
        else:
            if check_names:
                refuse_json_lines(file, text_key)
            yield text_blocks(file, progress, check_names)
        progress.finish_file(size)
