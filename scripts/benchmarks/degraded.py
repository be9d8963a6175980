"""What a job costs while a rank is missing or slow. These have more ranks than cores, so they count CPU time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.bench import MIXTRAL, Bench, busiest, critical_path, faults, spread

EIGHT = [*MIXTRAL, "parallel={dp: 2, tp: 4}", "train.micro_batch=32", "resilience.straggler_steps=0"]


def lost_rank(bench: Bench) -> None:
    """throughput with 1 of 8 ranks dead, and what the healthy replica pays for it"""

    def whole(ranks: dict[int, dict[str, Any]]) -> float:
        return float(np.mean([probe["cpu"] for probe in ranks.values() if probe["replica"] == 1]))

    # Lost in the first step, before any load is measured, so that neither side has rebalanced its experts.
    options, figures = [*EIGHT, bench.random_tokens, "train.steps=5"], []
    for _ in range(bench.rounds):
        runs = [
            bench.train(*options, "train.global_batch=56"),
            bench.train(*options, "train.global_batch=56", faults((1, 3, "kill"))),
            bench.train(*options, "train.global_batch=64"),  # The second replica takes 32, as beside a damaged one.
        ]
        healthy, damaged, alike = (
            np.array([np.median(run.series(figure)) for figure in (critical_path, busiest, whole)]) for run in runs
        )
        figures.append([*(healthy / damaged * 8 / 7)[:2], *(damaged / alike - 1)[2:]])
        rounded = np.round([healthy, damaged, alike], 3).tolist()
        print(f"  CPU s (path, busiest, replica 1): {rounded}", flush=True)
    by_path, by_rank, by_steps = np.transpose(figures)
    print(f"  of 7/8: on the critical path {spread(by_path, '.1%')}, by the busiest rank {spread(by_rank, '.1%')}")
    print(f"  the healthy replica's extra: {spread(by_steps, '.2%')}")


def straggler(bench: Bench) -> None:
    """the critical path with 1 rank of 4 at half speed, against the ideal for 3.5 ranks"""
    slow = faults({"step": 1, "rank": 1, "action": "slow", "factor": 2})

    def excess(slowed: int | None) -> Callable[[dict[int, dict[str, Any]]], float]:
        """The path over that step's own compute shared out perfectly, which takes the machine's drift out."""

        def figure(ranks: dict[int, dict[str, Any]]) -> float:
            speeds = {rank: 0.5 if rank == slowed else 1 for rank in ranks}
            compute = sum(sum(ranks[rank]["phases"]) * speed for rank, speed in speeds.items())
            return critical_path(ranks) / (compute / sum(speeds.values()))

        return figure

    for name, layout in {
        "dp 4": ["parallel={dp: 4, tp: 1}"],
        "tp 4": ["parallel={dp: 1, tp: 4}"],
        "tp 4, 16 heads": ["parallel={dp: 1, tp: 4}", "model.num_attention_heads=16", "model.num_key_value_heads=16"],
    }.items():
        options = [*MIXTRAL, *layout, "model.num_hidden_layers=2", "train.global_batch=28", "train.micro_batch=28"]
        options += ["resilience.straggler_steps=3", "migration.rebalance_every=2", "train.lr=1e-6", bench.random_tokens]
        figures = []
        for _ in range(bench.rounds):
            healthy, run = bench.train(*options, "train.steps=9"), bench.train(*options, "train.steps=13", slow)
            ideal, usual = (np.median(healthy.series(figure, 6)) for figure in (critical_path, excess(None)))
            path, late = (np.median(run.series(figure, 10)) for figure in (critical_path, excess(1)))
            figures.append([excess(1)(run.probes[2]) / usual, late / usual, path / (ideal * 4 / 3.5)])
        before, after, plain = (spread(figure, ".2f") for figure in np.transpose(figures))
        print(f"  {name}: {before} at first, then {after}; by plain CPU seconds {plain}", flush=True)


def balance(bench: Bench) -> None:
    """tokens really dispatched to the busiest rank over the mean, with a skewed router"""
    options = ["parallel={dp: 1, tp: 4}", "router.aux_loss_coef=0", "model.hidden_size=64"]
    options += ["train={global_batch: 64, micro_batch: 64, steps: 60, lr: 1e-5}", "model.num_hidden_layers=1"]
    for ranks in (4, 3):
        figures, drain = [], [(2, 3, "drain")] * (4 - ranks)
        for every in (0, 10):
            run = bench.train(*options, f"migration.rebalance_every={every}", faults(*drain), recipe="skewed")
            rows = np.array([list(load["dispatched"].values()) for load in run.events("load")[1:]])
            figures.append(spread(rows.max(axis=1) / rows.mean(axis=1)))
        print(f"  {ranks} ranks: {figures[0]} without rebalancing, {figures[1]} with it")
