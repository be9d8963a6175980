"""Our attention, with the options of Megatron's `SelfAttention`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe.integrations.megatron.dropout import Dropout
from moe.integrations.megatron.options import init_of
from moe.integrations.megatron.versions import TransformerConfig
from nonuniform.comm.group import Group
from nonuniform.comm.tokens import TokenSlice
from nonuniform.layers import Attention, RMSNorm
from nonuniform.layers.attention import Piece
from nonuniform.layers.norm import precise
from nonuniform.layers.rotary import Places, deinterleave, rotate
from nonuniform.partition.leftovers import ShareLeftovers


def norm(config: TransformerConfig, hidden_size: int, eps: float) -> nn.Module:
    if config.normalization == "RMSNorm":
        return RMSNorm(hidden_size, eps, config.params_dtype)
    return nn.LayerNorm(hidden_size, eps, dtype=config.params_dtype)


class SelfAttention(Attention):
    """The first `rotated` features of each head get the rotary embedding."""

    def __init__(self, config: TransformerConfig, rotary_base: float, rotated: int, dropout: Dropout) -> None:
        hidden, size, dtype = config.hidden_size, config.kv_channels, config.params_dtype
        heads, groups = config.num_attention_heads, config.num_query_groups
        super().__init__(
            hidden,
            heads,
            groups,
            size,
            dtype=dtype,
            rope_theta=rotary_base,
            eps=config.layernorm_epsilon,
            qkv_bias=config.add_bias_linear or config.add_qkv_bias,
            output_bias=config.add_bias_linear,
            softmax_scale=config.softmax_scale,
        )
        self.rotated, self.interleaved = rotated, config.rotary_interleaved
        self.dropout = dropout
        if type(self) is SelfAttention and not dropout.rate:  # A mask is drawn for a whole head.
            self.heads.policy = ShareLeftovers(heads // groups)
        for shard, name in ((self.heads, "query"), (self.kv_heads, "key"), (self.kv_heads, "value")):
            shard.tensors[name].init = init_of(config.init_method)
        self.heads.tensors["output"].init = init_of(config.output_layer_init_method)
        if config.qk_layernorm:
            self.qk_norm = "head"
            for name in ("query_norm", "key_norm"):
                self.add_module(name, norm(config, size, config.layernorm_epsilon))
        plain_norm = config.normalization == "RMSNorm" or not config.qk_layernorm
        self._usual = plain_norm and rotated == size and not self.interleaved
        """Whether queries and keys get what `Attention` has fused."""

    def _position(self, parts: Sequence[Tensor], pieces: Sequence[Piece], group: Group) -> list[Tensor]:
        if self._usual:
            return super()._position(parts, pieces, group)
        if self.qk_norm:
            parts = list(map(self._own_norms, parts, pieces))
        if not self.rotated:
            return list(parts)
        return [self._rotate(part, piece.places) for part, piece in zip(parts, pieces, strict=True)]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, tokens: TokenSlice) -> Tensor:
        if query.numel() == 0 or not self.dropout.is_on(tokens):
            return super()._attend(query, key, value, tokens)
        # The fused kernels draw their own masks, which would follow the rank. Here backward computes each head
        # again, so that only one head's scores are in memory at a time.
        keys, values = key.unbind(2), value.unbind(2)
        mixed = []
        key_of = self._key_of(self.heads.ids, self.kv_heads.ids)
        for head, one_query, row in zip(self.heads.ids.tolist(), query.unbind(2), key_of.tolist(), strict=True):
            arguments = (one_query, keys[row], values[row], head, tokens)
            mixed.append(
                checkpoint(self._attend_with_dropout, *arguments, use_reentrant=False, preserve_rng_state=False)
            )
        return torch.stack(mixed, dim=2)

    def _attend_with_dropout(self, query: Tensor, key: Tensor, value: Tensor, head: int, tokens: TokenSlice) -> Tensor:
        """All [samples, seq_len, head_dim], of one head."""
        scale = self.head_dim**-0.5 if self.softmax_scale is None else self.softmax_scale
        scores = precise(query @ key.mT) * scale
        places = torch.arange(tokens.seq_len, device=scores.device)
        unseen = places > places[:, None]
        if tokens.documents is not None:
            unseen = unseen | (places < (places - tokens.documents.positions)[:, :, None])
        probabilities = scores.masked_fill(unseen, -torch.inf).softmax(2)
        return self.dropout.of_head(probabilities, head, tokens.batch.samples).to(value.dtype) @ value

    def _rotate(self, heads: Tensor, places: Places) -> Tensor:
        turned, rest = heads.split([self.rotated, self.head_dim - self.rotated], dim=3)
        if self.interleaved:
            turned = deinterleave(turned)
        return torch.cat([rotate(turned, self.rope_theta, self.rope_scaling, places), rest], dim=3)
