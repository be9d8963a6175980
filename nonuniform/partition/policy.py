"""What a placement policy is, and how a large job asks one about only a few of its groups."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nonuniform.partition.layout import PARTS, Floats, Groups, Ints, Layout, Mask, Scope
from nonuniform.partition.placement import Placement
from nonuniform.partition.topology import Topology


@dataclass(frozen=True)
class Request:
    """All that a policy may know when it places one set of units."""

    layout: Layout
    scope: Scope
    previous: Mask
    """[units, world]: the ranks that compute with each unit now. The columns of lost ranks are empty."""
    home: Mask | None
    """[units, world]: this policy's answer for a healthy job. None while that answer is being asked for."""
    speeds: Floats
    """[world]: 1 for a healthy rank, 0 for one that must get nothing."""
    burden: Floats
    """[world]: bytes given to each rank by earlier sets, so that remainders do not pile up."""
    loads: Floats | None = None
    """[units]: measured work per unit, if the set has been measured."""
    thorough: bool = False
    """False while training waits for the answer; true in the background."""

    topology = property(lambda self: Topology(self.layout))  # The released name.

    @property
    def groups(self) -> Groups:
        return self.layout.scopes[self.scope]


Policy = Callable[[Request], Mask]
"""Returns [units, world]. Every group of the request's scope that has a usable rank must get every unit."""


class SymmetricPolicy(ABC):
    """A policy whose answer for a group also suits every group in the same state.

    It is asked about a smaller job, which has only a few groups in each state. Any other policy gets the whole job.
    """

    @property
    @abstractmethod
    def samples(self) -> int:
        """How many groups in one state it needs to see. The others get the answer for the last of those."""

    @abstractmethod
    def __call__(self, request: Request) -> Mask: ...


def ask(
    policy: Policy,
    layout: Layout,
    scope: Scope,
    previous: Placement,
    home: Placement | None,
    speeds: Floats,
    burden: Floats,
    loads: Floats | None,
    thorough: bool,
) -> Placement:
    """The placement that `policy` chooses. The other arguments are the fields of a `Request` for the whole job."""
    groups = layout.scopes[scope]
    index = np.arange(len(groups))
    ranks = np.arange(layout.world)
    if isinstance(policy, SymmetricPolicy) and len(groups) > policy.samples:
        states = _states(groups, speeds, [previous] if home is None else [previous, home])
        shown, index = np.unique(_representatives(states, policy.samples), return_inverse=True)
        ranks = groups.ranks[shown].ravel()
        tp, scope = (groups.width, Scope.REPLICA) if scope in PARTS else (layout.tp, scope)
        layout = Layout.in_order(tp, groups.width, np.unique(layout.domain[ranks], return_inverse=True)[1])
    whole_home = None if home is None else home[:, ranks]
    request = Request(layout, scope, previous[:, ranks], whole_home, speeds[ranks], burden[ranks], loads, thorough)
    return Placement.of_tables(groups, policy(request)[:, request.groups.ranks].swapaxes(0, 1), index)


def _states(groups: Groups, speeds: Floats, placements: Sequence[Placement]) -> Ints:
    """[groups]: equal for groups with the same speeds, tables and pattern of failure domains."""
    states = groups.patterns.copy()
    unusual = np.unique(np.concatenate([groups.group_of[speeds != 1], *(each.differing for each in placements)]))
    numbers: dict[tuple[bytes, ...], int] = {}
    facts = (states[unusual], speeds[groups.ranks[unusual]], *(each.of_groups(unusual) for each in placements))
    for group, *own_facts in zip(unusual, *facts, strict=True):
        states[group] = len(groups) + numbers.setdefault(tuple(fact.tobytes() for fact in own_facts), len(numbers))
    return states


def _representatives(states: Ints, samples: int) -> Ints:
    """[groups]: the first `samples` groups in each state stand for themselves, and the last of them for the rest."""
    order = states.argsort(kind="stable")
    first_in_state = states[order].searchsorted(states[order])
    representatives = np.empty_like(order)
    representatives[order] = order[np.minimum(np.arange(len(order)), first_in_state + samples - 1)]
    return representatives
