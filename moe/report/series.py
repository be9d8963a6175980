"""A curve of any length in bounded memory."""

import math
from dataclasses import dataclass

import numpy as np

from nonuniform.partition.layout import Floats

MAX_BUCKETS = 1000


@dataclass(slots=True)
class _Bucket:
    count: int
    x: float  # sums
    y: float
    low: float
    high: float

    def absorb(self, count: int, x: float, y: float, low: float, high: float) -> None:
        self.count += count
        self.x += x
        self.y += y
        if low < self.low:
            self.low = low
        if high > self.high:
            self.high = high


class Series:
    """Neighbouring points merge as more arrive. Their extremes are kept, so one spike still shows."""

    def __init__(self) -> None:
        self._buckets: list[_Bucket] = []
        self._width = 1

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def add(self, x: float, y: float | None) -> None:
        if y is None or not math.fabs(y) < 1e100:  # NaN, or too large to draw
            return
        if self._buckets and self._buckets[-1].count < self._width:
            self._buckets[-1].absorb(1, x, y, y, y)
            return
        if len(self._buckets) == MAX_BUCKETS:
            self._buckets, merged = self._buckets[::2], self._buckets[1::2]
            for kept, other in zip(self._buckets, merged, strict=True):
                kept.absorb(other.count, other.x, other.y, other.low, other.high)
            self._width *= 2
        self._buckets.append(_Bucket(1, x, y, y, y))

    def cut(self, last_x: float) -> None:
        """Forget what lies beyond `last_x`."""
        while self._buckets and self._buckets[-1].x / self._buckets[-1].count > last_x:
            self._buckets.pop()

    def points(self) -> Floats:
        """Four rows: x, and the mean, least and greatest y."""
        rows = [(each.x / each.count, each.y / each.count, each.low, each.high) for each in self._buckets]
        return np.array(rows, float).reshape(-1, 4).T
