"""DeepSeek-V3: latent attention, shared experts, and sigmoid scores with a bias, within the best groups of experts."""

from moe.models.families.family import Family, Names, Values

_PUBLISHED = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
}
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def _read(config: Values) -> Values:
    return {
        "mlp_only_layers": list(range(min(config["first_k_dense_replace"], config["num_hidden_layers"]))),
        "shared_expert_intermediate_size": config["n_shared_experts"] * config["moe_intermediate_size"],
        "head_dim": None,  # `transformers` saves the rotary part's width under this key.
    }


def _write(sizes: Values) -> Values:
    return {
        "first_k_dense_replace": len(sizes["mlp_only_layers"]),
        "n_shared_experts": sizes["shared_expert_intermediate_size"] // sizes["moe_intermediate_size"],
        "head_dim": sizes["qk_rope_head_dim"],
        "num_nextn_predict_layers": 0,
        **_FIXED,  # `transformers` needs none of these, but without them vLLM takes softmax scores.
    }


FAMILY = Family(
    name="deepseek_v3",
    model_class="DeepseekV3ForCausalLM",
    defaults={
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "rope_interleave": True,
        "norm_topk_prob": True,
    },
    latent_attention=True,
    scoring="sigmoid",
    shared_expert="plain",
    names=Names(shared_expert="shared_experts", balancing_bias="e_score_correction_bias"),
    keys=("moe_intermediate_size", "attention_bias", *_PUBLISHED),
    spellings={"num_experts": "n_routed_experts"},
    assumed={
        **_PUBLISHED,
        "num_key_value_heads": 128,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
    },
    fixed=_FIXED,
    read=_read,
    write=_write,
)
