"""What the training thread is doing, and where its time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch

from nonuniform.torch_private import is_profiling

Activity = Literal["compute", "communication", "migration", "data", "optimizer", "storage", "verdict"]


def label(name: str) -> AbstractContextManager[Any]:
    """Name a block in the profiler's trace. Only while it runs, since that costs as much as a small collective."""
    return torch.profiler.record_function(f"nonuniform.{name}") if is_profiling() else nullcontext()


class Meter:
    """Heartbeats report its `pulse`; each step reads and resets its totals."""

    def __init__(self, device: torch.device, shared_cores: bool = False) -> None:
        self.activity: Activity = "compute"
        self.ticks = 0
        """Rises with every sign of progress."""
        self.device_waits = False
        """Whether a collective on the GPU has yet to end."""
        self._cuda = device.type == "cuda"
        # Where ranks share cores, wall time would measure the neighbours.
        self._clock = time.thread_time if shared_cores and not self._cuda else time.perf_counter
        self.reset()

    def reset(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        """Wall time by activity, other than compute."""
        self.work = 0.0
        """Multiply-adds of the forward passes, as counted by the layers."""
        self.routed = 0
        """Tokens that this rank's units were sent."""
        self.started, self.cpu_started = time.perf_counter(), time.process_time()
        self._stretches: list[tuple[Any, Any]] = []
        self._stage_waits: list[tuple[Any, Any]] = []
        self._stage_end: Any = None
        self._resume()
        self._first_mark = self._since if self._cuda else self.started

    def pulse(self) -> tuple[Activity, int]:
        """The activity and the ticks. A host that is ahead of its GPU waits for peers in any call, such as a copy."""
        waits = self.device_waits and self.activity in ("compute", "data")
        return "communication" if waits else self.activity, self.ticks

    @contextmanager
    def doing(self, activity: Activity, condition: bool = True) -> Iterator[None]:
        """Book the block's time as `activity`, if `condition` holds and no outer block has booked it."""
        if self.activity != "compute" or not condition:
            yield
            return
        self._pause()
        self.activity, self.ticks, began = activity, self.ticks + 1, time.perf_counter()
        try:
            with label(activity):
                yield
        finally:
            self.seconds[activity] += time.perf_counter() - began
            self.activity, self.ticks = "compute", self.ticks + 1
            self._resume()

    @contextmanager
    def waiting_for_stage(self) -> Iterator[None]:
        """Book the block as communication that is a part of a pipeline's bubble."""
        with self.doing("communication"):
            began = self._wall_mark()
            yield
            self._stage_waits.append((began, self._wall_mark()))

    def end_stage(self) -> None:
        """This rank has run its last action in a pipeline."""
        self._stage_end = self._wall_mark()

    def stage_times(self) -> tuple[float, float] | None:
        """The seconds spent waiting for other stages, and those from the reset to `end_stage`, if that was called.

        Call it once the device has caught up. A GPU waits without its host, so it is timed itself.
        """
        if self._stage_end is None:
            return None
        return sum(self._between(*wait) for wait in self._stage_waits), self._between(self._first_mark, self._stage_end)

    def stretches(self) -> list[float]:
        """The seconds of each unbroken stretch of compute since the last reset."""
        if not self._cuda:
            return [end - start for start, end in self._stretches]
        return [start.elapsed_time(end) / 1e3 for start, end in self._stretches if end.query()]

    def _mark(self) -> Any:
        if not self._cuda:
            return self._clock()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _wall_mark(self) -> Any:
        return self._mark() if self._cuda else time.perf_counter()

    def _between(self, start: Any, end: Any) -> float:
        if not self._cuda:
            return end - start
        return start.elapsed_time(end) / 1e3 if end.query() else 0.0

    def _resume(self) -> None:
        self._since = self._mark()

    def _pause(self) -> None:
        self._stretches.append((self._since, self._mark()))
