"""From a config to all that its workers need. Bad input is found here, before torch or any worker starts."""

import ctypes
import sys

import numpy as np

from moe.data import TokenFile, prepare_tokens
from moe.data.files import Paths, describe
from moe.data.mixture import Mixture, Source, samples_of
from moe.data.prepare import has_rows
from moe.data.tokenizer import load_tokenizer
from moe.integrations.huggingface.folder import Pretrained
from moe.integrations.megatron.preflight import check_megatron_run
from moe.integrations.transformer_engine import check_backend
from moe.models.cut import cut_model
from moe.training.config import Config, DataSource
from moe.training.dense import check_dense_run
from moe.training.memory import check_model_fits, check_run_fits, host_bytes, least_run_bytes
from moe.training.origin import open_pretrained, planned_model, pretrained_model, tokenizer_name
from moe.training.packing import Packer
from moe.training.setup import MEGATRON, NATIVE, RULES, Setup
from moe.training.stage import carry_over, check_state_fits, find_source
from nonuniform.checkpoint.format import newest_checkpoint
from nonuniform.errors import InputError
from nonuniform.partition.layout import Floats
from nonuniform.partition.splits import batch_efficiency, split_batch

_NOTABLE_ROUNDING = 0.02
_FITS_ANY_GPU = 10**9


def prepare(config: Config, hosts: int = 1, recipe: str = NATIVE) -> Setup:
    """Check `config` against its model, its data and any checkpoint in its `output`, which is left alone."""
    config = config.model_copy(update={"output": config.output.expanduser().resolve()})
    copies = config.parallel.copies(hosts)
    if config.random_faults is not None:
        config.random_faults.check_drawable()
    found = newest_checkpoint(config.output)
    saved = None if found is None else Setup.saved_in(*found[:2])
    tokenizer_named = config.data.tokenizer is not None or saved is not None
    source = find_source(config, None if found is None else found[0], saved)
    if source is not None:
        check_state_fits(config, recipe, source)
    if found is not None and saved is not None and saved.stage is not None and found[1].progress.step == 0:
        saved = None  # A stage that has saved no step of its own can still be changed.
    config, pretrained = carry_over(config, source) if source else resolve_model(config, saved)
    check_dense_run(config)
    if recipe == NATIVE and config.parallel.pp > 1:
        cut_model(config.model, config.data.seq_len, config.parallel.pp * config.parallel.interleave)
    _check_memory(config, hosts)
    model = config.model
    widths = {"model.hidden_size": model.hidden_size, "model.moe_intermediate_size": model.moe_intermediate_size}
    check_backend(model.expert_backend, config.train.dtype, widths, config.parallel.device)
    if recipe == MEGATRON:
        check_megatron_run(config, resuming=saved is not None or source is not None)
    elif config.megatron is not None:
        raise InputError("the megatron section is for scripts/train_megatron_moe.py; run that, or remove the section")
    rules = RULES if saved is None else saved.rules
    check_names = rules > 1
    packer = Packer(config, tokenizer_named)
    tokens = _read_training_data(config, packer, check_names)
    validation: TokenFile | Mixture | None = None
    if config.validation.path is not None:
        validation = _read_tokens(config, packer, config.validation.path, "validation.path", check_names)
    elif config.validation.every:
        tokens, validation = packer.split(tokens, config.validation.fraction)
        _check_length(config, tokens, "the data, less validation.fraction,")
        _check_length(config, validation, "validation.fraction of the data")
    _check_dtype_is_used(config.data.dtype, [tokens, validation or tokens], "data.dtype")
    setup = Setup(
        config=config,
        tokens=packer.pack(tokens, "the training data"),
        validation=validation and packer.pack(validation, "the validation data"),
        pretrained=pretrained,
        expert_copies=copies,
        recipe=recipe,
        rules=rules,
        stage=source.stage if source else None,
        starts_from=source.folder if source and saved is None else None,
    )
    setup.end_token = None if (name := config.data.tokenizer or "bytes") == "bytes" else load_tokenizer(name).end_token
    if setup.validation is not None:
        _check_validation_counts(config, setup.validation)
    if saved is not None:
        _check_same_run(saved, setup)
        _warn_of_other_validation(saved, setup)
    return setup


def resolve_model(config: Config, saved: Setup | None = None) -> tuple[Config, Pretrained | None]:
    """Take the sizes from `model.pretrained`, or an unstated vocabulary from the tokenizer. Settle the rest."""
    if (source := find_source(config)) is not None:
        return carry_over(config, source)
    model, pretrained = config.model, open_pretrained(config, saved)
    tokenizer = tokenizer_name(config, pretrained, saved)
    if pretrained is not None:
        model = pretrained_model(model, pretrained.sizes, saved)
    elif "vocab_size" not in model.model_fields_set:
        model = model.model_copy(update={"vocab_size": load_tokenizer(tokenizer).vocab_size})
    data = config.data.model_copy(update={"tokenizer": tokenizer})
    train = config.train.model_copy(update={"dtype": _dtype(config, saved)})
    return config.model_copy(update={"model": model, "data": data, "train": train}), pretrained


def planned_config(config: Config) -> Config:
    """As `resolve_model`, for a job that is only planned, so that no weights are needed or fetched."""
    if config.model.pretrained is None or config.train.init_from is not None:
        return resolve_model(config)[0]
    train = config.train.model_copy(update={"dtype": _dtype(config, None)})
    return config.model_copy(update={"model": planned_model(config.model), "train": train})


def finished_at(config: Config) -> int | None:
    """The step of the checkpoint in `output`, if it is whole and leaves nothing to do."""
    for checksums in (False, True):  # Reading all of it is worth it only if the manifest says so.
        found = newest_checkpoint(config.output, checksums)
        if found is None or (step := found[1].progress.step) < config.train.steps:
            return None
    return step


def rounding_warning(config: Config, speeds: Floats, situation: str) -> str | None:
    """Says so if whole sequences leave replicas of these `speeds` waiting for each other."""
    if config.parallel.lend_tokens is True and (speeds != config.parallel.tp).any():
        return None  # Loans even out a damaged job.
    train = config.train
    batch = split_batch(train.global_batch, speeds, config.parallel.tp if train.elastic_batch else None)
    if (lost := 1 - batch_efficiency(batch, speeds)) <= _NOTABLE_ROUNDING:
        return None
    elastic = "" if train.elastic_batch or np.ptp(speeds) == 0 else ", or set train.elastic_batch"
    return (
        f"{situation}, splitting {batch.sum()} sequences over {np.count_nonzero(speeds)} replicas "
        f"wastes {lost:.1%} of the step; choose a train.global_batch that splits better{elastic}"
    )


def rounding_warnings(config: Config) -> list[str]:
    """For the healthy job, or else for the job with one rank lost."""
    speeds = np.full(config.parallel.dp, float(config.parallel.tp))
    warning = rounding_warning(config, speeds, "with all ranks")
    if warning is None and speeds.sum() > 1:
        speeds[0] -= 1
        warning = rounding_warning(config, speeds, "if a rank is lost")
        if warning and config.parallel.lend_tokens:
            warning += "; `nonuniform plan --failed 0` shows whether lent tokens make up for it"
    return [warning] if warning else []


def _dtype(config: Config, saved: Setup | None) -> str:
    if config.train.dtype != "auto":
        return config.train.dtype
    if saved is not None:
        return saved.config.train.dtype
    device = config.parallel.device
    if device == "cpu":
        return "float32"
    capability = _gpu_capability()
    if capability is None:
        return "bfloat16" if device == "cuda" else "float32"
    return "bfloat16" if capability >= 8 else "float32"  # Older GPUs only emulate it.


def _check_memory(config: Config, hosts: int) -> None:
    check_model_fits(config)
    device = config.parallel.device
    if device != "cpu" and least_run_bytes(config) < _FITS_ANY_GPU:
        return  # So that bad input is still told before torch loads.
    if device != "cpu" and _has_gpu():
        import torch

        gpus = range(torch.cuda.device_count())
        largest = max(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
        check_run_fits(config, 1, largest, "a GPU of this host")
    elif device != "cuda" and (available := host_bytes()) is not None:
        check_run_fits(config, config.parallel.world // hosts, available, "this host")


def _gpu_capability() -> int | None:
    """The major compute capability of this host's first GPU, if it has one."""
    if not _has_gpu():
        return None
    import torch

    return torch.cuda.get_device_capability(0)[0]


def _has_gpu() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False  # Without NVIDIA's driver, there is no need to spend seconds on importing torch.
    import torch

    return torch.cuda.device_count() > 0


def _read_training_data(config: Config, packer: Packer, check_names: bool) -> TokenFile | Mixture:
    if config.data.sources is None:
        return _read_tokens(config, packer, config.data.path, "data.path", check_names)
    numbered = enumerate(config.data.sources)
    return Mixture(tuple(_read_source(config, packer, source, f"data.sources[{index}]") for index, source in numbered))


def _read_source(config: Config, packer: Packer, source: DataSource, key: str) -> Source:
    data = config.data.model_copy(update=source.model_dump(include={"dtype", "text_key"}, exclude_none=True))
    config = config.model_copy(update={"data": data})
    tokens = _read_tokens(config, packer, source.path, f"{key}.path", check_names=True)
    _check_dtype_is_used(source.dtype, [tokens], f"{key}.dtype")
    if source.text_key is not None and not has_rows(source.path, data.cache):
        raise InputError(f"{key}.text_key is set, but {describe(source.path)} has no JSON Lines or Parquet; unset it")
    return Source(source.label, source.weight, tokens)


def _read_tokens(config: Config, packer: Packer, path: Paths | None, key: str, check_names: bool) -> TokenFile:
    data = config.data
    tokens = prepare_tokens(
        path,
        data.tokenizer or "bytes",
        text_key=data.text_key,
        cache=data.cache,
        key=key,
        dtype=data.dtype,
        check_names=check_names,
        by_document=data.packing == "documents",
    )
    if tokens.max_id >= (size := config.model.vocab_size):
        mend = "use the model's own data.tokenizer" if config.model.pretrained else "raise model.vocab_size"
        mend += ", or correct data.dtype" if data.dtype else ""
        raise InputError(
            f"{key}: {describe(path)} has token id {tokens.max_id}, beyond the vocabulary of {size}; {mend}"
        )
    _check_length(config, tokens, f"{key}: {describe(path)}")
    packer.check(tokens, describe(path))
    return tokens


def _check_dtype_is_used(dtype: str | None, files: list[TokenFile | Mixture], key: str) -> None:
    if dtype is not None and not any(tokens.holds_type(dtype) for tokens in files):
        raise InputError(f"{key} is {dtype}, but the data is text, or its header gives another type; unset it")


def _check_length(config: Config, tokens: TokenFile | Mixture, what: str) -> None:
    parts = (
        {f" in {each.name}": each.tokens for each in tokens.sources} if isinstance(tokens, Mixture) else {"": tokens}
    )
    needed = 2 if config.data.packing == "documents" else config.data.seq_len + 1
    for where, part in parts.items():
        if part.count < needed:
            raise InputError(
                f"{what} is too short: it has {part.count} tokens{where}, and one sample needs "
                f"{needed}; give more data or lower data.seq_len"
            )


def _check_validation_counts(config: Config, tokens: TokenFile | Mixture) -> None:
    """Its loss would otherwise be a perfect 0."""
    samples = samples_of(tokens, config.data.seq_len, shuffle=False, seed=0)
    taken = min(config.validation.samples, len(samples))
    if samples.has_masks and not any(totals.counted for totals in samples.totals(range(taken))):
        raise InputError(
            f"no token counts in the loss of the {taken} samples that a validation takes; raise validation.samples, "
            "or give validation data that begins with completions or assistant's turns"
        )


def _check_same_run(saved: Setup, setup: Setup) -> None:
    before, now = saved.identity(), setup.identity()
    tokens = f"the tokens of {describe(setup.config.data.path)} (or data.tokenizer, or validation)"
    digests = {"model.pretrained": "its weights", "train.init_from": "the first weights", "data.path": tokens}
    digests["data.sources"] = "their tokens, order or weights (or data.tokenizer, or validation)"
    differences = [
        f"{key}: {digests[key]} differ" if key in digests else f"{key} was {before[key]}, not {now[key]}"
        for key in now
        if before[key] != now[key]
    ]
    if saved.config.model.upcycle is not None and setup.config.model.upcycle is None and differences:
        differences = ["it began with model.upcycle"]
    if differences:
        raise InputError(
            f"{setup.config.output} holds a checkpoint of another run ({'; '.join(differences)}); "
            "restore those settings to resume it, or choose another output"
        )


def _warn_of_other_validation(saved: Setup, setup: Setup) -> None:
    """No step depends on the validation data, so a run may go on with other data."""
    if saved.validation and setup.validation and saved.validation.digest != setup.validation.digest:
        print(
            f"warning: validation.path: {setup.config.validation.path} holds other tokens than this run was validated "
            "on so far, so the validation losses to come cannot be compared with the earlier ones",
            file=sys.stderr,
        )
