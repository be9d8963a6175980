"""What `plan` and `simulate` are given: a study, a training config, or a Hugging Face model's config.json."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field, NonNegativeInt

from moe.architecture import Architecture
from moe.integrations.huggingface.folder import is_hub_name
from moe.training.config import Config, Model
from moe.training.origin import planned_model
from moe.training.plan_limits import bounded_effort
from moe.training.prepare import planned_config
from nonuniform.config.loader import read_config, split_arguments
from nonuniform.config.schema import Section, parse
from nonuniform.errors import InputError
from nonuniform.partition.hardware import Hardware
from nonuniform.simulator.study import MAX_EXPERTS, Degree, Layout, Setting, Size, Study

STUDY_SECTIONS = ("cluster", "failures", "recovery")
# A config.json says nothing of the job, so a study of one has these defaults.
_GPUS, _SEQ_LEN, _SEQUENCES_PER_GPU = 1024, 4096, 4

Width = Annotated[int, Field(gt=0, le=1 << 20)]


class Sizes(Section):
    """A study's model of no family in particular."""

    hidden_size: Width
    num_hidden_layers: Degree
    num_attention_heads: Degree
    num_key_value_heads: Degree | None = None
    head_dim: Size | None = None
    vocab_size: Width
    tie_word_embeddings: bool = False
    intermediate_size: Width
    gated_mlp: bool = True
    num_experts: int = Field(default=0, ge=0, le=MAX_EXPERTS)
    """0 for a dense model."""
    num_experts_per_tok: Degree = 2
    moe_intermediate_size: Size | None = None
    shared_expert_intermediate_size: int = Field(default=0, ge=0, le=1 << 20)
    mlp_only_layers: list[NonNegativeInt] = Field(default_factory=list)

    def architecture(self) -> Architecture:
        """Llama's, or with experts Mixtral's."""
        values = self.model_dump(exclude={"gated_mlp"}) | {"model_type": "mixtral", "head_dim": 2}
        values["moe_intermediate_size"] = self.moe_intermediate_size or self.intermediate_size
        if not self.num_experts:
            values |= {"model_type": "llama", "num_experts_per_tok": 0, "moe_intermediate_size": 0}
            values |= {"shared_expert_intermediate_size": 0, "mlp_only_layers": []}
        # It is never run, so its heads need not be even.
        head = self.head_dim or max(self.hidden_size // self.num_attention_heads, 1)
        return parse(Architecture, values).model_copy(update={"head_dim": head})


class _OfSizes(Setting):
    model: Sizes


class _OfFamily(Setting):
    model: Model


class Reading(NamedTuple):
    study: Study
    elastic: bool
    """Whether the batch is elastic."""
    sizes: Architecture
    gated: bool
    """Whether the MLPs have three matrices."""


def read_values(words: Sequence[str]) -> dict[str, Any]:
    """Of `[CONFIG] [section.key=value ...]`. A Hugging Face model as CONFIG stands for `model.pretrained`."""
    source, overrides = split_arguments(words)
    if source is None or not _is_model(source):
        return read_config(source, overrides)
    values = read_config(None, overrides)
    if _section(values, "model").get("pretrained") is not None:
        raise InputError(f"both {source} and model.pretrained name the model; leave one out")
    return _with_defaults(values, "model", pretrained=source)


def read_study(values: dict[str, Any]) -> tuple[Study, bool]:
    """The first two of `read_in_full`."""
    return read_in_full(values)[:2]


def read_in_full(values: dict[str, Any]) -> Reading:
    """`values` are a study's, or a training config's with any of `STUDY_SECTIONS`."""
    try:
        setting = _parse_study(values)
    except InputError as as_study:
        try:
            config = parse(Config, {name: value for name, value in values.items() if name not in STUDY_SECTIONS})
        except InputError as error:  # The reading with fewer complaints is the one that was meant.
            raise min(error, as_study, key=lambda problem: str(problem).count("\n")) from None
        return _study_of_training(config, values)._replace(elastic=config.train.elastic_batch)
    if isinstance(setting, _OfSizes):
        return _study(setting, setting.model.architecture(), setting.model.gated_mlp)
    return _study(setting, planned_model(setting.model))


def chooses_layout(values: dict[str, Any]) -> bool:
    """Whether `simulate` is left to find the layout."""
    return _section(values, "model").get("pretrained") is not None and "parallel" not in values


def no_layout_fits(study: Study, hardware: Hardware) -> InputError:
    return InputError(
        f"no layout fits this model in {study.cluster.gpus:,} GPUs of {hardware.memory / 1e9:g} GB with a "
        "sequence for each replica; raise cluster.gpus or train.global_batch, or lower train.micro_batch"
    )


def _is_model(source: str) -> bool:
    if os.path.isfile(path := os.path.expanduser(source)):
        return "model_type" in read_config(path)
    owner, slash, _ = source.partition("/")
    return os.path.isdir(path) or (bool(slash) and is_hub_name(source) and not os.path.exists(owner))


def _parse_study(values: dict[str, Any]) -> _OfSizes | _OfFamily:
    model = _section(values, "model")
    if model.get("pretrained") is None:
        return parse(_OfFamily, values) if "model_type" in model else parse(_OfSizes, values)
    values = _with_defaults(_with_defaults(values, "cluster", gpus=_GPUS), "data", seq_len=_SEQ_LEN)
    setting = parse(_OfFamily, _with_defaults(values, "train", global_batch=1))
    return parse(_OfFamily, _with_defaults(values, "train", global_batch=_SEQUENCES_PER_GPU * setting.cluster.gpus))


def _study_of_training(config: Config, values: dict[str, Any]) -> Reading:
    dtype = "bfloat16" if config.train.dtype == "auto" else config.train.dtype  # For the cluster, not for this host.
    config = planned_config(config)
    if config.train.optimizer == "muon":
        print("warning: train.optimizer is muon, but the cost model counts AdamW's time and memory", file=sys.stderr)
    layout = config.parallel.model_dump(include=set(Layout.model_fields))
    if not config.model.moe_layers:
        layout["ep"] = None
    train = config.train.model_dump(include={"global_batch", "micro_batch"}) | {"dtype": dtype}
    train["recompute"] = config.train.recompute is True  # The cost model has no partial kind.
    sections = {name: values[name] for name in STUDY_SECTIONS if name in values} | {
        "data": {"seq_len": config.data.seq_len},
        "train": train | {"gradient_bytes": 8 if dtype == "float64" else 4},
        "parallel": layout,
        "power": config.power,
    }
    setting = parse(Setting, _with_defaults(sections, "cluster", gpus=config.parallel.world))
    return _study(setting, config.model, config.megatron is None or config.megatron.gated_linear_unit)


def _study(setting: Setting, sizes: Architecture, gated: bool = True) -> Reading:
    from moe.training.describe import describe_model  # It loads torch, so bad input is told before.

    with bounded_effort():
        model = describe_model(sizes, setting.data.seq_len, gated)
    return Reading(parse(Study, dict(setting) | {"model": model}), False, sizes, gated)


def _section(values: dict[str, Any], name: str) -> dict[str, Any]:
    return section if isinstance(section := values.get(name), dict) else {}


def _with_defaults(values: dict[str, Any], name: str, **defaults: Any) -> dict[str, Any]:
    """A section that is not a mapping is left for `parse` to refuse."""
    section = values.get(name) or {}
    return values | {name: defaults | section if isinstance(section, dict) else section}
