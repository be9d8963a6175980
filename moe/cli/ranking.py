"""The part of `nonuniform plan` that ranks layouts."""

import json
from typing import Any

from rich import box
from rich.table import Table

from moe.cli.simulate import figures, plain_console, show_assumptions
from moe.cli.study import no_layout_fits, read_study
from moe.placement.estimate import place_experts
from nonuniform.simulator.assumptions import describe_setting
from nonuniform.simulator.ranking import Ranked, rank_layouts, seconds_by_degree
from nonuniform.simulator.study import Study


def show_ranking(values: dict[str, Any], as_json: bool) -> int:
    """`values` are a study's, or a training config's with any of `STUDY_SECTIONS`."""
    study, elastic = read_study(values)
    hardware = study.cluster.resolve()
    if not (ranked := rank_layouts(study, hardware, place_experts, elastic)):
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
        f"Goodput is with live recovery and {'an elastic' if elastic else 'a fixed'} batch; drop is with restarts "
        "that drop replicas.\nExposed is the share of a step in TP, EP, pipeline and data-parallel traffic.\n"
    )
    console.print("Milliseconds a step by TP degree, for the first layout (the trainer has one degree for all):")
    console.print(_degrees(degrees))
    show_assumptions(console, assumptions)
    return 0


def _record(entry: Ranked) -> dict[str, Any]:
    study = entry.cost.study
    return {
        "parallel": {"dp": study.dp, **study.parallel.model_dump()},
        "recompute": study.train.recompute,
        "memory": entry.cost.healthy_memory,
        "step_seconds": entry.cost.healthy._asdict(),
        "tokens_per_second": entry.tokens_per_second,
        "goodput": entry.goodput,
        "goodput_dropping": entry.goodput_dropping,
        "beyond_trainer": study.parallel.beyond_trainer,
    }


def _layouts(ranked: list[Ranked], given: Study) -> Table:
    headers = ("#", "dp", "pp", "tp", "ep", "GB", "exposed", "tokens/s", "goodput", "drop")
    table = Table(*figures(*headers), "with", "trainer lacks", box=box.SIMPLE_HEAD, pad_edge=False)
    for entry in ranked:
        study, step = entry.cost.study, entry.cost.healthy
        layout, place = study.parallel, 1 + sum(e.tokens_per_second > entry.tokens_per_second for e in ranked)
        options = {"sharded optimizer": layout.shard_optimizer, "recompute": study.train.recompute}
        table.add_row(
            f"{'*' * (study == given)}{place}",
            *map(str, (study.dp, layout.pp, layout.tp, layout.width if study.model.moe_layers else "-")),
            f"{entry.cost.healthy_memory / 1e9:.3g}",
            f"{1 - (step.compute + step.optimizer) / step.total:z.0%}",
            f"{entry.tokens_per_second:,.0f}",
            f"{entry.goodput:.1%}",
            f"{entry.goodput_dropping:.1%}",
            ", ".join(name for name, used in options.items() if used),
            ", ".join(layout.beyond_trainer),
        )
    return table


def _degrees(degrees: dict[str, dict[int, float]]) -> Table:
    columns = sorted({tp for seconds in degrees.values() for tp in seconds})
    table = Table("part", *figures("best", *(f"tp {tp}" for tp in columns)), box=box.SIMPLE_HEAD, pad_edge=False)
    for part, seconds in degrees.items():
        cells = (f"{seconds[tp] * 1e3:,.4g}" if tp in seconds else "-" for tp in columns)
        table.add_row(part, str(min(seconds, key=seconds.__getitem__)), *cells)
    return table
