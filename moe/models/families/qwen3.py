"""Qwen3: dense, with a norm on each query and key head."""

from moe.models.families.family import FULL, SLIDING, Family, Values
from moe.models.families.qwen import read_window, write_window


def _read(config: Values) -> Values:
    layers = range(config["num_hidden_layers"])
    usual = [SLIDING if layer >= config["max_window_layers"] else FULL for layer in layers]
    return read_window(config) | {"layer_types": config.get("layer_types") or usual}


FAMILY = Family(
    name="qwen3",
    model_class="Qwen3ForCausalLM",
    dense=True,
    qk_norm="head",
    keys=("attention_bias", "layer_types"),
    assumed={"num_key_value_heads": 32, "head_dim": 128, "max_window_layers": 28},
    read=_read,
    write=write_window,
)
