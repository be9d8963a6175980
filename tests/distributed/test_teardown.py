"""What is left of a generation's groups after a failure."""

import os
import signal
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from harness import run_ranks, wait_for
from torch import nn

from nonuniform import AdamW, Batching, Job
from nonuniform.errors import Interrupted


def gloo_workers():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            names.append((task / "comm").read_text().strip())
    return names.count("pt_gloo_runloop")


def freeze_in_a_large_message(_):
    size, limits = 64 << 20, {"heartbeat_seconds": 1}
    job = Job(nn.Linear(1, 1), AdamW(), Batching(2, 1), {"resilience": limits, "parallel": {"dp": 2, "device": "cpu"}})
    group = job.mesh.migration
    assert gloo_workers() == 3
    assert group.communicator._patience == timedelta(hours=1)
    group.communicator._patience = timedelta(seconds=4)
    if job.rank == 1:
        group.start_all_to_all(torch.empty(0, dtype=torch.uint8), [0, 0], [size, 0])
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.5)
    with pytest.raises(Interrupted):
        group.all_to_all(torch.zeros(size, dtype=torch.uint8), [0, size], [0, 0])
    job.orders.clear()
    job.recover()
    wait_for(lambda: gloo_workers() == 1, 3)
    wait_for(lambda: gloo_workers() == 0, 10)


def test_a_message_cut_in_the_middle_holds_one_communicator_until_its_timeout(fork_server):
    _, events = run_ranks(fork_server, freeze_in_a_large_message, 2)
    assert [event["rank"] for event in events if event["event"] == "failure"] == [1]
