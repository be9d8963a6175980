"""A simulation as a picture."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nonuniform.simulator.cost import CostModel
from nonuniform.simulator.policies import POLICIES
from nonuniform.simulator.simulator import Simulation, simulate

_CURVES = ("drop_replica", "ntp", "ntp_boost", "nonuniform", "nonuniform_boost")
_POINTS, _SAMPLES = 9, 30


def plot(cost: CostModel, simulation: Simulation, path: Path) -> None:
    figure = Figure((11, 4.8), layout="constrained")
    figure.suptitle(f"Simulated: {cost.study.gpus:,} x {cost.hardware.name}", parse_math=False)
    left, right = figure.subplots(1, 2)
    _losses(left, simulation)
    _curves(right, cost, simulation.failed.max())
    for axes in (left, right):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.locator_params("x", nbins=5, steps=[1, 2, 5, 10])
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def _losses(axes: Axes, simulation: Simulation) -> None:
    names, results = list(simulation.policies), simulation.policies.values()
    degraded = [result.degraded for result in results]
    bars = axes.barh(names, degraded, color="#4c78a8", label="while running")
    if simulation.history is not None:
        stalled = [result.stalled for result in results]
        bars = axes.barh(names, stalled, left=degraded, color="#e45756", label="in stalls and redone work")
        axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.14))
    axes.bar_label(bars, [f"{1 - result.goodput:.1%}" for result in results], padding=3)
    axes.set(xlabel="Goodput lost", xlim=(0, 1.15 * max(1.001 - result.goodput for result in results)))
    axes.invert_yaxis()


def _curves(axes: Axes, cost: CostModel, most_failed: float) -> None:
    fractions, policies = np.linspace(0, most_failed, _POINTS), {name: POLICIES[name] for name in _CURVES}
    fixed = cost.study.failures.model_copy(update={"trace": None, "samples": _SAMPLES})
    results = [
        simulate(cost, policies, fixed.model_copy(update={"failed_fraction": fraction})).policies
        for fraction in fractions
    ]
    for name, policy in policies.items():
        losses = [result[name].degraded for result in results]
        axes.plot(fractions, losses, "-" if policy.live else "--", label=name)
    axes.set(xlabel="GPUs down", ylabel="Throughput lost while running")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2)
