"""The coordinator: the one process that agents, workers and operators talk to. It needs no GPU and no torch."""

import asyncio
import contextlib
import signal
import socket
import time
import traceback
import uuid
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import asdict

from nonuniform.checkpoint.commit import Written
from nonuniform.config.schema import Settings, parse
from nonuniform.coordinator import protocol
from nonuniform.coordinator.connection import Address
from nonuniform.coordinator.devices import NoGpuError
from nonuniform.coordinator.health import Rank
from nonuniform.coordinator.listener import Listener, Peer
from nonuniform.coordinator.membership import BURST_SECONDS, Membership
from nonuniform.coordinator.operator import answer_operator
from nonuniform.coordinator.protocol import End, Json, Launch, beat_seconds
from nonuniform.coordinator.run_folder import RunFolder
from nonuniform.errors import InputError
from nonuniform.message import Message, encode
from nonuniform.metrics.events import Event, EventLog

_TICK_SECONDS, _FAREWELL_SECONDS = 0.2, 2
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


class Outcome(NamedTuple):
    status: str
    """done, stopped, error or refused (bad input)."""
    message: str

    @property
    def exit_code(self) -> int:
        return {"done": 0, "stopped": 0, "refused": 2}.get(self.status, 1)


class Coordinator:
    """Serves one job, which its first agent describes."""

    _listener: Listener

    def __init__(self, on_event: Callable[[Event], None] = lambda event: None) -> None:
        self._on_event = on_event
        self._log = EventLog(self._forward)
        self._run = uuid.uuid4().hex
        self._job: Membership | None = None
        self._folder: RunFolder | None = None
        self._launch: Launch | None = None
        self._settings: Json | None = None
        self._agents: dict[Peer, float] = {}
        """When each was last heard."""
        self._workers: dict[Peer, Rank] = {}
        self._watchers: set[Peer] = set()
        self._outcome: Outcome | None = None
        self._woken = asyncio.Event()

    async def listen(self, address: Address) -> Address:
        self._listener = Listener(address, self._from_stranger, self._on_close)
        host, port = self._listener.address
        self._address = (socket.gethostname() if host in ("0.0.0.0", "::") else host, port)
        return host, port

    async def run(self) -> Outcome:
        """Watch the job until it ends."""
        ticked = beaten = time.monotonic()
        tick = _TICK_SECONDS
        try:
            while self._outcome is None:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), tick)
                self._woken.clear()
                late, ticked = time.monotonic() - ticked - tick, time.monotonic()
                if (job := self._job) is None or self._outcome is not None:
                    continue
                heartbeat = job.settings.resilience.heartbeat_seconds
                if late > beat_seconds(heartbeat):
                    self._forgive(job, late)
                if ticked - beaten > beat_seconds(heartbeat):
                    beaten = ticked
                    self._show_life(heartbeat)
                for agent in [agent for agent, heard in self._agents.items() if ticked - heard > 2 * heartbeat]:
                    agent.close()
                job.tick()
                tick = min(BURST_SECONDS if job.is_regrouping else _TICK_SECONDS, beat_seconds(heartbeat))
        finally:
            await self._close(self._outcome or Outcome("error", "the coordinator was interrupted"))
        return self._outcome

    def expect_one_worker(self) -> str:
        """Serve a job of one rank that has no agent, because its process is running already. Returns the run's id."""
        self._job = Membership(1, self._log, self.end, self._woken.set)
        self._job.ranks[0] = Rank(0, time.monotonic(), "starting", launched=time.monotonic())
        self._start = self._log.emit("start", world=1)
        return self._run

    def stop(self) -> None:
        """Save and end."""
        if self._job is None:
            return self.end("stopped", "no job came")
        self._job.stop()

    def end(self, status: str, message: str) -> None:
        self._outcome = self._outcome or Outcome(status, message)
        self._woken.set()

    async def _close(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._listener.stop_accepting()
        if (job := self._job) is not None:
            await job.checkpoints.close()
            job.journal.flush()
            for fault in job.faults.values() if outcome.status == "done" else ():
                self._log.emit("warning", message=f"a fault never fired: {fault}")
            self._log.emit("end", **outcome._asdict())
        self._log.close()
        if self._folder is not None:
            self._folder.close()
        for peer in self._listener.peers:
            peer.send(End(*outcome))
        # Closing first would reset a connection that is still being written to, and the peer would miss the end.
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while self._listener.peers and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        self._listener.close()

    def _forward(self, event: Event) -> None:
        self._on_event(event)
        for watcher in self._watchers:
            watcher.send(protocol.Logged(event))

    def _show_life(self, heartbeat: float) -> None:
        data = encode(protocol.Alive(heartbeat))
        for peer in self._listener.peers:
            # A commit shows a worker as much. An agent's own sign of life is its answer to this.
            if peer.quiet or peer in self._agents:
                peer.send_encoded(data)
            peer.quiet = True

    def _forgive(self, job: Membership, seconds: float) -> None:
        for rank in job.ranks:
            rank.forgive(seconds)
        self._agents = {agent: heard + seconds for agent, heard in self._agents.items()}

    def _on_close(self, peer: Peer, error: Exception | None) -> None:
        rank = self._workers.pop(peer, None)
        if isinstance(error, InputError):
            peer.send(End("refused", str(error)))
            if rank is not None:
                self.end("refused", str(error))
        elif error is not None and (rank is not None or peer in self._agents):  # A stranger must not end the job.
            self.end("error", f"the coordinator failed: {error!r}")
            traceback.print_exception(error)
        if rank is not None:
            rank.closed = time.monotonic()
        elif self._job is not None and peer in self._agents:
            self._lose_agent(self._job, peer)

    def _from_stranger(self, peer: Peer, message: Message) -> None:
        if self._outcome is not None:
            return
        if isinstance(message, protocol.AgentHello):
            return self._admit_agent(peer, message)
        if self._job is None or getattr(message, "run", None) != self._run:
            raise InputError("that job is no longer running")
        if not isinstance(message, protocol.WorkerHello):
            return peer.send(answer_operator(self._job, self._launch, message))
        rank = self._job.ranks[message.rank]
        if rank.status != "starting" or rank.incarnation != message.incarnation:
            peer.on_message = lambda peer, message: None
            return peer.send(End("fenced", "its rank was given up"))
        rank.worker, rank.pid, rank.host, rank.heard = peer, message.pid, message.host, time.monotonic()
        self._workers[peer] = rank
        peer.on_message = partial(self._from_worker, self._job, rank)
        self._log.emit("worker", rank=rank.number, pid=rank.pid, host=rank.host)

    def _admit_agent(self, peer: Peer, hello: protocol.AgentHello) -> None:
        if hello.run not in (None, self._run):
            raise InputError("the coordinator now serves another job")
        launch, first = hello.launch, self._launch
        if self._job is None:
            self._listener.make_room(2 * launch.hosts)
            job = Membership(launch.world, self._log, self.end, self._woken.set)
            self._start = self._log.emit("start", world=launch.world, **launch.summary)
            self._launch = launch
            if launch.settings is not None:
                self._configure(job, launch.settings)
            elif launch.startup_seconds is not None:
                job.configure(parse(Settings, {"resilience": {"startup_seconds": launch.startup_seconds}}))
            self._job = job
        elif not first or (launch.world, launch.hosts, launch.settings) != (first.world, first.hosts, first.settings):
            raise InputError(
                "this host's config differs from that of the job at the coordinator; give all the same one"
            )
        ranks = [self._job.ranks[number] for number in hello.ranks]
        if hello.run is None and (taken := [rank.number for rank in ranks if rank.status not in ("empty", "wanted")]):
            raise InputError(f"ranks {taken} are already running")
        self._agents[peer] = time.monotonic()
        peer.on_message = self._from_agent
        if hello.watch:
            self._watchers.add(peer)
            peer.send(protocol.Logged(self._start))  # It was logged before anyone could watch.
        peer.send(protocol.Welcome(self._run))
        for rank in ranks:
            rank.agent = peer
            if rank.status == "wanted" or hello.run is None:
                self._job.start(rank)

    def _configure(self, job: Membership, values: Json) -> None:
        if self._settings is None:
            settings = parse(Settings, values)
            if settings.output is not None:
                address = {"host": self._address[0], "port": self._address[1], "run": self._run}
                self._folder = RunFolder(settings.output, address)
            self._log.open(settings.output)
            job.configure(settings)
            self._settings = values
        elif values != self._settings:
            raise InputError("the ranks were given different settings; give all the same ones")

    def _lose_agent(self, job: Membership, agent: Peer) -> None:
        del self._agents[agent]
        self._watchers.discard(agent)
        for rank in [rank for rank in job.ranks if rank.agent is agent]:
            rank.agent = None
            if rank.status == "starting" and rank.worker is None and self._outcome is None:
                job.evict(rank, "its host was lost")

    def _from_agent(self, agent: Peer, message: Message) -> None:
        if (job := self._job) is None or self._outcome is not None:
            return
        self._agents[agent] = time.monotonic()
        match message:
            case protocol.HostLeaving():
                for rank in [rank for rank in job.ranks if rank.agent is agent]:
                    job.drain(rank)
            case protocol.Exited(number, incarnation, code):
                rank = job.ranks[number]
                if rank.incarnation != incarnation or rank.status in ("empty", "wanted"):
                    return
                if code < 0:
                    job.evict(rank, f"killed by {signal.Signals(-code).name}", suspect=-code in _CRASHES)
                elif code > 0:
                    self.end("error", f"rank {number} exited with status {code}")
                else:
                    job.finish(rank)

    def _from_worker(self, job: Membership, rank: Rank, peer: Peer, message: Message) -> None:
        if self._outcome is not None or rank.worker is not peer:
            return  # Nothing that a fenced worker says counts.
        rank.heard = time.monotonic()
        match message:
            case protocol.Heartbeat():
                rank.beat(message, rank.heard)
            case protocol.Vote():
                job.vote(rank, message)
            case protocol.Post() if message.generation == job.generation:
                data = encode(protocol.Mail(message.key, message.value))
                for number in message.ranks:
                    if (worker := job.ranks[number].worker) is not None:
                        worker.send_encoded(data)
            case protocol.Broken(generation, reason):
                job.report_broken(generation, reason)
            case protocol.AskStands(generation):
                peer.send(protocol.Stands(job.stands(generation)))
            case protocol.AskDevice():
                self._bind(job, rank, peer, message)
            case protocol.Join(settings, by_invitation):
                self._configure(job, settings)
                job.by_invitation = by_invitation
                faults = job.faults.items()
                own = {i: f.model_dump() for i, f in faults if f.rank == rank.number and f.action != "rejoin"}
                peer.send(protocol.Joining(own, job.settings.resilience.heartbeat_seconds))
                job.ready(rank)
            case protocol.AskOwnGroup():
                job.own_group = True
                if not job.generation and (gone := [other.number for other in job.ranks if other.status == "empty"]):
                    return self.end("error", f"ranks {gone} were gone before the script made its own process group")
                peer.send(protocol.OwnGroup(late=job.generation > 0))
            case protocol.FaultFired(index, step):
                job.fired(index, step)
                peer.send(protocol.Answer())
            case Written():
                job.checkpoints.report(rank.number, message)
            case protocol.Drain(number):
                job.drain(job.ranks[number])
            case protocol.Warn(text):
                self._log.emit("warning", message=text)
            case protocol.PowerChanged():
                self._log.emit("power", rank=rank.number, step=job.step + 1, **asdict(message))
            case protocol.Corrupted(number, step, what):
                job.corrupted(number, step, what)
            case protocol.Unfit(cause, suspect):
                job.evict(rank, cause, suspect)
            case protocol.Failed(_, text) if job.members and rank.status != "member":
                job.evict(rank, f"it could not start: {text}")
            case protocol.Failed(status, text):
                self.end(status, text)
            case protocol.Done():
                job.finish(rank)

    def _bind(self, job: Membership, rank: Rank, peer: Peer, request: protocol.AskDevice) -> None:
        try:
            gpu = job.devices.bind(rank.number, request.local_rank, request.visible)
        except NoGpuError as error:
            return job.evict(rank, str(error))
        if gpu is not None:
            self._log.emit("gpu", rank=rank.number, host=rank.host, uuid=gpu)
        peer.send(protocol.Device(gpu))
