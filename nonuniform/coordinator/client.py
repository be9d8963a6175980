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

from nonuniform.checkpoint.commit import Verdict, Written
from nonuniform.coordinator import protocol
from nonuniform.coordinator.connection import Route
from nonuniform.coordinator.policy import NEVER_JUNK, Failure, classify
from nonuniform.coordinator.protocol import beat_seconds, coordinator_patience, lease_seconds
from nonuniform.errors import InputError, Interrupted
from nonuniform.message import Message

A = TypeVar("A", bound=protocol.Answer)
_STACKS_SECONDS = 10
"""How long a stuck worker waits for its agent, which has its stacks printed and kills it."""


class Generation:
    """One membership. It is `broken` as soon as this rank knows, and `over` once the coordinator says so."""

    def __init__(self, client: "Client", message: protocol.NewGeneration) -> None:
        self._client = client
        self.number, self.changed, self.leaving = message.number, message.changed, message.leaving
        self.invited, self.step, self.choice = message.invited, message.step, message.choice
        self.purpose, self.pairs, self.parked = message.purpose, message.pairs, message.parked
        self.plain_shares, self._watched = message.plain_shares, message.watched
        self.is_lending = False
        """Whether this rank has tokens in a step that has loans, pooled teams or wider passes."""
        self.members = np.ones(message.world, bool)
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

    def stands(self, out_of_memory: bool = False) -> bool:
        question = protocol.AskStands(self.number, out_of_memory, self.is_lending)
        if not self.broken.is_set() and not self._client.ask(question, protocol.Stands).stands:
            self.broken.set()
        return not self.broken.is_set()

    def excuses(self, error: Exception) -> bool:
        failure = classify(error)
        return failure not in NEVER_JUNK and not self.stands(out_of_memory=failure is Failure.MEMORY)

    def announce_work(self, step: int, samples: range) -> None:
        self._client.stepping = True
        if step == self._watched:
            self._client.send(protocol.Working(self.number, (samples.start, samples.stop)))

    def give_up(self, reason: str) -> None:
        if not self._client.finished:
            self._client.give_up(reason)

    def end(self) -> None:
        self.broken.set()
        self.over.set()

    def vote(
        self, vote: protocol.Vote, report: protocol.Report, sent: Callable[[], object] = lambda: None
    ) -> protocol.Commit:
        """Send `vote`, call `sent`, and wait for the commit. Raises `Interrupted` if there will be none.

        `report` is kept meanwhile, in case the coordinator is lost together with the leader.
        """
        self.commit = None
        self._client.send_vote(vote, report)
        sent()
        self._client.wait_until(lambda: self.commit is not None or self.over.is_set())
        if self.commit is None:
            raise Interrupted
        self._client.stepping = False
        return self.commit


class Client:
    """There is one per worker process."""

    _current: "Client | None" = None

    def __init__(self, route: Route, run: str, rank: int, incarnation: int, world: int, hosts: int) -> None:
        """Raises `ConnectionRefusedError` if there is no coordinator."""
        self._route, self.run = route, run
        self.rank, self.incarnation, self.world, self.hosts = rank, incarnation, world, hosts
        self.local_world = world // hosts
        self.draining = self.finished = self.stepping = self.has_worked = False
        self._told_draining = self._drain_was_seen = False
        self.at_finish = contextlib.ExitStack()
        self.pulse: Callable[[], tuple[str, int]] = lambda: ("compute", 0)
        """What the training thread is doing, and a count that rises as it progresses."""
        self.hint = ""
        """Shown below the traceback if this rank's program raises an error."""
        self.save_at_end: Callable[[], None] | None = None
        """What takes part in the job's last save, once this worker's program has raised an error."""
        self.generation: Generation | None = None
        self._taken_up: Generation | None = None
        self._verdicts: dict[str, Verdict] = {}
        self._heartbeat, self._etcd = 10.0, False
        self._past = protocol.Past()
        self._unanswered: dict[object, Message] = {}
        """What is sent again on a new connection."""
        self._connection = route.connect(coordinator_patience(self._heartbeat))
        self.local_address = "127.0.0.1"
        """Where peers can reach this host."""
        self._sending, self._asking, self._changed = threading.RLock(), threading.Lock(), threading.Condition()
        self._answers: deque[protocol.Answer] = deque()
        self.send(self._hello(None))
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
        with self._sending:
            if isinstance(message, Written):
                self._unanswered |= {} if message.staging in self._verdicts else {message.staging: message}
            elif isinstance(message, protocol.Failed | protocol.Unfit | protocol.Done):
                self._unanswered[type(message)] = message
            try:
                # A signal handler sets `draining`. It cannot send, since it may have interrupted a send.
                if self.draining and not self._told_draining:
                    self._told_draining = True
                    self._connection.send(protocol.Drain(self.rank))
                self._connection.send(message)
            except OSError:
                # A part of the line may have gone. The listener reads what has arrived, and then connects again.
                with contextlib.suppress(OSError):
                    self._connection.socket.shutdown(socket.SHUT_RDWR)

    def send_vote(self, vote: protocol.Vote, report: protocol.Report) -> None:
        vote.has_worked = self._past.has_worked = self.has_worked
        with self._sending:
            if self.generation is not None and vote.generation == self.generation.number:
                self._past.vote, self._past.report = vote, report
            self.send(vote)

    def ask(self, request: Message, answer: type[A]) -> A:
        """Send `request`, and wait for the coordinator's `answer`."""
        with self._asking:
            with self._sending:
                self._unanswered[protocol.Answer] = request
                self.send(request)
            self.wait_until(lambda: bool(self._answers))
            received = self._answers.popleft()
        assert isinstance(received, answer)
        return received

    def finish(self) -> None:
        """Leave the job. The process may go on with work of its own."""
        self.send(protocol.Done())
        with self._changed:
            self._changed.wait_for(lambda: self.finished)
        self.at_finish.close()

    def give_up(self, reason: str, failure: Failure = Failure.HARDWARE) -> NoReturn:
        """Have this rank evicted, and end its process."""
        self.send(protocol.Unfit(reason, failure.name))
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
        self.stepping = True
        return generation

    def _hello(self, past: protocol.Past | None) -> protocol.WorkerHello:
        return protocol.WorkerHello(self.run, self.rank, self.incarnation, os.getpid(), socket.gethostname(), past)

    def _listen(self) -> None:
        try:
            while not self.finished:
                with contextlib.suppress(OSError, ValueError):  # The latter if the socket was closed.
                    self._converse()
                if not self.finished:
                    self._reconnect()
        except Exception as error:  # Without this thread, the others would wait for ever.
            self._end("lost", f"rank {self.rank} cannot talk to the coordinator ({error!r})")

    def _converse(self) -> None:
        """Serve one connection until it ends or falls silent."""
        beaten, silence = time.monotonic(), 0.0
        while not self.finished and silence <= self._patience():
            if time.monotonic() - beaten >= beat_seconds(self._heartbeat):
                beaten, (activity, ticks) = time.monotonic(), self.pulse()
                self.send(protocol.Heartbeat(activity, ticks, self.generation is not self._taken_up, self.stepping))
            if select.select([self._connection.socket], [], [], beat_seconds(self._heartbeat) / 2)[0]:
                silence = 0.0
                with self._changed:
                    for message in self._connection.read():
                        self._handle(message)
                    self._changed.notify_all()
            else:
                silence += beat_seconds(self._heartbeat) / 2  # Not by the clock, which runs on in a suspended job.

    def _patience(self) -> float:
        return lease_seconds(self._heartbeat) if self._etcd else coordinator_patience(self._heartbeat)

    def _reconnect(self) -> None:
        """Find the coordinator's successor, and tell it all that it needs. Only the agent gives up on one."""
        with contextlib.suppress(OSError):
            self._connection.socket.shutdown(socket.SHUT_RDWR)
        route = self._route._replace(coordinator=None) if self._etcd else self._route  # The agent follows etcd.
        try:
            connection = route.connect(coordinator_patience(self._heartbeat))
        except OSError:
            return self._end("lost", f"rank {self.rank} has lost the coordinator")
        with self._sending:
            self._connection.socket.close()
            self._connection, self._past.verdicts = connection, list(self._verdicts.values())
            told, self._told_draining = self._told_draining, True
            for message in [self._hello(self._past), *self._unanswered.values()]:
                self.send(message)
            self._told_draining = told and self._drain_was_seen

    def _handle(self, message: Message) -> None:
        generation, past = self.generation, self._past
        match message:
            case protocol.Alive(seconds):
                self._heartbeat = seconds
            case protocol.NewGeneration():
                self.generation = Generation(self, message)
                past.generation, past.admitted, past.vote = message, past.admitted or message.number, None
                if generation is not None:
                    generation.successor = self.generation
                    generation.end()
            case protocol.Mail(key, value) if generation is not None:
                generation.mail[key] = base64.b64decode(value)
            case protocol.Commit() if generation is not None:
                past.commits += past.report is not None and past.report.kind != "interlude"
                past.commit, past.vote = message, None
                if self._drain_was_seen and self.rank not in message.leaving:  # Refused, so a later signal counts.
                    self.draining = self._told_draining = False
                self._drain_was_seen = self.rank in message.leaving
                generation.commit = message
            case Verdict():
                self._verdicts = dict([*list(self._verdicts.items())[-7:], (message.staging, message)])
                self._unanswered.pop(message.staging, None)
            case protocol.Answer():
                if isinstance(message, protocol.Joining):
                    self._heartbeat, self._etcd, past.joined = message.heartbeat_seconds, message.etcd, True
                self._unanswered.pop(protocol.Answer, None)
                self._answers.append(message)
            case protocol.End() if protocol.Done in self._unanswered:
                self.finished = True
            case protocol.End("stuck", text):
                time.sleep(_STACKS_SECONDS)
                self._end("fenced", f"rank {self.rank} is fenced ({text})")
            case protocol.End(status, text):
                self._end(status, f"rank {self.rank} is fenced ({text})" if status == "fenced" else text)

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
