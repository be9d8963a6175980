"""The process from which coordinators are forked, so that a successor starts in milliseconds, from the same code.

Each request is two descriptors: the listening socket, and a connection to the supervisor, which then sends `Serve`.
"""

import asyncio
import contextlib
import importlib
import os
import signal
import socket
import sys
import traceback

from nonuniform.coordinator.protocol import End, Serve, Serving, Stop
from nonuniform.coordinator.server import Coordinator
from nonuniform.message import decode, encode
from nonuniform.processes import die_with_parent


async def _serve(listening: socket.socket, supervisor: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=supervisor)
    writer.write(encode(Serving(os.getpid())))
    serve = decode(await reader.readline())
    assert isinstance(serve, Serve)
    coordinator = Coordinator(listening, serve, lambda message: writer.write(encode(message)))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, coordinator.stop)

    async def obey() -> None:
        with contextlib.suppress(OSError):
            async for line in reader:
                match decode(line):
                    case Stop():
                        coordinator.stop()
                    case End(status, message):
                        coordinator.end(status, message)
        os._exit(1)

    obeying = asyncio.create_task(obey())
    await coordinator.run()
    obeying.cancel()
    writer.close()
    await writer.wait_closed()


def _main(descriptor: str, *modules: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler signals every process of the job.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for module in modules:
        importlib.import_module(module)
    requests = socket.socket(fileno=int(descriptor))
    requests.setblocking(True)  # It is not, if the program that made it has set a default timeout.
    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        sockets = [socket.socket(fileno=number) for number in descriptors]
        if not os.fork():
            try:
                die_with_parent()
                requests.close()
                asyncio.run(_serve(*sockets))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        for sock in sockets:
            sock.close()


if __name__ == "__main__":
    _main(*sys.argv[1:])
