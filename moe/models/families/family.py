"""What a family's file says: which parts its decoder has, and how Hugging Face stores it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Values = dict[str, Any]
"""Those of a config.json, or of an `Architecture`, by key."""

SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Names:
    """The modules of a stored MoE layer, below `model.layers.N`."""

    block: str = "mlp"
    router: str = "gate"
    expert: tuple[str, str, str] | None = ("gate_proj", "up_proj", "down_proj")
    """An expert's gate, up and down. Null means one transposed tensor for all experts, with gate and up interleaved."""
    shared_expert: str = "shared_expert"
    balancing_bias: str | None = None
    """The router's bias that only decides which experts are picked, if the format has it."""


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    """Its `model_type`."""
    model_class: str
    """Its class in `transformers`."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Its own defaults for the keys of `Architecture`."""
    dense: bool = False
    qk_norm: Literal["head", "all"] | None = None
    latent_attention: bool = False
    sinks: bool = False
    output_bias: bool = True
    """Whether `attention_bias` also gives the output projection a bias."""
    alternating_windows: bool = False
    """Whether only the even layers have the sliding window, unless `layer_types` says otherwise."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    always_normalises: bool = False
    shared_expert: Literal["plain", "gated"] | None = None
    """The kind that its format calls for."""
    expert_bias: bool = False
    """Whether the experts and the router's logits have biases."""

    names: Names = Names()
    keys: tuple[str, ...] = ()
    """The keys of `Architecture` that its config.json has, beyond those that all families have."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Its names for those keys that it spells differently."""
    assumed: Mapping[str, Any] = field(default_factory=dict)
    """What `transformers` takes for a key that config.json leaves out."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Keys of config.json of which we support one value."""
    read: Callable[[Values], Values] = lambda config: {}
    """From config.json, the keys of `Architecture` that take more than a change of name."""
    write: Callable[[Values], Values] = lambda sizes: {}
    """The reverse of `read`."""
    cannot_hold: Callable[[Values], str | None] = lambda sizes: None
    """What of a model its class in `transformers` cannot build, although config.json can say it."""
