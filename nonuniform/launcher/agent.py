"""The agent: it starts one host's workers, reports their deaths at once, and replaces them when told to."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence

from nonuniform.config.schema import Settings, parse
from nonuniform.coordinator import protocol
from nonuniform.coordinator.connection import MAX_MESSAGE_BYTES, Address
from nonuniform.coordinator.protocol import Launch, beat_seconds, coordinator_patience
from nonuniform.coordinator.relay import Relay
from nonuniform.coordinator.server import Coordinator, Outcome
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.fork_server import ForkServer
from nonuniform.message import Message, decode, encode
from nonuniform.metrics.events import Event
from nonuniform.processes import outlive_parent

_EXIT_SECONDS = 10
MOST_DIRECT_RANKS = 256
"""In a larger job, workers reach the coordinator through their agent. They then cannot outlast its hanging."""


def run_job(
    launch: Launch,
    cluster: Cluster,
    coordinator: str | None = None,
    on_event: Callable[[Event], None] | None = None,
    fork_server: ForkServer | None = None,
    on_start: Callable[[], None] = lambda: None,
) -> Outcome:
    """Run this host's share of a job to its end. The coordinator is in this process, unless its address is given."""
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
        self._launch, self._ranks, self._on_event, self._on_start = launch, list(ranks), on_event, on_start
        limits = parse(Settings, launch.settings).resilience
        self._heartbeat, self._startup_seconds = limits.heartbeat_seconds, limits.startup_seconds
        self._run: str | None = None
        self._coordinator: asyncio.StreamWriter | None = None
        self._children: list[tuple[int, int]] = []
        """The rank and incarnation of each running worker."""
        self._cut_off: set[tuple[int, int]] = set()
        """Those that lost the coordinator with an earlier connection. Their exit is no error of the job's."""
        self._terminating = False

    def run(self, address: Address, listen: Address | None = None, fork_server: ForkServer | None = None) -> Outcome:
        with (
            contextlib.nullcontext(fork_server)
            if fork_server
            else ForkServer(self._launch.preload) as self._fork_server
        ):
            return asyncio.run(self._main(address, listen))

    async def _main(self, address: Address, listen: Address | None) -> Outcome:
        loop, own_coordinator, serving = asyncio.get_running_loop(), None, None
        self._ended: asyncio.Future[Outcome] = loop.create_future()
        if listen is not None:
            own_coordinator = Coordinator()
            address = (address[0], (await own_coordinator.listen(listen))[1])
            serving = asyncio.create_task(own_coordinator.run())
        if threading.current_thread() is threading.main_thread():
            loop.add_signal_handler(signal.SIGTERM, self._on_sigterm, own_coordinator)
        self._address = address
        self._relay = Relay(self._write)
        self._relayed = self._launch.world > MOST_DIRECT_RANKS
        self._worker_address = await self._relay.listen() if self._relayed else address
        loop.add_reader(self._fork_server.connection.socket, self._from_fork_server)
        talking = asyncio.create_task(self._stay_connected())
        outcome = Outcome("error", "interrupted")
        try:
            outcome = await self._ended
            return outcome
        finally:
            if own_coordinator is not None and serving is not None:
                own_coordinator.end(*outcome)
                await serving
            talking.cancel()
            await self._reap(_EXIT_SECONDS if outcome.exit_code == 0 else 0)
            self._relay.close()
            loop.remove_reader(self._fork_server.connection.socket)

    def _end(self, status: str, message: str) -> None:
        if not self._ended.done():
            self._ended.set_result(Outcome(status, message))

    def _on_sigterm(self, own_coordinator: Coordinator | None) -> None:
        outlive_parent()  # torchrun may kill it before the save or the handover is over.
        if own_coordinator is not None:
            own_coordinator.stop()
        else:
            self._terminate()

    def _terminate(self) -> None:
        """This host is going away: its ranks hand over their units first."""
        self._terminating = True
        self._tell(protocol.HostLeaving())
        if not self._children:
            self._end("stopped", "")

    async def _stay_connected(self) -> None:
        """A host that was cut off keeps trying. A coordinator that refuses the connection is gone."""
        where = f"{self._address[0]}:{self._address[1]}"
        heard = time.monotonic()
        while time.monotonic() - heard < self._startup_seconds:
            try:
                opening = asyncio.open_connection(*self._address, limit=MAX_MESSAGE_BYTES)
                reader, self._coordinator = await asyncio.wait_for(opening, self._heartbeat)
            except OSError as error:
                if isinstance(error, ConnectionRefusedError) and self._run is not None:
                    break
                await asyncio.sleep(beat_seconds(self._heartbeat))
                continue
            try:
                answered = await self._talk(reader)
            except Exception as error:
                return self._end("error", f"the agent failed: {error!r}")
            finally:
                self._coordinator.close()
                self._coordinator = None
                if self._relayed and not self._ended.done():
                    self._relay.disconnect()
                    self._cut_off = set(self._children)
            if self._ended.done():
                return
            if not answered:
                break  # Its host accepts connections, but the coordinator itself is frozen.
            heard = time.monotonic()
        if self._run is None:
            return self._end("error", f"no coordinator answered at {where}; start `nonuniform store` there")
        self._end(
            "error", f"the coordinator at {where} was lost; run the same command to resume from the last checkpoint"
        )

    async def _talk(self, reader: asyncio.StreamReader) -> bool:
        """Serve one connection until it ends or falls silent. Returns whether the coordinator answered at all."""
        self._tell(protocol.AgentHello(self._launch, self._ranks, self._run, watch=self._on_event is not None))
        answered, silence = False, 0.0
        while silence < coordinator_patience(self._heartbeat):
            try:
                async with asyncio.timeout(beat_seconds(self._heartbeat)):
                    line = await reader.readuntil()
                message = None if line[:1].isdigit() else decode(line)
            except TimeoutError:
                silence += beat_seconds(self._heartbeat)  # Not by the clock, which runs on while a job is suspended.
                continue
            except (OSError, ValueError, EOFError, asyncio.LimitOverrunError):
                break
            answered, silence = True, 0.0
            if message is None:
                self._relay.deliver(line)
                continue
            self._from_coordinator(message)
            if isinstance(message, protocol.End):
                self._relay.deliver_to_all(line)
                break
        return answered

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
            case protocol.Spawn(rank, incarnation):
                assert self._run is not None and self._coordinator is not None
                host = self._coordinator.get_extra_info("sockname")[0]
                self._children.append((rank, incarnation))
                fork = protocol.Fork(
                    rank, incarnation, self._launch, self._worker_address, host, self._run, dict(os.environ)
                )
                self._fork_server.connection.send(fork)
            case protocol.Kill():
                self._fork_server.connection.send(message)
            case protocol.Logged(event) if self._on_event is not None:
                self._on_event(event)
            case protocol.End(status, text):
                self._end(status, text)

    def _from_fork_server(self) -> None:
        try:
            for message in self._fork_server.connection.read():
                if isinstance(message, protocol.Exited):
                    self._children.remove((message.rank, message.incarnation))
                    if (message.rank, message.incarnation) not in self._cut_off:
                        self._tell(message)
                    if self._terminating and not self._children:
                        self._end("stopped", "")
        except ConnectionError:
            self._children.clear()
            asyncio.get_running_loop().remove_reader(self._fork_server.connection.socket)
            self._end("error", "the process that starts the workers has died")

    async def _reap(self, grace: float) -> None:
        """Give the workers `grace` seconds to exit, then end them."""
        for seconds in (grace, 1.0 if grace == 0 else _EXIT_SECONDS):
            deadline = time.monotonic() + seconds
            while self._children and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
            for child in self._children:
                self._fork_server.connection.send(protocol.Kill(*child))
