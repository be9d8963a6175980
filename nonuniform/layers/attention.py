"""Causal grouped-query attention for any number of heads on any number of ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from nonuniform.comm.group import Group
from nonuniform.comm.tokens import TokenSlice
from nonuniform.copies import to_device
from nonuniform.errors import InputError
from nonuniform.fusion import WARM_UP_TOKENS, Fusing
from nonuniform.layers.attention_kernels import attend, attend_run, scores_of_a_head
from nonuniform.layers.cut_sequences import CutSequences, cuts_sequences
from nonuniform.layers.norm import RMSNorm
from nonuniform.layers.product import product
from nonuniform.layers.rotary import Places, Pooling, normalise_and_rotate, rotate
from nonuniform.layers.rotary_scaling import RotaryScaling
from nonuniform.layers.selection import Selection, add_rows, column_parallel, row_parallel, take_rows
from nonuniform.layers.shared_heads import SharedHeads, find_shared
from nonuniform.layers.token_run import TokenRun
from nonuniform.partition.layout import Ints, Mask, Scope
from nonuniform.partition.leftovers import ShareLeftovers
from nonuniform.partition.units import spread
from nonuniform.state.sharded import Init, Shard


@dataclass(frozen=True, eq=False)
class Piece:
    """Some of a rank's query heads and key/value heads, which it projects for the same tokens."""

    heads: Selection
    kv_heads: Selection
    places: Places
    """The tokens' run, or the documents of a piece that has all tokens."""
    counted: Mask | None = None
    """The key heads that it counts in a norm over all heads. By default, a key head's first rank counts it."""

    @property
    def sizes(self) -> list[int]:
        return [len(self.heads), len(self.kv_heads)]

    @property
    def rows(self) -> slice:
        return self.places.rows if isinstance(self.places, TokenRun) else slice(None)


class Attention(Fusing):
    """Tensor-parallel causal attention with rotary embeddings.

    A unit is a query head with its output columns. A key/value head is on every rank that has one of its query heads.
    In a damaged group, the heads that are left over are shared by tokens; a subclass keeps to whole heads.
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
        # A subclass may take each of this rank's heads for its own, so it shares none unless it asks to.
        policy = ShareLeftovers(heads // kv_heads) if type(self) is Attention else spread
        self.heads = Shard(heads, Scope.ATTENTION, policy=policy)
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
        if sharing := find_shared(self.heads, tokens, self.sliding_window, token_cost=hidden.shape[1]):
            partial = self._with_shared_heads(tokens.gather(hidden), tokens, sharing)
        else:
            partial = self._with_whole_heads(tokens.gather(hidden), tokens)
        return sum_output(partial, self.output_bias if self._has_output_bias else None, tokens)

    def project(self, everyone: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, this rank's query heads, then key heads, then value heads, head_dim]"""
        return self._project(everyone, self._everything(None))

    def position(self, query_key: Tensor, tokens: TokenSlice) -> Tensor:
        """All that happens to queries and keys before their product: [samples, seq_len, heads, head_dim]."""
        return self._position([query_key], [self._everything(tokens.documents)], tokens.group)[0]

    def warm_up(self, device: torch.device) -> None:
        heads = torch.zeros(1, WARM_UP_TOKENS, 13, self.head_dim, dtype=self.dtype, device=device, requires_grad=True)
        weights = [heads.new_ones(11, self.head_dim)] if self.qk_norm else None
        self._fused_position([heads[:, :, :11]], weights, [None], None)[0].sum().backward()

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
        heads = Selection(self.heads)
        mixed = attend_run(query, key, value, run, **self._options(heads))
        partial = project_output(mixed[None], heads)
        return sum_output(partial, self.output_bias if self._has_output_bias else None, tokens)

    def _with_whole_heads(self, everyone: Tensor, tokens: TokenSlice) -> Tensor:
        """[tokens, hidden] -> this rank's term of the output, in the same shape."""
        queries, keys = len(self.heads.ids), len(self.kv_heads.ids)
        heads = self.project(everyone).unflatten(0, (len(tokens.batch.samples), tokens.seq_len))
        scores = queries * scores_of_a_head(tokens, self.sliding_window)
        tokens.count_work(2 * self.head_dim * (everyone.numel() * (queries + keys) + scores))
        query_key, value = heads.split([queries + keys, keys], dim=2)
        query, key = self.position(query_key, tokens).split([queries, keys], dim=2)
        return project_output(self._attend(query, key, self._clipped(value), tokens), Selection(self.heads))

    def _with_shared_heads(self, everyone: Tensor, tokens: TokenSlice, sharing: list[SharedHeads]) -> Tensor:
        """As `_with_whole_heads`. The shared heads' keys and values travel while it computes with the whole heads."""
        whole, keys, queries = self._pieces(tokens, sharing)
        pieces = [whole, *keys.values(), *queries]
        inputs = take_rows(everyone, [piece.rows for piece in pieces[1:]])
        heads = self._heads_on_demand(dict(zip(pieces, inputs, strict=True)), tokens)
        arriving = {}
        for shared, piece in keys.items():
            _, key, value = heads(piece)
            arriving[shared] = shared.start_exchange(torch.stack([key, value], dim=2).squeeze(0))

        query, key, value = heads(whole)
        seen = self._for_queries(key, value, whole.heads.ids, whole.kv_heads.ids)
        mixed = attend(query, *seen, tokens.documents, **self._options(whole.heads))
        total = project_output(mixed, whole.heads)

        outputs = []
        for shared, piece in zip(sharing, queries, strict=True):
            query = heads(piece)[0].squeeze(0)
            if shared in arriving:
                seen_key, seen_value = arriving[shared]().unbind(1)
            else:
                seen_key, seen_value = (each.flatten(0, 1)[shared.seen] for each in (key, value))
            seen = self._for_queries(seen_key, seen_value, shared.mine, keys.get(shared, whole).kv_heads.ids)
            mixed = attend_run(query, *seen, shared.queries, **self._options(piece.heads))
            outputs.append(project_output(mixed[None], piece.heads))

        products = sum(rows.numel() * (len(p.heads) + len(p.kv_heads)) for p, rows in zip(pieces, inputs, strict=True))
        scores = len(whole.heads) * scores_of_a_head(tokens, self.sliding_window)
        scores += sum(len(shared.mine) * shared.scores for shared in sharing)
        tokens.count_work(2 * self.head_dim * (products + scores))
        return add_rows(total, [piece.rows for piece in queries], outputs)

    def _everything(self, places: Places) -> Piece:
        return Piece(Selection(self.heads), Selection(self.kv_heads), places)

    def _pieces(
        self, tokens: TokenSlice, sharing: list[SharedHeads]
    ) -> tuple[Piece, dict[SharedHeads, Piece], list[Piece]]:
        """This rank's whole heads; the shared heads' keys and values, where they are exchanged; and their queries."""
        per_key, index = self.heads.count // self.kv_heads.count, tokens.group.index
        computing = self.heads.computing[:, tokens.group.ranks]
        alone = computing & (computing.sum(axis=1, keepdims=True) == 1)
        # [key heads, ranks]: who projects each for all tokens.
        in_full = alone.reshape(self.kv_heads.count, per_key, -1).any(axis=1)
        ids = np.flatnonzero(in_full[:, index])
        heads = Selection(self.heads, np.flatnonzero(alone[:, index]))
        whole = Piece(heads, Selection(self.kv_heads, ids), tokens.documents, in_full[ids].argmax(axis=1) == index)
        no_heads, no_keys = Selection(self.heads, ids[:0]), Selection(self.kv_heads, ids[:0])
        keys, is_counted = {}, in_full.any(axis=1)
        for shared in sharing:
            if not in_full[shared.ids // per_key][:, shared.members].all():
                ids = np.unique(shared.mine // per_key)
                keys[shared] = Piece(no_heads, Selection(self.kv_heads, ids), shared.keys, ~is_counted[ids])
                is_counted[shared.ids // per_key] = True
        return whole, keys, [Piece(Selection(self.heads, s.mine), no_keys, s.queries, is_counted[:0]) for s in sharing]

    def _heads_on_demand(self, inputs: dict[Piece, Tensor], tokens: TokenSlice) -> Callable[[Piece], list[Tensor]]:
        """From each piece's [tokens, hidden], a call that gives its queries, keys and values, ready for attention.

        It computes them when asked, so that they overlap with an exchange, unless their norm needs all pieces at once.
        """

        def compute(*pieces: Piece) -> dict[Piece, list[Tensor]]:
            query_keys, values = [], []
            for piece in pieces:
                shape = (1, len(piece.places)) if isinstance(piece.places, TokenRun) else (samples, tokens.seq_len)
                heads = self._project(inputs[piece], piece).unflatten(0, shape)
                query_key, value = heads.split([sum(piece.sizes), len(piece.kv_heads)], dim=2)
                query_keys.append(query_key)
                values.append(self._clipped(value))
            each = zip(pieces, self._position(query_keys, pieces, tokens.group), values, strict=True)
            return {piece: [*query_key.split(piece.sizes, dim=2), value] for piece, query_key, value in each}

        samples = len(tokens.batch.samples)
        return compute(*inputs).__getitem__ if self.qk_norm == "all" else lambda piece: compute(piece)[piece]

    def _project(self, rows: Tensor, piece: Piece) -> Tensor:
        """[tokens, hidden] -> [tokens, the piece's query heads, then key heads, then value heads, head_dim]"""
        named = (piece.heads, "query"), (piece.kv_heads, "key"), (piece.kv_heads, "value")
        count = len(piece.heads) + 2 * len(piece.kv_heads)
        heads = product(rows, column_parallel(*named)).unflatten(1, (count, self.head_dim))
        if not self._has_qkv_bias:
            return heads
        return heads + torch.cat([units[f"{name}_bias"] for units, name in named]).to(heads.dtype)

    def _position(self, parts: Sequence[Tensor], pieces: Sequence[Piece], group: Group) -> list[Tensor]:
        """`position`, for the queries and keys of each piece. With a norm over all heads, it needs all pieces."""
        places = [piece.places for piece in pieces]
        if self.qk_norm == "all":
            weights = [torch.cat([piece.heads["norm"], piece.kv_heads["norm"]]) for piece in pieces]
            return self._fused_position(parts, weights, places, self._pooling(pieces, group, weights[0].device))
        if self.qk_norm != "head":
            return self._fused_position(parts, None, places, None)
        norms = self.query_norm, self.key_norm
        if any(type(norm) is not RMSNorm or norm.eps != self.eps for norm in norms):  # The user's own.
            return self._fused_position(list(map(self._own_norms, parts, pieces)), None, places, None)
        weights = [
            torch.cat([norm.weight.expand(size, -1) for norm, size in zip(norms, piece.sizes, strict=True)])
            for piece in pieces
        ]
        return self._fused_position(parts, weights, places, None)

    def _own_norms(self, query_key: Tensor, piece: Piece) -> Tensor:
        query, key = query_key.split(piece.sizes, dim=2)
        return torch.cat([self.query_norm(query), self.key_norm(key)], dim=2)

    def _fused_position(
        self, parts: Sequence[Tensor], weights: list[Tensor] | None, places: list[Places], pooling: Pooling | None
    ) -> list[Tensor]:
        theta, scaling = self.rope_theta, self.rope_scaling
        if weights is not None and self.clip is None:
            return normalise_and_rotate(parts, weights, places, self.eps, pooling, theta, scaling)
        if weights is not None:
            parts = normalise_and_rotate(parts, weights, places, self.eps, pooling, None)
        return [rotate(self._clipped(part), theta, scaling, own) for part, own in zip(parts, places, strict=True)]

    def _clipped(self, heads: Tensor) -> Tensor:
        return heads if self.clip is None else heads.clamp(-self.clip, self.clip)

    def _pooling(self, pieces: Sequence[Piece], group: Group, device: torch.device) -> Pooling:
        """All query heads have one norm, and all key heads another."""
        tables = []
        for piece in pieces:
            members = np.eye(2).repeat(piece.sizes, axis=0)
            shares = members / [self.heads.count, self.kv_heads.count]
            counted = piece.counted
            if counted is None:
                counted = self.kv_heads.computing[:, group.ranks][piece.kv_heads.ids].argmax(axis=1) == group.index
            shares[len(piece.heads) :, 1] *= counted
            tables.append(np.stack([shares, members]))
        both = torch.from_numpy(np.concatenate(tables, axis=1)).to(torch.promote_types(self.dtype, torch.float32))
        on_device = to_device(both, device).split([sum(piece.sizes) for piece in pieces], dim=1)
        # The first piece has all of the group's tokens, which in a pooled pass are only a run of the pass's.
        rows = [slice(None), *(piece.rows for piece in pieces[1:])]
        return Pooling([each[0] for each in on_device], [each[1] for each in on_device], rows, group)

    def _key_of(self, heads: Ints, kv_heads: Ints) -> Ints:
        """For each of the query `heads`, the place of its key/value head among the ascending `kv_heads`."""
        return kv_heads.searchsorted(heads // (self.heads.count // self.kv_heads.count))

    def _for_queries(self, key: Tensor, value: Tensor, heads: Ints, kv_heads: Ints) -> tuple[Tensor, Tensor]:
        """Keys and values [..., kv_heads, head_dim] -> those of which each serves an equal run of the query `heads`."""
        key_of = self._key_of(heads, kv_heads)
        if not len(heads) or np.array_equal(key_of, np.arange(len(kv_heads)).repeat(len(heads) // len(kv_heads))):
            return key, value
        index = to_device(key_of, key.device)
        return key.index_select(-2, index), value.index_select(-2, index)

    def _options(self, heads: Selection) -> dict[str, Any]:
        sinks = heads["sink"][:, 0] if self._has_sinks else None
        return {"window": self.sliding_window, "sinks": sinks, "scale": self.softmax_scale}

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, tokens: TokenSlice) -> Tensor:
        """All [samples, seq_len, this rank's heads, head_dim]. `tokens` is for a subclass that draws by sample."""
        key, value = self._for_queries(key, value, self.heads.ids, self.kv_heads.ids)
        return attend(query, key, value, tokens.documents, **self._options(Selection(self.heads)))


def project_output(mixed: Tensor, heads: Selection) -> Tensor:
    """[samples, tokens of each, heads, width] -> [tokens, hidden]: these heads' term of the output."""
    return product(mixed.flatten(2).flatten(0, 1), row_parallel(heads, "output"))


def sum_output(partial: Tensor, bias: Tensor | None, tokens: TokenSlice) -> Tensor:
    """[tokens, hidden] -> [my tokens, hidden]. The bias follows the sum over ranks."""
    output = tokens.reduce_scatter(partial)
    return output if bias is None else output + bias.to(output.dtype)
