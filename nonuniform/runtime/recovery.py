"""What the members of a new generation hold between them."""

import itertools
import zlib
from typing import NamedTuple

import numpy as np
import torch

from nonuniform.checkpoint.format import Progress
from nonuniform.comm.communicator import Generation
from nonuniform.comm.group import Group
from nonuniform.errors import JobError
from nonuniform.metrics.timers import Meter
from nonuniform.partition.encoding import Arrays, decode, encode
from nonuniform.partition.layout import Ints, Mask
from nonuniform.partition.plan import Plan
from nonuniform.partition.planner import Planner

_HALF = 1 << 24


class Inventory(NamedTuple):
    plan: Plan
    """The committed plan, cut down to what the members really have."""
    progress: Progress
    current: Mask
    """[world]: the members that have the committed state."""
    overlap: bool
    """Whether the first such member would sum the next step's gradients during backward."""


class MailGroup:
    """All members, with the two collectives that `take_inventory` needs carried by the coordinator."""

    device = torch.device("cpu")

    def __init__(self, generation: Generation, rank: int, meter: Meter) -> None:
        self._generation, self._meter = generation, meter
        self.rank, self.ranks = rank, np.flatnonzero(generation.members)
        self._keys = map("inventory/{}".format, itertools.count())

    def stack_counts(self, counts: torch.Tensor) -> Ints:
        """[n] -> [size, n]"""
        key, first = next(self._keys), int(self.ranks[0])
        self._generation.post(f"{key}/{self.rank}", counts.numpy().tobytes(), [first])
        rows = b"".join(self._fetch(f"{key}/{rank}") for rank in self.ranks) if self.rank == first else b""
        # Most rows are equal.
        stacked = zlib.decompress(self.broadcast(zlib.compress(rows), first))
        return np.frombuffer(stacked, np.int64).reshape(len(self.ranks), -1)

    def broadcast(self, data: bytes | None, source: int) -> bytes:
        key = next(self._keys)
        if self.rank == source:
            self._generation.post(key, data or b"", self.ranks.tolist())
        return self._fetch(key)

    def _fetch(self, key: str) -> bytes:
        with self._meter.doing("communication"):
            return self._generation.fetch(key)


def take_inventory(
    world: Group | MailGroup, planner: Planner, committed: Plan | None, progress: Progress, overlap: bool
) -> Inventory | None:
    """Combine the members' views of the committed state. Returns None if no member has any.

    An abort finds some ranks further into a step than others, so there can be a few views. The first rank with each
    sends it, and it is believed for the ranks that share it.
    """
    mine = [0, 0, 0] if committed is None else [1 + progress.step, *divmod(committed.digest, _HALF)]
    stacked = world.stack_counts(torch.tensor(mine, device=world.device))
    if len(steps := np.setdiff1d(stacked[:, 0], [0]) - 1) > 1:
        raise JobError(f"the members hold the states of different steps: {steps.tolist()}")
    views = np.full(planner.layout.world, -1)
    views[world.ranks] = np.where(stacked[:, 0], stacked[:, 1] * _HALF + stacked[:, 2], -1)
    current = views >= 0
    digests, first_ranks = np.unique(views, return_index=True)
    inventory = None
    for source in np.sort(first_ranks[digests >= 0]).tolist():
        message = None
        if world.rank == source and committed is not None:
            message = encode_view(planner, committed, progress, overlap)
        placements, arrays = decode(planner, world.broadcast(message, source))
        view = Plan(planner.layout, arrays["speeds"], *placements)
        own = view.only(views == views[source])
        if inventory is None:
            first = view
            reached = Progress.model_validate_json(arrays["progress"].tobytes())
            inventory = Inventory(own, reached, current, bool(arrays["overlap"]))
            continue
        holders = {name: held | own.holders[name] for name, held in inventory.plan.holders.items()}
        owners = {name: owned | own.owners[name] for name, owned in inventory.plan.owners.items()}
        # Who computes is taken from one view alone: a mix could give a unit to two ranks of a group.
        computing = {name: ranks & holders[name] for name, ranks in first.computing.items()}
        inventory = inventory._replace(plan=Plan(planner.layout, first.speeds * current, computing, holders, owners))
    return inventory


def encode_view(planner: Planner, plan: Plan, progress: Progress, overlap: bool) -> bytes:
    """One rank's view of the committed state, as a message."""
    text = np.frombuffer(progress.model_dump_json().encode(), np.uint8)
    arrays: Arrays = {"speeds": plan.speeds, "progress": text, "overlap": np.array(overlap)}
    return encode(planner, [plan.computing, plan.holders, plan.owners], arrays)


def describe_loss(planner: Planner, inventory: Inventory | None) -> str:
    if inventory is None:
        return "all of the model"
    lost = inventory.plan.lost(planner.sharding.fetched)
    named = [
        f"{name} {units if len(units) <= 8 else f'({len(units)} units)'}" for name, units in list(lost.items())[:6]
    ]
    return ", ".join(named) + (f" and {len(lost) - 6} more sets" if len(lost) > 6 else "")
