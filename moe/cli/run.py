"""`nonuniform run`"""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

from moe.cli.display import Display, conclude
from nonuniform.config.schema import MAX_RANKS, Resilience, parse
from nonuniform.coordinator.protocol import Launch
from nonuniform.errors import InputError
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster
from nonuniform.launcher.script import rendezvous
from nonuniform.launcher.torchrun import leave_torchrun_group

_PLUGIN = "moe.integrations.deepspeed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", "--ranks", type=int, required=True, metavar="N", help="ranks to start on this host")
    parser.add_argument("--store", metavar="HOST:PORT", help="a coordinator started with `nonuniform store`")
    parser.add_argument(
        "--preload",
        action="append",
        default=[],
        metavar="MODULE",
        help="import once before the workers fork, so that they start sooner; it must not initialise CUDA",
    )
    parser.add_argument(
        "--startup-seconds", type=float, default=600, metavar="S", help="how long the script may take to join the job"
    )
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module, as for python -m")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS")


def run(args: argparse.Namespace) -> int:
    leave_torchrun_group()
    if not 1 <= args.nproc <= MAX_RANKS:
        raise InputError(f"--nproc must be from 1 to {MAX_RANKS}, not {args.nproc}")
    if not args.module and not os.path.isfile(args.script):
        raise InputError(f"there is no script {args.script}; give the path of a Python file")
    for name in args.preload:
        if not (package := name.partition(".")[0]) or not find_spec(package):
            raise InputError(f"--preload: there is no module {name}; install it, or check its name")
    limits = parse(Resilience, {"store": args.store, "startup_seconds": args.startup_seconds})
    cluster = Cluster.detect()
    launch = Launch(
        "nonuniform.launcher.script:run_script",
        ["-m"] * args.module + [args.script, *args.arguments],
        args.nproc * cluster.agents,
        cluster.hosts,
        preload=[*args.preload, *_preloads(args.script)],
        startup_seconds=limits.startup_seconds,
    )
    with rendezvous(cluster), Display(bar=False, stderr=True) as display:
        outcome = run_job(launch, cluster, limits.store, display)
    return conclude(outcome)


def _preloads(script: str) -> list[str]:
    """DeepSpeed takes seconds to import. Where there is a GPU it may initialise CUDA, which a fork cannot inherit."""
    if not (os.path.isfile(script) and _PLUGIN.encode() in Path(script).read_bytes() and find_spec("deepspeed")):
        return []
    import torch

    return [] if torch.cuda.device_count() else [_PLUGIN]
