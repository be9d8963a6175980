"""Transformer Engine's grouped linear as the experts' matrix product. See docs/megatron.md.

The launcher imports this module, so torch and Transformer Engine are imported only where they are used.
"""

from collections.abc import Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nonuniform.errors import InputError
from nonuniform.partition.layout import Ints

if TYPE_CHECKING:
    from torch import Tensor

    from moe.layers.grouped import GroupedLinear

__all__ = ["ExpertBackend", "check_backend", "expert_linear"]

ExpertBackend = Literal["torch", "transformer_engine", "transformer_engine_fp8"]
_FP8_MULTIPLE = 16


def expert_linear(backend: ExpertBackend) -> "GroupedLinear":
    """The product that `Experts` takes as `linear`."""
    from moe.layers.grouped import grouped_linear

    if backend == "torch":
        return grouped_linear
    _refuse(backend, _missing(backend))
    return partial(_grouped_linear, fp8=backend == "transformer_engine_fp8")


def check_backend(backend: ExpertBackend, dtype: str, widths: Mapping[str, int], device: str = "auto") -> None:
    """Raise an `InputError` with all that keeps `backend` from running here. `widths` are the experts', by key."""
    if backend == "torch":
        return
    needs = _missing(backend)
    if device == "cpu":
        needs.append("parallel.device set to auto or cuda")
    if dtype != "bfloat16":
        needs.append(f"train.dtype=bfloat16, not {dtype}")
    if backend == "transformer_engine_fp8":
        needs += [
            f"{key} to be a multiple of {_FP8_MULTIPLE}, not {n}" for key, n in widths.items() if n % _FP8_MULTIPLE
        ]
    _refuse(backend, needs)


def _missing(backend: ExpertBackend) -> list[str]:
    import torch

    needs = [] if torch.cuda.device_count() else ["an NVIDIA GPU, and torch sees none"]
    try:
        import transformer_engine.pytorch as te
    except (ImportError, RuntimeError, OSError) as error:  # The last two come from a package without its CUDA core.
        return [*needs, f"Transformer Engine: pip install --no-build-isolation '.[transformer-engine]' ({error})"]
    if not needs and backend == "transformer_engine_fp8":
        available, reason = te.is_fp8_available(return_reason=True)
        return [] if available else [f"a GPU with FP8 ({reason})"]
    return needs


def _refuse(backend: ExpertBackend, needs: list[str]) -> None:
    if needs:
        listed = "".join(f"\n  - {need}" for need in needs)
        raise InputError(f"model.expert_backend is {backend}; set it to torch, or provide what it needs:{listed}")


def _grouped_linear(rows: "Tensor", weights: "Tensor", sizes: Ints, fp8: bool) -> "Tensor":
    """[rows, in] and [experts, out, in] -> [rows, out]. Expert e takes the next `sizes[e]` rows."""
    import torch
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import Float8CurrentScaling

    from moe.layers.grouped import grouped_linear, zero_idle_gradients
    from nonuniform.copies import to_device

    if len(rows) == 0:
        return grouped_linear(rows, weights, sizes)
    module = _weightless_module(*weights.shape, weights.dtype)
    lent = {f"weight{expert}": weight for expert, weight in enumerate(zero_idle_gradients(weights, sizes).unbind())}
    lent |= {f"bias{expert}": weights.new_empty(0) for expert in range(len(weights))}
    if not fp8:
        return torch.func.functional_call(module, lent, (rows, sizes.tolist()))
    padded_sizes, places = pad_groups(sizes, _FP8_MULTIPLE)
    index = to_device(places, rows.device)
    padded = rows.new_zeros(int(padded_sizes.sum()), rows.shape[1]).index_copy(0, index, rows)
    # Current scaling takes each scale from the tensor at hand: there is no history to move, save or roll back.
    with te.autocast(recipe=Float8CurrentScaling()):
        return torch.func.functional_call(module, lent, (padded, padded_sizes.tolist())).index_select(0, index)


@cache
def _weightless_module(experts: int, outputs: int, inputs: int, dtype: Any) -> Any:
    """It borrows the weights for each call, because experts move and a rank's number of them changes."""
    import transformer_engine.pytorch as te

    return te.GroupedLinear(experts, inputs, outputs, bias=False, params_dtype=dtype, device="meta")


def pad_groups(sizes: Ints, multiple: int) -> tuple[Ints, Ints]:
    """Each of `sizes` rounded up to a `multiple`, and each row's place among the padded rows."""
    padding = -sizes % multiple
    return sizes + padding, np.arange(sizes.sum()) + np.repeat(padding.cumsum() - padding, sizes)
