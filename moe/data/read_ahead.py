"""Reading the next step's samples while this step computes."""

from concurrent.futures import Future, ThreadPoolExecutor

from moe.data.mixture import MixedSamples
from moe.data.samples import Samples
from nonuniform.partition.layout import Ints


class ReadAhead:
    """Guesses that a replica will take the same part of the next step. A wrong guess costs a read, and no more."""

    def __init__(self, samples: Samples | MixedSamples) -> None:
        self._samples = samples
        self._thread = ThreadPoolExecutor(1, "nonuniform.data")
        self._ahead: dict[range, Future[Ints]] = {}

    def batch(self, positions: range, step: range) -> Ints:
        """`Samples.batch` of `positions`, which are some of those of `step`."""
        guessed = self._ahead.pop(positions, None)
        ids = self._samples.batch(positions) if guessed is None else guessed.result()
        useful = range(positions.stop, step.stop + len(step))
        for stale in [each for each in self._ahead if each.start not in useful]:
            self._ahead.pop(stale).cancel()
        following = range(positions.start + len(step), positions.stop + len(step))
        if following and following not in self._ahead:
            self._ahead[following] = self._thread.submit(self._samples.batch, following)
        return ids
