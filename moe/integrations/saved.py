"""Finding the checkpoint that a path stands for. No torch here, so that a wrong path is refused quickly."""

import zipfile
from pathlib import Path

from nonuniform.checkpoint.format import (
    MANIFEST,
    DamagedCheckpointError,
    Manifest,
    newest_checkpoint,
    read_manifest,
    verify,
)
from nonuniform.errors import InputError

OURS, LATEST = "nonuniform", "latest"
"""In what the DeepSpeed plug-in saves: the checkpoint within a tag's folder, and the file that names the newest tag."""
DENSE_FILE = "mp_rank_00_model_states.pt"
"""The file that every stock DeepSpeed checkpoint has, below ZeRO-3."""
STOCK_ONLY = "buffer_names"
"""A key that stock always puts in that file, and the plug-in does not."""
OURS_ONLY = "written_by_nonuniform"
"""A key that the plug-in puts in the optimizer's files under ZeRO-3, and stock does not."""


def zero3_model_file(rank: int) -> str:
    return f"zero_pp_rank_{rank}_{DENSE_FILE}"


def has_stock_files(folder: Path) -> bool:
    return (folder / DENSE_FILE).is_file() or (folder / zero3_model_file(0)).is_file()


def is_outdated(ours: Path) -> bool:
    """Whether stock has saved under the same tag since the plug-in wrote the checkpoint `ours`."""
    if ours.name != OURS:
        return False
    try:
        if ours.with_name(zero3_model_file(0)).is_file():
            files = ours.parent.glob("*zero_pp_rank_0_mp_rank_00_optim_states.pt")
            return not all(_mentions(path, OURS_ONLY) for path in files)
        if not _mentions(ours.with_name(DENSE_FILE), STOCK_ONLY):
            return False
        manifest = read_manifest(ours)
    except (OSError, zipfile.BadZipFile, DamagedCheckpointError):
        return False
    # Earlier releases, which wrote no metadata, passed the key on if it was in the client's state.
    return bool(manifest.metadata) or STOCK_ONLY not in str(manifest.progress.extra.get("client"))


def _mentions(path: Path, key: str) -> bool:
    """Whether a file of `torch.save` has `key` anywhere outside its tensors."""
    with zipfile.ZipFile(path) as file:
        return any(key.encode() in file.read(name) for name in file.namelist() if name.endswith("/data.pkl"))


def find_checkpoint(path: Path) -> tuple[Path, Manifest, list[str]]:
    """An intact checkpoint's folder and manifest, with what is wrong with any newer ones.

    `path` is a run's folder, a checkpoint's, or one that DeepSpeed's `save_checkpoint` was given or has made.
    """
    candidates = [path, path / OURS]
    if (path / LATEST).is_file():
        tagged = path / (path / LATEST).read_text(errors="replace").strip()
        candidates += [tagged, tagged / OURS]
    single = next((folder for folder in candidates if (folder / MANIFEST).is_file() and not is_outdated(folder)), None)
    # A script may save into the job's own output. The later of the two is then wanted.
    series = newest_checkpoint(path, checksums=True)
    if single is not None:
        try:
            manifest = read_manifest(single)
            if series is None or manifest.progress.step > series[1].progress.step:
                verify(single, manifest)
                return single, manifest, []
        except DamagedCheckpointError as error:
            if series is None:
                raise InputError(f"the checkpoint in {single} is damaged: {error}") from None
            series[2].append(str(error))
    if series is not None:
        return series
    if any(map(has_stock_files, candidates)):
        raise InputError(f"{path} holds a checkpoint of stock DeepSpeed; load it with the plug-in and save it again")
    raise InputError(
        f"{path} holds no checkpoint; give a job's output, a checkpoint's folder, or the folder of a save_checkpoint"
    )
