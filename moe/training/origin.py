"""Where a run's model and tokenizer come from: its config, a pretrained model, or its own checkpoint."""

import sys

from moe.architecture import Architecture
from moe.data.tokenizer import RAW, ByteTokenizer, has_tokenizer
from moe.integrations.huggingface.config import beyond_format, with_keys
from moe.integrations.huggingface.folder import Pretrained, has_weights, read_architecture
from moe.training.config import Config, Model
from moe.training.dense import placement_warnings
from moe.training.setup import TOKENIZER_FOLDER, Setup
from nonuniform.errors import InputError


def open_pretrained(config: Config, saved: Setup | None) -> Pretrained | None:
    if (name := config.model.pretrained) is None:
        return None
    before = saved.pretrained if saved and saved.config.model.pretrained == name else None
    if before is not None and not before.folder.exists():
        return before  # A resumed run does not need it.
    return Pretrained.open(name, resumed=saved is not None)


def planned_model(model: Model) -> Model:
    """`model` with its sizes filled in. A pretrained one needs no weights, but those of a folder are checked."""
    if (name := model.pretrained) is None:
        return model
    sizes = Pretrained.open(name).sizes if has_weights(name) else read_architecture(name)
    return pretrained_model(model, sizes, None)


def pretrained_model(model: Model, sizes: Architecture, saved: Setup | None) -> Model:
    """The pretrained model's `sizes`, upcycled if that is asked for, with the keys that the user set."""
    keys = model.model_fields_set & Architecture.model_fields.keys()
    if model.upcycle is not None:
        sizes = model.upcycle.apply(sizes)
        for key in sorted(keys & {"num_experts", "num_experts_per_tok", "norm_topk_prob"}):
            if (given := getattr(model, key)) != (made := getattr(sizes, key)):
                raise InputError(f"model.{key} is {given}, but model.upcycle makes it {made}; leave it out")
    if saved is None or saved.rules > 1:
        return model.model_copy(update=dict(with_keys(sizes, model, keys)))
    if unused := sorted(f"model.{key}" for key in keys if getattr(model, key) != getattr(sizes, key)):
        print(
            f"warning: this run began with the values of model.pretrained in place of {', '.join(unused)}, "
            "and keeps them",
            file=sys.stderr,
        )
    return model.model_copy(update=dict(sizes))


def tokenizer_name(config: Config, pretrained: Pretrained | None, saved: Setup | None) -> str:
    name = config.data.tokenizer
    if saved is None:
        has_own = pretrained is not None and has_tokenizer(pretrained.folder)
        default = config.model.pretrained if has_own else None
        return (default or "bytes") if name is None else name
    if name is None or (name == config.model.pretrained and pretrained and not pretrained.folder.exists()):
        name = saved.config.data.tokenizer or "bytes"
        if name != "bytes" and has_tokenizer(copy := config.output / TOKENIZER_FOLDER):
            name = f"{RAW if name.startswith(RAW) else ''}{copy}"
    return RAW + name.removeprefix(RAW) if saved.rules == 1 and name != "bytes" else name


def model_warnings(given: Config, setup: Setup) -> list[str]:
    """What the user would otherwise find out only after training."""
    config, warnings = setup.config, placement_warnings(setup.config)
    on_bytes = config.data.tokenizer == "bytes" and setup.tokens.vocab_size is not None
    has_words = setup.pretrained is not None and config.model.vocab_size > ByteTokenizer.vocab_size
    if on_bytes and has_words and given.data.tokenizer is None:
        cause = "model.pretrained has no tokenizer" if setup.rules > 1 else "this run began without a tokenizer"
        warnings.append(f"{cause}, so the model is trained on bytes; a new run can set data.tokenizer")
    if setup.pretrained is not None and (count := setup.pretrained.left_out):
        warnings.append(f"the {count} multi-token prediction tensors of model.pretrained are not trained or exported")
    if config.megatron is None and (problem := beyond_format(config.model)):
        warnings.append(f"{problem}, so `nonuniform export` will write it only with --state-dict")
    return warnings
