"""A model as the cost model sees it: parts made of units, which the job's own planner spreads."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from nonuniform.partition.cutting import Keys
from nonuniform.partition.layout import Floats, Layout, Mask, Scope
from nonuniform.partition.leftovers import ShareLeftovers, shared_heads
from nonuniform.partition.planner import Planner
from nonuniform.partition.units import UnitSet, spread
from nonuniform.partition.workload import head_work


class Units(NamedTuple):
    number: int
    parameters: int
    """Of one unit."""
    multiply_adds: int
    """Of one unit, for one token's forward pass."""
    saved: int
    """Values that one unit keeps of each token for backward."""


NOTHING = Units(1, 0, 0, 0)


class Spread(NamedTuple):
    """One layer of a part on the survivors of its group. The arrays are [live]."""

    parameters: Floats
    multiply_adds: Floats
    saved: Floats
    sets: int = 0
    """Of ranks that share heads."""
    shared_parameters: float = 0
    """Of the heads that one such set shares."""
    shared_keys: float = 0
    """The share of all keys and values that those have."""


class Part(NamedTuple):
    """A block between a gather and a reduce-scatter of tokens, which the model has `layers` times."""

    name: str
    layers: int
    units: Units
    followers: Units = NOTHING
    """Key/value heads, each of which is wherever one of its query heads is."""
    gathered: int | None = None
    """The values of each token that the block gathers, if it gathers latents instead of the hidden state."""
    scope: Scope = Scope.MLP
    """Which of `parallel.degrees` applies to it."""
    keys: Keys = Keys()

    def spread(self, width: int, live: int, share_heads: bool = False) -> Spread:
        """Over the `live` survivors of `width` ranks."""
        sharing = share_heads and self.scope is Scope.ATTENTION and live < width
        computing = _computing(self.units.number, self.followers.number, width, live, sharing)
        by_follower = computing.reshape(self.followers.number, -1, live)
        held = np.array([computing.sum(axis=0), by_follower.any(axis=1).sum(axis=0)], float)
        figures = np.array([self.units[1:], self.followers[1:]]).T
        if not (sets := shared_heads(computing)):
            return Spread(*(figures @ held))
        work = head_work(computing, np.ones(live), self.followers.number)
        shared = np.array([len(sets[0]), len(np.unique(sets[0] // by_follower.shape[1]))])
        keys = shared[0] / self.units.number if self.followers == NOTHING else shared[1] / self.followers.number
        return Spread(figures[0] @ held, figures[1] @ work, figures[2] @ work, len(sets), figures[0] @ shared, keys)


class Description(NamedTuple):
    """A whole model, at one sequence length."""

    hidden_size: int
    layers: int
    heads: int
    parts: tuple[Part, ...]
    replicated: Units
    """Norms, routers and the like, of all layers, as one unit. Every rank applies them to its own tokens."""
    moe_layers: int
    experts: Units
    """Of one layer. The figures per token are for a token that chose the expert."""
    choices: int
    """The experts that a token goes to."""

    @property
    def parameters(self) -> int:
        sets = [(part.layers, units) for part in self.parts for units in (part.units, part.followers)]
        sets += [(1, self.replicated), (self.moe_layers, self.experts)]
        return sum(layers * units.number * units.parameters for layers, units in sets)

    def only(self, part: Part) -> "Description":
        return self._replace(parts=(part,), replicated=NOTHING, moe_layers=0)


class ExpertSpread(NamedTuple):
    imbalance: float
    """The busiest rank's tokens over the mean."""
    held: float
    """Experts on the mean rank, counting copies."""


PlaceExperts = Callable[[int, Layout, int, int, int], ExpertSpread]
"""From the experts, one group's layout, its live ranks, the copies that it must hold and the spare places."""


def survivors(width: int, live: int) -> Floats:
    """[width]: speeds with all but `live` ranks lost, the losses evenly apart."""
    speeds = np.ones(width)
    speeds[np.arange(width - live) * width // max(width - live, 1)] = 0
    return speeds


@cache
def _computing(units: int, followers: int, width: int, live: int, sharing: bool) -> Mask:
    """[units, live]"""
    policy = ShareLeftovers(units // followers) if sharing else spread
    speeds = survivors(width, live)
    target = Planner(Layout.build(1, width), [UnitSet("own", units, Scope.REPLICA, policy=policy)]).target(speeds)
    return np.asarray(target.placements["own"])[:, speeds > 0]
