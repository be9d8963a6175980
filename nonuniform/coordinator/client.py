"""A worker's connection to the coordinator. Its thread sends heartbeats and hears of commits and generations."""

import base64
import os
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from nonuniform.coordinator.protocol import Address, Connection, Message, beat_seconds, coordinator_patience
from nonuniform.errors import InputError, Interrupted


class Generation:
    """One membership. It is `broken` as soon as this rank knows, and `over` once the coordinator says so."""

    def __init__(self, client: "Client", message: Message) -> None:
        self._client = client
        self.number: int = message["number"]
        self.members: tuple[int, ...] = tuple(message["members"])
        self.leaving: list[int] = message["leaving"]
        self.invited = {int(rank): number for rank, number in message["invited"].items()}
        """The members that joined by invitation, with the generation in which they did."""
        self.step: int = message["step"]
        """The last committed step when the generation began."""
        self.choice: Message = message["choice"]
        """The job's backend and kind of device."""
        self.broken, self.over = threading.Event(), threading.Event()
        self.mail: dict[str, bytes] = {}
        self.commit: Message | None = None

    def post(self, key: str, value: bytes, ranks: Sequence[int]) -> None:
        self._client.send("post", generation=self.number, key=key, value=base64.b64encode(value).decode(), ranks=ranks)

    def fetch(self, key: str) -> bytes:
        self._client.wait_until(lambda: key in self.mail or self.over.is_set())
        if self.over.is_set():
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
            self._client.send("broken", generation=self.number, reason=reason)

    def stands(self) -> bool:
        if not self.broken.is_set() and not self._client.ask("stands", generation=self.number)["stands"]:
            self.broken.set()
        return not self.broken.is_set()

    def give_up(self, reason: str) -> None:
        if not self._client.finished:
            self._client.give_up(reason)

    def end(self) -> None:
        self.broken.set()
        self.over.set()

    def vote(self, sent: Callable[[], None] = lambda: None, **fields: Any) -> Message:
        """Returns the commit, which must be obeyed even if the generation has ended since."""
        self.commit = None
        self._client.send("vote", generation=self.number, **fields)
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
        self.pulse: Callable[[], tuple[str, int]] = lambda: ("compute", 0)
        """What the training thread is doing, and a count that rises as it progresses."""
        self.generation: Generation | None = None
        self._taken_up: Generation | None = None
        self._verdicts: dict[str, Message] = {}
        self._heartbeat = 10.0
        self._connection = Connection.to(address, coordinator_patience(self._heartbeat))
        self.local_address: str = self._connection.socket.getsockname()[0]
        self._sending, self._asking, self._changed = threading.Lock(), threading.Lock(), threading.Condition()
        self._answers: deque[Message] = deque()
        self.send("worker", run=run, rank=rank, incarnation=incarnation, pid=os.getpid(), host=socket.gethostname())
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

    def send(self, kind: str, **fields: Any) -> None:
        if self.finished:
            return
        try:
            with self._sending:
                self._connection.send(kind, draining=self.draining, **fields)
        except OSError:
            time.sleep(1)  # The listener may yet read why.
            self._coordinator_lost()

    def ask(self, kind: str, **fields: Any) -> Message:
        with self._asking:
            self.send(kind, **fields)
            self.wait_until(lambda: bool(self._answers))
            return self._answers.popleft()

    def finish(self) -> None:
        """Leave the job. The process may go on with work of its own."""
        with self._sending:
            if not self.finished:
                self.finished = True
                self._connection.send("done")

    def give_up(self, reason: str) -> NoReturn:
        """Have this rank evicted, and end its process."""
        self.send("unfit", message=reason)
        while True:
            self.wait_until(lambda: False)  # The coordinator's answer ends this, and so does its loss.

    def wait_until(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(condition)

    def await_verdict(self, staging: str) -> Message:
        """The coordinator's verdict on the checkpoint that is being written to `staging`."""
        self.wait_until(lambda: staging in self._verdicts)
        return self._verdicts[staging]

    def next_generation(self, after: Generation | None) -> Generation:
        self.wait_until(lambda: self.generation is not after)
        generation = self._taken_up = self.generation
        assert generation is not None
        return generation

    def _listen(self) -> None:
        heard = beaten = time.monotonic()
        try:
            while not self.finished:
                if time.monotonic() - beaten >= beat_seconds(self._heartbeat):
                    beaten, (activity, ticks) = time.monotonic(), self.pulse()
                    self.send("beat", activity=activity, ticks=ticks, behind=self.generation is not self._taken_up)
                if select.select([self._connection.socket], [], [], beat_seconds(self._heartbeat) / 2)[0]:
                    heard = time.monotonic()
                    with self._changed:
                        for message in self._connection.read():
                            self._handle(message)
                        self._changed.notify_all()
                elif time.monotonic() - heard > coordinator_patience(self._heartbeat):
                    break
        except (OSError, ValueError):  # The latter if the socket was closed.
            pass
        if not self.finished:
            self._coordinator_lost()

    def _handle(self, message: Message) -> None:
        self._heartbeat = message.get("heartbeat", self._heartbeat)
        generation = self.generation
        match message["kind"]:
            case "generation":
                if generation is not None:
                    generation.end()
                self.generation = Generation(self, message)
            case "post" if generation is not None:
                generation.mail[message["key"]] = base64.b64decode(message["value"])
            case "commit" if generation is not None:
                generation.commit = message
            case "verdict":
                self._verdicts = dict([*list(self._verdicts.items())[-7:], (message["staging"], message)])
            case "answer":
                self._answers.append(message)
            case "end" if not self.finished:
                fenced = f"rank {self.rank} is fenced ({message['message']})"
                self._end(message["status"], fenced if message["status"] == "fenced" else message["message"])

    def _coordinator_lost(self) -> None:
        self._end("lost", f"rank {self.rank} has lost the coordinator")

    def _end(self, status: str, message: str) -> None:
        """This rank's part in the job is over. The agent reports how the job ended, but not what befell one rank."""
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
