"""The two ends of a connection: a blocking one, and the coordinator's, of which one thread serves thousands."""

import asyncio
import resource
import selectors
import socket
from collections.abc import Callable, Iterator

from nonuniform.errors import InputError
from nonuniform.message import Message, decode, encode

Address = tuple[str, int]
MAX_MESSAGE_BYTES = 1 << 28
_READ_BYTES = 1 << 16
_PAUSE_A_PEER = 2e-6
"""The seconds between two rounds of reading, for each peer. A large job's messages are then read in batches."""
_LEAST_PAUSE = 1e-3
_SPARE_DESCRIPTORS = 256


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
        if not (data := self.socket.recv(_READ_BYTES)):
            raise ConnectionResetError("the connection was closed")
        lines = data.split(b"\n")
        rest = lines.pop()
        if lines and self._pending:
            lines[0] = bytes(self._pending) + lines[0]
            self._pending.clear()
        if rest:
            self._pending += rest
            if len(self._pending) > MAX_MESSAGE_BYTES:
                raise ValueError(f"a message is over {MAX_MESSAGE_BYTES} bytes")
        return map(decode, lines)


class Peer(Connection):
    """The coordinator's end of a connection. Sending never blocks."""

    def __init__(
        self, sock: socket.socket, listener: "Listener", on_message: Callable[["Peer", Message], None]
    ) -> None:
        super().__init__(sock)
        self.on_message = on_message
        self.quiet = True
        """Whether nothing has been sent to it since this was last set."""
        self._listener = listener
        self._unsent = bytearray()

    def send(self, message: Message) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        self.quiet = False
        if self._unsent:
            self._unsent += data
        elif (sent := self._send_some(data)) < len(data):
            self._unsent += data[sent:]
            self._listener.selector.modify(self.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, self)

    def flush(self) -> None:
        del self._unsent[: self._send_some(self._unsent)]
        if not self._unsent:
            self._listener.selector.modify(self.socket, selectors.EVENT_READ, self)

    def close(self) -> None:
        if self in self._listener.peers:
            self._listener.peers.remove(self)
            self._listener.selector.unregister(self.socket)
            self.socket.close()

    def _send_some(self, data: bytes | bytearray) -> int:
        try:
            return self.socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)  # The next read reports that the connection is gone.


class Listener:
    """Serves its peers from the running event loop, with one callback for all of them.

    asyncio's own streams would cost several times as much for each message as the coordinator's work on it.
    """

    def __init__(
        self,
        address: Address,
        on_message: Callable[[Peer, Message], None],
        on_close: Callable[[Peer, Exception | None], None],
    ) -> None:
        """`on_message` is each new peer's first handler. `on_close` gets the error of a handler that raised one."""
        try:
            family, *_, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
            self._socket = socket.create_server(where, family=family, backlog=4096)
        except OSError as error:
            raise InputError(f"the coordinator cannot listen on {address[0]}:{address[1]}: {error.strerror}") from None
        self._socket.setblocking(False)
        self.address: Address = self._socket.getsockname()[:2]
        self.peers: set[Peer] = set()
        self.selector = selectors.EpollSelector()
        self.selector.register(self._socket, selectors.EVENT_READ)
        self._on_message, self._on_close = on_message, on_close
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._resume()

    def make_room(self, peers: int) -> None:
        """Raise this process's limit on open files so that it can have so many `peers`."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if (needed := peers + _SPARE_DESCRIPTORS) > hard:
            raise InputError(f"the coordinator needs {needed} open files, but its limit is {hard}; raise `ulimit -Hn`")
        if 2 * needed > soft:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * needed, hard), hard))

    def stop_accepting(self) -> None:
        self.selector.unregister(self._socket)
        self._socket.close()

    def close(self) -> None:
        for peer in list(self.peers):
            peer.close()
        if self._pause is not None:
            self._pause.cancel()
        self._loop.remove_reader(self.selector.fileno())
        self.selector.close()

    def _resume(self) -> None:
        self._loop.add_reader(self.selector.fileno(), self._serve)

    def _serve(self) -> None:
        for key, events in self.selector.select(0):
            if (peer := key.data) is None:
                self._accept()
            elif peer in self.peers:
                if events & selectors.EVENT_WRITE:
                    peer.flush()
                if events & selectors.EVENT_READ:
                    self._read(peer)
        if (pause := len(self.peers) * _PAUSE_A_PEER) >= _LEAST_PAUSE:
            self._loop.remove_reader(self.selector.fileno())
            self._pause = self._loop.call_later(pause, self._resume)

    def _accept(self) -> None:
        while True:
            try:
                sock, _ = self._socket.accept()
            except OSError:
                return
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer = Peer(sock, self, self._on_message)
            self.peers.add(peer)
            self.selector.register(sock, selectors.EVENT_READ, peer)

    def _read(self, peer: Peer) -> None:
        try:
            messages = list(peer.read())
        except BlockingIOError:
            return
        except (OSError, ValueError):
            return self._drop(peer, None)
        try:
            for message in messages:
                peer.on_message(peer, message)
        except Exception as error:
            self._drop(peer, error)

    def _drop(self, peer: Peer, error: Exception | None) -> None:
        try:
            self._on_close(peer, error)
        finally:
            peer.close()
