"""Running a user's script as a worker, as `python SCRIPT ARGS` under torchrun would."""

import os
import runpy
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nonuniform.launcher.cluster import Cluster


@contextmanager
def rendezvous(cluster: Cluster) -> Iterator[None]:
    """Give the workers a store for a script's own `init_process_group`, unless a launcher has named one."""
    if cluster.agents > 1:
        yield
        return
    from torch.distributed import TCPStore

    # Left to itself, rank 0 would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ.setdefault("TORCHELASTIC_RESTART_COUNT", "0")
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    yield
    del store


def run_script(arguments: Sequence[str]) -> None:
    """`arguments` are those of `python`: `SCRIPT ARGS` or `-m MODULE ARGS`."""
    from nonuniform.launcher.script_group import intercept

    intercept()
    if arguments[0] == "-m":
        sys.argv = list(arguments[1:])
        sys.path.insert(0, os.getcwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(arguments)
        sys.path.insert(0, os.path.dirname(os.path.realpath(arguments[0])))
        runpy.run_path(arguments[0], run_name="__main__")
