"""A training config as Megatron's arguments, and as the model that the trainer drives."""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe.integrations.megatron.limits import check_limits
from moe.integrations.megatron.model import NonuniformGPTModel
from moe.integrations.megatron.options import routing_of
from moe.integrations.megatron.section import Megatron
from moe.integrations.megatron.versions import TransformerConfig
from moe.integrations.megatron.weights import stock_state_dict
from moe.integrations.saved import find_checkpoint
from moe.integrations.transformer_engine import ExpertBackend
from moe.layers.router import Router
from moe.placement import ExpertPolicy
from moe.training.config import Config
from moe.training.setup import MEGATRON, NATIVE, Setup
from nonuniform.comm.tokens import MicroBatch
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints


class StockModel(NamedTuple):
    """`GPTModel(config, spec, **arguments).load_state_dict(weights)`"""

    config: TransformerConfig
    arguments: dict[str, Any]
    weights: dict[str, Tensor]


def load_run(run_dir: str | os.PathLike[str]) -> StockModel:
    """The newest checkpoint of a run, as a config, arguments and weights for stock Megatron.

    Args:
        run_dir: The output of the Megatron script, or of `nonuniform train`, or one of its checkpoints.
    """
    setup = Setup.saved_in(*find_checkpoint(Path(run_dir))[:2])
    if setup.recipe not in (NATIVE, MEGATRON):
        raise InputError(f"{run_dir} was trained by {setup.recipe}; use stock_state_dict with its model")
    check_limits(config := setup.config)
    weights = stock_state_dict(model_for_weights(config), run_dir)
    return StockModel(transformer_config(config), model_arguments(config), weights)


class TrainedModel(nn.Module):
    """The `GPTModel` under the tensor names of `LanguageModel`.

    Seeds, Hugging Face folders and checkpoints go by name, so the two then start, train and export alike.
    """

    def __init__(self, config: Config, copies: int = 1, backend: ExpertBackend = "torch") -> None:
        super().__init__()
        gpt = NonuniformGPTModel(
            stock := transformer_config(config),
            **model_arguments(config),
            seed=config.train.seed,
            policy=ExpertPolicy(copies, config.parallel.spare_experts),
            # A `TransformerConfig` cannot ask for a softmax router's bias, or for the last step's shares.
            routing=routing_of(stock).model_copy(
                update=config.router.model_dump(include={"bias_update_rate", "aux_loss_scope"})
            ),
            expert_backend=backend,
        )
        gpt.warns_of_masked_labels = False  # The trainer masks the losses itself.
        for module in gpt.modules():
            if isinstance(module, Router):
                module.divides_by_count = False  # The config's coefficients mean the same as under `nonuniform train`.
        gpt.embedding.padding_id = config.model.pad_token_id
        self.embedding, self.positions = gpt.embedding, gpt.positions
        self.layers = nn.ModuleList(
            nn.ModuleDict(
                {
                    "attention_norm": layer.input_layernorm,
                    "attention": layer.self_attention.inner,
                    "mlp_norm": layer.pre_mlp_layernorm,
                    "mlp": layer.mlp.inner,
                }
            )
            for layer in gpt.decoder.layers
        )
        self.norm, self.head = gpt.decoder.final_layernorm, gpt.output_layer
        self.gpt = gpt  # Last, because a module is named by the first path that reaches it.

    def forward(self, ids: Tensor, batch: MicroBatch, documents: Ints | None = None) -> Tensor:
        """[samples, seq_len + 1] -> [my tokens]: the cross-entropy of each next token."""
        return self.gpt(ids[:, :-1], batch, labels=ids[:, 1:], documents=documents)


def model_for_weights(config: Config) -> TrainedModel:
    """For checking and converting weights, without the warnings that concern training."""
    with warnings.catch_warnings(action="ignore"):
        return TrainedModel(config)


def transformer_config(config: Config) -> TransformerConfig:
    model, router, section = config.model, config.router, config.megatron or Megatron()
    pattern = [int(layer in model.moe_layers) for layer in range(model.num_hidden_layers)]
    options = section.model_dump(exclude={"checkpoint", "position_embedding_type", "rotary_percent"})
    options["activation_func"] = getattr(F, section.activation_func)
    options["moe_router_enable_expert_bias"] |= (
        router.bias_update_rate > 0 and section.moe_router_score_function == "sigmoid"
    )
    options["add_qkv_bias"] |= model.attention_bias
    options["moe_shared_expert_gate"] |= model.family.shared_expert == "gated"
    if config.train.recompute:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    try:
        with warnings.catch_warnings(action="ignore"):  # Advice on fields that the user did not write.
            return TransformerConfig(
                num_layers=model.num_hidden_layers,
                hidden_size=model.hidden_size,
                num_attention_heads=model.num_attention_heads,
                num_query_groups=model.kv_heads,
                kv_channels=model.head_size,
                ffn_hidden_size=model.intermediate_size,
                layernorm_epsilon=model.rms_norm_eps,
                qk_layernorm=model.family.qk_norm == "head",
                params_dtype=getattr(torch, config.train.dtype),
                bf16=config.train.dtype == "bfloat16",
                use_cpu_initialization=True,
                moe_token_dispatcher_type="allgather",  # For `load_run`: the one that also runs on a CPU.
                init_method_std=model.initializer_range,
                output_layer_init_method=partial(nn.init.normal_, std=model.initializer_range),
                num_moe_experts=model.num_experts or None,
                moe_layer_freq=pattern,
                moe_ffn_hidden_size=model.moe_intermediate_size or None,
                moe_shared_expert_intermediate_size=model.shared_expert_intermediate_size or None,
                moe_router_topk=model.num_experts_per_tok,
                moe_router_pre_softmax=not model.normalises,
                # The config's losses are means over the layers, and Megatron's are sums.
                moe_aux_loss_coeff=router.aux_loss_coef / max(sum(pattern), 1),
                moe_z_loss_coeff=router.z_loss_coef / max(sum(pattern), 1) or None,
                moe_router_bias_update_rate=router.bias_update_rate,
                moe_input_jitter_eps=router.jitter or None,
                **options,
            )
    except (ValueError, AssertionError) as error:
        raise InputError(f"Megatron refuses the model and megatron sections: {error}") from None


def model_arguments(config: Config) -> dict[str, Any]:
    section = config.megatron or Megatron()
    return {
        "vocab_size": config.model.vocab_size,
        "max_sequence_length": config.data.seq_len,
        "position_embedding_type": section.position_embedding_type,
        "rotary_base": config.model.rope_theta,
        "rotary_percent": section.rotary_percent,
        "share_embeddings_and_output_weights": config.model.tie_word_embeddings,
    }
