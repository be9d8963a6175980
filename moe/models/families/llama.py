"""Llama: dense, with grouped-query attention."""

from moe.models.families.family import Family, Values


def _cannot_hold(sizes: Values) -> str | None:
    divides = sizes["hidden_size"] % sizes["num_attention_heads"] == 0
    return None if divides else "a model.num_attention_heads that does not divide model.hidden_size"


FAMILY = Family(
    name="llama",
    model_class="LlamaForCausalLM",
    dense=True,
    keys=("attention_bias",),
    fixed={"mlp_bias": False},
    cannot_hold=_cannot_hold,
)
