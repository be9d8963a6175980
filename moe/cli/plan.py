"""`nonuniform plan`"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from rich.console import Console

from moe.cli.ranking import show_ranking
from moe.cli.study import STUDY_SECTIONS, read_values
from moe.report.words import describe_loans, number_runs
from moe.training.config import Config
from moe.training.describe import planned_on_gloo
from moe.training.memory import size
from moe.training.prepare import planned_config, rounding_warning, rounding_warnings
from moe.training.preview import Preview, preview, read_loads
from nonuniform.config.schema import Cluster, parse
from nonuniform.errors import InputError

_MOST_UNITS_LISTED = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a training config, a study, or a Hugging Face config.json, folder or name"
    parser.add_argument("words", nargs="*", metavar="[CONFIG] [section.key=value ...]", help=about)
    parser.add_argument("--failed", default="", metavar="3,5", help="ranks to take as lost")
    parser.add_argument("--loads", type=Path, metavar="FILE", help="JSON: tokens per expert for each MoE layer")
    parser.add_argument("--hosts", type=int, default=1, help="hosts that share the ranks (default: 1)")
    parser.add_argument("--rank", action="store_true", help="rank layouts instead, as a cluster section does")
    parser.add_argument("--one", action="store_true", help="show one layout, although there is a cluster section")
    parser.add_argument("--json", action="store_true", help="print a `layout` event")


def run(args: argparse.Namespace) -> int:
    values = read_values(args.words)
    for_one_layout = args.one or args.failed or args.loads or args.hosts != 1
    study_keys = _study_keys(values)
    if args.rank or study_keys or ("cluster" in values and not for_one_layout):
        if for_one_layout:
            cause = "--rank" if args.rank else " and ".join(study_keys)
            raise InputError(
                "--one, --failed, --loads and --hosts are for one layout; leave them out of a ranking, "
                f"or remove {cause}"
            )
        return show_ranking(values, args.json)
    config = planned_config(parse(Config, values))
    world = config.parallel.world
    if args.hosts < 1 or world % args.hosts:
        raise InputError(f"--hosts must divide the job's {world} ranks, and {args.hosts} does not")
    failed = _parse_ranks(args.failed, world)
    loads = args.loads and read_loads(args.loads, config)
    result = preview(config, args.hosts, failed, loads, experts=args.json)
    warnings = [rounding_warning(config, result.speeds, "here")] if failed else rounding_warnings(config)
    if failed and (result.layout["lent"] or result.layout["pooled"]):
        warnings = []  # The work is not shared in whole sequences.
    for warning in filter(None, warnings):
        print(f"warning: {warning}", file=sys.stderr)
    if args.json:
        ranks = (rank for _, ranks, _ in _described(result) for rank in ranks)
        memory = {str(rank): int(result.memory[rank]) for rank in ranks}
        event = {"event": "layout", "time": time.time(), "step": 0, **result.layout}
        event["peak_memory"] = {rank: result.peaks[int(rank)] for rank in memory}
        print(json.dumps(event | {"memory": memory, "lost": result.lost, "parameters": result.parameters}))
    else:
        _show(result, config, bool(failed))
    return 0


def _study_keys(values: dict[str, Any]) -> list[str]:
    """Those that no training config has."""
    cluster = values["cluster"] if isinstance(values.get("cluster"), dict) else {}
    sections = [section for section in STUDY_SECTIONS if section != "cluster" and section in values]
    return [f"cluster.{key}" for key in cluster if key not in Cluster.model_fields] + sections


def _parse_ranks(text: str, world: int) -> list[int]:
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 10 and int(word) < world for word in words):
        raise InputError(f"--failed is '{text}'; give ranks from 0 to {world - 1}, as in --failed 3,5")
    if len(ranks := sorted(set(map(int, words)))) == world:
        raise InputError("--failed names every rank; leave at least one")
    return ranks


def _described(result: Preview) -> list[tuple[int, list[int], int]]:
    """The number, ranks and batch of each replica whose units the event lists."""
    layout = result.layout
    if not layout.get("compact"):
        return [(replica, ranks, layout["batch"][replica]) for replica, ranks in enumerate(layout["tp"])]
    # Expanding the whole event would take seconds for a million ranks.
    tp = _replica_size(layout)
    absent = set(layout["absent"])
    batch = [sequences for count, sequences in layout["batch_runs"] for _ in range(count)]
    return [
        (replica, [rank for rank in range(replica * tp, (replica + 1) * tp) if rank not in absent], batch[replica])
        for replica in layout["described"]
    ]


def _replica_size(layout: dict[str, Any]) -> int:
    """Of a compact `layout` event."""
    return layout["degrees"]["tp"] * layout["degrees"].get("pp", 1)


def _show(result: Preview, config: Config, damaged: bool) -> None:
    layout, console = result.layout, Console(markup=False, highlight=False)
    kinds = {"heads": ".heads", "key heads": ".kv_heads", "MLP blocks": ".columns", "vocabulary": ".rows"}
    counts = {
        kind: sets
        for kind, ending in (kinds | {"experts": ".experts"}).items()
        if (sets := [units for name, units in layout["shards"].items() if name.endswith(ending)])
    }
    staged = ["stage", "layers"] if len(layout["stages"][0]) > 1 else []
    rows = [["replica", "sequences", *staged, "rank", *counts, "memory", "peak"]]
    for (replica, ranks, batch), stages in zip(_described(result), layout["stages"], strict=True):
        if not ranks:
            rows.append([str(replica), str(batch), *[""] * len(staged), "none", *[""] * len(counts), "", ""])
        for number, stage in enumerate(stages):
            for rank in stage["ranks"]:
                first = (str(replica), str(batch)) if rank == ranks[0] else ("", "")
                place = (str(number), number_runs(stage["layers"])) if rank == stage["ranks"][0] else ("", "")
                spans = (_span([units[str(rank)] for units in sets], bool(staged)) for sets in counts.values())
                sizes = size(int(result.memory[rank])), size(result.peaks[rank])
                rows.append([*first, *place[: len(staged)], str(rank), *spans, *sizes])
    print(_table(rows, console.width))
    if layout.get("compact"):
        damaged_count = len({rank // _replica_size(layout) for rank in layout["absent"]})
        console.print(
            f"Shown are {len(layout['described'])} of {layout['degrees']['dp']} replicas, the damaged ones first. "
            f"Damaged replicas: {damaged_count}. The fullest rank holds {size(int(result.memory.max()))}."
        )
    if "shared_heads" in layout:
        console.print("A damaged group shares its leftover heads by tokens. Those count on each of its ranks.")
    for sentence in describe_loans(layout["lent"], layout["pooled"], layout["team_size"] > 1, bool(staged)):
        console.print(sentence)
    if damaged:
        console.print(f"Passes in a step: {layout['passes']}. Sequences in the widest: {layout['widest_pass']}.")
    if damaged and config.parallel.lend_tokens:
        choice = "The loans are" if layout["lent"] else "Lending no tokens is"
        hardware = config.cluster.figures(planned_on_gloo(config)).name
        console.print(f"{choice} the planner's choice for the {hardware}; set the cluster keys for other hardware.")
    console.print(f"The model has {result.parameters:,} parameters.")
    console.print("Units are per layer; the vocabulary is counted in blocks of rows.")
    console.print("Memory is weights, gradients and optimizer state.")
    console.print("The peak also has activations and buffers, with even routers.")
    if result.lost:
        console.print("These units are left without a copy, so the job would roll back to a checkpoint:")
    elif damaged:
        console.print("Every unit still has a copy, so no step would be lost.")
    for name, units in result.lost.items():
        listed = units if len(units) <= _MOST_UNITS_LISTED else f"{len(units)} units"
        console.print(f"  {name}: {listed}")


def _span(counts: list[int], staged: bool) -> str:
    """The least and the most of a rank's units in a layer. Other stages' layers do not count."""
    own = sorted(set(counts) - {0} if staged and any(counts) else set(counts))
    return f"{own[0]}-{own[-1]}" if len(own) > 1 else str(own[0])


def _table(rows: list[list[str]], columns: int) -> str:
    """Headings and rows in ASCII. The gaps narrow to fit `columns`, but no cell is ever cut."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    room = (columns - sum(widths)) // (len(widths) - 1)
    gap = " " * min(max(room, 1), 3)
    lines = [gap.join(map(str.ljust, row, widths)) for row in rows]
    lines.insert(1, "-" * len(lines[0]))
    return "\n".join(lines) + "\n"
