"""An agent's record of its workers' processes."""

import asyncio
import signal
import time
from collections.abc import Callable

from nonuniform.coordinator.protocol import Exited, Fork, Kill, Slot
from nonuniform.launcher.fork_server import ForkServer

_EXIT_SECONDS = 10


class Children:
    """Make it inside the event loop."""

    def __init__(
        self, fork_server: ForkServer, on_exit: Callable[[Exited], None], end: Callable[[str, str], None]
    ) -> None:
        self._connection, self._on_exit, self._end = fork_server.connection, on_exit, end
        self.running: set[tuple[int, int]] = set()
        """The rank and incarnation of each."""
        self.slots: dict[int, Slot] = {}
        """What the coordinator has last said of each rank."""
        self._exits: dict[int, Exited] = {}
        asyncio.get_running_loop().add_reader(self._connection.socket, self._read)

    def fork(self, request: Fork) -> None:
        self.running.add((request.rank, request.incarnation))
        self._connection.send(request)

    def kill(self, request: Kill) -> None:
        self._connection.send(request)

    def unreported_exits(self) -> list[Exited]:
        """Those that no coordinator has acted on. A worker whose `Spawn` never came counts as killed."""
        occupied = [(slot.rank, slot.incarnation) for slot in self.slots.values() if slot.status == "occupied"]
        return [Exited(*child, self._code(*child)) for child in occupied if child not in self.running]

    async def reap(self, patiently: bool) -> str | None:
        """End the workers. Returns the error of one that had left the job, and failed in work of its own."""
        finished = {(slot.rank, slot.incarnation) for slot in self.slots.values() if slot.status == "finished"}
        while patiently and self.running & finished:
            await asyncio.sleep(0.01)
        for seconds in (_EXIT_SECONDS, _EXIT_SECONDS) if patiently else (0, 1):
            deadline = time.monotonic() + seconds
            while self.running and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
            for child in self.running:
                self.kill(Kill(*child))
        asyncio.get_running_loop().remove_reader(self._connection.socket)
        failed = [(rank, code) for rank, incarnation in sorted(finished) if (code := self._code(rank, incarnation)) > 0]
        return "rank {} exited with status {} after it had left the job".format(*failed[0]) if failed else None

    def _code(self, rank: int, incarnation: int) -> int:
        exited = self._exits.get(rank)
        return exited.code if exited is not None and exited.incarnation == incarnation else -signal.SIGKILL

    def _read(self) -> None:
        try:
            for message in self._connection.read():
                if isinstance(message, Exited) and (child := (message.rank, message.incarnation)) in self.running:
                    self.running.remove(child)
                    self._exits[message.rank] = message
                    self._on_exit(message)
        except ConnectionError:
            self.running.clear()
            asyncio.get_running_loop().remove_reader(self._connection.socket)
            self._end("error", "the process that starts the workers has died")
