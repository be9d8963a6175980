"""Checkpoint folders and their manifests. No torch here, so that a launcher can check them quickly."""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from nonuniform.errors import InputError

FORMAT_VERSION = 2
"""The newest. Only a checkpoint that holds pieces has it, so that earlier releases can read all others."""
MANIFEST = "manifest.json"
CHECKSUM = "checksum"
BRANCHED = "nonuniform.branched"
"""A key of the metadata: the tensors are another run's, whose model may have other buffers."""
_KEYS_WITHOUT_CHECKSUM = {"format_version", "progress", "metadata", "tensors", "files"}


class DamagedCheckpointError(Exception):
    """A checkpoint is torn or corrupt. An older one may do."""


class Progress(BaseModel):
    """What changes at a commit besides the tensors."""

    step: int = 0
    samples: int = 0
    """Samples taken so far: the position in the data."""
    validated: int = 0
    """The last step whose weights were validated."""
    fallback: tuple[int, str] | None = None
    """The step and folder of the checkpoint that the caller last saved or loaded. A rollback may use it."""
    terms_per_token: float | None = 1.0
    """Of the last step's loss. None in a run that divides its routers' losses by the number of terms, not of tokens."""
    terms_per_token_vary: bool = False
    """Whether a step has been repeated because that figure changed under a mask."""
    extra: dict[str, Any] = {}
    """The caller's own state, such as a scheduler's. It must be JSON."""
    optimizer: dict[str, Any] | None = None
    """The settings of a torch optimizer's groups, and the state of its schedulers."""


class FileRecord(BaseModel):
    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        with path.open("rb") as file:
            return cls(bytes=os.fstat(file.fileno()).st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class TensorRecord(BaseModel):
    units: str
    """The name of its set of units."""
    shape: list[int]
    """[units, *unit_shape]"""
    own_shape: list[int] | None = None
    """Its shape in the model. Earlier releases wrote neither this nor the next two."""
    dtype: str | None = None
    """Its type in the model, which may be narrower than in the files."""
    aliases: list[str] = []
    """Its other names in the model, if it is tied."""
    pieces: str | None = None
    """If the files hold it as equal flat pieces, padded with zeros, and not as its units: the name of their set."""


class Manifest(BaseModel):
    format_version: int = 1
    progress: Progress
    metadata: dict[str, Any] = {}
    """What the caller says of the run, such as its config."""
    tensors: dict[str, TensorRecord]
    files: dict[Annotated[str, Field(pattern=r"^[\w-]+\.safetensors$")], FileRecord] = {}


def checkpoint_folder(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08d}"


def checkpoint_step(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def staging_folder(folder: Path, attempt: str) -> Path:
    """Where one attempt's files collect. A fenced rank that wakes cannot touch a later attempt's."""
    return folder.with_name(f".{folder.name}.partial-{attempt}")


def list_checkpoints(run_dir: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in (run_dir / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=checkpoint_step, reverse=True)


def read_manifest(folder: Path) -> Manifest:
    """The manifest, if it is as it was written and the files that it lists are there at full size."""
    try:
        manifest = _parse_manifest(folder / MANIFEST)
        for name, record in manifest.files.items():
            if (size := (folder / name).stat().st_size) != record.bytes:
                raise DamagedCheckpointError(f"{folder / name} has {size} bytes, not {record.bytes}")
    except OSError as error:
        raise DamagedCheckpointError(f"{error.filename or folder / MANIFEST}: {error.strerror}") from None
    return manifest


def _parse_manifest(path: Path) -> Manifest:
    invalid = DamagedCheckpointError(f"{path} is not a valid manifest")
    text = path.read_bytes()
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise invalid from None
    if not isinstance(fields, dict) or not isinstance(fields.get("format_version"), int):
        raise invalid
    version = fields["format_version"]
    # The version is believed only once the checksum has vouched for it.
    if not _is_as_written(fields):
        hint = f" (it says format version {version}: if that is true, upgrade)" if version > FORMAT_VERSION else ""
        raise DamagedCheckpointError(f"{path} does not match its checksum{hint}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path.parent} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade nonuniform"
        )
    try:
        manifest = Manifest.model_validate_json(text)
    except ValidationError:
        raise invalid from None
    if "terms_per_token" not in manifest.progress.model_fields_set:
        manifest.progress.terms_per_token = None  # A run that an earlier release began keeps the losses that it had.
    # Without a checksum, the name of a run's own checkpoint still vouches for its step.
    folder, step = path.parent, manifest.progress.step
    in_series = folder.parent.name == "checkpoints" and re.fullmatch(r"step-\d{8,}", folder.name)
    if CHECKSUM not in fields and in_series and step != checkpoint_step(folder):
        raise DamagedCheckpointError(f"{path} is of step {step}, which is not the step of its folder")
    return manifest


def _is_as_written(fields: dict[str, Any]) -> bool:
    if CHECKSUM in fields:
        return fields[CHECKSUM] == _checksum(fields)
    # The first release wrote no checksum. A key that it did not write may be a checksum whose name is damaged.
    return fields["format_version"] == 1 and fields.keys() == _KEYS_WITHOUT_CHECKSUM


def _checksum(fields: dict[str, Any]) -> str:
    """Of all else in a manifest. Every later format must keep this rule, or this release would call it damaged."""
    covered = {key: value for key, value in fields.items() if key != CHECKSUM}
    return hashlib.sha256(json.dumps(covered, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def verify(folder: Path, manifest: Manifest, part: int = 0, parts: int = 1) -> None:
    """Check the contents of every `parts`th file."""
    for name in sorted(manifest.files)[part::parts]:
        try:
            intact = FileRecord.of(folder / name) == manifest.files[name]
        except OSError as error:
            raise DamagedCheckpointError(f"{folder / name}: {error.strerror}") from None
        if not intact:
            raise DamagedCheckpointError(f"{folder / name} does not match its checksum")


def newest_checkpoint(run_dir: Path, checksums: bool = False) -> tuple[Path, Manifest, list[str]] | None:
    """The newest usable checkpoint, with what is wrong with any newer ones. None if there never was one."""
    damage: list[str] = []
    for folder in list_checkpoints(run_dir):
        try:
            manifest = read_manifest(folder)
            if checksums:
                verify(folder, manifest)
            return folder, manifest, damage
        except DamagedCheckpointError as error:
            damage.append(str(error))
    if damage:
        raise InputError(no_intact_checkpoint(run_dir, damage))
    return None


def no_intact_checkpoint(run_dir: Path, damage: list[str]) -> str:
    return f"no checkpoint in {run_dir} is intact ({'; '.join(damage)}); restore one, or choose another output"


def check_replaceable(folder: Path) -> None:
    """Raise an `InputError` unless a checkpoint can take the place of `folder` without losing anything else."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot save to {folder}: {error.strerror}") from None
    others = sorted(name for name in names if not re.fullmatch(r"rank-\d+\.safetensors", name) and name != MANIFEST)
    if others or names == [MANIFEST]:
        raise InputError(
            f"cannot save to {folder}: it holds {(others or names)[0]}, which a checkpoint would replace; "
            "give a new or empty folder, or that of an earlier checkpoint"
        )


def publish(staging: Path, folder: Path, manifest: Manifest) -> None:
    """Write the manifest last, then give the folder its name: a named folder is always whole."""
    fields = json.loads(manifest.model_dump_json())
    fields[CHECKSUM] = _checksum(fields)
    (staging / MANIFEST).write_text(json.dumps(fields, indent=1, ensure_ascii=False), encoding="utf-8")
    flush(staging / MANIFEST)
    flush(staging)
    replaced = staging.with_name(f"{staging.name}-replaced")
    if folder.exists():
        folder.rename(replaced)
    staging.rename(folder)
    flush(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def prune(run_dir: Path, newest: Path, keep: int) -> None:
    """Keep `newest` and the `keep - 1` before it. Later ones are damaged, or the job would have resumed there."""
    folders = list_checkpoints(run_dir)
    for folder in folders[folders.index(newest) + keep :]:
        shutil.rmtree(folder, ignore_errors=True)
    for partial in newest.parent.glob(".step-*.partial-*"):
        if partial.name[1:].partition(".")[0] <= newest.name:
            shutil.rmtree(partial, ignore_errors=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
