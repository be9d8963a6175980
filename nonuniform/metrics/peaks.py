"""A device's peak FLOP/s, and the most memory that this process has used on it."""

import re
import resource
import sys
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Peak(NamedTuple):
    """TFLOP/s of dense matrix products."""

    half: float
    """In bfloat16 or float16."""
    single: float | None = None
    """In float32, without TF32."""


# NVIDIA's figures, as torchtitan (tools/utils.py) lists them for 16 bits, and Lightning (fabric/utilities/
# throughput.py) for float32. The first entry whose words are all in a GPU's name applies.
PEAKS = {
    "GB300": Peak(2500),
    "GB200": Peak(2500),
    "B300": Peak(2250),
    "B200": Peak(2250),
    "H200 NVL": None,
    "H200": Peak(989),
    "H100 NVL": Peak(835),
    "H100 PCIe": Peak(756, 51.2),
    "H100": Peak(989, 66.9),
    "H20": Peak(148),
    "A100": Peak(312, 19.5),
    "L40S": Peak(362),
}


def flops_of(name: str, dtype: torch.dtype) -> float | None:
    """The peak FLOP/s of the GPU that CUDA calls `name`. None if it is not known, as for a part of a GPU."""
    words = set(re.split(r"[ -]", name))
    peak = next((peak for key, peak in PEAKS.items() if words.issuperset(key.split())), None)
    if peak is None or "MIG" in words:
        return None
    teraflops = {torch.bfloat16: peak.half, torch.float16: peak.half, torch.float32: peak.single}.get(dtype)
    return None if teraflops is None else teraflops * 1e12


def peak_flops(device: torch.device, dtypes: Sequence[torch.dtype]) -> float | None:
    """For a model whose weights have these `dtypes`, of which the most common counts."""
    if device.type != "cuda" or not dtypes:
        return None
    return flops_of(torch.cuda.get_device_name(device), Counter(dtypes).most_common(1)[0][0])


def peak_memory(device: torch.device) -> int:
    """Bytes of tensors on a GPU, or else resident bytes. It does not wait for the GPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
