"""Reading a DeepSpeed config: what is refused, the sizes of its batch, and our own section of it."""

import os
from collections.abc import Mapping
from typing import Any

from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError
from deepspeed.runtime.tensor_parallel.init_utils import load_ds_config

from moe.architecture import ExpertParallel
from nonuniform.config.schema import Settings, parse
from nonuniform.errors import InputError

SECTION = "nonuniform"
_OFF = (None, False)
# A key, what it turns on, and the values that leave it off.
_REFUSED: list[tuple[str, str, tuple[Any, ...]]] = [
    ("zero_optimization.offload_optimizer.device", "optimizer offload", (None, "none")),
    ("zero_optimization.offload_param.device", "parameter offload", (None, "none")),
    ("zero_optimization.cpu_offload", "optimizer offload", _OFF),
    ("zero_optimization.cpu_offload_param", "parameter offload", _OFF),
    ("zero_optimization.zenflow", "ZenFlow offload", (None,)),
    ("zero_optimization.reflow", "Reflow offload", (None,)),
    ("zero_optimization.zero_quantized_weights", "ZeRO++", _OFF),
    ("zero_optimization.zero_quantized_gradients", "ZeRO++", _OFF),
    ("fp16.enabled", "fp16 with loss scaling (bf16 is supported)", _OFF),
    ("torch_autocast.enabled", "autocast by the engine (bf16 is supported)", _OFF),
    ("tensor_parallel.autotp_size", "tensor parallelism", (None, 0, 1)),
    ("expert_parallel.expert_tensor_parallel_size", "tensor parallelism", (None, 1)),
    ("expert_parallel.comm_backend", "dispatch by DeepEP", (None, "comm")),
    ("expert_parallel.deferred_dw_flush_period", "deferring weight gradients", (None, 1)),
    ("sequence_parallel_size", "sequence parallelism", (None, 1)),
    ("hybrid_engine.enabled", "the hybrid engine", _OFF),
    ("compile.deepcompile", "DeepCompile", _OFF),
    ("autotuning.enabled", "autotuning", _OFF),
    ("flops_profiler.enabled", "the flops profiler", _OFF),
    ("data_efficiency.enabled", "curriculum learning and random-LTD", _OFF),
    ("quantization.subchannel.enabled", "quantized training", _OFF),
    ("gradient_allreduce_op", "summing gradients over ranks", (None, "mean")),
    ("sparse_gradients", "sparse gradients", _OFF),
    ("checkpoint.load_universal", "loading universal checkpoints", _OFF),
    ("checkpoint.use_node_local_storage", "checkpoints on each host's own disk", _OFF),
]


class PluginSettings(Settings):
    parallel: ExpertParallel = ExpertParallel()


def read_config(args: Any, config: Any) -> dict[str, Any]:
    """The config, from an argument or from `--deepspeed_config`, unless it asks for something that we refuse."""
    flagged = getattr(args, "deepspeed_config", None)
    if (config is None) == (flagged is None):
        raise InputError("give initialize one config: either config=... or --deepspeed_config")
    config = flagged if config is None else config
    try:
        values = dict(load_ds_config(os.fspath(config) if isinstance(config, os.PathLike) else config))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot read the DeepSpeed config {config!s:.200}: {error!s:.200}") from None
    if (stage := _lookup(values, "zero_optimization.stage")) not in (None, 0, 1, 2):
        raise InputError(f"zero_optimization.stage is {stage}, but ZeRO-3 is not supported; use stage 0, 1 or 2")
    for key, feature, off in _REFUSED:
        if (value := _lookup(values, key)) not in off:
            raise InputError(f"{key} is {value!r}, but nonuniform does not support {feature}; remove the key")
    return values


def _lookup(values: Any, key: str) -> Any:
    for part in key.split("."):
        values = values.get(part) if isinstance(values, Mapping) else None
    return values


class Config(DeepSpeedConfig):
    """DeepSpeed's own, except that the number of ranks need not divide the batch."""

    train_batch_size: int
    train_micro_batch_size_per_gpu: int
    gradient_accumulation_steps: int

    def __init__(self, values: dict[str, Any]) -> None:
        try:
            super().__init__(values)
        except (AssertionError, DeepSpeedConfigError, TypeError, ValueError) as error:
            raise InputError(f"the DeepSpeed config is not valid: {error}") from None

    def _configure_train_batch_size(self) -> None:
        keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        total, micro, passes = sizes = [getattr(self, key) for key in keys]
        for key, size in zip(keys, sizes, strict=True):
            if size is not None and not (isinstance(size, int) and size > 0):
                raise ValueError(f"{key} must be a whole number from 1, not {size!r}")
        if total is None and micro is None:
            raise ValueError("give train_batch_size or train_micro_batch_size_per_gpu")
        total = total or micro * (passes or 1) * self.world_size
        if passes is None:
            most = max(total // (micro * self.world_size), 1) if micro else 1
            passes = next(count for count in range(most, 0, -1) if total % count == 0)
        if total % passes:
            raise ValueError(f"gradient_accumulation_steps ({passes}) must divide train_batch_size ({total})")
        self.train_batch_size, self.gradient_accumulation_steps = total, passes
        self.train_micro_batch_size_per_gpu = micro or -(-total // (passes * self.world_size))


def read_settings(section: Any, world: int, ep_size: int, zero_stage: int) -> PluginSettings:
    """Our section. Each rank is a replica; an expert group has `ep_size` ranks, or the next count that fits."""
    section = {} if section is None else section
    if isinstance(section, Mapping) and isinstance(parallel := section.get("parallel") or {}, Mapping):
        ep = next(size for size in range(min(ep_size, world), world + 1) if world % size == 0)
        given = {key: value for key, value in parallel.items() if value is not None}
        if given.get("tp", 1) != 1:
            raise InputError(f"{SECTION}.parallel.tp must be 1: tensor parallelism is not supported under DeepSpeed")
        section = {**section, "parallel": {"dp": world, "ep": ep, "shard_optimizer": zero_stage > 0} | given}
    try:
        return parse(PluginSettings, section)
    except InputError as error:
        raise InputError(f'in the "{SECTION}" section of the DeepSpeed config: {error}') from None
