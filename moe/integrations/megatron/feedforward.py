"""MLPs and experts. SwiGLU without biases takes the project's own; the classes here cover Megatron's other forms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe.integrations.megatron.options import init_of
from moe.integrations.megatron.router import TopKRouter
from moe.integrations.megatron.versions import TransformerConfig
from moe.layers.experts import Experts
from moe.layers.grouped import GroupedLinear, RowCounts
from moe.layers.mixture import MoELayer
from moe.placement import ExpertPolicy
from nonuniform.comm.tokens import TokenSlice
from nonuniform.copies import to_device
from nonuniform.layers import GatedMLP
from nonuniform.layers.norm import precise
from nonuniform.state.seeded import keyed_generator
from nonuniform.state.sharded import Init, Shard


def dense(config: TransformerConfig, width: int) -> GatedMLP:
    sizes, dtype = (config.hidden_size, width), config.params_dtype
    mlp = GatedMLP(*sizes, dtype=dtype) if _is_swiglu(config) else _GeneralMLP(config, width)
    _set_inits(mlp.columns, config)
    return mlp


def mixture(config: TransformerConfig, router: TopKRouter, policy: ExpertPolicy, linear: GroupedLinear) -> MoELayer:
    sizes = (config.num_moe_experts, config.hidden_size, config.moe_ffn_hidden_size)
    kind = Experts if _is_swiglu(config) else partial(_GeneralExperts, config)
    experts = kind(*sizes, policy, dtype=config.params_dtype, on_counts=router.update_bias, linear=linear)
    _set_inits(experts, config)
    if not (width := config.moe_shared_expert_intermediate_size):
        return MoELayer(router, experts)
    shared = dense(config, width)
    return MoELayer(router, experts, SelfGated(config, shared, router.key) if config.moe_shared_expert_gate else shared)


class SelfGated(nn.Module):
    """A shared expert whose output each token scales by a gate of its own."""

    def __init__(self, config: TransformerConfig, mlp: GatedMLP, key: tuple[int | str, ...]) -> None:
        super().__init__()
        init = init_of(config.init_method)
        drawn = keyed_generator(*key, "gate").normal(init.mean, init.std, (1, config.hidden_size))
        self.mlp, self.gate = mlp, nn.Parameter(torch.from_numpy(drawn).to(config.params_dtype))

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        return self.mlp(hidden, tokens) * F.linear(hidden, self.gate).sigmoid()


class _GeneralMLP(GatedMLP):
    def __init__(self, config: TransformerConfig, width: int) -> None:
        dtype, biased = config.params_dtype, config.add_bias_linear
        super().__init__(config.hidden_size, width, dtype=dtype)
        self.activation, self.inputs = config.activation_func, ("gate", "up") if config.gated_linear_unit else ("up",)
        if config.bias_activation_fusion and config.activation_func is F.gelu:
            self.activation = partial(F.gelu, approximate="tanh")  # Megatron's fused GELU is this approximation.
        if not config.gated_linear_unit:
            self.columns.remove("gate")
        for name in self.inputs if biased else ():
            self.columns.add(f"{name}_bias", (width // self.columns.count,), dtype, Init(), decay=False)
        self.down_bias = nn.Parameter(torch.zeros(config.hidden_size, dtype=dtype)) if biased else None

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        everyone, columns, biased = tokens.gather(hidden), self.columns, self.down_bias is not None
        first, *second = (
            F.linear(everyone, columns[name].flatten(0, 1), columns[f"{name}_bias"].flatten() if biased else None)
            for name in self.inputs
        )
        tokens.count_work((len(self.inputs) + 1) * first.numel() * hidden.shape[1])
        inner = self.activation(first) * second[0] if second else self.activation(first)
        output = tokens.reduce_scatter(inner @ columns["down"].flatten(0, 1))
        return output if self.down_bias is None else output + self.down_bias


class _GeneralExperts(Experts):
    """Without a gate, `gate_up` has only the rows of up."""

    def __init__(self, config: TransformerConfig, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.activation, self.gated = config.activation_func, config.gated_linear_unit
        hidden, width, dtype = config.hidden_size, config.moe_ffn_hidden_size, config.params_dtype
        if not self.gated:
            self.add("gate_up", (width, hidden), dtype, Init(), matrix="unit")
            self.work_per_row = 2 * hidden * width
        for name in ("gate_up", "down") if config.add_bias_linear else ():
            self.add(f"{name}_bias", self.tensors[name].unit_shape[:1], dtype, Init(), decay=False)

    def forward(self, rows: Tensor, counts: RowCounts, turns: Sequence[int] = ()) -> Tensor:
        inner = self._project(rows, "gate_up", counts, turns[:1])
        if not self.gated:
            return self._project(self.activation(inner), "down", counts, turns[-1:])
        gate, up = inner.chunk(2, dim=1)
        return self._project(self.activation(gate) * up, "down", counts, turns[-1:])

    def _project(self, rows: Tensor, name: str, counts: RowCounts, turn: Sequence[int]) -> Tensor:
        product = self._product(rows, name, counts, turn)
        if f"{name}_bias" not in self.tensors:
            return product
        repeats = to_device(counts.sizes, rows.device)
        # In float32 at least, since backward sums over all of an expert's rows.
        bias = precise(self[f"{name}_bias"]).repeat_interleave(repeats, dim=0, output_size=len(rows))
        return product + bias.to(product.dtype)


def _is_swiglu(config: TransformerConfig) -> bool:
    return config.gated_linear_unit and config.activation_func is F.silu and not config.add_bias_linear


def _set_inits(shard: Shard, config: TransformerConfig) -> None:
    for name, tensor in shard.tensors.items():
        if not name.endswith("_bias"):
            tensor.init = init_of(config.output_layer_init_method if name == "down" else config.init_method)
