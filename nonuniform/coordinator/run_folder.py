"""A live job's claim on its run folder, and the files through which others find its coordinator."""

import contextlib
import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nonuniform.coordinator.connection import Address
from nonuniform.errors import InputError

LOCK, STORE_FILE, SECRET_FILE = "lock", "store.json", "secret"


def read_address(folder: Path) -> tuple[Address, str] | None:
    """The address of the folder's coordinator, and the id of its run."""
    try:
        found = json.loads((folder / STORE_FILE).read_bytes())
        return (found["host"], found["port"]), found["run"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def read_secret(folder: Path) -> str | None:
    try:
        return (folder / SECRET_FILE).read_text("ascii", "replace")
    except PermissionError:
        raise InputError(f"only the job's owner may talk to it: cannot read {folder / SECRET_FILE}") from None
    except OSError:
        return None


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """An agent's sign that its job lives, for the times when that has no coordinator.

    It locks the secret, which the job's end removes. So an agent that outlasts its job keeps no later one out.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # This host may not have the folder.
            fcntl.flock(stack.enter_context((folder / SECRET_FILE).open("rb")), fcntl.LOCK_SH)
        yield


def is_held(folder: Path) -> bool:
    try:
        with (folder / SECRET_FILE).open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class RunFolder:
    """Holds the folder for one job."""

    def __init__(self, path: Path, address: Address, run: str, secret: str) -> None:
        self._path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            self._locked = False
            # An earlier coordinator of this run may have the lock still, if its host was cut off.
            if (not self.lock() or is_held(path)) and (read_address(path) or (None, None))[1] != run:
                os.close(self._lock)
                raise InputError(f"another job is using {path}; stop it, or choose another output")
            self._replace(SECRET_FILE, secret, 0o600)
            self._replace(STORE_FILE, json.dumps({"host": address[0], "port": address[1], "run": run}), 0o644)
        except OSError as error:
            raise InputError(f"output: cannot write {path}: {error.strerror}") from None

    def lock(self) -> bool:
        """Try to take the lock, unless this has it."""
        if not self._locked:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._locked = True
        return self._locked

    def close(self) -> None:
        for name in (STORE_FILE, SECRET_FILE):
            with contextlib.suppress(OSError):
                (self._path / name).unlink()
        os.close(self._lock)

    def _replace(self, name: str, text: str, mode: int) -> None:
        """Through a new file, so that nobody sees a part of it, or has it open from a time when that was allowed."""
        with contextlib.suppress(OSError):
            if (self._path / name).read_bytes() == text.encode():
                return  # A successor must be able to start while the disk is full.
        descriptor, temporary = tempfile.mkstemp(prefix=f".{name}-", dir=self._path)
        with open(descriptor, "w") as file:
            os.fchmod(descriptor, mode)
            file.write(text)
        os.replace(temporary, self._path / name)
