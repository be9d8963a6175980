"""The coordinator: the one process that agents, workers and operators talk to. It needs no GPU and no torch."""

import asyncio
import contextlib
import signal
import socket
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from nonuniform.config.schema import Settings, parse
from nonuniform.coordinator.devices import NoGpuError
from nonuniform.coordinator.health import Slot
from nonuniform.coordinator.membership import Membership
from nonuniform.coordinator.protocol import MAX_MESSAGE_BYTES, Address, Message, Peer, beat_seconds, encode
from nonuniform.errors import InputError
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

    def __init__(self, listener: Callable[[Event], None] = lambda event: None) -> None:
        self._listener, self._log = listener, EventLog(self._forward)
        self._run = uuid.uuid4().hex
        self._job: Membership | None = None
        self._launch: Message = {}
        self._settings: Message | None = None
        self._agents: dict[Peer, float] = {}
        self._watchers: set[Peer] = set()
        self._peers: set[Peer] = set()
        self._outcome: Outcome | None = None
        self._ending = asyncio.Event()

    async def listen(self, address: Address) -> Address:
        try:
            self._server = await asyncio.start_server(self._serve, *address, limit=MAX_MESSAGE_BYTES, backlog=4096)
        except OSError as error:
            raise InputError(f"the coordinator cannot listen on {address[0]}:{address[1]}: {error.strerror}") from None
        host, port = self._server.sockets[0].getsockname()[:2]
        self._address = (socket.gethostname() if host in ("0.0.0.0", "::") else host, port)
        return host, port

    async def run(self) -> Outcome:
        """Watch the job until it ends."""
        ticked = beaten = time.monotonic()
        tick = _TICK_SECONDS
        try:
            while self._outcome is None:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._ending.wait(), tick)
                late, ticked = time.monotonic() - ticked - tick, time.monotonic()
                if (job := self._job) is None:
                    continue
                heartbeat = job.settings.resilience.heartbeat_seconds
                tick = min(_TICK_SECONDS, beat_seconds(heartbeat))
                if late > beat_seconds(heartbeat):
                    self._forgive(job, late)
                if ticked - beaten > beat_seconds(heartbeat):
                    beaten = ticked
                    for peer in self._peers:
                        peer.send("beat", heartbeat=heartbeat)
                for agent in [agent for agent, heard in self._agents.items() if ticked - heard > 2 * heartbeat]:
                    self._lose_agent(job, agent)
                job.tick()
        finally:
            await self._close(self._outcome or Outcome("error", "the coordinator was interrupted"))
        return self._outcome

    def expect_one_worker(self) -> str:
        """Serve a job of one rank that has no agent, because its process is running already. Returns the run's id."""
        self._job = Membership(1, self._log, self.end)
        self._job.slots[0] = Slot(0, time.monotonic(), "starting", launched=time.monotonic())
        self._start = self._log.emit("start", world=1)
        return self._run

    def stop(self) -> None:
        """Save and end."""
        self._job.stop() if self._job is not None else self.end("stopped", "no job came")

    def end(self, status: str, message: str) -> None:
        self._outcome = self._outcome or Outcome(status, message)
        self._ending.set()

    async def _close(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._server.close()
        if (job := self._job) is not None:
            await job.checkpoints.close()
            job.journal.flush()
            for fault in job.faults.values() if outcome.status == "done" else ():
                self._log.emit("warning", message=f"a fault never fired: {fault}")
            self._log.emit("end", **outcome._asdict())
        self._log.close()
        for peer in list(self._peers):
            peer.send("end", **outcome._asdict())
        # Closing first would reset a connection that is still being written to, and the peer would miss the end.
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while self._peers and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        for peer in list(self._peers):
            peer.close()

    def _forward(self, event: Event) -> None:
        self._listener(event)
        for watcher in self._watchers:
            watcher.send("event", event=event)

    def _forgive(self, job: Membership, seconds: float) -> None:
        for slot in job.slots:
            slot.forgive(seconds)
        self._agents = {agent: heard + seconds for agent, heard in self._agents.items()}

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer, slot = Peer(reader, writer), None
        self._peers.add(peer)
        try:
            async for message in peer.messages():
                if self._outcome is not None:
                    continue
                if slot is not None:
                    self._from_worker(slot, peer, message)
                elif peer in self._agents:
                    self._from_agent(peer, message)
                else:
                    slot = self._greet(peer, message)
        except asyncio.CancelledError:
            pass  # The loop is closing, and Python 3.11 would log a traceback for each peer.
        except InputError as error:
            peer.send("end", status="refused", message=str(error))
            if slot is not None:
                self.end("refused", str(error))
        except Exception as error:
            if slot is not None or peer in self._agents:  # A stranger's nonsense must not end the job.
                self.end("error", f"the coordinator failed: {error!r}")
                raise
        finally:
            self._peers.discard(peer)
            peer.close()
            if slot is not None:
                slot.closed = time.monotonic()
            elif self._job is not None and peer in self._agents:
                self._lose_agent(self._job, peer)

    def _greet(self, peer: Peer, message: Message) -> Slot | None:
        if message["kind"] == "agent":
            self._admit_agent(peer, message)
        elif self._job is None or message["run"] != self._run:
            raise InputError("that job is no longer running")
        elif message["kind"] == "worker":
            slot = self._job.slots[message["rank"]]
            if slot.status == "starting" and slot.incarnation == message["incarnation"]:
                slot.worker, slot.pid, slot.host, slot.heard = (peer, message["pid"], message["host"], time.monotonic())
                self._log.emit("worker", rank=slot.rank, pid=slot.pid, host=slot.host)
                return slot
            peer.send("end", status="fenced", message="its slot was given up")
        else:
            peer.send("answer", **self._answer(self._job, message))
        return None

    def _admit_agent(self, peer: Peer, hello: Message) -> None:
        if hello["run"] not in (None, self._run):
            raise InputError("the coordinator now serves another job")
        launch = hello["launch"]
        if self._job is None:
            job = Membership(launch["world"], self._log, self.end)
            self._start = self._log.emit("start", world=launch["world"], **launch["summary"])
            self._launch = launch
            if launch["settings"] is not None:
                self._configure(job, launch["settings"])
            elif launch["startup_seconds"] is not None:
                job.configure(parse(Settings, {"resilience": {"startup_seconds": launch["startup_seconds"]}}))
            self._job = job
        elif any(launch[key] != self._launch[key] for key in ("world", "hosts", "settings")):
            raise InputError(
                "this host's config differs from that of the job at the coordinator; give all the same one"
            )
        slots = [self._job.slots[rank] for rank in hello["ranks"]]
        if hello["run"] is None and (taken := [s.rank for s in slots if s.status not in ("empty", "wanted")]):
            raise InputError(f"ranks {taken} are already running")
        self._agents[peer] = time.monotonic()
        if hello["watch"]:
            self._watchers.add(peer)
            peer.send("event", event=self._start)  # It was logged before anyone could watch.
        peer.send("welcome", run=self._run)
        for slot in slots:
            slot.agent = peer
            if slot.status == "wanted" or hello["run"] is None:
                self._job.start(slot)

    def _configure(self, job: Membership, values: Message) -> None:
        if self._settings is None:
            settings = parse(Settings, values)
            self._log.open(settings.output, {"host": self._address[0], "port": self._address[1], "run": self._run})
            job.configure(settings)
            self._settings = values
        elif values != self._settings:
            raise InputError("the ranks were given different settings; give all the same ones")

    def _lose_agent(self, job: Membership, agent: Peer) -> None:
        del self._agents[agent]
        self._watchers.discard(agent)
        agent.close()
        for slot in [slot for slot in job.slots if slot.agent is agent]:
            slot.agent = None
            if slot.status == "starting" and slot.worker is None and self._outcome is None:
                job.evict(slot, "its host was lost")

    def _from_agent(self, agent: Peer, message: Message) -> None:
        job = self._job
        assert job is not None
        self._agents[agent] = time.monotonic()
        if message["kind"] == "terminate":
            for slot in [slot for slot in job.slots if slot.agent is agent]:
                job.drain(slot)
        elif message["kind"] == "exited":
            slot, code = job.slots[message["rank"]], message["code"]
            if slot.incarnation != message["incarnation"] or slot.status in ("empty", "wanted"):
                return
            if code < 0:
                job.evict(slot, f"killed by {signal.Signals(-code).name}", suspect=-code in _CRASHES)
            elif code > 0:
                self.end("error", f"rank {slot.rank} exited with status {code}")
            else:
                job.finish(slot)

    def _from_worker(self, slot: Slot, peer: Peer, message: Message) -> None:
        job = self._job
        assert job is not None
        if slot.worker is not peer:
            return  # Fenced: nothing that it says counts any more.
        slot.heard = time.monotonic()
        if message.get("draining"):
            job.drain(slot)
        match message["kind"]:
            case "beat":
                slot.beat(message, slot.heard)
            case "post" if message["generation"] == job.generation:
                data = encode("post", key=message["key"], value=message["value"])
                for rank in message["ranks"]:
                    if (worker := job.slots[rank].worker) is not None:
                        worker.send_encoded(data)
            case "vote":
                job.vote(slot, message)
            case "broken":
                job.report_broken(message["generation"], message["reason"])
            case "stands":
                peer.send("answer", stands=job.stands(message["generation"]))
            case "device":
                self._bind(job, slot, peer, message)
            case "join":
                self._configure(job, message["settings"])
                job.by_invitation = message["by_invitation"]
                mine = {
                    i: f.model_dump() for i, f in job.faults.items() if f.rank == slot.rank and f.action != "rejoin"
                }
                peer.send("answer", faults=mine, heartbeat=job.settings.resilience.heartbeat_seconds)
                job.ready(slot)
            case "own_group":
                job.own_group = True
                if not job.generation and (gone := [other.rank for other in job.slots if other.status == "empty"]):
                    return self.end("error", f"ranks {gone} were gone before the script made its own process group")
                peer.send("answer", late=job.generation > 0)
            case "fault":
                job.fired(message["index"], message["step"])
                peer.send("answer")
            case "written":
                job.checkpoints.report(slot.rank, message)
            case "drain":
                job.drain(job.slots[message["rank"]])
            case "warning":
                self._log.emit("warning", message=message["message"])
            case "power":
                self._log.emit("power", rank=slot.rank, step=job.step + 1, **message["told"])
            case "unfit":
                job.evict(slot, message["message"])
            case "device_error":
                job.evict(slot, message["message"], suspect=True)
            case "error" if job.members and slot.status != "member":
                job.evict(slot, f"it could not start: {message['message']}")
            case "error":
                self.end(message["status"], message["message"])
            case "done":
                job.finish(slot)

    def _bind(self, job: Membership, slot: Slot, peer: Peer, message: Message) -> None:
        try:
            gpu = job.devices.bind(slot.rank, message["local_rank"], message["visible"])
        except NoGpuError as error:
            return job.evict(slot, str(error))
        if gpu is not None:
            self._log.emit("gpu", rank=slot.rank, host=slot.host, uuid=gpu)
        peer.send("answer", gpu=gpu)

    def _answer(self, job: Membership, request: Message) -> dict[str, Any]:
        """An operator's `status`, `drain` or `join`."""
        if request["kind"] == "status":
            fields = ("rank", "status", "leaving", "pid", "host", "restarts", "activity")
            return {
                "step": job.step,
                "generation": job.generation,
                "checkpoint": job.checkpoints.newest,
                "ranks": [{field: getattr(slot, field) for field in fields} for slot in job.slots],
                "layout": job.journal.layout,
                "last_step": job.journal.last_step,
            }
        if not 0 <= (rank := request["rank"]) < len(job.slots):
            raise InputError(f"there is no rank {rank}; the job's ranks are 0 to {len(job.slots) - 1}")
        slot = job.slots[rank]
        if request["kind"] == "drain":
            if slot.status == "empty":
                raise InputError(f"rank {rank} is not running")
            if [other for other in job.members if not other.leaving] == [slot]:
                raise InputError(f"rank {rank} is the last; send the job SIGTERM to save and stop")
            job.drain(slot)
            return {}
        if slot.status not in ("empty", "wanted"):
            raise InputError(f"rank {rank} is running; drain it first")
        if slot.agent is None:
            return {"launch": self._launch}  # Its host is gone, so the caller becomes its agent.
        job.start(slot)
        return {}
