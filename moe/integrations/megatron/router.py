"""Our router, choosing and weighing experts as Megatron's `TopKRouter` does.

The stock one cannot stay: its losses reduce over fixed groups, its noise follows the rank, and its counts
would outlive an aborted step.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.architecture import Routing
from moe.integrations.megatron.options import balance_losses, init_of
from moe.integrations.megatron.versions import TransformerConfig, apply_router_token_dropping
from moe.layers.router import Choices, Groups, Router
from moe.layers.router_losses import sequence_balance
from nonuniform.comm.tokens import TokenSlice
from nonuniform.errors import InputError
from nonuniform.state.seeded import keyed_generator


class TopKRouter(Router):
    divides_by_count = True  # As Megatron does with `calculate_per_token_loss`.

    def __init__(self, config: TransformerConfig, routing: Routing, key: tuple[int | str, ...]) -> None:
        experts, top_k, dtype = config.num_moe_experts, config.moe_router_topk, config.params_dtype
        sigmoid, init = config.moe_router_score_function == "sigmoid", init_of(config.init_method)
        kept = config.moe_router_group_topk
        super().__init__(
            config.hidden_size,
            experts,
            top_k,
            routing,
            normalise=top_k > 1 if sigmoid else not config.moe_router_pre_softmax,
            dtype=dtype,
            key=key,
            init_std=init.std,
            sigmoid=sigmoid,
            scale=config.moe_router_topk_scaling_factor or 1.0,
            groups=Groups(config.moe_router_num_groups, kept, top_k // kept) if kept else None,
            logit_bias=config.add_bias_linear,
        )
        self.weight.data += init.mean
        if self.logit_bias is not None:
            drawn = keyed_generator(*key, "logit_bias").normal(init.mean, init.std, experts)
            self.logit_bias.data.copy_(torch.from_numpy(drawn))
        self.pass_loss_coef = balance_losses(config).get("aux_loss", 0.0)
        """Of Megatron's `aux_loss`, which balances a whole pass where `seq_aux_loss` balances each sequence."""
        if self.pass_loss_coef and self.batch_balance is not None:
            raise InputError(
                "router.aux_loss_scope=batch cannot be combined with moe_router_load_balancing_type='aux_loss', which "
                "counts shares in each pass; use 'seq_aux_loss', or the scope 'sequence'"
            )
        self.capacity_factor, self.drop_policy = config.moe_expert_capacity_factor, config.moe_token_drop_policy
        self.in_float64 = config.moe_router_dtype == "fp64"

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Choices:
        choices = super().forward(hidden, tokens)
        if self.capacity_factor is None:
            return choices
        return choices._replace(dropped=self._beyond_capacity(choices.experts, choices.weights.detach(), tokens))

    def with_losses(self, choices: Choices, tokens: TokenSlice) -> Tensor:
        return super().with_losses(choices, tokens) if self.training else choices.weights

    def _losses(self, choices: Choices, tokens: TokenSlice) -> tuple[Tensor, dict[str, Tensor]]:
        total, named = super()._losses(choices, tokens)
        if not self.pass_loss_coef:
            return total, named
        of_pass = sequence_balance(choices.experts, choices.probabilities, tokens, len(tokens.batch.samples) or 1)
        return total + self.pass_loss_coef * of_pass, {"aux_loss": of_pass} | named

    def _balanced(self, choices: Choices) -> Tensor:
        """Megatron balances the choices that would be made without the bias and the groups."""
        if (self.routing.aux_loss_coef or self.pass_loss_coef) and (self.sigmoid or self.groups):
            return choices.probabilities.topk(self.top_k, sorted=False).indices
        return choices.experts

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

    def _logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.double(), self.weight.double()) if self.in_float64 else super()._logits(hidden)

    def _merits_for_groups(self, logits: Tensor, merits: Tensor) -> Tensor:
        """A group's merit is a sum, so here it matters whether the softmax comes before or after the choice."""
        return logits if self.normalise and not self.sigmoid else merits
