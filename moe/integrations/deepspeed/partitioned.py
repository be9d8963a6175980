"""What marks a parameter as one of ZeRO-3's: the `ds_*` attributes, `safe_*`, and its entry in a state dict."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from typing import Any

from deepspeed import utils
from deepspeed.runtime.zero import ZeroParamStatus
from torch import Tensor, distributed, nn

from moe.integrations.deepspeed.experts import AdoptedExperts
from moe.integrations.deepspeed.surface import refusal
from nonuniform.partition.layout import Ints
from nonuniform.state.model import ModelState
from nonuniform.state.sharded import ShardedTensor
from nonuniform.torch_private import wrap_saving

TENSOR = "_job_tensor"
"""The attribute of a parameter that has the job's record of it."""
_NO_PARTS = "safe_get_local_* and safe_set_local_* are not supported, as a rank's part changes; use safe_*_full_*"
_BY_HAND = "a parameter's all_gather and partition are not supported; use deepspeed.zero.GatheredParameters"
_ids = count(1 << 32)  # Apart from those of zero.Init.


class _Optimizer:
    """Under ZeRO-3, `safe_*` call these. They go to the methods that `SafeAccess` has put on a trained parameter."""

    def get_full_hp_param(self, parameter: Any, key: str | None = None) -> Tensor | None:
        return parameter.get_full_hp_param(key) if _is_trained(parameter) else None

    def set_full_hp_param(self, *_: Any) -> None:
        """`safe_set_*` go on to call the parameter's own method."""

    def get_fp32_grad_for_param(self, parameter: Any) -> Tensor | None:
        return parameter.get_full_hp_grad() if _is_trained(parameter) else None

    def set_fp32_grad_for_param(self, value: Tensor, parameter: Any) -> None:
        if _is_trained(parameter):
            parameter.set_full_hp_grad(value)

    def update_fp32_grad_for_param_vectorized(self, update: Callable[..., Tensor], parameters: Iterable[Any]) -> None:
        for parameter in filter(_is_trained, parameters):
            parameter.set_full_hp_grad(update(utils.safe_get_full_grad(parameter), parameter))

    get_local_fp32_param = get_local_fp32_grad_for_param = refusal(_NO_PARTS)
    set_local_hp_param = set_local_grad_for_param = refusal(_NO_PARTS)


def _is_trained(parameter: Tensor) -> bool:
    return hasattr(parameter, "_hp_mapping")


def mark_as_partitioned(model: nn.Module, state: ModelState) -> None:
    """Call it once the script's process group is the job's."""
    for shard, tensor in state.model_tensors():
        if isinstance(shard, AdoptedExperts):
            continue
        if not tensor.is_buffer:
            vars(tensor.parameter).update(_marks(tensor, None, tensor.parameter))
    for module in model.modules():
        if isinstance(module, AdoptedExperts):
            module.mark_parameters(_marks)
            module.register_state_dict_post_hook(lambda *given: _empty_hidden_experts(state, *given))
        elif any(_is_hidden(state, parameter) for parameter in module.parameters(recurse=False)):
            wrap_saving(module, partial(_save, state))


def _marks(tensor: ShardedTensor, _: Ints | None, parameter: Tensor) -> dict[str, Any]:
    return {
        TENSOR: tensor,
        "ds_id": next(_ids),
        "ds_shape": parameter.shape,
        "ds_numel": parameter.numel(),
        "ds_status": ZeroParamStatus.NOT_AVAILABLE,
        "ds_persist": False,
        "ds_active_sub_modules": set(),
        "ds_process_group": distributed.group.WORLD,
        "_z3_optimizer": _Optimizer(),
        **dict.fromkeys(["all_gather", "partition"], refusal(_BY_HAND)),
    }


def _is_hidden(state: ModelState, value: object) -> bool:
    weight = state.fetcher.weights.get(getattr(value, TENSOR, None))  # type: ignore[arg-type]
    return weight is not None and not weight.is_shown


def _save(state: ModelState, save: Callable[..., None], destination: dict[str, Any], prefix: str, keep: bool) -> None:
    """As in stock, a weight that is not gathered is empty."""
    own: dict[str, Any] = {}
    save(own, prefix, True)
    for key, value in own.items():
        if isinstance(value, Tensor) and not keep:
            value = value.new_empty(0) if _is_hidden(state, value) else value.detach()
        destination[key] = value


def _empty_hidden_experts(state: ModelState, experts: Any, destination: dict[str, Any], prefix: str, _: Any) -> None:
    for expert in experts.ids.tolist():
        for key, name in experts.stock_keys(expert).items():
            weight = state.fetcher.weights.get(experts.tensors[name])
            key = prefix + key.removeprefix(f"{experts.name}.")
            if weight is not None and not weight.is_shown:
                destination[key] = destination[key].new_empty(0)
