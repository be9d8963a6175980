"""A shared expert with a gate, as in Qwen2-MoE."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nonuniform.comm.tokens import TokenSlice
from nonuniform.layers import GatedMLP
from nonuniform.state.seeded import keyed_generator


class SelfGated(nn.Module):
    """A shared expert whose output each token scales by the sigmoid of its product with `gate` [1, hidden].

    Args:
        mlp: The expert.
        hidden: The width of the model.
        key: Seeds the gate. It may be the key of the layer's router.
        init_std: The standard deviation of the gate's first values.
    """

    def __init__(self, mlp: GatedMLP, hidden: int, *, key: tuple[int | str, ...], init_std: float = 0.02) -> None:
        super().__init__()
        drawn = keyed_generator(*key, "gate").normal(0, init_std, (1, hidden))
        self.mlp, self.gate = mlp, nn.Parameter(torch.from_numpy(drawn).to(mlp.dtype))

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, hidden] -> [my tokens, hidden]"""
        return self.mlp(hidden, tokens) * F.linear(hidden, self.gate).sigmoid()
