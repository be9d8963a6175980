"""Measure the expert planner: balance on OLMoE's router loads, copies moved, and CPU time.

    python scripts/benchmarks/expert_placement.py COUNTS.json

COUNTS.json has `counts[model][text domain][layer]`, a list of tokens per expert. It is
`scripts/routing_output` of allenai/OLMoE, converted to JSON.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from moe.placement import ExpertPolicy
from moe.placement.token_split import imbalance, split_tokens
from nonuniform.partition.layout import Floats, Layout, Scope
from nonuniform.partition.plan import Plan, next_plan
from nonuniform.partition.planner import Placements, Planner, Target
from nonuniform.partition.units import UnitSet

T = TypeVar("T")
Loads = dict[str, Floats]

GROUPS = {8: 2, 16: 1, 32: 1}
"""Spare places by group size, giving 10, 5 and 3 places per rank."""


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def planner_for(loads: Loads, layout: Layout, policy: ExpertPolicy) -> Planner:
    sets = [
        UnitSet(name, len(load), Scope.GROUP, 2**20, policy=policy, copies=policy.copies)
        for name, load in loads.items()
    ]
    return Planner(layout, sets)


def balances(target: Target, loads: Loads) -> list[float]:
    return [imbalance(load, np.asarray(target.placements[name]), target.speeds) for name, load in loads.items()]


def moved(before: Target, after: Target) -> list[int]:
    return [int((after.placements[name] & ~held).sum()) for name, held in before.placements.items()]


def summary(values: list[float]) -> str:
    return f"{np.mean(values):.3f} / {np.max(values):.3f}"


def survivors(placements: Placements, speeds: Floats) -> Placements:
    return {name: placement & (speeds > 0) for name, placement in placements.items()}


def olmoe(loads: Loads, ranks: int, failures: int) -> None:
    planner = planner_for(loads, Layout.build(1, ranks), ExpertPolicy(1, GROUPS[ranks]))
    fixed = Target(np.ones(ranks), planner.home)
    healthy, seconds = timed(lambda: planner.target(fixed.speeds, None, loads, thorough=True))
    peaks: dict[str, list[float]] = {"quick": [], "thorough": [], "quick, then thorough": []}
    ratios: dict[str, list[float]] = {name: [] for name in peaks}
    again = sum(moved(healthy, planner.target(fixed.speeds, healthy.placements, loads, thorough=True)))
    for dead in np.unique(np.linspace(0, ranks - 1, min(failures, ranks)).astype(int)):
        speeds = 1.0 * (np.arange(ranks) != dead)
        left = survivors(dict(healthy.placements), speeds)
        held = np.array([placement[:, dead].sum() for placement in healthy.placements.values()])
        quick = planner.target(speeds, left, loads)
        thorough = planner.target(speeds, healthy.placements, loads, thorough=True)
        refined = planner.target(speeds, quick.placements, loads, thorough=True)
        copies = (moved(healthy, quick), moved(healthy, thorough), np.add(moved(healthy, quick), moved(quick, refined)))
        for name, plan, count in zip(peaks, (quick, thorough, refined), copies, strict=True):
            peaks[name] += balances(plan, loads)
            ratios[name] += list(count / held)
        again += sum(moved(thorough, planner.target(speeds, thorough.placements, loads, thorough=True)))

    print(f"{ranks} ranks x {64 // ranks + GROUPS[ranks]} places (mean / worst)")
    print(f"  healthy, fixed placement: balance {summary(balances(fixed, loads))}")
    cost = f"{seconds / len(loads):.2f} s a layer"
    print(f"  healthy, thorough: balance {summary(balances(healthy, loads))}, {cost}")
    for name in peaks:
        over = f"{np.sum(np.array(ratios[name]) > 1.5)} of {len(ratios[name])} above 1.5"
        print(f"  one lost, {name}: balance {summary(peaks[name])},", end=" ")
        print(f"moved / lost {summary(ratios[name])}, {over}")
    print(f"  copies moved by second plans: {again}", flush=True)


def at_scale(vectors: list[Floats], layers: int, layout: Layout, copies: int) -> None:
    """256 experts a layer, with loads drawn from the measured ones."""
    rng, pool = np.random.default_rng(0), np.concatenate([vector / vector.mean() for vector in vectors])
    loads = {f"layer{layer}": 1e5 * rng.choice(pool, 256) for layer in range(layers)}
    planner = planner_for(loads, layout, ExpertPolicy(copies, 1))
    healthy, first = timed(lambda: planner.target(np.ones(layout.world), None, loads, thorough=True))
    _, steady = timed(lambda: planner.target(healthy.speeds, healthy.placements, loads, thorough=True))
    speeds = 1.0 * (np.arange(layout.world) != 3)
    left = survivors(dict(healthy.placements), speeds)
    quick, planning = timed(lambda: planner.target(speeds, left, loads))
    _, staging = timed(lambda: next_plan(planner, Plan(layout, speeds, left, left, left), quick, 2**26))
    _, counting = timed(lambda: planner.target(speeds))
    refined, refining = timed(lambda: planner.target(speeds, quick.placements, loads, thorough=True))
    group = slice(layout.ep)
    peaks = [
        summary([imbalance(load, plan.placements[name][:, group], speeds[group]) for name, load in loads.items()])
        for plan in (quick, refined)
    ]
    print(f"256 experts x {layers} layers, {layout.world} ranks in groups of {layout.ep}, copies: {copies}")
    print(f"  healthy, thorough: first {first:.1f} s, with unchanged loads {steady:.2f} s")
    print(f"  one lost, quick: {planning:.2f} s + next_plan {staging:.2f} s, balance {peaks[0]}")
    print(f"  one lost, without loads: {counting:.2f} s")
    print(f"  quick, then thorough: {refining:.1f} s, balance {peaks[1]}", flush=True)


def token_split(loads: Loads) -> None:
    """Micro-batches of 32,768 choices, sampled from each vector."""
    rng, speeds = np.random.default_rng(0), np.ones(8)
    planner = planner_for(loads, Layout.build(1, 8), ExpertPolicy(1, GROUPS[8]))
    batches = [(name, rng.multinomial(2**15, load / load.sum())) for name, load in loads.items()] * 50
    balanced = planner.target(speeds, None, loads, thorough=True).placements
    for label, placements in (("one copy each", planner.home), ("10 places", balanced)):
        tables = {name: np.asarray(placement) for name, placement in placements.items()}
        start = time.process_time()
        for name, counts in batches:
            split_tokens(counts, tables[name], speeds)
        each = (time.process_time() - start) / len(batches)
        print(f"split_tokens, 64 experts x 8 ranks, {label}: {each * 1e6:.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("counts", type=Path)
    parser.add_argument("--failures", type=int, default=8, help="most ranks of a group to lose, one at a time")
    parser.add_argument("--layers", type=int, default=58, help="of the large model; 0 skips it")
    arguments = parser.parse_args()
    counts = json.loads(arguments.counts.read_text())["counts"]["olmoe"]
    loads = {f"{text}.{layer}": np.array(load, float) for text in counts for layer, load in counts[text].items()}
    for ranks in GROUPS if arguments.failures else ():
        olmoe(loads, ranks, arguments.failures)
    token_split(loads)
    for ep, copies in ((64, 1), (64, 2), (8, 2)) if arguments.layers else ():
        at_scale(list(loads.values()), arguments.layers, Layout.build(8, 8, ep), copies)


if __name__ == "__main__":
    main()
