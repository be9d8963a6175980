"""Finding a pretrained model and checking it, without torch and without reading its weights."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe.architecture import Architecture
from moe.data.tokenizer import HUB_FILES
from moe.integrations.huggingface.config import read_sizes
from moe.integrations.huggingface.names import Stored, predicts_further_tokens, stored_tensors
from moe.integrations.huggingface.tensors import (
    CONFIG,
    INDEX,
    QUANTISATION,
    Quantisation,
    StoredTensors,
    read_json,
    weight_files,
)
from nonuniform.errors import InputError

GENERATION = "generation_config.json"
_SAMPLED_BYTES = 1 << 20
_COMPARED_ROWS = 4096
_MEND = "give a folder written by `save_pretrained`, or a name on the Hugging Face Hub"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Pretrained:
    folder: Path
    sizes: Architecture
    config: dict[str, Any]
    """Its config.json, less any `quantization_config`, since the weights are dequantised as they load."""
    digest: str
    """Of the start and end of each weight file: enough to tell two models of the same sizes apart."""
    generation: dict[str, Any] | None = None
    """Its generation_config.json."""
    left_out: int = 0
    """The number of its tensors that are of multi-token prediction, which is not trained."""

    @classmethod
    def open(cls, name: str, seq_len: int = 0, resumed: bool = False) -> "Pretrained":
        """Check a Hugging Face model, and read its sizes.

        Args:
            name: A folder, or a model on the Hugging Face Hub.
            seq_len: Not used, since a model loads at any length.
            resumed: Whether the weights come from a checkpoint, so that it does not matter what else is stored.
        """
        with _naming(name):
            folder = _locate(name)
            config, sizes = _read_config(folder / CONFIG)
            tensors = StoredTensors(folder)
            used = _check_shapes(sizes, tensors.shapes)
            left_out = {key for key in tensors.shapes if predicts_further_tokens(key, config)}
            if not resumed:
                _check_nothing_is_lost(tensors, used, left_out)
            return cls(folder, sizes, config, _digest(weight_files(folder)), read_generation(folder), len(left_out))


def read_architecture(name: str) -> Architecture:
    """The sizes of a folder, a model on the Hub or a config.json. No weights are needed, or fetched."""
    with _naming(name):
        return _read_config(_find_config(name))[1]


def has_weights(name: str) -> bool:
    """Whether `name` is a folder of this machine with all the files of its weights."""
    try:
        return all(path.is_file() for path in weight_files(Path(os.path.expanduser(name))))
    except (InputError, OSError):
        return False


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None and not name.endswith((".json", ".yaml", ".yml"))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"model.pretrained: {name}: {error}") from None
    except OSError as error:
        raise InputError(f"model.pretrained: cannot read {error.filename}: {error.strerror}") from None


def read_generation(folder: Path) -> dict[str, Any] | None:
    return read_json(folder / GENERATION) if (folder / GENERATION).is_file() else None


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
        elif stored.fused in shapes or not stored.parts:
            expected[stored.fused] = stored.fused_shape(sizes.num_experts)
        else:
            expected |= {part.format(e): stored.shape for part in stored.parts for e in range(sizes.num_experts)}
    for name, shape in expected.items():
        if shapes.get(name) != shape:
            found = f"has shape {list(shapes[name])}" if name in shapes else "is missing"
            raise InputError(f"{name} {found}, but its config.json calls for {list(shape)}")
    return set(expected)


def _check_nothing_is_lost(tensors: StoredTensors, used: set[str], left_out: set[str]) -> None:
    # Old files hold the rotary frequencies, which `transformers` also computes anew.
    unused = sorted(
        name for name in tensors.shapes.keys() - used - left_out if not name.endswith("rotary_emb.inv_freq")
    )
    if unused == [_HEAD]:
        if not _head_is_embedding(tensors):
            raise InputError(f"its {_HEAD} differs from {_EMBEDDING}; set tie_word_embeddings to false in its {CONFIG}")
    elif unused:
        more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
        raise InputError(
            f"it stores {', '.join(unused[:3])}{more}, for which the model of its {CONFIG} has no place; "
            "dequantise the weights if they are quantised, or else correct the config or remove those tensors"
        )
    for name in sorted(used):
        tensors.check_readable(name)


def _head_is_embedding(tensors: StoredTensors) -> bool:
    """This alone loads torch, since NumPy has no bfloat16."""
    head, table = tensors.open(_HEAD), tensors.open(_EMBEDDING)
    rows = head.get_shape()[0] if head.get_shape() == table.get_shape() else 0
    blocks = [slice(start, min(start + _COMPARED_ROWS, rows)) for start in range(0, rows, _COMPARED_ROWS)]
    return bool(blocks) and all(head[block].double().equal(table[block].double()) for block in blocks)


def _digest(files: list[Path]) -> str:
    hashed = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashed.update(file.read(_SAMPLED_BYTES))
            file.seek(max(path.stat().st_size - _SAMPLED_BYTES, 0))
            hashed.update(file.read())
    return hashed.hexdigest()


def _read_config(path: Path) -> tuple[dict[str, Any], Architecture]:
    """The config of the dequantised model, and its sizes."""
    config = {key: value for key, value in read_json(path).items() if key != QUANTISATION}
    try:
        return config, read_sizes(config)
    except (TypeError, AttributeError) as error:
        raise InputError(f"its {CONFIG} has a value of the wrong type ({error})") from None


def _find_config(name: str) -> Path:
    """The config.json of a folder or of a model on the Hub, or the file `name` itself."""
    if (path := Path(os.path.expanduser(name))).exists():
        return path / CONFIG if path.is_dir() else path
    if not is_hub_name(name):
        raise InputError(f"there is no such folder; {_MEND}")
    import huggingface_hub  # Slow to import, and most runs do not need it.

    with _downloading("there is no such folder, and downloading it failed", _MEND):
        return Path(huggingface_hub.hf_hub_download(name, CONFIG))


@contextmanager
def _downloading(problem: str, mend: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The types depend on the hub library's release and HTTP client.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"{problem} ({cause}); {mend}") from None


def _locate(name: str) -> Path:
    if (path := Path(os.path.expanduser(name))).is_dir():
        return path.resolve()
    if path.exists():
        raise InputError(f"there is no such folder, and training needs the weights too; {_MEND}")
    # The config comes first, so that an unsupported model is refused before its weights are fetched.
    config = _find_config(name)
    _read_config(config)
    Quantisation.of(read_json(config))
    import huggingface_hub

    wanted = [CONFIG, GENERATION, INDEX, "model*.safetensors", *HUB_FILES]
    with _downloading("downloading its weights failed", "run the command again to fetch the rest"):
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
