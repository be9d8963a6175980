"""The first pass over the data, in each format, at two sizes."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from benchmarks.bench import Bench, spread

DOCUMENT_CHARS = 2000
# In a process of its own. The peak in `getrusage` would include that of this one.
MEASURE = """
import re, sys, time, pathlib, pyarrow.parquet
from moe.data import Samples, prepare_tokens
path, tokenizer, cache, repeats = sys.argv[1:]
cpu, own = time.process_time(), time.thread_time()
for repeat in range(int(repeats)):
    Samples(prepare_tokens(path, tokenizer, cache=f"{cache}/{repeat}"), 256, True, 0).batch(range(16))
cpu, own = time.process_time() - cpu, time.thread_time() - own
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(cpu / int(repeats), int(peak) / 1e3, own / cpu)
"""


def preparation(bench: Bench) -> None:
    """CPU time and memory to prepare 10 times the data, by format"""
    bpe = _train_tokenizer(bench.folder / "bpe")
    for name, write, tokenizer, megabytes in [
        ("JSON Lines in zstd", _write_zstd, "bytes", 20),
        ("Parquet in one row group", _write_parquet, "bytes", 20),
        (".npy shards", _write_shards, "bytes", 20),
        ("Parquet with a BPE tokenizer", _write_parquet, bpe, 2),
    ]:
        folders = [bench.folder / "small", bench.folder / "large"]
        for folder, size in zip(folders, (megabytes, 10 * megabytes), strict=True):
            folder.mkdir()
            write(folder, size)
        rounds = [_side_by_side(folders, tokenizer) for _ in range(bench.rounds)]
        small, large = np.transpose(rounds, (1, 2, 0))
        print(
            f"  {name}, {10 * megabytes} MB: {spread(large[0] / small[0], '.1f')} x the time and "
            f"{spread(large[1] / small[1], '.2f')} x the memory; {np.median(large[0]):.1f} s, "
            f"{np.median(large[2]):.0%} of it on the reading thread, and {np.median(large[1]):.0f} MB",
            flush=True,
        )
        for folder in folders:
            shutil.rmtree(folder)


def _side_by_side(folders: list[Path], tokenizer: str) -> list[list[float]]:
    """The small data 10 times while the large is prepared once, so that both meet the same load."""
    with ThreadPoolExecutor(2) as both:
        return list(both.map(_measure, folders, [tokenizer, tokenizer], [10, 1]))


def _measure(folder: Path, tokenizer: str, repeats: int) -> list[float]:
    cache = folder.with_suffix(".cache")
    output = subprocess.check_output([sys.executable, "-c", MEASURE, folder, tokenizer, cache, str(repeats)])
    shutil.rmtree(cache)
    return [float(figure) for figure in output.split()]


def _documents(seed: int) -> list[str]:
    """A megabyte of words, drawn from 5,000."""
    letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, (5000, 5), np.uint8)
    letters[:, -1] = ord(" ")
    text = letters[np.random.default_rng(seed).integers(len(letters), size=200_000)].tobytes().decode()
    return [text[start : start + DOCUMENT_CHARS] for start in range(0, len(text), DOCUMENT_CHARS)]


def _train_tokenizer(folder: Path) -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=8000, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.train_from_iterator(_documents(0), trainer)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder / "tokenizer.json")


def _write_zstd(folder: Path, megabytes: int) -> None:
    with pa.output_stream(folder / "data.jsonl.zst") as out:
        for seed in range(megabytes):
            out.write("".join(json.dumps({"text": text}) + "\n" for text in _documents(seed)).encode())


def _write_parquet(folder: Path, megabytes: int) -> None:
    texts = pa.chunked_array([pa.array(_documents(seed)) for seed in range(megabytes)])
    pq.write_table(pa.table({"text": texts}), folder / "data.parquet", row_group_size=len(texts))


def _write_shards(folder: Path, megabytes: int) -> None:
    for seed in range(megabytes // 10):
        np.save(folder / f"{seed:03}.npy", np.random.default_rng(seed).integers(50_000, size=5_000_000, dtype="<u2"))
