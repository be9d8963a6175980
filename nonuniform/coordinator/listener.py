"""The coordinator's end of its connections. One thread serves thousands of peers, and never blocks on one."""

import asyncio
import resource
import selectors
import socket
from collections.abc import Callable
from contextlib import suppress

from nonuniform.coordinator.connection import Connection
from nonuniform.coordinator.secret import PROOF_SECONDS, REPLY_BYTES, Gate, new_token
from nonuniform.errors import InputError
from nonuniform.message import Message, decode, encode

_PAUSE_A_PEER = 2e-6
"""The seconds between two rounds of reading, for each peer. A large job's messages are then read in batches."""
_LEAST_PAUSE = 1e-3
_SPARE_DESCRIPTORS = 256
_LEAST_STRANGERS = 128
OWN = b""
"""The channel of the process that made the connection. An agent's workers have numbered ones; see `relay`."""


class Peer:
    """A process that the coordinator talks to: one channel of a connection."""

    __slots__ = ("_link", "channel", "on_message", "quiet")

    def __init__(self, link: "_Link", channel: bytes, on_message: Callable[["Peer", Message], None]) -> None:
        self._link, self.channel = link, channel
        self.on_message = on_message
        self.quiet = True
        """Whether nothing has been sent to it since this was last set."""

    def send(self, message: Message) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, data: bytes) -> None:
        """Peers of one host that are given the same `data` object in a row share one line."""
        self.quiet = False
        self._link.queue(self.channel, data)

    def handle(self, message: Message) -> None:
        """Pass on a message from it that was held back."""
        self._link.handle(self, message)

    def close(self) -> None:
        """End the channel. The end of an agent's own is that of its workers' too."""
        self._link.drop(self, None)


class Listener:
    """Serves its peers from the running event loop, with one callback for all of them.

    asyncio's own streams would cost several times as much for each message as the coordinator's work on it.
    """

    def __init__(
        self,
        sock: socket.socket,
        gate: Gate,
        on_message: Callable[[Peer, Message], None],
        on_close: Callable[[Peer, Exception | None], None],
    ) -> None:
        """`on_message` is each new peer's first handler. `on_close` gets the error, if one ended the connection."""
        self._socket, self._gate = sock, gate
        self._socket.setblocking(False)
        self.peers: set[Peer] = set()
        self.on_message, self.on_close = on_message, on_close
        self.is_deaf = False
        """Whether messages are dropped, as they are once the job has ended."""
        self.before_reading: Callable[[], None] = lambda: None
        self.selector = selectors.EpollSelector()
        self.selector.register(self._socket, selectors.EVENT_READ)
        self.strangers: dict[_Stranger, None] = {}
        """Oldest first."""
        self._most_strangers = _LEAST_STRANGERS
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._resume()

    def make_room(self, connections: int) -> None:
        """Raise this process's limit on open files so that it can have so many `connections`, and as many strangers."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if (needed := 2 * connections + _LEAST_STRANGERS + _SPARE_DESCRIPTORS) > hard:
            raise InputError(f"the coordinator needs {needed} open files, but its limit is {hard}; raise `ulimit -Hn`")
        if needed > soft:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        self._most_strangers = _LEAST_STRANGERS + connections

    def stop_accepting(self) -> None:
        self.selector.unregister(self._socket)
        self._socket.close()
        for stranger in list(self.strangers):
            stranger.close()

    def flush(self) -> None:
        """Send what is queued now, and not once the loop is free."""
        for link in {peer._link for peer in self.peers}:
            link.flush()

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
        self.before_reading()
        for key, events in self.selector.select(0):
            if key.data is None:
                self._accept()
                continue
            if events & selectors.EVENT_WRITE:
                key.data.flush()
            if events & selectors.EVENT_READ:
                key.data.receive()
        if (pause := len(self.peers) * _PAUSE_A_PEER) >= _LEAST_PAUSE:
            self._loop.remove_reader(self.selector.fileno())
            self._pause = self._loop.call_later(pause, self._resume)

    def _accept(self) -> None:
        # A few at a time, so that the job's own connections can prove themselves before a flood displaces them.
        for _ in range(_LEAST_STRANGERS // 4):
            try:
                sock, _ = self._socket.accept()
            except OSError:
                return
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if len(self.strangers) >= self._most_strangers:
                next(iter(self.strangers)).close()
            _Stranger(sock, self, self._gate)


class _Stranger:
    """A connection that has not proved the secret. No more than that proof is read from it."""

    def __init__(self, sock: socket.socket, listener: Listener, gate: Gate) -> None:
        self._socket, self._listener, self._gate = sock, listener, gate
        self._challenge, self._reply = new_token(), b""
        self._deadline = asyncio.get_running_loop().call_later(PROOF_SECONDS, self.close)
        listener.strangers[self] = None
        listener.selector.register(sock, selectors.EVENT_READ, self)
        with suppress(OSError):  # The next read reports it.
            sock.send(self._challenge)

    def receive(self) -> None:
        if self not in self._listener.strangers:
            return
        try:
            self._reply += (data := self._socket.recv(REPLY_BYTES - len(self._reply)))
            if data and len(self._reply) < REPLY_BYTES:
                return
            answer, proved = self._gate.answer(self._challenge, self._reply) if data else (b"", False)
            self._socket.send(answer)
        except BlockingIOError:
            return
        except OSError:
            proved = False
        if not proved:
            return self.close()
        self._forget()
        self._listener.selector.register(self._socket, selectors.EVENT_READ, _Link(self._socket, self._listener))

    def close(self) -> None:
        self._forget()
        self._socket.close()

    def _forget(self) -> None:
        self._deadline.cancel()
        del self._listener.strangers[self]
        self._listener.selector.unregister(self._socket)


class _Link(Connection):
    """One connection, with a peer for each of its channels."""

    def __init__(self, sock: socket.socket, listener: Listener) -> None:
        super().__init__(sock)
        self._listener, self._loop = listener, asyncio.get_running_loop()
        self._peers: dict[bytes, Peer] = {}
        self._queued: list[tuple[list[bytes], bytes]] = []
        """Messages with their channels. They are sent together, once the loop is free."""
        self._unsent = bytearray()
        self._blocked = False
        self._add(OWN)

    def queue(self, channel: bytes, data: bytes) -> None:
        if not self._queued:
            self._loop.call_soon(self.flush)
        elif channel and (last := self._queued[-1])[1] is data and last[0][0]:
            return last[0].append(channel)
        self._queued.append(([channel], data))

    def flush(self) -> None:
        queued, self._queued = self._queued, []
        if self.socket.fileno() < 0:
            return
        for channels, data in queued:
            self._unsent += b"%s %s" % (b",".join(channels), data) if channels[0] else data
        try:
            del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # The next read reports that the connection is gone.
        if self._blocked != bool(self._unsent):
            self._blocked = bool(self._unsent)
            events = selectors.EVENT_READ | selectors.EVENT_WRITE * self._blocked
            self._listener.selector.modify(self.socket, events, self)

    def receive(self) -> None:
        if (own := self._peers.get(OWN)) is None:
            return
        try:
            lines = self.read_lines()
        except BlockingIOError:
            return
        except (OSError, ValueError):
            return self.drop(own, None)
        for line in lines:
            peer = own
            if line[:1].isdigit():
                channel, _, line = line.partition(b" ")
                peer = self._peers.get(channel) or self._add(channel)
            if line:
                self.handle(peer, line)
            else:
                self.drop(peer, None)
            if not self._peers:
                return

    def handle(self, peer: Peer, message: bytes | Message) -> None:
        try:
            if self._peers.get(peer.channel) is peer and not self._listener.is_deaf:
                peer.on_message(peer, decode(message) if isinstance(message, bytes) else message)
        except Exception as error:
            self.drop(peer, error)

    def drop(self, peer: Peer, error: Exception | None) -> None:
        if self._peers.get(peer.channel) is not peer:
            return
        del self._peers[peer.channel]
        self._listener.peers.remove(peer)
        self._listener.on_close(peer, error)
        if peer.channel:
            return self.queue(peer.channel, b"\n")
        for relayed in list(self._peers.values()):
            self.drop(relayed, None)
        self.flush()
        self._listener.selector.unregister(self.socket)
        self.socket.close()

    def _add(self, channel: bytes) -> Peer:
        peer = self._peers[channel] = Peer(self, channel, self._listener.on_message)
        self._listener.peers.add(peer)
        return peer
