"""A model as the cost model sees it: parts made of units, which the job's own planner spreads."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from nonuniform.partition.layout import Floats, Layout, Scope
from nonuniform.partition.planner import Planner
from nonuniform.partition.splits import block_size
from nonuniform.partition.units import UnitSet
from nonuniform.simulator.study import Sizes


class Units(NamedTuple):
    number: int
    parameters: int
    """Of one unit."""
    multiply_adds: int
    """Of one unit, for one token's forward pass."""
    saved: int
    """Values that one unit keeps of each token for backward."""


class Part(NamedTuple):
    """A block between a gather and a reduce-scatter of tokens, which the model has `layers` times."""

    name: str
    layers: int
    units: Units
    followers: Units = Units(1, 0, 0, 0)
    """Key/value heads, each of which is wherever one of its query heads is."""

    def spread(self, tp: int, live: int) -> tuple[Floats, Floats, Floats]:
        """Each [live]: one layer's parameters, multiply-adds and saved values on the survivors of `tp`."""
        own, following = _counts(self.units.number, self.followers.number, tp, live)
        parameters, multiply_adds, saved = np.outer(self.units[1:], own) + np.outer(self.followers[1:], following)
        return parameters, multiply_adds, saved


class ExpertSpread(NamedTuple):
    imbalance: float
    """The busiest rank's tokens over the mean."""
    held: float
    """Experts on the mean rank, counting copies."""


PlaceExperts = Callable[[int, Layout, int, int, int], ExpertSpread]
"""From the experts, one group's layout, its live ranks, the copies that it must hold and the spare places."""


def dense_parts(sizes: Sizes, seq_len: int) -> list[Part]:
    hidden, head = sizes.hidden_size, sizes.head_size
    pair = 2 * hidden * head
    # A causal query meets half the sequence, once for scores and once for values.
    queries = Units(sizes.num_attention_heads, pair, pair + seq_len * head, 2 * head)
    rows = block_size(sizes.vocab_size)
    tables = 1 if sizes.tie_word_embeddings else 2
    parts = [
        Part("attention", sizes.num_hidden_layers, queries, Units(sizes.kv_heads, pair, pair, 2 * head)),
        Part("dense MLP", sizes.num_hidden_layers - sizes.moe_layers, _mlp(sizes, sizes.intermediate_size)),
        Part("vocabulary", 1, Units(sizes.vocab_size // rows, tables * rows * hidden, rows * hidden, 0)),
    ]
    if width := sizes.shared_expert_intermediate_size:
        parts.append(Part("shared expert", sizes.moe_layers, _mlp(sizes, width)))
    return [part for part in parts if part.layers]


def expert(sizes: Sizes) -> Units:
    """One layer's experts. The figures per token are for a token that chose the expert."""
    width, matrices = sizes.moe_intermediate_size or sizes.intermediate_size, 2 + sizes.gated_mlp
    weights = matrices * sizes.hidden_size * width
    return Units(sizes.num_experts, weights, weights, matrices * width + 2 * sizes.hidden_size)


def parameters(sizes: Sizes) -> int:
    """Without norms and routers."""
    dense = sum(
        part.layers * units.number * units.parameters
        for part in dense_parts(sizes, 0)
        for units in (part.units, part.followers)
    )
    return dense + sizes.moe_layers * sizes.num_experts * expert(sizes).parameters


def survivors(width: int, live: int) -> Floats:
    """[width]: speeds with all but `live` ranks lost, the losses evenly apart."""
    speeds = np.ones(width)
    speeds[np.arange(width - live) * width // max(width - live, 1)] = 0
    return speeds


def _mlp(sizes: Sizes, width: int) -> Units:
    block, matrices = block_size(width), 2 + sizes.gated_mlp
    weights = matrices * sizes.hidden_size * block
    return Units(width // block, weights, weights, matrices * block)


@cache
def _counts(units: int, followers: int, tp: int, live: int) -> tuple[Floats, Floats]:
    sets = [UnitSet("own", units, Scope.REPLICA), UnitSet("following", followers, Scope.REPLICA, follows="own")]
    speeds = survivors(tp, live)
    own, following = Planner(Layout.build(1, tp), sets).target(speeds).placements.values()
    return 1.0 * own.sum(axis=0)[speeds > 0], 1.0 * following.sum(axis=0)[speeds > 0]
