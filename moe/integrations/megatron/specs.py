"""Reads a stock layer spec. Our layers replace its modules, so it must be one that Megatron's own functions make."""

import warnings
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import partial
from itertools import product
from typing import Any

from moe.integrations.megatron.versions import (
    ModuleSpec,
    TransformerBlockSubmodules,
    TransformerConfig,
    layer_spec_makers,
)
from nonuniform.errors import InputError

_NORMS = ("WrappedTorchNorm", "FusedLayerNorm", "TENorm")
_MOST_LISTED = 4

_Parts = dict[str, Any]
"""The classes, functions and arguments in a spec, by their dotted paths."""


def expert_pattern(spec: ModuleSpec | TransformerBlockSubmodules, config: TransformerConfig) -> list[int]:
    """For each layer, 1 if `spec` gives it experts and otherwise 0. Raises an `InputError` if it is not a stock one."""
    layers = [spec] * config.num_layers
    if isinstance(spec, TransformerBlockSubmodules):
        layers = spec.layer_specs or []
        if len(layers) != config.num_layers:
            raise InputError(f"transformer_layer_spec has {len(layers)} layers, but num_layers is {config.num_layers}")
        if _name(spec.layer_norm) not in _NORMS:
            raise InputError(f"transformer_layer_spec: layer_norm is {_name(spec.layer_norm)}; use one of Megatron's")
    stock = list(_stock_layers(config))
    return [_has_experts(_parts(layer), stock, index) for index, layer in enumerate(layers)]


def _has_experts(given: _Parts, stock: list[tuple[_Parts, int]], layer: int) -> int:
    nearest, has_experts = min(stock, key=lambda each: len(_differences(given, each[0])))
    if differences := _differences(given, nearest):
        listed = "".join(f"\n  - {difference}" for difference in differences[:_MOST_LISTED])
        raise InputError(
            f"layer {layer} of transformer_layer_spec is not one that Megatron makes for this config's "
            f"num_moe_experts, qk_layernorm and normalization, and a spec's own modules cannot run here:{listed}"
        )
    return has_experts


def _stock_layers(config: TransformerConfig) -> Iterator[tuple[_Parts, int]]:
    """Each layer that Megatron can make for `config`, and whether it has experts."""
    for make, experts, grouped in product(layer_spec_makers(config), (None, config.num_moe_experts), (False, True)):
        with warnings.catch_warnings(action="ignore"):  # Of kernels that the caller may not have chosen.
            spec = make(num_experts=experts, moe_grouped_gemm=grouped, qk_layernorm=config.qk_layernorm)
        yield _parts(spec), int(experts is not None)


def _parts(spec: Any, path: str = "") -> _Parts:
    if isinstance(spec, partial):
        children = {"module": spec.func, "arguments": spec.args, **spec.keywords}
    elif isinstance(spec, dict):
        children = spec
    elif is_dataclass(spec) and not isinstance(spec, type):
        children = vars(spec)
    else:
        return {path.removeprefix("."): spec}
    parts: _Parts = {}
    for name, child in children.items():
        if name != "sharded_state_dict_keys_map":  # It only renames tensors in Megatron's checkpoints.
            parts |= _parts(child, f"{path}.{name}")
    return parts


def _differences(given: _Parts, stock: _Parts) -> list[str]:
    return [
        f"{path or 'it'} is {_name(given.get(path))}, not {_name(stock.get(path))}"
        for path in given | stock
        if given.get(path) != stock.get(path)
    ]


def _name(part: Any) -> str:
    return getattr(part, "__name__", f"{part!r:.60}")
