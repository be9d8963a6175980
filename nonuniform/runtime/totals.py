"""The sums over all ranks with which an attempt at a step ends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.comm.side_losses import SideTotals
from nonuniform.copies import to_device
from nonuniform.partition.layout import Floats, Scope
from nonuniform.partition.shares import Loans
from nonuniform.state.sharded import Tally


@dataclass(frozen=True)
class Totals:
    """Every rank has the same bits."""

    count: float
    """The number of terms in the loss."""
    loss: float
    grad_norm: float
    refined: bool
    """Whether the leader has a new target ready."""
    save_owed: bool
    """Whether some rank knows of a checkpoint that was due and has not been written."""
    filled_alike: bool
    """Whether the ranks of each group that exchanges tokens filled their gradient buckets at the same points."""
    seconds: Floats
    """[world]: each rank's compute time."""
    work: Floats
    """[world]: each rank's multiply-adds."""
    tallies: list[Floats]
    side: SideTotals

    @property
    def are_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)


def total_up(
    mesh: Mesh,
    sums: Tensor,
    squares: Tensor,
    tallies: Sequence[Tally],
    fill_order: Sequence[int],
    refined: bool,
    save_owed: bool,
    side_sums: Tensor,
    loans: Mapping[Scope, Loans],
) -> Totals:
    """Sum this rank's figures with all others', in one all-reduce.

    `sums` is its loss and its number of terms, and `squares` its part of the gradient's squared norm.
    `side_sums` is from `SideLosses.sums`, and `fill_order` ends with a digest for each kind of `loans`.
    """
    meter, world = mesh.meter, mesh.layout.world
    by_rank = np.zeros((2 + len(fill_order), world))
    with meter.doing("communication"):
        by_rank[:, mesh.rank] = sum(meter.stretches()), meter.work, *fill_order
        from_host = to_device(np.append([refined, save_owed], by_rank), mesh.device)
        parts = torch.cat([sums, squares[None], from_host, side_sums, *(tally.partial for tally in tallies)])
        summed = mesh.world.to_host(mesh.world.all_reduce(parts))
    sizes = [5, world, world, world * len(fill_order), len(side_sums), *(tally.size for tally in tallies)]
    scalars, seconds, work, fills, side, *counted = np.split(summed, np.cumsum(sizes)[:-1])
    loss, count, squared, ready, owed = scalars.tolist()
    terms = count or 1.0
    in_groups, in_loans = np.split(fills.reshape(-1, world), [len(mesh.token_groups)])
    alike = all(_alike(mesh, *each) for each in zip(mesh.token_groups, in_groups, strict=True))
    alike &= all(_alike_in_loans(mesh, *kind, values) for kind, values in zip(loans.items(), in_loans, strict=True))
    norm = math.sqrt(squared) / terms if squared >= 0 else math.nan  # Junk may be negative.
    return Totals(count, loss / terms, norm, ready > 0, owed > 0, alike, seconds, work, counted, SideTotals.of(side))


def _alike(mesh: Mesh, scope: Scope, values: Floats) -> bool:
    """Whether the live ranks of each group of `scope` have equal `values` [world]."""
    groups = mesh.layout.scopes[scope]
    ranks = groups.ranks[mesh.members[groups.ranks]]
    neighbours = np.diff(groups.group_of[ranks]) == 0
    return bool((values[ranks[1:]] == values[ranks[:-1]])[neighbours].all())


def _alike_in_loans(mesh: Mesh, scope: Scope, loans: Loans, values: Floats) -> bool:
    """Whether each lender has the `values` [world] of its helpers, given that each group's live ranks agree."""
    ranks, of_live = mesh.layout.scopes[scope].ranks, np.where(mesh.members, values, -np.inf)
    return np.array_equal(of_live[ranks[loans.lenders]].max(axis=1), of_live[ranks[loans.helpers]].max(axis=1))
