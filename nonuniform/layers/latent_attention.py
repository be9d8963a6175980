"""DeepSeek's multi-head latent attention, for any number of heads on any number of ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nonuniform.comm.tokens import TokenSlice
from nonuniform.fusion import WARM_UP_TOKENS, Fusing
from nonuniform.layers.attention import project_output, sum_output
from nonuniform.layers.attention_kernels import attend, attend_run, scores_of_a_head
from nonuniform.layers.cut_sequences import CutSequences, cuts_sequences
from nonuniform.layers.norm import RMSNorm
from nonuniform.layers.product import product
from nonuniform.layers.rotary import Places, deinterleave, rotate
from nonuniform.layers.rotary_scaling import RotaryScaling, YarnScaling
from nonuniform.layers.selection import Selection, add_rows, column_parallel, take_rows
from nonuniform.layers.shared_heads import SharedHeads, find_shared, whole_heads
from nonuniform.layers.token_run import TokenRun
from nonuniform.partition.layout import Scope
from nonuniform.partition.leftovers import ShareLeftovers
from nonuniform.partition.units import spread
from nonuniform.state.seeded import SeededLinear
from nonuniform.state.sharded import Init, Shard


class LatentAttention(Fusing):
    """Tensor-parallel causal attention whose heads are made from narrow latents, as in DeepSeek-V3.

    A unit is a head. Each rank makes the latents of its own tokens with replicated weights, and then gathers them.
    In a damaged group, the heads that are left over are shared by tokens; a subclass keeps to whole heads.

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
        # A subclass may take each of this rank's heads for its own, so it shares none unless it asks to.
        self.heads = Shard(heads, Scope.ATTENTION, policy=ShareLeftovers() if type(self) is LatentAttention else spread)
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
        query_width = self.query_rank or hidden.shape[1]
        per_query = self.heads.tensors["query"].unit_size + self.heads.tensors["output"].unit_size
        sharing = find_shared(self.heads, tokens, self.sliding_window, token_cost=per_query // self._score_size)
        whole = Selection(self.heads, whole_heads(self.heads, sharing) if sharing else None)
        tokens.count_work(self._work(tokens, len(whole), scores_of_a_head(tokens, self.sliding_window), sharing))
        everyone = tokens.gather(self._latents(hidden))
        if sharing:
            partial = self._with_shared_heads(everyone, query_width, whole, tokens, sharing)
        else:
            partial, _ = self._with_whole_heads(everyone, query_width, whole, tokens)
        return sum_output(partial, self.output_bias, tokens)

    def warm_up(self, device: torch.device) -> None:
        heads = torch.zeros(1, WARM_UP_TOKENS, 11, self.rotary_dim, dtype=self.dtype, device=device, requires_grad=True)
        self._rotate(heads, None).sum().backward()

    def _forward_cut(self, hidden: Tensor, cut: CutSequences) -> Tensor:
        """`forward` in a pooled pass. The earlier tokens travel while the queries are expanded.

        They travel as latents, which are expanded again here, unless the planner finds the link fast enough.
        """
        run, heads, shares = cut.run, Selection(self.heads), cut.tokens.batch.shares
        fetch_keys = shares is not None and shares.fetch_keys
        widths = [self.query_rank or hidden.shape[1], self.kv_rank, self.rotary_dim]
        query_latent, sent, shared_key = self._latents(hidden).split(widths, dim=1)
        width = self.plain_dim + self.value_dim
        if fetch_keys:  # A rank without heads has no tokens, but its rows must be as wide as the others'.
            sent = self._expand(sent, heads, "key_value").reshape(len(run), self.heads.count * width)
        shared_key = self._rotate(shared_key[None, :, None], run)[0, :, 0]
        arrive = cut.start_fetch(torch.cat([sent, shared_key.to(sent.dtype)], dim=1))
        query, turned = self._split(self._expand(query_latent, heads, "query"))
        query = torch.cat([query, self._rotate(turned[None], run)[0]], dim=2)
        seen, shared_key = arrive().split([sent.shape[1], self.rotary_dim], dim=1)
        key_value = seen.reshape(len(seen), len(heads), width) if fetch_keys else self._expand(seen, heads, "key_value")
        partial = self._output_of_run(query, key_value, shared_key[:, None], heads, run)
        scores = int(run.keys_seen(self.sliding_window).sum())
        again = 0 if fetch_keys else len(seen) - len(run)
        expanded_again = again * len(heads) * self.heads.tensors["key_value"].unit_size
        cut.tokens.count_work(self._work(cut.tokens, len(heads), scores) + expanded_again)
        return sum_output(partial, self.output_bias, cut.tokens)

    def _latents(self, hidden: Tensor) -> Tensor:
        """[my tokens, hidden] -> [my tokens, the queries' latent, then that of keys and values, then the shared key]"""
        query = hidden if self.query_rank is None else self.query_norm(self.query_down(hidden))
        latent, shared_key = self.key_value_down(hidden).split([self.kv_rank, self.rotary_dim], dim=1)
        return torch.cat([query, self.key_value_norm(latent), shared_key], dim=1)

    def _with_whole_heads(
        self, everyone: Tensor, query_width: int, heads: Selection, tokens: TokenSlice
    ) -> tuple[Tensor, Tensor]:
        """From all tokens' latents: these heads' term of the output [tokens, hidden], and the rotated shared key."""
        shape = len(tokens.batch.samples), tokens.seq_len
        query_latent, latent, shared_key = everyone.split([query_width, self.kv_rank, self.rotary_dim], dim=1)
        query, query_turned = self._split(self._expand(query_latent, heads, "query").unflatten(0, shape))
        key, value = self._split(self._expand(latent, heads, "key_value").unflatten(0, shape))
        shared_key = shared_key.to(key.dtype).view(*shape, 1, self.rotary_dim)
        turned = self._rotate(torch.cat([query_turned, shared_key], dim=2), tokens.documents)
        query_turned, shared_key = turned.split([len(heads), 1], dim=2)
        query = torch.cat([query, query_turned], dim=3)
        key = torch.cat([key, shared_key.expand_as(query_turned)], dim=3)
        # A view of the values would keep the keys' first copy until backward.
        mixed = attend(
            query, key, value.contiguous(), tokens.documents, window=self.sliding_window, scale=self.softmax_scale
        )
        return project_output(mixed, heads), shared_key

    def _with_shared_heads(
        self, everyone: Tensor, query_width: int, whole: Selection, tokens: TokenSlice, sharing: list[SharedHeads]
    ) -> Tensor:
        """This rank's term of the output. The shared heads' keys and values travel while it computes with the rest."""
        runs = [run.rows for shared in sharing for run in (shared.keys, shared.queries)]
        everyone, *inputs = take_rows(everyone, runs)
        arriving = []
        for shared, rows in zip(sharing, inputs[::2], strict=True):
            latent = rows[:, query_width : query_width + self.kv_rank]
            key_value = self._expand(latent, Selection(self.heads, shared.mine), "key_value")
            arriving.append(shared.start_exchange(key_value))
        total, shared_key = self._with_whole_heads(everyone, query_width, whole, tokens)
        outputs = []
        for shared, rows, arrive in zip(sharing, inputs[1::2], arriving, strict=True):
            heads = Selection(self.heads, shared.mine)
            query, turned = self._split(self._expand(rows[:, :query_width], heads, "query"))
            query = torch.cat([query, self._rotate(turned[None], shared.queries)[0]], dim=2)
            seen = shared_key.flatten(0, 1)[shared.seen]
            outputs.append(self._output_of_run(query, arrive(), seen, heads, shared.queries))
        return add_rows(total, runs[1::2], outputs)

    def _output_of_run(
        self, query: Tensor, key_value: Tensor, shared_key: Tensor, heads: Selection, run: TokenRun
    ) -> Tensor:
        """These heads' term of the output [len(run), hidden]. The inputs are [tokens, heads or 1, width]."""
        key, value = self._split(key_value)
        key = torch.cat([key, shared_key.to(key.dtype).expand(-1, len(heads), -1)], dim=2)
        mixed = attend_run(query, key, value.contiguous(), run, window=self.sliding_window, scale=self.softmax_scale)
        return project_output(mixed[None], heads)

    def _expand(self, latent: Tensor, heads: Selection, name: str) -> Tensor:
        """[tokens, rank] -> [tokens, heads, width]"""
        width = self.heads.tensors[name].unit_shape[0]
        return product(latent, column_parallel((heads, name))).unflatten(1, (len(heads), width))

    def _split(self, heads: Tensor) -> tuple[Tensor, ...]:
        """[..., width] -> [..., plain_dim], and the rest of each head."""
        return heads.split([self.plain_dim, heads.shape[-1] - self.plain_dim], dim=-1)

    def _rotate(self, heads: Tensor, places: Places) -> Tensor:
        return rotate(deinterleave(heads) if self.interleaved else heads, self.rope_theta, self.rope_scaling, places)

    @property
    def _score_size(self) -> int:
        """The multiply-adds for one pair of a query and a key."""
        return self.plain_dim + self.rotary_dim + self.value_dim

    def _work(self, tokens: TokenSlice, whole: int, scores: int, sharing: Sequence[SharedHeads] = ()) -> int:
        """The multiply-adds of this rank's forward pass, with so many `whole` heads and `scores` for each."""
        down = sum(child.weight.numel() for child in self.children() if isinstance(child, SeededLinear))
        per_token = sum(tensor.unit_size for tensor in self.heads.tensors.values())
        per_key = self.heads.tensors["key_value"].unit_size
        work = (tokens.mine.stop - tokens.mine.start) * down
        work += whole * (sum(tokens.rows) * per_token + scores * self._score_size)
        for shared in sharing:
            products = len(shared.queries) * (per_token - per_key) + len(shared.keys) * per_key
            work += len(shared.mine) * (products + shared.scores * self._score_size)
        return work
