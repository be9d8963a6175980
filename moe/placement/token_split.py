"""The router adjustment: which copy of an expert gets each of its tokens."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

from nonuniform.partition.layout import Floats, Ints, Mask
from nonuniform.partition.splits import apportion

_RESOLUTION = 2**28
"""Measured loads are scaled to this many tokens, which fits the flow solver's 32-bit capacities."""


def split_tokens(counts: Ints, holds: Mask, speeds: Floats) -> Ints:
    """Split each expert's tokens among its holders so that the largest tokens / speed is least.

    `counts` is [experts], `speeds` [ranks], `holds` and the result [experts, ranks]. The answer is an
    exact optimum, found in integers, so every rank that asks gets the same one.
    """
    holders = holds.sum(axis=1)
    if counts[holders == 0].any():
        raise ValueError(f"experts {np.flatnonzero(counts * (holders == 0))} have tokens but no holder")
    split = holds * (counts * (holders == 1))[:, None]
    shared = np.flatnonzero((holders > 1) & (counts > 0))
    if len(shared):
        split[shared] = _split_shared(counts[shared], holds[shared], split.sum(axis=0), speeds)
    return split


def expert_shares(loads: Floats | None, holds: Mask, speeds: Floats) -> Floats:
    """[experts, ranks]: the part of each expert's tokens that each holder takes, at these `loads`.

    Without loads all experts count as equally busy. An idle expert is shared by speed.
    """
    if loads is None or not loads.any():
        loads = np.ones(len(holds))
    counts = np.round(loads / loads.sum() * _RESOLUTION).astype(np.int64) * holds.any(axis=1)
    weights = np.where(counts[:, None] > 0, split_tokens(counts, holds, speeds), holds * speeds)
    return np.divide(weights, weights.sum(axis=1, keepdims=True), out=weights, where=weights > 0)


def imbalance(loads: Floats, holds: Mask, speeds: Floats) -> float:
    """The busiest rank's time over the time that all would take if perfectly balanced."""
    able = speeds > 0
    work = (loads[:, None] * expert_shares(loads, holds, speeds)).sum(axis=0)
    return float((work[able] / speeds[able]).max() * speeds.sum() / loads.sum())


def most_tokens(supply: Ints, room: Ints, experts: Ints, ranks: Ints) -> Ints:
    """Tokens on each link (`experts[i]`, `ranks[i]`) when as much `supply` as possible goes into `room`.

    A maximum flow: source, experts, ranks, sink. The links must be sorted by expert, then by rank.
    """
    first_rank = 1 + len(supply)
    sink = first_rank + len(room)
    degrees = np.concatenate(([0, len(supply)], np.bincount(experts, minlength=len(supply)), np.ones_like(room), [0]))
    heads = np.concatenate((np.arange(1, first_rank), first_rank + ranks, np.full(len(room), sink)))
    capacities = np.concatenate((supply, supply[experts], room))
    graph = csr_array(
        (capacities.astype(np.int32), heads.astype(np.int32), degrees.cumsum().astype(np.int32)),
        shape=(sink + 1, sink + 1),
    )
    flow = maximum_flow(graph, 0, sink).flow
    # An expert's row holds its link back to the source, then its links in order. Indexing is far slower.
    rows = slice(flow.indptr[1], flow.indptr[first_rank])
    return flow.data[rows][flow.indices[rows] > 0].astype(np.int64)


def _split_shared(counts: Ints, holds: Mask, fixed: Ints, speeds: Floats) -> Ints:
    """Split experts that have several holders, on top of the `fixed` [ranks] tokens of the others.

    Each round tries a finishing time that no split can beat. If the tokens do not fit, the ranks
    that they are confined to give a later one. One or two rounds are usual.
    """
    links = np.nonzero(holds)
    split = np.zeros(holds.shape, np.int64)
    confined, crowded = np.ones(len(counts), bool), holds.any(axis=0)
    finish = (fixed[crowded] / speeds[crowded]).max()
    while confined.any():
        even = apportion(int(counts[confined].sum() + fixed[crowded].sum()), speeds[crowded])
        finish = max(finish, (even / speeds[crowded]).max())
        room = np.clip(np.floor(finish * speeds + 1e-6) - fixed, 0, counts.sum()).astype(np.int64)
        split[links] = most_tokens(counts, room, *links)
        confined, crowded = _bottleneck(split.sum(axis=1) < counts, holds, split)
    return split


def _bottleneck(confined: Mask, holds: Mask, split: Ints) -> tuple[Mask, Mask]:
    """Grow the `confined` experts to all that compete with them. Returns those experts and their ranks."""
    while True:
        crowded = np.logical_or.reduce(holds[confined])
        rivals = split[:, crowded].any(axis=1) & ~confined
        if not rivals.any():
            return confined, crowded
        confined = confined | rivals
