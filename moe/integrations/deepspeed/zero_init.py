"""A model that `deepspeed.zero.Init` has built: each rank has an equal part of every parameter, padded at its end."""

from typing import Any

import torch
from deepspeed.moe.layer import MoE
from deepspeed.runtime.zero import partition_parameters
from torch import Tensor, nn

from nonuniform.errors import InputError

_STOCK_METHODS = [
    "all_gather",
    "all_gather_coalesced",
    "partition",
    "reduce_gradients_at_owner",
    "partition_gradients",
    "aligned_size",
    "padding_size",
    "partition_numel",
    "item",
    "convert_to_zero_parameters",
    "is_external_param",
    "nvme_swapper",
]


def check_zero_init(model: nn.Module, stage: int, world: int) -> None:
    partitioned: list[Any] = [parameter for parameter in model.parameters() if hasattr(parameter, "ds_id")]
    if not partitioned:
        return
    if stage != 3:
        raise InputError(f"the model was built under zero.Init, which needs zero_optimization.stage 3, not {stage}")
    if any(isinstance(module, MoE) for module in model.modules()):
        raise InputError("zero.Init gives all ranks the same experts of a MoE layer; build the model without it")
    if any(parameter.ds_zero_partition_world_size != world for parameter in partitioned):
        raise InputError("zero.Init's data_parallel_group is not supported; leave it out")
    if any(parameter.ds_tensor.dtype != parameter.dtype or parameter.nvme_swapper for parameter in partitioned):
        raise InputError("zero.Init with quantized weights or NVMe is not supported; leave out those arguments")


def take_parts(model: nn.Module) -> dict[Tensor, Tensor]:
    """Make its parameters ordinary ones of zeros, whose matrices take no memory. Returns this rank's part of each."""
    parts = {}
    parameter: Any
    for parameter in [parameter for parameter in model.parameters() if hasattr(parameter, "ds_id")]:
        parts[parameter], shape = parameter.ds_tensor.detach(), parameter.ds_shape
        for name in [name for name in vars(parameter) if name.startswith("ds_") or name in _STOCK_METHODS]:
            delattr(parameter, name)
        parameter.data = parameter.new_zeros(()).expand(shape) if len(shape) > 1 else parameter.new_zeros(shape)
    return parts


def end_zero_init() -> None:
    """Undo what it does to torch: for good to `linear`, and to new tensors if `initialize` is called inside it."""
    partition_parameters.shutdown_init_context()
    if torch.nn.functional.linear is partition_parameters.zero3_linear_wrap:
        torch.nn.functional.linear = partition_parameters.InsertPostInitMethodToModuleSubClasses.linear_bk
