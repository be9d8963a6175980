"""Finding a pretrained model and checking it, without torch and without reading its weights."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from moe.architecture import Architecture
from moe.data.tokenizer import HUB_FILES
from moe.integrations.huggingface.config import read_sizes
from moe.integrations.huggingface.names import Stored, stored_tensors
from nonuniform.errors import InputError

CONFIG, INDEX, WEIGHTS = "config.json", "model.safetensors.index.json", "model.safetensors"
GENERATION = "generation_config.json"
_SAMPLED_BYTES = 1 << 20
_COMPARED_ROWS = 4096
_FLOATS = ("F16", "BF16", "F32", "F64")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    sizes: Architecture
    config: dict[str, Any]
    digest: str
    """Of the start and end of each weight file: enough to tell two models of the same sizes apart."""
    generation: dict[str, Any] | None = None
    """Its generation_config.json."""

    @classmethod
    def open(cls, name: str, seq_len: int, resumed: bool = False) -> "Pretrained":
        """Check a Hugging Face model, and read its sizes.

        Args:
            name: A folder, or a model on the Hugging Face Hub.
            seq_len: The sequence length that it will be trained at.
            resumed: Whether the weights come from a checkpoint, so that it does not matter what else is stored.
        """
        try:
            folder = _locate(name)
            config = _read_json(folder / CONFIG)
            try:
                sizes = read_sizes(config, seq_len)
            except (TypeError, AttributeError) as error:
                raise InputError(f"its {CONFIG} has a value of the wrong type ({error})") from None
            used = _check_shapes(sizes, {key: shape for key, _, shape in tensors_in(folder)})
            if not resumed:
                _check_nothing_is_lost(folder, used)
            return cls(folder, sizes, config, _digest(_weight_files(folder)), read_generation(folder))
        except InputError as error:
            raise InputError(f"model.pretrained: {name}: {error}") from None
        except OSError as error:
            raise InputError(f"model.pretrained: cannot read {error.filename}: {error.strerror}") from None


def read_generation(folder: Path) -> dict[str, Any] | None:
    return _read_json(folder / GENERATION) if (folder / GENERATION).is_file() else None


def tensors_in(folder: Path) -> Iterator[tuple[str, Path, tuple[int, ...]]]:
    """Each stored tensor's name, file and shape."""
    for path in _weight_files(folder):
        try:
            file = safe_open(path, "numpy")
        except (SafetensorError, OSError) as error:
            raise InputError(f"cannot read {path.name} ({error}); download it again") from None
        yield from ((key, path, tuple(file.get_slice(key).get_shape())) for key in file.keys())  # noqa: SIM118


def either_name(name: str, present: dict[str, Any]) -> str:
    """A Mixtral that was saved under its in-memory names has `mlp` for `block_sparse_moe`."""
    other = name.replace("block_sparse_moe", "mlp")
    return other if other in present else name


def _check_shapes(sizes: Architecture, shapes: dict[str, tuple[int, ...]]) -> set[str]:
    """Returns the names of the tensors that the model reads."""
    expected: dict[str, tuple[int, ...]] = {}
    for stored in stored_tensors(sizes).values():
        if isinstance(stored, Stored):
            expected[either_name(stored.name, shapes)] = stored.shape
        elif stored.fused in shapes:
            expected[stored.fused] = (sizes.num_experts, len(stored.parts) * stored.shape[0], stored.shape[1])
        else:
            expected |= {part.format(e): stored.shape for part in stored.parts for e in range(sizes.num_experts)}
    for name, shape in expected.items():
        if shapes.get(name) != shape:
            found = f"has shape {list(shapes[name])}" if name in shapes else "is missing"
            raise InputError(f"{name} {found}, but its config.json calls for {list(shape)}")
    return set(expected)


def _check_nothing_is_lost(folder: Path, used: set[str]) -> None:
    paths: dict[str, Path] = {}
    for name, path, _ in tensors_in(folder):
        if paths.setdefault(name, path) != path:
            raise InputError(f"{name} is in both {paths[name].name} and {path.name}; save the model again")
    # Old files hold the rotary frequencies, which `transformers` also computes anew.
    unused = sorted(name for name in paths.keys() - used if not name.endswith("rotary_emb.inv_freq"))
    if unused == [_HEAD]:
        if not _head_is_embedding(paths):
            raise InputError(f"its {_HEAD} differs from {_EMBEDDING}; set tie_word_embeddings to false in its {CONFIG}")
    elif unused:
        more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
        raise InputError(
            f"it stores {', '.join(unused[:3])}{more}, for which the model of its {CONFIG} has no place; "
            "dequantise the weights if they are quantised, or else correct the config or remove those tensors"
        )
    for path in _weight_files(folder):
        file = safe_open(path, "numpy")
        for name in sorted(used.intersection(file.keys())):
            if (dtype := file.get_slice(name).get_dtype()) not in _FLOATS:
                raise InputError(f"{name} is quantised, as {dtype}; save the model in bfloat16, float16 or float32")


def _head_is_embedding(paths: dict[str, Path]) -> bool:
    """This alone loads torch, since NumPy has no bfloat16."""
    head, table = (safe_open(paths[name], "pt").get_slice(name) for name in (_HEAD, _EMBEDDING))
    rows = head.get_shape()[0] if head.get_shape() == table.get_shape() else 0
    blocks = [slice(start, min(start + _COMPARED_ROWS, rows)) for start in range(0, rows, _COMPARED_ROWS)]
    return bool(blocks) and all(head[block].double().equal(table[block].double()) for block in blocks)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise InputError(f"it has no {WEIGHTS}; write one with `save_pretrained`")
    if not isinstance(files := _read_json(folder / INDEX).get("weight_map"), dict):
        raise InputError(f"its {INDEX} has no weight_map")
    return [folder / name for name in sorted(set(map(str, files.values())))]


def _digest(files: list[Path]) -> str:
    hashed = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashed.update(file.read(_SAMPLED_BYTES))
            file.seek(max(path.stat().st_size - _SAMPLED_BYTES, 0))
            hashed.update(file.read())
    return hashed.hexdigest()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"its {path.name} is not a JSON object ({error})") from None


def _locate(name: str) -> Path:
    if (path := Path(os.path.expanduser(name))).is_dir():
        return path.resolve()
    mend = "give a folder written by `save_pretrained`, or a name on the Hugging Face Hub"
    if path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"there is no such folder; {mend}")
    import huggingface_hub  # Slow to import, and most runs do not need it.

    try:
        # The config comes first, so that an unsupported model is refused before its weights are fetched.
        config = _read_json(Path(huggingface_hub.hf_hub_download(name, CONFIG)))
    except Exception as error:  # The types depend on the hub library's release and HTTP client.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"there is no such folder, and downloading it failed ({cause}); {mend}") from None
    read_sizes(config, seq_len=1)
    wanted = [CONFIG, GENERATION, INDEX, "model*.safetensors", *HUB_FILES]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
