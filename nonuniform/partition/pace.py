"""Finding the ranks that are persistently slow, and those that are well again."""

from collections import deque

import numpy as np

from nonuniform.partition.layout import Floats, Ints

_SLOWER, _FASTER, _HEALTHY, _HOLDING_UP = 0.75, 1.25, 0.8, 1.15


class PaceMonitor:
    """Speed is work per second of compute, relative to the typical rank of the same stage.

    Stages run different layers, which reach different rates. So a rank that is alone in its stage is never found slow.
    """

    def __init__(self, steps: int, stage: Ints | None = None) -> None:
        """`stage` [world] has each rank's stage. By default there is one."""
        self._stage = stage
        self._window: deque[tuple[Floats, Floats]] = deque(maxlen=steps)

    def restart(self) -> None:
        self._window.clear()

    def observe(self, seconds: Floats, work: Floats, pace: Floats) -> Floats | None:
        """Take one step's [world] figures. Returns new speeds once a whole window contradicts `pace`."""
        working = (work > 0) & (seconds > 0)
        if working.sum() < 2 or not self._window.maxlen:
            return None
        rate = np.where(working, work / np.where(working, seconds, 1), np.nan)
        stage = np.zeros(len(pace), np.int64) if self._stage is None else self._stage
        typical_rate, typical_seconds = np.full((2, stage.max() + 1), np.nan)
        for each in np.unique(stage[working]):
            peers = working & (stage == each)
            typical_rate[each] = np.quantile(rate[peers] / pace[peers], 0.5, method="higher")
            typical_seconds[each] = np.quantile(seconds[peers], 0.5, method="lower")
        self._window.append((rate / typical_rate[stage], seconds / typical_seconds[stage]))
        if len(self._window) < self._window.maxlen:
            return None

        speeds, lateness = (np.array(series) for series in zip(*self._window, strict=True))
        # Fixed costs make a rank with little to do look slow, so it must also hold the others up.
        slower = ((speeds < _SLOWER * pace) & (lateness > _HOLDING_UP)).all(axis=0)
        faster = (speeds > np.minimum(_FASTER * pace, _HEALTHY)).all(axis=0) & (pace < 1)
        if not (slower | faster).any():
            return None
        self.restart()
        measured = np.maximum(np.median(speeds, axis=0).round(2), 0.01)
        return np.where(slower | faster, np.where(measured > _HEALTHY, 1.0, measured), pace)
