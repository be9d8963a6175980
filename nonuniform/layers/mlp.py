"""A gated MLP whose columns are spread over the ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nonuniform.comm.tokens import TokenSlice
from nonuniform.partition.splits import block_size
from nonuniform.state.sharded import Init, Shard


class GatedMLP(nn.Module):
    """A tensor-parallel SwiGLU MLP. A unit is a block of columns: gate, up and down together.

    Args:
        hidden: The width of the model.
        intermediate: The number of columns.
        dtype: The type of the weights.
        init_std: The standard deviation of the first weights.
    """

    def __init__(self, hidden: int, intermediate: int, *, dtype: torch.dtype, init_std: float = 0.02) -> None:
        super().__init__()
        block = block_size(intermediate)
        self.columns = Shard(intermediate // block)
        for name in ("gate", "up", "down"):
            self.columns.add(name, (block, hidden), dtype, Init(init_std))

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, hidden] -> [my tokens, hidden]"""
        everyone = tokens.gather(hidden)
        gate, up, down = (self.columns[name].flatten(0, 1) for name in ("gate", "up", "down"))
        tokens.count_work(3 * len(everyone) * gate.numel())
        return tokens.reduce_scatter((F.silu(F.linear(everyone, gate)) * F.linear(everyone, up)) @ down)
