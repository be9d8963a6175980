"""Writing the weights of a step API or plug-in checkpoint as the model's own state dict, in safetensors."""

import json
from pathlib import Path

import torch

from moe.integrations.huggingface.export import staged, write_weights
from moe.integrations.huggingface.folder import CONFIG
from moe.integrations.saved import find_checkpoint
from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import Manifest
from nonuniform.checkpoint.state_dict import Description, read_state_dict


def export_weights(checkpoint_folder: Path, out_dir: Path, dtype: torch.dtype | None = None) -> list[str]:
    """Write the whole model's state dict, as a Hugging Face folder if it is a transformers model. Returns warnings.

    It uses no collective, so one rank of a live job can call it.

    Args:
        checkpoint_folder: Any folder that `nonuniform export` takes.
        out_dir: Other files there stay, and an earlier model's weights are replaced.
        dtype: The type of all floating-point tensors. By default each has the type that it had in the model.
    """
    folder, manifest, damage = find_checkpoint(Path(checkpoint_folder))
    warnings = [f"skipped a damaged checkpoint: {problem}" for problem in damage]
    with staged(Path(out_dir)) as partial:
        return warnings + write_state_dict(folder, manifest, partial, dtype)


def write_state_dict(folder: Path, manifest: Manifest, out_dir: Path, dtype: torch.dtype | None) -> list[str]:
    """Write the checkpoint in `folder` into the empty `out_dir`. Returns warnings."""
    described = Description.saved_in(manifest)
    write_weights(read_state_dict(CheckpointReader(folder, manifest), manifest, dtype), out_dir)
    warnings = []
    for name, text in described.files.items():
        if name == CONFIG:
            config = json.loads(text)
            if dtype is not None:
                config["dtype"] = str(dtype).removeprefix("torch.")
            if "auto_map" in config:
                warnings.append("the model has code of its own, which is not in the checkpoint; copy its .py files")
            text = json.dumps(config, indent=2, sort_keys=True)
        (out_dir / Path(name).name).write_text(text, encoding="utf-8")
    if described.lacking:
        warnings.append(f"the job did not keep {', '.join(described.lacking[:5])}, so the export lacks that")
    if any(record.own_shape is None for record in manifest.tensors.values()):
        warnings.append(
            f"{folder} is from a release that did not record the model's shapes: ordinary tensors are flat, tied ones "
            "have one name, and experts are stacked; for the model's own form, load the checkpoint and save it again"
        )
    return warnings
