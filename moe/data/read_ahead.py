"""Reading the next step's samples while this step computes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")


class ReadAhead(Generic[T]):
    """Guesses that a replica will take the same part of the next step. A wrong guess costs a read, and no more."""

    def __init__(self, read: Callable[[range], T]) -> None:
        self._read = read
        self._thread = ThreadPoolExecutor(1, "nonuniform.data")
        self._ahead: dict[range, Future[T]] = {}

    def read(self, positions: range, step: range) -> T:
        """What `read` gives for `positions`, which are some of those of `step`."""
        guessed = self._ahead.pop(positions, None)
        result = self._read(positions) if guessed is None else guessed.result()
        useful = range(positions.stop, step.stop + len(step))
        for stale in [each for each in self._ahead if each.start not in useful]:
            self._ahead.pop(stale).cancel()
        following = range(positions.start + len(step), positions.stop + len(step))
        if following and following not in self._ahead:
            self._ahead[following] = self._thread.submit(self._read, following)
        return result
