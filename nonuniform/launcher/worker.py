"""The life of a worker process: connect, run the program, and report how it ended."""

import atexit
import faulthandler
import gc
import os
import pkgutil
import signal
import sys
import threading
import traceback
from typing import NoReturn

import torch

from nonuniform.coordinator.client import Client, exit_now
from nonuniform.coordinator.protocol import Failed, Fork, Unfit
from nonuniform.errors import InputError, JobError
from nonuniform.processes import usable_cores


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
    os.chdir(launch.directory)
    if "OMP_NUM_THREADS" not in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        torch.set_num_threads(max(usable_cores() // local_world, 1))
    faulthandler.enable(2)  # A native crash is survived, so this is the only trace that it leaves.
    try:
        client = Client(request.coordinator, request.run, rank, request.incarnation, world, launch.hosts)
    except OSError as error:
        exit_now(1, f"rank {rank} cannot reach the coordinator: {error}")
    client.local_address = request.local_address
    client.make_current()
    signal.signal(signal.SIGTERM, lambda *_: setattr(client, "draining", True))

    try:
        pkgutil.resolve_name(launch.function)(launch.argument)
    except SystemExit as error:
        if error.code not in (0, None):
            _fail(client, Failed("error", f"rank {rank} called exit({error.code!r})"))
    except (InputError, JobError) as error:
        _fail(client, Failed("refused" if isinstance(error, InputError) else "error", str(error)))
    except torch.AcceleratorError as error:
        _fail(client, Unfit(f"its device failed: {error}", suspect=True))
    except BaseException:
        _fail(client, Failed("error", f"rank {rank} raised an error:\n{traceback.format_exc()}"))
    gc.collect()  # Closes the files that a script left open.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    client.finish()
    exit_now(0)


def _fail(client: Client, reason: Failed | Unfit) -> NoReturn:
    sys.stdout.flush()
    client.send(reason)
    threading.Event().wait(30)  # The coordinator's answer ends the process; an exit now could overtake the reason.
    exit_now(1, reason.message)
