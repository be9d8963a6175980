"""The MoE layer: route, dispatch, compute, combine."""

from torch import Tensor, nn

from moe.layers.dispatcher import Dispatch
from moe.layers.experts import Experts
from moe.layers.late_gradient import reserve_turn
from moe.layers.router import Router, with_loss
from nonuniform.comm.tokens import TokenSlice


class MoELayer(nn.Module):
    """The router's losses join the backward pass by themselves, on the scale of a loss summed over tokens."""

    def __init__(self, router: Router, experts: Experts, shared: nn.Module | None = None) -> None:
        super().__init__()
        self.router, self.experts, self.shared = router, experts, shared

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, hidden] -> [my tokens, hidden]"""
        choices = self.router(hidden, tokens)
        dispatch = Dispatch(choices.experts, self.experts, tokens.batch)
        arrived = dispatch.send(hidden)
        _note_transfer(dispatch, tokens)
        # What needs no expert is computed while the tokens travel.
        weights = with_loss(choices.weights, self.router.loss(choices, tokens))
        # In backward, one weight's gradient hides this transfer, and the other's the last one of the layer before.
        returned = dispatch.collect(self.experts(arrived(), dispatch.sizes, tokens.turns[-2:]), weights)
        _note_transfer(dispatch, tokens)
        tokens.count_work(int(dispatch.sizes.sum()) * self.experts.work_per_row)
        return returned() if self.shared is None else self.shared(hidden, tokens) + returned()


def _note_transfer(dispatch: Dispatch, tokens: TokenSlice) -> None:
    if dispatch.travels:
        tokens.turns.append(reserve_turn())
