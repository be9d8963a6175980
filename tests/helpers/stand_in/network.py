"""Messages between the stand-ins of one machine. One thread sends, receives and runs the kernels."""

import asyncio
import contextlib
import os
import pickle
import threading
from collections import defaultdict


def _address(pid):
    return f"\0nccl-stand-in-{pid}"


class Network:
    """A message is a key and a value. One for a dead process is dropped, with no word to the sender."""

    def __init__(self):
        self.loop = asyncio.new_event_loop()
        self._inboxes = defaultdict(self.loop.create_future)
        self._outboxes = {}
        self._tasks = set()
        threading.Thread(target=self.loop.run_forever, name="stand-in", daemon=True).start()
        self._server = self.start(asyncio.start_unix_server(self._read, _address(os.getpid()))).result()

    def start(self, coroutine):
        """Run `coroutine` on the network's thread. All other methods are for that thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def send(self, pid, key, value):
        if pid not in self._outboxes:
            self._outboxes[pid] = asyncio.Queue()
            self._tasks.add(self.loop.create_task(self._write(pid, self._outboxes[pid])))
        self._outboxes[pid].put_nowait(pickle.dumps((key, value)))

    def expect(self, key):
        """The future value of a message. The first part of a key names its communicator."""
        return self._inboxes[key]

    def discard(self, key):
        self._inboxes.pop(key, None)

    def forget(self, communicator):
        for key in [key for key in self._inboxes if key[0] == communicator]:
            self.discard(key)

    async def _write(self, pid, outbox):
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_unix_connection(_address(pid))

            async def close_when_the_peer_ends():
                with contextlib.suppress(OSError):
                    await reader.read()
                writer.close()

            self._tasks.add(self.loop.create_task(close_when_the_peer_ends()))
            while True:
                data = await outbox.get()
                if not writer.is_closing():
                    writer.write(len(data).to_bytes(8) + data)

    async def _read(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        with contextlib.suppress(asyncio.IncompleteReadError, OSError), contextlib.closing(writer):
            while True:
                size = int.from_bytes(await reader.readexactly(8))
                key, value = pickle.loads(await reader.readexactly(size))
                if not self._inboxes[key].done():
                    self._inboxes[key].set_result(value)
