"""The coordinator: the one process that agents, workers and operators talk to. It needs no GPU and no torch."""

import asyncio
import contextlib
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from nonuniform.config.schema import Settings, parse
from nonuniform.coordinator import protocol
from nonuniform.coordinator.election import Election, Leader, NoEtcdError
from nonuniform.coordinator.health import Rank
from nonuniform.coordinator.hosts import Hosts
from nonuniform.coordinator.listener import Listener, Peer
from nonuniform.coordinator.membership import BURST_SECONDS, Membership
from nonuniform.coordinator.operator import answer_operator
from nonuniform.coordinator.protocol import End, Json, Launch, Serve, beat_seconds, coordinator_patience, lease_seconds
from nonuniform.coordinator.referee import Referee
from nonuniform.coordinator.run_folder import RunFolder
from nonuniform.coordinator.secret import Gate
from nonuniform.coordinator.takeover import Takeover
from nonuniform.coordinator.workers import Workers
from nonuniform.errors import InputError
from nonuniform.message import Message, encode
from nonuniform.metrics.events import Event, EventLog

_TICK_SECONDS, _FAREWELL_SECONDS = 0.2, 2
_LONGEST_PAUSE = 0.6
"""As a share of the silence after which a worker connects again. That may begin two beats before the pause."""
DEPOSED = "deposed"
"""The status with which a coordinator ends if another host's may be in office."""


class Outcome(NamedTuple):
    status: str
    """done, stopped, error or refused (bad input)."""
    message: str

    @property
    def exit_code(self) -> int:
        return {"done": 0, "stopped": 0, "refused": 2}.get(self.status, 1)


class _Parts(NamedTuple):
    job: Membership
    referee: Referee
    hosts: Hosts
    workers: Workers


class Coordinator:
    """Serves one job, which its first agent describes. Make it inside the event loop."""

    def __init__(self, sock: socket.socket, serve: Serve, tell: Callable[[Message], None] = lambda _: None) -> None:
        """`sock` is listening, and `tell` sends to the process that supervises this one."""
        self._serve, self._tell = serve, tell
        host, port = sock.getsockname()[:2]
        self._address = (socket.gethostname() if host in ("0.0.0.0", "::") else host, port)
        self._listener = Listener(sock, Gate(serve.secret, self._may_enrol), self._from_stranger, self._on_close)
        self._listener.make_room(serve.hosts)
        self._log = EventLog(self._forward)
        self._parts: _Parts | None = None
        self._takeover = Takeover(serve.heartbeat_seconds) if serve.successor else None
        self._election: Election | None = None
        self._folder: RunFolder | None = None
        self._launch: Launch | None = None
        self._enrolled, self._agents = 0, int(serve.enrols_first and not serve.successor)
        self._opening: list[Event] = []
        """The events from before anyone could watch."""
        self._watchers: set[Peer] = set()
        self._stopping = False
        self._outcome: Outcome | None = None
        self._woken = asyncio.Event()
        self._ticked = time.monotonic()
        self._listener.before_reading = self._check_office

    async def run(self) -> Outcome:
        """Watch the job until it ends."""
        if self._takeover is not None and self._serve.etcd is not None:
            with contextlib.suppress(NoEtcdError):
                self._claim(self._serve.etcd)
            if self._election is None:
                self._leave_office("another host has taken over the coordinator")
        self._ticked = beaten = time.monotonic()
        tick = BURST_SECONDS
        try:
            while self._outcome is None:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), tick)
                self._woken.clear()
                self._check_office()
                now = time.monotonic()
                late, self._ticked = now - self._ticked - tick, now
                beat = beat_seconds(self._serve.heartbeat_seconds)
                if now - beaten > beat:
                    beaten = now
                    self._show_life()
                self._tick(now, late if late > beat else 0)
                hurry = self._takeover is not None or (self._parts is not None and self._parts.job.is_regrouping)
                tick = min(BURST_SECONDS if hurry else _TICK_SECONDS, beat)
        finally:
            await self._close(self._outcome or Outcome("error", "the coordinator was interrupted"))
        return self._outcome

    def expect_one_worker(self) -> None:
        """Serve a job of one rank that has no agent, because its process is running already."""
        job = self._make_job(1, supervised=False).job
        job.ranks[0] = Rank(0, time.monotonic(), "starting", launched=time.monotonic())
        self._log.emit("start", world=1)

    def stop(self) -> None:
        """Save and end."""
        self._stopping = True
        if self._parts is not None:
            self._parts.job.stop()
        elif self._takeover is None:
            self.end("stopped", "no job came")

    def end(self, status: str, message: str) -> None:
        self._outcome = self._outcome or Outcome(status, message)
        self._listener.is_deaf = True
        self._woken.set()

    def _tick(self, now: float, late: float) -> None:
        """`late` is a time in which this process was not listening, which is not held against anyone."""
        if self._outcome is not None:
            return
        if (takeover := self._takeover) is not None:
            if takeover.is_complete(self._serve.elected) or takeover.is_overdue(late):
                self._take_over(takeover)
        elif (parts := self._parts) is not None:
            if late:
                for rank in parts.job.ranks:
                    rank.forgive(late)
                parts.hosts.forgive(late)
            parts.referee.tick()
            parts.hosts.tick(now)

    async def _close(self, outcome: Outcome) -> None:
        self.end(*outcome)
        self._listener.stop_accepting()
        showing_life = asyncio.create_task(self._keep_showing_life())
        if self._parts is not None:
            job = self._parts.job
            await job.checkpoints.close()
            job.journal.flush()
            if outcome.status == "done":
                job.faults.warn_of_pending()
            self._log.emit("end", **outcome._asdict())
        if self._launch is None:
            self._let_go(outcome)  # Inside another program, which may be exiting and can then start no thread.
        else:
            await asyncio.to_thread(self._let_go, outcome)
        showing_life.cancel()
        self._tell(End(*outcome))
        for peer in self._listener.peers:
            peer.send(End(*outcome))
        # Closing first would reset a connection that is still being written to, and the peer would miss the end.
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while self._listener.peers and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        self._listener.close()

    def _let_go(self, outcome: Outcome) -> None:
        """Of the key in etcd, the log and the run folder. A slow disk can hold this up."""
        if self._election is not None and self._parts is not None:
            self._election.resign(End(*outcome), 2 * self._parts.job.settings.resilience.startup_seconds)
        self._log.close()
        if self._folder is not None:
            self._folder.close()

    async def _keep_showing_life(self) -> None:
        while True:
            self._show_life()
            await asyncio.sleep(beat_seconds(self._serve.heartbeat_seconds))

    def _forward(self, event: Event) -> None:
        if self._serve.watch:
            self._tell(protocol.Logged(event))
        for watcher in self._watchers:
            watcher.send(protocol.Logged(event))

    def _show_life(self) -> None:
        alive = protocol.Alive(self._serve.heartbeat_seconds)
        self._tell(alive)
        data, agents = encode(alive), self._parts.hosts.heard if self._parts else {}
        for peer in self._listener.peers:
            # A commit shows a worker as much. An agent's own sign of life is its answer to this.
            if peer.quiet or peer in agents:
                peer.send_encoded(data)
            peer.quiet = True
        if self._folder is not None and self._outcome is None:
            self._folder.lock()

    def _may_enrol(self) -> bool:
        """Each agent may be given the secret once, if there is no run folder from which it could read it."""
        allowed = self._serve.enrols and self._enrolled < self._agents
        self._enrolled += allowed
        return allowed

    def _claim(self, etcd: str) -> None:
        election = Election(etcd, self._serve.run, self._serve.heartbeat_seconds)
        if (epoch := election.claim(Leader(self._address if self._serve.elected else None))) is not None:
            self._election = election
            self._serve.epoch = max(epoch, self._serve.epoch) if self._serve.successor else 1

    def _check_office(self) -> None:
        """Exit if another coordinator may be in office, or if the workers have given up on this one."""
        if self._outcome is not None:
            return
        if self._election is not None and self._election.has_lapsed:
            self._leave_office("the coordinator could not renew its lease in etcd")
        patience = (lease_seconds if self._election else coordinator_patience)(self._serve.heartbeat_seconds)
        if self._serve.successor and time.monotonic() - self._ticked > _LONGEST_PAUSE * patience:
            os._exit(1)  # It was paused or blocked. Only a successor takes members back.

    def _leave_office(self, message: str) -> NoReturn:
        """Exit without another word to the job or its folder."""
        self._tell(End(DEPOSED, message))
        os._exit(1)

    def _die(self) -> None:
        if self._parts is not None:
            self._parts.hosts.share_record()
        self._listener.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    def _on_close(self, peer: Peer, error: Exception | None) -> None:
        self._watchers.discard(peer)
        if isinstance(error, InputError):
            peer.send(End("refused", str(error)))
        if self._takeover is not None:
            self._takeover.drop(peer)
        if (parts := self._parts) is None or self._outcome is not None:
            return
        rank = parts.workers.ranks.pop(peer, None)
        if error is not None and not isinstance(error, InputError):
            traceback.print_exception(error)
            if rank is not None or peer in parts.hosts.heard:
                parts.job.halt("error", f"the coordinator failed: {error!r}")
        if rank is not None:
            rank.closed = time.monotonic()
        elif peer in parts.hosts.heard:
            parts.hosts.lose(peer)

    def _from_stranger(self, peer: Peer, message: Message) -> None:
        if self._takeover is not None:
            return self._takeover.hold(peer, message)
        if isinstance(message, protocol.AgentHello):
            return self._admit_agent(peer, message)
        if self._parts is None or getattr(message, "run", None) != self._serve.run:
            raise InputError("that job is no longer running")
        if isinstance(message, protocol.WorkerHello):
            return self._parts.workers.admit(peer, message)
        peer.send(answer_operator(self._parts.job, self._launch, len(self._parts.hosts.spares), message))

    def _admit_agent(self, peer: Peer, hello: protocol.AgentHello) -> None:
        if hello.run not in (None, self._serve.run):
            raise InputError("the coordinator now serves another job")
        launch, first = hello.launch, self._launch
        if self._parts is None:
            self._begin(hello)
        elif not first or (launch.world, launch.hosts, launch.settings) != (first.world, first.hosts, first.settings):
            raise InputError(
                "this host's config differs from that of the job at the coordinator; give all the same one"
            )
        elif differences := launch.differences(first):
            raise InputError(f"this host differs from the job in {', '.join(differences)}; give every host the same")
        assert self._parts is not None
        if hello.watch and peer not in self._watchers:
            self._watchers.add(peer)
            for event in self._opening if hello.run is None else ():
                peer.send(protocol.Logged(event))
        self._parts.hosts.admit(peer, hello, self._serve.run)

    def _begin(self, hello: protocol.AgentHello) -> None:
        """Start the job that its first agent describes."""
        launch = hello.launch
        try:
            self._launch_job(launch, protocol.Record())
        except InputError:
            self._parts, self._enrolled = None, 0
            raise
        self._opening = [self._log.emit("start", world=launch.world, **launch.summary), self._log_coordinator()]
        self._agents = launch.world // len(hello.ranks)
        self._enrolled = 1 if self._folder is None else self._agents
        if self._serve.enrols and self._enrolled < self._agents:
            text = "the other hosts get the run's secret without proof; to rule that out, set NONUNIFORM_SECRET on all"
            self._opening.append(self._log.emit("warning", message=text))

    def _take_over(self, takeover: Takeover) -> None:
        if not takeover.agents:
            return self.end("error", "no host has returned to the new coordinator")
        self._watchers = {peer for peer, hello in takeover.agents.items() if hello.watch}
        try:
            parts = self._launch_job(next(iter(takeover.agents.values())).launch, takeover.record())
        except InputError as error:
            self._parts = None
            return self.end("error", str(error))
        self._log_coordinator()
        takeover.rebuild(parts.job, parts.referee, parts.workers)
        self._takeover = None
        hellos = [*takeover.agents.items(), *takeover.workers.items()]
        for peer, message in [*hellos, *takeover.held]:
            peer.handle(message)
        if self._stopping:
            parts.job.stop()

    def _log_coordinator(self) -> Event:
        return self._log.emit("coordinator", pid=os.getpid(), host=socket.gethostname(), epoch=self._serve.epoch)

    def _make_job(self, world: int, supervised: bool = True) -> _Parts:
        job = Membership(world, self._log, self.end, self._woken.set, self._die)
        referee = Referee(job, supervised)
        self._parts = _Parts(job, referee, Hosts(job, referee), Workers(job, referee, self._configure))
        return self._parts

    def _launch_job(self, launch: Launch, record: protocol.Record) -> _Parts:
        self._listener.make_room(launch.hosts + min(launch.world, protocol.MOST_DIRECT_RANKS))
        parts = self._make_job(launch.world)
        values, record.settings = record.settings or launch.settings, None
        parts.job.record, parts.job.epoch = record, self._serve.epoch
        if values is not None:
            self._configure(values)
        elif launch.startup_seconds is not None:
            parts.job.configure(parse(Settings, {"resilience": {"startup_seconds": launch.startup_seconds}}))
        self._launch, self._serve.successor, self._serve.hosts = launch, True, launch.hosts
        self._tell(self._serve)
        return parts

    def _configure(self, values: Json) -> None:
        assert self._parts is not None
        job, serve = self._parts.job, self._serve
        if job.record.settings is not None:
            if values != job.record.settings:
                raise InputError("the ranks were given different settings; give all the same ones")
            return
        settings = parse(Settings, values)
        serve.heartbeat_seconds, serve.etcd = settings.resilience.heartbeat_seconds, settings.resilience.etcd
        if serve.etcd is not None and self._election is None:
            try:
                self._claim(serve.etcd)
            except NoEtcdError as error:
                raise InputError(f"resilience.etcd: no etcd answers at {serve.etcd} ({error})") from None
            job.epoch, self._ticked = serve.epoch, time.monotonic()
        if settings.output is not None:
            self._folder = RunFolder(settings.output, self._address, serve.run, serve.secret)
        self._log.open(settings.output)
        job.configure(settings)
        job.record.settings = values
        if self._launch is not None:
            self._parts.hosts.plan_growth(self._launch)
        self._parts.hosts.share_record()
        self._tell(serve)
