"""The memory of a rank of the trainer, from what its layers keep and from its schedule. See docs/memory.md."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from moe.architecture import Architecture, Recompute
from moe.models.cut import cut_model
from moe.models.decoder import LanguageModel
from moe.training.config import Layout
from moe.training.memory import Duty
from nonuniform import cpu
from nonuniform.layers.logits import KEPT_BYTES, LOGITS_AT_ONCE
from nonuniform.partition.layout import Floats, Scope
from nonuniform.partition.schedule import schedule
from nonuniform.state.model import NeedsOf, find_shards, unit_set
from nonuniform.state.sharded import Shard

_ROUNDS_TO_STEADY = 3
"""After so many passes for each stage, a pipeline holds no more activations."""


class _Activations(NamedTuple):
    """Bytes for one pass through a layer, or through a part of one."""

    kept: float
    """From forward until backward."""
    passing: float
    """Besides those, while its backward runs."""


class Footprint:
    """For one model, in any layout. Routers are taken to be even.

    Args:
        sizes: The architecture.
        seq_len: The tokens of a sample.
        model: The trainer's model of those sizes, on the meta device.
        needs: The number of the optimizer's moments, or what it keeps for each weight.
        gated: False for a study whose MLPs have two matrices.
        on_gpu: Whether the ranks compute on GPUs.
    """

    def __init__(
        self,
        sizes: Architecture,
        seq_len: int,
        model: LanguageModel,
        needs: int | NeedsOf = 2,
        gated: bool = True,
        on_gpu: bool = True,
    ) -> None:
        self._sizes, self._seq_len, self._model, self._needs = sizes, seq_len, model, needs
        self._matrices = 3 if gated else 2
        self._logits_at_once = LOGITS_AT_ONCE if on_gpu else cpu.LOGITS_AT_ONCE
        self._value = model.norm.weight.element_size()
        self._wide = max(self._value, 4)
        self._cuts: dict[int, list[range]] = {}

    def peak(self, parallel: Layout, recompute: Recompute, global_batch: int, micro_batch: int) -> float:
        """The most bytes on any rank of a healthy job, with all spare experts in use."""
        share = -(-global_batch // parallel.dp)
        passes = -(-share // micro_batch)
        stages = (range(stage, parallel.pp * parallel.interleave, parallel.pp) for stage in range(parallel.pp))
        duties = [Duty(chunks, passes, -(-share // passes)) for chunks in stages]
        tables = self._tables(parallel, recompute, duties[0])
        return max(
            self._state(parallel, tables, duty.chunks) + self._beyond_state(parallel, tables, duty) for duty in duties
        )

    def beyond_state(self, parallel: Layout, recompute: Recompute, duty: Duty) -> float:
        """A rank's peak less its weights, gradients and optimizer state, which are not all there at that moment."""
        if not (duty.chunks and duty.passes and duty.sequences):
            return 0.0
        return self._beyond_state(parallel, self._tables(parallel, recompute, duty), duty)

    def kept(self, parallel: Layout, recompute: Recompute, sequences: int) -> float:
        """What one pass keeps for backward, on a rank of each stage together."""
        return sum(layer.kept for layer in self._activations(parallel, recompute, Duty((), 1, sequences)))

    def _tables(self, parallel: Layout, recompute: Recompute, duty: Duty) -> "_Tables":
        kept, passing = np.array(self._activations(parallel, recompute, duty)).T
        held, owned = self._shares(parallel, duty.whole)
        weights, gradients, _ = np.einsum("lkb,k->bl", self._bytes, held)
        return _Tables(weights, gradients, np.einsum("lkb,k->bl", self._bytes, owned), kept, passing)

    def _state(self, parallel: Layout, tables: "_Tables", chunks: Sequence[int]) -> float:
        """As `Planner.memory` counts it."""
        layers = self._layers(parallel, chunks)
        if self._model.head is self._model.embedding and {0, len(tables.kept) - 1} <= set(layers):
            layers = layers[1:]
        weights, gradients, owned = tables.weights[layers], np.sort(tables.gradients[layers]), tables.owned[:, layers]
        if not parallel.fsdp:
            return float(weights.sum() + gradients.sum() + owned[2].sum())
        fetched = np.sort(weights)[-2:] if parallel.fsdp is True else weights
        return float(owned.sum() + fetched.sum() + gradients[-2:].sum() + gradients[-1])

    def _beyond_state(self, parallel: Layout, tables: "_Tables", duty: Duty) -> float:
        cut, layers = self._cut(parallel), self._layers(parallel, duty.chunks)
        by_chunk = np.add.reduceat(tables.kept, [run.start for run in cut])
        stages = np.arange(len(cut)) % parallel.pp
        stages[list(duty.chunks)] = stage = stages[duty.chunks[0]]
        passes = min(duty.passes, _ROUNDS_TO_STEADY * parallel.pp + duty.passes % parallel.pp)
        held = schedule(parallel.pp, parallel.interleave, passes).most_held(by_chunk, stages)[stage]

        # Backward frees each layer's activations as it passes.
        backward = layers[::-1] if len(duty.chunks) == 1 else layers
        freed = (tables.kept[backward].cumsum() - tables.kept[backward]) * (len(duty.chunks) == 1)
        profile = held - freed + tables.passing[backward]
        if parallel.fsdp:
            return float(profile.max())
        gradients = tables.gradients[backward]
        # At worst a bucket is a copy of its gradients, and the sum needs another.
        bucket = min(max(parallel.bucket_mb * 1e6, gradients.max() / 2), gradients.sum())
        # If their rows are scattered, adopted units' gradients are copied to be folded, and come back in other buffers.
        adopted = (1 - duty.whole) * gradients.sum()
        summing = 2 * (bucket + adopted) * (parallel.dp > 1)
        if held > (duty.passes - 0.5) * tables.kept[layers].sum():
            # All forwards come first, so the gradients are made only as the activations go.
            profile -= gradients.sum() - gradients.cumsum()
        # The update is published from buffers, before there are gradients.
        publishing = 2 * (tables.weights - tables.owned[0])[layers].sum() - gradients.sum()
        # The update works on copies of the owned rows: of the gradients, and of weights that have no master.
        owned_weights, owned_gradients, _ = tables.owned[:, layers].sum(axis=1)
        copied = owned_gradients + owned_weights * (self._value == self._wide)
        updating = copied * (parallel.shard_optimizer and parallel.dp > parallel.state_copies)
        return float(max(profile.max(), summing, publishing, updating))

    def _cut(self, parallel: Layout) -> list[range]:
        if (chunks := parallel.pp * parallel.interleave) not in self._cuts:
            self._cuts[chunks] = cut_model(self._sizes, self._seq_len, chunks)
        return self._cuts[chunks]

    def _layers(self, parallel: Layout, chunks: Sequence[int]) -> list[int]:
        return [layer for chunk in chunks for layer in self._cut(parallel)[chunk]]

    @cached_property
    def _bytes(self) -> Floats:
        """[layers, kinds, 3]: the weights, gradients and optimizer state of each of `_KINDS` in a layer."""
        shards = find_shards(self._model)
        by_member = {id(shard.tensors[""].parameter if "" in shard.tensors else shard): shard for shard in shards}
        layers: Sequence[nn.Module] = self._model.pipeline(self._seq_len).layers
        table = np.zeros((len(layers), len(_KINDS), 3))
        for row, layer in zip(table, layers, strict=True):
            for shard in filter(None, map(by_member.get, map(id, (*layer.modules(), *layer.parameters())))):
                units, kind = unit_set(shard, self._needs), _kind(shard)
                count = units.count * (self._matrices / 3 if kind in ("mlp", "experts") else 1)
                each = np.array([units.weight_bytes, units.gradient_bytes, units.state_bytes])
                row[_KINDS.index(kind)] += count * each
        return table

    def _shares(self, parallel: Layout, whole: float) -> tuple[Floats, Floats]:
        """Each [kinds]: the share of a set that a rank computes with, and the share whose state it owns."""
        sizes, ep, ranks = self._sizes, parallel.ep or parallel.tp, parallel.dp * parallel.tp
        attention, mlp, vocabulary = (max(_degree(parallel, part) * whole, 1) for part in _PARTS)
        # Where there are several EP groups, the others have the further copies.
        copies = (parallel.expert_copies or parallel.copies(hosts=parallel.dp)) if ep == ranks else 1
        experts = min(copies / (ep * whole) + parallel.spare_experts / max(sizes.num_experts, 1), 1)
        held = np.array([1, 1 / attention, 1 / min(attention, sizes.kv_heads), 1 / mlp, 1 / vocabulary, experts])
        if parallel.fsdp or parallel.shard_optimizer:
            return held, np.minimum(held, parallel.state_copies / ranks)
        return held, held

    def _activations(self, parallel: Layout, recompute: Recompute, duty: Duty) -> list[_Activations]:
        """For the embedding, each block and the output layer."""
        sizes, tokens = self._sizes, duty.sequences * self._seq_len
        own = tokens / (parallel.tp * duty.whole)
        degree, mlp_degree, vocabulary_degree = (_degree(parallel, part) for part in _PARTS)
        # Attention's groups take whole sequences, so the first may have more than an even share.
        gathered = own if duty.pooled else -(-duty.sequences * degree // parallel.tp) * self._seq_len
        own = max(own, gathered / max(degree * duty.whole, 1))
        norm = _Activations(own * sizes.hidden_size * self._value, 0)
        attention = self._attention(own, gathered, max(degree * duty.whole, 1))

        # A layer that is recomputed holds the loans of a whole stride, and otherwise all layers hold theirs.
        routed = own + duty.borrowed * self._seq_len * (duty.stride if recompute in (True, "mlp") else 1)
        rows = routed if (parallel.ep or parallel.tp) == parallel.tp else own

        def dense(width: int) -> _Activations:
            return self._mlp(rows * max(mlp_degree * duty.whole, 1), rows * width)

        def block(*mlp: _Activations) -> _Activations:
            parts = {"attention": _joined(norm, attention), "mlp": _joined(norm, *mlp)}
            if recompute is True:
                return _recomputed(_joined(*parts.values()), norm)
            return _joined(*(_recomputed(part, norm) if recompute == name else part for name, part in parts.items()))

        shared = [dense(width)] if (width := sizes.shared_expert_intermediate_size) else []
        blocks = {False: block(dense(sizes.intermediate_size)), True: block(self._experts(routed), *shared)}
        moe_layers, ranks = set(sizes.moe_layers), max(vocabulary_degree * duty.whole, 1)
        embedding, output = self._vocabulary(own * ranks, sizes.vocab_size / ranks)
        return [embedding, *(blocks[i in moe_layers] for i in range(sizes.num_hidden_layers)), _joined(norm, output)]

    def _attention(self, own: float, gathered: float, ranks: float) -> _Activations:
        sizes = self._sizes
        queries, hidden = sizes.num_attention_heads / ranks, sizes.hidden_size
        if sizes.family.latent_attention:
            latent = sizes.latent
            latents = (latent.query_rank or hidden) + latent.kv_rank + latent.rotated
            heads = 2 * queries * (latent.plain + latent.rotated + latent.value)
            kept = own * (hidden + latents) + gathered * (latents + heads)
        else:
            # The projection, the rotated queries and keys, and the output.
            heads = 3 * (queries + max(sizes.kv_heads / ranks, 1)) * sizes.head_size
            kept = gathered * (hidden + heads)
        return _Activations(kept * self._value, gathered * (2 * hidden + heads / 2) * self._value)

    def _mlp(self, rows: float, columns: float) -> _Activations:
        """`columns` counts the values in one product's output."""
        inputs, products = rows * self._sizes.hidden_size, (self._matrices - 1) * columns
        return _Activations((inputs + products) * self._value, (inputs + products + columns) * self._value)

    def _experts(self, own: float) -> _Activations:
        """The router keeps its input and scores, and the weighted sum each expert's output."""
        sizes = self._sizes
        rows = own * sizes.num_experts_per_tok
        kept, passing = self._mlp(rows, rows * sizes.moe_intermediate_size)
        routing = own * (sizes.hidden_size * self._value + 2 * sizes.num_experts * self._wide)
        return _Activations(kept + routing + rows * sizes.hidden_size * self._value, passing)

    def _vocabulary(self, tokens: float, rows: float) -> tuple[_Activations, _Activations]:
        """The embedding's, whose gradient autograd makes whole, and the output layer's."""
        hidden = self._sizes.hidden_size
        embedding = _Activations(0, (rows + 2 * tokens) * hidden * self._value)
        logits = min(tokens * rows * self._value, KEPT_BYTES)
        chunk = min(tokens * rows, self._logits_at_once) * (self._value + self._wide)
        return embedding, _Activations(tokens * hidden * self._value + logits, chunk + tokens * hidden * self._wide)


class _Tables(NamedTuple):
    """Bytes on one rank, for each layer of the model."""

    weights: Floats
    gradients: Floats
    """Of the units that it computes with."""
    owned: Floats
    """[3, layers]: the weights, gradients and optimizer state of what it owns."""
    kept: Floats
    passing: Floats


_PARTS = ("attention", "mlp", "vocabulary")
_KINDS = ("replicated", "attention", "key heads", "mlp", "vocabulary", "experts")


def _kind(shard: Shard) -> str:
    if shard.followed:
        return "key heads"
    if shard.part is not None:
        return shard.part.value
    return "experts" if shard.scope is Scope.GROUP else "replicated"


def _degree(parallel: Layout, part: str) -> int:
    return getattr(parallel.degrees, part) or parallel.tp


def _joined(*parts: _Activations) -> _Activations:
    """Of parts that run one after another. Backward has freed the later ones when it reaches an earlier one."""
    kept = np.cumsum([part.kept for part in parts])
    return _Activations(kept[-1], (kept + [part.passing for part in parts]).max() - kept[-1])


def _recomputed(part: _Activations, its_input: _Activations) -> _Activations:
    return _Activations(its_input.kept, part.kept + part.passing)


def footprint_of(sizes: Architecture, seq_len: int, dtype: str, gated: bool = True) -> Footprint:
    """For a study: on GPUs, with AdamW."""
    with torch.device("meta"):
        model = LanguageModel(sizes, dtype=getattr(torch, dtype))
    return Footprint(sizes, seq_len, model, gated=gated)
