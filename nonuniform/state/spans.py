"""Runs of a weight's values between the ranks that own its pieces and the ranks that use its units.

They travel straight from one tensor into the other. Nothing is packed.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.group import Group, Pending
from nonuniform.partition.layout import Ints
from nonuniform.partition.placement import Placement


class Spans(NamedTuple):
    """One rank's part in the traffic of one weight. The slices are of its flat units, or of its flat pieces."""

    local: list[tuple[slice, slice]]
    """Of its pieces and of its units, where it is at both ends."""
    used: list[tuple[int, slice]]
    """An owner, and the part of this rank's units that it has."""
    served: list[tuple[list[int], slice]]
    """Some users, and the part of this rank's pieces that they have."""


class Servers:
    """Which owner deals with the users of each piece. Two owners take half of their common pieces each."""

    def __init__(self, owners: Placement) -> None:
        pieces = np.arange(len(owners))
        pairs = np.stack([owners.pick(pieces, np.full(len(pieces), turn)) for turn in (0, 1)])
        starts = np.flatnonzero(np.diff(pairs, prepend=-1).any(axis=0))
        middles = (starts + np.append(starts[1:], len(pieces)) + 1) // 2
        self.edges = np.unique(np.concatenate([starts, middles[pairs[0, starts] != pairs[1, starts]], [len(pieces)]]))
        """[runs + 1]: of the runs of pieces that are dealt with alike."""
        firsts = self.edges[:-1]
        is_second_half = ~np.isin(firsts, starts)
        self.server = pairs[is_second_half.astype(int), firsts]
        self.partner = pairs[(~is_second_half).astype(int), firsts]
        """Both [runs]. The partner has the run too, and is the server if there is no other owner."""


class Router:
    """Finds one rank's spans, once for each shape and placement. Most layers are alike."""

    def __init__(self, serving: Placement, row_of: Ints, rank: int) -> None:
        """`row_of` [pieces] has this rank's row for each piece. They ascend."""
        self._serving, self._row_of, self._rank = serving, row_of, rank
        self._known: dict[tuple[object, ...], Spans] = {}

    @cached_property
    def _servers(self) -> Servers:
        return Servers(self._serving)

    def spans(self, users: Placement, unit_size: int, piece_size: int, either_copy: bool = False) -> Spans:
        """`users` have their units in ascending order. With `either_copy`, any owner takes a piece from itself."""
        key = (users.groups, len(users), users.key, unit_size, piece_size, either_copy)
        if key not in self._known:
            self._known[key] = self._find(users, unit_size, piece_size, either_copy)
        return self._known[key]

    def _find(self, users: Placement, unit_size: int, piece_size: int, either_copy: bool) -> Spans:
        servers, rank = self._servers, self._rank
        users_of, unit_runs = _runs(users)
        unit_runs, piece_runs = unit_runs * unit_size, np.stack([servers.edges[:-1], servers.edges[1:]]) * piece_size
        keeper = servers.partner if either_copy else servers.server
        in_pieces = self._row_of[servers.edges[:-1]] * piece_size - piece_runs[0]
        """[runs]: what turns a position in the weight into one in this rank's pieces."""

        local, used = [], []
        mine = unit_runs[:, users_of == rank]
        in_units = (mine[1] - mine[0]).cumsum() - mine[1]
        for own, run, start, end in _overlaps(mine, piece_runs).tolist():
            part = _moved(start, end, in_units[own])
            if rank in (servers.server[run], keeper[run]):
                local.append((_moved(start, end, in_pieces[run]), part))
            else:
                used.append((int(servers.server[run]), part))

        runs = np.flatnonzero(servers.server == rank)
        wanted = sorted(
            (start, end, int(runs[nth]), int(users_of[theirs]))
            for nth, theirs, start, end in _overlaps(piece_runs[:, runs], unit_runs).tolist()
            if users_of[theirs] not in (rank, keeper[runs[nth]])
        )
        served = [
            ([user for *_, user in alike], _moved(start, end, in_pieces[run]))
            for (start, end, run), alike in groupby(wanted, key=lambda each: each[:3])
        ]
        return Spans(local, used, served)


class Load(NamedTuple):
    """One weight's part of a transfer. The tensors are contiguous, and have one type."""

    spans: Spans
    pieces: Tensor
    units: Tensor


def start_fetch(group: Group, loads: Sequence[Load]) -> Pending:
    """Start to fill each load's units from the pieces."""
    sends, receives, copies = [], [], []
    for spans, pieces, units in _flat(loads):
        for users, part in spans.served:
            values = pieces[part]
            sends += [(user, values) for user in users]
        receives += [(owner, units[part]) for owner, part in spans.used]
        copies += [(units[part], pieces[source]) for source, part in spans.local]
    pending = group.start_messages(sends, receives)
    for destination, source in copies:
        destination.copy_(source)
    return pending


class Reduction:
    """Adds all users' units to the pieces of their servers, in a fixed order."""

    def __init__(self, group: Group, loads: Sequence[Load]) -> None:
        sends, own = [], []
        receives: list[tuple[int, Tensor]] = []
        self._arriving: list[tuple[Tensor, Tensor]] = []
        for spans, pieces, units in _flat(loads):
            sends += [(owner, units[part]) for owner, part in spans.used]
            for users, part in spans.served:
                terms = pieces.new_empty(len(users), part.stop - part.start)
                receives += zip(users, terms, strict=True)
                self._arriving.append((pieces[part], terms))
            own += [(pieces[total], units[part]) for total, part in spans.local]
        self._pending = group.start_messages(sends, receives)
        for total, term in own:
            total.add_(term)

    def finish(self) -> None:
        self._pending()
        for total, terms in self._arriving:
            total.add_(terms[0] if len(terms) == 1 else torch.sum(terms, 0))


def _flat(loads: Sequence[Load]) -> list[Load]:
    return [Load(spans, pieces.view(-1), units.view(-1)) for spans, pieces, units in loads]


def _runs(placement: Placement) -> tuple[Ints, Ints]:
    """The rank [runs] that has each run of consecutive units, and the run's start and end [2, runs]."""
    units, ranks = placement.entries()
    firsts = np.flatnonzero((np.diff(units, prepend=-2) != 1) | (np.diff(ranks, prepend=-1) != 0))
    return ranks[firsts], np.stack([units[firsts], units[firsts] + np.diff(firsts, append=len(units))])


def _overlaps(these: Ints, those: Ints) -> Ints:
    """[overlaps, 4] of two lists of runs [2, runs]: the index in each list, the start and the end."""
    starts, ends = np.maximum.outer(these[0], those[0]), np.minimum.outer(these[1], those[1])
    found = np.nonzero(starts < ends)
    return np.stack([*found, starts[found], ends[found]], axis=1)


def _moved(start: int, end: int, offset: int) -> slice:
    return slice(start + int(offset), end + int(offset))
