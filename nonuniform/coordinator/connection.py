"""A blocking connection that carries messages."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from nonuniform.coordinator.secret import TOKEN_BYTES, Proof, WrongSecretError
from nonuniform.errors import InputError
from nonuniform.message import Message, decode, encode

Address = tuple[str, int]
MAX_MESSAGE_BYTES = 1 << 28
_READ_BYTES = 1 << 16
_RETRY_SECONDS = 0.1


def parse_address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    return host.strip("[]"), int(port)


def listen(address: Address) -> socket.socket:
    """The socket on which a coordinator and its successors on this host accept connections."""
    try:
        family, *_, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        return socket.create_server(where, family=family, backlog=4096)
    except OSError as error:
        raise InputError(f"the coordinator cannot listen on {address[0]}:{address[1]}: {error.strerror}") from None


class Route(NamedTuple):
    """A worker's ways to the coordinator."""

    coordinator: Address | None
    """None if it is to use the relay."""
    relay: str
    secret: str

    def connect(self, timeout: float) -> "Connection":
        """Keep trying. Raises `OSError` only if nothing listens, or something else does."""
        while True:
            try:
                if self.coordinator is None:
                    return Connection.to_relay(self.relay, timeout)
                return Connection.to(self.coordinator, self.secret, timeout)
            except (ConnectionRefusedError, WrongSecretError):
                raise
            except OSError:
                time.sleep(_RETRY_SECONDS)


def _read_token(sock: socket.socket) -> bytes:
    token = b""
    while len(token) < TOKEN_BYTES:
        if not (data := sock.recv(TOKEN_BYTES - len(token))):
            raise ConnectionResetError("the connection was closed")
        token += data
    return token


class Connection:
    """Messages over a socket."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._pending = bytearray()

    @classmethod
    def to(cls, address: Address, secret: str, timeout: float) -> "Connection":
        """Connect to a coordinator. Raises `WrongSecretError` unless both ends have the same `secret`."""
        with ExitStack() as unless_proved:
            sock = unless_proved.enter_context(socket.create_connection(address, timeout))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            proof = Proof(secret, _read_token(sock))
            sock.sendall(proof.reply)
            proof.check(_read_token(sock))
            unless_proved.pop_all()
        return cls(sock)

    @classmethod
    def to_relay(cls, address: str, timeout: float) -> "Connection":
        """Connect to this host's agent, and wait until that has a coordinator."""
        with ExitStack() as unless_greeted:
            sock = unless_greeted.enter_context(socket.socket(socket.AF_UNIX))
            sock.connect(address)
            if not sock.recv(1):
                raise ConnectionResetError("the connection was closed")
            sock.settimeout(timeout)
            unless_greeted.pop_all()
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
