"""Lets a save-and-stop finish under torchrun, which kills its child's process group 30 s after SIGTERM."""

import contextlib
import os
import signal
import sys
from typing import NoReturn

from nonuniform.processes import die_with_parent


def leave_torchrun_group() -> None:
    """Under torchrun, fork and return in the child, which has a session of its own. Call it before starting threads.

    The parent stays as torchrun's child. The new process dies with it, until it calls `outlive_parent`.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ or sys.platform != "linux":
        return
    parent = os.getpid()
    # torchrun's child leads its session, so it cannot change its own process group.
    if child := os.fork():
        _forward_signals(child)
    os.setsid()
    die_with_parent()
    if os.getppid() != parent:  # It died before the line above.
        os._exit(1)


def _forward_signals(child: int) -> NoReturn:
    """Pass SIGTERM and SIGINT on to `child`, and exit with its status. Other signals end both processes."""

    def forward(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, number)

    signal.signal(signal.SIGTERM, forward)
    signal.signal(signal.SIGINT, forward)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(code if code >= 0 else 128 - code)
