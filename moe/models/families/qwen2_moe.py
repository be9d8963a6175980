"""Qwen2-MoE: biases on queries, keys and values, and a shared expert behind a sigmoid gate."""

from moe.models.families.family import FULL, SLIDING, Family, Values
from moe.models.families.qwen import read_dense_layers, read_window, write_window


def _read(config: Values) -> Values:
    layers = range(config["num_hidden_layers"])
    usual = [SLIDING if layer % 2 == 0 and layer < config["max_window_layers"] else FULL for layer in layers]
    return read_window(config) | read_dense_layers(config) | {"layer_types": config.get("layer_types") or usual}


FAMILY = Family(
    name="qwen2_moe",
    model_class="Qwen2MoeForCausalLM",
    defaults={"attention_bias": True},
    output_bias=False,
    shared_expert="gated",
    keys=(
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
        "mlp_only_layers",
        "norm_topk_prob",
        "attention_bias",
        "layer_types",
    ),
    spellings={"attention_bias": "qkv_bias"},
    assumed={
        "num_key_value_heads": 16,
        "num_experts_per_tok": 4,
        "shared_expert_intermediate_size": 5632,
        "max_window_layers": 28,
        "qkv_bias": True,
    },
    read=_read,
    write=write_window,
)
