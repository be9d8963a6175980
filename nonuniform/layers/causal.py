"""The causal attention product."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CPU_KEY_BLOCK, _QUERIES_AT_ONCE = 512, 64


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """All [samples, seq_len, heads, head_dim]. Each key/value head serves an equal run of the query heads."""
    length = query.shape[1]
    if query.is_cuda or not _QUERIES_AT_ONCE < length <= _CPU_KEY_BLOCK:
        return _attend(query, key, value, is_causal=True)
    # torch's CPU kernel skips masked keys only in whole blocks, so up to one block it would skip none.
    mask = query.new_full((length, length), -torch.inf).triu_(1)
    parts, end = [], 0
    for some in query.split(_QUERIES_AT_ONCE, dim=1):
        start, end = end, end + some.shape[1]
        parts.append(_attend(some, key[:, :end], value[:, :end], attn_mask=mask[start:end, :end]))
    return torch.cat(parts, dim=1)


def _attend(query: Tensor, key: Tensor, value: Tensor, **masking: Any) -> Tensor:
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    grouped = key.shape[1] != query.shape[1]
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=grouped, **masking).transpose(1, 2)
