"""The tensors of a Hugging Face folder. A quantised one appears under its plain name, with its plain shape."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from nonuniform.errors import InputError

CONFIG, INDEX, WEIGHTS = "config.json", "model.safetensors.index.json", "model.safetensors"
QUANTISATION = "quantization_config"
_FLOATS = ("F16", "BF16", "F32", "F64")
_FP8_SCALES, _FP4_BLOCKS, _FP4_SCALES = "_scale_inv", "_blocks", "_scales"
_FP4_BLOCK_BYTES = 16


class Quantisation(NamedTuple):
    method: str | None = None
    block: tuple[int, int] = (128, 128)
    """The rows and columns that share an FP8 scale."""

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Quantisation":
        """What a config.json says. A kind that cannot be dequantised here is refused."""
        if not (section := config.get(QUANTISATION)):
            return cls()
        method = section.get("quant_method") if isinstance(section, dict) else None
        if method not in ("fp8", "mxfp4"):
            raise InputError(
                f"its {QUANTISATION} has quant_method {method!r}, and only fp8 and mxfp4 are supported; "
                "save the model in bfloat16, float16 or float32"
            )
        match section.get("weight_block_size", cls().block):
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return cls(method, (rows, columns))
            case other:
                raise InputError(
                    f"its {QUANTISATION} has weight_block_size {other!r}, but only FP8 with a scale for each "
                    "block, such as [128, 128], is supported; save the model in bfloat16, float16 or float32"
                )


class _Header(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class StoredTensors:
    """Opening reads only the files' headers, and does not load torch."""

    def __init__(self, folder: Path) -> None:
        self._quantisation = Quantisation.of(read_json(folder / CONFIG))
        self._headers: dict[str, _Header] = {}
        for name, header in _headers(folder):
            if (first := self._headers.setdefault(name, header)) is not header:
                raise InputError(f"{name} is in both {first.path.name} and {header.path.name}; save the model again")
        self.shapes = {name: header.shape for name, header in self._headers.items()}
        """By plain name. Scales that belong to a weight are not listed."""
        self._quantised: set[str] = set()
        for name in self._headers:
            if name.endswith(f".weight{_FP8_SCALES}"):
                self._pair_fp8(name.removesuffix(_FP8_SCALES))
            elif name.endswith(_FP4_BLOCKS):
                self._pair_mxfp4(name.removesuffix(_FP4_BLOCKS))

    def check_readable(self, name: str) -> None:
        """Raise an `InputError` if the tensor is neither plain floats nor quantised in a known way."""
        if name not in self._quantised and (dtype := self._headers[name].dtype) not in _FLOATS:
            raise InputError(f"{name} is quantised, as {dtype}; save the model in bfloat16, float16 or float32")

    def open(self, name: str) -> Any:
        """Indexing the result with slices reads, and dequantises, just that part of the tensor."""
        if name not in self._quantised:
            return self._raw(name)
        from moe.integrations.huggingface.quantised import BlockFp8, Mxfp4

        if self._quantisation.method == "fp8":
            return BlockFp8(self._raw(name), self._raw(name + _FP8_SCALES), self._quantisation.block)
        return Mxfp4(self._raw(name + _FP4_BLOCKS), self._raw(name + _FP4_SCALES))

    def _raw(self, name: str) -> Any:
        """The file is mapped only while the result lives, so what has been read does not stay resident."""
        return safe_open(self._headers[name].path, "pt").get_slice(name)

    def _pair_fp8(self, name: str) -> None:
        scales = name + _FP8_SCALES
        self._require_method("fp8", scales)
        weight = self._require(name, ("F8_E4M3",), beside=scales)
        if len(weight.shape) != 2:
            raise InputError(f"{name} has {scales}, but is not a matrix; save the model in bfloat16")
        grid = tuple(-(-size // block) for size, block in zip(weight.shape, self._quantisation.block, strict=True))
        if (found := self._require(scales, _FLOATS, beside=name).shape) != grid:
            raise InputError(
                f"{scales} has shape {list(found)}, but weight_block_size {list(self._quantisation.block)} "
                f"calls for {list(grid)}; correct its {CONFIG}"
            )
        del self.shapes[scales]
        self._quantised.add(name)

    def _pair_mxfp4(self, name: str) -> None:
        blocks, scales = name + _FP4_BLOCKS, name + _FP4_SCALES
        self._require_method("mxfp4", blocks)
        grid = self._require(scales, ("U8",), beside=blocks).shape
        packed = self._require(blocks, ("U8",), beside=scales).shape
        if len(grid) != 3 or packed != (*grid, _FP4_BLOCK_BYTES):
            raise InputError(
                f"{blocks} has shape {list(packed)} and {scales} {list(grid)}, which is not MXFP4; download it again"
            )
        if name in self._headers:
            raise InputError(f"it stores both {name} and {blocks}; save the model again")
        experts, outputs, groups = grid
        del self.shapes[blocks], self.shapes[scales]
        self.shapes[name] = (experts, groups * 2 * _FP4_BLOCK_BYTES, outputs)
        self._quantised.add(name)

    def _require_method(self, method: str, name: str) -> None:
        if self._quantisation.method != method:
            raise InputError(
                f"it stores {name}, but its {CONFIG} has no {QUANTISATION} with quant_method {method}; "
                "restore that, or dequantise the weights"
            )

    def _require(self, name: str, dtypes: tuple[str, ...], beside: str) -> _Header:
        header = self._headers.get(name)
        if header is None or header.dtype not in dtypes:
            found = "is missing" if header is None else f"is {header.dtype}, not {' or '.join(dtypes)}"
            raise InputError(f"it stores {beside}, but {name} {found}; download it again, or save it in bfloat16")
        return header


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / INDEX).is_file():
        raise InputError(f"it has no {WEIGHTS}; write one with `save_pretrained`")
    if not isinstance(files := read_json(folder / INDEX).get("weight_map"), dict):
        raise InputError(f"its {INDEX} has no weight_map")
    return [folder / name for name in sorted(set(map(str, files.values())))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"its {path.name} is not a JSON object ({error})") from None


def _headers(folder: Path) -> Iterator[tuple[str, _Header]]:
    for path in weight_files(folder):
        try:
            file = safe_open(path, "numpy")
        except (SafetensorError, OSError) as error:
            raise InputError(f"cannot read {path.name} ({error}); download it again") from None
        for name in file.keys():  # noqa: SIM118
            stored = file.get_slice(name)
            yield name, _Header(path, tuple(stored.get_shape()), stored.get_dtype())
