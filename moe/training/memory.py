"""The least memory that a run needs, from its config alone, so that one that cannot fit is refused at once."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from moe.integrations.huggingface.names import Stored, stored_tensors
from moe.training.config import Config
from nonuniform.errors import InputError

MOST_BYTES = 100 * 10**12
"""No machine gives one rank as much."""
_VALUE_BYTES = {"bfloat16": 2, "float32": 4, "float64": 8}
_SMALLER_MODEL = (
    "lower the model's sizes (model.hidden_size, num_hidden_layers, num_experts, moe_intermediate_size, vocab_size, "
    "num_attention_heads, head_dim), or spread it over more devices with parallel.tp, ep, pp and fsdp"
)


class Duty(NamedTuple):
    """What one rank does in a step."""

    chunks: Sequence[int]
    passes: int
    sequences: float
    """Of its replica's largest pass."""
    whole: float = 1.0
    """The share of its TP group that works."""
    pooled: bool = False
    borrowed: float = 0.0
    """The sequences' worth of tokens that it takes from lenders in that pass, as a mean over the layers."""
    stride: float = 1.0
    """As in `Shares`."""


def least_state_bytes(config: Config) -> int:
    """A lower bound on the weights, gradients and optimizer state of the average rank. The type must be settled."""
    parallel = config.parallel
    replicated, split, experts = _parameters(config)
    held = (replicated + split // parallel.tp + experts // (parallel.ep or parallel.tp)) // parallel.pp
    owned = (replicated + split + experts) // parallel.world if parallel.shard_optimizer or parallel.fsdp else held
    if parallel.fsdp:
        held = owned
    weight = _VALUE_BYTES[config.train.dtype]
    wide = max(weight, 4)
    master = wide if wide > weight else 0
    # Muon keeps one moment, and for a while a direction in the weight's type.
    moments = wide + (weight if config.train.optimizer == "muon" else wide)
    return held * (weight + wide) + owned * (moments + master)


def least_activation_bytes(config: Config) -> int:
    """A lower bound for the average rank: each layer's input is kept for backward, also if the rest is recomputed."""
    sequences = min(config.train.micro_batch * config.parallel.dp, config.train.global_batch)
    values = sequences * config.data.seq_len * config.model.hidden_size * config.model.num_hidden_layers
    return values * _VALUE_BYTES[config.train.dtype] // config.parallel.world


def least_run_bytes(config: Config) -> int:
    return least_state_bytes(config) + least_activation_bytes(config)


def check_model_fits(config: Config) -> None:
    """Raise an `InputError` if the model is too large for any machine, or for `resilience.memory_limit_gb`."""
    state = least_state_bytes(config)
    if state > MOST_BYTES:
        raise InputError(
            f"the model is too large for any machine: each rank would need over {MOST_BYTES // 10**12} TB of memory; "
            f"{_SMALLER_MODEL}"
        )
    check_memory_limit(config, state)


def check_memory_limit(config: Config, state: int) -> None:
    """Raise an `InputError` if a healthy rank with `state` bytes would be over `resilience.memory_limit_gb`."""
    limit = config.resilience.memory_limit_gb
    if limit is not None and state > limit * 1e9:
        raise InputError(
            f"resilience.memory_limit_gb is {limit:g}, but a rank needs at least {size(state)} before any failure; "
            f"raise the limit, {_SMALLER_MODEL}"
        )


def check_run_fits(config: Config, ranks: int, available: int, where: str) -> None:
    """Raise an `InputError` if `ranks` ranks cannot fit in the `available` bytes of `where`."""
    state = ranks * least_state_bytes(config)
    activations = ranks * least_activation_bytes(config)
    if state + activations <= available:
        return
    mend = _SMALLER_MODEL if state >= activations else "lower data.seq_len or train.micro_batch"
    raise InputError(
        f"the run is too large for {where}, which has {size(available)} of memory: it needs at least {size(state)} "
        f"there for the model and its optimizer, and {size(activations)} for activations; {mend}"
    )


def host_bytes() -> int | None:
    """This host's memory and swap space, if it tells."""
    try:
        lines = Path("/proc/meminfo").read_text().splitlines()
    except OSError:
        return None
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("MemTotal:", "SwapTotal:"))) or None


def size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.2f} MB"


def _parameters(config: Config) -> tuple[int, int, int]:
    """The routers', which every rank has, those that a TP group at best splits, and the experts'."""
    gated = config.megatron is None or config.megatron.gated_linear_unit
    routers = split = experts = 0
    for name, stored in stored_tensors(config.model).items():
        if not isinstance(stored, Stored):
            values = config.model.num_experts * math.prod(stored.unit_shape)
            experts += values // 2 if name.endswith(".gate_up") and not gated else values
        elif name.endswith(".router.weight"):
            routers += math.prod(stored.shape)
        elif len(stored.shape) > 1 and (gated or not name.endswith(".gate")):  # Megatron may lack norms and biases.
            split += math.prod(stored.shape)
    return routers, split, experts
