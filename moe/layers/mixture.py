"""The MoE layer: route, dispatch, compute, combine."""

from functools import reduce

import torch
from torch import Tensor, nn

from moe.layers.dispatcher import Dispatch
from moe.layers.experts import Experts
from moe.layers.permutation import warm_up_fanout
from moe.layers.router import Choices, Router
from moe.layers.router_losses import real_count, real_mask
from nonuniform.comm.tokens import TokenSlice
from nonuniform.fusion import Fusing
from nonuniform.layers.weight_gradient import reserve_turn


class MoELayer(Fusing):
    """The router's losses join the backward pass by themselves, as means over the step's tokens.

    Padding goes to no routed expert, so it costs them no work and is in no count of their load.
    """

    def __init__(self, router: Router, experts: Experts, shared: nn.Module | None = None) -> None:
        super().__init__()
        self.router, self.experts, self.shared = router, experts, shared

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, hidden] -> [my tokens, hidden]"""
        choices = self.router(hidden, tokens)
        dispatch = self._dispatch(choices, tokens)
        arrivals = [trip.send(hidden) for trip in dispatch.trips]
        _note_transfer(dispatch, tokens)
        returns = []
        for trip, arrived in zip(dispatch.trips, arrivals, strict=True):
            # In backward, one weight's gradient hides this transfer, and the other's the last of the layer before.
            rows = self.experts(arrived(), trip.counts, tokens.turns[-2:])
            returns.append(trip.collect(rows))
        dispatch.count_in_backward(rows)
        _note_transfer(dispatch, tokens)
        tokens.count_work(dispatch.rows * self.experts.work_per_row)
        # What needs no expert runs while the outputs travel. Any earlier, its collectives would delay the first half.
        weights = self.router.with_losses(choices, tokens)
        shared = [] if self.shared is None else [self.shared(hidden, tokens)]
        return reduce(torch.add, [*shared, *(returned(weights) for returned in returns)])

    def warm_up(self, device: torch.device) -> None:
        warm_up_fanout(self.router.weight.shape[1], self.router.top_k, self.router.weight.dtype, device)

    def _dispatch(self, choices: Choices, tokens: TokenSlice) -> Dispatch:
        chosen = choices.experts
        if (real := real_mask(tokens)) is not None:
            chosen = chosen.where(real[:, None], -1)
        if choices.dropped is not None:
            return Dispatch(chosen.masked_fill(choices.dropped, -1), self.experts, tokens.batch, in_halves=True)
        served = real_count(tokens) * self.router.top_k
        return Dispatch(chosen, self.experts, tokens.batch, served, in_halves=True)


def _note_transfer(dispatch: Dispatch, tokens: TokenSlice) -> None:
    if dispatch.travels:
        tokens.turns.append(reserve_turn())
