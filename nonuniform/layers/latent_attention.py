"""DeepSeek's multi-head latent attention, for any number of heads on any number of ranks."""

import torch
from torch import Tensor, nn

from nonuniform.comm.documents import Documents
from nonuniform.comm.tokens import TokenSlice
from nonuniform.fusion import WARM_UP_TOKENS, Fusing
from nonuniform.layers.attention import project_output
from nonuniform.layers.attention_kernels import attend, attend_run, scores_of_a_head
from nonuniform.layers.cut_sequences import CutSequences, cuts_sequences
from nonuniform.layers.norm import RMSNorm
from nonuniform.layers.product import ColumnParallel, product
from nonuniform.layers.rotary import deinterleave, rotate
from nonuniform.layers.rotary_scaling import RotaryScaling, YarnScaling
from nonuniform.layers.token_run import TokenRun
from nonuniform.partition.layout import Scope
from nonuniform.state.seeded import SeededLinear
from nonuniform.state.sharded import Init, Shard


class LatentAttention(Fusing):
    """Tensor-parallel causal attention whose heads are made from narrow latents, as in DeepSeek-V3.

    A unit is a head. Each rank makes the latents of its own tokens with replicated weights, and then gathers them.

    | Tensor | Shape |
    |---|---|
    | `query_down.weight`, `query_down.bias` | [query_rank, hidden], [query_rank] |
    | `query_norm.weight` | [query_rank] |
    | `key_value_down.weight`, `key_value_down.bias` | [kv_rank + rotary_dim, hidden], [kv_rank + rotary_dim] |
    | `key_value_norm.weight` | [kv_rank] |
    | `heads.query` | [heads, plain_dim + rotary_dim, query_rank or hidden] |
    | `heads.key_value` | [heads, plain_dim + value_dim, kv_rank] |
    | `heads.output` | [heads, value_dim, hidden] |
    | `output_bias` | [hidden] |

    Args:
        hidden: The width of the model.
        heads: The number of heads.
        query_rank: The width of the queries' latent. With None, queries are made from the input itself.
        kv_rank: The width of the latent of keys and values.
        plain_dim: The features of a query or key that are not rotated.
        rotary_dim: Those that are. All heads share these features of the key.
        value_dim: The width of a value.
        dtype: The type of the weights.
        rope_theta: The base of the rotary embedding.
        rope_scaling: Stretches the rotary embedding.
        interleaved: Rotates neighbouring features together, instead of one from each half.
        sliding_window: A token sees only this many tokens, itself included.
        bias: Gives the down projections and the output a bias.
        eps: The epsilon of the latents' norms.
        init_std: The standard deviation of the first weights.
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        query_rank: int | None,
        kv_rank: int,
        plain_dim: int,
        rotary_dim: int,
        value_dim: int,
        dtype: torch.dtype,
        rope_theta: float = 10000.0,
        rope_scaling: RotaryScaling | None = None,
        interleaved: bool = True,
        sliding_window: int | None = None,
        bias: bool = False,
        eps: float = 1e-6,
        init_std: float = 0.02,
    ) -> None:
        super().__init__()
        self.query_rank, self.kv_rank, self.dtype = query_rank, kv_rank, dtype
        self.plain_dim, self.rotary_dim, self.value_dim = plain_dim, rotary_dim, value_dim
        self.rope_theta, self.rope_scaling, self.interleaved = rope_theta, rope_scaling, interleaved
        self.sliding_window = sliding_window
        self.softmax_scale = (plain_dim + rotary_dim) ** -0.5
        if isinstance(rope_scaling, YarnScaling):
            self.softmax_scale *= rope_scaling.latent_score_factor
        init = Init(init_std)
        if query_rank is not None:
            self.query_down = SeededLinear(hidden, query_rank, bias, dtype, init)
            self.query_norm = RMSNorm(query_rank, eps, dtype)
        self.key_value_down = SeededLinear(hidden, kv_rank + rotary_dim, bias, dtype, init)
        self.key_value_norm = RMSNorm(kv_rank, eps, dtype)
        self.heads = Shard(heads, Scope.ATTENTION)
        self.heads.add("query", (plain_dim + rotary_dim, query_rank or hidden), dtype, init, matrix="rows")
        self.heads.add("key_value", (plain_dim + value_dim, kv_rank), dtype, init, matrix="rows")
        self.heads.add("output", (value_dim, hidden), dtype, init, matrix="columns")
        self.hidden_matrices = ["key_value_down.weight", *["query_down.weight"] * (query_rank is not None)]
        self.output_bias = nn.Parameter(torch.zeros(hidden, dtype=dtype)) if bias else None

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, hidden] -> [my tokens, hidden]"""
        if cuts_sequences(tokens):
            return self._forward_cut(hidden, CutSequences(tokens, self.heads, self.sliding_window))
        tokens = tokens.within(self.heads).cropped()
        tokens.count_work(self._work(tokens, scores_of_a_head(tokens, self.sliding_window)))
        widths = [self.query_rank or hidden.shape[1], self.kv_rank, self.rotary_dim]
        query_latent, latent, shared_key = tokens.gather(self._latents(hidden)).split(widths, dim=1)
        query, query_turned = self._expand(query_latent, "query", tokens)
        key, value = self._expand(latent, "key_value", tokens)
        shared_key = shared_key.to(key.dtype).view(*key.shape[:2], 1, self.rotary_dim)
        turned = self._rotate(torch.cat([query_turned, shared_key], dim=2), tokens.documents)
        query_turned, shared_key = turned.split([len(self.heads.ids), 1], dim=2)
        query = torch.cat([query, query_turned], dim=3)
        key = torch.cat([key, shared_key.expand_as(query_turned)], dim=3)
        # A view of the values would keep the keys' first copy until backward.
        mixed = attend(
            query, key, value.contiguous(), tokens.documents, window=self.sliding_window, scale=self.softmax_scale
        )
        return project_output(mixed, self.heads, self.output_bias, tokens)

    def warm_up(self, device: torch.device) -> None:
        heads = torch.zeros(1, WARM_UP_TOKENS, 11, self.rotary_dim, dtype=self.dtype, device=device, requires_grad=True)
        self._rotate(heads, None).sum().backward()

    def _forward_cut(self, hidden: Tensor, cut: CutSequences) -> Tensor:
        """`forward` in a pooled pass. The earlier tokens travel as latents, and are expanded here."""
        run, heads, plain = cut.run, len(self.heads.ids), self.plain_dim
        widths = [self.query_rank or hidden.shape[1], self.kv_rank, self.rotary_dim]
        query_latent, latent, shared_key = self._latents(hidden).split(widths, dim=1)
        query = product(query_latent, ColumnParallel((self.heads, "query")))
        query, query_turned = query.view(len(run), heads, plain + self.rotary_dim).split([plain, self.rotary_dim], 2)
        turned = self._rotate(torch.cat([query_turned, shared_key.to(query.dtype)[:, None]], dim=1)[None], run)[0]
        query_turned, shared_key = turned.split([heads, 1], dim=1)
        latent, shared_key = cut.with_earlier(torch.cat([latent, shared_key[:, 0]], dim=1)).split(widths[1:], dim=1)
        key_value = product(latent, ColumnParallel((self.heads, "key_value")))
        key, value = key_value.view(len(latent), heads, plain + self.value_dim).split([plain, self.value_dim], dim=2)
        query = torch.cat([query, query_turned], dim=2)
        key = torch.cat([key, shared_key.to(key.dtype)[:, None].expand(-1, heads, -1)], dim=2)
        mixed = attend_run(query, key, value.contiguous(), run, window=self.sliding_window, scale=self.softmax_scale)
        scores = int(run.keys_seen(self.sliding_window).sum())
        expanded_again = (len(latent) - len(run)) * heads * self.heads.tensors["key_value"].unit_size
        cut.tokens.count_work(self._work(cut.tokens, scores) + expanded_again)
        return project_output(mixed[None], self.heads, self.output_bias, cut.tokens)

    def _latents(self, hidden: Tensor) -> Tensor:
        """[my tokens, hidden] -> [my tokens, the queries' latent, then that of keys and values, then the shared key]"""
        query = hidden if self.query_rank is None else self.query_norm(self.query_down(hidden))
        latent, shared_key = self.key_value_down(hidden).split([self.kv_rank, self.rotary_dim], dim=1)
        return torch.cat([query, self.key_value_norm(latent), shared_key], dim=1)

    def _expand(self, latent: Tensor, name: str, tokens: TokenSlice) -> tuple[Tensor, ...]:
        """[tokens, rank] -> [samples, seq_len, this rank's heads, plain_dim], and the rest of each head."""
        width = self.heads.tensors[name].unit_shape[0]
        heads = product(latent, ColumnParallel((self.heads, name)))
        heads = heads.view(len(tokens.batch.samples), tokens.seq_len, len(self.heads.ids), width)
        return heads.split([self.plain_dim, width - self.plain_dim], dim=3)

    def _rotate(self, heads: Tensor, documents: Documents | TokenRun | None) -> Tensor:
        return rotate(deinterleave(heads) if self.interleaved else heads, self.rope_theta, self.rope_scaling, documents)

    def _work(self, tokens: TokenSlice, pairs: int) -> int:
        """The multiply-adds of this rank's forward pass, in which each head scores so many `pairs` of tokens."""
        down = sum(child.weight.numel() for child in self.children() if isinstance(child, SeededLinear))
        products = sum(tokens.rows) * sum(tensor.unit_size for tensor in self.heads.tensors.values())
        scores = pairs * (self.plain_dim + self.rotary_dim + self.value_dim)
        return (tokens.mine.stop - tokens.mine.start) * down + len(self.heads.ids) * (products + scores)
