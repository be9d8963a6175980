"""One connection for all workers of a host, through their agent. It spares the coordinator a send for each rank.

Each worker's connection to its agent is a numbered channel. On the agent's connection to the coordinator, a line
`3,5 MESSAGE` is from or to those channels, and one with no message closes them. Any other line is the agent's own.
"""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress

from nonuniform.coordinator.connection import MAX_MESSAGE_BYTES, Address


class Relay:
    """The agent's end. It passes lines on without reading them, and `send` takes those for the coordinator."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._numbers = itertools.count()
        self._workers: dict[bytes, asyncio.StreamWriter] = {}
        self._server: asyncio.Server | None = None

    async def listen(self) -> Address:
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, limit=MAX_MESSAGE_BYTES, backlog=4096)
        return self._server.sockets[0].getsockname()

    def deliver(self, line: bytes) -> None:
        """Take a relayed line from the coordinator."""
        numbers, _, message = line.partition(b" ")
        for number in numbers.split(b","):
            if (worker := self._workers.get(number)) is None or worker.is_closing():
                continue
            if message.strip():
                worker.write(message)
            else:
                worker.close()

    def deliver_to_all(self, line: bytes) -> None:
        self.deliver(b"%s %s" % (b",".join(self._workers), line))

    def disconnect(self) -> None:
        """Close every channel, because the connection to the coordinator has ended."""
        while self._workers:
            self._workers.popitem()[1].close()

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        self.disconnect()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        number = b"%d" % next(self._numbers)
        self._workers[number] = writer
        # When the loop closes, Python 3.11 would log a traceback for each cancelled channel.
        with suppress(OSError, ValueError, asyncio.CancelledError):
            while (line := await reader.readline()).endswith(b"\n") and number in self._workers:
                self._send(b"%s %s" % (number, line))
        writer.close()
        if self._workers.pop(number, None) is not None:
            self._send(number + b" \n")
