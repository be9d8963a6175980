"""gpt-oss: attention sinks, a window in every other layer, biases, and a clamped SwiGLU."""

from moe.models.families.family import Family, Names, Values

_OWN = {"attention_bias": True, "sliding_window": 128, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _write(sizes: Values) -> Values:
    return {
        # `transformers` builds the window's mask even if no layer uses it.
        "sliding_window": sizes["sliding_window"] or _OWN["sliding_window"],
        "experts_per_token": sizes["num_experts_per_tok"],  # The published file has both spellings.
    }


FAMILY = Family(
    name="gpt_oss",
    model_class="GptOssForCausalLM",
    defaults=_OWN | {"norm_topk_prob": True},
    sinks=True,
    alternating_windows=True,
    expert_bias=True,
    names=Names(router="router", expert=None),
    keys=("moe_intermediate_size", "layer_types", *_OWN),
    spellings={"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"},
    assumed={
        **_OWN,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_experts_per_tok": 4,
    },
    write=_write,
)
