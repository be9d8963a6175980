"""Messages between a job's processes: one JSON object per line. Nothing is ever unpickled."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

Message = dict[str, Any]
Address = tuple[str, int]
MAX_MESSAGE_BYTES = 1 << 28


def encode(kind: str, **fields: Any) -> bytes:
    return json.dumps({"kind": kind, **fields}, separators=(",", ":")).encode() + b"\n"


def parse_address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    return host.strip("[]"), int(port)


def beat_seconds(heartbeat_seconds: float) -> float:
    """How often each end of a connection shows that it is alive."""
    return min(heartbeat_seconds / 5, 1.0)


def coordinator_patience(heartbeat_seconds: float) -> float:
    """How long a silent coordinator is waited for. By then it has evicted whoever waits, if it lives."""
    return max(3 * heartbeat_seconds, 5.0)


class Connection:
    """The blocking end of a connection."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket, self._pending = sock, bytearray()

    @classmethod
    def to(cls, address: Address, timeout: float) -> "Connection":
        sock = socket.create_connection(address, timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return cls(sock)

    def send(self, kind: str, **fields: Any) -> None:
        self.socket.sendall(encode(kind, **fields))

    def read(self) -> Iterator[Message]:
        """The messages completed by one read. Raises `ConnectionError` at the end of the stream."""
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionResetError("the connection was closed")
        self._pending += data
        if b"\n" in data:
            *lines, self._pending = self._pending.split(b"\n")
            yield from map(json.loads, lines)


class Peer:
    """The asyncio end of a connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def send(self, kind: str, **fields: Any) -> None:
        self.send_encoded(encode(kind, **fields))

    def send_encoded(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    def close(self) -> None:
        self._writer.close()

    async def messages(self) -> AsyncIterator[Message]:
        """Ends when the connection does, or when what arrives is not ours."""
        while True:
            try:
                message = json.loads(await self._reader.readline())
            except (OSError, ValueError, RecursionError):
                return
            if not isinstance(message, dict) or "kind" not in message:
                return
            yield message
