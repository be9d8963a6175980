"""What a dead rank costs with and without lending, where each replica has one long sequence and none can be moved."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from benchmarks.bench import Bench, critical_path, faults
from benchmarks.paths import Path, longest_path, mean_trace

_SETTLING, _STEPS_A_ROUND = 2, 3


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
            "resilience={straggler_steps: 0, heartbeat_seconds: 60}",
        ]


CASES = {
    f"{name}, {'MoE' if moe else 'dense'}": Case(*shape, moe)
    for name, shape in {"2 x 4": (2, 4, 12, 2), "4 x 2": (4, 2, 6, 2), "4 heads on 3": (2, 4, 4, 4)}.items()
    for moe in (False, True)
}


_Steps = list[dict[int, dict[str, Any]]]
"""The probes of each step and rank."""


class Jobs(NamedTuple):
    """In the last two, the first replica has lost its last rank."""

    healthy: _Steps
    lending: _Steps
    not_lending: _Steps


def measure(bench: Bench, case: Case) -> Jobs:
    """The three jobs run at the same time, so that a drift in the machine's speed hits them alike."""
    options = [*case.overrides(), f"train.steps={_SETTLING + _STEPS_A_ROUND * bench.rounds}", bench.random_tokens]
    kill = faults((1, case.tp - 1, "kill"))

    def run(more: list[str]) -> _Steps:
        probes = replace(bench, fork_server=None).train(*options, *more, recipe="traced").probes
        return [ranks for step, ranks in probes.items() if step > _SETTLING]

    with ThreadPoolExecutor(3) as pool:
        return Jobs(*pool.map(run, [[], [kill, "parallel.lend_tokens=true"], [kill, "parallel.lend_tokens=false"]]))


def mean_path(steps: _Steps) -> Path:
    """Each step's own longest path, with all waits that the noise in CPU times causes."""
    paths = [longest_path({rank: probe["trace"] for rank, probe in ranks.items()}) for ranks in steps]
    return Path(*np.mean(paths, axis=0).tolist())


def path_of_means(steps: _Steps) -> Path:
    """The longest path of a step in which each stretch takes its mean time."""
    return longest_path({rank: mean_trace([ranks[rank]["trace"] for ranks in steps]) for rank in steps[0]})


def describe(jobs: Jobs) -> str:
    """The damaged jobs' throughput over 7/8 of the healthy one's."""
    seconds = np.array([[path(steps).step for path in (mean_path, path_of_means)] for steps in jobs])
    on, off = seconds[0] / seconds[1:] * 8 / 7
    check = seconds[0, 0] / np.mean([critical_path(ranks) for ranks in jobs.healthy])
    return (
        f"{on[0]:.1%} ({on[1]:.1%}) with lending, {off[0]:.1%} ({off[1]:.1%}) without; "
        f"the healthy path has {seconds[0, 0]:.3f} s, or {check:.2f} of its sum of phases"
    )


def lending(bench: Bench) -> None:
    """throughput with 1 of 8 ranks dead and one sequence a replica, with and without lending"""
    print("  of 7/8 on the critical path: step by step (from each stretch's mean time)")
    for name, case in CASES.items():
        print(f"  {name}: {describe(measure(bench, case))}", flush=True)
