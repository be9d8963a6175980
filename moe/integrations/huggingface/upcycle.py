"""The sizes of a dense pretrained model once each of its MLPs has become a layer of experts."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from moe.architecture import Architecture
from moe.integrations.huggingface.config import beyond_format
from nonuniform.config.schema import Section, parse
from nonuniform.errors import InputError

# Each pair has the same attention, so only the MLPs change.
_BECOMES = {"llama": "mixtral", "qwen3": "qwen3_moe"}


class Upcycle(Section):
    num_experts: int = Field(gt=0, le=1 << 16)
    """The number of experts in each layer. Each starts as a copy of the layer's MLP."""
    num_experts_per_tok: PositiveInt = 2
    """The number of experts that the router picks for each token. Their weights sum to 1."""

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(
                f"model.upcycle.num_experts_per_tok ({self.num_experts_per_tok}) cannot exceed "
                f"model.upcycle.num_experts ({self.num_experts})"
            )
        return self

    def apply(self, dense: Architecture) -> Architecture:
        """The MoE that computes what `dense` does while its experts are copies of the MLP."""
        if (family := _BECOMES.get(dense.model_type)) is None:
            raise InputError(
                f"model.upcycle needs a dense model ({' or '.join(_BECOMES)}), but model.pretrained is a "
                f"{dense.model_type}; unset model.upcycle"
            )
        experts = {"model_type": family, "moe_intermediate_size": dense.intermediate_size, "norm_topk_prob": True}
        sizes = parse(Architecture, dict(dense) | experts | dict(self))
        if problem := beyond_format(sizes):
            raise InputError(f"model.upcycle cannot make a {family} of this model: {problem}; unset model.upcycle")
        return sizes
