"""Whole-number shares of work for ranks and replicas of different speeds."""

import numpy as np

from nonuniform.partition.layout import Floats, Ints, Layout
from nonuniform.partition.stages import pipeline_speeds


def apportion(total: int, speeds: Floats, preference: Floats | Ints | None = None) -> Ints:
    """Split `total` items so that the last to finish, at count / speed, is as early as possible.

    Ties go to the lowest `preference`, then to the lowest index. Speed 0 gets nothing.
    """
    counts = np.zeros(len(speeds), np.int64)
    if total == 0:
        return counts
    able = np.flatnonzero(speeds > 0)
    pace = speeds[able]
    # Start just under the exact shares, then hand out the rest in order of finishing time.
    base = np.maximum(np.ceil(total * pace / pace.sum() - 1e-9).astype(np.int64) - 1, 0)
    left = total - int(base.sum())
    most = np.ceil((left + len(able)) * pace / pace.sum()).astype(np.int64) + 1
    taker = np.repeat(np.arange(len(able)), most)
    nth = np.arange(len(taker)) - np.repeat(np.cumsum(most) - most, most) + 1
    finish = np.round((base[taker] + nth) / pace[taker], 9)
    ties = taker if preference is None else preference[able][taker]
    chosen = taker[np.lexsort((taker, ties, finish))[:left]]
    counts[able] = base + np.bincount(chosen, minlength=len(able))
    return counts


def split_rows(total: int, speeds: Floats) -> Ints:
    """`apportion` for rows that are gathered. Ranks of one speed get equally many, but for the last, where that fits.

    The busiest rank has no more than otherwise, and the gathered rows have no padding between them.
    """
    rows = apportion(total, speeds)
    if total == 0:  # A stage may have no rank left.
        return rows
    last = total - rows[0] * (len(rows) - 1)
    if speeds.min() == speeds.max() and 2 * last >= rows[0]:
        rows[:-1], rows[-1] = rows[0], last
    return rows


def replica_speeds(layout: Layout, speeds: Floats) -> Floats:
    """[dp] from [world]: a stage is as fast as its ranks together, and a replica as its slowest stage."""
    return pipeline_speeds(layout, speeds)


def batch_efficiency(batch: Ints, speeds: Floats) -> float:
    """The share of the replicas' speed that is used while all wait for the slowest."""
    able = speeds > 0
    return float(batch.sum() / speeds.sum() / (batch[able] / speeds[able]).max())


def split_batch(global_batch: int, speeds: Floats, healthy_speed: float | None = None) -> Ints:
    """Sequences for each replica, given the replicas' `speeds`.

    With `healthy_speed`, the speed of an undamaged replica, the batch is elastic: it shrinks to
    what fits in a healthy step's time, if that wastes less than the whole batch does.
    """
    whole = apportion(global_batch, speeds)
    if healthy_speed is None or (speeds == healthy_speed).all():
        return whole
    healthy_share = -(-global_batch // len(speeds))
    fitting = int(np.floor(healthy_share * speeds / healthy_speed + 1e-9).sum())
    smaller = apportion(min(max(fitting, 1), global_batch), speeds)
    return smaller if batch_efficiency(smaller, speeds) > batch_efficiency(whole, speeds) + 1e-9 else whole


def block_size(size: int) -> int:
    """Rows per unit for a dimension of `size`: fine enough to balance, coarse enough for fast kernels.

    Checkpoints store whole units, so this rule is part of their format.
    """
    return next((block for block in (128, 64, 32, 16, 8, 4, 2) if size % block == 0 and size >= 256 * block), 1)
