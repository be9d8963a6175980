"""Packing by document, at two sizes."""

import subprocess
import sys

import numpy as np

from benchmarks.bench import Bench

DOCUMENTS_AT_ONCE = 13_500  # about 10 million tokens
# In a process of its own, for its peak memory.
MEASURE = """
import re, sys, time, pathlib
from moe.data import Samples, prepare_tokens
from moe.data.index import indexed
from moe.data.packing import Rules
path, cache = sys.argv[1:]
tokens = prepare_tokens(path, dtype="uint16", cache=cache)
start = time.process_time()
samples = Samples(indexed(tokens, Rules(4096, True, False, 0), cache, path), 4096, True, 0)
seconds = time.process_time() - start
peak = int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1e3
fill = samples.totals(range(len(samples)))[0].tokens / (len(samples) * 4096)
start = time.process_time()
samples.totals(range(4096))
totals = time.process_time() - start
print(f"  {tokens.count / 1e6:.0f} M tokens: {seconds:.2f} s, {peak:.0f} MB, {1 - fill:.2%} padding; ", end="")
print(f"the totals of 4,096 samples take {totals * 1e3:.0f} ms")
"""


def packing(bench: Bench) -> None:
    """CPU time, memory and padding of an index for sequences of 4,096 tokens"""
    path = bench.folder / "documents.bin"
    random = np.random.default_rng(0)
    for blocks in (5, 50):
        with path.open("wb") as file:
            for _ in range(blocks):
                lengths = random.lognormal(6, 1.1, DOCUMENTS_AT_ONCE).astype(int) + 2
                ids = np.full(lengths.sum(), 300, "<u2")
                ids[lengths.cumsum() - 1] = 0
                ids.tofile(file)
        subprocess.run([sys.executable, "-c", MEASURE, path, bench.folder / "packing.cache"], check=True)
    path.unlink()
