"""Runs the coordinator as a process of its own, and starts a successor when it dies or freezes."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import time
import uuid
from collections import deque
from collections.abc import Callable

from nonuniform.coordinator import protocol
from nonuniform.coordinator.connection import MAX_MESSAGE_BYTES, Address, listen
from nonuniform.coordinator.protocol import Serve, beat_seconds, coordinator_patience
from nonuniform.coordinator.secret import given_secret, new_token
from nonuniform.coordinator.server import Outcome
from nonuniform.message import Message, decode, encode
from nonuniform.metrics.events import Event
from nonuniform.processes import PYTHON, python_environment

_MOST_DEATHS, _WITHIN_SECONDS = 20, 30
"""A coordinator that dies so often in so short a time cannot start."""
_START_SECONDS = 120
"""For its imports."""


def first_coordinator(shared: bool, alone: bool = False) -> Serve:
    """What starts a new run's coordinator.

    It is `shared` if hosts that this process does not start will come to it, and `alone` if this process is no agent.
    """
    given = given_secret()
    return Serve(uuid.uuid4().hex, given or new_token().hex(), shared and given is None, alone, enrols_first=alone)


class CoordinatorForker:
    """The handle of the process that forks coordinators. That starts when it is first needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def prepare(self, *preload: str) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self.close()
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*PYTHON, "nonuniform.coordinator.process", str(theirs.fileno()), *preload],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=python_environment(),
                start_new_session=True,  # A terminal's Ctrl-C goes to the supervisor alone.
            )

    def fork(self, listening: socket.socket) -> socket.socket:
        """Returns a connection to the new process, which ends when that does."""
        self.prepare()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(ConnectionError):
            socket.send_fds(self._requests, [b"\n"], [listening.fileno(), theirs.fileno()])
        return ours

    def close(self) -> None:
        if self._process is not None:
            self._requests.close()
            self._process.kill()
            self._process.wait()
            self._process = None


class Supervisor:
    """It holds the listening socket, so that connections wait for a successor and are refused only once it is gone."""

    def __init__(
        self,
        forker: CoordinatorForker,
        address: Address,
        serve: Serve,
        on_event: Callable[[Event], None] = lambda event: None,
    ) -> None:
        self._forker, self.serve, self._on_event = forker, serve, on_event
        self._socket = listen(address)
        self.address: Address = self._socket.getsockname()[:2]
        self._coordinator: asyncio.StreamWriter | None = None
        self._order: Message | None = None

    def stop(self) -> None:
        """Have the job save and end."""
        self._give(self._order or protocol.Stop())

    def end(self, outcome: Outcome) -> None:
        """Have the job end now."""
        self._give(protocol.End(*outcome))

    async def run(self) -> Outcome:
        """Returns how the job has ended, or that the coordinator was deposed."""
        deaths: deque[float] = deque(maxlen=_MOST_DEATHS)
        with self._socket:
            while (outcome := await self._run_one()) is None:
                self.serve.epoch += self.serve.successor
                deaths.append(time.monotonic())
                if isinstance(self._order, protocol.End):
                    return Outcome(self._order.status, self._order.message)
                if len(deaths) == _MOST_DEATHS and deaths[-1] - deaths[0] < _WITHIN_SECONDS:
                    return Outcome("error", "the coordinator keeps dying")
        return outcome

    def _give(self, order: Message) -> None:
        self._order = order
        if self._coordinator is not None and not self._coordinator.is_closing():
            self._coordinator.write(encode(order))

    async def _run_one(self) -> Outcome | None:
        """None if it has died or frozen."""
        sock = self._forker.fork(self._socket)
        reader, self._coordinator = await asyncio.open_unix_connection(sock=sock, limit=MAX_MESSAGE_BYTES)
        self._coordinator.writelines(encode(message) for message in (self.serve, self._order) if message is not None)
        pid, outcome, silence, patience = None, None, 0.0, float(_START_SECONDS)
        try:
            while silence < patience:
                beat = beat_seconds(self.serve.heartbeat_seconds)
                try:
                    async with asyncio.timeout(beat):
                        message = decode(await reader.readuntil())
                except TimeoutError:
                    silence += beat  # Not by the clock, which runs on while a job is suspended.
                    continue
                except (OSError, EOFError):
                    pid = None
                    break
                silence = 0.0
                match message:
                    case protocol.Serving():
                        pid = message.pid
                    case protocol.Alive(heartbeat_seconds=seconds) | Serve(heartbeat_seconds=seconds):
                        patience = coordinator_patience(seconds) / 2  # The workers must not give up on it first.
                        self.serve = message if isinstance(message, Serve) else self.serve
                    case protocol.Logged(event):
                        self._on_event(event)
                    case protocol.End(status, text):
                        outcome = Outcome(status, text)
        finally:
            self._coordinator.close()
            if pid is not None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        return outcome
