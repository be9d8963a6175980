"""A layer's experts: gated MLPs, run as one grouped matrix product for all that a rank has."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moe.layers.late_gradient import with_late_weight_gradient
from moe.placement import ExpertPolicy
from nonuniform.partition.layout import Ints, Scope
from nonuniform.state.sharded import Init, Shard, Tally

GroupedLinear = Callable[[Tensor, Tensor, Ints], Tensor]
_CACHED_VALUES = 1 << 16
"""A CPU makes its element-wise passes over this many at a time, which stay in its cache."""


def grouped_linear(rows: Tensor, weights: Tensor, sizes: Ints) -> Tensor:
    """[rows, in] and [experts, out, in] -> [rows, out]. Expert e takes the next `sizes[e]` rows."""
    if len(rows) == 0:
        return F.linear(rows, weights.sum(0))  # Empty, but backward still passes through both.
    if _has_grouped_kernel(weights):
        ends = torch.from_numpy(sizes.cumsum()).to(rows.device, torch.int32, non_blocking=True)
        return F.grouped_mm(rows, zero_idle_gradients(weights, sizes).transpose(1, 2), offs=ends)
    return torch.cat(list(map(F.linear, rows.split(sizes.tolist()), weights.unbind())))


def zero_idle_gradients(weights: Tensor, sizes: Ints) -> Tensor:
    """`weights` [experts, ...], whose gradient will be zero for each expert with no rows.

    Some GPUs' grouped products leave that part of the gradient unwritten (pytorch/pytorch 172439).
    """
    return weights if sizes.all() else _ZeroIdleGradients.apply(weights, sizes)


class _ZeroIdleGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, sizes: Ints) -> Tensor:
        ctx.idle = torch.from_numpy(np.flatnonzero(sizes == 0)).to(weights.device, non_blocking=True)
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.index_fill_(0, ctx.idle, 0), None  # The product made it, and nothing else has it.


def _has_grouped_kernel(weights: Tensor) -> bool:
    aligned = all(size * weights.element_size() % 16 == 0 for size in weights.shape[1:])
    if weights.is_cuda:
        return aligned and weights.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weights.device)[0] >= 8
    return aligned and weights.dtype != torch.float64


class ExpertSet(Shard):
    """A set whose units are experts: held by each expert group, and placed by their measured load."""

    load: Tally

    def __init__(self, count: int, policy: ExpertPolicy, on_counts: Callable[[Tensor], None] | None = None) -> None:
        """`on_counts` gets each committed step's exact tokens per expert."""
        super().__init__(count, Scope.GROUP, policy=policy, copies=policy.copies, load=Tally(count, on_counts))


class Experts(ExpertSet):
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
        self.add("gate_up", (2 * intermediate, hidden), dtype, Init(init_std))
        self.add("down", (hidden, intermediate), dtype, Init(init_std))

    def forward(self, rows: Tensor, sizes: Ints, turns: Sequence[int] = ()) -> Tensor:
        """[rows, hidden], ordered as `ids` with `sizes` rows each -> [rows, hidden]

        `turns` are the places in backward for the weights' gradients; see `late_gradient`.
        """
        inner = _SwiGLU.apply(self._product(rows, "gate_up", sizes, turns[:1]))
        return self._product(inner, "down", sizes, turns[-1:])

    def _product(self, rows: Tensor, name: str, sizes: Ints, turn: Sequence[int]) -> Tensor:
        if turn and self.linear is grouped_linear:  # Another back end may find both gradients when asked for one.
            return with_late_weight_gradient(partial(grouped_linear, sizes=sizes), rows, self[name], *turn)
        return self.linear(rows, self[name], sizes)


class _SwiGLU(torch.autograd.Function):
    """[rows, 2 * n] -> [rows, n]. It uses up its input, to keep there the slopes that backward multiplies by."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        slopes = gate_up.detach().unflatten(1, (2, -1))
        result = slopes.new_empty(len(slopes), slopes.shape[2])
        rows = max(len(slopes) if slopes.is_cuda else _CACHED_VALUES // gate_up.shape[1], 1)
        for part, output in zip(slopes.split(rows), result.split(rows), strict=True):
            gate, up = part.unbind(1)
            opening = gate.sigmoid()
            activation = gate * opening
            torch.lerp(torch.mul(activation, up, out=output), up, opening, out=gate)
            up.copy_(activation)
        ctx.save_for_backward(slopes)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.saved_tensors[0].mul_(gradient[:, None]).flatten(1)
