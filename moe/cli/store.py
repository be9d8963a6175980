"""`nonuniform store`"""

import argparse
import asyncio
import signal
from contextlib import closing

from moe.cli.display import Display, conclude
from nonuniform.coordinator.server import Outcome
from nonuniform.errors import InputError
from nonuniform.launcher.supervisor import CoordinatorForker, Supervisor, first_coordinator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: loopback only)")
    parser.add_argument("--port", type=int, default=29600, help="0 picks a free one (default: 29600)")


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.port < 1 << 16:
        raise InputError(f"--port must be from 0 to 65535, not {args.port}")

    async def serve(supervisor: Supervisor) -> Outcome:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, supervisor.stop)
        print("the store is listening on {}:{}".format(*supervisor.address), flush=True)
        return await supervisor.run()

    with Display() as display, closing(CoordinatorForker()) as forker:
        first = first_coordinator(shared=True, alone=True)
        outcome = asyncio.run(serve(Supervisor(forker, (args.host, args.port), first, display)))
    return conclude(outcome)
