"""What a commit costs the real coordinator when its job is large. The ranks are simulated, over loopback."""

import asyncio
import multiprocessing
import resource
import time
from multiprocessing.connection import Connection as Pipe

import numpy as np

from benchmarks.bench import Bench, spread
from nonuniform.config.schema import Settings, parse
from nonuniform.coordinator import protocol
from nonuniform.coordinator.connection import Address, Connection, listen
from nonuniform.coordinator.relay import Relay
from nonuniform.coordinator.server import Coordinator
from nonuniform.launcher import uplink
from nonuniform.message import Message, decode, encode

_STEPS = 12
_RUN, _SECRET = "simulated", "00" * 32
_FORK = multiprocessing.get_context("fork")


def coordinator(bench: Bench) -> None:
    """the coordinator's CPU time for a commit, with thousands of simulated ranks"""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for world, local_world in ((512, 8), (1024, 8), (2048, 8), (4096, 8), (4096, 4), (4096, 1)):
        seconds = np.diff(asyncio.run(_serve(world, local_world, bench)))[1:]
        print(f"  {world} ranks, {local_world} a host: {spread(seconds * 1e3, '.0f')} ms a commit", flush=True)


async def _serve(world: int, local_world: int, bench: Bench) -> list[float]:
    """This process's CPU time at each commit. One child runs the hosts' relays, and another plays the ranks."""
    marks: list[float] = []

    def mark(message: Message) -> None:
        if isinstance(message, protocol.Logged) and message.event["event"] == "step":
            marks.append(time.process_time())

    sock = listen(("127.0.0.1", 0))
    server = Coordinator(sock, protocol.Serve(_RUN, _SECRET, enrols=False, watch=True), mark)
    output = bench.folder / f"coordinator-{world}-{local_world}"
    values = {"parallel": {"dp": world}, "checkpoint": {"every": 0}, "output": output}
    values["resilience"] = {"heartbeat_seconds": 600}  # One process plays all ranks, and takes long to connect them.
    launch = protocol.Launch("", None, world, world // local_world, parse(Settings, values).shared())
    address = sock.getsockname()
    receiving, sending = _FORK.Pipe(duplex=False)
    children = [
        _FORK.Process(target=lambda: asyncio.run(_play_hosts(address, launch, sending))),
        _FORK.Process(target=_play_ranks, args=(launch, receiving)),
    ]
    for child in children:
        child.start()
    serving = asyncio.create_task(server.run())
    while len(marks) < _STEPS and all(child.is_alive() for child in children):
        await asyncio.sleep(0.1)
    server.end("done", "")
    for child in children:
        child.kill()
    await serving
    assert len(marks) == _STEPS
    return marks


async def _play_hosts(address: Address, launch: protocol.Launch, to_ranks: Pipe) -> None:
    """Each host is the real relay, with an agent that starts no process."""

    async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, relay: Relay) -> None:
        async for line in reader:
            if line[:1].isdigit():
                relay.deliver(line)
            elif line.startswith(b"Alive"):
                writer.write(line)

    relays, talks = [], []
    for ranks in np.arange(launch.world).reshape(launch.hosts, -1).tolist():
        reader, writer = await uplink.connect(address, _SECRET)
        writer.write(encode(protocol.AgentHello(launch, ranks, None, False)))
        while not isinstance(decode(await reader.readline()), protocol.Welcome):
            pass
        relay = Relay(writer.write)
        relay.connect()
        relays += [await relay.listen()] * len(ranks)
        talks.append(asyncio.create_task(talk(reader, writer, relay)))
    to_ranks.send(relays)
    await asyncio.gather(*talks)


class _Worker:
    def __init__(self, relay: str) -> None:
        self._socket = Connection.to_relay(relay, timeout=120).socket
        self._lines = self._socket.makefile("rb")

    def send(self, message: Message) -> None:
        self._socket.sendall(encode(message))

    def expect(self, kind: type[Message]) -> bytes:
        return next(line for line in self._lines if line.startswith(kind.__name__.encode()))


def _play_ranks(launch: protocol.Launch, from_hosts: Pipe) -> None:
    """In each step every rank sends one heartbeat and its vote, as with steps of a second."""
    workers = [_Worker(relay) for relay in from_hosts.recv()]
    for rank, worker in enumerate(workers):
        worker.send(protocol.WorkerHello(_RUN, rank, incarnation=1, pid=rank, host="simulated"))
        worker.send(protocol.Join(launch.settings, by_invitation=False))
    for worker in workers:
        worker.expect(protocol.NewGeneration)
    for step in range(1, _STEPS + 1):
        report = protocol.Report("step", step)
        for rank, worker in enumerate(workers):
            worker.send(protocol.Heartbeat("compute", ticks=step, behind=False))
            worker.send(protocol.Vote(1, 1, None if rank else report, seconds=1.0, cpu_seconds=1.0, split=(0.2,) * 5))
        for worker in workers:
            worker.expect(protocol.Commit)
    workers[0].expect(protocol.End)
