"""Causal grouped-query attention for any number of heads on any number of ranks."""

from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nonuniform.comm.collectives import all_sum
from nonuniform.comm.tokens import TokenSlice
from nonuniform.layers.causal import causal_attention
from nonuniform.layers.norm import RMSNorm, precise
from nonuniform.layers.rotary import rotate
from nonuniform.state.rows import row_lookup
from nonuniform.state.sharded import Init, Shard


class Attention(nn.Module):
    """Tensor-parallel causal attention with rotary embeddings.

    A unit is a query head with its output columns. A key/value head is on every rank that has one of its query heads.

    Args:
        hidden: The width of the model.
        heads: The number of query heads.
        kv_heads: The number of key/value heads, which divides `heads`.
        head_dim: The width of a head.
        dtype: The type of the weights.
        rope_theta: The base of the rotary embedding.
        qk_norm: Normalises queries and keys over each `head` (Qwen3), or over `all` heads together (OLMoE).
        eps: The epsilon of that norm.
        clip: Clamps queries, keys and values to this magnitude.
        init_std: The standard deviation of the first weights.
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        dtype: torch.dtype,
        rope_theta: float = 10000.0,
        qk_norm: Literal["head", "all"] | None = None,
        eps: float = 1e-6,
        clip: float | None = None,
        init_std: float = 0.02,
    ) -> None:
        super().__init__()
        self.head_dim, self.rope_theta, self.qk_norm, self.eps, self.clip = (head_dim, rope_theta, qk_norm, eps, clip)
        self.heads = Shard(heads)
        self.kv_heads = Shard(kv_heads, follows=self.heads)
        for shard, name in (
            (self.heads, "query"),
            (self.heads, "output"),
            (self.kv_heads, "key"),
            (self.kv_heads, "value"),
        ):
            shard.add(name, (head_dim, hidden), dtype, Init(init_std))
        if qk_norm == "head":
            self.query_norm, self.key_norm = RMSNorm(head_dim, eps, dtype), RMSNorm(head_dim, eps, dtype)
        elif qk_norm == "all":
            for shard in (self.heads, self.kv_heads):
                shard.add("norm", (head_dim,), dtype, Init(mean=1.0), decay=False)

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, hidden] -> [my tokens, hidden]"""
        everyone = tokens.gather(hidden).unflatten(0, (len(tokens.batch.samples), tokens.seq_len))
        query = self.project(everyone, self.heads, "query")
        key, value = (self.project(everyone, self.kv_heads, name) for name in ("key", "value"))
        tokens.count_work(2 * (query.numel() + key.numel()) * hidden.shape[1] + query.numel() * tokens.seq_len)
        if self.qk_norm == "head":
            query, key = self.query_norm(query), self.key_norm(key)
        elif self.qk_norm == "all":
            query, key = self._normalise_over_all_heads(query, key, tokens)
        if self.clip is not None:
            query, key, value = (heads.clamp(-self.clip, self.clip) for heads in (query, key, value))
        mixed = self._attend(*self.position(query, key), value)
        return tokens.reduce_scatter(mixed.flatten(2).flatten(0, 1) @ self.heads["output"].flatten(0, 1))

    def project(self, everyone: Tensor, shard: Shard, name: str) -> Tensor:
        """[samples, seq_len, hidden] -> [samples, seq_len, this rank's heads, head_dim]"""
        return F.linear(everyone, shard[name].flatten(0, 1)).unflatten(2, (len(shard.ids), self.head_dim))

    def position(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """The last that happens to queries and keys before their product."""
        return rotate(query, self.rope_theta), rotate(key, self.rope_theta)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All [samples, seq_len, this rank's heads, head_dim]."""
        if query.numel() == 0:
            return query + key.sum() + value.sum()  # The kernels refuse this, yet backward must reach the gather.
        heads, kv_heads = self.heads, self.kv_heads
        key_of = row_lookup(kv_heads.ids, kv_heads.count)[heads.ids // (heads.count // kv_heads.count)]
        if not np.array_equal(key_of, np.arange(len(kv_heads.ids)).repeat(len(heads.ids) // len(kv_heads.ids))):
            index = torch.from_numpy(key_of).to(key.device, non_blocking=True)
            key, value = key.index_select(2, index), value.index_select(2, index)
        return causal_attention(query, key, value)

    def _normalise_over_all_heads(self, query: Tensor, key: Tensor, tokens: TokenSlice) -> tuple[Tensor, Tensor]:
        replica = tokens.mesh.tp
        # A key head that several ranks have is counted by the first of them.
        first = self.kv_heads.computing[:, replica.ranks][self.kv_heads.ids].argmax(axis=1) == replica.index
        counted = torch.from_numpy(first).to(key.device, non_blocking=True)
        squares = torch.stack([precise(query).square().sum((2, 3)), (precise(key).square().sum(3) * counted).sum(2)])
        query_squares, key_squares = all_sum(squares, replica)

        def normalise(heads: Tensor, total: Tensor, shard: Shard) -> Tensor:
            scale = (total / (shard.count * self.head_dim) + self.eps).rsqrt()
            return (heads * scale[..., None, None]).to(heads.dtype) * shard["norm"]

        return normalise(query, query_squares, self.heads), normalise(key, key_squares, self.kv_heads)
