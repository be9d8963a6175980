"""An operator's requests to a live job, found through its run folder."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from nonuniform.coordinator.protocol import Address, Connection, Message
from nonuniform.errors import InputError, JobError
from nonuniform.metrics.events import EVENTS, STORE_FILE

_TIMEOUT_SECONDS = 10


class LiveJob(NamedTuple):
    run_dir: Path
    address: Address
    run: str

    @classmethod
    def find(cls, run_dir: Path) -> "LiveJob":
        if not (run_dir / EVENTS).is_file():
            raise InputError(f"{run_dir} is not a run folder: it has no {EVENTS}; give a job's output")
        try:
            address = json.loads((run_dir / STORE_FILE).read_bytes())
            return cls(run_dir, (address["host"], address["port"]), address["run"])
        except (OSError, ValueError, KeyError, TypeError):
            raise NotRunningError(f"no job is running in {run_dir}") from None

    def ask(self, kind: str, **fields: Any) -> Message:
        try:
            connection = Connection.to(self.address, _TIMEOUT_SECONDS)
            with connection.socket:
                connection.send(kind, run=self.run, **fields)
                while True:
                    for message in connection.read():
                        if message["kind"] == "answer":
                            return message
                        if message["kind"] == "end" and message["status"] == "refused":
                            raise InputError(message["message"])
        except (ConnectionError, ValueError) as error:
            if isinstance(error, InputError):
                raise
            raise NotRunningError(f"no job is running in {self.run_dir}") from None
        except OSError as error:
            raise JobError(f"the coordinator at {self.address[0]}:{self.address[1]} does not answer: {error}") from None


class NotRunningError(InputError):
    """The folder is a run's, but its job has ended."""
