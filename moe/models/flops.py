"""The FLOPs that a model needs for a token, for MFU."""

from moe.architecture import Architecture


def flops_per_token(sizes: Architecture, seq_len: int, gated: bool = True) -> int:
    """Of the matrix products in forward and backward, and nothing that is recomputed. Attention is half a square.

    `gated` says whether an MLP has three matrices or two.
    """
    hidden, heads = sizes.hidden_size, sizes.num_attention_heads
    attention = sizes.head_size * (2 * hidden * (heads + sizes.kv_heads) + heads * seq_len)
    mlp_column = (2 + gated) * hidden
    expert_columns = sizes.num_experts_per_tok * sizes.moe_intermediate_size + sizes.shared_expert_intermediate_size
    mixture = hidden * sizes.num_experts + mlp_column * expert_columns
    dense_layers = len(set(sizes.mlp_only_layers))
    multiply_adds = sizes.num_hidden_layers * attention + hidden * sizes.vocab_size
    multiply_adds += dense_layers * mlp_column * sizes.intermediate_size
    multiply_adds += (sizes.num_hidden_layers - dense_layers) * mixture
    return 6 * multiply_adds
