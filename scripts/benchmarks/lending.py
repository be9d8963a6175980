"""What a dead rank costs with and without lending, where each replica has one long sequence and none can be moved."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks.bench import Bench, Measured, critical_path, faults, spread
from benchmarks.paths import Path, longest_path

_SETTLING, _MEASURED = 2, 4
_PERIOD = _SETTLING + _MEASURED


class Case(NamedTuple):
    """Heads are 64 wide, a token uses 3.7 times `hidden` columns of MLP, and the vocabulary is 3% of the work."""

    dp: int
    tp: int
    heads: int
    layers: int
    moe: bool

    def overrides(self) -> list[str]:
        """Of the default config."""
        hidden = 64 * self.heads
        width = 64 * round(self.heads * 11 / 3)
        return [
            f"model={{model_type: {'mixtral' if self.moe else 'llama'}, hidden_size: {hidden}}}",
            f"model.num_hidden_layers={self.layers}",
            f"model.num_attention_heads={self.heads}",
            f"model.num_key_value_heads={self.heads}",
            f"model.vocab_size={hidden * self.layers // 2}",
            *(
                ["model.num_experts=12", "model.num_experts_per_tok=4", f"model.moe_intermediate_size={width // 4}"]
                if self.moe
                else [f"model.intermediate_size={width}"]
            ),
            "data.seq_len=1024",
            f"train={{global_batch: {self.dp}, micro_batch: 1, schedule: constant, lr: 1e-6}}",
            f"parallel={{dp: {self.dp}, tp: {self.tp}}}",
            "migration={overlap: false, rebalance_every: 0}",
            "resilience.straggler_steps=0",
        ]


CASES = {
    f"{name}, {'MoE' if moe else 'dense'}": Case(*shape, moe)
    for name, shape in {"2 x 4": (2, 4, 12, 2), "4 x 2": (4, 2, 6, 2), "4 heads on 3": (2, 4, 4, 4)}.items()
    for moe in (False, True)
}


class Paths(NamedTuple):
    """Medians over steps. In the last two, the first replica has lost its last rank."""

    healthy: Path
    lending: Path
    not_lending: Path
    by_phases: float
    """The healthy step by `critical_path`, as a check of the method."""


def measure(bench: Bench, case: Case) -> Paths:
    def run(lend: bool, healthy_steps: int) -> Measured:
        options = [f"parallel.lend_tokens={str(lend).lower()}", f"train.steps={healthy_steps + _PERIOD}"]
        kill = faults((healthy_steps + 1, case.tp - 1, "kill"))
        return bench.train(*case.overrides(), *options, bench.random_tokens, kill, recipe="traced")

    def settled(measured: Measured, period: int) -> list[dict[int, dict[str, Any]]]:
        return [measured.probes[period * _PERIOD + step + 1] for step in range(_SETTLING, _PERIOD)]

    def median(steps: list[dict[int, dict[str, Any]]]) -> Path:
        paths = [longest_path({rank: probe["trace"] for rank, probe in ranks.items()}) for ranks in steps]
        return Path(*np.median(paths, axis=0).tolist())

    lending, not_lending = run(True, _PERIOD), run(False, 0)
    healthy = settled(lending, 0)
    by_phases = float(np.median([critical_path(ranks) for ranks in healthy]))
    return Paths(median(healthy), median(settled(lending, 1)), median(settled(not_lending, 0)), by_phases)


def lending(bench: Bench) -> None:
    """throughput with 1 of 8 ranks dead and one sequence a replica, with and without lending"""
    ratios = []
    print("  of 7/8 on the critical path: the whole step (forward and backward alone)")
    for name, case in CASES.items():
        paths = measure(bench, case)
        on, off = (np.divide(paths.healthy, damaged) * 8 / 7 for damaged in (paths.lending, paths.not_lending))
        seconds = ", ".join(f"{path.step:.3f}" for path in paths[:3])
        print(f"  {name}: {on[0]:.1%} ({on[1]:.1%}) with lending, {off[0]:.1%} ({off[1]:.1%}) without", end="")
        print(f"; CPU s healthy, with, without: {seconds}", flush=True)
        ratios.append(paths.healthy.step / paths.by_phases)
    print(f"  a healthy step's path over its sum of phases: {spread(ratios)}")
