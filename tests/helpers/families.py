"""A tiny model of each family in `transformers`. Its sizes divide by nothing, and it uses all that its class can."""

import torch
import transformers

SIZES = {
    "vocab_size": 101,
    "hidden_size": 30,
    "intermediate_size": 19,
    "num_hidden_layers": 3,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "initializer_range": 0.15,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# With this base, a head of 6 or 10 features has frequencies that are kept, blended and slowed.
_STRETCHED = {"rope_theta": 30.0, "factor": 4.0, "original_max_position_embeddings": 16}
LINEAR = {"rope_type": "linear", "rope_theta": 30.0, "factor": 2.5}
LLAMA3 = {"rope_type": "llama3", **_STRETCHED, "low_freq_factor": 0.5, "high_freq_factor": 2.0}
YARN = {"rope_type": "yarn", **_STRETCHED, "beta_fast": 2.0, "beta_slow": 0.4}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3}
_WINDOW = {"use_sliding_window": True, "sliding_window": 3}
OPTIONS = {
    "qwen3_moe": {
        **_EXPERTS,
        **_WINDOW,
        "moe_intermediate_size": 11,
        "mlp_only_layers": [1],
        "head_dim": 10,
        "attention_bias": True,
        "rope_parameters": YARN,
    },
    "mixtral": {"num_local_experts": 7, "num_experts_per_tok": 3, "sliding_window": 3, "rope_parameters": LLAMA3},
    "olmoe": {**_EXPERTS, "attention_bias": True, "clip_qkv": 1.5, "rope_parameters": LINEAR},
    "qwen2_moe": {
        **_EXPERTS,
        **_WINDOW,
        "moe_intermediate_size": 11,
        "shared_expert_intermediate_size": 13,
        "mlp_only_layers": [1],
        "rope_parameters": YARN | {"attention_factor": 1.3},
    },
    "deepseek_v3": {
        "num_key_value_heads": 5,
        "n_routed_experts": 15,
        "num_experts_per_tok": 4,
        "n_group": 5,
        "topk_group": 2,
        "n_shared_experts": 2,
        "moe_intermediate_size": 11,
        "first_k_dense_replace": 1,
        "q_lora_rank": 13,
        "kv_lora_rank": 7,
        "qk_nope_head_dim": 5,
        "qk_rope_head_dim": 6,
        "v_head_dim": 7,
        "attention_bias": True,
        "rms_norm_eps": 1e-3,
        "rope_parameters": YARN | {"mscale": 1.2, "mscale_all_dim": 0.7},
    },
    "gpt_oss": {
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "head_dim": 10,
        "sliding_window": 3,
        "swiglu_limit": 1.1,
        "rope_parameters": YARN | {"truncate": False},
    },
    "llama": {
        "hidden_size": 42,
        "num_attention_heads": 21,
        "num_key_value_heads": 7,
        "head_dim": 6,
        "attention_bias": True,
        "tie_word_embeddings": True,
        "rope_parameters": LLAMA3,
    },
    "qwen3": {**_WINDOW, "max_window_layers": 1, "head_dim": 10, "attention_bias": True, "rope_parameters": LINEAR},
}
DENSE = ("llama", "qwen3")


def config_of(family, **changes):
    values = SIZES | OPTIONS[family] | changes
    return transformers.AutoConfig.for_model(family, **values | {"rope_parameters": dict(values["rope_parameters"])})


def kernels(family):
    """Arguments that keep `transformers` from its grouped kernel, which refuses odd widths."""
    return {"attn_implementation": "eager"} | ({} if family in DENSE else {"experts_implementation": "eager"})


def save_model(folder, family, **changes):
    """No bias or sink is 0, and no norm's weight is 1."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_of(family, **changes), **kernels(family))
    for name, weight in model.state_dict().items():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
        elif name.endswith(("bias", "sinks")):
            weight.normal_(0, 0.2)
    model.save_pretrained(folder)
    return model


def load_model(folder, family):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **kernels(family)
    )
    assert not any(report.values()), report
    return model
