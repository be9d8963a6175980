"""The FLOPs that a model needs for a token, for MFU."""

from moe.architecture import Architecture


def flops_per_token(sizes: Architecture, seq_len: int, gated: bool = True) -> float:
    """Of the matrix products in forward and backward, and nothing that is recomputed.

    `gated` says whether an MLP has three matrices or two.
    """
    return 6 * (sum(layer_multiply_adds(sizes, seq_len, gated)) + sizes.hidden_size * sizes.vocab_size)


def layer_multiply_adds(sizes: Architecture, seq_len: int, gated: bool = True) -> list[float]:
    """Those of each block's forward, for a token."""
    matrices, moe_layers = 2 + gated, set(sizes.moe_layers)
    costs = []
    for layer in range(sizes.num_hidden_layers):
        if layer in moe_layers:
            columns = sizes.num_experts_per_tok * sizes.moe_intermediate_size + sizes.shared_expert_intermediate_size
            mlp = matrices * columns + sizes.num_experts + (sizes.family.shared_expert == "gated")
        else:
            mlp = matrices * sizes.intermediate_size
        costs.append(_attention(sizes, seq_len, sizes.window(layer)) + sizes.hidden_size * mlp)
    return costs


def _attention(sizes: Architecture, seq_len: int, window: int | None) -> float:
    """One layer's multiply-adds for a token. Without a window, the mean query meets half of the keys."""
    hidden, heads, key, latent = sizes.hidden_size, sizes.num_attention_heads, sizes.head_size, sizes.latent
    reach = min(window or seq_len, seq_len)
    keys_met = reach - reach * reach / (2 * seq_len)
    if not sizes.family.latent_attention:
        return 2 * key * (hidden * (heads + sizes.kv_heads) + heads * keys_met)
    down = hidden * ((latent.query_rank or 0) + latent.kv_rank + latent.rotated)
    up = key * (latent.query_rank or hidden) + (latent.plain + latent.value) * latent.kv_rank
    return down + heads * (up + (key + latent.value) * keys_met + latent.value * hidden)
