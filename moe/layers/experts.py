"""A layer's experts: gated MLPs, run as one grouped matrix product for all that a rank has."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moe.layers.grouped import ExpertWeights, GroupedLinear, RowCounts, grouped_linear
from moe.placement import ExpertPolicy
from nonuniform.fusion import Fusing
from nonuniform.layers.product import product, product_of_swiglu
from nonuniform.layers.swiglu import Clamp, swiglu, warm_up_swiglu
from nonuniform.partition.layout import Scope
from nonuniform.state.sharded import Init, Shard, Tally


class ExpertSet(Shard):
    """A set whose units are experts: held by each expert group, and placed by their measured load."""

    load: Tally

    def __init__(self, count: int, policy: ExpertPolicy, on_counts: Callable[[Tensor], None] | None = None) -> None:
        """`on_counts` gets each committed step's exact tokens per expert."""
        super().__init__(count, Scope.GROUP, policy=policy, copies=policy.copies, load=Tally(count, on_counts))


class Experts(ExpertSet, Fusing):
    """SwiGLU experts. `gate_up` and its bias have all of the gate's rows first.

    Args:
        count: The number of experts.
        hidden: The width of the model.
        intermediate: The width of an expert.
        policy: Places the experts.
        dtype: The type of the weights.
        init_std: The standard deviation of the first weights.
        on_counts: Gets each committed step's tokens per expert.
        linear: The back end of their products.
        bias: Whether both products have biases, which start at zero.
        clamp: The constants of gpt-oss's activation, in place of plain SwiGLU.
    """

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
        bias: bool = False,
        clamp: Clamp | None = None,
    ) -> None:
        super().__init__(count, policy, on_counts)
        self.linear, self.clamp, self.work_per_row = linear, clamp, 3 * hidden * intermediate
        self.add("gate_up", (2 * intermediate, hidden), dtype, Init(init_std), matrix="unit", fused=2)
        self.add("down", (hidden, intermediate), dtype, Init(init_std), matrix="unit")
        if bias:
            self._add_biases()

    def forward(self, rows: Tensor, counts: RowCounts, turns: Sequence[int] = ()) -> Tensor:
        """[rows, hidden], ordered as `ids` with `counts` rows each -> [rows, hidden]

        `turns` are the places in backward for the weights' gradients; see `reserve_turn`.
        """
        gate_up = self._product(rows, "gate_up", counts, turns[:1]).unflatten(1, (2, -1))
        if self.linear is grouped_linear:
            output = product_of_swiglu(gate_up, self._weights("down", counts, turns[-1:]), self.clamp)
            return self._with_bias(output, "down", counts)
        return self._product(swiglu(gate_up, self.clamp), "down", counts, ())

    def warm_up(self, device: torch.device) -> None:
        down = self.tensors["down"]
        warm_up_swiglu(down.unit_shape[1:], down.dtype, device, self.clamp)

    def _add_biases(self) -> None:
        for name in ("gate_up", "down"):
            weight = self.tensors[name]
            self.add(f"{name}_bias", weight.unit_shape[:1], weight.dtype, Init(), decay=False)

    def _product(self, rows: Tensor, name: str, counts: RowCounts, turn: Sequence[int]) -> Tensor:
        if self.linear is grouped_linear:
            output = product(rows, self._weights(name, counts, turn))
        else:
            output = self.linear(rows, self[name], counts.sizes)  # Another back end has its own backward.
        return self._with_bias(output, name, counts)

    def _with_bias(self, output: Tensor, name: str, counts: RowCounts) -> Tensor:
        """Add each row's expert's bias. As a product, its backward sums in float32 and in a fixed order."""
        if f"{name}_bias" not in self.tensors:
            return output
        rows = torch.arange(len(output), dtype=counts.ends.dtype, device=output.device)
        expert = torch.bucketize(rows, counts.ends, right=True)
        one_hot = expert[:, None] == torch.arange(len(counts.ends), device=output.device)
        return output.addmm(one_hot.to(output.dtype), self[f"{name}_bias"].to(output.dtype))

    def _weights(self, name: str, counts: RowCounts, turn: Sequence[int]) -> ExpertWeights:
        return ExpertWeights(self, name, counts, turn[0] if turn else None)
