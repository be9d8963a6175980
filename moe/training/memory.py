"""The least memory that a run needs, from its config alone, so that one that cannot fit is refused at once."""

from pathlib import Path

from moe.training.config import Config
from nonuniform.errors import InputError

MOST_BYTES = 100 * 10**12
"""No machine gives one rank as much."""
_VALUE_BYTES = {"bfloat16": 2, "float32": 4, "float64": 8}
_SMALLER_MODEL = (
    "lower the model's sizes (model.hidden_size, num_hidden_layers, num_experts, moe_intermediate_size, vocab_size, "
    "num_attention_heads, head_dim), or spread it over more devices with parallel.tp and parallel.ep"
)


def least_state_bytes(config: Config) -> int:
    """A lower bound on the weights, gradients and optimizer state of the average rank. The type must be settled."""
    parallel = config.parallel
    replicated, split, experts = _parameters(config)
    held = replicated + split // parallel.tp + experts // (parallel.ep or parallel.tp)
    owned = (replicated + split + experts) // parallel.world if parallel.shard_optimizer else held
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
    """Those on every rank, those split over a TP group, and those of the experts. Norms and biases are left out."""
    model = config.model
    dense_layers = len(set(model.mlp_only_layers))
    moe_layers = model.num_hidden_layers - dense_layers
    matrices = 3 if config.megatron is None or config.megatron.gated_linear_unit else 2
    vocabulary = model.vocab_size * (1 if model.tie_word_embeddings else 2)
    attention = model.num_hidden_layers * 2 * (model.num_attention_heads + model.kv_heads) * model.head_size
    mlp = matrices * (dense_layers * model.intermediate_size + moe_layers * model.shared_expert_intermediate_size)
    routers = moe_layers * model.num_experts
    experts = routers * matrices * model.moe_intermediate_size
    return routers * model.hidden_size, (vocabulary + attention + mlp) * model.hidden_size, experts * model.hidden_size
