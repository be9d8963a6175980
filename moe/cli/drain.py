"""`nonuniform drain`"""

import argparse
import time
from pathlib import Path

from nonuniform.coordinator.operator import LiveJob, NotRunningError
from nonuniform.errors import InputError

_POLL_SECONDS = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("rank", type=int, metavar="RANK")
    parser.add_argument("--no-wait", action="store_true", help="return before the rank has left")


def run(args: argparse.Namespace) -> int:
    job = LiveJob.find(args.run_dir)
    job.drain(args.rank)
    print(f"rank {args.rank} is handing over its units", flush=True)
    if not args.no_wait:
        try:
            while (rank := job.status()["ranks"][args.rank])["leaving"] and rank["status"] == "member":
                time.sleep(_POLL_SECONDS)
            if rank["refusal"] is not None and rank["status"] == "member":
                raise InputError(f"rank {args.rank} cannot be drained: {rank['refusal']}; add ranks, or stop the job")
            print(f"rank {args.rank} has left")
        except NotRunningError:
            print("the job has ended")
    return 0
