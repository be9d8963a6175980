"""Starting Python processes, and tying their lives to their parent's."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1
STACKS_SIGNAL = signal.SIGRTMAX - 1 if sys.platform == "linux" else signal.SIGUSR2
"""A worker prints the stacks of its threads, and dies. Scripts and schedulers use the user signals."""
PYTHON = [sys.executable, "-P", "-m"]


def python_environment() -> dict[str, str]:
    """In which a new interpreter imports what this one does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def outlive_parent() -> None:
    """Undo this thread's `die_with_parent`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, 0)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
