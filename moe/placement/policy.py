"""The placement policy for one layer's experts: the job's redundancy, shared out over its groups."""

from dataclasses import dataclass

import numpy as np

from moe.placement.balance import place_by_load
from moe.placement.constraints import Constraints, least_places, nominal_places, share_copies
from moe.placement.even import place_evenly
from nonuniform.partition.layout import Ints, Mask
from nonuniform.partition.policy import Request, SymmetricPolicy


@dataclass(frozen=True)
class ExpertPolicy(SymmetricPolicy):
    """Every EP group holds every expert, and the job has each in several failure domains.

    Args:
        copies: The failure domains that hold each expert, if the job has so many.
        spare: How many experts a rank may hold beyond an even share, as further copies of busy ones.
    """

    copies: int
    spare: int

    @property
    def samples(self) -> int:
        return self.copies + 1  # At most `copies` groups answer for the redundancy.

    def __call__(self, request: Request) -> Mask:
        layout, experts = request.layout, len(request.previous)
        domains = layout.domain
        groups = [ranks[request.speeds[ranks] > 0] for ranks in request.groups.ranks]
        groups = [ranks for ranks in groups if len(ranks)]
        # Groups inside one domain have no choice of domain, so the others fit around them.
        groups.sort(key=lambda ranks: domains[ranks[0]] != domains[ranks[-1]])
        width = request.groups.width
        shares = share_copies([domains[ranks] for ranks in groups], experts, self.copies, width, self.spare)

        answers: dict[object, Mask] = {}
        placement = np.zeros_like(request.previous)
        covered = np.zeros((experts, domains.max() + 1), bool)
        for ranks, share in zip(groups, shares, strict=True):
            reached, local, sizes = np.unique(domains[ranks], return_inverse=True, return_counts=True)
            copies, useful = max(share, 1), ~covered[:, reached] | (share == 0)
            nominal = nominal_places(experts, copies, width, len(ranks), self.spare)
            places = min(max(nominal, least_places(experts, copies, sizes, useful.sum(axis=0))), experts)
            constraints = Constraints(request.speeds[ranks], local, useful, copies, places)
            previous = _starting_point(request, ranks, groups)
            span = layout.group(request.scope, ranks[0])
            shrunk = bool(request.previous[:, span][:, request.speeds[span] == 0].any())
            key = constraints.key, previous.tobytes(), request.groups.slot_of[ranks].tobytes(), shrunk
            if key not in answers:
                answers[key] = _place_group(request, constraints, ranks, previous, shrunk)
            placement[:, ranks] = answers[key]
            covered[:, reached] |= constraints.presence(answers[key]) > 0
        return placement


def _starting_point(request: Request, ranks: Ints, groups: list[Ints]) -> Mask:
    """What the live `ranks` of a group hold or, if it has just become whole again, what its like holds.

    Groups with equal placements need not fold their gradients, which soon repays the extra moves.
    """
    domains = request.layout.domain
    own = request.previous[:, ranks]
    if len(ranks) < request.groups.width or own.any(axis=0).all():
        return own
    for peer in groups:
        alike = np.array_equal(request.speeds[peer], request.speeds[ranks])
        alike = alike and np.array_equal(np.diff(domains[peer]), np.diff(domains[ranks]))
        if alike and request.previous[:, peer].any(axis=0).all():
            return request.previous[:, peer]
    return own


def _place_group(request: Request, constraints: Constraints, ranks: Ints, previous: Mask, shrunk: bool) -> Mask:
    """[experts, ranks] for the live `ranks` of one group."""
    whole = len(ranks) == request.groups.width
    if request.loads is not None and request.loads.any():
        return place_by_load(constraints, previous, request.loads, whole, shrunk, request.thorough)
    home = None if request.home is None else request.home[:, ranks]
    healthy = whole and np.ptp(constraints.speeds) == 0
    if home is not None and healthy and not constraints.missing(home).any() and not constraints.spares(home).any():
        return home
    return place_evenly(constraints, previous, home, request.burden[ranks])
