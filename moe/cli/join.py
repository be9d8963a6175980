"""`nonuniform join`"""

import argparse
from pathlib import Path

from moe.cli.display import conclude
from nonuniform.coordinator.operator import LiveJob
from nonuniform.launcher.agent import Agent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("ranks", type=int, nargs="+", metavar="RANK")


def run(args: argparse.Namespace) -> int:
    job = LiveJob.find(args.run_dir)
    launches = {rank: job.rejoin(rank) for rank in dict.fromkeys(args.ranks)}
    orphans = {rank: launch for rank, launch in launches.items() if launch is not None}
    for rank in launches:
        where = "here, since its host is gone; keep this command running" if rank in orphans else "on its host"
        print(f"rank {rank} is starting {where}", flush=True)
    if not orphans:
        return 0
    return conclude(Agent(orphans[min(orphans)], list(orphans), None).run(job.address))
