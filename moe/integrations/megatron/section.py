"""The `megatron` section of a training config: what the `model` section has no word for, under Megatron's names."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from nonuniform.config.schema import Section


class Megatron(Section):
    """The defaults give the model of `nonuniform train`."""

    checkpoint: str | None = None
    """A distributed checkpoint to take the first weights from."""
    normalization: Literal["RMSNorm", "LayerNorm"] = "RMSNorm"
    activation_func: Literal["silu", "gelu", "relu"] = "silu"
    gated_linear_unit: bool = True
    add_bias_linear: bool = False
    add_qkv_bias: bool = False
    softmax_scale: PositiveFloat | None = None
    position_embedding_type: Literal["rope", "learned_absolute", "none"] = "rope"
    rotary_percent: float = Field(default=1.0, gt=0, le=1)
    rotary_interleaved: bool = False
    moe_router_score_function: Literal["softmax", "sigmoid"] = "softmax"
    moe_router_topk_scaling_factor: PositiveFloat | None = None
    moe_router_num_groups: PositiveInt | None = None
    moe_router_group_topk: PositiveInt | None = None
    moe_router_enable_expert_bias: bool = False
    """A `router.bias_update_rate` turns it on too."""
    moe_shared_expert_gate: bool = False
