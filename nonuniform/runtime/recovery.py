"""What a new generation has to go on with: what its members hold, or else a checkpoint."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nonuniform.checkpoints import (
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
from nonuniform.partition.plan import Plan
from nonuniform.partition.target import Planner
from nonuniform.partition.topology import Mask
from nonuniform.runtime.steering import share


class Inventory(NamedTuple):
    plan: Plan
    """The committed plan, cut down to what the members really have."""
    progress: Progress
    current: Mask
    """[world]: the members that have the committed state."""


def take_inventory(world: Group, planner: Planner, committed: Plan | None, progress: Progress) -> Inventory | None:
    """None if no member has any state.

    Each rank answers for its own holdings, since an abort finds some further into a step than others.
    """
    counts = [units.count for units in planner.sets]
    mine = np.zeros(1 + 2 * sum(counts), bool)
    if committed is not None:
        columns = [p[s.name][:, world.rank] for p in (committed.holders, committed.owners) for s in planner.sets]
        mine = np.concatenate([[True], *columns])
    packed = np.stack([np.frombuffer(row, np.uint8) for row in world.stack_bytes(np.packbits(mine).tobytes())])
    table = np.zeros((len(mine), planner.topology.world), bool)
    table[:, world.ranks] = np.unpackbits(packed, axis=1, count=len(mine)).T
    current = table[0]
    if not current.any():
        return None

    def describe() -> dict[str, dict[str, np.ndarray]]:
        assert committed is not None
        text = np.frombuffer(progress.model_dump_json().encode(), np.uint8)
        return {"workers": dict(committed.workers), "job": {"speeds": committed.speeds, "progress": text}}

    # The workers come from one rank alone: a mix of two views could give a unit two.
    shared = share(world, int(current.argmax()), describe)
    parts = np.split(table[1:], np.cumsum(counts * 2)[:-1])
    names = [units.name for units in planner.sets]
    holders, owners = (
        dict(zip(names, parts[: len(names)], strict=True)),
        dict(zip(names, parts[len(names) :], strict=True)),
    )
    workers = {name: shared["workers"][name] & holders[name] for name in names}
    plan = Plan(shared["job"]["speeds"] * current, workers, holders, owners)
    return Inventory(plan, Progress.model_validate_json(shared["job"]["progress"].tobytes()), current)


def intact(world: Group, folder: Path) -> Manifest:
    """Check a checkpoint, each member a part of it. All get the manifest, or all the same error."""
    manifest, damage = None, ""
    try:
        with world.meter.doing("storage"):
            verify(folder, manifest := read_manifest(folder), world.index, world.size)
    except DamagedCheckpointError as error:
        damage = str(error)
    damaged = np.frombuffer(b"".join(world.stack_bytes(bytes([bool(damage)]))), bool)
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


def describe_loss(inventory: Inventory | None) -> str:
    if inventory is None:
        return "all of the model"
    lost = inventory.plan.lost()
    named = [
        f"{name} {units if len(units) <= 8 else f'({len(units)} units)'}" for name, units in list(lost.items())[:6]
    ]
    return ", ".join(named) + (f" and {len(lost) - 6} more sets" if len(lost) > 6 else "")
