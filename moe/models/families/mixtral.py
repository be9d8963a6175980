"""Mixtral: Llama's attention, and experts whose weights sum to 1."""

from moe.models.families.family import Family, Names

FAMILY = Family(
    name="mixtral",
    model_class="MixtralForCausalLM",
    always_normalises=True,
    names=Names(block="block_sparse_moe", expert=("w1", "w3", "w2")),
    keys=("moe_intermediate_size", "sliding_window"),
    spellings={"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"},
    assumed={"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8, "num_experts_per_tok": 2},
    fixed={"attention_bias": False, "router_jitter_noise": 0},
)
