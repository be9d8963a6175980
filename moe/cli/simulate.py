"""`nonuniform simulate`"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from moe.cli.study import chooses_layout, no_layout_fits, read_in_full, read_values
from moe.cli.trainable import trainer_peak
from moe.placement.estimate import place_experts
from nonuniform.errors import InputError
from nonuniform.simulator.assumptions import describe_simulation
from nonuniform.simulator.cost import CostModel
from nonuniform.simulator.policies import POLICIES, SHOWN, Policy
from nonuniform.simulator.ranking import fastest_layout
from nonuniform.simulator.simulator import Simulation, simulate

_PICTURES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a study as in configs/simulate, a training config, or a Hugging Face config.json, folder or name"
    parser.add_argument("words", nargs="+", metavar="CONFIG [section.key=value ...]", help=about)
    parser.add_argument("--json", action="store_true", help="print the results and assumptions as JSON")
    about = "the policies to simulate, or all (default: the main ones, or all with --json)"
    parser.add_argument("--policies", metavar="NAME,NAME", help=about)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw them: .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    if args.plot and (args.plot.suffix.lower() not in _PICTURES or not args.plot.parent.is_dir()):
        raise InputError(f"--plot is {args.plot}; give a {' or '.join(_PICTURES)} file in a folder that exists")
    policies = _policies(args.policies or ("all" if args.json else ",".join(SHOWN)))
    cost = _cost_model(read_values(args.words))
    simulation = simulate(cost, policies)
    assumptions = describe_simulation(cost, simulation)
    if args.plot:
        from nonuniform.simulator.plot import plot  # matplotlib is slow to import.

        try:
            plot(cost, simulation, args.plot)
        except OSError as error:
            raise InputError(f"--plot: cannot write {args.plot}: {error.strerror}") from None
    if args.json:
        rows = {
            name: result._asdict() | {"in_trainer": POLICIES[name].in_trainer}
            for name, result in simulation.policies.items()
        }
        healthy = {"step_seconds": cost.healthy._asdict(), "memory": cost.healthy_memory}
        result = {"policies": rows, "healthy": healthy, "assumptions": assumptions}
        print(json.dumps(result | {"parameters": cost.study.model.parameters}))
    else:
        _show(simulation, assumptions)
    return 0


def _cost_model(values: dict[str, Any]) -> CostModel:
    study, _, sizes, gated = read_in_full(values)
    hardware = study.cluster.resolve()
    if not chooses_layout(values):
        return CostModel(study, hardware, place_experts)
    if (cost := fastest_layout(study, hardware, place_experts, trainer_peak(study, sizes, gated))) is None:
        raise no_layout_fits(study, hardware)
    return cost


def _policies(text: str) -> dict[str, Policy]:
    names = list(POLICIES) if text == "all" else [name.strip() for name in text.split(",")]
    if not set(names) <= POLICIES.keys():
        raise InputError(f"--policies is '{text}'; give all, or some of {', '.join(POLICIES)}")
    return {name: POLICIES[name] for name in names}


def plain_console() -> Console:
    """Prints users' text as it is, and does not squeeze tables that go to a file."""
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 120
    return console


def figures(*headers: str) -> list[Column]:
    return [Column(header, justify="right", overflow="fold") for header in headers]


def show_assumptions(console: Console, assumptions: Mapping[str, str]) -> None:
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for topic, text in assumptions.items():
        table.add_row(topic, f"{text}.")
    console.print("Simulated, on these assumptions:", table)


def _show(simulation: Simulation, assumptions: Mapping[str, str]) -> None:
    columns = figures("goodput", "lost\nrunning", "lost in\nstalls", "batch", "trainer's\npolicy")
    table = Table(Column("policy", no_wrap=True), *columns, box=box.SIMPLE_HEAD, pad_edge=False, padding=0)
    for name, result in simulation.policies.items():
        policy = POLICIES[name]
        today = "yes" if policy.in_trainer else "no" if policy.live else ""
        table.add_row(name, *(f" {share:z.2%}" for share in result), today)
    console = plain_console()
    console.print(table)
    show_assumptions(console, assumptions)
