"""The agent: it starts one host's workers, reports their deaths at once, and replaces them when told to."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from nonuniform.config.schema import Settings, parse
from nonuniform.coordinator import protocol
from nonuniform.coordinator.connection import Address
from nonuniform.coordinator.election import Election, Leader, NoEtcdError, check_client
from nonuniform.coordinator.protocol import MOST_DIRECT_RANKS, Launch, Serve, beat_seconds, coordinator_patience
from nonuniform.coordinator.relay import Relay
from nonuniform.coordinator.run_folder import held
from nonuniform.coordinator.secret import VARIABLE, WrongSecretError
from nonuniform.coordinator.server import DEPOSED, Outcome
from nonuniform.errors import InputError
from nonuniform.launcher import uplink
from nonuniform.launcher.children import Children
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.fork_server import ForkServer
from nonuniform.launcher.supervisor import Supervisor, first_coordinator
from nonuniform.message import Message, decode, encode
from nonuniform.metrics.events import Event
from nonuniform.processes import outlive_parent

_RETRY_SECONDS = 0.05
_LOOKS_A_SECOND = 2000
"""The most that all hosts together ask of etcd while their coordinator is silent."""
_HANDOVER_SECONDS = 2
_RESUME = "run the same command to resume from the last checkpoint"


def run_job(
    launch: Launch,
    cluster: Cluster,
    coordinator: str | None = None,
    on_event: Callable[[Event], None] | None = None,
    fork_server: ForkServer | None = None,
    on_start: Callable[[], None] = lambda: None,
) -> Outcome:
    """Run this host's share of a job to its end. The first host runs the coordinator, unless its address is given."""
    address, listen = cluster.coordinator_address(coordinator)
    agent = Agent(launch, cluster.ranks(launch.world), on_event if cluster.index == 0 else None, on_start)
    return agent.run(address, listen, fork_server)


class Agent:
    def __init__(
        self,
        launch: Launch,
        ranks: Sequence[int],
        on_event: Callable[[Event], None] | None,
        on_start: Callable[[], None] = lambda: None,
    ) -> None:
        """An agent without `ranks` is a spare."""
        self._launch, self._ranks, self._on_event, self._on_start = launch, set(ranks), on_event, on_start
        self._settings = parse(Settings, launch.settings)
        if self._settings.resilience.etcd is not None:
            check_client()
        self._heartbeat = self._settings.resilience.heartbeat_seconds
        self._run: str | None = None
        self._remembered: protocol.Remember | None = None
        self._coordinator: asyncio.StreamWriter | None = None
        self._supervisor: Supervisor | None = None
        self._heard = time.monotonic()
        self._terminating = False

    def run(
        self,
        address: Address,
        listen: Address | None = None,
        fork_server: ForkServer | None = None,
        secret: str | None = None,
    ) -> Outcome:
        """Work for the coordinator at `address`. With `listen`, start that here first."""
        self._address = self._first_address = address
        self._secret = secret
        with contextlib.ExitStack() as self._until_end:
            self._fork_server = fork_server or self._until_end.enter_context(ForkServer(self._launch.preload))
            return asyncio.run(self._main(listen))

    async def _main(self, listen: Address | None) -> Outcome:
        loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[Outcome] = loop.create_future()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        if listen is not None:
            serve = first_coordinator(shared=len(self._ranks) < self._launch.world)
            self._address = self._first_address = (self._address[0], self._supervise(listen, serve).address[1])
            self._secret = serve.secret
        if threading.current_thread() is threading.main_thread():
            loop.add_signal_handler(signal.SIGTERM, self._on_sigterm)
        self._relay = Relay(self._write)
        self._relay_address = await self._relay.listen()
        self._children = Children(self._fork_server, self._on_exit, self._end)
        self._start("talking", self._stay_connected())
        outcome = Outcome("error", "interrupted")
        try:
            outcome = await self._ended
        finally:
            await self._dismiss_coordinator(outcome)
            for task in self._tasks.values():
                task.cancel()
            late_error = await self._children.reap(patiently=outcome.exit_code == 0)
            self._relay.close()
        return outcome if late_error is None or outcome.exit_code else Outcome("error", late_error)

    def _start(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` in place of the task of that name. An error in it ends this agent."""

        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) is not None:
                self._end(
                    *("refused", str(error))
                    if isinstance(error, InputError)
                    else ("error", f"the agent failed: {error!r}")
                )

        if name in self._tasks:
            self._tasks[name].cancel()
        self._tasks[name] = asyncio.create_task(work)
        self._tasks[name].add_done_callback(check)

    def _end(self, status: str, message: str) -> None:
        if not self._ended.done():
            self._ended.set_result(Outcome(status, message))

    def _supervise(self, listen: Address, serve: Serve) -> Supervisor:
        supervisor = self._supervisor = Supervisor(self._fork_server.coordinators, listen, serve)

        async def run() -> None:
            outcome = await supervisor.run()
            self._supervisor = None
            if outcome.status != DEPOSED:
                self._end(*outcome)

        self._start("supervising", run())
        return supervisor

    async def _dismiss_coordinator(self, outcome: Outcome) -> None:
        """If other hosts can take over, the job does not end with this one."""
        if self._supervisor is None:
            return
        if self._settings.resilience.etcd is None or self._run is None or outcome.message == "interrupted":
            self._supervisor.end(outcome)
            await asyncio.wait([self._tasks["supervising"]])
        else:
            stopping = self._remembered is not None and self._remembered.record.stopping
            await asyncio.wait([self._tasks["supervising"]], timeout=None if stopping else _HANDOVER_SECONDS)

    def _on_sigterm(self) -> None:
        outlive_parent()  # torchrun may kill it before the save or the handover is over.
        if self._supervisor is not None and (self._settings.resilience.etcd is None or self._run is None):
            return self._supervisor.stop()
        self._terminating = True  # This host is going away: its ranks hand over their units first.
        self._tell(protocol.HostLeaving())
        self._leave_if_empty()

    def _leave_if_empty(self) -> None:
        if self._terminating and not self._children.running:
            self._end("stopped", "")

    def _on_exit(self, exited: protocol.Exited) -> None:
        self._tell(exited)
        self._leave_if_empty()

    async def _stay_connected(self) -> None:
        """A host that was cut off keeps trying. Without etcd, a coordinator that refuses the connection is gone."""
        where, denied = "{}:{}".format(*self._address), None
        while time.monotonic() - self._heard < self._settings.resilience.startup_seconds:
            try:
                async with asyncio.timeout(coordinator_patience(self._heartbeat)):
                    self._secret = self._secret or await uplink.find_secret(self._address, self._settings.output)
                    reader, writer = await uplink.connect(self._address, self._secret)
            except OSError as error:
                gone = isinstance(error, ConnectionRefusedError | WrongSecretError)
                if gone and self._run is not None and self._settings.resilience.etcd is None:
                    break
                if isinstance(error, WrongSecretError) and self._run is None:
                    denied = denied or time.monotonic()  # The file may take a while to show on this host.
                    if time.monotonic() - denied > coordinator_patience(self._heartbeat):
                        mend = f"all hosts must share the job's output, or have the same {VARIABLE}"
                        raise InputError(f"this host lacks the secret of the job at {where}; {mend}") from None
                await asyncio.sleep(_RETRY_SECONDS if self._supervisor else beat_seconds(self._heartbeat))
                continue
            self._coordinator, self._host = writer, writer.get_extra_info("sockname")[0]
            try:
                await self._talk(reader)
            finally:
                writer.close()
                if self._coordinator is writer and not self._ended.done():
                    self._disconnect()
            if self._ended.done():
                return
        if self._run is None:
            return self._end("error", f"no coordinator answered at {where}; start `nonuniform store` there")
        self._end("error", f"the coordinator at {where} was lost; {_RESUME}")

    def _disconnect(self) -> None:
        self._coordinator = None
        self._relay.disconnect()

    async def _talk(self, reader: asyncio.StreamReader) -> None:
        """Serve one connection until it ends or falls silent."""
        hosting = self._supervisor is not None and self._supervisor.address[1] == self._address[1]
        watch, children = self._on_event is not None, self._children
        kept = list(children.slots.values()), children.unreported_exits(), self._remembered
        self._tell(protocol.AgentHello(self._launch, sorted(self._ranks), self._run, watch, hosting, *kept))
        if self._terminating:
            self._tell(protocol.HostLeaving())
        self._relay.connect()
        silence = 0.0
        while silence < coordinator_patience(self._heartbeat):
            try:
                async with asyncio.timeout(beat_seconds(self._heartbeat)):
                    line = await reader.readuntil()
                message = None if line[:1].isdigit() else decode(line)
            except TimeoutError:
                silence += beat_seconds(self._heartbeat)  # Not by the clock, which runs on while a job is suspended.
                continue
            except (OSError, ValueError, EOFError, asyncio.LimitOverrunError):
                return
            self._heard, silence = time.monotonic(), 0.0
            if message is None:
                self._relay.deliver(line)
                continue
            self._from_coordinator(message)
            if isinstance(message, protocol.End):
                return self._relay.deliver_to_all(line)

    async def _follow(self, etcd: str, run: str) -> None:
        """While the coordinator is silent, ask etcd who is in office. If nobody is, stand for it."""
        election = Election(etcd, run, self._heartbeat)
        self._fork_server.coordinators.prepare("etcd3gw")
        warned_after = None
        while True:
            await asyncio.sleep(max(_RETRY_SECONDS, self._launch.hosts / _LOOKS_A_SECOND))
            if self._coordinator is not None and time.monotonic() - self._heard < 0.6 * self._heartbeat:
                continue
            try:
                found = await asyncio.to_thread(election.look)
            except NoEtcdError:
                if self._on_event is not None and warned_after != self._heard:
                    warned_after, text = self._heard, f"the job waits for etcd at {etcd}, since it has no coordinator"
                    self._on_event({"event": "warning", "time": time.time(), "message": text})
                continue
            if isinstance(found, protocol.End):
                return self._end(found.status, found.message)
            if isinstance(found, Leader) and (address := found.address or self._first_address) != self._address:
                self._address = address
                self._disconnect()
                self._start("talking", self._stay_connected())
            elif found is None and self._supervisor is None and self._secret:
                serve = Serve(run, self._secret, enrols=False, successor=True, elected=True, etcd=etcd)
                serve.hosts, serve.heartbeat_seconds = self._launch.hosts, self._heartbeat
                self._supervise((self._host, 0), serve)

    def _tell(self, message: Message) -> None:
        self._write(encode(message))

    def _write(self, line: bytes) -> None:
        if self._coordinator is not None and not self._coordinator.is_closing():
            self._coordinator.write(line)

    def _from_coordinator(self, message: Message) -> None:
        match message:
            case protocol.Alive(seconds):
                self._heartbeat = seconds
                self._tell(message)
            case protocol.Welcome(run) if self._run is None:
                self._run = run
                self._on_start()
            case protocol.Remember():
                self._remember(message)
            case protocol.Slot():
                self._ranks.add(message.rank)
                self._children.slots[message.rank] = message
            case protocol.Spawn(rank, incarnation):
                assert self._run is not None and self._secret is not None
                direct = self._launch.world <= MOST_DIRECT_RANKS
                route = self._address if direct else None, self._relay_address, self._secret
                self._children.fork(
                    protocol.Fork(rank, incarnation, self._launch, *route, self._host, self._run, dict(os.environ))
                )
            case protocol.Kill():
                self._children.kill(message)
            case protocol.Logged(event) if self._on_event is not None:
                self._on_event(event)
            case protocol.End(status, text):
                self._end(status, text)

    def _remember(self, message: protocol.Remember) -> None:
        known, self._remembered = self._remembered and self._remembered.record.settings, message
        if known or message.record.settings is None or self._run is None:
            return
        self._settings = parse(Settings, message.record.settings)  # A script's come late.
        self._heartbeat = self._settings.resilience.heartbeat_seconds
        if self._settings.output is not None:
            self._until_end.enter_context(held(self._settings.output))
        if (etcd := self._settings.resilience.etcd) is not None:
            self._start("following", self._follow(etcd, self._run))
