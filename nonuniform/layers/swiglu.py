"""SwiGLU, `silu(gate) * up`. In each shape, `gate_up` is [rows, 2, ...] and the result [rows, ...]."""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nonuniform import cpu
from nonuniform.first_order import first_order
from nonuniform.fusion import WARM_UP_TOKENS, Region


class Clamp(NamedTuple):
    """gpt-oss's form: `gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` and `abs(up)` cut off at `limit`."""

    limit: float
    alpha: float


def swiglu(gate_up: Tensor, clamp: Clamp | None = None) -> Tensor:
    """The differentiable activation by itself."""
    return _SwiGLU.apply(gate_up, clamp)


def swiglu_forward(gate_up: Tensor, clamp: Clamp | None = None) -> Tensor:
    if clamp is not None:
        return _clamped(clamp).forward(gate_up)
    return _forward(gate_up) if gate_up.is_cuda else cpu.swiglu(gate_up)


def swiglu_backward(gate_up: Tensor, gradient: Tensor, clamp: Clamp | None = None) -> tuple[Tensor, Tensor]:
    """The gradient of `gate_up`, and the activation again. It may overwrite `gradient`."""
    if clamp is not None:
        return _clamped(clamp).backward(gate_up, gradient)
    return _backward(gate_up, gradient) if gate_up.is_cuda else cpu.swiglu_backward(gate_up, gradient)


def warm_up_swiglu(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, clamp: Clamp | None = None
) -> None:
    """`shape` is that of one row of the result."""
    gate_up = torch.zeros(WARM_UP_TOKENS, 2, *shape, dtype=dtype, device=device)
    swiglu_backward(gate_up, swiglu_forward(gate_up, clamp), clamp)


@Region
def _forward(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.unbind(1)
    return F.silu(gate) * up


@Region
def _backward(gate_up: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = gate_up.unbind(1)
    activation = F.silu(gate)
    to_gate = torch.ops.aten.silu_backward(gradient * up, gate)
    return torch.stack([to_gate, gradient * activation], dim=1), activation * up


class _Regions(NamedTuple):
    forward: Region[Tensor]
    backward: Region[tuple[Tensor, Tensor]]


@cache
def _clamped(clamp: Clamp) -> _Regions:
    """A region takes only tensors, so each pair of constants has its own."""
    limit, alpha = clamp

    def forward(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.unbind(1)
        gate = gate.clamp(max=limit)
        return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)

    def backward(gate_up: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = gate_up.unbind(1)
        cut, factor = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
        activation = cut * (alpha * cut).sigmoid()
        to_gate = torch.ops.aten.silu_backward(gradient * factor, alpha * cut) * (gate <= limit)
        to_up = gradient * activation * (up.abs() <= limit)
        return torch.stack([to_gate, to_up], dim=1), activation * factor

    return _Regions(Region(forward), Region(backward))


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, clamp: Clamp | None) -> Tensor:
        ctx.clamp = clamp
        ctx.save_for_backward(gate_up)
        return swiglu_forward(gate_up, clamp)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        return swiglu_backward(ctx.saved_tensors[0], gradient, ctx.clamp)[0], None
