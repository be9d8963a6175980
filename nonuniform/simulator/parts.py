"""A model as the cost model sees it: parts made of units, which the job's own planner spreads."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from nonuniform.partition.layout import Floats, Layout, Scope
from nonuniform.partition.planner import Planner
from nonuniform.partition.units import UnitSet


class Units(NamedTuple):
    number: int
    parameters: int
    """Of one unit."""
    multiply_adds: int
    """Of one unit, for one token's forward pass."""
    saved: int
    """Values that one unit keeps of each token for backward."""


NOTHING = Units(1, 0, 0, 0)


class Part(NamedTuple):
    """A block between a gather and a reduce-scatter of tokens, which the model has `layers` times."""

    name: str
    layers: int
    units: Units
    followers: Units = NOTHING
    """Key/value heads, each of which is wherever one of its query heads is."""
    gathered: int | None = None
    """The values of each token that the block gathers, if it gathers latents instead of the hidden state."""

    def spread(self, tp: int, live: int) -> tuple[Floats, Floats, Floats]:
        """Each [live]: one layer's parameters, multiply-adds and saved values on the survivors of `tp`."""
        own, following = _counts(self.units.number, self.followers.number, tp, live)
        parameters, multiply_adds, saved = np.outer(self.units[1:], own) + np.outer(self.followers[1:], following)
        return parameters, multiply_adds, saved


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
def _counts(units: int, followers: int, tp: int, live: int) -> tuple[Floats, Floats]:
    sets = [UnitSet("own", units, Scope.REPLICA), UnitSet("following", followers, Scope.REPLICA, follows="own")]
    speeds = survivors(tp, live)
    own, following = Planner(Layout.build(1, tp), sets).target(speeds).placements.values()
    return 1.0 * own.sum(axis=0)[speeds > 0], 1.0 * following.sum(axis=0)[speeds > 0]
