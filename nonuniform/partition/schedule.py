"""The order of a pipeline's work, and the cut of a model's layers into chunks. See docs/pipelines.md."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nonuniform.errors import InputError
from nonuniform.partition.layout import Floats, Ints

_FORWARD_TIME, _BACKWARD_TIME = 1, 2
"""Of a chunk, in the simulation that fixes the global order."""


class Action(NamedTuple):
    """One chunk's forward or backward in one pass."""

    chunk: int
    pass_index: int
    backward: bool

    @property
    def next_chunk(self) -> int:
        """The chunk that gets its result. At the model's two ends there is no such chunk."""
        return self.chunk - 1 if self.backward else self.chunk + 1


class Schedule:
    """1F1B (arXiv 2104.04473), interleaved if each stage has several chunks. Get one from `schedule`."""

    def __init__(self, pp: int, interleave: int, passes: int, training: bool) -> None:
        self.pp, self.interleave, self.passes, self.training = pp, interleave, passes, training
        self.chunks = pp * interleave
        ends = self._simulate()
        self.order = tuple(sorted(ends, key=lambda action: (ends[action], action)))
        """The global order: all actions, by when they end in a healthy pipeline. Each is followed by the transfer of
        its result. So a stage posts a receive before the action during which the data are due."""
        self._end = max(ends.values(), default=0)
        self._concerning: dict[tuple[int, ...], list[Action]] = {}

    @cached_property
    def bubble(self) -> float:
        """A stage's idle time over its busy time, if all chunks take equally long and transfers take no time.

        From `pp` passes up it is `(pp - 1) / (interleave * passes)`.
        """
        busy = self.interleave * self.passes * (_FORWARD_TIME + _BACKWARD_TIME * self.training)
        return self._end / busy - 1 if busy else 0.0

    def concerning(self, chunks: tuple[int, ...]) -> list[Action]:
        """What a rank that runs `chunks` needs of `order`: their actions, those that feed them, and the last pass."""
        if chunks not in self._concerning:
            own, last = set(chunks), self.passes - 1
            self._concerning[chunks] = [
                action
                for action in self.order
                if action.chunk in own or action.next_chunk in own or action.pass_index == last
            ]
        return self._concerning[chunks]

    def most_held(self, sizes: Sequence[float] | Floats | None = None, stages: Ints | None = None) -> Floats:
        """[pp]: the most activations that each stage holds for backward at once.

        Args:
            sizes: [chunks]: one pass's activations in each chunk. By default a stage's chunks add up to 1, so that
                the result counts micro-batches.
            stages: [chunks]: the stage that runs each chunk, if not its own.
        """
        sizes = np.full(self.chunks, 1 / self.interleave) if sizes is None else np.asarray(sizes, float)
        if not self.training:
            return np.zeros(self.pp)
        chunk, _, backward = self._columns
        changes = np.where(backward, -sizes[chunk], sizes[chunk])
        stage = chunk % self.pp if stages is None else stages[chunk]
        return np.array([changes[stage == each].cumsum().max(initial=0) for each in range(self.pp)])

    def duration(
        self,
        forward: Sequence[float] | Floats,
        backward: Sequence[float] | Floats,
        stages: Ints | None = None,
        transfer: float = 0.0,
    ) -> float:
        """The time from the first action's start to the last one's end.

        Args:
            forward: The time of each chunk's forward: [chunks], or [chunks, passes].
            backward: Likewise.
            stages: [chunks]: the stage that runs each chunk, if not its own.
            transfer: The time that a result takes to reach another stage. Both compute meanwhile.
        """
        chunk, index, is_backward = self._columns
        tables = [np.asarray(times, float).reshape(self.chunks, -1) for times in (forward, backward)]
        tables = [np.broadcast_to(table, (self.chunks, self.passes))[chunk, index] for table in tables]
        times = np.where(is_backward, tables[1], tables[0])
        stage = chunk % self.pp if stages is None else stages[chunk]
        free = [0.0] * self.pp
        # A pass is one chain of actions, so each depends on the pass's latest.
        pass_end, pass_stage = [0.0] * self.passes, [int(stage[0]) if len(stage) else 0] * self.passes
        for at, each, seconds in zip(stage.tolist(), index.tolist(), times.tolist(), strict=True):
            ready = pass_end[each] + (transfer if pass_stage[each] != at else 0.0)
            free[at] = pass_end[each] = max(free[at], ready) + seconds
            pass_stage[each] = at
        return max(free)

    @cached_property
    def _columns(self) -> Ints:
        """[3, actions]: the fields of `order`."""
        return np.array(self.order, np.int64).reshape(-1, 3).T

    def _stage_order(self, stage: int) -> Iterator[Action]:
        """Some forwards, then forwards and backwards in turn, then the remaining backwards."""
        # A round of passes goes through one chunk before the stage turns to its next. With fewer than `pp` passes the
        # stage would then wait for the first to come round, so the passes that are left over widen the rounds.
        rounds = [part.tolist() for part in np.array_split(np.arange(self.passes), max(self.passes // self.pp, 1))]
        own = range(stage, self.chunks, self.pp)
        forwards = [Action(chunk, index, False) for passes in rounds for chunk in own for index in passes]
        backwards = [Action(chunk, index, True) for passes in rounds for chunk in reversed(own) for index in passes]
        later_stages = self.pp - 1 - stage
        if not self.training:
            ahead, backwards = len(forwards), []
        elif self.interleave == 1:
            ahead = later_stages
        else:
            ahead = 2 * later_stages + (self.interleave - 1) * len(rounds[0])
        yield from forwards[:ahead]
        for position, backward in enumerate(backwards, ahead):
            yield from forwards[position : position + 1]
            yield backward

    def _simulate(self) -> dict[Action, int]:
        """When each action ends, if each stage takes its actions in turn, as soon as their inputs are there."""
        waiting = [list(self._stage_order(stage))[::-1] for stage in range(self.pp)]
        free, pass_end, pass_done = [0] * self.pp, [0] * self.passes, [0] * self.passes
        ends: dict[Action, int] = {}
        while any(waiting):
            before = len(ends)
            for stage, actions in enumerate(waiting):
                while actions:
                    chunk, index, backward = actions[-1]
                    if pass_done[index] != (2 * self.chunks - 1 - chunk if backward else chunk):
                        break
                    end = max(free[stage], pass_end[index]) + (_BACKWARD_TIME if backward else _FORWARD_TIME)
                    ends[actions.pop()] = free[stage] = pass_end[index] = end
                    pass_done[index] += 1
            assert len(ends) > before, "the stages wait for each other"
        return ends


@lru_cache(maxsize=64)
def schedule(pp: int, interleave: int, passes: int, training: bool = True) -> Schedule:
    """The schedule of any number of `passes`. Without `training` it has only forwards."""
    return Schedule(pp, interleave, passes, training)


def cut_layers(costs: Sequence[float] | Floats, chunks: int) -> list[range]:
    """Cut layers into `chunks` runs, none of them empty, so that the costliest costs least.

    Among such cuts it takes the most even, and then leaves the earlier chunks less, as they hold more activations.
    """
    layers = len(costs)
    if chunks > layers:
        raise InputError(
            f"parallel.pp x parallel.interleave is {chunks}, but the model has only {layers} layers to share out, "
            "counting any embedding and output layer; lower one of the two"
        )
    # In whole numbers, so that ties are exact.
    sums = np.append(0, np.cumsum(np.round(np.asarray(costs, float) / (max(costs) or 1) * 2**16)))
    starts, stops = np.indices((layers + 1, layers + 1))
    runs = np.where(starts < stops, sums[stops] - sums[starts], np.inf)
    largest = runs[0]
    for _ in range(chunks - 1):
        largest = np.maximum(largest[:, None], runs).min(axis=0)

    squares = np.where(runs <= largest[-1], runs**2, np.inf)
    least, best_starts = squares[0], []
    for _ in range(chunks - 1):
        totals = least[:, None] + squares
        least = totals.min(axis=0)
        best_starts.append(totals.argmin(axis=0))
    bounds = [layers]
    for best in reversed(best_starts):
        bounds.append(int(best[bounds[-1]]))
    return [range(start, stop) for start, stop in pairwise([0, *reversed(bounds)])]
