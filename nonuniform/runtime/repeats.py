"""Whether a rank's loss and gradient come out the same when a step is repeated."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from nonuniform.partition.layout import Floats

_MARGIN = 4
"""How much further apart than usual two results may be."""
_MOST_NOISE = 0.05
"""Sums in an order that varies move a gradient by less than this, even in bfloat16."""


class Result(NamedTuple):
    """Of one pass over a step's samples, on one rank."""

    loss: Floats
    gradient: Floats
    """Its sketch, from before the sum."""


class Comparison(NamedTuple):
    confirmed: bool
    """Whether an earlier result equals the latest."""
    odd_loss: bool
    odd_gradient: bool
    """Whether, besides, some earlier result is far from it."""


class Repeats:
    """One rank's results for one step.

    Some GPU kernels add in an order that varies, so equal bits cannot be asked for. If three results all differ a
    little, that is taken as the kernels' `noise`, and allowed for from then on.
    """

    def __init__(self, rounding: float) -> None:
        """`rounding` is the relative distance that never counts."""
        self.noise, self._rounding = 0.0, rounding
        self.results: list[Result] = []

    def add(self, latest: Result) -> Comparison:
        earlier = list(self.results)
        self.results.append(latest)
        if len(earlier) >= 2:
            least = min(max(_distances(*pair)) for pair in combinations(self.results, 2))
            if self._rounding < least <= _MOST_NOISE:
                self.noise = max(self.noise, least)
        allowed = max(self._rounding, _MARGIN * self.noise)
        distances = np.array([_distances(result, latest) for result in earlier]).reshape(-1, 2)
        confirmed = bool((distances <= allowed).all(axis=1).any())
        odd_loss, odd_gradient = (confirmed and bool((each > _MARGIN * allowed).any()) for each in distances.T)
        return Comparison(confirmed, odd_loss, odd_gradient)


def _distances(one: Result, other: Result) -> list[float]:
    """Of the losses and of the gradients, relative to the smaller of each."""
    norm, tiny = np.linalg.norm, np.finfo(np.float64).tiny
    with np.errstate(over="ignore", invalid="ignore"):
        ratios = [norm(a - b) / max(min(norm(a), norm(b)), tiny) for a, b in zip(one, other, strict=True)]
    return np.nan_to_num(ratios, nan=np.inf).tolist()
