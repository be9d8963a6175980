"""One writer at a time for a folder that is made from the event log."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def sole_writer(folder: Path, wait: Callable[[], bool] | None) -> Iterator[bool]:
    """Make and lock `folder`. Yields False if another process has it still when `wait` returns False."""
    folder.mkdir(exist_ok=True)
    with (folder / ".lock").open("ab") as file:
        while not (is_ours := _try_lock(file.fileno())) and wait is not None and wait():
            pass
        yield is_ours


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
