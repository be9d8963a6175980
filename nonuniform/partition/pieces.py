"""Who keeps the state of a job with `parallel.fsdp`.

Each weight is cut into the same number of equal flat pieces. Piece i of all the weights in one chunk of the pipeline
is one unit, so a plan has one more set for each chunk, however many layers that has.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np

from nonuniform.partition.layout import Ints, Layout, Mask, Scope
from nonuniform.partition.placement import Placement, ranks_in
from nonuniform.partition.units import UnitSet

Mode = Literal["gradients"] | bool
"""The values of `parallel.fsdp`."""
PIECES_A_RANK = 32
"""In a healthy job. One more is 3% more state."""
UNLAYERED = -1
"""The `layer` of a set that lies outside all layers. It is fetched at its first use in a step, until the step ends."""
_NOBODY = -1


def piece_count(layout: Layout, copies: int) -> int:
    return layout.dp * layout.tp * PIECES_A_RANK // copies


def pieces_name(chunk: int) -> str:
    return f"(pieces {chunk})"


def is_pieces(name: str) -> bool:
    return name.startswith("(pieces ")


def is_cut(units: UnitSet) -> bool:
    """Whether FSDP shards a set. One that several chunks share stays with the ranks that compute with it."""
    return units.layer is not None and len(units.chunks) == 1


class Sharding:
    """The part of planning that concerns pieces. Without FSDP there are none, and it changes nothing."""

    def __init__(self, layout: Layout, sets: Sequence[UnitSet], mode: Mode, copies: int) -> None:
        self._layout, self._sets, self._mode, self._copies = layout, sets, mode, copies
        # A frozen weight that stays has nothing to shard.
        cut = (units for units in sets if mode and is_cut(units) and (mode is True or units.gradient_bytes))
        self.fetched = {units.name: units for units in cut}
        """The model's sets whose state is in pieces. Their ranks only compute with them."""

    @cached_property
    def pieces(self) -> list[UnitSet]:
        """A set for each chunk that has any."""
        count, by_chunk = piece_count(self._layout, self._copies), defaultdict(list)
        for units in self.fetched.values():
            by_chunk[units.chunks].append(units)
        return [
            UnitSet(
                pieces_name(*chunks),
                count,
                Scope.RANK,
                weight_bytes=-(-sum(units.count * units.weight_bytes for units in sets) // count),
                state_bytes=-(-sum(units.count * units.state_bytes for units in sets) // count),
                gradient_bytes=-(-sum(units.count * units.gradient_bytes for units in sets) // count),
                copies=self._copies,
                chunks=chunks,
            )
            for chunks, sets in sorted(by_chunk.items())
        ]

    def owners(self, computing: Mapping[str, Placement]) -> dict[str, Placement]:
        """Where the pieces belong while the model's sets are placed as in `computing`."""
        return {units.name: self._place(units, self._working(units, computing)) for units in self.pieces}

    def next(
        self,
        committed: Mapping[str, Placement],
        goal: Mapping[str, Placement],
        computing: Mapping[str, Placement],
        budget: float | None,
    ) -> tuple[dict[str, Placement], dict[str, Placement]]:
        """The ranks that serve the pieces in the next step, and those that own them.

        Args:
            committed: The pieces' owners.
            goal: The target's placements of the model's sets.
            computing: The step's placements of those. Only ranks that compute with a chunk can serve its pieces.
            budget: The most bytes that a rank receives, besides those of lost copies.
        """
        serving, owning = {}, {}
        for units in self.pieces:
            working = self._working(units, computing)
            held, final = committed[units.name], self._place(units, self._working(units, goal))
            ready = held & working
            arriving = final & ~held
            if budget is not None and arriving.any():
                short = held.sum(axis=1) < final.sum(axis=1)
                room = max(budget // max(units.bytes, 1), 1)
                arriving = arriving & short[:, None] | (arriving & ~short[:, None]).first(np.full(len(working), room))
            # An owner lets go once all its successors have committed the piece, and can serve it.
            staying = held & final | held & (final & ~ready).any(axis=1)[:, None]
            servers = staying & working
            if (stranded := ~servers.any(axis=1)).any():
                servers |= self._place(units, working) & stranded[:, None]  # The step waits for these.
            serving[units.name], owning[units.name] = servers, staying | arriving | servers
        return serving, owning

    def memory(self, placements: Mapping[str, Placement]) -> Ints:
        """[world]: the bytes of each rank's pieces, and of the layers that it has at one time."""
        total = np.zeros(self._layout.world, np.int64)
        for units, owners in zip(self.pieces, self.owners(placements).values(), strict=True):
            total += owners.sum(axis=0) * (units.bytes + units.gradient_bytes)
        layers: dict[int | None, Ints] = defaultdict(lambda: np.zeros((2, len(total)), np.int64))
        for name, units in self.fetched.items():
            layers[units.layer] += np.outer([units.weight_bytes, units.gradient_bytes], placements[name].sum(axis=0))
        if UNLAYERED in layers:
            total += layers.pop(UNLAYERED).sum(axis=0)
        if layers:
            weights, gradients = np.sort(list(layers.values()), axis=0).swapaxes(0, 1)
            total += weights.sum(axis=0) if self._mode == "gradients" else weights[-2:].sum(axis=0)
            # One layer's gradient is made while another's is sent, and as much is received.
            total += gradients[-2:].sum(axis=0) + gradients[-1]
        return total

    def _working(self, pieces: UnitSet, computing: Mapping[str, Placement]) -> Mask:
        """[world]: the ranks that compute with the chunk of `pieces`."""
        own = (computing[units.name] for units in self._sets if units.chunks == pieces.chunks)
        return ranks_in(own, self._layout.world)

    def _place(self, pieces: UnitSet, able: Mask) -> Placement:
        return _placed(self._layout, pieces.chunks[0] % self._layout.pp, self._copies, able.tobytes())


@lru_cache(16)
def _placed(layout: Layout, stage: int, copies: int, able: bytes) -> Placement:
    owners = choose_piece_owners(layout, stage, copies, np.frombuffer(able, bool))
    pieces, _ = listed = np.nonzero(owners != _NOBODY)
    return Placement.of_entries(layout.scopes[Scope.RANK], len(owners), pieces, owners[listed]).trimmed()


def choose_piece_owners(layout: Layout, stage: int, copies: int, able: Mask) -> Ints:
    """[pieces, copies]: ranks that are `able`, in different failure domains if there are several, or else -1.

    A rank always has the pieces that it has in a healthy job. Those of the others go to the ranks that have fewest.
    """
    owners = _home(layout, stage, copies)
    owners[~able[owners]] = _NOBODY
    ranks = np.flatnonzero(able)
    place = layout.domain if len(np.unique(layout.domain[ranks])) > 1 else np.arange(layout.world)
    """What two owners must not have in common."""
    if copies > 1:
        first, second = owners.T
        second[(first != _NOBODY) & (place[first] == place[second])] = _NOBODY
    loads = np.bincount(owners[owners != _NOBODY], minlength=layout.world)
    for copy in range(copies):
        other = owners[:, copy - 1].copy()
        orphans = np.flatnonzero(owners[:, copy] == _NOBODY)
        borders = (np.diff(orphans) > 1) | (np.diff(other[orphans]) != 0)
        for run in np.split(orphans, np.flatnonzero(borders) + 1) if len(orphans) else ():
            partner = other[run[0]]
            takers = ranks if partner == _NOBODY else ranks[place[ranks] != place[partner]]
            if len(takers):
                # Each run starts at a rank of its own, so that a later loss seldom changes who has got it.
                takers = np.roll(takers, -takers.searchsorted(run[0] * layout.world // len(owners)))
                counts = _level(loads[takers], len(run))
                loads[takers] += counts
                owners[run, copy] = takers.repeat(counts)
    return owners


def _home(layout: Layout, stage: int, copies: int) -> Ints:
    """[pieces, copies] in a healthy job.

    The pieces follow the slots, as a weight's units do, so that most traffic stays in the DP groups. Where it can be,
    two ranks are each other's only partners, which leaves the fewest pairs whose loss loses a piece.
    """
    ranks = layout.by_stage(np.arange(layout.world))[stage].ravel()
    partners = np.roll(ranks, -(layout.dp // 2 * layout.tp or layout.tp // 2))
    order = np.lexsort((ranks, np.minimum(ranks, partners), layout.slot[ranks]))
    return np.stack([ranks, partners][:copies], axis=1)[order].repeat(PIECES_A_RANK // copies, axis=0)


def _level(loads: Ints, count: int) -> Ints:
    """How many of `count` more items each gets, so that the highest load is least. Ties go to the first."""
    ordered = np.sort(loads)
    level = ((ordered.cumsum() + count) // np.arange(1, len(loads) + 1)).min()
    counts = np.maximum(level - loads, 0)
    counts[np.flatnonzero(loads <= level)[: count - counts.sum()]] += 1
    return counts
