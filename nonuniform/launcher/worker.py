"""The life of a worker process: connect, run the program, and report how it ended."""

import atexit
import faulthandler
import gc
import os
import pkgutil
import signal
import sys
import traceback
from typing import NoReturn

import torch
from msgspec.structs import replace

from nonuniform.coordinator.client import Client, exit_now
from nonuniform.coordinator.connection import Route
from nonuniform.coordinator.policy import OF_THE_DEVICE, classify
from nonuniform.coordinator.protocol import Failed, Fork, Unfit, Warn
from nonuniform.errors import InputError, JobError
from nonuniform.processes import STACKS_SIGNAL, usable_cores


def main(request: Fork) -> NoReturn:
    launch, rank = request.launch, request.rank
    world, local_world = launch.world, launch.world // launch.hosts
    os.environ.clear()
    os.environ.update(
        request.environment,
        RANK=str(rank),
        WORLD_SIZE=str(world),
        LOCAL_RANK=str(rank % local_world),
        LOCAL_WORLD_SIZE=str(local_world),
        GROUP_RANK=str(rank // local_world),
        GROUP_WORLD_SIZE=str(launch.hosts),
    )
    if "OMP_NUM_THREADS" not in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        torch.set_num_threads(max(usable_cores() // local_world, 1))
    faulthandler.enable(2)  # A native crash is survived, so this is the only trace that it leaves.
    faulthandler.register(STACKS_SIGNAL, 2, chain=True)
    try:
        client = Client(
            Route(request.coordinator, request.relay, request.secret),
            request.run,
            rank,
            request.incarnation,
            world,
            launch.hosts,
        )
    except OSError as error:
        exit_now(1, f"rank {rank} cannot reach the coordinator: {error}")
    client.local_address = request.local_address
    client.make_current()
    signal.signal(signal.SIGTERM, lambda *_: setattr(client, "draining", True))

    try:
        os.chdir(launch.directory)
        pkgutil.resolve_name(launch.function)(launch.argument)
    except SystemExit as error:
        if error.code not in (0, None):
            _fail(client, error)
    except BaseException as error:
        _fail(client, error)
    gc.collect()  # Closes the files that a script left open.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    client.finish()
    exit_now(0)


def _fail(client: Client, error: BaseException) -> NoReturn:
    """Report `error`, and take part in the job's last save. The coordinator's answer ends the process."""
    sys.stdout.flush()
    if client.hint:
        error.add_note(client.hint)
    report = _describe(client.rank, error)
    if client.finished:
        exit_now(1, report.message)
    if isinstance(report, Failed) and client.save_at_end is not None:
        client.send(replace(report, stays=True))
        traceback.clear_frames(error.__traceback__)  # They may hold all the memory that there is.
        try:
            client.save_at_end()
        except BaseException as second:
            client.send(Warn(f"rank {client.rank} could not take part in the last save: {second!r}"))
    client.send(report)
    while True:
        client.wait_until(lambda: False)


def _describe(rank: int, error: BaseException) -> Failed | Unfit:
    if isinstance(error, SystemExit):
        return Failed("error", f"rank {rank} called exit({error.code!r})")
    if isinstance(error, InputError | JobError):
        return Failed("refused" if isinstance(error, InputError) else "error", str(error))
    if (failure := classify(error)) in OF_THE_DEVICE:
        return Unfit(f"its device failed: {error}", failure.name)
    return Failed("error", f"rank {rank} raised an error:\n{''.join(traceback.format_exception(error))}")
