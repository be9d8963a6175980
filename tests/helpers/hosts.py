"""Jobs of several agents, and a real etcd for them."""

import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
import stand_in
from harness import COMMAND, ROOT, environment, started, wait_for


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def etcd(folder, host="127.0.0.1", prefix=()):
    """Yields its process, which has its `address`."""
    if shutil.which("etcd") is None:
        pytest.skip("etcd is not installed; Debian's package is etcd-server")
    port, peer_port = free_ports(2)
    url, peer, log = f"http://{host}:{port}", f"http://127.0.0.1:{peer_port}", folder / "etcd.log"
    options = [f"--data-dir={folder}/etcd", f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
    options += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
    options += [f"--initial-cluster=default={peer}", "--logger=zap"]
    with log.open("w") as file, subprocess.Popen([*prefix, "etcd", *options], stderr=file) as process:
        try:
            wait_for(lambda: "serving client traffic" in log.read_text())
            process.address = f"{host}:{port}"
            yield process
        finally:
            process.kill()


def on_host(index, *arguments, hosts=None, master="127.0.0.1", **options):
    """`nonuniform ARGUMENTS` as host `index`. With `hosts`, it is one of so many tasks of Slurm's."""
    variables = {}
    if hosts is not None:
        variables = {"SLURM_PROCID": index, "SLURM_STEP_NUM_TASKS": hosts, "SLURM_STEP_NUM_NODES": hosts}
        variables |= {"MASTER_ADDR": master}
    env = environment(**{name: str(value) for name, value in variables.items()})
    env["PYTHONPATH"] += f":{ROOT}/tests/helpers"
    env[stand_in.GPUS] = ",".join(f"host-{index}-card-{card}" for card in range(2))
    program = [sys.executable, "-m", "stand_in"] if stand_in.is_on() else COMMAND
    return started(*arguments, program=program, env=env, **options)


def lose_host(agent):
    """Kill an agent and all its processes, with none outliving another for long enough to say so."""
    family = [psutil.Process(agent.pid), *psutil.Process(agent.pid).children(recursive=True)]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in family:
            with suppress(psutil.NoSuchProcess):
                act(process)
