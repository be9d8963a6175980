"""`nonuniform export`"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors import SafetensorError

from moe.integrations.huggingface.config import write_sizes
from moe.training.launch import TOKENIZER_FOLDER
from moe.training.setup import MEGATRON, NATIVE, Setup
from nonuniform.checkpoint.format import newest_checkpoint
from nonuniform.errors import InputError, JobError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR")
    parser.add_argument("--dtype", choices=["bfloat16", "float32", "float64"], help="default: train.dtype")


def run(args: argparse.Namespace) -> int:
    out: Path = args.out_dir
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists; give a new or empty folder")
    if (found := newest_checkpoint(args.run_dir, checksums=True)) is None:
        raise InputError(f"{args.run_dir} holds no checkpoint; give the output of `nonuniform train`")
    folder, manifest, damage = found
    setup = Setup.saved_in(folder, manifest)
    if setup.config.megatron is not None:
        raise InputError(
            f"{args.run_dir} was trained with a megatron section, which a Hugging Face folder cannot describe; "
            "convert it with moe.integrations.megatron.load_run"
        )
    if setup.recipe not in (NATIVE, MEGATRON):
        raise InputError(f"{args.run_dir} was trained by {setup.recipe}, not by `nonuniform train`")
    config, original = setup.config, setup.pretrained.config if setup.pretrained else {}
    described = write_sizes(config.model, original, config.data.seq_len, args.dtype or config.train.dtype)

    from moe.integrations.huggingface.export import write_folder
    from nonuniform.checkpoint.files import CheckpointReader

    reader = CheckpointReader(folder, manifest)
    warnings = [f"skipped a damaged checkpoint: {problem}" for problem in damage]
    if any(reader.units(name).any() for name in manifest.tensors if name.endswith("router.bias")):
        warnings.append("the format has no router bias, so the exported model will pick some other experts")
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    try:
        out.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=".partial-", dir=out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    with staging as partial:
        try:
            shutil.copymode(out, partial)
            write_folder(reader, config.model, described, Path(partial))
            for file in (args.run_dir / TOKENIZER_FOLDER).glob("*"):
                shutil.copyfile(file, Path(partial, file.name))
        except (OSError, SafetensorError) as error:
            raise JobError(f"cannot write {out}: {error}") from None
        for file in Path(partial).iterdir():
            file.rename(out / file.name)
    print(f"wrote step {manifest.progress.step} to {out}")
    return 0
