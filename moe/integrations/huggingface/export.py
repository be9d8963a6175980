"""Writing a checkpoint's weights as a Hugging Face folder, a file at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moe.architecture import Architecture
from moe.integrations.huggingface.folder import CONFIG, INDEX, WEIGHTS
from moe.integrations.huggingface.names import Stored, stored_tensors
from nonuniform.checkpoint.files import CheckpointReader, save_tensors

FILE_BYTES = 2 << 30


def write_folder(reader: CheckpointReader, sizes: Architecture, config: dict[str, Any], folder: Path) -> None:
    """The weights are written in the `dtype` of `config`."""
    files: list[list[str]] = []
    total = 0
    for tensors in _in_files(_tensors(reader, sizes), getattr(torch, config["dtype"])):
        save_tensors(tensors, folder / f"{len(files)}.part")
        files.append(list(tensors))
        total += sum(tensor.nbytes for tensor in tensors.values())
    homes: dict[str, str] = {}
    for index, names in enumerate(files):
        name = WEIGHTS if len(files) == 1 else f"model-{index + 1:05d}-of-{len(files):05d}.safetensors"
        (folder / f"{index}.part").rename(folder / name)
        homes |= dict.fromkeys(names, name)
    if len(files) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}))
    (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True))


def _tensors(reader: CheckpointReader, sizes: Architecture) -> Iterator[tuple[str, Tensor]]:
    for ours, stored in stored_tensors(sizes).items():
        if isinstance(stored, Stored):
            units = reader.units(ours)
            yield stored.name, units.flatten(0, 1).T if stored.transposed else units.reshape(stored.shape)
            continue
        for expert in range(sizes.num_experts):
            parts = reader.units(ours, units=np.array([expert]))[0].chunk(len(stored.parts))
            yield from zip((name.format(expert) for name in stored.parts), parts, strict=True)


def _in_files(tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    file: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        tensor = tensor.to(dtype, memory_format=torch.contiguous_format, copy=True).contiguous()
        if file and size + tensor.nbytes > FILE_BYTES:
            yield file
            file, size = {}, 0
        file[name], size = tensor, size + tensor.nbytes
    yield file
