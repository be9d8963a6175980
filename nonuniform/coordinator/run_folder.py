"""A live job's claim on its run folder."""

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Any

from nonuniform.errors import InputError

LOCK, STORE_FILE = "lock", "store.json"


class RunFolder:
    """Holds the folder for one job, and leaves the coordinator's address in it."""

    def __init__(self, path: Path, address: dict[str, Any]) -> None:
        self._path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (path / STORE_FILE).write_text(json.dumps(address))
        except BlockingIOError:
            os.close(self._lock)
            raise InputError(f"another job is using {path}; stop it, or choose another output") from None
        except OSError as error:
            raise InputError(f"output: cannot write {error.filename or path}: {error.strerror}") from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            (self._path / STORE_FILE).unlink()
        os.close(self._lock)
