"""The part of `nonuniform plan` that ranks layouts."""

import json
import sys
from typing import Any

from rich import box
from rich.table import Table

from moe.cli.simulate import figures, plain_console, show_assumptions
from moe.cli.study import no_layout_fits, read_in_full
from moe.cli.trainable import overrides, trainer_keys, trainer_peak
from moe.placement.estimate import place_experts
from nonuniform.simulator.assumptions import describe_setting
from nonuniform.simulator.ranking import Ranked, as_trained, rank_layouts, seconds_by_degree
from nonuniform.simulator.study import Study


def show_ranking(values: dict[str, Any], as_json: bool) -> int:
    """`values` are a study's, or a training config's with any of `STUDY_SECTIONS`."""
    given, elastic, sizes, gated = read_in_full(values)
    study, hardware = as_trained(given), given.cluster.resolve()
    if study != given:
        print(
            f"warning: the ranking is for the trainer, so it takes parallel.overlap as false and train.gradient_bytes "
            f"as {study.train.gradient_bytes}",
            file=sys.stderr,
        )
    if not (ranked := rank_layouts(study, hardware, place_experts, trainer_peak(study, sizes, gated), elastic)):
        raise no_layout_fits(study, hardware)
    degrees, assumptions = seconds_by_degree(ranked[0].cost, place_experts), describe_setting(study, hardware)
    if as_json:
        layouts = [_record(entry) for entry in ranked]
        result = {"layouts": layouts, "seconds_by_degree": degrees, "assumptions": assumptions}
        print(json.dumps(result | {"parameters": study.model.parameters}))
        return 0
    console = plain_console()
    console.print(_layouts(ranked, study))
    console.print(
        "Best first, by tokens a second times goodput; # is the place when healthy, * the config's layout.\n"
        "GB is the fullest rank's peak, with activations.\n"
        f"Goodput is with live recovery and {'an elastic' if elastic else 'a fixed'} batch; drop is with restarts "
        "that drop replicas.\nExposed is the share of a step in TP, EP, pipeline and data-parallel traffic.\n"
    )
    console.print("To train with the top layout, give your training config these overrides, without cluster.gpus:")
    console.print(f"  {' '.join(overrides(ranked[0].cost.study))}", soft_wrap=True)
    if trainer_keys(ranked[0].cost.study)["parallel"]["tp"] != ranked[0].cost.study.parallel.tp:
        console.print("They make each EP group a TP group with narrower degrees, which keeps its ranks together.")
    console.print("\nMilliseconds a step by TP degree, for the top layout; parallel.degrees can narrow each part:")
    console.print(_degrees(degrees))
    show_assumptions(console, assumptions)
    return 0


def _record(entry: Ranked) -> dict[str, Any]:
    study = entry.cost.study
    return {
        "parallel": {"dp": study.dp, **study.parallel.model_dump()},
        "recompute": study.train.recompute,
        "overrides": overrides(study),
        "memory": entry.memory,
        "step_seconds": entry.cost.healthy._asdict(),
        "tokens_per_second": entry.tokens_per_second,
        "goodput": entry.goodput,
        "goodput_dropping": entry.goodput_dropping,
        "beyond_trainer": study.parallel.beyond_trainer,
    }


def _layouts(ranked: list[Ranked], given: Study) -> Table:
    headers = ("#", "dp", "pp", "tp", "ep", "GB", "exposed", "tokens/s", "goodput", "drop")
    table = Table(*figures(*headers), "with", box=box.SIMPLE_HEAD, pad_edge=False)
    for entry in ranked:
        study, step = entry.cost.study, entry.cost.healthy
        layout, place = study.parallel, 1 + sum(e.tokens_per_second > entry.tokens_per_second for e in ranked)
        options = {f"interleave {layout.interleave}": layout.interleave > 1, "FSDP": layout.fsdp}
        options |= {"sharded optimizer": layout.shard_optimizer, "recompute": study.train.recompute}
        table.add_row(
            f"{'*' * (study == given)}{place}",
            *map(str, (study.dp, layout.pp, layout.tp, layout.width if study.model.moe_layers else "-")),
            f"{entry.memory / 1e9:.3g}",
            f"{1 - (step.compute + step.optimizer) / step.total:z.0%}",
            f"{entry.tokens_per_second:,.0f}",
            f"{entry.goodput:.1%}",
            f"{entry.goodput_dropping:.1%}",
            ", ".join(name for name, used in options.items() if used),
        )
    return table


def _degrees(degrees: dict[str, dict[int, float]]) -> Table:
    columns = sorted({tp for seconds in degrees.values() for tp in seconds})
    table = Table("part", *figures("best", *(f"tp {tp}" for tp in columns)), box=box.SIMPLE_HEAD, pad_edge=False)
    for part, seconds in degrees.items():
        cells = (f"{seconds[tp] * 1e3:,.{0 if seconds[tp] >= 0.1 else 2}f}" if tp in seconds else "-" for tp in columns)
        table.add_row(part, str(min(seconds, key=seconds.__getitem__)), *cells)
    return table
