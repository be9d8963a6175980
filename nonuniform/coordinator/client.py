"""A worker's connection to the coordinator. Its thread sends heartbeats and hears of commits and generations."""

import base64
import contextlib
import os
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

import numpy as np

from nonuniform.checkpoint.commit import Verdict
from nonuniform.coordinator import protocol
from nonuniform.coordinator.connection import Address, Connection
from nonuniform.coordinator.protocol import beat_seconds, coordinator_patience
from nonuniform.errors import InputError, Interrupted
from nonuniform.message import Message

A = TypeVar("A", bound=protocol.Answer)


class Generation:
    """One membership. It is `broken` as soon as this rank knows, and `over` once the coordinator says so."""

    def __init__(self, client: "Client", message: protocol.NewGeneration) -> None:
        self._client = client
        self.number, self.changed, self.leaving = message.number, message.changed, message.leaving
        self.invited, self.step, self.choice = message.invited, message.step, message.choice
        self.members = np.ones(client.world, bool)
        self.members[message.absent] = False
        self.successor: Generation | None = None
        self.broken, self.over = threading.Event(), threading.Event()
        self.mail: dict[str, bytes] = {}
        self.commit: protocol.Commit | None = None

    def post(self, key: str, value: bytes, ranks: Sequence[int]) -> None:
        self._client.send(protocol.Post(self.number, key, base64.b64encode(value).decode(), list(ranks)))

    def fetch(self, key: str, seconds: float | None = None) -> bytes:
        self._client.wait_until(lambda: key in self.mail or self.over.is_set(), seconds)
        if self.over.is_set() or key not in self.mail:
            raise Interrupted
        return self.mail[key]

    def has(self, key: str) -> bool:
        return key in self.mail

    def check(self) -> None:
        if self.broken.is_set():
            raise Interrupted

    def fail(self, reason: str) -> None:
        if not self.broken.is_set():
            self.broken.set()
            self._client.send(protocol.Broken(self.number, reason))

    def stands(self) -> bool:
        if not self.broken.is_set() and not self._client.ask(protocol.AskStands(self.number), protocol.Stands).stands:
            self.broken.set()
        return not self.broken.is_set()

    def give_up(self, reason: str) -> None:
        if not self._client.finished:
            self._client.give_up(reason)

    def end(self) -> None:
        self.broken.set()
        self.over.set()

    def vote(self, vote: protocol.Vote, sent: Callable[[], None] = lambda: None) -> protocol.Commit:
        """Send `vote`, call `sent`, and wait for the commit. Raises `Interrupted` if there will be none."""
        self.commit = None
        self._client.send(vote)
        sent()
        self._client.wait_until(lambda: self.commit is not None or self.over.is_set())
        if self.commit is None:
            raise Interrupted
        return self.commit


class Client:
    """There is one per worker process."""

    _current: "Client | None" = None

    def __init__(self, address: Address, run: str, rank: int, incarnation: int, world: int, hosts: int) -> None:
        self.rank, self.incarnation, self.world, self.hosts = rank, incarnation, world, hosts
        self.local_world = world // hosts
        self.draining = self.finished = False
        self._told_draining = False
        self.at_finish = contextlib.ExitStack()
        self.pulse: Callable[[], tuple[str, int]] = lambda: ("compute", 0)
        """What the training thread is doing, and a count that rises as it progresses."""
        self.generation: Generation | None = None
        self._taken_up: Generation | None = None
        self._verdicts: dict[str, Verdict] = {}
        self._heartbeat = 10.0
        self._connection = Connection.to(address, coordinator_patience(self._heartbeat))
        self.local_address: str = self._connection.socket.getsockname()[0]
        """Where peers can reach this host."""
        self._sending, self._asking, self._changed = threading.Lock(), threading.Lock(), threading.Condition()
        self._answers: deque[protocol.Answer] = deque()
        self.send(protocol.WorkerHello(run, rank, incarnation, os.getpid(), socket.gethostname()))
        threading.Thread(target=self._listen, name="nonuniform.client", daemon=True).start()

    def make_current(self) -> None:
        """Have this be the client of every job in this process."""
        Client._current = self

    @classmethod
    def exists(cls) -> bool:
        return cls._current is not None

    @classmethod
    def current(cls) -> "Client":
        if cls._current is None:
            raise InputError("this script must be started with `nonuniform run --nproc N SCRIPT`")
        return cls._current

    def send(self, message: Message) -> None:
        if self.finished:
            return
        try:
            with self._sending:
                # A signal handler sets `draining`. It cannot send, since it may have interrupted a send.
                if self.draining and not self._told_draining:
                    self._told_draining = True
                    self._connection.send(protocol.Drain(self.rank))
                self._connection.send(message)
        except OSError:
            time.sleep(1)  # The listener may yet read why.
            self._coordinator_lost()

    def ask(self, request: Message, answer: type[A]) -> A:
        """Send `request`, and wait for the coordinator's `answer`."""
        with self._asking:
            self.send(request)
            self.wait_until(lambda: bool(self._answers))
            received = self._answers.popleft()
        assert isinstance(received, answer)
        return received

    def finish(self) -> None:
        """Leave the job. The process may go on with work of its own."""
        with self._sending:
            if not self.finished:
                self.finished = True
                self._connection.send(protocol.Done())
        self.at_finish.close()

    def give_up(self, reason: str) -> NoReturn:
        """Have this rank evicted, and end its process."""
        self.send(protocol.Unfit(reason))
        while True:
            self.wait_until(lambda: False)  # The coordinator's answer ends this, and so does its loss.

    def wait_until(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(condition, seconds)

    def await_verdict(self, staging: str) -> Verdict:
        """The coordinator's verdict on the checkpoint that is being written to `staging`."""
        self.wait_until(lambda: staging in self._verdicts)
        return self._verdicts[staging]

    def next_generation(self, after: Generation | None) -> Generation:
        self.wait_until(lambda: self.generation is not after)
        generation = self._taken_up = self.generation
        assert generation is not None
        return generation

    def _listen(self) -> None:
        beaten, silence = time.monotonic(), 0.0
        try:
            while not self.finished:
                if time.monotonic() - beaten >= beat_seconds(self._heartbeat):
                    beaten, (activity, ticks) = time.monotonic(), self.pulse()
                    self.send(protocol.Heartbeat(activity, ticks, behind=self.generation is not self._taken_up))
                if select.select([self._connection.socket], [], [], beat_seconds(self._heartbeat) / 2)[0]:
                    silence = 0.0
                    with self._changed:
                        for message in self._connection.read():
                            self._handle(message)
                        self._changed.notify_all()
                # Not by the clock, which runs on while a job is suspended.
                elif (silence := silence + beat_seconds(self._heartbeat) / 2) > coordinator_patience(self._heartbeat):
                    break
        except (OSError, ValueError):  # The latter if the socket was closed.
            pass
        if not self.finished:
            self._coordinator_lost()

    def _handle(self, message: Message) -> None:
        generation = self.generation
        match message:
            case protocol.Alive(seconds):
                self._heartbeat = seconds
            case protocol.NewGeneration():
                self.generation = Generation(self, message)
                if generation is not None:
                    generation.successor = self.generation
                    generation.end()
            case protocol.Mail(key, value) if generation is not None:
                generation.mail[key] = base64.b64decode(value)
            case protocol.Commit() if generation is not None:
                generation.commit = message
            case Verdict():
                self._verdicts = dict([*list(self._verdicts.items())[-7:], (message.staging, message)])
            case protocol.Answer():
                if isinstance(message, protocol.Joining):
                    self._heartbeat = message.heartbeat_seconds
                self._answers.append(message)
            case protocol.End(status, text) if not self.finished:
                self._end(status, f"rank {self.rank} is fenced ({text})" if status == "fenced" else text)

    def _coordinator_lost(self) -> None:
        self._end("lost", f"rank {self.rank} has lost the coordinator")

    def _end(self, status: str, message: str) -> None:
        """This rank's part in the job is over. The agent reports how the job ended, but not why one rank did."""
        exit_now(status not in ("done", "stopped"), f"{message} and exits" if status in ("fenced", "lost") else None)


def exit_now(code: int, message: str | None = None) -> NoReturn:
    """End the process from any thread. A backend's thread that wakes during a normal exit aborts it."""
    try:
        if message is not None:
            os.write(2, f"{message}\n".encode())
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
