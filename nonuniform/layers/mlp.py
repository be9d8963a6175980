"""A gated MLP whose columns are spread over the ranks."""

import torch
from torch import Tensor

from nonuniform.comm.tokens import TokenSlice
from nonuniform.fusion import Fusing
from nonuniform.layers.product import ColumnParallel, RowParallel, product, product_of_swiglu
from nonuniform.layers.swiglu import warm_up_swiglu
from nonuniform.partition.splits import block_size
from nonuniform.state.sharded import Init, Shard


class GatedMLP(Fusing):
    """A tensor-parallel SwiGLU MLP. A unit is a block of columns: gate, up and down together.

    Args:
        hidden: The width of the model.
        intermediate: The number of columns.
        dtype: The type of the weights.
        init_std: The standard deviation of the first weights.
    """

    def __init__(self, hidden: int, intermediate: int, *, dtype: torch.dtype, init_std: float = 0.02) -> None:
        super().__init__()
        self.block, self.dtype = block_size(intermediate), dtype
        self.columns = Shard(intermediate // self.block)
        for name in ("gate", "up"):
            self.columns.add(name, (self.block, hidden), dtype, Init(init_std), matrix="rows")
        self.columns.add("down", (self.block, hidden), dtype, Init(init_std), matrix="columns")

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, hidden] -> [my tokens, hidden]"""
        everyone, columns = tokens.gather(hidden), self.columns
        tokens.count_work(3 * everyone.numel() * len(columns.ids) * self.block)
        gate_up = product(everyone, ColumnParallel((columns, "gate"), (columns, "up")))
        gate_up = gate_up.unflatten(1, (2, len(columns.ids), self.block))
        return tokens.reduce_scatter(product_of_swiglu(gate_up, RowParallel(columns, "down")))

    def warm_up(self, device: torch.device) -> None:
        warm_up_swiglu((61, self.block), self.dtype, device)
