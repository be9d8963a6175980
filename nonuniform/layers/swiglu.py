"""SwiGLU, `silu(gate) * up`. In each shape, `gate_up` is [rows, 2, ...] and the result [rows, ...]."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nonuniform import cpu
from nonuniform.first_order import first_order
from nonuniform.fusion import WARM_UP_TOKENS, Region


def swiglu(gate_up: Tensor) -> Tensor:
    """The differentiable activation by itself."""
    return _SwiGLU.apply(gate_up)


def swiglu_forward(gate_up: Tensor) -> Tensor:
    return _forward(gate_up) if gate_up.is_cuda else cpu.swiglu(gate_up)


def swiglu_backward(gate_up: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of `gate_up`, and the activation again. It may overwrite `gradient`."""
    return _backward(gate_up, gradient) if gate_up.is_cuda else cpu.swiglu_backward(gate_up, gradient)


def warm_up_swiglu(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    """`shape` is that of one row of the result."""
    gate_up = torch.zeros(WARM_UP_TOKENS, 2, *shape, dtype=dtype, device=device)
    swiglu_backward(gate_up, swiglu_forward(gate_up))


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


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return swiglu_forward(gate_up)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return swiglu_backward(ctx.saved_tensors[0], gradient.clone(memory_format=torch.contiguous_format))[0]
