"""`nonuniform join`"""

import argparse
from pathlib import Path

from moe.cli.display import conclude
from nonuniform.coordinator.operator import LiveJob
from nonuniform.errors import InputError
from nonuniform.launcher.agent import Agent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("ranks", type=int, nargs="*", metavar="RANK", help="empty ranks, or new ones within max_dp")
    parser.add_argument("--spare", action="store_true", help="wait here, and take over the next host that is lost")


def run(args: argparse.Namespace) -> int:
    if args.spare == bool(args.ranks):
        raise InputError("give either the ranks to start or --spare")
    job = LiveJob.find(args.run_dir)
    if args.spare:
        spare = Agent(
            job.launch(), [], None, lambda: print("this host is a spare; keep this command running", flush=True)
        )
        return conclude(spare.run(job.address, secret=job.secret))
    launches = {rank: job.rejoin(rank) for rank in dict.fromkeys(args.ranks)}
    orphans = {rank: launch for rank, launch in launches.items() if launch is not None}
    for rank in launches:
        where = "here, since its host is gone; keep this command running" if rank in orphans else "on its host"
        print(f"rank {rank} is starting {where}", flush=True)
    if not orphans:
        return 0
    return conclude(Agent(orphans[min(orphans)], list(orphans), None).run(job.address, secret=job.secret))
