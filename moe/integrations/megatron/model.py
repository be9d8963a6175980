"""A `GPTModel` whose spec puts nonuniform layers inside Megatron's own block and transformer layers."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe.architecture import Routing
from moe.integrations.megatron.attention import SelfAttention, norm
from moe.integrations.megatron.cautions import warn_of_routing
from moe.integrations.megatron.dropout import Dropout
from moe.integrations.megatron.feedforward import dense, mixture
from moe.integrations.megatron.options import has_experts, init_of, is_recomputed, routing_of, supported_part
from moe.integrations.megatron.router import TopKRouter
from moe.integrations.megatron.specs import expert_pattern
from moe.integrations.megatron.versions import (
    GPTModel,
    ModuleSpec,
    TransformerBlockSubmodules,
    TransformerConfig,
    TransformerLayer,
    TransformerLayerSubmodules,
    get_bias_dropout_add,
    lone_groups,
    quietly,
)
from moe.integrations.transformer_engine import ExpertBackend, check_backend, expert_linear
from moe.placement import ExpertPolicy
from nonuniform.comm.tokens import MicroBatch, TokenSlice
from nonuniform.errors import InputError
from nonuniform.layers import Vocabulary
from nonuniform.partition.layout import Ints

_MASKED_LABELS = (
    "some labels are masked, and calculate_per_token_loss is False. Megatron would then average each micro-batch by "
    "itself, but a job divides all losses by the step's count, as Megatron does with calculate_per_token_loss=True; "
    "set that, and leave the masked labels out of the count"
)


def _spec_may_come_second(init: Callable[..., None]) -> Callable[..., None]:
    """Accept `GPTModel`'s order of arguments too, in which the layer spec follows the config."""

    @wraps(init)
    def either(self: Any, *arguments: Any, **keywords: Any) -> None:
        if len(arguments) > 1 and isinstance(arguments[1], ModuleSpec | TransformerBlockSubmodules):
            config, spec, *rest = arguments
            init(self, config, *rest, transformer_layer_spec=spec, **keywords)
        else:
            init(self, *arguments, **keywords)

    return either


class NonuniformGPTModel(GPTModel):
    """A `GPTModel` whose layer spec is optional. A `Job` gives each rank its share of the weights.

    Args:
        config: As for `GPTModel`.
        vocab_size: As for `GPTModel`.
        max_sequence_length: As for `GPTModel`.
        transformer_layer_spec: A stock spec, which says which layers have experts. It may also follow `config`.
        position_embedding_type: As for `GPTModel`.
        rotary_base: As for `GPTModel`.
        rotary_percent: As for `GPTModel`.
        share_embeddings_and_output_weights: As for `GPTModel`.
        seed: Of the routers' weights and noise, and of dropout.
        policy: Places the experts.
        routing: Replaces the config's `seq_aux_loss` and z-loss (still summed over the layers), bias rate and jitter.
        expert_backend: The library that computes the experts' products.
        others: `GPTModel`'s other arguments, which are refused unless they have their defaults.
    """

    @_spec_may_come_second
    def __init__(
        self,
        config: TransformerConfig,
        vocab_size: int,
        max_sequence_length: int,
        *,
        transformer_layer_spec: ModuleSpec | TransformerBlockSubmodules | None = None,
        position_embedding_type: Literal["learned_absolute", "rope", "none"] = "learned_absolute",
        rotary_base: float = 10000,
        rotary_percent: float = 1.0,
        share_embeddings_and_output_weights: bool = False,
        seed: int = 0,
        policy: ExpertPolicy | None = None,
        routing: Routing | None = None,
        expert_backend: ExpertBackend = "torch",
        **others: Any,
    ) -> None:
        _refuse_arguments(others)
        stated, config = config, supported_part(config)
        if transformer_layer_spec is not None:
            config.moe_layer_freq = expert_pattern(transformer_layer_spec, config)
        rotated = _rotated_features(config, position_embedding_type, rotary_percent)
        widths = {"hidden_size": config.hidden_size, "moe_ffn_hidden_size": config.moe_ffn_hidden_size or 0}
        check_backend(expert_backend, str(config.params_dtype).removeprefix("torch."), widths)
        linear = expert_linear(expert_backend)

        def mlp(layer: int) -> nn.Module:
            if not has_experts(config, layer):
                return dense(config, config.ffn_hidden_size)
            router = TopKRouter(config, routing or routing_of(config), (seed, "router", layer))
            return mixture(config, router, policy or ExpertPolicy(copies=2, spare=1), linear)

        def dropout(rate: float, *place: int | str) -> Dropout:
            return Dropout(rate, (seed, "dropout", *place), config.hidden_size)

        def layer_spec(layer: int) -> ModuleSpec:
            of_heads = dropout(config.attention_dropout, layer, "heads")
            attention = partial(SelfAttention, config, rotary_base, rotated, of_heads)
            return _layer_spec(
                _sublayer_spec(attention, dropout(config.hidden_dropout, layer, "attention")),
                _sublayer_spec(partial(mlp, layer), dropout(config.hidden_dropout, layer, "mlp")),
                is_recomputed(stated, layer),
            )

        layers = [layer_spec(layer) for layer in range(config.num_layers)]
        with quietly():
            # Built as a middle stage: the spec does not reach the two ends, and Megatron would allocate them whole.
            super().__init__(
                config,
                TransformerBlockSubmodules(layer_specs=layers),
                vocab_size,
                max_sequence_length,
                pre_process=False,
                post_process=False,
                position_embedding_type="none",
                pg_collection=lone_groups(),
            )
        decoder = self._modules.pop("decoder")  # After a failure, weights stream in the order of the modules.
        decoder.pre_process, decoder.final_layernorm = True, norm(config, config.hidden_size, config.layernorm_epsilon)
        self.embedding = _table(config, vocab_size, config.embedding_init_method)
        learned = position_embedding_type == "learned_absolute"
        self.positions = _table(config, max_sequence_length, config.embedding_init_method) if learned else None
        self.embedding_dropout = dropout(config.hidden_dropout, "embedding")
        self.decoder = decoder
        tied = share_embeddings_and_output_weights
        self.output_layer = self.embedding if tied else _table(config, vocab_size, config.init_method)
        self.warns_of_masked_labels = not stated.calculate_per_token_loss
        warn_of_routing(config, stated.calculate_per_token_loss)

    def forward(
        self, input_ids: Tensor, batch: MicroBatch, labels: Tensor | None = None, documents: Ints | Tensor | None = None
    ) -> Tensor:
        """[samples, seq_len] -> the logits [my tokens, vocab_size] or, given `labels`, the losses [my tokens].

        This rank's tokens are `batch.tokens(seq_len).mine` of the flattened ids. A negative label has loss 0.
        `documents` is as for `MicroBatch.tokens`.
        """
        if not isinstance(batch, MicroBatch):
            raise InputError("call model(input_ids, batch, labels) with a step's micro-batch, and no positions or mask")
        tokens = batch.tokens(seq_len := input_ids.shape[1], documents)
        if labels is not None and tokens.mesh.tp.index == 0:
            self._warn_of_masks(labels)  # It waits for the device, so it comes before the pass is queued there.
        hidden = self.embedding.embed(input_ids, tokens)
        if self.positions is not None:
            if seq_len > self.max_sequence_length:
                raise InputError(
                    f"a sample has {seq_len} tokens; raise max_sequence_length ({self.max_sequence_length})"
                )
            positions = torch.arange(seq_len, device=input_ids.device).expand_as(input_ids)
            if tokens.documents is not None:
                positions = tokens.documents.positions
            hidden = hidden + self.positions.embed(positions, tokens)
        hidden = self.embedding_dropout(hidden, tokens)
        # Attention is always causal, which frees the mask's seat: it is what Megatron hands to every layer.
        hidden = super().forward(input_ids, None, attention_mask=tokens, decoder_input=hidden)
        if labels is None:
            return self.output_layer.logits(hidden, tokens)
        return self.output_layer.cross_entropy(hidden, labels, tokens)

    def sharded_state_dict(self, *_: Any, **__: Any) -> Any:
        raise InputError(
            "Megatron cannot save uneven shards; call job.save(folder), then stock_state_dict(model, folder)"
        )

    def _warn_of_masks(self, labels: Tensor) -> None:
        if self.warns_of_masked_labels and (labels < 0).any():
            self.warns_of_masked_labels = False
            warnings.warn(_MASKED_LABELS, stacklevel=1)


class _Layer(TransformerLayer):
    """Megatron's layer, which also tells its sublayers whose tokens these are."""

    def __init__(self, recompute: bool, **arguments: Any) -> None:
        super().__init__(**arguments, hidden_dropout=0.0)  # Its masks would follow the rank, so `_Sublayer` drops.
        self.recompute = recompute

    def forward(self, hidden_states: Tensor, attention_mask: TokenSlice, **_: Any) -> tuple[Tensor, None]:
        if self.recompute and torch.is_grad_enabled():
            # The reentrant kind redoes the whole layer at one point, so all ranks' collectives stay in step.
            return checkpoint(
                self._run, hidden_states, attention_mask, use_reentrant=True, preserve_rng_state=False
            ), None
        return self._run(hidden_states, attention_mask), None

    def _run(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        self.self_attention.tokens = self.mlp.tokens = tokens
        return super().forward(hidden)[0]


class _Sublayer(nn.Module):
    """One of our layers, as `TransformerLayer` builds and calls it. The keywords it passes vary by release."""

    tokens: TokenSlice

    def __init__(self, build: Callable[[], nn.Module], dropout: Dropout, **_: Any) -> None:
        super().__init__()
        self.inner = build()
        self.dropout = dropout

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        return self.dropout(self.inner(hidden, self.tokens), self.tokens), None


def _sublayer_spec(build: Callable[[], nn.Module], dropout: Dropout) -> ModuleSpec:
    return ModuleSpec(_Sublayer, {"build": build, "dropout": dropout})


def _layer_spec(attention: ModuleSpec, mlp: ModuleSpec, recompute: bool) -> ModuleSpec:
    submodules = TransformerLayerSubmodules(
        input_layernorm=_Norm,
        self_attention=attention,
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=_Norm,
        mlp=mlp,
        mlp_bda=get_bias_dropout_add,
    )
    return ModuleSpec(_Layer, {"recompute": recompute}, submodules)


class _Norm:
    """A spec calls a class, but takes a function to be the module itself."""

    def __new__(cls, **arguments: Any) -> Any:
        return norm(**arguments)


def _table(config: TransformerConfig, size: int, init_method: Callable[..., Any]) -> Vocabulary:
    table = Vocabulary(size, config.hidden_size, dtype=config.params_dtype)
    table.rows.tensors["weight"].init = init_of(init_method)
    return table


def _rotated_features(config: TransformerConfig, kind: str, percent: float) -> int:
    if kind not in ("learned_absolute", "rope", "none"):
        raise InputError(f"position_embedding_type={kind!r} is not supported; use 'rope', 'learned_absolute' or 'none'")
    rotated = int(config.kv_channels * min(percent, 1.0)) if kind == "rope" else 0
    if rotated % 2 or rotated < 0:
        raise InputError(f"rotary_percent of kv_channels is {rotated} features; make it an even number")
    return rotated


def _refuse_arguments(arguments: dict[str, Any]) -> None:
    defaults = {name: parameter.default for name, parameter in inspect.signature(GPTModel).parameters.items()}
    # Logits always come whole, for this rank's tokens.
    given = {name: value for name, value in arguments.items() if name != "parallel_output"}
    if refused := [name for name, value in given.items() if name not in defaults or value != defaults[name]]:
        raise InputError(f"NonuniformGPTModel does not support {', '.join(refused)}; leave that out")
