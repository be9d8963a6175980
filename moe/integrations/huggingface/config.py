"""`config.json` to and from an `Architecture`. What differs between families is in moe/models/families."""

from collections.abc import Collection
from typing import Any

from moe.architecture import Architecture, RopeScaling
from moe.models.families import FAMILIES, Family
from moe.models.families.family import FULL, SLIDING
from nonuniform.config.schema import parse
from nonuniform.errors import InputError

_REQUIRED = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_COMMON = (
    *_REQUIRED,
    "num_key_value_heads",
    "head_dim",
    "intermediate_size",
    "rms_norm_eps",
    "rope_theta",
    "tie_word_embeddings",
    "pad_token_id",
    "initializer_range",
)
_FIXED = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "per_layer_config": {},
    "quantization_config": None,
}
_ROPE = ("rope_scaling", "rope_parameters")  # The first wins in `transformers`.
_ORIGINAL_LENGTH = "original_max_position_embeddings"
# What a model keeps of its config.json when it becomes one of another family.
_OF_ANY_FAMILY = ("bos_token_id", "eos_token_id", "max_position_embeddings", "use_cache")
# An export has no code of its own, and has this length only within its rotary scaling.
_DROPPED = ("auto_map", _ORIGINAL_LENGTH)
# The keys that no stored tensor's shape depends on.
_CHANGEABLE = (
    "rope_theta",
    "rope_scaling",
    "sliding_window",
    "layer_types",
    "rms_norm_eps",
    "num_experts_per_tok",
    "norm_topk_prob",
    "n_group",
    "topk_group",
    "routed_scaling_factor",
    "swiglu_limit",
    "swiglu_alpha",
    "clip_qkv",
    "pad_token_id",
    "initializer_range",
)


def read_sizes(config: dict[str, Any]) -> Architecture:
    """The model of a config.json. Refuses, by name, whatever would make ours compute something else."""
    if not isinstance(name := config.get("model_type"), str) or name not in FAMILIES:
        raise InputError(f"its model_type is {name!r}; the supported ones are {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    given = dict(family.assumed) | config
    rope = {**next((each[key] for each in (config, given) for key in _ROPE if each.get(key)), {})}
    given |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    fixed = _FIXED | dict(family.fixed)
    if refused := [key for key, value in fixed.items() if given.get(key) not in (None, value)]:
        raise InputError(f"its config.json sets {', '.join(refused)}, which is not supported")

    spellings = _spellings(family)
    if not family.dense:
        # `transformers` takes either of these for any family's own spelling.
        own = spellings["num_experts"]
        given[own] = given.get("num_local_experts", given.get(own, given.get("num_experts")))
    widths = ("intermediate_size",) if family.dense else ("num_experts", "moe_intermediate_size")
    if missing := [spellings[key] for key in (*_REQUIRED, *widths) if given.get(spellings[key]) is None]:
        raise InputError(f"its config.json lacks {', '.join(missing)}")
    # A family's own reading goes through the layers, so an absurd number of them is refused first.
    parse(Architecture, {"num_hidden_layers": given["num_hidden_layers"]})
    values = {key: given[theirs] for key, theirs in spellings.items() if theirs in given}
    values |= family.read(given) | {"model_type": name, "rope_scaling": _read_scaling(rope, given)}
    if values.get("mlp_only_layers") and given.get("intermediate_size") is None:
        raise InputError("its config.json lacks intermediate_size, which its dense layers need")
    if values.get("sliding_window") is None and set(values.get("layer_types") or ()) <= {SLIDING, FULL}:
        values["layer_types"] = None
    if isinstance(pad := values.get("pad_token_id"), int) and pad < 0:
        values["pad_token_id"] = values["vocab_size"] + pad  # `nn.Embedding` counts it from the end.
    unset = Architecture.model_construct()
    return parse(Architecture, {key: getattr(unset, key) if value is None else value for key, value in values.items()})


def _read_scaling(rope: dict[str, Any], config: dict[str, Any]) -> dict[str, Any] | None:
    old_spelling = rope.pop("type", "default")
    if any(isinstance(value, dict) for value in rope.values()):
        raise InputError("its config.json sets rope_parameters for each type of layer, which is not supported")
    if (kind := rope.setdefault("rope_type", old_spelling)) == "default":
        return None
    if kind not in ("linear", "llama3", "yarn"):
        raise InputError(f"its config.json sets rope_scaling of type {kind!r}; linear, llama3 and yarn are supported")
    length = rope.pop(_ORIGINAL_LENGTH, config.get("max_position_embeddings"))
    if kind != "linear":
        rope[_ORIGINAL_LENGTH] = config.get(_ORIGINAL_LENGTH, length)
    return {key: value for key, value in rope.items() if value is not None}


def with_keys(sizes: Architecture, given: Architecture, keys: Collection[str]) -> Architecture:
    """A pretrained model's `sizes`, with those `keys` of `given`. What its weights contradict is refused."""
    values = {key: getattr(given, key) for key in Architecture.model_fields if key in keys}
    own = sizes.resolved()
    if differing := [key for key in values if key not in _CHANGEABLE and _meant(sizes, key, values[key]) != own[key]]:
        listed = ", ".join(f"model.{key} is {values[key]}, not {own[key]}" for key in differing)
        mend = ", or add experts with model.upcycle" if sizes.family.dense and "num_experts" in differing else ""
        raise InputError(f"the weights of model.pretrained do not fit the config: {listed}; leave those keys out{mend}")
    changes = {key: value for key, value in values.items() if key in _CHANGEABLE}
    if "sliding_window" in changes and None in (changes["sliding_window"], own["sliding_window"]):
        changes.setdefault("layer_types", None)  # The window is turned on or off, so the stored pattern is void.
    return parse(Architecture, dict(sizes) | changes)


def _meant(sizes: Architecture, key: str, value: Any) -> Any:
    """What a null, or a list in any order, stands for in this model."""
    return sizes.model_copy(update={key: value}).resolved()[key] if value is None or isinstance(value, list) else value


def beyond_format(sizes: Architecture) -> str | None:
    """What of this model its family's Hugging Face folder cannot hold, if anything."""
    family, ours = sizes.family, sizes.resolved()
    # A key fits the format if it survives being written and read.
    theirs = read_sizes(_described(sizes)).resolved()
    unused = "intermediate_size" if len(sizes.moe_layers) == sizes.num_hidden_layers else None
    lost = [f"model.{key}" for key in reversed(ours) if key != unused and ours[key] != theirs[key]]
    if family.shared_expert and sizes.moe_layers and not sizes.shared_expert_intermediate_size:
        lost.append("a model.shared_expert_intermediate_size of 0")
    if "model.sliding_window" in lost and "model.layer_types" in lost:
        lost.remove("model.layer_types")
    if problem := next(iter(lost), None) or family.cannot_hold(ours):
        return f"the run has {problem}, which a Hugging Face {family.name} model cannot have"
    return None


def with_unrecorded_window(sizes: Architecture, loaded: Architecture, original: dict[str, Any]) -> Architecture:
    """Older checkpoints lack a window that their sequences never reached. `loaded` is their reading of `original`."""
    if sizes.sliding_window or loaded.sliding_window:
        return sizes
    return sizes.model_copy(update={"sliding_window": read_sizes(original).sliding_window})


def write_sizes(sizes: Architecture, original: dict[str, Any], seq_len: int, dtype: str) -> dict[str, Any]:
    """The `original` config of a pretrained model is kept for what we do not use, such as its token ids."""
    if problem := beyond_format(sizes):
        raise InputError(problem)
    before = read_sizes(original) if "model_type" in original else None
    if before and before.model_type != sizes.model_type:
        original = {key: original[key] for key in _OF_ANY_FAMILY if key in original}
    config: dict[str, Any] = {"bos_token_id": None, "eos_token_id": None, "max_position_embeddings": seq_len}
    config |= {key: value for key, value in original.items() if key not in _DROPPED}
    config |= _described(sizes) | {"architectures": [sizes.family.model_class], "dtype": dtype, "torch_dtype": dtype}
    for key in _ROPE:
        if original.get(key):  # These come before the plain key.
            config[key] = _scaling(sizes.rope_scaling) | {"rope_theta": sizes.rope_theta}
    if (scaling := sizes.rope_scaling) and (before is None or scaling != before.rope_scaling):
        length = scaling.original_max_position_embeddings or original.get("max_position_embeddings", 0)
        config["max_position_embeddings"] = round(scaling.factor * length)
    config["max_position_embeddings"] = max(seq_len, config["max_position_embeddings"] or 0)
    return config


def _described(sizes: Architecture) -> dict[str, Any]:
    """The keys of config.json that decide what the model computes."""
    family, values = sizes.family, sizes.resolved()
    config = {theirs: values[key] for key, theirs in _spellings(family).items()}
    if sizes.rope_scaling or "rope_parameters" in family.assumed:
        config["rope_scaling"] = _scaling(sizes.rope_scaling)
    return config | family.write(values) | {"model_type": family.name}


def _scaling(scaling: RopeScaling | None) -> dict[str, Any]:
    if scaling is None:
        return {"rope_type": "default"}
    return scaling.in_use() | {"type": scaling.rope_type}  # DeepSeek's own code reads the older spelling.


def _spellings(family: Family) -> dict[str, str]:
    """The keys that the family's config.json has, from our names to its. Of two that share a name, the last counts."""
    keys = (*_COMMON, *(() if family.dense else ("num_experts", "num_experts_per_tok")), *family.keys)
    return {key: family.spellings.get(key, key) for key in keys}
