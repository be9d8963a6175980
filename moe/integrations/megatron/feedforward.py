"""MLPs and experts. SwiGLU takes the project's own; the classes here cover Megatron's other forms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from moe.integrations.megatron.options import init_of
from moe.integrations.megatron.router import TopKRouter
from moe.integrations.megatron.versions import TransformerConfig
from moe.layers.experts import Experts
from moe.layers.grouped import GroupedLinear, RowCounts
from moe.layers.mixture import MoELayer
from moe.layers.shared import SelfGated
from moe.placement import ExpertPolicy
from nonuniform.comm.tokens import TokenSlice
from nonuniform.layers import GatedMLP
from nonuniform.state.sharded import Init, Shard


def dense(config: TransformerConfig, width: int) -> GatedMLP:
    kind = GatedMLP if _is_swiglu(config) else partial(_GeneralMLP, config)
    mlp = kind(config.hidden_size, width, dtype=config.params_dtype, bias=config.add_bias_linear)
    _set_inits(mlp.columns, config)
    return mlp


def mixture(config: TransformerConfig, router: TopKRouter, policy: ExpertPolicy, linear: GroupedLinear) -> MoELayer:
    sizes = (config.num_moe_experts, config.hidden_size, config.moe_ffn_hidden_size)
    kind = Experts if _is_swiglu(config) else partial(_GeneralExperts, config)
    dtype, bias = config.params_dtype, config.add_bias_linear
    experts = kind(*sizes, policy, dtype=dtype, on_counts=router.update_bias, linear=linear, bias=bias)
    _set_inits(experts, config)
    if not (width := config.moe_shared_expert_intermediate_size):
        return MoELayer(router, experts)
    shared = dense(config, width)
    if not config.moe_shared_expert_gate:
        return MoELayer(router, experts, shared)
    init = init_of(config.init_method)
    gated = SelfGated(shared, config.hidden_size, key=router.key, init_std=init.std)
    gated.gate.data += init.mean
    return MoELayer(router, experts, gated)


class _GeneralMLP(GatedMLP):
    def __init__(self, config: TransformerConfig, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.activation, self.inputs = config.activation_func, ("gate", "up") if config.gated_linear_unit else ("up",)
        if config.bias_activation_fusion and config.activation_func is F.gelu:
            self.activation = partial(F.gelu, approximate="tanh")  # Megatron's fused GELU is this approximation.
        if not config.gated_linear_unit:
            for name in {"gate", "gate_bias"} & self.columns.tensors.keys():
                self.columns.remove(name)

    def _compute(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        tokens = tokens.within(self.columns)
        everyone, columns, biased = tokens.gather(hidden), self.columns, self.down_bias is not None
        first, *second = (
            F.linear(everyone, columns[name].flatten(0, 1), columns[f"{name}_bias"].flatten() if biased else None)
            for name in self.inputs
        )
        tokens.count_work((len(self.inputs) + 1) * first.numel() * hidden.shape[1])
        inner = self.activation(first) * second[0] if second else self.activation(first)
        return tokens.reduce_scatter(inner @ columns["down"].flatten(0, 1))


class _GeneralExperts(Experts):
    """Without a gate, `gate_up` has only the rows of up."""

    def __init__(self, config: TransformerConfig, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.activation, self.gated = config.activation_func, config.gated_linear_unit
        hidden, width, dtype = config.hidden_size, config.moe_ffn_hidden_size, config.params_dtype
        if not self.gated:
            self.add("gate_up", (width, hidden), dtype, Init(), matrix="unit")
            self.work_per_row = 2 * hidden * width
            if config.add_bias_linear:
                self._add_biases()

    def forward(self, rows: Tensor, counts: RowCounts, turns: Sequence[int] = ()) -> Tensor:
        inner = self._product(rows, "gate_up", counts, turns[:1])
        if not self.gated:
            return self._product(self.activation(inner), "down", counts, turns[-1:])
        gate, up = inner.chunk(2, dim=1)
        return self._product(self.activation(gate) * up, "down", counts, turns[-1:])


def _is_swiglu(config: TransformerConfig) -> bool:
    return config.gated_linear_unit and config.activation_func is F.silu


def _set_inits(shard: Shard, config: TransformerConfig) -> None:
    for name, tensor in shard.tensors.items():
        if not name.endswith("_bias"):
            tensor.init = init_of(config.output_layer_init_method if name == "down" else config.init_method)
