"""A blocking connection that carries messages."""

import socket
from collections.abc import Iterator

from nonuniform.message import Message, decode, encode

Address = tuple[str, int]
MAX_MESSAGE_BYTES = 1 << 28
_READ_BYTES = 1 << 16


def parse_address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    return host.strip("[]"), int(port)


class Connection:
    """Messages over a socket."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._pending = bytearray()

    @classmethod
    def to(cls, address: Address, timeout: float) -> "Connection":
        sock = socket.create_connection(address, timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return cls(sock)

    def send(self, message: Message) -> None:
        self.socket.sendall(encode(message))

    def read(self) -> Iterator[Message]:
        """The messages completed by one read. Raises `ConnectionError` at the end, and `ValueError` for other data."""
        return map(decode, self.read_lines())

    def read_lines(self) -> list[bytes]:
        if not (data := self.socket.recv(_READ_BYTES)):
            raise ConnectionResetError("the connection was closed")
        lines = data.split(b"\n")
        rest = lines.pop()
        if lines and self._pending:
            lines[0] = bytes(self._pending) + lines[0]
            self._pending.clear()
        self._pending += rest
        if len(self._pending) > MAX_MESSAGE_BYTES:
            raise ValueError(f"a message is over {MAX_MESSAGE_BYTES} bytes")
        return lines
