"""Where the units should be, for the ranks that are there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import product
from operator import is_

import numpy as np

from nonuniform.errors import JobError
from nonuniform.partition.layout import Floats, Ints, Layout, Scope
from nonuniform.partition.leftovers import with_whole_heads
from nonuniform.partition.owners import choose_owners
from nonuniform.partition.pieces import Mode, Sharding
from nonuniform.partition.placement import Placement, combine
from nonuniform.partition.policy import ask
from nonuniform.partition.stages import Section, chunk_stages, with_whole_replicas, working_ranks
from nonuniform.partition.topology import Topology
from nonuniform.partition.units import UnitSet, follow

Placements = Mapping[str, Placement]
"""By the name of the set."""


@dataclass(frozen=True, eq=False)
class Target:
    """The placements to move towards. `speeds` is [world], with 0 for ranks that are to have nothing."""

    speeds: Floats
    placements: Placements


@dataclass(frozen=True)
class Planner:
    """The facts that stay fixed during a job, and the pure function from the rest to a target."""

    layout: Layout = field(repr=False)
    sets: Sequence[UnitSet] = field(repr=False)
    shard_optimizer: bool = False
    memory_limit: float | None = None
    """Most bytes of weights, gradients and optimizer state on one rank."""
    fsdp: Mode = False
    state_copies: int = 2
    share_heads: bool = True
    """Whether a damaged group may share its leftover heads by tokens."""

    topology = property(lambda self: Topology(self.layout))  # The released name.

    def target(
        self,
        speeds: Floats,
        previous: Placements | None = None,
        loads: Mapping[str, Floats] | None = None,
        thorough: bool = False,
    ) -> Target:
        """Place every set. Over the memory limit, give up balance by load, then shared heads, and then a replica."""
        layout, usable = self.layout, speeds.astype(np.float64)
        while usable.any():
            speeds = with_whole_replicas(layout, usable)
            for planner, heeded in product(self._alternatives, (loads, {}) if loads else ({},)):
                placements = planner._place(speeds, previous or self.home, self.home, heeded, thorough)
                if self.memory_limit is None or (memory := self.memory(placements)).max() <= self.memory_limit:
                    return Target(speeds, placements)
            usable[layout.replica == layout.replica[memory.argmax()]] = 0
        raise JobError("no replica has enough ranks left to hold the model within resilience.memory_limit_gb")

    @cached_property
    def sharding(self) -> Sharding:
        return Sharding(self.layout, self.sets, self.fsdp, self.state_copies)

    @cached_property
    def home(self) -> Placements:
        """The placements of a healthy job that has measured nothing."""
        nothing = {}
        for units in self.sets:
            groups = self.layout.scopes[units.scope]
            nothing[units.name] = Placement.alike(groups, np.zeros((units.count, groups.width), bool))
        return self._place(np.ones(self.layout.world), nothing, {}, {}, thorough=False)

    def owners(self, index: int, holders: Placement, preferred: Placement) -> Placement:
        """Which holders of the `index`th set keep its optimizer state."""
        units = self.sets[index]
        if not self.shard_optimizer or units.name in self.sharding.fetched:
            return holders
        copies = 1 if self.state_copies == 1 else max(units.copies, 2)
        return choose_owners(self.layout, holders, preferred, copies, index)

    def memory(self, placements: Placements) -> Ints:
        """[world]: bytes of weights, gradients and optimizer state on each rank."""
        total = self.sharding.memory(placements)
        for index, units in enumerate(self.sets):
            if units.name in self.sharding.fetched:
                continue
            holders = placements[units.name]
            total += holders.sum(axis=0) * (units.weight_bytes + units.gradient_bytes)
            total += self.owners(index, holders, holders).sum(axis=0) * units.state_bytes
        return total

    @property
    def _alternatives(self) -> list["Planner"]:
        """The planners to try in turn: with shared heads, which every rank of their group holds, and without."""
        whole = with_whole_heads(self.sets)
        if all(map(is_, whole, self.sets)):
            return [self]
        return [self] * self.share_heads + [replace(self, sets=whole)]

    def _place(
        self, speeds: Floats, previous: Placements, home: Placements, loads: Mapping[str, Floats], thorough: bool
    ) -> Placements:
        layout, usable = self.layout, working_ranks(self.layout, speeds)
        section_of = cache(partial(Section, layout, chunk_stages(layout, speeds)))
        placements: dict[str, Placement] = {}
        burden = np.zeros(layout.world)
        for units in self.sets:
            name, scope = units.name, units.scope
            if units.follows is not None:
                placed = follow(placements[units.follows], units.count)
            elif scope is Scope.RANK:
                # It adds the same to the burden of each usable rank in a group, so that is left as it is.
                placements[name] = combine(partial(np.repeat, repeats=units.count, axis=1), usable(scope, units.chunks))
                continue
            else:
                section = section_of(units.chunks)
                before = section.cut(previous[name], scope)
                healthy = section.cut_home(home[name], scope) if home else None
                facts = before, healthy, speeds[section.ranks], burden[section.ranks], loads.get(name), thorough
                placed = section.embed(ask(units.policy, section.layout, scope, *facts), scope)
            placements[name] = placed
            burden = burden + placed.sum(axis=0) * max(units.bytes, 1)
        return placements
