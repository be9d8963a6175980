"""The MoE layer: route, dispatch, compute, combine."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor, nn

from moe.layers.dispatcher import Dispatch
from moe.layers.experts import Experts
from moe.layers.permutation import warm_up_fanout
from moe.layers.router import Choices, Router
from moe.layers.router_losses import real_mask
from nonuniform.comm.lending import Loan, has_loans
from nonuniform.comm.tokens import TokenSlice
from nonuniform.fusion import Fusing
from nonuniform.layers.weight_gradient import reserve_turn
from nonuniform.partition.layout import Scope

_Return = Callable[[Tensor], Tensor]


class MoELayer(Fusing):
    """The router's losses join the backward pass by themselves, as means over the step's tokens.

    Padding goes to no routed expert, so it costs them no work and is in no count of their load. If tokens are
    lent, they are routed here and count as load here, and only the experts' work is done elsewhere.
    """

    def __init__(self, router: Router, experts: Experts, shared: nn.Module | None = None) -> None:
        super().__init__()
        self.router, self.experts, self.shared = router, experts, shared

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, hidden] -> [my tokens, hidden]"""
        choices = self.router(hidden, tokens)
        chosen = _served_choices(choices, tokens)
        loan = Loan(tokens, Scope.GROUP, self.experts.name, hidden, choices.weights, chosen)
        kept_hidden, _, kept_chosen = loan.kept
        kept = len(kept_chosen)
        served = _real_among_first(kept, tokens) * self.router.top_k if choices.dropped is None else None
        dispatch = Dispatch(kept_chosen, self.experts, tokens.batch, served, in_halves=True)
        # A lender and its helpers must fill their gradient buckets at the same points, wherever tokens travel.
        takes_turns = dispatch.travels or has_loans(tokens.batch)
        rows, returns = self._through_experts(kept_hidden, dispatch, tokens, takes_turns)
        dispatch.count_in_backward(rows, chosen if kept < len(chosen) else None)
        loan.serve(self._borrowed, rows)
        # What needs no expert runs while the outputs travel. Any earlier, its collectives would delay the first half.
        weights = self.router.with_losses(choices, tokens)
        shared = [] if self.shared is None else [self.shared(hidden, tokens)]
        weights = weights[:kept] if kept < len(chosen) else weights
        return reduce(torch.add, [*shared, loan.join(_combine(returns, weights))])

    def warm_up(self, device: torch.device) -> None:
        warm_up_fanout(self.router.weight.shape[1], self.router.top_k, self.router.weight.dtype, device)

    def _through_experts(
        self, hidden: Tensor, dispatch: Dispatch, tokens: TokenSlice, takes_turns: bool
    ) -> tuple[Tensor, list[_Return]]:
        """The experts' last output on this rank, and what waits for each trip's return.

        In backward, the weights' gradients wait for the last two of `tokens.turns`. `takes_turns` adds this layer's.
        """
        arrivals = [trip.send(hidden) for trip in dispatch.trips]
        if takes_turns:
            tokens.turns.append(reserve_turn())
        returns = []
        for trip, arrived in zip(dispatch.trips, arrivals, strict=True):
            # In backward, one weight's gradient hides this transfer, and the other's the last of the layer before.
            rows = self.experts(arrived(), trip.counts, tokens.turns[-2:])
            returns.append(trip.collect(rows))
        if takes_turns:
            tokens.turns.append(reserve_turn())
        tokens.count_work(dispatch.rows * self.experts.work_per_row)
        return rows, returns

    def _borrowed(self, hidden: Tensor, weights: Tensor, chosen: Tensor, tokens: TokenSlice) -> Tensor:
        """[rows, hidden], and both [rows, k] -> [rows, hidden]. After a failure, `chosen` may be any numbers."""
        served = None
        if tokens.group.size == 1:
            # With a weight of 0 for each choice that is not served, the host knows the number of rows.
            weights = weights.where(chosen >= 0, 0)
            chosen, served = chosen.clamp(0, self.experts.count - 1), chosen.numel()
        dispatch = Dispatch(chosen, self.experts, tokens.batch, served, in_halves=True)
        # With the turns of this layer's own tokens, the weights' gradients come after the return to the lender, and no
        # later than those of the own tokens. So buckets fill where they do in the lender.
        rows, returns = self._through_experts(hidden, dispatch, tokens, takes_turns=False)
        dispatch.count_in_backward(rows, chosen[:0])  # Their lender counts them as load.
        return _combine(returns, weights)


def _served_choices(choices: Choices, tokens: TokenSlice) -> Tensor:
    """[my tokens, k]: the chosen experts, with -1 for padding and for a choice that is dropped."""
    chosen = choices.experts
    if (real := real_mask(tokens)) is not None:
        chosen = chosen.where(real[:, None], -1)
    return chosen if choices.dropped is None else chosen.masked_fill(choices.dropped, -1)


def _real_among_first(count: int, tokens: TokenSlice) -> int:
    """How many of this rank's first `count` tokens are no padding."""
    return count if tokens.documents is None else int(tokens.documents.is_real.ravel()[tokens.mine][:count].sum())


def _combine(returns: list[_Return], weights: Tensor) -> Tensor:
    return reduce(torch.add, (returned(weights) for returned in returns))
