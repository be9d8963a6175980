"""The `megatron` section of a training config: what the `model` section has no word for, under Megatron's names."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from nonuniform.config.schema import Section


class Megatron(Section):
    """The defaults give the model of `nonuniform train`."""

    checkpoint: str | None = None
    """A distributed checkpoint to take the first weights from. The `model` section must give its sizes."""
    normalization: Literal["RMSNorm", "LayerNorm"] = "RMSNorm"
    """The kind of norm."""
    activation_func: Literal["silu", "gelu", "relu"] = "silu"
    """The activation of the MLPs and experts."""
    gated_linear_unit: bool = True
    """Gives the MLPs and experts a gate, as in SwiGLU."""
    add_bias_linear: bool = False
    """Adds biases to the linear layers."""
    add_qkv_bias: bool = False
    """Adds biases to the query, key and value projections."""
    softmax_scale: PositiveFloat | None = None
    """The factor on attention scores. Null means one over the square root of a head's width."""
    hidden_dropout: float = Field(default=0.0, ge=0, lt=1)
    """The rate of dropout after the embedding, each attention and each MLP."""
    attention_dropout: float = Field(default=0.0, ge=0, lt=1)
    """The rate of dropout on attention probabilities. Above 0, training does not use the fused attention kernels."""
    position_embedding_type: Literal["rope", "learned_absolute", "none"] = "rope"
    """How positions are encoded. `learned_absolute` has as many positions as `data.seq_len`."""
    rotary_percent: float = Field(default=1.0, gt=0, le=1)
    """The share of each head that the rotary embedding rotates."""
    rotary_interleaved: bool = False
    """Rotates neighbouring pairs of values instead of the two halves of a head."""
    moe_router_score_function: Literal["softmax", "sigmoid"] = "softmax"
    """The function that turns the router's logits into scores."""
    moe_router_topk_scaling_factor: PositiveFloat | None = None
    """A factor on the weights of the chosen experts."""
    moe_router_num_groups: PositiveInt | None = None
    """For group-limited routing, the number of equal sets that the experts are divided into."""
    moe_router_group_topk: PositiveInt | None = None
    """For group-limited routing, the number of those sets from which a token's experts may come."""
    moe_router_enable_expert_bias: bool = False
    """Adds a bias to each expert's score when experts are chosen. A `router.bias_update_rate` turns it on too."""
    moe_router_load_balancing_type: Literal["seq_aux_loss", "aux_loss"] = "seq_aux_loss"
    """Whether `router.aux_loss_coef` balances each sequence, or each micro-batch, which depends on the layout."""
    moe_expert_capacity_factor: PositiveFloat | None = None
    """An expert takes at most this many times an even share of a micro-batch. The drops depend on the layout."""
    moe_token_drop_policy: Literal["probs", "position"] = "probs"
    """Whether an expert that is over its capacity drops tokens by their weights or by their positions."""
    moe_shared_expert_gate: bool = False
    """Scales the shared expert's output by a learned sigmoid gate."""
