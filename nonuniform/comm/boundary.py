"""Where one chunk of a pipeline hands its result to the next: hidden states in forward, their gradients in backward."""

from collections import deque
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.communicator import Parts
from nonuniform.comm.group import Group, Pending
from nonuniform.comm.tokens import MicroBatch
from nonuniform.partition.layout import Ints

_SENDS_IN_FLIGHT = 2
"""A sent tensor is kept until its send has been waited for. Waiting at once would tie a stage to its neighbour."""


class Boundaries:
    """One rank's transfers in one step. The shapes follow from the plan, so the host never waits to learn one.

    Both ends start a transfer at the same place in the global order.
    """

    def __init__(self, group: Group, stages: list[int], seq_len: int, width: int, dtype: torch.dtype) -> None:
        """`stages` has the stage that runs each chunk in this rank's team."""
        self._group, self._stages, self._seq_len = group, stages, seq_len
        self._width, self._dtype = width, dtype
        self._overlaps: dict[Hashable, dict[int, int]] = {}
        self._sends: deque[Pending] = deque()

    def rows(self, batch: MicroBatch, chunk: int) -> int:
        """This rank's tokens in its own `chunk`."""
        return sum(self._overlap(batch, chunk, chunk).values())

    def send(self, values: Tensor, batch: MicroBatch, chunk: int, to: int) -> None:
        """Start sending `values` [my tokens, width] from this rank's `chunk` to the ranks that run chunk `to`."""
        parts = _parts(values.contiguous(), self._overlap(batch, chunk, to))
        self._sends.append(self._group.start_messages(parts, []))
        while self._sends and (len(self._sends) > _SENDS_IN_FLIGHT or self._sends[0].done()):
            self._wait(self._sends.popleft())

    def receive(self, batch: MicroBatch, chunk: int, source: int) -> Callable[[], Tensor]:
        """Post the receive for this rank's `chunk`. Returns the call that waits for its [my tokens, width]."""
        rows = self._overlap(batch, chunk, source)
        values = torch.empty(sum(rows.values()), self._width, dtype=self._dtype, device=self._group.device)
        pending = self._group.start_messages([], _parts(values, rows))

        def wait() -> Tensor:
            self._wait(pending)
            return values

        return wait

    def finish(self) -> None:
        """Wait for the last sends."""
        while self._sends:
            self._wait(self._sends.popleft())

    def _wait(self, pending: Pending) -> None:
        with self._group.meter.waiting_for_stage():
            pending()

    def _overlap(self, batch: MicroBatch, own: int, other: int) -> dict[int, int]:
        """How many of this rank's tokens in chunk `own` each rank has in chunk `other`, in the tokens' order."""
        key = len(batch.samples), self._stages[own], self._stages[other]
        if key not in self._overlaps:
            rank = self._group.rank
            replica = int(batch.mesh.layout.replica[rank])
            here, there = (batch.spread(self._seq_len, stage, replica) for stage in key[1:])
            self._overlaps[key] = overlap(rank, *here, *there)
        return self._overlaps[key]


def _parts(values: Tensor, rows: dict[int, int]) -> Parts:
    """Each rank in `rows`, with the next so many of `values`."""
    return list(zip(rows, [values] if len(rows) == 1 else values.split(list(rows.values())), strict=False))


def overlap(rank: int, ranks: Ints, rows: list[int], other_ranks: Ints, other_rows: list[int]) -> dict[int, int]:
    """Two groups have consecutive runs of the same tokens. Returns how many of `rank`'s each other rank has, if any."""
    position = ranks.tolist().index(rank)
    start = sum(rows[:position])
    shared = np.diff(np.cumsum([0, *other_rows]).clip(start, start + rows[position]))
    return {other: count for other, count in zip(other_ranks.tolist(), shared.tolist(), strict=True) if count}
