"""The result of a fabric sweep: its bandwidths, its dips, and the hardware that it describes."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter

from nonuniform.partition.hardware import Collective, Hardware, Link, Tier, bus_factor, rounds
from nonuniform.simulator.json_file import read_json

DIP = 0.7
"""A point is a dip if its bandwidth is under this share of what a smaller message reached."""
VALUE_BYTES = 4
_ROW = "{:>12} {:>12} {:>7} {:>6} {:>6} {:>10} {:>8} {:>8} {:>7}"

Positive = Annotated[float, Field(ge=1e-12, le=1e24)]


class Point(BaseModel):
    collective: Collective
    tier: Tier
    ranks: int = Field(ge=2, le=1 << 20)
    size: int = Field(gt=0, le=1 << 50)
    seconds: Positive
    wrong: int = 0

    @property
    def algorithm_bandwidth(self) -> float:
        return self.size / self.seconds

    @property
    def bus_bandwidth(self) -> float:
        return self.algorithm_bandwidth * bus_factor(self.collective, self.ranks)


class Sweep(BaseModel):
    device: str = Field(max_length=200)
    backend: str = Field(max_length=200)
    domain: int | None = Field(default=None, gt=0, le=1 << 20)
    """None if one host was split in halves, which says nothing of the network."""
    flops: Positive
    memory_bandwidth: Positive
    points: list[Point] = Field(min_length=1)

    def curves(self) -> dict[tuple[Tier, Collective], list[Point]]:
        """Each in order of size."""
        curves: dict[tuple[Tier, Collective], list[Point]] = defaultdict(list)
        for point in self.points:
            curves[point.tier, point.collective].append(point)
        return {key: sorted(curve, key=lambda point: point.size) for key, curve in curves.items()}


def read_sweep(path: Path) -> Sweep:
    return read_json(path, TypeAdapter(Sweep), "cluster.calibration", "the --output of `nonuniform fabric`")


def dips(curve: list[Point]) -> list[bool]:
    """Bandwidth should rise with size and then stay level. True where it does not."""
    bandwidths = np.array([point.bus_bandwidth for point in curve])
    return (bandwidths < DIP * np.maximum.accumulate(bandwidths)).tolist()


def fit_link(curve: list[Point]) -> Link:
    """The latency and bandwidth with the least relative error, so that small sizes count like large ones."""
    from scipy.optimize import nnls  # Slow to import, and most studies have no calibration.

    terms = np.array([[rounds(p.collective, p.tier, p.ranks) / p.seconds, p.bus_bandwidth] for p in curve], float)
    scale = terms.max(axis=0)
    latency, per_byte = nnls(terms / scale, np.ones(len(curve)))[0] / scale
    # A sweep of small messages alone shows no limit to the bandwidth, so take the most that it saw.
    return Link(float(latency), float(1 / per_byte if per_byte else scale[1]))


def format_curve(curve: list[Point]) -> str:
    """In the columns of nccl-tests."""
    first, link = curve[0], fit_link(curve)
    where = "inside a domain" if first.tier == "inside" else "across domains"
    lines = [
        f"#\n# {first.collective} {where}, {first.ranks} ranks",
        "#" + _ROW.format("size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong")[1:],
        "#" + _ROW.format("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "")[1:].rstrip(),
    ]
    for point, dip in zip(curve, dips(curve), strict=True):
        count = point.size // VALUE_BYTES // (1 if point.collective == "all_reduce" else point.ranks)
        redop = "sum" if "reduce" in point.collective else "none"
        rates = (f"{rate / 1e9:.3f}" for rate in (point.algorithm_bandwidth, point.bus_bandwidth))
        row = _ROW.format(point.size, count, "float", redop, -1, f"{point.seconds * 1e6:.1f}", *rates, point.wrong)
        lines.append(row + "  # dip" * dip)
    lines.append(f"# fit: {link.latency * 1e6:.1f} us a round, {link.bandwidth / 1e9:.3f} GB/s")
    return "\n".join(lines)


def calibrate(hardware: Hardware, sweep: Sweep) -> Hardware:
    """`hardware` with what was measured. A tier or collective that was not keeps its figures."""
    curves = {key: curve for key, curve in sweep.curves().items() if sweep.domain or key[0] == "inside"}
    return replace(
        hardware,
        name=f"{sweep.device}, calibrated",
        flops=sweep.flops,
        memory_bandwidth=sweep.memory_bandwidth,
        domain=sweep.domain or hardware.domain,
        links={**hardware.links, **{key: fit_link(curve) for key, curve in curves.items()}},
    )
