"""Which fields of a `TransformerConfig` are followed. One that is not listed here must be at its default."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from moe.architecture import Routing
from moe.integrations.megatron.versions import TransformerConfig
from nonuniform.errors import InputError
from nonuniform.state.sharded import Init

FOLLOWED = """
    num_layers hidden_size num_attention_heads num_query_groups kv_channels ffn_hidden_size
    normalization layernorm_epsilon qk_layernorm softmax_scale rotary_interleaved
    activation_func bias_activation_fusion gated_linear_unit add_bias_linear add_qkv_bias
    hidden_dropout attention_dropout
    params_dtype bf16 init_method init_method_std output_layer_init_method
    embedding_init_method embedding_init_method_std
    num_moe_experts moe_ffn_hidden_size moe_layer_freq moe_shared_expert_intermediate_size moe_shared_expert_gate
    moe_router_topk moe_router_score_function moe_router_pre_softmax moe_router_topk_scaling_factor
    moe_router_num_groups moe_router_group_topk moe_router_enable_expert_bias moe_router_bias_update_rate
    moe_router_dtype moe_router_load_balancing_type moe_aux_loss_coeff moe_z_loss_coeff moe_input_jitter_eps
    moe_expert_capacity_factor moe_token_drop_policy
""".split()  # noqa: SIM905

RECOMPUTATION = ["recompute_granularity", "recompute_method", "recompute_num_layers"]
"""Followed by our layers, and kept from Megatron's, whose recomputation needs its CUDA random state."""

LAYOUT = ["tensor_model_parallel_size", "expert_model_parallel_size"]

WARNED_OF = ["calculate_per_token_loss", "deterministic_mode"]
"""Accepted at any value, with a warning where the result is then not Megatron's."""

SAME_RESULT = """
    sequence_parallel expert_tensor_parallel_size tensor_parallel_num_weight_shards
    expert_tensor_parallel_num_weight_shards tensor_parallel_num_sequence_shards
    use_cpu_initialization perform_initialization init_model_with_meta_device pipeline_dtype autocast_dtype
    transformer_impl attention_backend attention_softmax_in_fp32 apply_query_key_layer_scaling
    variable_seq_lengths deallocate_pipeline_outputs
    batch_p2p_comm overlap_p2p_comm tp_comm_overlap async_tensor_model_parallel_allreduce
    gradient_accumulation_fusion bias_dropout_fusion masked_softmax_fusion apply_rope_fusion
    cross_entropy_loss_fusion cross_entropy_fusion_impl persist_layer_norm memory_efficient_layer_norm
    recompute_modules distribute_saved_activations moe_layer_recompute
    moe_grouped_gemm moe_use_legacy_grouped_gemm moe_permute_fusion moe_router_fusion moe_router_aux_loss_fusion
    moe_token_dispatcher_type moe_enable_deepep moe_flex_dispatcher_backend moe_shared_expert_overlap
    moe_router_topk_limited_devices moe_pad_expert_input_to_capacity
""".split()  # noqa: SIM905
"""These choose among Megatron's kernels and schedules, which our layers replace.

`moe_router_topk_limited_devices` is an old name, from which Megatron sets fields that are followed.
"""

_MENDS = {
    "fp8": "for FP8 experts, pass expert_backend='transformer_engine_fp8'",
    "fp16": "use bf16",
    "pipeline_model_parallel_size": "there are no pipeline stages; use parallel.tp and parallel.ep",
}


def supported_part(config: TransformerConfig) -> TransformerConfig:
    """A copy with only the fields that are followed. Raises an `InputError` if the rest would change the result."""
    with warnings.catch_warnings(action="ignore"):  # The caller has had them.
        plain = TransformerConfig(**{name: getattr(config, name) for name in FOLLOWED})
    known, defaults = {*FOLLOWED, *RECOMPUTATION, *LAYOUT, *WARNED_OF, *SAME_RESULT}, vars(plain)
    problems = [
        f"{name}={value!r:.60}: {_MENDS.get(name, _leave(name, defaults))}"
        for name, value in vars(config).items()
        if name not in known and not name.startswith("_") and (name not in defaults or value != defaults[name])
    ]
    if problems := [*problems, *_unsupported_values(config)]:
        raise InputError("this TransformerConfig is not supported:" + "".join(f"\n  - {p}" for p in problems))
    if stated := [name for name in LAYOUT if getattr(config, name) != 1]:
        warnings.warn(f"the job's parallel section sets the layout, not {' or '.join(stated)}", stacklevel=4)
    if config.deterministic_mode:
        warnings.warn("deterministic_mode is set, but two runs of a job agree only up to rounding", stacklevel=4)
    if config.bf16:
        plain.params_dtype = torch.bfloat16
    return plain


def balance_losses(config: TransformerConfig) -> dict[str, float]:
    """The coefficient of each kind of balancing that the config names."""
    kinds, coefficients = config.moe_router_load_balancing_type, config.moe_aux_loss_coeff
    return dict(zip(kinds, coefficients, strict=True)) if isinstance(kinds, list) else {kinds: coefficients}


def routing_of(config: TransformerConfig) -> Routing:
    """Megatron sums its router losses over the layers, so the router must not average them."""
    return Routing(
        aux_loss_coef=balance_losses(config).get("seq_aux_loss", 0.0),
        z_loss_coef=config.moe_z_loss_coeff or 0.0,
        bias_update_rate=config.moe_router_bias_update_rate if config.moe_router_enable_expert_bias else 0.0,
        jitter=config.moe_input_jitter_eps or 0.0,
    )


def has_experts(config: TransformerConfig, layer: int) -> bool:
    pattern = config.moe_layer_freq
    return bool(config.num_moe_experts and (layer % pattern == 0 if isinstance(pattern, int) else pattern[layer]))


def is_recomputed(config: TransformerConfig, layer: int) -> bool:
    whole = config.recompute_granularity == "full"
    return whole and (config.recompute_method != "block" or layer < config.recompute_num_layers)


def init_of(method: Callable[..., Any]) -> Init:
    assert isinstance(method, partial)
    return Init(method.keywords.get("std", 1.0), method.keywords.get("mean", 0.0))


def _leave(name: str, defaults: dict[str, Any]) -> str:
    return f"leave it at {defaults[name]!r}" if name in defaults else "a plain TransformerConfig has no such field"


def _unsupported_values(config: TransformerConfig) -> Iterator[str]:
    allowed: dict[str, tuple[Any, ...]] = {
        "normalization": ("RMSNorm", "LayerNorm"),
        "params_dtype": (torch.float32, torch.bfloat16, torch.float64),
        "moe_router_score_function": ("softmax", "sigmoid"),
        "moe_token_drop_policy": ("probs", "position"),
    }
    for name, values in allowed.items():
        if getattr(config, name) not in values:
            yield f"{name}={getattr(config, name)!r}: set it to {' or '.join(map(repr, values))}"
    for name in ("hidden_dropout", "attention_dropout"):
        if not 0 <= getattr(config, name) < 1:
            yield f"{name}={getattr(config, name)!r}: give a rate from 0 to below 1"
    for name in ("init_method", "output_layer_init_method", "embedding_init_method"):
        if not isinstance(method := getattr(config, name), partial) or method.func is not torch.nn.init.normal_:
            yield f"{name}: no rank has a whole weight to give it; use init_method_normal, or load weights"
    if min(config.num_layers, config.hidden_size) < 1 or config.num_attention_heads % config.num_query_groups:
        yield "num_layers and hidden_size must be positive, and num_query_groups must divide num_attention_heads"
    if config.num_moe_experts:
        yield from _unsupported_routing(config)


def _unsupported_routing(config: TransformerConfig) -> Iterator[str]:
    for kind, coefficient in balance_losses(config).items():
        if kind not in ("seq_aux_loss", "aux_loss", "none") and (coefficient or kind != "global_aux_loss"):
            yield f"moe_router_load_balancing_type={kind!r}: use 'seq_aux_loss', 'aux_loss' or 'none'"
    if config.moe_pad_expert_input_to_capacity and config.moe_router_enable_expert_bias:
        yield (
            "moe_pad_expert_input_to_capacity=True: Megatron counts the padding as load for the expert bias, and here "
            "nothing is padded; unset it or moe_router_enable_expert_bias"
        )
    pattern, experts, k = config.moe_layer_freq, config.num_moe_experts, config.moe_router_topk
    if pattern < 1 if isinstance(pattern, int) else len(pattern) != config.num_layers or not {*pattern} <= {0, 1}:
        yield f"moe_layer_freq={pattern!r}: give a positive number, or a 0 or 1 for each layer"
    if not 1 <= k <= experts:
        yield f"moe_router_topk={k}: choose from 1 to num_moe_experts ({experts})"
    if (kept := config.moe_router_group_topk) and not kept <= k <= kept * experts // config.moe_router_num_groups:
        yield f"moe_router_group_topk={kept}: use at most moe_router_topk ({k}) groups, holding {k} experts or more"
