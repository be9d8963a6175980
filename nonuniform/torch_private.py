"""Every use of a name that torch keeps private. test_torch_private.py checks each, and that there is no other."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

TENSOR_TO_OBJECT = "_tensor_to_object"
"""The function of `distributed_c10d` that unpickles what an object collective has received."""
ALL_GATHER_SINGLE = "_allgather_base"
"""The method of a process group that gathers into one tensor."""
BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
"""The base classes of all batch norms, and of the dropout modules."""


def gloo_group(
    store: dist.Store, index: int, size: int, where: dict[str, str], connect_timeout: timedelta
) -> dist.ProcessGroup:
    """A connected gloo group with one thread, which torch's registry of groups does not know.

    `where` names the `interface` or the `hostname` to listen on.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(**where, lazy_init=False)]
    options._threads = 1
    options._timeout = connect_timeout
    return gloo(store, index, size, options)


def all_gather_options() -> Any:
    return torch._C._distributed_c10d.AllgatherOptions()


def finished_work(result: list[Tensor]) -> dist.Work:
    """The handle of a collective that has already ended with `result`."""
    future: Any = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def backward_priority(node: Any) -> int:
    """Of the autograd nodes that are ready, backward runs the one with the highest priority first."""
    return node._sequence_nr()


def set_backward_priority(node: Any, priority: int) -> None:
    node._set_sequence_nr(priority)


def will_run(node: Any) -> bool:
    """Whether the backward pass that is under way will reach `node`."""
    return torch._C._will_engine_execute_node(node)


def will_accumulate(leaf_node: Any) -> bool:
    """Whether the backward pass that is under way adds to that leaf's `grad`. `torch.autograd.grad` does not."""
    try:
        return will_run(leaf_node)
    except RuntimeError:  # torch's answer for a leaf whose gradient is captured.
        return False


def mark_varying(tensor: Tensor, dimensions: Iterable[int]) -> None:
    """Have `torch.compile` treat these sizes as variables, unless the code needs them fixed."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dimensions))


def map_tensors(function: Callable[[Tensor], Tensor], nested: Any) -> Any:
    """`nested` with `function` applied to each tensor in its tuples, lists, dicts and registered classes."""
    return torch.utils._pytree.tree_map_only(Tensor, function, nested)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def persistent_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The module's own buffers that belong in its state dict."""
    buffers = module.named_buffers(recurse=False)
    return [(name, buffer) for name, buffer in buffers if name not in module._non_persistent_buffers_set]


def divide_all(tensors: Sequence[Tensor], divisor: float) -> None:
    """Divide in place, with few kernels."""
    torch._foreach_div_(list(tensors), divisor)


def flash_attention(
    heads: Sequence[Tensor], bounds: Sequence[Tensor], longest: int, window: int | None, scale: float
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Causal attention within segments: the result, its log-sum-exp [heads, tokens], and a state for backward.

    `heads` is the query, key and value, each [tokens, heads, width]. `bounds` has the segments' bounds among the
    queries and among the keys, each [segments + 1] in int32.
    The public `varlen_attn` does not let backward be given another log-sum-exp, which sinks need.
    """
    mixed, log_sums, *state, _ = torch.ops.aten._flash_attention_forward(
        *heads, *bounds, longest, longest, 0.0, True, False, scale=scale, **_window_sizes(window)
    )
    return mixed, log_sums, state


def flash_attention_backward(
    heads: Sequence[Tensor],
    log_sums: Tensor,
    state: Sequence[Tensor],
    bounds: Sequence[Tensor],
    longest: int,
    window: int | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value. `heads` is the result's gradient, those three, and the result."""
    return torch.ops.aten._flash_attention_backward(
        *heads, log_sums, *bounds, longest, longest, 0.0, True, *state, scale=scale, **_window_sizes(window)
    )


def _window_sizes(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


def cpu_attention(heads: Sequence[Tensor], causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """torch's fused attention for CPUs: the result, and the log-sum-exp [heads, tokens] that the public call drops.

    `heads` is the query, key and value, each [tokens, heads, width]. If it is `causal`, they have the same tokens.
    """
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    mixed, log_sums = kernel(*map(_by_head, heads), 0.0, causal, scale=scale)
    return mixed[0].transpose(0, 1), log_sums[0]


def cpu_attention_backward(heads: Sequence[Tensor], log_sums: Tensor, causal: bool, scale: float) -> list[Tensor]:
    """As `flash_attention_backward`."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    found = kernel(*map(_by_head, heads), log_sums[None], 0.0, causal, scale=scale)
    return [gradient[0].transpose(0, 1) for gradient in found]


def _by_head(heads: Tensor) -> Tensor:
    return heads.contiguous().transpose(0, 1)[None]  # The kernels assume adjacent features, and do not check.


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` on a CPU by oneDNN, outside autograd."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


def watch_loaders(taken: Callable[[Any, int], None]) -> None:
    """Call `taken` whenever a `DataLoader` yields, with its sampler and its number of batches in this epoch so far."""
    iterator: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    real = iterator.__next__

    def watched(self: Any) -> Any:
        batch = real(self)
        taken(getattr(self._index_sampler, "sampler", self._index_sampler), self._num_yielded)
        return batch

    iterator.__next__ = watched


@contextmanager
def watch_clipping(finds_nothing: Callable[[], None]) -> Iterator[None]:
    """Call `finds_nothing` whenever `clip_grad_norm_`, however it was imported, is given no gradient."""
    module: Any = torch.nn.utils.clip_grad
    real = module._get_total_norm

    def watched(gradients: list[Tensor], *arguments: Any, **options: Any) -> Tensor:
        if not gradients:
            finds_nothing()
        return real(gradients, *arguments, **options)

    module._get_total_norm = watched
    try:
        yield
    finally:
        module._get_total_norm = real


def set_last_rates(scheduler: Any, rates: list[float]) -> None:
    """Set what a scheduler's `get_last_lr` returns, if it keeps that as torch's do."""
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = rates


def shift_version(tensor: Tensor, by: int) -> None:
    """Change the count of in-place changes, by which autograd tells that a tensor is not as it was saved."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (tensor._version + by,))


def without_subclasses() -> Any:
    """A context in which no tensor's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def wrap_saving(module: nn.Module, save: Callable[..., None]) -> None:
    """Have `state_dict` get a module's own tensors from `save`, whose first argument is the usual method."""
    vars(module)["_save_to_state_dict"] = partial(save, module._save_to_state_dict)
