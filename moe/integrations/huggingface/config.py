"""`config.json` to and from an `Architecture`."""

from collections.abc import Collection
from typing import Any

from moe.architecture import Architecture
from nonuniform.config.schema import parse
from nonuniform.errors import InputError

_CLASSES = {"mixtral": "MixtralForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM", "olmoe": "OlmoeForCausalLM"}
# What `transformers` assumes for a key that the file leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "mixtral": {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {"rms_norm_eps": 1e-6, "num_key_value_heads": 4, "num_experts_per_tok": 8},
    "olmoe": {"rms_norm_eps": 1e-5, "pad_token_id": 1, "num_experts_per_tok": 8},
}
_ONLY_IN = {
    "moe_intermediate_size": ("qwen3_moe",),
    "mlp_only_layers": ("qwen3_moe",),
    "norm_topk_prob": ("qwen3_moe", "olmoe"),
    "clip_qkv": ("olmoe",),
    "shared_expert_intermediate_size": (),
}
# The keys that no stored tensor's shape depends on.
_CHANGEABLE = (
    "rope_theta",
    "rms_norm_eps",
    "num_experts_per_tok",
    "norm_topk_prob",
    "clip_qkv",
    "pad_token_id",
    "initializer_range",
)


def read_sizes(config: dict[str, Any], seq_len: int) -> Architecture:
    """Refuses, by name, whatever would make our model compute something else on `seq_len` tokens."""
    if not isinstance(family := config.get("model_type"), str) or family not in _CLASSES:
        raise InputError(f"its model_type is {family!r}; the supported ones are {', '.join(_CLASSES)}")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    windowed = family == "mixtral" or config.get("use_sliding_window")
    unsupported = {
        "hidden_act": config.get("hidden_act", "silu") != "silu",
        "attention_bias": config.get("attention_bias"),
        "attention_dropout": config.get("attention_dropout"),
        "router_jitter_noise": config.get("router_jitter_noise"),
        "quantization_config": config.get("quantization_config"),
        "rope_scaling": rope.get("rope_type", rope.get("type", "default")) != "default",
        "sliding_window": windowed and (config.get("sliding_window") or seq_len) < seq_len,
    }
    if refused := [key for key, used in unsupported.items() if used]:
        raise InputError(f"its config.json sets {', '.join(refused)}, which is not supported")

    given = _DEFAULTS[family] | config | rope
    values = {key: given[key] for key in _keys(family) if given.get(key) is not None}
    values["num_experts"] = config.get("num_local_experts", config.get("num_experts"))
    values.setdefault("moe_intermediate_size", config.get("intermediate_size"))
    sizes = parse(Architecture, values)
    every = config.get("decoder_sparse_step") or 1
    layers = range(sizes.num_hidden_layers)
    dense = [layer for layer in layers if layer in sizes.mlp_only_layers or (layer + 1) % every]
    return sizes.model_copy(update={"mlp_only_layers": dense})


def with_keys(sizes: Architecture, given: Architecture, keys: Collection[str]) -> Architecture:
    """A pretrained model's `sizes`, with those `keys` of `given`. What its weights contradict is refused."""
    values = {key: getattr(given, key) for key in Architecture.model_fields if key in keys}
    own = dict(sizes) | {"num_key_value_heads": sizes.kv_heads, "head_dim": sizes.head_size}
    nulls = {
        "num_key_value_heads": sizes.num_attention_heads,
        "head_dim": sizes.hidden_size // sizes.num_attention_heads,
    }
    meant = {key: nulls.get(key) if value is None else value for key, value in values.items()}
    if "mlp_only_layers" in meant:
        meant["mlp_only_layers"] = sorted(set(given.mlp_only_layers))
    if differing := [key for key in meant if key not in _CHANGEABLE and meant[key] != own[key]]:
        listed = ", ".join(f"model.{key} is {values[key]}, not {own[key]}" for key in differing)
        raise InputError(f"the weights of model.pretrained do not fit the config: {listed}; leave those keys out")
    return parse(Architecture, dict(sizes) | {key: values[key] for key in _CHANGEABLE if key in values})


def beyond_format(sizes: Architecture) -> str | None:
    """What of this model its family's Hugging Face folder cannot hold, if anything."""
    family = sizes.model_type
    for key in ("mlp_only_layers", "clip_qkv", "shared_expert_intermediate_size"):
        if getattr(sizes, key) and family not in _ONLY_IN[key]:
            return f"the run has model.{key}, which a Hugging Face {family} model cannot have"
    if family == "olmoe" and sizes.head_size * sizes.num_attention_heads != sizes.hidden_size:
        return "the run has its own model.head_dim, which a Hugging Face olmoe model cannot have"
    return None


def write_sizes(sizes: Architecture, original: dict[str, Any], seq_len: int, dtype: str) -> dict[str, Any]:
    """The `original` config of a pretrained model is kept for what we do not use, such as its token ids."""
    family = sizes.model_type
    if problem := beyond_format(sizes):
        raise InputError(problem)
    config: dict[str, Any] = {"bos_token_id": None, "eos_token_id": None, "max_position_embeddings": seq_len}
    config |= original
    config |= {key: getattr(sizes, key) for key in _keys(family)}
    config |= {"num_key_value_heads": sizes.kv_heads, "head_dim": sizes.head_size}
    config |= {"architectures": [_CLASSES[family]], "dtype": dtype, "torch_dtype": dtype}
    for key in ("rope_parameters", "rope_scaling"):
        if config.get(key):  # These come before the plain key.
            config[key] = config[key] | {"rope_theta": sizes.rope_theta}
    if family != "qwen3_moe":
        config["intermediate_size"] = sizes.moe_intermediate_size
    if family == "mixtral":
        config["num_local_experts"] = config.pop("num_experts")
    return config


def _keys(family: str) -> list[str]:
    return [key for key in Architecture.model_fields if family in _ONLY_IN.get(key, (family,))]
