"""Regions of element-wise work that `torch.compile` fuses into one pass over memory on a GPU.

They are compiled before a rank joins its job, and never in a step, where every other rank would wait for it.
"""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from nonuniform.torch_private import mark_varying

T = TypeVar("T")
WARM_UP_TOKENS = 4099
"""The compiler tunes its kernels for the sizes that it first sees. This one equals no other size by chance."""
_MOST_ERROR = 0.05
"""Of a kernel's result, relative to its standard deviation. It is far above the rounding of bfloat16."""

_compiler: ContextVar[Callable[..., Any] | None] = ContextVar("compiler", default=None)


class Region(Generic[T]):
    """Decorates a pure function of tensors and Nones. It has no gradient.

    The kernel serves any sizes, except that the last dimension of each tensor is fixed. A call that it does not fit,
    such as one with a size of 0 or 1, runs the function as written.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self.function = function
        self.compiled: Callable[..., T] | None = None

    def __call__(self, *arguments: Tensor | None) -> T:
        if torch.compiler.is_compiling():  # By the user, as a part of something larger.
            return self.function(*arguments)
        tensors = [None if tensor is None else tensor.detach() for tensor in arguments]
        with torch.no_grad():
            if (compiler := _compiler.get()) is not None:
                return self._compile(compiler, tensors)
            if self.compiled is None:
                return self.function(*tensors)
            with torch.compiler.set_stance("eager_on_recompile"):
                return self.compiled(*tensors)

    def _compile(self, compiler: Callable[..., Any], tensors: list[Tensor | None]) -> T:
        """Compile for tensors like these. Raises `RuntimeError` if the kernel disagrees with the function."""
        trial = [None if tensor is None else _random_like(tensor, seed) for seed, tensor in enumerate(tensors)]
        for tensor in trial:
            if tensor is not None:
                mark_varying(tensor, range(tensor.dim() - 1))
        compiled = self.compiled or compiler(self.function)
        self.compiled = None
        if not _agree(compiled(*trial), self.function(*trial)):
            raise RuntimeError(f"the kernel for {self.function.__name__} gives wrong results")
        self.compiled = compiled
        return self.function(*tensors)


def _random_like(tensor: Tensor, seed: int) -> Tensor:
    """Random values with the same strides. Integers are indices or bits, and stay as they are."""
    if not tensor.is_floating_point():
        return tensor
    generator = torch.Generator(tensor.device).manual_seed(seed)
    values = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.element_size()).normal_(generator=generator)
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _agree(found: Any, right: Any) -> bool:
    """Both are tensors, or tuples of them."""
    if isinstance(right, tuple):
        return all(map(_agree, found, right))
    right = right.float()
    return bool(torch.dist(found.float(), right) <= _MOST_ERROR * torch.dist(right.mean(), right))


class Fusing(nn.Module):
    """A module that uses regions."""

    def warm_up(self, device: torch.device) -> None:
        """Call each of them, on any values, with the types and last dimensions that training will use."""
        raise NotImplementedError


def inductor(function: Callable[..., T]) -> Callable[..., T]:
    # A pool of compiling processes for each rank would crowd the host.
    return torch.compile(function, dynamic=False, options={"compile_threads": 1})


def compile_regions(model: nn.Module, device: torch.device, compiler: Callable[..., Any] = inductor) -> None:
    """Compile the regions that `model` uses. If that fails, as on a host with no C compiler, it warns."""
    token = _compiler.set(compiler)
    try:
        with torch.enable_grad():
            for module in model.modules():
                if isinstance(module, Fusing):
                    module.warm_up(device)
    except torch.AcceleratorError:
        raise
    except RuntimeError as error:
        warnings.warn(f"torch.compile failed, so some kernels stay unfused and slower: {error}", stacklevel=2)
    finally:
        _compiler.reset(token)
