"""A job of one rank in a plain Python process, such as a notebook or a unit test. Its coordinator is a thread."""

import asyncio
import atexit
import contextlib
import os
import socket
import sys
import threading
import uuid
from collections.abc import Callable

from nonuniform.coordinator.client import Client
from nonuniform.coordinator.connection import Route, listen
from nonuniform.coordinator.protocol import Failed, Serve
from nonuniform.coordinator.secret import new_token
from nonuniform.coordinator.server import Coordinator
from nonuniform.errors import InputError, JobError

_CLOSE_SECONDS = 60


class EmbeddedClient(Client):
    """Where a worker's process would end, this raises in the caller instead.

    Making one finishes the last, so that a notebook's cell can run again.
    """

    last: "EmbeddedClient | None" = None

    def __init__(self) -> None:
        # Otherwise each of a launcher's processes would train alone, with no sign of it.
        if any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")):
            raise InputError(
                "a job of several processes must be started with `nonuniform run --nproc N SCRIPT`; if this one runs "
                "alone, as in a shell that Slurm's srun started, unset WORLD_SIZE and SLURM_STEP_NUM_TASKS"
            )
        if EmbeddedClient.last is not None:
            EmbeddedClient.last.finish()
        self._error: Exception | None = None
        sock, serve = listen(("127.0.0.1", 0)), Serve(uuid.uuid4().hex, new_token().hex(), enrols=False)
        route = Route(sock.getsockname(), "", serve.secret)
        self._thread = threading.Thread(
            target=lambda: asyncio.run(_serve(sock, serve)), name="nonuniform.coordinator", daemon=True
        )
        self._thread.start()
        super().__init__(route, serve.run, rank=0, incarnation=0, world=1, hosts=1)
        EmbeddedClient.last = self
        atexit.register(self._finish_at_exit)

    def wait_until(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        super().wait_until(lambda: self._error is not None or condition(), seconds)
        if self._error is not None:
            raise self._error

    def finish(self) -> None:
        """End the job, and wait until its log is complete and its run folder is free."""
        atexit.unregister(self._finish_at_exit)
        super().finish()
        self._end("done", "this job is closed; a process has one job at a time")
        self._thread.join(_CLOSE_SECONDS)

    def _finish_at_exit(self) -> None:
        if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):  # The script ends with an exception.
            self.send(Failed("error", f"the script raised {sys.last_value!r}", stays=self.save_at_end is not None))
            with contextlib.suppress(JobError, InputError):  # Which is how it hears of the end.
                (self.save_at_end or self.finish)()
        self.finish()

    def _end(self, status: str, message: str) -> None:
        with self._changed:
            self.finished = True
            self._error = self._error or (InputError if status == "refused" else JobError)(message)
            if self.generation is not None:
                self.generation.end()
            self._changed.notify_all()
        self._connection.socket.close()


async def _serve(sock: socket.socket, serve: Serve) -> None:
    with sock:
        coordinator = Coordinator(sock, serve)
        coordinator.expect_one_worker()
        await coordinator.run()
