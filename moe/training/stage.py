"""What a run with `train.init_from` takes from the run before it. See docs/stages.md."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from moe.architecture import Architecture
from moe.data.tokenizer import RAW, ByteTokenizer, HuggingFaceTokenizer
from moe.integrations.huggingface.config import read_sizes, with_keys
from moe.integrations.huggingface.folder import Pretrained, read_generation
from moe.integrations.megatron.section import Megatron
from moe.training.config import Config, Model
from moe.training.origin import tokenizer_name
from moe.training.setup import Setup, Stage
from nonuniform.checkpoint.branch import state_digest
from nonuniform.checkpoint.format import MANIFEST, DamagedCheckpointError, list_checkpoints, read_manifest, verify
from nonuniform.errors import InputError

_MOST_BYTES_VERIFIED = 4 << 30
"""The ranks verify every checkpoint that they load, in parallel. A small one is also verified before they start."""
_MEGATRON_TRAINING_KEYS = (
    "hidden_dropout",
    "attention_dropout",
    "moe_router_load_balancing_type",
    "moe_expert_capacity_factor",
    "moe_token_drop_policy",
)


class Source(NamedTuple):
    """The checkpoint from which a stage takes its model: the earlier run's, or its own once it has one."""

    folder: Path
    setup: Setup
    stage: Stage

    @property
    def run_dir(self) -> Path:
        return self.folder.parent.parent if self.folder.parent.name == "checkpoints" else self.folder


def find_source(config: Config, folder: Path | None = None, saved: Setup | None = None) -> Source | None:
    """None unless the run is a stage. `folder` is the newest checkpoint in its output, and `saved` is from there."""
    name = config.train.init_from
    path = None if name is None else Path(os.path.abspath(os.path.expanduser(name)))
    if folder is not None and saved is not None and saved.stage is not None and path in (None, saved.stage.given):
        return Source(folder, saved, saved.stage)
    if path is None:
        return None
    if path.resolve() == config.output.resolve():
        raise InputError(f"train.init_from is the run's own output, {path}; give the new stage another output")
    try:
        return _open(path)
    except InputError as error:
        raise InputError(f"train.init_from: {error}") from None


def carry_over(config: Config, source: Source) -> tuple[Config, Pretrained | None]:
    """`config` with what it leaves to `source`, and the pretrained model that the first stage began with."""
    before = source.setup.config
    dtype = before.train.dtype if config.train.dtype == "auto" else config.train.dtype
    sections = {
        "model": _model(config.model, before.model),
        "megatron": _megatron(config.megatron, before.megatron),
        "data": config.data.model_copy(update={"tokenizer": _tokenizer(config, source)}),
        "train": config.train.model_copy(update={"dtype": dtype, "init_from": str(source.stage.given)}),
    }
    return config.model_copy(update=sections), _pretrained(source.setup, config.data.seq_len)


def check_state_fits(config: Config, recipe: str, source: Source) -> None:
    """Refuse a stage that would give the optimizer state or the weights another meaning."""
    if recipe != source.setup.recipe:
        raise InputError(
            f"train.init_from: {source.folder} was trained by another script ({source.setup.recipe}); use that one"
        )
    before = source.setup.config
    if config.train.optimizer != before.train.optimizer:
        raise InputError(
            f"train.optimizer is {config.train.optimizer}, but train.init_from has the state of "
            f"{before.train.optimizer}; set it to that, or export that run and start from it with model.pretrained"
        )
    has_positions = before.megatron is not None and before.megatron.position_embedding_type == "learned_absolute"
    if has_positions and config.data.seq_len != before.data.seq_len:
        raise InputError(
            f"data.seq_len is {config.data.seq_len}, but train.init_from has learned {before.data.seq_len} positions; "
            "set it to that"
        )


def stage_warnings(given: Config, setup: Setup) -> list[str]:
    """What the user should hear before a stage's first step."""
    if setup.stage is None or setup.starts_from is None:
        return []
    config, warnings = setup.config, []
    if setup.stage.order == _order(setup):
        warnings.append(
            "this stage has the data and the order of train.init_from, so it repeats that run's samples from the "
            "first; change train.seed for another order"
        )
    on_bytes = config.data.tokenizer == "bytes" and setup.tokens.vocab_size is not None
    has_words = setup.pretrained is None and config.model.vocab_size > ByteTokenizer.vocab_size
    if on_bytes and has_words and given.data.tokenizer is None:
        warnings.append("train.init_from has no tokenizer, so the model is trained on bytes; set data.tokenizer")
    return warnings


def _open(path: Path) -> Source:
    """A damaged checkpoint is not passed over, since the stage would then start from other weights than were meant."""
    newest = [path] if os.path.isfile(path / MANIFEST) else list_checkpoints(path)[:1]
    if not newest:
        raise InputError(
            f"{path} holds no checkpoint; give the output of a run or one of its checkpoints, or start from a "
            "Hugging Face model with model.pretrained"
        )
    folder = newest[0].resolve()
    try:
        manifest = read_manifest(folder)
        if sum(record.bytes for record in manifest.files.values()) <= _MOST_BYTES_VERIFIED:
            verify(folder, manifest)
    except DamagedCheckpointError as error:
        raise InputError(f"{error}; restore that checkpoint, or give the folder of an earlier one") from None
    setup, step = Setup.saved_in(folder, manifest), manifest.progress.step
    stage = Stage(
        given=path,
        checkpoint=folder,
        digest=state_digest(manifest),
        earlier_steps=setup.earlier_steps + step,
        order=_order(setup),
        stop_tokens=setup.stop_tokens,
    )
    return Source(folder, setup, stage)


def _order(setup: Setup) -> str:
    """Equal for two runs that read the same tokens in the same order."""
    data = setup.config.data
    shuffled = f"{data.seq_len} {setup.config.train.seed}" if data.shuffle else ""
    return f"{setup.tokens.digest} {shuffled}"


def _model(given: Model, before: Model) -> Model:
    for key in sorted(given.model_fields_set - Architecture.model_fields.keys() - {"expert_backend"}):
        if getattr(given, key) not in (None, getattr(before, key)):
            raise InputError(
                f"model.{key} is {getattr(given, key)}, but the model of train.init_from has {getattr(before, key)}; "
                "leave it out"
            )
    sizes = Architecture.model_construct(**{key: getattr(before, key) for key in Architecture.model_fields})
    try:
        sizes = with_keys(sizes, given, given.model_fields_set)
    except InputError as error:
        raise InputError(str(error).replace("model.pretrained", "train.init_from")) from None
    return before.model_copy(update=dict(sizes) | {"expert_backend": given.expert_backend})


def _megatron(given: Megatron | None, before: Megatron | None) -> Megatron | None:
    if given is None:
        return before
    before, values = before or Megatron(), given.model_dump(exclude_unset=True)
    for key, value in values.items():
        if key not in _MEGATRON_TRAINING_KEYS and value != getattr(before, key):
            raise InputError(
                f"megatron.{key} is {value}, but the model of train.init_from has {getattr(before, key)}; leave it out"
            )
    return before.model_copy(update=values)


def _tokenizer(config: Config, source: Source) -> str:
    setup, name = source.setup, config.data.tokenizer
    unnamed = config.data.model_copy(update={"tokenizer": None})
    inherited = tokenizer_name(config.model_copy(update={"output": source.run_dir, "data": unnamed}), None, setup)
    if name is None or name == inherited or _is_gone(name, setup):
        return inherited
    if inherited == "bytes" and setup.tokens.vocab_size is None:
        return name  # It was trained on ids, whose tokenizer only the user knows.
    if inherited.startswith(RAW) and name == (setup.config.data.tokenizer or "").removeprefix(RAW):
        name = RAW + name
    if "bytes" in (name, inherited) or not _keeps_ids(name, inherited):
        raise InputError(
            f"data.tokenizer is {name}, whose ids differ from those that train.init_from was trained on "
            f"({setup.config.data.tokenizer}); leave it out"
        )
    return name


def _is_gone(name: str, setup: Setup) -> bool:
    """Whether `name` is where the run's tokenizer came from, and only the run's copy is left."""
    if name == setup.config.model.pretrained and setup.pretrained is not None:
        return not setup.pretrained.folder.exists()
    path = name.removeprefix(RAW)
    return name == setup.config.data.tokenizer and os.path.isabs(path) and not os.path.exists(path)


def _keeps_ids(name: str, before: str) -> bool:
    """A stage may add tokens or a chat template."""
    return HuggingFaceTokenizer(before).vocabulary().items() <= HuggingFaceTokenizer(name).vocabulary().items()


def _pretrained(before: Setup, seq_len: int) -> Pretrained | None:
    if (pretrained := before.pretrained) is None:
        return None
    window = read_sizes(pretrained.config).resolved(seq_len)["sliding_window"]
    if window and pretrained.sizes.sliding_window is None:  # Older checkpoints do not record it.
        raise InputError(
            f"data.seq_len is {seq_len}, and train.init_from began with a model whose sliding_window of {window} it "
            "did not record; export that run and start from it with model.pretrained"
        )
    if before.rules == 1 and pretrained.generation is None:
        return replace(pretrained, generation=read_generation(pretrained.folder))
    return pretrained
