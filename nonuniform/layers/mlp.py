"""A gated MLP whose columns are spread over the ranks."""

import torch
from torch import Tensor, nn

from nonuniform.comm.lending import with_loans
from nonuniform.comm.tokens import TokenSlice
from nonuniform.fusion import Fusing
from nonuniform.layers.product import ColumnParallel, RowParallel, product, product_of_swiglu
from nonuniform.layers.swiglu import warm_up_swiglu
from nonuniform.partition.layout import Scope
from nonuniform.partition.splits import block_size
from nonuniform.state.sharded import Init, Shard


class GatedMLP(Fusing):
    """A tensor-parallel SwiGLU MLP. A unit is a block of columns: gate, up and down together.

    Args:
        hidden: The width of the model.
        intermediate: The number of columns.
        dtype: The type of the weights.
        init_std: The standard deviation of the first weights.
        bias: Whether the three products have biases, which start at zero.
    """

    def __init__(
        self, hidden: int, intermediate: int, *, dtype: torch.dtype, init_std: float = 0.02, bias: bool = False
    ) -> None:
        super().__init__()
        self.block, self.dtype = block_size(intermediate), dtype
        self.columns = Shard(intermediate // self.block, Scope.MLP)
        for name in ("gate", "up"):
            self.columns.add(name, (self.block, hidden), dtype, Init(init_std), matrix="rows")
        self.columns.add("down", (self.block, hidden), dtype, Init(init_std), matrix="columns")
        for name in ("gate_bias", "up_bias") if bias else ():
            self.columns.add(name, (self.block,), dtype, Init(), decay=False)
        self.down_bias = nn.Parameter(torch.zeros(hidden, dtype=dtype)) if bias else None

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, hidden] -> [my tokens, hidden]"""
        output = with_loans(self._compute, self.columns.name, hidden, tokens)
        return output if self.down_bias is None else output + self.down_bias.to(output.dtype)

    def _compute(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        """`forward` without the last bias, for this group's own tokens or for borrowed ones."""
        tokens = tokens.within(self.columns)
        everyone, columns = tokens.gather(hidden), self.columns
        tokens.count_work(3 * everyone.numel() * len(columns.ids) * self.block)
        gate_up = product(everyone, ColumnParallel((columns, "gate"), (columns, "up")))
        gate_up = gate_up.unflatten(1, (2, len(columns.ids), self.block))
        if self.down_bias is not None:
            gate_up = gate_up + torch.stack([columns["gate_bias"], columns["up_bias"]]).to(gate_up.dtype)
        return tokens.reduce_scatter(product_of_swiglu(gate_up, RowParallel(columns, "down")))

    def warm_up(self, device: torch.device) -> None:
        warm_up_swiglu((61, self.block), self.dtype, device)
