"""Our router, choosing and weighing experts as Megatron's `TopKRouter` does.

The stock one cannot stay: its losses reduce over fixed groups, its noise follows the rank, and its counts
would outlive an aborted step.
"""

import torch
from torch import Tensor, nn

from moe.architecture import Routing
from moe.integrations.megatron.options import balance_losses, init_of
from moe.integrations.megatron.versions import TransformerConfig, apply_router_token_dropping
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
        self.pass_loss_coef = balance_losses(config).get("aux_loss", 0.0)
        """Of Megatron's `aux_loss`, which balances a whole pass where `seq_aux_loss` balances each sequence."""
        self.capacity_factor, self.drop_policy = config.moe_expert_capacity_factor, config.moe_token_drop_policy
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
        weights = weights * self.scale
        dropped = None if self.capacity_factor is None else self._beyond_capacity(experts, weights.detach(), tokens)
        return Choices(experts, weights, logits, _shares(scores) if self.sigmoid else scores, dropped)

    def loss(self, choices: Choices, tokens: TokenSlice) -> Tensor:
        if not self.training:
            return choices.logits.new_zeros(())
        if (self.routing.aux_loss_coef or self.pass_loss_coef) and (self.sigmoid or self.kept_groups):
            # Megatron balances the choices that would be made without the bias and the groups.
            choices = choices._replace(experts=choices.probabilities.topk(self.top_k, sorted=False).indices)
        total = super().loss(choices, tokens)
        if self.pass_loss_coef:
            total = total + self.pass_loss_coef * self._balance(choices, tokens, len(tokens.batch.samples) or 1)
        return total

    def _beyond_capacity(self, experts: Tensor, weights: Tensor, tokens: TokenSlice) -> Tensor:
        """Both [my tokens, k] -> [my tokens, k]: the choices that Megatron would drop from this pass in one process."""
        samples = len(tokens.batch.samples)
        # No indices travel, since junk among them after a failure would be fatal on a GPU.
        mine = weights.new_full((len(weights), len(self.bias)), -torch.inf).scatter_(1, experts, weights)
        # Megatron orders its tokens by position and then by sample, which decides among equals.
        by_position = tokens.gather(mine).unflatten(0, (samples, tokens.seq_len)).transpose(0, 1).flatten(0, 1)
        chosen = by_position > -torch.inf
        _, kept = apply_router_token_dropping(
            by_position.masked_fill(~chosen, 0), chosen, self.top_k, self.capacity_factor, self.drop_policy
        )
        by_sample = kept.unflatten(0, (tokens.seq_len, samples)).transpose(0, 1).flatten(0, 1)
        return ~by_sample[tokens.mine].gather(1, experts)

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
