"""What a training config may ask for that Megatron's model cannot do."""

from moe.training.config import Config
from nonuniform.errors import InputError

_LACKING = {
    "olmoe": "Megatron has no norm across all heads",
    "deepseek_v3": "the Megatron plug-in has no latent attention",
    "gpt_oss": "the Megatron plug-in has no attention sinks or clamped SwiGLU",
}


def check_limits(config: Config) -> None:
    model, section = config.model, config.megatron
    if lacking := _LACKING.get(model.model_type):
        raise InputError(f"model.model_type is {model.model_type}, but {lacking}; use `nonuniform train`")
    if (pp := config.parallel.pp) > 1:
        raise InputError(
            f"parallel.pp is {pp}, but Megatron's script has no pipeline; unset it, or use `nonuniform train`"
        )
    if config.parallel.lend_tokens is True:
        raise InputError(
            "parallel.lend_tokens is true, but Megatron's script lends no tokens; unset it, or use `nonuniform train`"
        )
    window = model.resolved(config.data.seq_len)["sliding_window"]
    for key, is_set, reason in (
        ("clip_qkv", model.clip_qkv is not None, "Megatron does not clip"),
        ("rope_scaling", model.rope_scaling is not None, "the Megatron plug-in does not scale rotary embeddings"),
        ("sliding_window", window is not None, "the Megatron plug-in has no sliding windows"),
        ("attention_bias", model.attention_bias and model.family.output_bias, "Megatron would bias the MLPs too"),
    ):
        if is_set:
            raise InputError(f"model.{key} is set, but {reason}; unset it, or use `nonuniform train`")
    given = section.model_dump(exclude_defaults=True) if section and model.family.dense else {}
    if unused := [f"megatron.{key}" for key in given if key.startswith("moe_")]:
        raise InputError(f"a {model.model_type} model has no experts; leave out {', '.join(unused)}")
    if isinstance(config.train.recompute, str):
        raise InputError(f"train.recompute is {config.train.recompute}, but Megatron's script takes only true or false")
    if model.num_experts_per_tok == 1 and model.normalises and section is None:
        raise InputError(
            "model.num_experts_per_tok is 1, and Megatron refuses to normalise a single weight; "
            "unset model.norm_topk_prob (Mixtral implies it)"
        )
    if section is not None and section.moe_token_drop_policy != "probs" and section.moe_expert_capacity_factor is None:
        raise InputError("megatron.moe_token_drop_policy needs megatron.moe_expert_capacity_factor; set or unset both")
    if section is not None and section.moe_expert_capacity_factor is not None and config.data.packing == "documents":
        raise InputError(
            "data.packing is documents, whose padding would use up the experts' capacity; "
            "unset megatron.moe_expert_capacity_factor, or set data.packing to stream"
        )
    if section is not None and model.pretrained is not None:
        raise InputError("model.pretrained gives the whole model; remove it or the megatron section")
