"""What a training config may ask for that Megatron's model cannot do."""

from moe.training.config import Config
from nonuniform.errors import InputError


def check_limits(config: Config) -> None:
    model, section = config.model, config.megatron
    if model.model_type == "olmoe":
        raise InputError("model.model_type is olmoe, but Megatron has no norm across all heads; use `nonuniform train`")
    if model.clip_qkv is not None:
        raise InputError("model.clip_qkv is set, but Megatron does not clip; unset it, or use `nonuniform train`")
    if isinstance(config.train.recompute, str):
        raise InputError(f"train.recompute is {config.train.recompute}, but Megatron's script takes only true or false")
    normalised = model.norm_topk_prob or model.model_type == "mixtral"
    if model.num_experts_per_tok == 1 and normalised and section is None:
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
