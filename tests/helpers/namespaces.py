"""Hosts for tests, made of network namespaces."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
from harness import wait_for

HEAD = "10.77.0.1"


class Namespace:
    """A host called localhost. It ends with `stack`, as do the processes that were started in it."""

    def __init__(self, stack):
        if subprocess.run("unshare --net --uts ip link add p type bridge", shell=True, capture_output=True).returncode:
            pytest.skip("this user cannot make network namespaces")
        holder = ["unshare", "--net", "--uts", "sh", "-c", "hostname localhost && echo ready && exec cat"]
        process = stack.enter_context(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert process.stdout.readline() == b"ready\n"
        self.pid = process.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--uts"]
        self._name = os.readlink(f"/proc/{self.pid}/ns/net")
        stack.callback(wait_for, lambda: not self._kill_all())
        self.ip("link set lo up")

    def ip(self, line):
        subprocess.run([*self.enter, "ip", *line.split()], check=True, timeout=20)

    def pids(self):
        """Of the live processes that were started in it, orphans included."""
        found = set()
        for pid in psutil.pids():
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/net") == self._name:
                    found.add(pid)
        return found - {self.pid}

    def _kill_all(self):
        pids = self.pids()
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return pids


@contextmanager
def network_of(count):
    """A head node with a bridge, and `count` hosts on it: 10.77.0.10, 10.77.0.11 and so on."""
    with ExitStack() as stack:
        head, *hosts = (Namespace(stack) for _ in range(1 + count))
        for line in ("link add switch type bridge", f"addr add {HEAD}/24 dev switch", "link set switch up"):
            head.ip(line)
        for index, host in enumerate(hosts):
            head.ip(f"link add port{index} type veth peer name wire netns {host.pid}")
            head.ip(f"link set port{index} master switch up")
            host.ip(f"addr add 10.77.0.1{index}/24 dev wire")
            host.ip("link set wire up")
        yield head, hosts
