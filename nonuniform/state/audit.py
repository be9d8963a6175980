"""Comparing the copies of each unit, which have the same bits, and repairing the odd ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.copies import to_device
from nonuniform.errors import Interrupted
from nonuniform.partition.layout import Ints
from nonuniform.partition.placement import Placement
from nonuniform.partition.plan import Plan
from nonuniform.state.checksums import are_sound, checksums
from nonuniform.state.model import ModelState
from nonuniform.state.sharded import Shard
from nonuniform.state.transfer import Transfer

_ABSENT, _NOT_FINITE = 0, 1
"""All other marks are checksums, of 31 bits."""


class Damage(NamedTuple):
    """A unit whose copies differ, or are not finite."""

    name: str
    """Of its set."""
    unit: int
    ranks: list[int]
    """Those whose copies are wrong, or may be."""
    finite: bool
    """Whether all the copies are."""
    repairable: bool
    """Whether most of the finite copies agree. They are then on the unit's other owners."""


def find_damage(state: ModelState, plan: Plan, mesh: Mesh) -> list[Damage]:
    """Compare the weights and optimizer state of each unit's owners. All members call it, and get the same list."""
    shards = [shard for shard in state.shards if not any(tensor.is_buffer for tensor in shard.tensors.values())]
    if not shards:
        return []
    with mesh.meter.doing("optimizer"):
        marks = torch.cat([_marks(shard, plan.owners[shard.name][:, mesh.rank], mesh) for shard in shards])
    owned = marks != _ABSENT
    # Sums find the units that are in doubt, with messages that do not grow with the number of ranks.
    total, copies = mesh.world.all_reduce(torch.stack([marks, owned.long()]))
    doubts = (owned & (marks * copies != total) | (marks == _NOT_FINITE)).long()
    in_doubt = np.flatnonzero(mesh.world.to_host(mesh.world.all_reduce(doubts)))
    if not len(in_doubt):
        return []
    if not mesh.results_are_real():
        raise Interrupted
    by_rank = mesh.world.stack_counts(marks[to_device(in_doubt, mesh.device)])
    units = [(shard.name, unit) for shard in shards for unit in range(shard.count)]
    return [judge(*units[index], mesh.world.ranks, each) for index, each in zip(in_doubt, by_rank.T, strict=True)]


def judge(name: str, unit: int, ranks: Ints, marks: Ints) -> Damage:
    """The verdict on one unit, from the `marks` of `ranks`."""
    votes = Counter(marks[marks > _NOT_FINITE].tolist())
    usual, count = votes.most_common(1)[0] if votes else (_ABSENT, 0)
    repairable = 2 * count > votes.total()
    wrong = (marks != _ABSENT) & ((marks != usual) | (not repairable))
    return Damage(name, unit, ranks[wrong].tolist(), _NOT_FINITE not in marks, repairable)


def repair(state: ModelState, plan: Plan, mesh: Mesh, damage: Sequence[Damage]) -> Transfer:
    """The moves that overwrite the wrong copies with right ones."""
    owners = dict(plan.owners)
    for name in {each.name for each in damage}:
        units, ranks = np.array([(each.unit, rank) for each in damage if each.name == name for rank in each.ranks]).T
        owners[name] &= ~Placement.of_entries(owners[name].groups, len(owners[name]), units, ranks)
    holders = {name: held & (owners[name] | ~plan.owners[name]) for name, held in plan.holders.items()}
    state.await_copy()
    return Transfer(state, replace(plan, holders=holders, owners=owners), plan, mesh, staging_bytes=0)


def _marks(shard: Shard, owned: np.ndarray, mesh: Mesh) -> Tensor:
    """[units]: a checksum of each that this rank has `owned`, unless it is not finite."""
    units = np.flatnonzero(owned)
    marks = torch.full((shard.count,), _ABSENT, device=mesh.device)
    if not len(units):
        return marks
    total = torch.zeros(len(units), dtype=torch.int64, device=mesh.device)
    sound = torch.ones(len(units), dtype=torch.bool, device=mesh.device)
    for tensor in shard.tensors.values():
        for field in tensor.fields.values():
            # All rows and then a choice of the results, since a choice of rows would be a copy.
            rows = to_device(field.row_of[units], mesh.device)
            total = total * 1_000_003 + checksums(field.values)[rows]
            sound &= are_sound(field.values, tensor.trainable)[rows]
    short = ((total >> 33) & 0x7FFFFFFF).clamp(min=_NOT_FINITE + 1)
    return marks.index_copy_(0, to_device(units, mesh.device), short.where(sound, _NOT_FINITE))
