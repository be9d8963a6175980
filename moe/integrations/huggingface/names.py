"""Each tensor of a model, without torch: its size, and where it is in a Hugging Face folder."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from moe.architecture import Architecture

if TYPE_CHECKING:
    from torch import Tensor


class Stored(NamedTuple):
    """One stored tensor. Our units are runs of its rows or, if `transposed`, of its columns."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False


class StoredExperts(NamedTuple):
    """A matrix or a bias of each of a layer's experts. Our unit is an expert's parts, one below the other."""

    parts: tuple[str, ...]
    """The names of the parts, with `{}` for the expert. There are none if the family always stores `fused`."""
    fused: str
    """The one tensor of all experts, which `transformers` writes with `save_original_format=False`."""
    unit_shape: tuple[int, ...]
    transposed: bool = False
    """Whether `fused` has each expert's matrix transposed."""
    interleaved: bool = False
    """Whether the rows of gate and up alternate in `fused`."""

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one of `parts`."""
        return (self.unit_shape[0] // max(len(self.parts), 1), *self.unit_shape[1:])

    def fused_shape(self, experts: int) -> tuple[int, ...]:
        return (experts, *(self.unit_shape[::-1] if self.transposed else self.unit_shape))

    def to_units(self, fused: "Tensor") -> "Tensor":
        """Some experts of `fused` -> [experts, *unit_shape]"""
        units = fused.mT if self.transposed else fused
        return units.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if self.interleaved else units

    def to_fused(self, units: "Tensor") -> "Tensor":
        """The reverse of `to_units`."""
        fused = units.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) if self.interleaved else units
        return fused.mT if self.transposed else fused


_Tensors = Iterator[tuple[str, Stored | StoredExperts]]


def stored_tensors(sizes: Architecture) -> dict[str, Stored | StoredExperts]:
    """By our names: all weights, and the router's balancing bias if the family's format has it."""
    table, moe_layers = (sizes.vocab_size, sizes.hidden_size), set(sizes.moe_layers)
    names: dict[str, Stored | StoredExperts] = {"embedding.rows.weight": Stored("model.embed_tokens.weight", table)}
    for layer in range(sizes.num_hidden_layers):
        block = _block(sizes, f"model.layers.{layer}", layer in moe_layers)
        names |= {f"layers.{layer}.{ours}": stored for ours, stored in block}
    names["norm.weight"] = Stored("model.norm.weight", (sizes.hidden_size,))
    if not sizes.tie_word_embeddings:
        names["head.rows.weight"] = Stored("lm_head.weight", table)
    return names


def predicts_further_tokens(name: str, config: dict[str, Any]) -> bool:
    """Whether a stored tensor is of multi-token prediction, whose layers DeepSeek numbers on from the decoder's."""
    if config["model_type"] != "deepseek_v3" or not (found := re.match(r"model\.layers\.(\d+)\.", name)):
        return False
    extra = config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 1))
    return isinstance(extra, int) and 0 <= int(found[1]) - config["num_hidden_layers"] < extra


def _block(sizes: Architecture, layer: str, has_experts: bool) -> _Tensors:
    yield "attention_norm.weight", Stored(f"{layer}.input_layernorm.weight", (sizes.hidden_size,))
    yield "mlp_norm.weight", Stored(f"{layer}.post_attention_layernorm.weight", (sizes.hidden_size,))
    attention = _latent_attention if sizes.family.latent_attention else _attention
    yield from _within("attention", attention(sizes, f"{layer}.self_attn"))
    mlp = _mixture(sizes, layer) if has_experts else _dense(sizes, f"{layer}.mlp", sizes.intermediate_size)
    yield from _within("mlp", mlp)


def _within(module: str, tensors: _Tensors) -> _Tensors:
    return ((f"{module}.{name}", stored) for name, stored in tensors)


def _attention(sizes: Architecture, theirs: str) -> _Tensors:
    hidden, head, family = sizes.hidden_size, sizes.head_size, sizes.family
    queries, keys = sizes.num_attention_heads * head, sizes.kv_heads * head
    inputs = {"heads.query": ("q_proj", queries), "kv_heads.key": ("k_proj", keys), "kv_heads.value": ("v_proj", keys)}
    for ours, (module, width) in inputs.items():
        yield ours, Stored(f"{theirs}.{module}.weight", (width, hidden))
        if sizes.attention_bias:
            yield f"{ours}_bias", Stored(f"{theirs}.{module}.bias", (width,))
    yield "heads.output", Stored(f"{theirs}.o_proj.weight", (hidden, queries), True)
    if sizes.attention_bias and family.output_bias:
        yield "output_bias", Stored(f"{theirs}.o_proj.bias", (hidden,))
    if family.sinks:
        yield "heads.sink", Stored(f"{theirs}.sinks", (sizes.num_attention_heads,))
    if family.qk_norm == "head":
        yield "query_norm.weight", Stored(f"{theirs}.q_norm.weight", (head,))
        yield "key_norm.weight", Stored(f"{theirs}.k_norm.weight", (head,))
    elif family.qk_norm == "all":
        yield "heads.norm", Stored(f"{theirs}.q_norm.weight", (queries,))
        yield "kv_heads.norm", Stored(f"{theirs}.k_norm.weight", (keys,))


def _latent_attention(sizes: Architecture, theirs: str) -> _Tensors:
    hidden, heads, latent = sizes.hidden_size, sizes.num_attention_heads, sizes.latent
    queries, keys_and_values = heads * sizes.head_size, heads * (latent.plain + latent.value)

    def down(ours: str, module: str, width: int) -> _Tensors:
        yield f"{ours}.weight", Stored(f"{theirs}.{module}.weight", (width, hidden))
        if sizes.attention_bias:
            yield f"{ours}.bias", Stored(f"{theirs}.{module}.bias", (width,))

    if latent.query_rank:
        yield from down("query_down", "q_a_proj", latent.query_rank)
        yield "query_norm.weight", Stored(f"{theirs}.q_a_layernorm.weight", (latent.query_rank,))
        yield "heads.query", Stored(f"{theirs}.q_b_proj.weight", (queries, latent.query_rank))
    else:
        yield "heads.query", Stored(f"{theirs}.q_proj.weight", (queries, hidden))
    yield from down("key_value_down", "kv_a_proj_with_mqa", latent.kv_rank + latent.rotated)
    yield "key_value_norm.weight", Stored(f"{theirs}.kv_a_layernorm.weight", (latent.kv_rank,))
    yield "heads.key_value", Stored(f"{theirs}.kv_b_proj.weight", (keys_and_values, latent.kv_rank))
    yield "heads.output", Stored(f"{theirs}.o_proj.weight", (hidden, heads * latent.value), True)
    if sizes.attention_bias:
        yield "output_bias", Stored(f"{theirs}.o_proj.bias", (hidden,))


def _dense(sizes: Architecture, theirs: str, width: int) -> _Tensors:
    yield "columns.gate", Stored(f"{theirs}.gate_proj.weight", (width, sizes.hidden_size))
    yield "columns.up", Stored(f"{theirs}.up_proj.weight", (width, sizes.hidden_size))
    yield "columns.down", Stored(f"{theirs}.down_proj.weight", (sizes.hidden_size, width), True)


def _mixture(sizes: Architecture, layer: str) -> _Tensors:
    family, names = sizes.family, sizes.family.names
    block = f"{layer}.{names.block}"
    yield "router.weight", Stored(f"{block}.{names.router}.weight", (sizes.num_experts, sizes.hidden_size))
    if family.expert_bias:
        yield "router.logit_bias", Stored(f"{block}.{names.router}.bias", (sizes.num_experts,))
    if names.balancing_bias:
        yield "router.bias", Stored(f"{block}.{names.router}.{names.balancing_bias}", (sizes.num_experts,))
    yield from _within("experts", _experts(sizes, f"{block}.experts", f"{layer}.mlp.experts"))
    if width := sizes.shared_expert_intermediate_size:
        gated = family.shared_expert == "gated"
        yield from _within("shared.mlp" if gated else "shared", _dense(sizes, f"{block}.{names.shared_expert}", width))
        if gated:
            yield "shared.gate", Stored(f"{block}.shared_expert_gate.weight", (1, sizes.hidden_size))


def _experts(sizes: Architecture, separate: str, fused: str) -> _Tensors:
    hidden, width, modules = sizes.hidden_size, sizes.moe_intermediate_size, sizes.family.names.expert
    parts, packed = tuple(f"{separate}.{{}}.{module}.weight" for module in modules or ()), modules is None
    yield "gate_up", StoredExperts(parts[:2], f"{fused}.gate_up_proj", (2 * width, hidden), packed, packed)
    yield "down", StoredExperts(parts[2:], f"{fused}.down_proj", (hidden, width), packed)
    if sizes.family.expert_bias:
        yield "gate_up_bias", StoredExperts((), f"{fused}.gate_up_proj_bias", (2 * width,), interleaved=packed)
        yield "down_bias", StoredExperts((), f"{fused}.down_proj_bias", (hidden,))
