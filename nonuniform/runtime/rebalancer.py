"""When to aim for a new target. One rank, the leader, plans it; all adopt it at the same step."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from nonuniform.comm.group import Group
from nonuniform.config.schema import Settings
from nonuniform.coordinator.protocol import Drain, DrainRefused
from nonuniform.errors import JobError
from nonuniform.message import Message
from nonuniform.partition.encoding import decode, encode
from nonuniform.partition.layout import Floats
from nonuniform.partition.pace import PaceMonitor
from nonuniform.partition.planner import Placements, Planner, Target
from nonuniform.runtime.refiner import refine

_LOAD = "load/"
_LEAST_WINDOW = 20
"""Steps that loads are averaged over. A sequence's tokens choose alike, so on fewer the experts would chase noise."""


def encode_target(planner: Planner, target: Target, pace: Floats, loads: Mapping[str, Floats]) -> bytes:
    """A target, with the measurements that it rests on, as a message."""
    arrays = {"speeds": target.speeds, "pace": pace} | {_LOAD + name: load for name, load in loads.items()}
    return encode(planner, [target.placements], arrays)


class Rebalancer:
    """Measured loads and speeds, and the target that follows from them."""

    target: Target

    def __init__(self, planner: Planner, settings: Settings, tell: Callable[[Message], None]) -> None:
        """`tell` sends to the coordinator."""
        self._planner, self._tell = planner, tell
        self._every, self._drain_below = (settings.migration.rebalance_every, settings.resilience.drain_below_speed)
        self._monitor = PaceMonitor(settings.resilience.straggler_steps, planner.layout.stage)
        self._watched = np.zeros(0)
        self._background = ThreadPoolExecutor(1, "nonuniform.planner")
        self._refined: Future[Target] | None = None
        self._refine_due = False
        self.pace = np.ones(planner.layout.world)
        self.loads: dict[str, Floats] = {}
        """A moving average of each measured set's work per unit."""
        self.leader = 0
        self.leaving: list[int] = []
        self.parked: Sequence[int] = ()
        self._usable = np.zeros(planner.layout.world, bool)

    def replan(self, world: Group, leader: int, leaving: list[int], previous: Placements | None) -> None:
        """Have `leader` plan quickly, while training waits. A better target may follow from the background."""
        self.leader, self.leaving = leader, leaving
        everyone = np.arange(len(self.pace))
        present = np.isin(everyone, world.ranks) & ~np.isin(everyone, self.parked)
        self._usable = present & ~np.isin(everyone, leaving)

        def plan() -> Target:
            try:
                return self._planner.target(self.pace * self._usable, previous, self._planning_loads())
            except JobError as error:
                if not leaving:
                    raise
                self._tell(DrainRefused(leaving, str(error)))
            self._usable = present
            return self._planner.target(self.pace * present, previous, self._planning_loads())

        self._adopt(world, plan)
        self._refine_due = bool(self._planning_loads())

    @property
    def has_refinement(self) -> bool:
        return self._refined is not None and self._refined.done()

    def adopt_refinement(self, world: Group) -> None:
        refined = self._refined
        self._adopt(world, lambda: self.target if refined is None else refined.result())

    def observe(self, rank: int, step: int, loads: Mapping[str, Floats], seconds: Floats, work: Floats) -> None:
        """Take the figures of a committed step."""
        memory = 1 - 2 / max(self._every, _LEAST_WINDOW)
        for name, load in loads.items():
            self.loads[name] = memory * self.loads.get(name, np.zeros_like(load)) + (1 - memory) * load
        if rank != self.leader:
            return
        if (pace := self._monitor.observe(seconds, work, self.pace)) is not None:
            self.pace, self._refine_due = pace, True
            for slow in np.flatnonzero(self._usable & (pace < self._drain_below)).tolist():
                self._tell(Drain(slow))
        self._refine_due |= bool(self._planning_loads()) and step % self._every == 0
        if self._refine_due and self._refined is None:
            self._refine_due = False
            self._refined = self._background.submit(
                refine, self._planner, self.pace * self._usable, self.target.placements, self._planning_loads()
            )

    def _planning_loads(self) -> dict[str, Floats]:
        return dict(self.loads) if self._every else {}

    def _adopt(self, world: Group, plan: Callable[[], Target]) -> None:
        message = encode_target(self._planner, plan(), self.pace, self.loads) if world.rank == self.leader else None
        (placements,), arrays = decode(self._planner, world.broadcast(message, self.leader))
        self.target = Target(arrays["speeds"], placements)
        self.pace = arrays["pace"]
        self.loads = {name.removeprefix(_LOAD): load for name, load in arrays.items() if name.startswith(_LOAD)}
        self._refined = None
        # Only new speeds make the steps so far misleading. Frequent rebalancing must not hide a straggler.
        if not np.array_equal(self.target.speeds, self._watched):
            self._watched = self.target.speeds
            self._monitor.restart()
