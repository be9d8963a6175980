import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import (
    coordinator,
    degraded,
    goodput,
    healthy,
    large,
    layer,
    passes,
    pipeline,
    recovery,
    slow_link,
    vocabulary,
)
from benchmarks.bench import Bench
from benchmarks.fsdp import fsdp_memory, fsdp_planning, fully_shard
from benchmarks.heads import shared_heads
from benchmarks.lending import lending
from benchmarks.packing import packing
from benchmarks.peaks import peaks
from benchmarks.preparation import preparation
from nonuniform.launcher.fork_server import ForkServer

BENCHMARKS = {
    function.__name__: function
    for function in (
        healthy.deepspeed,
        healthy.supervision,
        healthy.verification,
        healthy.scaling,
        pipeline.bubble,
        pipeline.pipelining,
        preparation,
        packing,
        coordinator.coordinator,
        large.planning,
        recovery.many_ranks,
        layer.moe_layer,
        vocabulary.large_vocabulary,
        passes.roofline,
        passes.clocked,
        degraded.lost_rank,
        lending,
        shared_heads,
        degraded.straggler,
        degraded.balance,
        recovery.stall,
        recovery.takeover,
        slow_link.migration,
        slow_link.migration_pinned,
        slow_link.trade,
        slow_link.migration_device,
        slow_link.trade_device,
        recovery.memory,
        peaks,
        fully_shard,
        fsdp_memory,
        fsdp_planning,
        goodput.goodput,
    )
}

listing = "\n".join(f"  {name:17} {function.__doc__}" for name, function in BENCHMARKS.items())
parser = argparse.ArgumentParser("scripts/benchmark", epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
parser.add_argument("--rounds", type=int, default=3, help="how often the two sides take turns")
args = parser.parse_args()
if unknown := set(args.names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {', '.join(unknown)}; the names are\n{listing}")

print("Figures are medians, with the least and the greatest in brackets.")
with ForkServer(["moe.training.trainer", "benchmarks.probe"]) as fork_server, tempfile.TemporaryDirectory() as folder:
    for name in args.names or BENCHMARKS:
        print(f"\n{name} (load average {os.getloadavg()[0]:.1f})", flush=True)
        BENCHMARKS[name](Bench(fork_server, Path(folder), args.rounds))
