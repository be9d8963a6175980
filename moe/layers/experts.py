"""A layer's experts: gated MLPs, run as one grouped matrix product for all that a rank has."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moe.layers.grouped import ExpertWeights, GroupedLinear, RowCounts, grouped_linear
from moe.placement import ExpertPolicy
from nonuniform.fusion import Fusing
from nonuniform.layers.product import product, product_of_swiglu
from nonuniform.layers.swiglu import swiglu, warm_up_swiglu
from nonuniform.partition.layout import Scope
from nonuniform.state.sharded import Init, Shard, Tally


class ExpertSet(Shard):
    """A set whose units are experts: held by each expert group, and placed by their measured load."""

    load: Tally

    def __init__(self, count: int, policy: ExpertPolicy, on_counts: Callable[[Tensor], None] | None = None) -> None:
        """`on_counts` gets each committed step's exact tokens per expert."""
        super().__init__(count, Scope.GROUP, policy=policy, copies=policy.copies, load=Tally(count, on_counts))


class Experts(ExpertSet, Fusing):
    """SwiGLU experts. `linear` is the back end of their products."""

    def __init__(
        self,
        count: int,
        hidden: int,
        intermediate: int,
        policy: ExpertPolicy,
        *,
        dtype: torch.dtype,
        init_std: float = 0.02,
        on_counts: Callable[[Tensor], None] | None = None,
        linear: GroupedLinear = grouped_linear,
    ) -> None:
        super().__init__(count, policy, on_counts)
        self.linear, self.work_per_row = linear, 3 * hidden * intermediate
        self.add("gate_up", (2 * intermediate, hidden), dtype, Init(init_std), matrix="unit", fused=2)
        self.add("down", (hidden, intermediate), dtype, Init(init_std), matrix="unit")

    def forward(self, rows: Tensor, counts: RowCounts, turns: Sequence[int] = ()) -> Tensor:
        """[rows, hidden], ordered as `ids` with `counts` rows each -> [rows, hidden]

        `turns` are the places in backward for the weights' gradients; see `reserve_turn`.
        """
        gate_up = self._product(rows, "gate_up", counts, turns[:1]).unflatten(1, (2, -1))
        if self.linear is grouped_linear:
            return product_of_swiglu(gate_up, self._weights("down", counts, turns[-1:]))
        return self._product(swiglu(gate_up), "down", counts, ())

    def warm_up(self, device: torch.device) -> None:
        down = self.tensors["down"]
        warm_up_swiglu(down.unit_shape[1:], down.dtype, device)

    def _product(self, rows: Tensor, name: str, counts: RowCounts, turn: Sequence[int]) -> Tensor:
        if self.linear is grouped_linear:
            return product(rows, self._weights(name, counts, turn))
        return self.linear(rows, self[name], counts.sizes)  # Another back end has its own backward.

    def _weights(self, name: str, counts: RowCounts, turn: Sequence[int]) -> ExpertWeights:
        return ExpertWeights(self, name, counts, turn[0] if turn else None)
