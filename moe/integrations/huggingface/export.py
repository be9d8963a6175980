"""Writing a checkpoint's weights as a Hugging Face folder, a file at a time."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from moe.architecture import Architecture
from moe.integrations.huggingface.names import Stored, stored_tensors
from moe.integrations.huggingface.tensors import CONFIG, INDEX, WEIGHTS
from nonuniform.checkpoint.files import CheckpointReader, save_tensors
from nonuniform.errors import InputError, JobError

FILE_BYTES = 2 << 30


def write_folder(reader: CheckpointReader, sizes: Architecture, config: dict[str, Any], folder: Path) -> None:
    """The weights are written in the `dtype` of `config`, and a balancing bias in float32 at least."""
    dtype = getattr(torch, config["dtype"])
    write_weights(_tensors(reader, sizes, dtype), folder)
    (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True))


def write_weights(state_dict: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write `model.safetensors`, or numbered files and their index. One file's tensors are in memory at a time."""
    files: list[list[str]] = []
    total = 0
    for tensors in _in_files(state_dict):
        save_tensors(tensors, folder / f"{len(files)}.part")
        files.append(list(tensors))
        total += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()
    homes: dict[str, str] = {}
    for index, names in enumerate(files):
        name = WEIGHTS if len(files) == 1 else f"model-{index + 1:05d}-of-{len(files):05d}.safetensors"
        (folder / f"{index}.part").rename(folder / name)
        homes |= dict.fromkeys(names, name)
    if len(files) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}))


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """An empty folder whose files go to `out` once all are written, in place of the weights that were there."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=".partial-", dir=out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    with staging as partial:
        try:
            shutil.copymode(out, partial)
            yield Path(partial)
            written = [file.replace(out / file.name) for file in sorted(Path(partial).iterdir())]
            for file in set(out.iterdir()) - set(written):
                if file.name in (WEIGHTS, INDEX) or re.fullmatch(r"model-\d+-of-\d+\.safetensors", file.name):
                    file.unlink()
        except (OSError, SafetensorError) as error:
            raise JobError(f"cannot write {out}: {error}") from None


def _tensors(reader: CheckpointReader, sizes: Architecture, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    for ours, stored in stored_tensors(sizes).items():
        if isinstance(stored, Stored):
            # Rounding the balancing bias would change which experts are picked.
            wanted = torch.promote_types(dtype, torch.float32) if ours.endswith("router.bias") else dtype
            units = reader.units(ours).to(wanted)
            yield stored.name, units.flatten(0, 1).T if stored.transposed else units.reshape(stored.shape)
            continue
        experts = (reader.units(ours, units=np.array([expert])).to(dtype) for expert in range(sizes.num_experts))
        if stored.parts:
            for expert, unit in enumerate(experts):
                names = (name.format(expert) for name in stored.parts)
                yield from zip(names, unit[0].chunk(len(stored.parts)), strict=True)
        else:
            fused = torch.empty(stored.fused_shape(sizes.num_experts), dtype=dtype)
            for expert, unit in enumerate(experts):
                fused[expert] = stored.to_fused(unit)[0]
            yield stored.fused, fused


def _in_files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    file: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        if file and size + tensor.nbytes > FILE_BYTES:
            yield file
            file, size = {}, 0
        file[name], size = tensor, size + tensor.nbytes
    yield file
