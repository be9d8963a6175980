"""All tuning that serves only CPUs. A job on GPUs uses none of it."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nonuniform.first_order import first_order
from nonuniform.torch_private import onednn_linear

LOGITS_AT_ONCE = 1 << 20
"""A chunk of the loss that stays in the cache."""
_VALUES_AT_ONCE = 1 << 17
_KEY_BLOCK, _QUERIES_AT_ONCE = 512, 64
_SMALL_PRODUCT = 1 << 22
"""Below so many multiply-adds, calling oneDNN costs more than it saves."""
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault it in again next step."""
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@cache
def prefers_onednn(dtype: torch.dtype) -> bool:
    """torch leaves float32 products to MKL, which on AMD's CPUs with AVX-512 takes twice as long as oneDNN."""
    found: Any = getattr(torch.cpu, "get_capabilities", dict)()  # Older releases of torch cannot tell.
    is_amd = found.get("cpu_name", "").startswith("AMD") and found.get("avx512_f", False)
    return dtype == torch.float32 and is_amd and torch.backends.mkldnn.is_available()


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    """Whether `matmul` takes oneDNN for these. Its call has no backward, and ignores autocast."""
    if not left.is_cpu or left.dim() != 2 or len(left) * right.numel() < _SMALL_PRODUCT:
        return False
    is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return is_plain and left.dtype == right.dtype and prefers_onednn(left.dtype)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` on any device, and on a CPU by the faster library."""
    if not suits_onednn(left, right):
        return left @ right
    # oneDNN compiles and keeps a kernel for each shape, so the number of tokens is rounded up.
    if left.stride(1) == 1:
        return onednn_linear(_rounded_up(left), right.T).resize_(len(left), right.shape[1])
    return onednn_linear(_rounded_up(left.T).T, _rounded_up(right).T)  # A weight's gradient, a sum over tokens.


def _rounded_up(rows: Tensor) -> Tensor:
    """With rows of zeros added, up to one of eight lengths in each doubling."""
    multiple = max(1 << len(rows).bit_length() >> 4, 16)
    missing = -len(rows) % multiple
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows


def causal_attention(attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention by `attend`, which takes SDPA's masking arguments. All are [samples, seq_len, heads, width].

    torch's kernel skips masked keys only in whole blocks, so up to one block it would skip none.
    """
    length = query.shape[1]
    if not _QUERIES_AT_ONCE < length <= _KEY_BLOCK:
        return attend(query, key, value, is_causal=True)
    mask = query.new_full((length, length), -torch.inf).triu_(1)
    parts, end = [], 0
    for some in query.split(_QUERIES_AT_ONCE, dim=1):
        start, end = end, end + some.shape[1]
        parts.append(attend(some, key[:, :end], value[:, :end], attn_mask=mask[start:end, :end]))
    return torch.cat(parts, dim=1)


def exp_(values: Tensor) -> Tensor:
    """In place. torch leaves `exp` to MKL, which on AMD's CPUs takes over three times as long as torch's own `exp2`."""
    return values.mul_(math.log2(math.e)).exp2_()


def swiglu(gate_up: Tensor) -> Tensor:
    """[rows, 2, ...] -> [rows, ...], a few rows at a time so that they stay in the cache."""
    inner = gate_up.new_empty(len(gate_up), *gate_up.shape[2:])
    for given, output in _in_blocks(gate_up, inner):
        torch.mul(torch.nn.functional.silu(given[:, 0]), given[:, 1], out=output)
    return inner


def swiglu_backward(gate_up: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of `gate_up`, and the result of `swiglu` again, in the memory of `gradient`."""
    to_gate_up = torch.empty_like(gate_up)
    for given, above, output in _in_blocks(gate_up, gradient, to_gate_up):
        gate, up = given.unbind(1)
        opening = gate.sigmoid()
        activation = gate * opening
        torch.mul(above, activation, out=output[:, 1])
        inner = activation.mul_(up)
        torch.mul(above, torch.lerp(inner, up, opening, out=opening), out=output[:, 0])
        above.copy_(inner)
    return to_gate_up, gradient


def _in_blocks(*tensors: Tensor) -> Any:
    rows = max(_VALUES_AT_ONCE // max(tensors[0].shape[1:].numel(), 1), 1)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


class RMSNorm(torch.autograd.Function):
    """torch has no fused CPU kernel, and its composite makes twice as many passes."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        normed = wide * scale
        ctx.save_for_backward(normed, scale, weight)
        return (normed * weight).to(values.dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        normed, scale, weight = ctx.saved_tensors
        product, wide_weight = gradient * normed, weight.to(normed.dtype)
        along = (product @ wide_weight)[..., None].div_(len(weight))
        to_values = (gradient * wide_weight).addcmul_(normed, along, value=-1).mul_(scale)
        return to_values.to(gradient.dtype), product.flatten(0, -2).sum(0).to(weight.dtype), None
