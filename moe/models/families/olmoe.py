"""OLMoE: one norm across all query heads, and one across all key heads."""

from moe.models.families.family import Family, Values


def _cannot_hold(sizes: Values) -> str | None:
    fits = sizes["head_dim"] * sizes["num_attention_heads"] == sizes["hidden_size"]
    return None if fits else "its own model.head_dim"


FAMILY = Family(
    name="olmoe",
    model_class="OlmoeForCausalLM",
    qk_norm="all",
    keys=("moe_intermediate_size", "norm_topk_prob", "clip_qkv", "attention_bias"),
    spellings={"moe_intermediate_size": "intermediate_size"},
    assumed={"rms_norm_eps": 1e-5, "pad_token_id": 1, "num_experts_per_tok": 8},
    cannot_hold=_cannot_hold,
)
