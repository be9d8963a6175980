"""`nonuniform store`"""

import argparse
import asyncio
import signal

from moe.cli.display import Display, conclude
from nonuniform.coordinator.server import Coordinator, Outcome
from nonuniform.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: loopback only)")
    parser.add_argument("--port", type=int, default=29600, help="0 picks a free one (default: 29600)")


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.port < 1 << 16:
        raise InputError(f"--port must be from 0 to 65535, not {args.port}")

    async def serve(coordinator: Coordinator) -> Outcome:
        host, port = await coordinator.listen((args.host, args.port))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, coordinator.stop)
        print(f"the store is listening on {host}:{port}", flush=True)
        return await coordinator.run()

    with Display() as display:
        outcome = asyncio.run(serve(Coordinator(display)))
    return conclude(outcome)
