"""The sizes and options of a MoE language model, under Qwen3-MoE's config names."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nonuniform.config.schema import Parallel, Section
from nonuniform.errors import InputError

Family = Literal["qwen3_moe", "mixtral", "olmoe"]
Recompute = bool | Literal["attention", "mlp"]


class Architecture(Section):
    model_type: Family = "qwen3_moe"
    """The model family. It decides the query and key norms, and the format of an export."""
    hidden_size: int = Field(default=128, gt=0, le=1 << 20)
    """The width of the residual stream."""
    num_hidden_layers: int = Field(default=2, gt=0, le=4096)
    """The number of transformer layers."""
    num_attention_heads: PositiveInt = 8
    """The number of query heads. It need not be divisible by `parallel.tp`."""
    num_key_value_heads: PositiveInt | None = None
    """The number of key/value heads, which must divide the query heads. Null means one for each query head."""
    head_dim: PositiveInt | None = None
    """The width of a head, which must be even. Null means `hidden_size / num_attention_heads`."""
    vocab_size: int = Field(default=256, gt=0, le=1 << 24)
    """The size of the vocabulary. If the config leaves it out, the trainer takes the tokenizer's."""
    intermediate_size: int = Field(default=256, gt=0, le=1 << 24)
    """The width of the dense MLP in `mlp_only_layers`."""
    moe_intermediate_size: int = Field(default=128, gt=0, le=1 << 24)
    """The width of each expert."""
    shared_expert_intermediate_size: int = Field(default=0, ge=0, le=1 << 24)
    """The width of a shared expert, which is split like a dense MLP; 0 means none."""
    num_experts: int = Field(default=8, gt=0, le=1 << 16)
    """The number of experts in each MoE layer. It need not be divisible by `parallel.ep`."""
    num_experts_per_tok: PositiveInt = 2
    """The number of experts that the router picks for each token."""
    mlp_only_layers: list[NonNegativeInt] = Field(default_factory=list)
    """The layers, counted from 0, that have a dense MLP instead of experts."""
    norm_topk_prob: bool = False
    """Scales the weights of a token's experts so that they sum to 1. Mixtral always does."""
    rms_norm_eps: PositiveFloat = 1e-6
    """The epsilon of the norms."""
    rope_theta: PositiveFloat = 10000.0
    """The base of the rotary embeddings."""
    clip_qkv: PositiveFloat | None = None
    """Clamps queries, keys and values to plus or minus this value. Null means no clamping."""
    tie_word_embeddings: bool = False
    """Uses the embedding table as the output layer too."""
    pad_token_id: NonNegativeInt | None = None
    """The token whose embedding row gets no gradient from the input side."""
    initializer_range: PositiveFloat = 0.02
    """The standard deviation of the initial weights."""

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def _is_complete(self) -> bool:
        """Whether the keys that were left out have their defaults, and are not still to come from elsewhere."""
        return True

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if not self._is_complete():
            return self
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
    """The coefficient of the balance loss, which is defined in docs/guarantees.md."""
    aux_loss_scope: Literal["sequence", "batch"] = "sequence"
    """Where the balance loss counts the experts' shares: in each sequence, or over the whole job in the step before."""
    z_loss_coef: NonNegativeFloat = 0.0
    """The coefficient of the router's z-loss."""
    bias_update_rate: NonNegativeFloat = 0.0
    """Each step moves an expert's bias by this much towards an even load."""
    jitter: float = Field(default=0.0, ge=0, lt=1)
    """In training, the router's input is scaled by noise from [1 - jitter, 1 + jitter]."""


class ExpertParallel(Parallel):
    """The `parallel` section of a job with experts."""

    expert_copies: PositiveInt | None = None
    """The number of failure domains that hold each expert. Null means 2, or 1 if the job has one failure domain."""
    spare_experts: NonNegativeInt = 1
    """How many experts beyond an even share each rank has room for in each layer, for more copies of busy experts."""

    def copies(self, hosts: int = 1) -> int:
        """The failure domains that hold each expert."""
        domains = len(self.layout(hosts).domain_ranks)
        if (self.expert_copies or 0) > domains:
            raise InputError(
                f"parallel.expert_copies is {self.expert_copies}, but the job has {domains} failure "
                "domain(s); lower it, or add replicas or hosts"
            )
        return self.expert_copies or min(2, domains)
