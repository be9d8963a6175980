"""What the members of a new generation hold between them."""

from typing import NamedTuple

import numpy as np

from nonuniform.checkpoint.format import (
    Progress,
)
from nonuniform.comm.group import Group
from nonuniform.partition.layout import Mask
from nonuniform.partition.plan import Plan
from nonuniform.partition.planner import Planner
from nonuniform.runtime.rebalancer import share


class Inventory(NamedTuple):
    plan: Plan
    """The committed plan, cut down to what the members really have."""
    progress: Progress
    current: Mask
    """[world]: the members that have the committed state."""
    overlap: bool
    """The first such member's `Manager.overlap`."""


def take_inventory(
    world: Group, planner: Planner, committed: Plan | None, progress: Progress, overlap: bool
) -> Inventory | None:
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
        job: dict[str, np.ndarray] = {"speeds": committed.speeds, "progress": text, "overlap": np.array([overlap])}
        return {"workers": dict(committed.workers), "job": job}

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
    reached = Progress.model_validate_json(shared["job"]["progress"].tobytes())
    return Inventory(plan, reached, current, bool(shared["job"]["overlap"][0]))


def describe_loss(inventory: Inventory | None) -> str:
    if inventory is None:
        return "all of the model"
    lost = inventory.plan.lost()
    named = [
        f"{name} {units if len(units) <= 8 else f'({len(units)} units)'}" for name, units in list(lost.items())[:6]
    ]
    return ", ".join(named) + (f" and {len(lost) - 6} more sets" if len(lost) > 6 else "")
