"""DeepSpeed's own set-up of the model, optimizer and scheduler, without the parts that talk to other ranks."""

from typing import Any
from unittest import mock

import torch
from deepspeed import DeepSpeedEngine, set_optimizer_flags
from deepspeed.accelerator import get_accelerator
from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer
from deepspeed.moe.layer import MoE
from deepspeed.runtime import engine as stock
from torch import nn

from moe.integrations.deepspeed.autoep import repack
from moe.integrations.deepspeed.config import Config
from moe.integrations.deepspeed.zero_init import take_parts


class LocalEngine(DeepSpeedEngine):
    """A newcomer must be able to build it alone, and none of its process groups could be abandoned."""

    def __init__(
        self,
        args: Any,
        model: nn.Module,
        optimizer: Any,
        model_parameters: Any,
        lr_scheduler: Any,
        collate_fn: Any,
        values: dict[str, Any],
        device: torch.device,
    ) -> None:
        self._slot_device = device
        set_optimizer_flags(config := Config(values), model)
        parameters = None if model_parameters is None else list(model_parameters)
        super().__init__(
            args,
            model,
            optimizer,
            parameters,
            None,
            lr_scheduler,
            collate_fn=collate_fn,
            config=values,
            config_class=config,
        )

    def get_optimizer_configuration(self, parameters: dict[str, Any], adam_w_mode: bool, **options: Any) -> Any:
        """torch's fused kernel for the config's Adam: the same update, and nothing to compile."""
        if parameters.get("torch_adam") or not parameters.get("bias_correction", True):
            return super().get_optimizer_configuration(parameters, adam_w_mode, **options)
        for key in ("torch_adam", "bias_correction", "set_grad_none", "fp32_optimizer_states"):
            parameters.pop(key, None)
        parameters.setdefault("weight_decay", 0.0)
        return torch.optim.AdamW if adam_w_mode else torch.optim.Adam, {"fused": True}

    def _set_distributed_vars(self, args: Any) -> None:
        """Stock takes the GPU of LOCAL_RANK, which is another rank's once indices have shifted."""
        self.device = self._slot_device
        self.world_size = torch.distributed.get_world_size()
        self.global_rank = torch.distributed.get_rank()

    def _do_sanity_check(self) -> None:
        """torch computes in float16 on any CPU, though stock accepts only those that are fast at it."""
        with mock.patch.object(get_accelerator(), "is_fp16_supported", lambda: True):
            super()._do_sanity_check()

    def _configure_expert_parallel(self, model: nn.Module, collect_sources: Any = None) -> Any:
        return repack(model, self._config.expert_parallel_config, self._config.global_rank, self._config.world_size)

    def _configure_distributed_model(self, model: nn.Module) -> None:
        self._set_client_model(model)
        self.zero_init_parts = take_parts(model)
        if self.bfloat16_enabled() or self.fp16_enabled():
            dtype, buffer_dtype = self._mixed_precision_dtypes()
            kept = stock.keep_in_fp32_pattern(model, self._config.keep_in_fp32_modules, dtype)
            self._cast_module_mixed_precision(dtype, buffer_dtype, False, kept, self._keeps_params_in_fp32())
        model.to(self.device)
        self.num_experts = [m.num_experts for m in model.modules() if isinstance(m, MoE | AutoEPMoELayer)]
        self.has_moe_layers = bool(self.num_experts)
        self.dp_world_size = self.seq_dp_world_size = self.world_size
        self.mp_world_size = self.sequence_parallel_size = 1
        self.seq_data_parallel_group, self.checkpoint_mp_rank = None, 0

    def _forward_prologue(self, *args: Any, **kwargs: Any) -> Any:
        """Without ZeRO-3's search for weights that are used outside their modules, which the job notices itself."""
        with mock.patch.object(self, "zero_optimization_partition_weights", lambda: False):
            return super()._forward_prologue(*args, **kwargs)

    def _do_optimizer_sanity_check(self, basic_optimizer: Any) -> None:
        """No wrapper: the job keeps the master weights and shards the state."""

    def _configure_checkpointing(self) -> None:
        self.checkpoint_engine = stock.TorchCheckpointEngine()
