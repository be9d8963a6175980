"""A process that has imported torch once and forks workers in milliseconds. They never outlive it."""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Self

from nonuniform.coordinator.connection import Connection
from nonuniform.coordinator.protocol import Exited, Fork, Kill, Preloaded
from nonuniform.launcher.supervisor import CoordinatorForker
from nonuniform.processes import PYTHON, STACKS_SIGNAL, die_with_parent, python_environment

_PRELOADED = ("torch", "torch._dynamo", "nonuniform.runtime.job", "nonuniform.launcher.worker")
_NO_THREAD_CACHE = "glibc.malloc.tcache_count=0"
"""That cache keeps the scraps between aligned tensors, so that freed ones never merge and a worker's heap grows."""
_STACKS_SECONDS = 0.5
_HAS_ENDED = os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT


class ForkServer:
    """The agent's handle. One fork server can serve one job after another."""

    def __init__(self, preload: Sequence[str] = ()) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*PYTHON, __name__, str(theirs.fileno()), *_PRELOADED, *preload],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={"TORCH_CPP_LOG_LEVEL": "ERROR", "GLIBC_TUNABLES": _NO_THREAD_CACHE, **python_environment()},
                start_new_session=True,  # A terminal's Ctrl-C goes to the agent alone.
            )
        self.connection = Connection(ours)
        self.coordinators = CoordinatorForker()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.coordinators.close()
        self.connection.socket.close()
        self._process.kill()  # The agent has ended its workers, and the fork server may still be importing.
        self._process.wait()


def _serve(agent: Connection, children: dict[int, tuple[int, int]]) -> None:
    wakeup, bell = socket.socketpair()
    bell.setblocking(False)
    signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    agent.send(Preloaded())
    while True:
        readable = select.select([agent.socket, wakeup], [], [])[0]
        if wakeup in readable:
            wakeup.recv(4096)
        while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            agent.send(Exited(*children.pop(ended[0]), os.waitstatus_to_exitcode(ended[1])))
        for request in agent.read() if agent.socket in readable else ():
            match request:
                case Kill(rank, incarnation, stacks):
                    for pid in [pid for pid, child in children.items() if child == (rank, incarnation)]:
                        if stacks:
                            _print_stacks(rank, pid)
                        _kill(pid)
                case Fork(rank, incarnation):
                    if not (pid := os.fork()):
                        _become_worker(request, [agent.socket, wakeup, bell])
                    children[pid] = (rank, incarnation)


def _become_worker(request: Fork, inherited: list[socket.socket]) -> None:
    try:
        os.setpgid(0, 0)  # So that its own children, such as data loaders, can be ended with it.
        die_with_parent()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for sock in inherited:
            sock.close()
        importlib.import_module("nonuniform.launcher.worker").main(request)
    finally:
        os._exit(1)


def _print_stacks(rank: int, pid: int) -> None:
    """Waits for the worker, so that the lines of several do not mix. One that is stopped prints nothing."""
    if os.waitid(os.P_PID, pid, _HAS_ENDED) is not None:
        return
    with contextlib.suppress(OSError):
        os.write(2, f"the stacks of rank {rank}, which is being evicted:\n".encode())
    os.kill(pid, STACKS_SIGNAL)
    deadline = time.monotonic() + _STACKS_SECONDS
    while os.waitid(os.P_PID, pid, _HAS_ENDED) is None and time.monotonic() < deadline:
        time.sleep(0.005)


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _main(descriptor: str, *modules: str) -> None:
    # A scheduler signals every process of the job, and the workers need time to save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # Keeps the collector off the pages that workers share.
    children: dict[int, tuple[int, int]] = {}
    with contextlib.suppress(ConnectionError):
        to_agent = socket.socket(fileno=int(descriptor))
        to_agent.setblocking(True)  # It is not, if the program that made it has set a default timeout.
        _serve(Connection(to_agent), children)
    for pid in children:
        _kill(pid)
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
