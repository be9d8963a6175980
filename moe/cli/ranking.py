"""The part of `nonuniform plan` that ranks layouts."""

import json
from typing import Any

from rich import box
from rich.table import Table

from moe.cli.simulate import figures, plain_console, show_assumptions
from moe.placement.estimate import place_experts
from moe.training.config import Config
from moe.training.prepare import resolve_model
from nonuniform.config.schema import parse
from nonuniform.errors import InputError
from nonuniform.simulator.assumptions import describe_setting
from nonuniform.simulator.ranking import Ranked, rank_layouts, seconds_by_degree
from nonuniform.simulator.study import Layout, Sizes, Study

STUDY_SECTIONS = ("cluster", "failures", "recovery")


def show_ranking(values: dict[str, Any], as_json: bool) -> int:
    """`values` are a study's, or a training config's with any of `STUDY_SECTIONS`."""
    study, elastic = _read_study(values)
    hardware = study.cluster.resolve()
    if not (ranked := rank_layouts(study, hardware, place_experts, elastic)):
        raise InputError(
            f"no layout fits this model in {study.cluster.gpus:,} GPUs of {hardware.memory / 1e9:g} GB with a "
            "sequence for each replica; raise cluster.gpus or train.global_batch, or lower train.micro_batch"
        )
    degrees, assumptions = seconds_by_degree(ranked[0].cost), describe_setting(study, hardware)
    if as_json:
        layouts = [_record(entry) for entry in ranked]
        print(json.dumps({"layouts": layouts, "seconds_by_degree": degrees, "assumptions": assumptions}))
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


def _read_study(values: dict[str, Any]) -> tuple[Study, bool]:
    """Also says whether the batch is elastic."""
    try:
        return parse(Study, values), False
    except InputError as error:
        as_study = error
    extra = {name: values[name] for name in STUDY_SECTIONS if name in values}
    try:
        config = parse(Config, {name: value for name, value in values.items() if name not in extra})
    except InputError as error:  # The reading with fewer complaints is the one that was meant.
        raise min(error, as_study, key=lambda problem: str(problem).count("\n")) from None
    dtype = "bfloat16" if config.train.dtype == "auto" else config.train.dtype  # For the cluster, not for this host.
    config, _ = resolve_model(config)
    cluster, layout = extra.get("cluster") or {}, config.parallel.model_dump(include=set(Layout.model_fields))
    if len(set(config.model.mlp_only_layers)) == config.model.num_hidden_layers:
        layout["ep"] = None
    train = config.train.model_dump(include={"global_batch", "micro_batch"}) | {"dtype": dtype}
    train["recompute"] = config.train.recompute is True  # The ranking tries both, and has no partial kind.
    described = {
        "model": config.model.model_dump(include=set(Sizes.model_fields)),
        "data": {"seq_len": config.data.seq_len},
        "train": train | {"gradient_bytes": 8 if config.train.dtype == "float64" else 4},
        "parallel": layout,
        "cluster": {"gpus": config.parallel.world} | cluster if isinstance(cluster, dict) else cluster,
    }
    return parse(Study, extra | described), config.train.elastic_batch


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
