"""`nonuniform fabric`"""

import argparse
import os
import re
from pathlib import Path

from moe.cli.display import conclude
from nonuniform.config.schema import Settings, parse
from nonuniform.coordinator.protocol import Launch
from nonuniform.errors import InputError
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import MAX_LOCAL_RANKS, Cluster

MAX_BYTES = 8 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # torchrun takes --nproc for an abbreviation of its own options, hence the second name.
    parser.add_argument("--nproc", "--ranks", type=int, default=4, metavar="N", help="ranks on this host (default: 4)")
    parser.add_argument("--domain", type=int, metavar="N", help="ranks in a domain (default: a host's)")
    parser.add_argument("--min-bytes", "-b", default="1K", metavar="SIZE", help="default: 1K")
    parser.add_argument("--max-bytes", "-e", default="16M", metavar="SIZE", help="default: 16M")
    parser.add_argument("--factor", "-f", type=int, default=4, help="between sizes (default: 4)")
    parser.add_argument("--iterations", "-n", type=int, default=10, help="for each size (default: 10)")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--store", metavar="HOST:PORT", help="a coordinator started with `nonuniform store`")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write JSON for cluster.calibration")


def run(args: argparse.Namespace) -> int:
    cluster = Cluster.detect()
    outcome = run_job(launch(args, cluster), cluster, args.store)
    return conclude(outcome)


def launch(args: argparse.Namespace, cluster: Cluster) -> Launch:
    world = args.nproc * cluster.agents
    if world < 2 or args.nproc > MAX_LOCAL_RANKS:
        raise InputError(f"--nproc is {args.nproc}; a sweep needs 2 ranks, and at most {MAX_LOCAL_RANKS} a host")
    known = args.domain if args.domain is not None else world // cluster.hosts if cluster.hosts > 1 else None
    # One host has no slower tier, but its two halves still exercise both kinds of group.
    domain = known if known is not None else world // 2 if world >= 4 and world % 2 == 0 else world
    if domain < 1 or world % domain:
        raise InputError(f"--domain must divide the {world} ranks, and {domain} does not")
    least, most = _bytes(args.min_bytes, "--min-bytes"), _bytes(args.max_bytes, "--max-bytes")
    if least > most:
        raise InputError("--min-bytes cannot exceed --max-bytes")
    if args.factor < 2 or not 1 <= args.iterations <= 10_000:
        raise InputError("--factor must be at least 2, and --iterations from 1 to 10,000")
    output = args.output and args.output.expanduser().resolve()
    if output and cluster.index == 0 and (output.is_dir() or not os.access(output.parent, os.W_OK | os.X_OK)):
        raise InputError(f"--output: cannot write {output}; name a file in a folder that exists")
    sizes = [least]
    while sizes[-1] * args.factor <= most:
        sizes.append(sizes[-1] * args.factor)
    layout = {"dp": world // domain, "tp": domain, "device": args.device}
    settings = parse(Settings, {"parallel": layout, "resilience": {"store": args.store}}).shared()
    request = {"sizes": sizes, "iterations": args.iterations, "domain": known, "output": output and str(output)}
    return Launch(
        "nonuniform.simulator.fabric:measure", request | {"settings": settings}, world, cluster.hosts, settings
    )


def _bytes(text: str, flag: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12}) ?([KMG]?)(?:I?B)?", text.strip().upper())
    size = int(match[1]) * 1024 ** ("", "K", "M", "G").index(match[2]) if match else 0
    if not 0 < size <= MAX_BYTES:
        raise InputError(f"{flag} is '{text}'; give a size from 1 byte to {MAX_BYTES >> 30}G, such as 64M")
    return size
