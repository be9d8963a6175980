"""A decoder layer's attention and MLP, as an `Architecture` and its family describe them."""

import torch
from torch import nn

from moe.architecture import Architecture, RopeScaling, Routing
from moe.layers.experts import Experts
from moe.layers.grouped import GroupedLinear
from moe.layers.mixture import MoELayer
from moe.layers.router import Groups, Router
from moe.layers.shared import SelfGated
from moe.placement import ExpertPolicy
from nonuniform.layers import Attention, GatedMLP, LatentAttention, LinearScaling, Llama3Scaling, YarnScaling
from nonuniform.layers.rotary_scaling import RotaryScaling
from nonuniform.layers.swiglu import Clamp

_SCALINGS: dict[str, type[RotaryScaling]] = {"linear": LinearScaling, "llama3": Llama3Scaling, "yarn": YarnScaling}
_LATENT_EPS = 1e-6  # In `transformers`, the latents' norms do not follow `rms_norm_eps`.


def attention(sizes: Architecture, layer: int, dtype: torch.dtype) -> Attention | LatentAttention:
    family, latent = sizes.family, sizes.latent
    if family.latent_attention:
        return LatentAttention(
            sizes.hidden_size,
            sizes.num_attention_heads,
            query_rank=latent.query_rank,
            kv_rank=latent.kv_rank,
            plain_dim=latent.plain,
            rotary_dim=latent.rotated,
            value_dim=latent.value,
            dtype=dtype,
            rope_theta=sizes.rope_theta,
            rope_scaling=_rotary_scaling(sizes.rope_scaling),
            interleaved=sizes.rope_interleave,
            sliding_window=sizes.window(layer),
            bias=sizes.attention_bias,
            eps=_LATENT_EPS,
            init_std=sizes.initializer_range,
        )
    return Attention(
        sizes.hidden_size,
        sizes.num_attention_heads,
        sizes.kv_heads,
        sizes.head_size,
        dtype=dtype,
        rope_theta=sizes.rope_theta,
        rope_scaling=_rotary_scaling(sizes.rope_scaling),
        sliding_window=sizes.window(layer),
        qk_norm=family.qk_norm,
        qkv_bias=sizes.attention_bias,
        output_bias=sizes.attention_bias and family.output_bias,
        sinks=family.sinks,
        eps=sizes.rms_norm_eps,
        clip=sizes.clip_qkv,
        init_std=sizes.initializer_range,
    )


def dense(sizes: Architecture, width: int, dtype: torch.dtype) -> GatedMLP:
    return GatedMLP(sizes.hidden_size, width, dtype=dtype, init_std=sizes.initializer_range)


def mixture(
    sizes: Architecture,
    routing: Routing,
    policy: ExpertPolicy,
    dtype: torch.dtype,
    key: tuple[int | str, ...],
    linear: GroupedLinear,
) -> MoELayer:
    """`key` seeds the router and the shared expert's gate."""
    family, hidden, std = sizes.family, sizes.hidden_size, sizes.initializer_range
    router = Router(
        hidden,
        sizes.num_experts,
        sizes.num_experts_per_tok,
        routing,
        normalise=sizes.normalises,
        dtype=dtype,
        key=key,
        layers=len(sizes.moe_layers),
        init_std=std,
        sigmoid=family.scoring == "sigmoid",
        scale=sizes.routed_scaling_factor,
        groups=Groups(sizes.n_group, sizes.topk_group) if sizes.topk_group < sizes.n_group else None,
        logit_bias=family.expert_bias,
    )
    experts = Experts(
        sizes.num_experts,
        hidden,
        sizes.moe_intermediate_size,
        policy,
        dtype=dtype,
        init_std=std,
        on_counts=router.update_bias,
        linear=linear,
        bias=family.expert_bias,
        clamp=Clamp(sizes.swiglu_limit, sizes.swiglu_alpha) if sizes.swiglu_limit and sizes.swiglu_alpha else None,
    )
    return MoELayer(router, experts, _shared_expert(sizes, dtype, key))


def _shared_expert(sizes: Architecture, dtype: torch.dtype, key: tuple[int | str, ...]) -> nn.Module | None:
    if not sizes.shared_expert_intermediate_size:
        return None
    mlp = dense(sizes, sizes.shared_expert_intermediate_size, dtype)
    if sizes.family.shared_expert == "gated":
        return SelfGated(mlp, sizes.hidden_size, key=key, init_std=sizes.initializer_range)
    return mlp


def _rotary_scaling(scaling: RopeScaling | None) -> RotaryScaling | None:
    if scaling is None:
        return None
    arguments = scaling.in_use()
    return _SCALINGS[arguments.pop("rope_type")](**arguments)
