"""Causal grouped-query attention for any number of heads on any number of ranks."""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from nonuniform.comm.documents import Documents
from nonuniform.comm.group import Group
from nonuniform.comm.tokens import TokenSlice
from nonuniform.copies import to_device
from nonuniform.errors import InputError
from nonuniform.fusion import WARM_UP_TOKENS, Fusing
from nonuniform.layers.attention_kernels import attend, attend_run, scores_of_a_head
from nonuniform.layers.cut_sequences import CutSequences, cuts_sequences
from nonuniform.layers.norm import RMSNorm
from nonuniform.layers.product import ColumnParallel, RowParallel, product
from nonuniform.layers.rotary import Pooling, normalise_and_rotate, rotate
from nonuniform.layers.rotary_scaling import RotaryScaling
from nonuniform.partition.layout import Ints, Scope
from nonuniform.state.rows import row_lookup
from nonuniform.state.sharded import Init, Shard


class Attention(Fusing):
    """Tensor-parallel causal attention with rotary embeddings.

    A unit is a query head with its output columns. A key/value head is on every rank that has one of its query heads.
    In packed sequences, attention and positions restart at each document.

    | Tensor | Shape |
    |---|---|
    | `heads.query`, `heads.output` | [heads, head_dim, hidden] |
    | `kv_heads.key`, `kv_heads.value` | [kv_heads, head_dim, hidden] |
    | `heads.query_bias`, `heads.norm` | [heads, head_dim] |
    | `kv_heads.key_bias`, `kv_heads.value_bias`, `kv_heads.norm` | [kv_heads, head_dim] |
    | `query_norm.weight`, `key_norm.weight` | [head_dim] |
    | `heads.sink` | [heads, 1] |
    | `output_bias` | [hidden] |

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
        rope_scaling: Stretches the rotary embedding.
        sliding_window: A token sees only this many tokens, itself included.
        qkv_bias: Gives queries, keys and values a bias.
        output_bias: Gives the output a bias.
        sinks: Gives each head a learned score that joins its softmax, and has no value (gpt-oss).
        softmax_scale: Multiplies the scores. The default is one over the root of `head_dim`.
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
        rope_scaling: RotaryScaling | None = None,
        sliding_window: int | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        sinks: bool = False,
        softmax_scale: float | None = None,
    ) -> None:
        super().__init__()
        if sliding_window is not None and sliding_window < 1:
            raise InputError(f"sliding_window is {sliding_window}; it must be at least 1, or None for no window")
        self.head_dim, self.rope_theta, self.qk_norm, self.eps, self.clip = (head_dim, rope_theta, qk_norm, eps, clip)
        self.dtype = dtype
        self.rope_scaling, self.sliding_window, self.softmax_scale = rope_scaling, sliding_window, softmax_scale
        # A subclass may have tensors of these names, which it applies itself.
        self._has_qkv_bias, self._has_output_bias, self._has_sinks = qkv_bias, output_bias, sinks
        self.heads = Shard(heads, Scope.ATTENTION)
        self.kv_heads = Shard(kv_heads, follows=self.heads)
        for shard, name in (
            (self.heads, "query"),
            (self.heads, "output"),
            (self.kv_heads, "key"),
            (self.kv_heads, "value"),
        ):
            shard.add(name, (head_dim, hidden), dtype, Init(init_std), matrix="columns" if name == "output" else "rows")
        if qkv_bias:
            for shard, name in ((self.heads, "query"), (self.kv_heads, "key"), (self.kv_heads, "value")):
                shard.add(f"{name}_bias", (head_dim,), dtype, Init(), decay=False)
        self.output_bias = nn.Parameter(torch.zeros(hidden, dtype=dtype)) if output_bias else None
        if sinks:
            self.heads.add("sink", (1,), dtype, Init(init_std), decay=False)
        if qk_norm == "head":
            self.query_norm, self.key_norm = RMSNorm(head_dim, eps, dtype), RMSNorm(head_dim, eps, dtype)
        elif qk_norm == "all":
            for shard in (self.heads, self.kv_heads):
                shard.add("norm", (head_dim,), dtype, Init(mean=1.0), decay=False)

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, hidden] -> [my tokens, hidden]"""
        if cuts_sequences(tokens):
            return self._forward_cut(hidden, CutSequences(tokens, self.heads, self.sliding_window))
        tokens = tokens.within(self.heads).cropped()
        queries, keys = len(self.heads.ids), len(self.kv_heads.ids)
        heads = self.project(tokens.gather(hidden)).unflatten(0, (len(tokens.batch.samples), tokens.seq_len))
        products = sum(tokens.rows) * (queries + keys) * hidden.shape[1]
        tokens.count_work(2 * self.head_dim * (products + queries * scores_of_a_head(tokens, self.sliding_window)))
        query_key, value = heads.split([queries + keys, keys], dim=2)
        query, key = self.position(query_key, tokens).split([queries, keys], dim=2)
        mixed = self._attend(query, key, self._clipped(value), tokens)
        return project_output(mixed, self.heads, self.output_bias if self._has_output_bias else None, tokens)

    def project(self, everyone: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, this rank's query heads, then key heads, then value heads, head_dim]"""
        weights = ColumnParallel((self.heads, "query"), (self.kv_heads, "key"), (self.kv_heads, "value"))
        count = len(self.heads.ids) + 2 * len(self.kv_heads.ids)
        heads = product(everyone, weights).unflatten(1, (count, self.head_dim))
        if not self._has_qkv_bias:
            return heads
        bias = torch.cat([self.heads["query_bias"], self.kv_heads["key_bias"], self.kv_heads["value_bias"]])
        return heads + bias.to(heads.dtype)

    def position(self, query_key: Tensor, tokens: TokenSlice) -> Tensor:
        """All that happens to queries and keys before their product: [samples, seq_len, heads, head_dim]."""
        if self.qk_norm == "all":
            weight = torch.cat([self.heads["norm"], self.kv_heads["norm"]])
            return self._position(query_key, weight, self._pooling(tokens.group, weight.device), tokens.documents)
        if self.qk_norm == "head":
            norms = ((self.query_norm, self.heads), (self.key_norm, self.kv_heads))
            if any(type(norm) is not RMSNorm or norm.eps != self.eps for norm, _ in norms):  # The user's own.
                query, key = query_key.split([len(self.heads.ids), len(self.kv_heads.ids)], dim=2)
                normed = torch.cat([self.query_norm(query), self.key_norm(key)], dim=2)
                return self._position(normed, None, None, tokens.documents)
            weight = torch.cat([norm.weight.expand(len(shard.ids), -1) for norm, shard in norms])
            return self._position(query_key, weight, None, tokens.documents)
        return self._position(query_key, None, None, tokens.documents)

    def warm_up(self, device: torch.device) -> None:
        heads = torch.zeros(1, WARM_UP_TOKENS, 13, self.head_dim, dtype=self.dtype, device=device, requires_grad=True)
        weight = heads.new_ones(11, self.head_dim) if self.qk_norm else None
        self._position(heads[:, :, :11], weight, None).sum().backward()

    def _forward_cut(self, hidden: Tensor, cut: CutSequences) -> Tensor:
        """`forward` in a pooled pass. Keys travel after their rotation."""
        tokens, run, queries, keys = cut.tokens, cut.run, len(self.heads.ids), len(self.kv_heads.ids)
        scores = int(run.keys_seen(self.sliding_window).sum())
        tokens.count_work(2 * self.head_dim * (hidden.numel() * (queries + keys) + queries * scores))
        query_key, value = self.project(hidden)[None].split([queries + keys, keys], dim=2)
        query_key = self.position(query_key, replace(tokens, documents=run))  # type: ignore[arg-type]
        query, key = query_key[0].split([queries, keys], dim=1)
        both = torch.cat([key.to(value.dtype), self._clipped(value[0])], dim=1)
        # A rank without heads has no tokens, but its rows must be as wide as the others'.
        both = cut.with_earlier(both.view(len(both), 2 * self.kv_heads.count, self.head_dim))
        key, value = both.chunk(2, dim=1)
        sinks = self.heads["sink"][:, 0] if self._has_sinks else None
        mixed = attend_run(query, key, value, run, window=self.sliding_window, sinks=sinks, scale=self.softmax_scale)
        return project_output(mixed[None], self.heads, self.output_bias if self._has_output_bias else None, tokens)

    def _position(
        self, query_key: Tensor, weight: Tensor | None, pooling: Pooling | None, documents: Documents | None = None
    ) -> Tensor:
        if weight is not None and self.clip is None:
            return normalise_and_rotate(
                query_key, weight, self.eps, pooling, self.rope_theta, self.rope_scaling, documents
            )
        if weight is not None:
            query_key = normalise_and_rotate(query_key, weight, self.eps, pooling, None)
        return rotate(self._clipped(query_key), self.rope_theta, self.rope_scaling, documents)

    def _clipped(self, heads: Tensor) -> Tensor:
        return heads if self.clip is None else heads.clamp(-self.clip, self.clip)

    def _pooling(self, group: Group, device: torch.device) -> Pooling:
        """All query heads have one norm, and all key heads another."""
        heads, kv_heads = self.heads, self.kv_heads
        members = np.eye(2).repeat([len(heads.ids), len(kv_heads.ids)], axis=0)
        shares = members / [heads.count, kv_heads.count]
        # A key head that several ranks have is counted by the first of them.
        shares[len(heads.ids) :, 1] *= kv_heads.computing[:, group.ranks][kv_heads.ids].argmax(axis=1) == group.index
        both = torch.from_numpy(np.stack([shares, members])).to(torch.promote_types(self.dtype, torch.float32))
        on_device = to_device(both, device)
        return Pooling(on_device[0], on_device[1], group)

    def _key_of(self) -> Ints:
        """For each of this rank's query heads, the place of its key/value head among this rank's."""
        heads, kv_heads = self.heads, self.kv_heads
        return row_lookup(kv_heads.ids, kv_heads.count)[heads.ids // (heads.count // kv_heads.count)]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, tokens: TokenSlice) -> Tensor:
        """All [samples, seq_len, this rank's heads, head_dim]. `tokens` is for a subclass that draws by sample."""
        if query.numel():
            key_of, queries, keys = self._key_of(), len(self.heads.ids), len(self.kv_heads.ids)
            if not np.array_equal(key_of, np.arange(keys).repeat(queries // keys)):
                index = to_device(key_of, key.device)
                key, value = key.index_select(2, index), value.index_select(2, index)
        sinks = self.heads["sink"][:, 0] if self._has_sinks else None
        window, scale = self.sliding_window, self.softmax_scale
        return attend(query, key, value, tokens.documents, window=window, sinks=sinks, scale=scale)


def project_output(mixed: Tensor, heads: Shard, bias: Tensor | None, tokens: TokenSlice) -> Tensor:
    """[samples, seq_len, this rank's heads, width] -> [my tokens, hidden]. The bias follows the sum over ranks."""
    output = tokens.reduce_scatter(product(mixed.flatten(2).flatten(0, 1), RowParallel(heads, "output")))
    return output if bias is None else output + bias.to(output.dtype)
