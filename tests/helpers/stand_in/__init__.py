"""A stand-in for NCCL and CUDA's streams, on CPUs. It carries real data between real processes.

Preload this package in a fork server. A worker then sees the stand-in's GPUs if its environment has the variables of
`environment`, and the real ones otherwise. `check` raises if the job broke one of NCCL's rules.

`library` has the rules, each with its source. Sources are files of NCCL 2.28.9 and its user guide.
"""

import os
import time
from functools import cache
from pathlib import Path

import torch
from nccl.bindings import nccl

from moe.layers import dispatcher
from nonuniform.comm import gpu
from nonuniform.coordinator.client import Client, Generation
from nonuniform.coordinator.protocol import NewGeneration
from stand_in import library
from stand_in.record import FOLDER, check, count_junk, violate
from stand_in.streams import Cuda

__all__ = ["activate", "check", "count_junk", "environment", "is_on"]

GPUS = "STAND_IN_GPUS"
LATE_SECONDS = 0.1
"""How much later the odd ranks hear of a new generation. Meanwhile they read the junk of the others' aborts."""


def environment(folder, gpus=8):
    """The variables that put a job on the stand-in. Its workers keep their records in `folder`."""
    return {FOLDER: str(folder), GPUS: ",".join(f"card-{index}" for index in range(gpus))}


def is_on():
    return FOLDER in os.environ


@cache
def activate():
    """Replace the functions of the real bindings, whose types stay, and `torch.cuda`. Returns the library."""
    cuda = Cuda(lambda: [name for name in os.environ[GPUS].split(",") if name])
    stand_in = library.Library(cuda)
    for name in library.FUNCTIONS:
        assert hasattr(nccl, name), name
        setattr(nccl, name, getattr(stand_in, name))
    nccl.NCCLError = library.NCCLError
    gpu.cuda = cuda
    gpu.device = lambda index: torch.device("cpu")
    dispatcher.ROWS_FOR_HALVES = 0  # So that tiny jobs send their tokens as a GPU's do.
    _watch_votes(cuda)
    _delay_news()
    return stand_in


def _watch_votes(cuda):
    vote = Generation.vote

    def watched(generation, *arguments, **fields):
        # On a GPU the host runs ahead of every wait. Only a synchronisation tells it that the work has ended.
        if not cuda.synchronized:
            violate("a rank voted without synchronising with its device")
        cuda.cached = True
        return vote(generation, *arguments, **fields)

    Generation.vote = watched


def _delay_news():
    handle = Client._handle

    def late(client, message):
        if isinstance(message, NewGeneration) and message.number > 1:
            if library.JUNK in os.environ:  # The test is about junk, so the machine's load must not decide on it.
                _wait_until(lambda: count_junk(Path(os.environ[FOLDER])) if client.rank % 2 else _is_stuck())
            elif client.rank % 2:
                time.sleep(LATE_SECONDS)
        handle(client, message)

    Client._handle = late


def _is_stuck():
    def kernels():
        return {kernel for communicator in list(activate().communicators) for kernel in list(communicator.queue)}

    before = kernels()
    time.sleep(2 * LATE_SECONDS)
    return before & kernels()


def _wait_until(condition, seconds=3):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def _visible(real=gpu.visible):
    if is_on():
        activate()
    return real()


gpu.visible = _visible
