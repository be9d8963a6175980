"""One connection for all workers of a host, through their agent. It spares the coordinator a send for each rank.

Each worker's connection to its agent is a numbered channel. On the agent's connection to the coordinator, a line
`3,5 MESSAGE` is from or to those channels, and one with no message closes them. Any other line is the agent's own.
"""

import asyncio
import itertools
import os
import socket
import struct
import uuid
from collections.abc import Callable
from contextlib import suppress

from nonuniform.coordinator.connection import MAX_MESSAGE_BYTES


class Relay:
    """The agent's end. It passes lines on without reading them, and `send` takes those for the coordinator."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._numbers = itertools.count()
        self._workers: dict[bytes, asyncio.StreamWriter] = {}
        self._server: asyncio.Server | None = None
        self._connected = asyncio.Event()

    async def listen(self) -> str:
        """Returns the address: a Unix socket without a file, which serves this user's processes only."""
        address = f"\0nonuniform-{uuid.uuid4().hex}"
        self._server = await asyncio.start_unix_server(self._serve, address, limit=MAX_MESSAGE_BYTES, backlog=4096)
        return address

    def connect(self) -> None:
        """Let workers in, because the agent has a coordinator."""
        self._connected.set()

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
        self._connected.clear()
        while self._workers:
            self._workers.popitem()[1].close()

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        self.disconnect()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] != os.geteuid():
            return writer.close()
        number = b"%d" % next(self._numbers)
        # When the loop closes, Python 3.11 would log a traceback for each cancelled channel.
        with suppress(OSError, ValueError, asyncio.CancelledError):
            while not self._connected.is_set():
                await self._connected.wait()
            self._workers[number] = writer
            writer.write(b"\n")
            while (line := await reader.readline()).endswith(b"\n") and number in self._workers:
                self._send(b"%s %s" % (number, line))
        writer.close()
        if self._workers.pop(number, None) is not None:
            self._send(number + b" \n")
