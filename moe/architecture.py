"""The sizes and options of a MoE language model, under Qwen3-MoE's config names."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nonuniform.config.schema import Parallel, Section
from nonuniform.errors import InputError

Family = Literal["qwen3_moe", "mixtral", "olmoe"]


class Architecture(Section):
    model_type: Family = "qwen3_moe"
    """Decides the query and key norms, and the format of an export."""
    hidden_size: int = Field(default=128, gt=0, le=1 << 20)
    num_hidden_layers: int = Field(default=2, gt=0, le=4096)
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    vocab_size: int = Field(default=256, gt=0, le=1 << 24)
    intermediate_size: int = Field(default=256, gt=0, le=1 << 24)
    moe_intermediate_size: int = Field(default=128, gt=0, le=1 << 24)
    shared_expert_intermediate_size: int = Field(default=0, ge=0, le=1 << 24)
    num_experts: int = Field(default=8, gt=0, le=1 << 16)
    num_experts_per_tok: PositiveInt = 2
    mlp_only_layers: list[NonNegativeInt] = Field(default_factory=list)
    norm_topk_prob: bool = False
    """Mixtral always does."""
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    clip_qkv: PositiveFloat | None = None
    tie_word_embeddings: bool = False
    pad_token_id: NonNegativeInt | None = None
    initializer_range: PositiveFloat = 0.02

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        heads, layers = self.num_attention_heads, self.num_hidden_layers
        if heads % self.kv_heads:
            raise ValueError(
                f"model.num_key_value_heads ({self.kv_heads}) must divide model.num_attention_heads ({heads})"
            )
        if self.head_dim is None and self.hidden_size % heads:
            raise ValueError(
                f"model.num_attention_heads ({heads}) must divide model.hidden_size ({self.hidden_size}), "
                "unless model.head_dim is set"
            )
        if self.head_size % 2:
            raise ValueError(
                f"model.head_dim (by default hidden_size / num_attention_heads) is {self.head_size}; "
                "rotary embeddings need it even"
            )
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(
                f"model.num_experts_per_tok ({self.num_experts_per_tok}) cannot exceed "
                f"model.num_experts ({self.num_experts})"
            )
        if any(layer >= layers for layer in self.mlp_only_layers):
            raise ValueError(f"model.mlp_only_layers is {self.mlp_only_layers}, but the layers are 0 to {layers - 1}")
        return self


class Routing(Section):
    aux_loss_coef: NonNegativeFloat = 0.01
    z_loss_coef: NonNegativeFloat = 0.0
    bias_update_rate: NonNegativeFloat = 0.0
    jitter: float = Field(default=0.0, ge=0, lt=1)
    """In training, the router's input is scaled by noise from [1 - jitter, 1 + jitter]."""


class ExpertParallel(Parallel):
    """The `parallel` section of a job with experts."""

    expert_copies: PositiveInt | None = None
    spare_experts: NonNegativeInt = 1

    def copies(self, hosts: int = 1) -> int:
        """The failure domains that hold each expert."""
        domains = len(self.layout(hosts).domain_ranks)
        if (self.expert_copies or 0) > domains:
            raise InputError(
                f"parallel.expert_copies is {self.expert_copies}, but the job has {domains} failure "
                "domain(s); lower it, or add replicas or hosts"
            )
        return self.expert_copies or min(2, domains)
