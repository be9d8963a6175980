"""A program that starts jobs may have set a default timeout, which makes its new sockets non-blocking."""

import socket

import pytest

from nonuniform.coordinator.protocol import Launch
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.fork_server import ForkServer


@pytest.mark.timeout(60)
def test_a_job_runs_with_one_coordinator():
    log = []
    socket.setdefaulttimeout(300)
    try:
        with ForkServer() as fork_server:
            outcome = run_job(Launch("builtins:print", "ran", 1), Cluster(), None, log.append, fork_server)
    finally:
        socket.setdefaulttimeout(None)
    assert outcome.status == "done" and sum(event["event"] == "coordinator" for event in log) <= 1
