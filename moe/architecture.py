"""The sizes and options of a language model, under the names of Hugging Face's configs."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moe.models.families import FAMILIES, Family
from nonuniform.config.schema import Parallel, Section
from nonuniform.errors import InputError

ModelType = Literal["qwen3_moe", "mixtral", "olmoe", "qwen2_moe", "deepseek_v3", "gpt_oss", "llama", "qwen3"]
LayerType = Literal["sliding_attention", "full_attention"]
Recompute = bool | Literal["attention", "mlp"]

_NO_EXPERTS = {"num_experts": 0, "num_experts_per_tok": 0, "moe_intermediate_size": 0}
_EXPERT_KEYS = (*_NO_EXPERTS, "shared_expert_intermediate_size", "mlp_only_layers", "norm_topk_prob")
_LATENT_SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_SWIGLU_KEYS = ("swiglu_limit", "swiglu_alpha")
# Only the families whose config.json has these keys have the parts that they describe.
_FAMILY_KEYS = (
    *_LATENT_SIZES,
    *_SWIGLU_KEYS,
    "q_lora_rank",
    "rope_interleave",
    "n_group",
    "topk_group",
    "routed_scaling_factor",
)
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_SCALING_KEYS = {
    "linear": (),
    "llama3": (_ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"),
    "yarn": (_ORIGINAL_LENGTH, "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"),
}


class RopeScaling(Section):
    rope_type: Literal["linear", "llama3", "yarn"]
    """How the rotary frequencies are stretched to a longer context."""
    factor: float = Field(ge=1)
    """How many times longer the context becomes."""
    original_max_position_embeddings: PositiveInt | None = None
    """The context before scaling, which `llama3` and `yarn` need."""
    low_freq_factor: PositiveFloat = 1.0
    """For `llama3`: a frequency with fewer turns than this in the original context is scaled in full."""
    high_freq_factor: PositiveFloat = 4.0
    """For `llama3`: a frequency with more turns than this is not scaled."""
    beta_slow: PositiveFloat = 1.0
    """For `yarn`: a frequency with fewer turns than this in the original context is scaled in full."""
    beta_fast: PositiveFloat = 32.0
    """For `yarn`: a frequency with more turns than this is not scaled."""
    truncate: bool = True
    """For `yarn`: rounds those two bounds outwards to whole dimensions."""
    attention_factor: PositiveFloat | None = None
    """For `yarn`: multiplies the rotated queries and keys. Null means that it follows from `factor`."""
    mscale: NonNegativeFloat | None = None
    """For `yarn`: DeepSeek's coefficient of `log(factor)` in the attention factor's numerator."""
    mscale_all_dim: NonNegativeFloat | None = None
    """For `yarn`: the same in its denominator. Latent attention also scales its scores by it."""

    def in_use(self) -> dict[str, Any]:
        """The keys that its type reads, without the null ones."""
        return self.model_dump(include={"rope_type", "factor", *_SCALING_KEYS[self.rope_type]}, exclude_none=True)

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        used = self.in_use()
        for key, value in self.model_dump(exclude_defaults=True).items():
            if key not in used:
                raise ValueError(f"model.rope_scaling.{key} is {value}, but {self.rope_type} has no such key; unset it")
        if self.rope_type != "linear" and self.original_max_position_embeddings is None:
            raise ValueError(f"{self.rope_type} needs model.rope_scaling.{_ORIGINAL_LENGTH}")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("model.rope_scaling.high_freq_factor must be above low_freq_factor")
        if self.beta_slow > self.beta_fast:
            raise ValueError("model.rope_scaling.beta_fast must not be below beta_slow")
        return self


class Latent(NamedTuple):
    """The widths of latent attention: of its two latents, of a key head's two parts, and of a value head."""

    query_rank: int | None
    kv_rank: int
    plain: int
    rotated: int
    value: int


class Architecture(Section):
    model_type: ModelType = "qwen3_moe"
    """The model family. It decides the parts of the decoder, some defaults, and the format of an export. See
    docs/models.md."""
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
    """The width of the dense MLP in a dense family, or in `mlp_only_layers`."""
    moe_intermediate_size: int = Field(default=128, ge=0, le=1 << 24)
    """The width of each expert."""
    shared_expert_intermediate_size: int = Field(default=0, ge=0, le=1 << 24)
    """The width of a shared expert, which is split like a dense MLP; 0 means none. In `qwen2_moe` and
    `deepseek_v3` the default is `moe_intermediate_size`."""
    num_experts: int = Field(default=8, ge=0, le=1 << 16)
    """The number of experts in each MoE layer, or 0 in a dense family. It need not be divisible by `parallel.ep`."""
    num_experts_per_tok: NonNegativeInt = 2
    """The number of experts that the router picks for each token."""
    mlp_only_layers: list[NonNegativeInt] = Field(default_factory=list)
    """The layers, counted from 0, that have a dense MLP instead of experts."""
    norm_topk_prob: bool = False
    """Scales the weights of a token's experts so that they sum to 1. Mixtral always does, and it is the default in
    `deepseek_v3` and `gpt_oss`."""
    n_group: PositiveInt = 1
    """For `deepseek_v3`: the number of equal groups that the experts form."""
    topk_group: PositiveInt = 1
    """For `deepseek_v3`: the number of groups from which a token's experts may come."""
    routed_scaling_factor: PositiveFloat = 1.0
    """For `deepseek_v3`: multiplies the weights of a token's experts."""
    swiglu_limit: PositiveFloat | None = None
    """For `gpt_oss`, where the default is 7: clamps the inputs of the experts' activation."""
    swiglu_alpha: PositiveFloat | None = None
    """For `gpt_oss`, where the default is 1.702: the slope of the sigmoid in the experts' activation."""
    rms_norm_eps: PositiveFloat = 1e-6
    """The epsilon of the norms."""
    rope_theta: PositiveFloat = 10000.0
    """The base of the rotary embeddings."""
    rope_scaling: RopeScaling | None = None
    """Stretches the rotary embeddings to a longer context, with the keys below."""
    sliding_window: PositiveInt | None = None
    """A token attends to this many tokens, itself included. Null means all. In `gpt_oss` the default is 128."""
    layer_types: list[LayerType] | None = None
    """For each layer, whether it has the sliding window. Null means all layers, or in `gpt_oss` the even ones."""
    attention_bias: bool = False
    """Gives the attention's projections biases. It is the default in `gpt_oss`, and in `qwen2_moe`, where the output
    projection has none."""
    q_lora_rank: PositiveInt | None = None
    """For `deepseek_v3`: the width of the queries' latent. Null means that they are projected directly."""
    kv_lora_rank: PositiveInt | None = None
    """For `deepseek_v3`, where the default is 32: the width of the keys' and values' latent."""
    qk_nope_head_dim: PositiveInt | None = None
    """For `deepseek_v3`, where the default is 16: the part of a query or key head that is not rotated."""
    qk_rope_head_dim: PositiveInt | None = None
    """For `deepseek_v3`, where the default is 8: the part that is rotated, which must be even."""
    v_head_dim: PositiveInt | None = None
    """For `deepseek_v3`, where the default is 16: the width of a value head."""
    rope_interleave: bool = False
    """For `deepseek_v3`, where it is the default: rotates neighbouring pairs instead of a head's two halves."""
    clip_qkv: PositiveFloat | None = None
    """Clamps queries, keys and values to plus or minus this value. Null means no clamping."""
    tie_word_embeddings: bool = False
    """Uses the embedding table as the output layer too."""
    pad_token_id: NonNegativeInt | None = None
    """The token whose embedding row gets no gradient from the input side."""
    initializer_range: PositiveFloat = 0.02
    """The standard deviation of the initial weights."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """The width of a query or key head."""
        if self.qk_nope_head_dim and self.qk_rope_head_dim:
            return self.qk_nope_head_dim + self.qk_rope_head_dim
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def latent(self) -> Latent:
        """All 0 in a family without latent attention."""
        return Latent(self.q_lora_rank, *(getattr(self, key) or 0 for key in _LATENT_SIZES))

    @property
    def moe_layers(self) -> list[int]:
        """The layers that have experts. The others have a dense MLP."""
        return [] if self.family.dense else sorted(set(range(self.num_hidden_layers)) - set(self.mlp_only_layers))

    @property
    def normalises(self) -> bool:
        """Whether the weights of a token's experts are scaled to sum to 1."""
        return self.norm_topk_prob or self.family.always_normalises

    def window(self, layer: int) -> int | None:
        """The sliding window of a layer, if it has one."""
        if self.layer_types is not None:
            return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None
        return None if self.family.alternating_windows and layer % 2 else self.sliding_window

    def resolved(self, seq_len: int | None = None) -> dict[str, Any]:
        """The keys of `Architecture`, with one spelling for each meaning, so that two models can be compared.

        A window that holds all of `seq_len` tokens counts as none.
        """
        is_felt = seq_len is None or (self.sliding_window or seq_len) < seq_len
        windows = [self.window(layer) if is_felt else None for layer in range(self.num_hidden_layers)]
        return {key: getattr(self, key) for key in Architecture.model_fields} | {
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "mlp_only_layers": sorted(set(self.mlp_only_layers)),
            "norm_topk_prob": self.normalises,
            "pad_token_id": self.pad_token_id if (self.pad_token_id or 0) < self.vocab_size else None,
            "sliding_window": self.sliding_window if any(windows) else None,
            "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
        }

    def _is_complete(self) -> bool:
        """Whether the keys that were left out have their defaults, and are not still to come from elsewhere."""
        return True

    @model_validator(mode="before")
    @classmethod
    def _family_defaults(cls, values: Any) -> Any:
        # A pretrained model brings its own values, and the keys beside it must remain those that the user set.
        if not isinstance(values, Mapping) or values.get("pretrained") is not None:
            return values
        if (family := FAMILIES.get(str(values.get("model_type")))) is None:
            return values
        defaults = dict(_NO_EXPERTS if family.dense else family.defaults)
        if family.shared_expert:
            width = values.get("moe_intermediate_size", cls.model_fields["moe_intermediate_size"].default)
            defaults["shared_expert_intermediate_size"] = width
        return defaults | dict(values)

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self._is_complete():
            self._check_family()
            self._check_attention()
            self._check_experts()
        return self

    def _check_family(self) -> None:
        family = self.family
        foreign = [key for key in _FAMILY_KEYS if key not in family.keys]
        foreign += _EXPERT_KEYS if family.dense else ()
        foreign += ("head_dim", "clip_qkv") if family.latent_attention else ()
        unset = dict(Architecture.model_construct()) | _NO_EXPERTS
        if given := [key for key in foreign if getattr(self, key) != unset[key]]:
            listed = ", ".join(f"model.{key}" for key in given)
            values = ", ".join(json.dumps(unset[key]) for key in given)
            raise ValueError(f"a {family.name} model has no use for {listed}; leave out, or set to {values}")
        needed = [key for key in (*_LATENT_SIZES, *_SWIGLU_KEYS) if key in family.keys]
        for key in needed if family.dense else (*needed, *_NO_EXPERTS):
            if not getattr(self, key):
                raise ValueError(f"model.{key} must be above 0 in a {family.name} model")

    def _check_attention(self) -> None:
        heads, layers = self.num_attention_heads, self.num_hidden_layers
        if heads % self.kv_heads:
            raise ValueError(
                f"model.num_key_value_heads ({self.kv_heads}) must divide model.num_attention_heads ({heads})"
            )
        if self.layer_types is not None and len(self.layer_types) != layers:
            raise ValueError(f"model.layer_types has {len(self.layer_types)} entries, but there are {layers} layers")
        if self.sliding_window is None and "sliding_attention" in (self.layer_types or ()):
            raise ValueError("model.layer_types has sliding_attention, so set model.sliding_window")
        if self.rope_scaling and self.rope_theta <= 1:
            raise ValueError(f"model.rope_theta is {self.rope_theta}; model.rope_scaling needs it above 1")
        if self.qk_rope_head_dim is not None:
            if self.kv_heads != heads:
                raise ValueError(
                    f"model.num_key_value_heads is {self.kv_heads}, but latent attention has a key for each of "
                    f"its {heads} heads; set it to null"
                )
            if self.qk_rope_head_dim % 2:
                raise ValueError(f"model.qk_rope_head_dim is {self.qk_rope_head_dim}; rotary embeddings need it even")
        elif self.head_dim is None and self.hidden_size % heads:
            raise ValueError(
                f"model.num_attention_heads ({heads}) must divide model.hidden_size ({self.hidden_size}), "
                "unless model.head_dim is set"
            )
        elif self.head_size % 2:
            raise ValueError(
                f"model.head_dim (by default hidden_size / num_attention_heads) is {self.head_size}; "
                "rotary embeddings need it even"
            )

    def _check_experts(self) -> None:
        experts, picked, groups = self.num_experts, self.num_experts_per_tok, self.n_group
        if picked > experts:
            raise ValueError(f"model.num_experts_per_tok ({picked}) cannot exceed model.num_experts ({experts})")
        if any(layer >= self.num_hidden_layers for layer in self.mlp_only_layers):
            last = self.num_hidden_layers - 1
            raise ValueError(f"model.mlp_only_layers is {self.mlp_only_layers}, but the layers are 0 to {last}")
        if groups > 1 and (experts % groups or experts < 2 * groups):
            raise ValueError(
                f"model.n_group ({groups}) must divide model.num_experts ({experts}) into groups of 2 or more"
            )
        if self.topk_group > groups:
            raise ValueError(f"model.topk_group ({self.topk_group}) cannot exceed model.n_group ({groups})")
        if picked > (allowed := self.topk_group * experts // groups):
            raise ValueError(
                f"model.num_experts_per_tok is {picked}, but model.topk_group leaves a token {allowed} experts"
            )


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
    """The number of failure domains that hold each expert. Null means 2, or 1 with one failure domain or the
    trainer's `fsdp`."""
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
