"""A beam search for the fewest moves that bring every rank within a limit."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from moe.placement.constraints import Constraints
from moe.placement.overload import open_places, overflow, overload
from nonuniform.partition.layout import Floats, Ints, Mask

_PRICE = 0.002
"""A move must relieve this much overload, as a share of one rank's load."""
_BONUS = 6
"""Being wholly within the limit is worth this many further moves."""
_BRANCHES = 12
"""The changes to one placement that are solved exactly."""
_PATIENCE = 4
"""Rounds without a better placement before the search ends."""


@dataclass(frozen=True, eq=False)
class Search:
    """Moves are counted from `previous` [experts, ranks]. `loads` is [experts] and `limits` [ranks]."""

    constraints: Constraints
    previous: Mask
    loads: Ints
    limits: Ints

    def run(self, start: Mask, width: int) -> Mask:
        """The best placement found from the legal `start`, keeping `width` of them for each next round."""
        best, beam, stalled = start, start[None], 0
        least = self._scores(beam)[0]
        seen = {np.packbits(start).tobytes()}
        while stalled < _PATIENCE:
            found = [new for old in beam for new in islice(self._neighbours(old, seen), _BRANCHES)]
            if not found:
                break
            candidates = np.array(found)
            scores = self._scores(candidates)
            beam = candidates[np.argsort(scores, kind="stable")[:width]]
            stalled += 1
            if scores.min() < least:
                best, least, stalled = beam[0], scores.min(), 0
        return best

    @property
    def _price(self) -> float:
        return _PRICE * float(self.limits.mean())

    def _scores(self, candidates: Mask) -> Floats:
        left = overflow(self.loads, candidates, self.limits)
        moves = np.count_nonzero(candidates & ~self.previous, axis=(1, 2))
        return left + self._price * (moves + _BONUS * (left > 0))

    def _neighbours(self, holds: Mask, seen: set[bytes]) -> Iterator[Mask]:
        """Legal placements one change away that are not in `seen`, the most promising first."""
        gains, flips = map(np.concatenate, zip(*self._changes(holds), strict=True))
        for cells in flips[np.argsort(-gains, kind="stable")]:
            changed = holds.copy()
            changed.ravel()[cells[cells >= 0]] ^= True
            if (key := np.packbits(changed).tobytes()) not in seen and changed.any(axis=0).all():
                seen.add(key)
                yield changed

    def _changes(self, holds: Mask) -> Iterator[tuple[Floats, Ints]]:
        """For each kind of change, its best estimated gains and the cells of `holds` that they flip."""
        constraints, width = self.constraints, holds.shape[1]
        state, spares = overload(self.loads, holds, self.limits), constraints.spares(holds)
        places = open_places(state, holds, spares, constraints.places)
        targets = state.ranks[places, None]
        cells = state.experts * width + state.ranks  # Negative for an empty place.
        experts, ranks = state.experts[:-width], state.ranks[:-width]
        spare, new = spares[experts, ranks], ~self.previous[experts, ranks]
        worth = state.carried() - np.append(self._price * new, np.zeros(width))
        cost = np.where(holds, np.inf, self._price * ~self.previous)

        # A further copy takes an open place. Of two that fit equally, the busier expert gives more play.
        added = state.taken(places, state.excess) - cost.T[targets[:, 0]] + self.loads * 1e-3
        yield _best(added - worth[places, None], cells[places, None], np.arange(len(holds)) * width + targets)

        # moved[i, j]: copy j leaves its rank for the place of entry i.
        legal = (
            constraints.openings(holds)[experts]
            | spare[:, None]
            | (constraints.domains[ranks, None] == constraints.domains)
        )
        moved = state.taken(slice(None), state.demand[:-width]) - worth[:-width]
        moved -= np.where(legal, cost[experts], np.inf).T[state.ranks]
        swapped = np.where(np.tri(len(experts), dtype=bool), -np.inf, moved[:-width] + moved[:-width].T)
        arrivals = experts * width + ranks[:, None]
        yield _best(swapped, cells[:-width, None], cells[:-width], arrivals, arrivals.T)

        # A copy that has not been sent yet may go elsewhere, or not at all.
        shifted = np.where(new & (state.experts[places, None] != experts), moved[places], -np.inf)
        yield _best(shifted - worth[places, None], cells[places, None], cells[:-width], experts * width + targets)
        yield _best(np.where(new & spare, -worth[:-width], -np.inf), cells[:-width])


def _best(gains: Floats, *cells: Ints) -> tuple[Floats, Ints]:
    """The n highest `gains`, and as [n, 4] the `cells` that go with each, padded with -1."""
    flat, most = gains.ravel(), 3 * _BRANCHES
    # Not argpartition: its choice among equals depends on the processor.
    bar = np.partition(flat, -most)[-most] if len(flat) > most else -np.inf
    top = np.flatnonzero((flat >= bar) & (flat > -np.inf))
    top = top[np.argsort(-flat[top], kind="stable")[:most]]
    flips = np.full((len(top), 4), -1)
    for column, cell in enumerate(cells):
        flips[:, column] = np.broadcast_to(cell, gains.shape).flat[top]
    return flat[top], flips
