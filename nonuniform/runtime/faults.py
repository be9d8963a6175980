"""Failure injection: real signals to real workers. Peers learn of one as of any other failure."""

import os
import signal
import threading
from collections.abc import Callable

from nonuniform.config.schema import Fault

_SIGNALS = {"kill": signal.SIGKILL, "hang": signal.SIGSTOP, "drain": signal.SIGTERM}


class Injector:
    """Fires this rank's faults as their phases are reached, on whichever thread reaches them."""

    def __init__(
        self, faults: dict[int, Fault], record: Callable[[int, int], object], slow_down: Callable[[float], None]
    ) -> None:
        self._faults, self._record, self._slow_down = faults, record, slow_down

    def reach(self, phase: str, step: int) -> None:
        for index, fault in list(self._faults.items()):
            if fault.phase == phase and fault.step <= step and self._faults.pop(index, None) is not None:
                self._record(index, step)
                if fault.action == "slow":
                    self._slow_down(fault.factor)
                elif fault.action == "stall":
                    threading.Event().wait()
                else:
                    os.kill(os.getpid(), _SIGNALS[fault.action])
