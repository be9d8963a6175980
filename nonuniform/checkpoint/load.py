"""How the members agree on a checkpoint that is whole."""

import json
from collections.abc import Callable
from pathlib import Path

from nonuniform.checkpoint.format import (
    DamagedCheckpointError,
    Manifest,
    Progress,
    checkpoint_step,
    list_checkpoints,
    no_intact_checkpoint,
    read_manifest,
    verify,
)
from nonuniform.comm.group import Group
from nonuniform.errors import JobError


def intact(world: Group, folder: Path) -> Manifest:
    """Check a checkpoint, each member a part of it. All get the manifest, or all the same error."""
    manifest, damage = None, ""
    try:
        with world.meter.doing("storage"):
            verify(folder, manifest := read_manifest(folder), world.index, world.size)
    except DamagedCheckpointError as error:
        damage = str(error)
    damaged = world.stack_flags([damage])[:, 0]
    if manifest is None or damaged.any():
        raise DamagedCheckpointError(world.broadcast(damage.encode(), int(world.ranks[damaged.argmax()])).decode())
    return manifest


def agree_on_checkpoint(
    world: Group, run_dir: Path | None, warn: Callable[[str], None], reached: Progress | None = None
) -> tuple[Path, Manifest] | None:
    """The newest checkpoint that is whole, or None if the run has never had one."""
    found = [(checkpoint_step(folder), str(folder)) for folder in list_checkpoints(run_dir)] if run_dir else []
    if reached is not None and reached.fallback is not None:
        # Later ones are of a history that the caller left by loading.
        found = [reached.fallback, *(entry for entry in found if entry[0] <= reached.step)]
    listing = json.dumps([folder for _, folder in sorted(found, key=lambda entry: -entry[0])]).encode()
    damage = []
    for folder in map(Path, json.loads(world.broadcast(listing, int(world.ranks[0])))):
        try:
            return folder, intact(world, folder)
        except DamagedCheckpointError as error:
            damage.append(str(error))
            if world.index == 0:
                warn(f"skipped a damaged checkpoint: {error}")
    if damage:
        raise JobError(no_intact_checkpoint(run_dir or folder.parent, damage))
    return None
