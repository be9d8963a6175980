"""The decoder-only language model of every family."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe.architecture import Architecture, Recompute, Routing
from moe.layers.grouped import GroupedLinear, grouped_linear
from moe.layers.mixture import MoELayer
from moe.models import parts
from moe.models.cut import layer_costs
from moe.placement import ExpertPolicy
from nonuniform.comm.tokens import MicroBatch, TokenSlice
from nonuniform.errors import InputError
from nonuniform.layers import GatedMLP, RMSNorm, Vocabulary
from nonuniform.partition.layout import Ints
from nonuniform.runtime.pipeline import Pipeline


class Block(nn.Module):
    def __init__(
        self, sizes: Architecture, layer: int, mlp: GatedMLP | MoELayer, dtype: torch.dtype, recompute: Recompute
    ) -> None:
        super().__init__()
        self.recompute = recompute
        self.attention_norm = RMSNorm(sizes.hidden_size, sizes.rms_norm_eps, dtype)
        self.attention = parts.attention(sizes, layer, dtype)
        self.mlp_norm = RMSNorm(sizes.hidden_size, sizes.rms_norm_eps, dtype)
        self.mlp = mlp

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        hidden = _run(self._add_attention, hidden, tokens, self.recompute == "attention")
        return _run(self._add_mlp, hidden, tokens, self.recompute == "mlp")

    def _add_attention(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        return hidden + self.attention(self.attention_norm(hidden), tokens)

    def _add_mlp(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        return hidden + self.mlp(self.mlp_norm(hidden), tokens)


def _run(part: Callable[[Tensor, TokenSlice], Tensor], hidden: Tensor, tokens: TokenSlice, recompute: bool) -> Tensor:
    # Above frozen layers the input needs no gradient, and a checkpoint would then give the part's weights none.
    if recompute and tokens.batch.training and hidden.requires_grad:
        # The reentrant kind redoes the whole part at one point, so all ranks' collectives stay in step.
        return checkpoint(part, hidden, tokens, use_reentrant=True, preserve_rng_state=False)
    return part(hidden, tokens)


class LanguageModel(nn.Module):
    """A MoE or dense decoder. Building it allocates only replicated weights; a `Job` gives each rank its other units.

    Args:
        sizes: The architecture.
        routing: The routers' losses, bias and jitter.
        policy: Places the experts. The default has 2 copies and 1 spare.
        dtype: The type of the weights.
        seed: Of the routers' weights and noise.
        recompute: True has backward recompute each block's activations, and "attention" or "mlp" only that part's.
        expert_linear: The experts' grouped matrix product.
    """

    def __init__(
        self,
        sizes: Architecture,
        routing: Routing | None = None,
        policy: ExpertPolicy | None = None,
        *,
        dtype: torch.dtype = torch.float32,
        seed: int = 0,
        recompute: Recompute = False,
        expert_linear: GroupedLinear = grouped_linear,
    ) -> None:
        super().__init__()
        if isinstance(recompute, str) and recompute not in ("attention", "mlp"):
            raise InputError(f'recompute is {recompute!r}; it must be a bool, "attention" or "mlp"')
        self.recompute, self._sizes, self._dtype = recompute, sizes, dtype
        hidden, std = sizes.hidden_size, sizes.initializer_range
        routing, policy = routing or Routing(), policy or ExpertPolicy(copies=2, spare=1)
        moe_layers = set(sizes.moe_layers)
        self.embedding = Vocabulary(sizes.vocab_size, hidden, dtype=dtype, init_std=std, padding_id=sizes.pad_token_id)
        self.layers = nn.ModuleList()
        for layer in range(sizes.num_hidden_layers):
            mlp: GatedMLP | MoELayer
            if layer in moe_layers:
                mlp = parts.mixture(sizes, routing, policy, dtype, (seed, "router", layer), expert_linear)
            else:
                mlp = parts.dense(sizes, sizes.intermediate_size, dtype)
            self.layers.append(Block(sizes, layer, mlp, dtype, recompute))
        self.norm = RMSNorm(hidden, sizes.rms_norm_eps, dtype)
        tied = sizes.tie_word_embeddings
        self.head = self.embedding if tied else Vocabulary(sizes.vocab_size, hidden, dtype=dtype, init_std=std)

    def pipeline(self, seq_len: int) -> Pipeline:
        """Its layers, for `Job(pipeline=...)`: the embedding, the blocks, and the output layer with its norm.

        Args:
            seq_len: The tokens of each sample.
        """
        layers = [self.embedding, *self.layers, nn.ModuleList([self.norm, self.head])]
        return Pipeline(layers, seq_len, self._sizes.hidden_size, self._dtype, layer_costs(self._sizes, seq_len))

    def forward(
        self,
        ids: Tensor,
        batch: MicroBatch,
        documents: Ints | Tensor | None = None,
        layers: range | None = None,
        hidden: Any = None,
    ) -> Tensor:
        """[samples, seq_len + 1] -> [my tokens]: the cross-entropy of each next token.

        `documents` is as for `MicroBatch.tokens`, and describes `ids[:, :-1]`. With `layers` and `hidden`, as in
        `Step.run_pipeline`, it runs only those, and returns their hidden state unless they include the last. Only the
        first and the last layer read more of `ids` than its shape.
        """
        tokens = batch.tokens(ids.shape[1] - 1, documents)
        whole = bool(self.recompute) and not isinstance(self.recompute, str)
        output_layer = len(self.layers) + 1
        for layer in range(output_layer + 1) if layers is None else layers:
            if layer == 0:
                hidden = self.embedding.embed(ids[:, :-1], tokens)
            elif layer < output_layer:
                hidden = _run(self.layers[layer - 1], hidden, tokens, whole)
            else:
                return self.head.cross_entropy(self.norm(hidden), ids[:, 1:], tokens)
        return hidden
