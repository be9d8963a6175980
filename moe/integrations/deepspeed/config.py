"""Reading a DeepSpeed config: what is refused, the sizes of its batch, and our own section of it."""

import os
from collections.abc import Mapping
from typing import Any

from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError
from deepspeed.runtime.tensor_parallel.init_utils import load_ds_config

from moe.architecture import ExpertParallel
from nonuniform.config.schema import MAX_SHARDING_RANKS, Settings, parse
from nonuniform.errors import InputError

SECTION = "nonuniform"
_OFF = (None, False)
# A key, what it turns on, and the values that leave it off.
REFUSED_KEYS: list[tuple[str, str, tuple[Any, ...]]] = [
    ("zero_optimization.offload_optimizer.device", "optimizer offload", (None, "none")),
    ("zero_optimization.offload_param.device", "parameter offload", (None, "none")),
    ("zero_optimization.cpu_offload", "optimizer offload", _OFF),
    ("zero_optimization.cpu_offload_param", "parameter offload", _OFF),
    ("zero_optimization.zenflow", "ZenFlow offload", (None,)),
    ("zero_optimization.reflow", "Reflow offload", (None,)),
    ("zero_optimization.zero_quantized_weights", "ZeRO++", _OFF),
    ("zero_optimization.zero_quantized_gradients", "ZeRO++", _OFF),
    ("torch_autocast.enabled", "autocast by the engine (bf16 and fp16 are supported)", _OFF),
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
    ("quantization.torchao.fp8", "quantized training", (None, {})),
    ("quantization.torchao.hifloat8", "quantized training", (None, {})),
    ("low_precision", "quantized training", (None, {})),
    ("hifloat8", "quantized training", (None, {})),
    ("weight_quantization", "quantized weights", (None, {})),
    ("compile.autoep_non_moe", "compiling around AutoEP's own layers", _OFF),
    ("gradient_allreduce_op", "summing gradients over ranks", (None, "mean")),
    ("sparse_gradients", "sparse gradients", _OFF),
    ("checkpoint.load_universal", "loading universal checkpoints", _OFF),
    ("checkpoint.use_node_local_storage", "checkpoints on each host's own disk", _OFF),
]
# A key that works in stock, what happens instead, and the values with which nothing differs.
_FLOAT32 = "master weights, moments and gradient sums are float32"
_NO_TIMERS = "stock's timers do not run; the event log has each step's times"
_OWN_WRITER = "the job writes its checkpoints itself"
REPLACED_KEYS: list[tuple[str, str, tuple[Any, ...]]] = [
    ("fp16.fp16_master_weights_and_grads", _FLOAT32, _OFF),
    ("bf16.bf16_master_weights_and_grads", _FLOAT32, _OFF),
    ("bf16.bf16_optimizer_states", _FLOAT32, _OFF),
    ("data_types.grad_accum_dtype", _FLOAT32, (None, "fp32")),
    ("communication_data_type", _FLOAT32, (None, "fp32")),
    ("zero_optimization.load_from_fp32_weights", "a load always takes the master weights", (None, True)),
    ("zero_optimization.elastic_checkpoint", _OWN_WRITER, _OFF),
    ("checkpoint.writer", _OWN_WRITER, (None,)),
    ("datastates_ckpt", _OWN_WRITER, _OFF),
    ("wall_clock_breakdown", _NO_TIMERS, _OFF),
    ("comms_logger.enabled", "only the script's own collectives are logged", _OFF),
    ("use_data_before_expert_parallelism", "the job places the experts itself", _OFF),
    ("memory_breakdown", _NO_TIMERS, _OFF),
]
_BY_LAYER = "it fetches whole layers, one ahead, and keeps vectors and buffers on every rank"
REFUSED_UNDER_ZERO3: list[tuple[str, str, tuple[Any, ...]]] = [
    ("zero_optimization.zero_hpz_partition_size", "ZeRO++", (None, 1)),
    ("zero_optimization.zero_quantized_nontrainable_weights", "ZeRO++", _OFF),
]
ZERO3_TUNING = [
    "prefetch_bucket_size",
    "param_persistence_threshold",
    "model_persistence_threshold",
    "max_live_parameters",
    "max_reuse_distance",
    "module_granularity_threshold",
    "use_all_reduce_for_fetch_params",
    "allgather_sequential",
    "leaf_module",
]
"""Keys of `zero_optimization`, with or without `stage3_` in front, for when and how stock fetches weights."""
# A key of our `parallel` section, the values that are served, and why the others are not.
REFUSED_PARALLEL: list[tuple[str, tuple[Any, ...], str]] = [
    ("tp", (1,), "tensor parallelism is not supported under DeepSpeed"),
    ("pp", (1,), "pipelines are not supported under DeepSpeed"),
    ("interleave", (1,), "pipelines are not supported under DeepSpeed"),
    ("degrees", ({},), "tensor parallelism is not supported under DeepSpeed"),
    ("lend_tokens", ("auto", False), "under DeepSpeed the ranks share out whole samples"),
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
    if (stage := _lookup(values, "zero_optimization.stage")) not in (None, 0, 1, 2, 3):
        raise InputError(f"zero_optimization.stage is {stage!r}; use 0, 1, 2 or 3")
    for key, feature, off in REFUSED_KEYS + REFUSED_UNDER_ZERO3 * (stage == 3):
        if (value := _lookup(values, key)) not in off:
            raise InputError(f"{key} is {value!r}, but nonuniform does not support {feature}; remove the key")
    return values


def zero_stage(values: Mapping[str, Any]) -> int:
    return _lookup(values, "zero_optimization.stage") or 0


def replaced_keys(values: Mapping[str, Any]) -> list[str]:
    """A sentence for each key that asks for something that the job does in another way."""
    values = {"bf16": values.get("bfloat16"), **values}  # Its older name.
    asked = ((key, instead) for key, instead, off in REPLACED_KEYS if _lookup(values, key) not in off)
    sentences = [f"{key} is not followed: {instead}" for key, instead in asked]
    if zero_stage(values) == 3:
        tuning = [key for key in values["zero_optimization"] if key.removeprefix("stage3_") in ZERO3_TUNING]
        sentences += [f"in zero_optimization, the job does not follow {', '.join(tuning)}: {_BY_LAYER}"] * bool(tuning)
    return sentences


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
        for key, served, reason in REFUSED_PARALLEL:
            if key in given and given[key] not in served:
                raise InputError(f"{SECTION}.parallel.{key} is {given[key]!r}, but {reason}; remove the key")
        defaults = {"dp": world, "ep": ep, "shard_optimizer": zero_stage > 0}
        parallel = defaults | given | {"lend_tokens": False}
        section = {**section, "parallel": parallel | _sharding(given, world, zero_stage)}
    try:
        return parse(PluginSettings, section)
    except InputError as error:
        raise InputError(f'in the "{SECTION}" section of the DeepSpeed config: {error}') from None


def _sharding(given: Mapping[str, Any], world: int, zero_stage: int) -> dict[str, Any]:
    """The keys of `parallel` that follow from the ZeRO stage and the `given` ones."""
    served: tuple[Any, ...] = {2: ("gradients", False), 3: (True,)}.get(zero_stage, (False,))
    if given.get("fsdp", served[0]) not in served:
        raise InputError(
            f"{SECTION}.parallel.fsdp is {given['fsdp']!r}, but zero_optimization.stage is {zero_stage}; "
            "remove the key, since the stage says what is sharded"
        )
    copies = given.get("state_copies", 2)
    keys: dict[str, Any] = {"fsdp": served[0]}
    owns_everything = given.get("max_dp", world) in (1, copies)  # Each rank, so that sharding would save nothing.
    most = given.get("max_dp") or world
    too_many = isinstance(most, int) and most > MAX_SHARDING_RANKS
    if zero_stage == 2 and (owns_everything or too_many or given.get("shard_optimizer") is False):
        keys["fsdp"] = False
    if zero_stage == 3:
        keys["shard_optimizer"] = False  # The vectors that stay whole then need no exchange after an update.
    if copies == 1:
        keys["expert_copies"] = 1
    return {key: value for key, value in keys.items() if key not in given}
