"""Hugging Face models under AutoEP: DeepSpeed finds and repacks the MoE blocks, and we run their experts."""

from typing import Any

import torch
from deepspeed.module_inject.auto_ep import AutoEP
from deepspeed.module_inject.auto_ep_config import validate_autoep_config
from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer, ReplacementSourceMap
from deepspeed.moe.ep_experts import GroupedExperts, apply_expert_activation
from torch import Tensor, nn

from moe.integrations.deepspeed.experts import AdoptedExperts
from moe.integrations.deepspeed.layers import RoundTrip
from moe.integrations.deepspeed.own_names import describe_block
from moe.layers.grouped import grouped_linear
from moe.placement import ExpertPolicy
from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints


def repack(model: nn.Module, config: Any, rank: int, world: int) -> ReplacementSourceMap:
    """Stock AutoEP's replacement, without its process groups. If the counts do not divide, it keeps all experts."""
    if config is None or not config.enabled:
        return ReplacementSourceMap()
    try:
        validate_autoep_config(config, config.autoep_size, 1, 1, 1)
        finder = AutoEP(model, config)
        specs = finder.ep_parser()
        even = world % config.autoep_size == 0 and all(spec.num_experts % config.autoep_size == 0 for spec in specs)
        size = config.autoep_size if even else 1
        described = [describe_block(model, spec) for spec in specs]
        sources = finder.replace_moe_layers(specs, size, rank % size, collect_sources=True)
        for spec, own_names in zip(specs, described, strict=True):
            vars(model.get_submodule(spec.moe_module_name)).update(own_names=own_names)
    except ValueError as error:
        raise InputError(f"expert_parallel: {error}") from None
    return sources


class GatedExperts(AdoptedExperts):
    """AutoEP's three matrices, each run as one grouped product."""

    def __init__(self, count: int, policy: ExpertPolicy, built: GroupedExperts) -> None:
        weights = {name: getattr(built, name) for name in ("w1", "w2", "w3")}
        with torch.enable_grad():
            super().__init__(count, policy, {name: weight.unbind() for name, weight in weights.items()})
        self.originals = {name: [weight] for name, weight in weights.items()}
        self._activation = (built.activation, built.activation_alpha, built.activation_limit)

    def forward(self, rows: Tensor, sizes: Ints) -> Tensor:
        gate, up = (grouped_linear(rows, self[name], sizes) for name in ("w1", "w3"))
        hidden = apply_expert_activation(gate, up, *self._activation, fused=False)
        return grouped_linear(hidden, self["w2"], sizes).to(rows.dtype)

    def stock_keys(self, expert: int | str) -> dict[str, str]:
        return {f"{self.name}.{name}.{expert}": name for name in self.tensors}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        if any(key.startswith(prefix) for key in state_dict):
            raise InputError(
                f"load_state_dict is not supported for {self.name} after initialize, as experts may move between "
                "ranks; load the weights before it, or use engine.save_checkpoint and load_checkpoint"
            )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in self.tensors.items():
            destination |= {f"{prefix}{name}.{e}": tensor.parameter.detach()[row] for row, e in enumerate(self.ids)}


class RoutedBlock(AutoEPMoELayer):
    """An `AutoEPMoELayer` becomes this in place, since transformers' output recorders refer to its parts."""

    experts: GatedExperts
    round_trip: RoundTrip

    def _forward(self, hidden_states: Tensor) -> Any:
        width = hidden_states.shape[-1]
        tokens = hidden_states.reshape(-1, width)
        weights, choices, counts = self.router(tokens, self.expert_bias)
        self.tokens_per_expert.add_(counts.detach())
        if self.score_apply == "pre":
            scaled = (tokens[:, None] * weights[..., None]).to(tokens.dtype).view(-1, width)
            choices = choices.reshape(-1, 1)
            output = self.round_trip(self.experts, scaled, choices, scaled.new_ones(choices.shape))
            output = output.view(len(tokens), -1, width).sum(dim=1)
        else:
            output = self.round_trip(self.experts, tokens, choices, weights)
        return self._finalize_output(output.view_as(hidden_states), tokens, hidden_states, width)


def adopt_blocks(model: nn.Module, policy: ExpertPolicy, round_trip: RoundTrip) -> None:
    for block in [module for module in model.modules() if isinstance(module, AutoEPMoELayer)]:
        block.__class__ = RoutedBlock
        block.experts, block.round_trip = GatedExperts(block.num_experts, policy, block.experts), round_trip
