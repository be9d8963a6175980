"""The reference for the Megatron tests: Megatron's own `GPTModel`, with none of this project's layers."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("megatron.core")

from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import get_updated_expert_bias

from nonuniform.state.seeded import keyed_generator

SEQ_LEN, VOCAB = 10, 101
# On 3 ranks nothing divides evenly: 8 heads in 2 groups, 20 columns, 7 or 8 experts, 101 words, 50 tokens.
SIZES = {
    "num_layers": 2,
    "hidden_size": 16,
    "num_attention_heads": 8,
    "num_query_groups": 2,
    "kv_channels": 8,
    "ffn_hidden_size": 20,
    "num_moe_experts": 7,
    "moe_ffn_hidden_size": 12,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "use_cpu_initialization": True,
    "moe_token_dispatcher_type": "allgather",
}
LLAMA = {"normalization": "RMSNorm", "gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}
LOSSES = {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.3, "moe_z_loss_coeff": 0.05}
GROUPS = {"num_moe_experts": 8, "moe_router_topk": 3, "moe_router_num_groups": 4, "moe_router_group_topk": 2}
SIGMOID = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
ROPE = {"position_embedding_type": "rope"}
MODELS = {
    "Megatron's defaults": ({"moe_layer_freq": 2}, {}),
    "Mixtral": (LLAMA | LOSSES, ROPE | {"rotary_base": 500}),
    "Qwen": (
        LLAMA
        | LOSSES
        | {"qk_layernorm": True, "add_qkv_bias": True, "moe_router_pre_softmax": True, "moe_layer_freq": [0, 1]}
        | {"moe_shared_expert_intermediate_size": 7, "moe_shared_expert_gate": True},
        ROPE | {"share_embeddings_and_output_weights": True},
    ),
    "DeepSeek's router": (
        LLAMA
        | LOSSES
        | GROUPS
        | SIGMOID
        | {"moe_router_topk": 4, "moe_router_group_topk": 2, "moe_router_topk_scaling_factor": 2.5}
        | {"moe_shared_expert_intermediate_size": 5, "moe_router_dtype": "fp64", "moe_layer_freq": [0, 1]},
        ROPE | {"rotary_percent": 0.5},
    ),
    "groups before the softmax": (
        LLAMA | LOSSES | GROUPS | {"num_moe_experts": 16, "moe_router_topk": 4, "rotary_interleaved": True},
        ROPE,
    ),
    "groups after the softmax": (
        LLAMA | GROUPS | {"moe_router_pre_softmax": True, "moe_router_topk_scaling_factor": 1.5, "softmax_scale": 0.2},
        {"position_embedding_type": "none"},
    ),
    "GeGLU with biases, one sigmoid choice": (
        SIGMOID | {"gated_linear_unit": True, "moe_router_topk": 1, "moe_layer_freq": [1, 0]},
        ROPE,
    ),
    "no experts": (LLAMA | {"num_moe_experts": None, "moe_ffn_hidden_size": None}, ROPE),
}


def described(name, **changes):
    """A stock config, and the other arguments of its model."""
    options, arguments = MODELS[name]
    return TransformerConfig(**SIZES | options | changes), {
        "vocab_size": VOCAB,
        "max_sequence_length": SEQ_LEN,
    } | arguments


def block_spec(config):
    return get_gpt_decoder_block_spec(
        config, use_transformer_engine=False, normalization=config.normalization, pp_rank=0
    )


def stock_model(config, arguments, spec=None):
    """With every weight random, so that no norm or bias can be misplaced unseen. Call it inside `stock_on_cpu`."""
    model, random = GPTModel(config, spec or block_spec(config), **arguments), torch.Generator().manual_seed(0)
    for name, tensor in weights_of(model).items():
        tensor.normal_(float("layernorm.weight" in name), 0.2, generator=random)
    for name, module in model.named_modules():
        if "local_experts" in name and name.endswith("linear_fc2"):
            # Megatron adds an expert's bias in place to a view, which autograd refuses. A copy changes no value.
            module.register_forward_hook(lambda _, __, result: (result[0].clone(), result[1]))
    return model


def weights_of(model):
    return {name: tensor for name, tensor in model.state_dict().items() if isinstance(tensor, torch.Tensor)}


def stock_logits(model, ids):
    """[samples, seq_len] -> [samples * seq_len, vocab]"""
    length = ids.shape[1]
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return model(ids, torch.arange(length).expand_as(ids), future).flatten(0, 1)


def stock_loss(model, samples):
    """Of [samples, seq_len + 1]. Megatron adds its router losses in backward."""
    return F.cross_entropy(stock_logits(model, samples[:, :-1]), samples[:, 1:].flatten())


def update_expert_bias(model):
    for router in (module for module in model.modules() if getattr(module, "expert_bias", None) is not None):
        rate = model.config.moe_router_bias_update_rate
        router.expert_bias.copy_(get_updated_expert_bias(router.local_tokens_per_expert, router.expert_bias, rate))
        router.local_tokens_per_expert.zero_()


@contextmanager
def our_masks(config, samples):
    """Stock Megatron drops where it always does and at its own rates, but by the values that the job draws."""
    places = [("embedding",)]
    places += [(layer, place) for layer in range(config.num_layers) for place in ("heads", "attention", "mlp")]

    def draw(*key, shape):
        drawn = [torch.from_numpy(keyed_generator(0, "dropout", *key, sample).random(shape)) for sample in samples]
        return torch.stack(drawn)

    def dropout(values, p, training, inplace=False):
        place = places.pop(0)
        if not training:
            return values
        if place[-1] == "heads":  # [samples, heads, queries, keys]
            drawn = torch.stack([draw(*place, head, shape=values.shape[2:]) for head in range(values.shape[1])], 1)
        else:  # [seq_len, samples, hidden]
            drawn = draw(*place, shape=(SEQ_LEN, config.hidden_size)).transpose(0, 1)
        return values * (drawn >= p) / (1 - p)

    with patch.object(F, "dropout", dropout):
        yield
    assert not places
