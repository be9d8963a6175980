"""Failure injection: real signals to real workers. Peers learn of one as of any other failure."""

import os
import signal
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from nonuniform.config.schema import Fault
from nonuniform.metrics.timers import Meter
from nonuniform.state.model import ModelState

_SIGNALS = {"kill": signal.SIGKILL, "hang": signal.SIGSTOP, "drain": signal.SIGTERM}
_WRONG_NUMBERS = ("nan", "corrupt")
_IN_EVERY_STEP = ("forward", "dispatch", "backward", "sync", "commit")


class SlowedMeter(Meter):
    """The meter of a job with injected faults. It makes each stretch of compute `factor` times as long."""

    factor = 1.0

    def _resume(self) -> None:
        super()._resume()
        self._resumed = self._clock()

    def _pause(self) -> None:
        until = self._resumed + (self._clock() - self._resumed) * self.factor
        while self.factor > 1 and self._clock() < until:
            torch.ones(64, 64).matmul(torch.ones(64, 64))  # Keeps the core busy without holding the GIL.
        super()._pause()


class Injector:
    """Fires this rank's faults as their phases are reached, on whichever thread reaches them."""

    def __init__(self, faults: dict[int, Fault], record: Callable[[int, int], object], meter: Meter) -> None:
        """`record` gets the index of a fault that is about to fire, and the step."""
        self._faults, self._record, self._meter = faults, record, meter
        self._reached: set[int] = set()
        """The faults of wrong numbers whose phase has come."""

    def reach(self, phase: str, step: int) -> None:
        for index, fault in list(self._faults.items()):
            if fault.action in _WRONG_NUMBERS:
                if fault.step <= step and (fault.phase == phase or fault.phase in _IN_EVERY_STEP):
                    self._reached.add(index)
            elif fault.phase == phase and fault.step <= step and self._faults.pop(index, None) is not None:
                self._record(index, step)
                if fault.action == "slow":
                    assert isinstance(self._meter, SlowedMeter)
                    self._meter.factor = fault.factor
                elif fault.action == "stall":
                    threading.Event().wait()
                elif fault.action == "device_error":
                    raise torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered (injected)")
                elif fault.action in _SIGNALS:  # The client and the coordinator carry out the others.
                    os.kill(os.getpid(), _SIGNALS[fault.action])

    def spoil(self, state: ModelState, loss: Tensor, step: int) -> None:
        """Fire the faults of wrong numbers. Call it before any gradient is summed. They wait until there is one."""
        if not self._reached:
            return
        tensors = [t for shard, t in state.model_tensors() if len(shard.ids) and t.gradient is not None and t.unit_size]
        for index in sorted(self._reached) if tensors else ():
            self._reached.remove(index)
            if (fault := self._faults.pop(index, None)) is None:
                continue
            self._record(index, step)
            gradient = tensors[0].gradient_rows().values.view(-1)
            gradient[0] += torch.nan if fault.action == "nan" else 1 + gradient.norm()
            if fault.action == "nan" and fault.phase in ("forward", "dispatch"):
                loss += torch.nan
