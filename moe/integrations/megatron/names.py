"""Where each of our tensors is in the state dict of a stock `GPTModel` with Megatron's local layer spec."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from moe.integrations.megatron.attention import SelfAttention
from moe.integrations.megatron.model import NonuniformGPTModel
from moe.layers.mixture import MoELayer
from moe.layers.shared import SelfGated
from nonuniform.layers import GatedMLP
from nonuniform.partition.layout import Ints
from nonuniform.state.sharded import ShardedTensor


class Place(NamedTuple):
    name: str
    """With `{}` for the unit, if each unit is a tensor of its own, as an expert is."""
    shape: tuple[int, ...]
    rows: Ints | None = None
    """[units, rows per unit]: indices along `axis`. None if we keep the tensor as it is."""
    axis: int = 0


Places = Iterator[tuple[ShardedTensor | Tensor, Place]]


def places(model: NonuniformGPTModel) -> Places:
    tables = {"embedding.word_embeddings": model.embedding, "embedding.position_embeddings": model.positions}
    if model.output_layer is not model.embedding:
        tables["output_layer"] = model.output_layer
    for name, table in tables.items():
        if table is not None:
            yield from _stacked(f"{name}.weight", table.rows.tensors["weight"])
    for index, layer in enumerate(model.decoder.layers):
        prefix, mlp = f"decoder.layers.{index}", layer.mlp.inner
        yield from _norm(f"{prefix}.input_layernorm", layer.input_layernorm)
        yield from _attention(f"{prefix}.self_attention", layer.self_attention.inner)
        yield from _norm(f"{prefix}.pre_mlp_layernorm", layer.pre_mlp_layernorm)
        if isinstance(mlp, MoELayer):
            yield from _mixture(f"{prefix}.mlp", mlp, model.config.moe_router_enable_expert_bias)
        else:
            yield from _dense(f"{prefix}.mlp", mlp)
    yield from _norm("decoder.final_layernorm", model.decoder.final_layernorm)


def _attention(prefix: str, attention: SelfAttention) -> Places:
    heads, groups, size = attention.heads.tensors, attention.kv_heads.tensors, attention.head_dim
    # Megatron interleaves by group: the group's query heads, then its key head, then its value head.
    total = (attention.heads.count + 2 * attention.kv_heads.count) * size
    rows = np.arange(total).reshape(attention.kv_heads.count, -1, size)
    parts = {"query": rows[:, :-2].reshape(-1, size), "key": rows[:, -2], "value": rows[:, -1]}
    for part, part_rows in parts.items():
        for ours, theirs in ((part, "weight"), (f"{part}_bias", "bias")):
            if tensor := (heads | groups).get(ours):
                yield tensor, Place(f"{prefix}.linear_qkv.{theirs}", (total, *tensor.unit_shape[1:]), part_rows)
    yield _transposed(f"{prefix}.linear_proj.weight", heads["output"])
    yield from _whole(f"{prefix}.linear_proj.bias", attention.output_bias)
    if attention.qk_norm:
        yield from _norm(f"{prefix}.q_layernorm", attention.query_norm)
        yield from _norm(f"{prefix}.k_layernorm", attention.key_norm)


def _dense(prefix: str, mlp: GatedMLP) -> Places:
    columns = mlp.columns.tensors
    for suffix, theirs in (("", "weight"), ("_bias", "bias")):
        halves = [columns[name] for name in (f"gate{suffix}", f"up{suffix}") if name in columns]
        yield from _stacked(f"{prefix}.linear_fc1.{theirs}", *halves)
    yield _transposed(f"{prefix}.linear_fc2.weight", columns["down"])
    yield from _whole(f"{prefix}.linear_fc2.bias", mlp.down_bias)


def _mixture(prefix: str, layer: Any, has_expert_bias: bool) -> Places:
    yield from _whole(f"{prefix}.router.weight", layer.router.weight)
    yield from _whole(f"{prefix}.router.bias", layer.router.logit_bias)
    yield from _whole(f"{prefix}.router.expert_bias", layer.router.bias if has_expert_bias else None)
    for name, tensor in layer.experts.tensors.items():
        theirs = f"linear_fc{2 if name.startswith('down') else 1}.{'bias' if name.endswith('_bias') else 'weight'}"
        yield tensor, Place(f"{prefix}.experts.local_experts.{{}}.{theirs}", tensor.unit_shape)
    if isinstance(shared := layer.shared, SelfGated):
        yield from _whole(f"{prefix}.shared_experts.gate_weight", shared.gate)
        shared = shared.mlp
    if shared is not None:
        yield from _dense(f"{prefix}.shared_experts", shared)


def _norm(prefix: str, module: nn.Module) -> Places:
    for name, parameter in module.named_parameters():
        yield from _whole(f"{prefix}.{name}", parameter)


def _whole(name: str, tensor: Tensor | None) -> Places:
    if tensor is not None:
        yield tensor, Place(name, tuple(tensor.shape))


def _stacked(name: str, *tensors: ShardedTensor) -> Places:
    """Tensors of one shape that Megatron keeps one below the other, as it does gate and up."""
    for index, tensor in enumerate(tensors):
        rows = np.arange(tensor.count * tensor.unit_shape[0]).reshape(tensor.count, -1)
        yield tensor, Place(name, (len(tensors) * rows.size, *tensor.unit_shape[1:]), rows + index * rows.size)


def _transposed(name: str, tensor: ShardedTensor) -> tuple[ShardedTensor, Place]:
    columns = np.arange(tensor.count * tensor.unit_shape[0]).reshape(tensor.count, -1)
    return tensor, Place(name, (tensor.unit_shape[1], columns.size), columns, axis=1)
