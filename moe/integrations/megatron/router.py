"""Our router, choosing and weighing experts as Megatron's `TopKRouter` does.

The stock one cannot stay: its losses reduce over fixed groups, its noise follows the rank, and its counts
would outlive an aborted step.
"""

import torch
from torch import Tensor, nn

from moe.architecture import Routing
from moe.integrations.megatron.options import init_of
from moe.integrations.megatron.versions import TransformerConfig
from moe.layers.router import Choices, Router, precise_linear
from nonuniform.comm.tokens import TokenSlice
from nonuniform.state.seeded import keyed_generator

_TINY = 1e-20


class TopKRouter(Router):
    def __init__(self, config: TransformerConfig, routing: Routing, key: tuple[int | str, ...]) -> None:
        experts, top_k, dtype = config.num_moe_experts, config.moe_router_topk, config.params_dtype
        sigmoid, init = config.moe_router_score_function == "sigmoid", init_of(config.init_method)
        normalise = top_k > 1 if sigmoid else not config.moe_router_pre_softmax
        super().__init__(
            config.hidden_size, experts, top_k, routing, normalise=normalise, dtype=dtype, key=key, init_std=init.std
        )
        self.weight.data += init.mean
        self.sigmoid, self.scale = sigmoid, config.moe_router_topk_scaling_factor or 1.0
        self.groups, self.kept_groups = config.moe_router_num_groups, config.moe_router_group_topk
        self.precision = torch.promote_types(
            dtype, torch.float64 if config.moe_router_dtype == "fp64" else torch.float32
        )
        drawn = torch.from_numpy(keyed_generator(*key, "logit_bias").normal(init.mean, init.std, experts))
        self.logit_bias = nn.Parameter(drawn.to(dtype)) if config.add_bias_linear else None

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Choices:
        weight: Tensor = self.weight
        if self.precision == torch.float64:
            hidden, weight = hidden.double(), weight.double()
        logits = precise_linear(self._jittered(hidden, tokens), weight)
        if self.logit_bias is not None:
            logits = logits + self.logit_bias
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(1)
        experts = self._choose(logits.detach(), scores.detach())
        weights = scores.gather(1, experts)
        weights = _shares(weights) if self.normalise else weights
        return Choices(experts, weights * self.scale, logits, _shares(scores) if self.sigmoid else scores)

    def loss(self, choices: Choices, tokens: TokenSlice) -> Tensor:
        if self.routing.aux_loss_coef and (self.sigmoid or self.kept_groups):
            # Megatron balances the choices that would be made without the bias and the groups.
            choices = choices._replace(experts=choices.probabilities.topk(self.top_k, sorted=False).indices)
        return super().loss(choices, tokens)

    def _choose(self, logits: Tensor, scores: Tensor) -> Tensor:
        """Both [tokens, experts] -> [tokens, k]"""
        merits = scores + self.bias
        if self.kept_groups:
            # A group's merit is a sum, so here it matters whether the softmax comes before or after the choice.
            after = self.normalise and not self.sigmoid
            grouped = (logits if after else merits).unflatten(1, (self.groups, len(self.bias) // self.groups))
            kept = grouped.topk(self.top_k // self.kept_groups).values.sum(2).topk(self.kept_groups).indices
            penalty = grouped.new_full(grouped.shape[:2], -torch.inf).scatter_(1, kept, 0.0)
            merits = merits + penalty.repeat_interleave(grouped.shape[2], dim=1)
        return merits.topk(self.top_k, sorted=False).indices


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + _TINY)
