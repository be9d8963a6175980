"""What the trainer tells the log of a step's size, from which the coordinator gets its speed and MFU."""

from moe.models.flops import flops_per_token
from moe.training.config import Config


def work_fields(config: Config, samples: int) -> dict[str, float]:
    """Prompts and padding count, since they are computed like other tokens."""
    tokens = samples * config.data.seq_len
    gated = config.megatron is None or config.megatron.gated_linear_unit
    return {"input_tokens": tokens, "flops": tokens * flops_per_token(config.model, config.data.seq_len, gated)}
