"""What a commit costs the real coordinator when its job is large. The ranks are simulated, over loopback."""

import asyncio
import multiprocessing
import resource
import socket
import time

import numpy as np

from benchmarks.bench import Bench, spread
from nonuniform.config.schema import Settings, parse
from nonuniform.coordinator import protocol
from nonuniform.coordinator.connection import Address
from nonuniform.coordinator.server import Coordinator
from nonuniform.message import Message, decode, encode

_STEPS = 12


def coordinator(bench: Bench) -> None:
    """the coordinator's CPU time for a commit, with thousands of simulated ranks"""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for world in (512, 1024, 2048, 4096):
        seconds = np.diff(asyncio.run(_serve(world, bench)))[1:]
        print(f"  {world} ranks: {spread(seconds * 1e3, '.0f')} ms a commit", flush=True)


async def _serve(world: int, bench: Bench) -> list[float]:
    """This process's CPU time at each commit."""
    marks: list[float] = []
    server = Coordinator(lambda event: marks.append(time.process_time()) if event["event"] == "step" else None)
    values = {"parallel": {"dp": world}, "checkpoint": {"every": 0}, "output": bench.folder / f"coordinator-{world}"}
    values["resilience"] = {"heartbeat_seconds": 600}  # One process plays all ranks, and takes long to connect them.
    arguments = (await server.listen(("127.0.0.1", 0)), world, parse(Settings, values).shared())
    ranks = multiprocessing.get_context("fork").Process(target=_play_ranks, args=arguments)
    ranks.start()
    serving = asyncio.create_task(server.run())
    while len(marks) < _STEPS and ranks.is_alive():
        await asyncio.sleep(0.01)
    server.end("done", "")
    await serving
    ranks.kill()
    assert len(marks) == _STEPS
    return marks


class _Connection:
    def __init__(self, address: Address) -> None:
        self._socket = socket.create_connection(address, timeout=120)
        self._lines = self._socket.makefile("rb")

    def send(self, message: Message) -> None:
        self._socket.sendall(encode(message))

    def expect(self, kind: type[Message]) -> bytes:
        return next(line for line in self._lines if line.startswith(kind.__name__.encode()))


def _play_ranks(address: Address, world: int, settings: dict[str, object]) -> None:
    """In each step every rank sends one heartbeat and its vote, as with steps of a second."""
    agent = _Connection(address)
    agent.send(
        protocol.AgentHello(protocol.Launch("", None, world, settings=settings), list(range(world)), None, False)
    )
    run = decode(agent.expect(protocol.Welcome)).run
    workers = [_Connection(address) for _ in range(world)]
    for rank, worker in enumerate(workers):
        worker.send(protocol.WorkerHello(run, rank, incarnation=1, pid=rank, host="simulated"))
        worker.send(protocol.Join(settings, by_invitation=False))
    for worker in workers:
        worker.expect(protocol.NewGeneration)
    for step in range(1, _STEPS + 1):
        report = protocol.Report("step", step)
        for rank, worker in enumerate(workers):
            worker.send(protocol.Heartbeat("compute", ticks=step, behind=False))
            worker.send(protocol.Vote(1, 1, None if rank else report, seconds=1.0, cpu_seconds=1.0, split=(0.2,) * 5))
        for worker in workers:
            worker.expect(protocol.Commit)
    agent.expect(protocol.End)
