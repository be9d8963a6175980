"""Qwen3-MoE: a norm on each query and key head."""

from moe.models.families.family import Family
from moe.models.families.qwen import read_dense_layers, read_window, write_window

FAMILY = Family(
    name="qwen3_moe",
    model_class="Qwen3MoeForCausalLM",
    qk_norm="head",
    keys=("moe_intermediate_size", "mlp_only_layers", "norm_topk_prob", "attention_bias"),
    assumed={"num_key_value_heads": 4, "num_experts_per_tok": 8},
    read=lambda config: read_window(config) | read_dense_layers(config),
    write=write_window,
)
