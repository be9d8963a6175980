"""Counts the work that code would give a GPU, by running its CUDA branches on the meta device.

The price is an estimate. It takes each kernel to run at one of the rates below, and nothing to overlap.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nonuniform.fusion import Region

BYTES_A_SECOND = 2.8e12
FLOPS_A_SECOND = {"dense": 650e12, "grouped": 550e12, "attention": 400e12, "float32": 50e12}
SMALL_FLOPS = 50e9
"""A smaller product, such as one expert's, runs at the grouped rate."""
SECONDS_EACH = {"launches": 3e-6, "copies": 10e-6, "blocking copies": 100e-6, "synchronisations": 100e-6}

_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
_NO_READ = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill_", "zero_"}
_NO_READ |= {"nll_loss_backward"}
_GATHERS = {"index", "index_select", "embedding", "gather", "nll_loss_forward"}
_SCATTERS = {"scatter_", "scatter_add_", "index_put_", "index_add_", "index_copy_", "index_fill_"}


class Count(TorchDispatchMode):
    """`totals` has "flops", the "bytes" moved outside products and attention, and the keys of `SECONDS_EACH`.

    "waits" are for a copy to the host that started earlier. They cost nothing, since the device has later work queued.
    """

    def __init__(self) -> None:
        super().__init__()
        self.totals: Counter[str] = Counter()
        self.seconds: Counter[str] = Counter()
        """By kernel, or kind of event."""
        self._gathered: list[int] | None = None

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        given = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if name == "_local_scalar_dense" and args[0].is_meta:
            self._event("synchronisations")
            return True
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self._event("copies" if kwargs.get("non_blocking") else "synchronisations")
            return self.on_host(args[0])
        result = function(*args, **kwargs)
        made = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        if function.is_view or name in _NO_KERNEL or not any(value.is_meta and value.numel() for value in made):
            return result
        if any(value.is_cpu and (value.dim() or name in ("_to_copy", "copy_")) for value in given):
            self._event("copies" if kwargs.get("non_blocking") or args[-1] is True else "blocking copies")
        elif self._gathered is not None:
            self._gathered += [max(_bytes(made) - _bytes(given[:1]), 0)] * (name in _GATHERS)
        elif name in ("mm", "addmm", "addmm_", "bmm", "_grouped_mm"):
            self._product(name, args, kwargs, made)
        else:
            self.kernel(name, _moved(name, given, made, kwargs))
        return result

    def on_host(self, tensor: Tensor) -> Tensor:
        """The values of a copy to the host, which a meta tensor lacks."""
        raise NotImplementedError

    def kernel(self, name: str, moved: int, flops: float = 0, rate: str = "dense") -> None:
        self.seconds[name] += max(moved / BYTES_A_SECOND, flops / FLOPS_A_SECOND[rate])
        self.totals.update({"flops": flops} if flops else {"bytes": moved})
        self._event("launches")

    def fused(self, name: str, function: Callable[..., Any], *tensors: Tensor | None) -> Any:
        """One kernel that reads each input once, or once for each time it is gathered, and writes each output."""
        self._gathered = gathered = []
        with torch.no_grad():
            result = function(*tensors)
        self._gathered = None
        self.kernel(name, _bytes(tree_leaves((tensors, result))) + sum(gathered))
        return result

    def _product(self, name: str, args: Any, kwargs: Any, made: list[Tensor]) -> None:
        adds = name.startswith("addmm")
        left, right = args[adds : adds + 2]
        flops = 2 * left.numel() * right.shape[-1]
        rate = "grouped" if name == "_grouped_mm" or flops < SMALL_FLOPS else "dense"
        moved = _bytes([left, right, *made, args[0] if adds and kwargs.get("beta", 1) else None])
        self.kernel("products", moved, flops, "float32" if left.dtype == torch.float32 else rate)

    def _event(self, kind: str) -> None:
        self.totals[kind] += 1
        self.seconds[kind] += SECONDS_EACH[kind]


def _moved(name: str, given: list[Tensor], made: list[Tensor], kwargs: Any) -> int:
    if name in _NO_READ:
        return _bytes(made)
    if name in _GATHERS:
        return _bytes(given[1:]) + 2 * _bytes(made)
    if name in _SCATTERS:
        return 2 * _bytes(given[1:])
    return _bytes(given[name == "copy_" :]) + (0 if "out" in kwargs else _bytes(made))


def _bytes(tensors: list[Tensor | None]) -> int:
    """A dimension that is broadcast is read once."""
    return sum(
        tensor.element_size() * torch.Size(n for n, s in zip(tensor.shape, tensor.stride(), strict=True) if s).numel()
        for tensor in tensors
        if tensor is not None
    )


class _Kernel(torch.autograd.Function):
    """Stands for a fused kernel that the meta device would split. Its output is shaped like its first input."""

    @staticmethod
    def forward(ctx: Any, count: Count, name: str, flops: float, *inputs: Tensor) -> Tensor:
        ctx.count, ctx.name, ctx.flops, ctx.inputs = count, name, flops, inputs
        count.kernel(name, _bytes([*inputs, inputs[0]]), flops, "attention")
        return _new_output(inputs[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.count.kernel(ctx.name, _bytes([gradient, *ctx.inputs, *ctx.inputs]), 2.5 * ctx.flops, "attention")
        return None, None, None, *map(_new_output, ctx.inputs)


def _new_output(like: Tensor) -> Tensor:
    if like.dim() == 4:  # Flash attention stores [samples, heads, seq_len, width] with the heads of a token together.
        return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)
    return like.new_empty(like.shape)


@contextmanager
def as_on_an_h100(count: Count) -> Iterator[None]:
    """Meta tensors claim to be on a GPU in this block, and `count` gets their work."""

    def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
        assert attn_mask is None and options["is_causal"], "flash attention takes no mask"
        return _Kernel.apply(count, "attention", 2 * query.numel() * key.shape[2], query, key, value)

    def region(self: Region[Any], *tensors: Tensor | None) -> Any:
        return count.fused(f"{self.function.__module__}.{self.function.__name__}", self.function, *tensors)

    stream = mock.Mock()
    stream.record_event().synchronize.side_effect = lambda: count.totals.update(["waits"])
    with ExitStack() as stack:
        for owner, name, value in (
            (Tensor, "is_cuda", property(lambda tensor: tensor.is_meta)),
            (torch.cuda, "get_device_capability", lambda device: (9, 0)),
            (torch.cuda, "current_stream", lambda device: stream),
            (F, "scaled_dot_product_attention", attention),
            (F, "rms_norm", lambda values, _, weight, eps: _Kernel.apply(count, "rms_norm", 0, values, weight)),
            (Region, "__call__", region),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        with count:
            yield
