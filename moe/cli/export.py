"""`nonuniform export`"""

import argparse
import sys
from pathlib import Path

from moe.data.tokenizer import RAW, ByteTokenizer, HuggingFaceTokenizer, has_tokenizer
from moe.integrations.huggingface.config import with_unrecorded_window, write_sizes
from moe.integrations.huggingface.folder import read_generation
from moe.integrations.huggingface.tokens import write_stop_tokens, write_tokenizer
from moe.integrations.saved import find_checkpoint
from moe.training.setup import MEGATRON, NATIVE, TOKENIZER_FOLDER, Setup
from nonuniform.checkpoint.format import Manifest
from nonuniform.errors import InputError

# torch takes seconds to import, so each writer imports what it needs once the input has been checked.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_OR_CHECKPOINT")
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32", "float64"], help="default: the model's")
    parser.add_argument("--state-dict", action="store_true", help="write a run of `train` under the trainer's names")


def run(args: argparse.Namespace) -> int:
    out: Path = args.out_dir
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists; give a new or empty folder")
    folder, manifest, damage = find_checkpoint(args.run_dir)
    warnings = [f"skipped a damaged checkpoint: {problem}" for problem in damage]
    setup = None if args.state_dict or not _is_of_trainer(manifest) else Setup.saved_in(folder, manifest)
    if setup is None or setup.recipe not in (NATIVE, MEGATRON):
        warnings += _write_state_dict(folder, manifest, out, args.dtype)
    elif setup.config.megatron is not None:
        warnings += _write_for_megatron(folder, out, args.dtype)
    else:
        warnings += _write_family(folder, manifest, setup, out, args.dtype)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    print(f"wrote step {_step(manifest)} to {out}")
    return 0


def _step(manifest: Manifest) -> int:
    """A DeepSpeed script's count is ahead of its job's if it has skipped steps, or began from a stock checkpoint."""
    counters, step = manifest.progress.extra.get("counters"), manifest.progress.step
    return counters.get("global_steps", step) if isinstance(counters, dict) else step


def _is_of_trainer(manifest: Manifest) -> bool:
    """A step API script may have its own use for the key."""
    return isinstance(setup := manifest.metadata.get("setup"), dict) and "recipe" in setup


def _write_state_dict(folder: Path, manifest: Manifest, out: Path, dtype: str | None) -> list[str]:
    import torch

    from moe.integrations.export import write_state_dict
    from moe.integrations.huggingface.export import staged

    with staged(out) as partial:
        return write_state_dict(folder, manifest, partial, getattr(torch, dtype) if dtype else None)


def _write_for_megatron(folder: Path, out: Path, dtype: str | None) -> list[str]:
    try:
        from moe.integrations.megatron import load_run
    except ImportError as error:
        raise InputError(f"a run with a megatron section needs megatron-core ({error}), or --state-dict") from None
    import torch

    from moe.integrations.huggingface.export import staged, write_weights

    config, _, weights = load_run(folder)
    wanted = getattr(torch, dtype) if dtype else config.params_dtype
    with staged(out) as partial:
        write_weights(((key, value.to(wanted)) for key, value in weights.items() if value is not None), partial)
    return ["a Hugging Face folder cannot describe the run's megatron section, so this is Megatron's state dict"]


def _write_family(folder: Path, manifest: Manifest, setup: Setup, out: Path, dtype: str | None) -> list[str]:
    config, original = setup.config, setup.pretrained.config if setup.pretrained else {}
    sizes = with_unrecorded_window(config.model, setup.pretrained.sizes, original) if setup.pretrained else config.model
    try:
        described = write_sizes(sizes, original, config.data.seq_len, dtype or config.train.dtype)
    except InputError as error:
        raise InputError(f"{error}; --state-dict exports its weights under the trainer's names") from None

    from moe.integrations.huggingface.export import staged, write_folder
    from nonuniform.checkpoint.files import CheckpointReader

    reader, warnings = CheckpointReader(folder, manifest), []
    biases = [name for name in manifest.tensors if name.endswith("router.bias")]
    if config.model.family.names.balancing_bias is None and any(reader.units(name).any() for name in biases):
        warnings.append("the format has no router bias, so the exported model will pick some other experts")
    with staged(out) as partial:
        write_folder(reader, config.model, described, partial)
        warnings += _write_tokens(folder, setup, partial)
    return warnings


def _write_tokens(folder: Path, setup: Setup, out: Path) -> list[str]:
    """The run's tokenizer, and the tokens at which generation stops."""
    warnings, end_token = [], setup.end_token
    copy = folder.absolute().parent.parent / TOKENIZER_FOLDER
    if setup.config.data.tokenizer == "bytes":  # A tokenizer in the run's folder is then from another launch.
        end_token = None if setup.tokens.vocab_size is None else ByteTokenizer.end_token
    elif folder.absolute().parent.name != "checkpoints":
        warnings.append(f"{folder} is not in its run's folder, so no tokenizer is exported")
    elif has_tokenizer(copy):
        # A copy's tokenizer.json has the rules that the run had, unless the run read that folder itself.
        is_source = setup.rules > 1 and Path(setup.config.data.tokenizer or "").resolve() == copy.resolve()
        tokenizer = HuggingFaceTokenizer(str(copy) if is_source else f"{RAW}{copy}")
        end_token = tokenizer.end_token
        warnings += write_tokenizer(tokenizer, out)
    else:
        warnings.append(f"{copy} is gone, so no tokenizer is exported")
    generation = None
    if (pretrained := setup.pretrained) is not None:
        generation = read_generation(pretrained.folder) if setup.rules == 1 else None
        generation = pretrained.generation or generation
    return warnings + write_stop_tokens(out, generation, end_token, setup.stop_tokens)
