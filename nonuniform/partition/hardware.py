"""A cluster's GPUs and its two network tiers. docs/cost-model.md gives the source of each figure."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "all_to_all_uneven"]
COLLECTIVES: tuple[Collective, ...] = get_args(Collective)
Tier = Literal["inside", "across"]
Preset = Literal["h100", "b200", "gb200_nvl72", "cpu"]


class Link(NamedTuple):
    latency: float
    """Seconds per round of messages."""
    bandwidth: float
    """Bytes a second out of one GPU."""


def bus_factor(collective: Collective, ranks: int) -> float:
    """Bus bandwidth over size/time, as nccl-tests defines it: what a rank sends, per byte of the size."""
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


def rounds(collective: Collective, tier: Tier, ranks: int) -> int:
    """Rounds of messages: a ring inside a domain, a tree across domains, and one for an all-to-all."""
    if collective.startswith("all_to_all"):
        return min(ranks - 1, 1)
    one_way = ranks - 1 if tier == "inside" else (ranks - 1).bit_length()
    return one_way * (2 if collective == "all_reduce" else 1)


@dataclass(frozen=True)
class Hardware:
    name: str
    flops: float
    memory: float
    memory_bandwidth: float
    domain: int
    """GPUs that share the fast tier."""
    links: Mapping[tuple[Tier, Collective], Link]
    block_overhead: float = 0.0
    """The seconds of a pass through one attention, MLP or MoE block however small it is: Python and launches."""
    score_cost: float = 1.0
    """The time of a multiply-add of attention's scores, over that of a matrix product."""

    def collective(self, collective: Collective, ranks: int, stride: int = 1) -> Link:
        """The whole operation among `ranks` GPUs, `stride` apart: it takes latency + size / bandwidth."""
        if ranks < 2:
            return Link(0.0, np.inf)
        inside, across = self.links["inside", collective], self.links["across", collective]
        near = min(max(self.domain // stride, 1), ranks)
        domains = -(-ranks // near)
        if collective.startswith("all_to_all"):
            sent_inside, sent_across = (near - 1) / ranks, (ranks - near) / ranks
        else:  # The members in a domain share out what must leave it.
            sent_inside, sent_across = bus_factor(collective, near), bus_factor(collective, domains) / near
        return Link(
            rounds(collective, "inside", near) * inside.latency
            + rounds(collective, "across", domains) * across.latency,
            1 / max(sent_inside / inside.bandwidth, sent_across / across.bandwidth),
        )

    def seconds(self, collective: Collective, size: float, ranks: int, stride: int = 1) -> float:
        """`size` is in bytes, as in nccl-tests: the larger of a rank's input and output."""
        latency, bandwidth = self.collective(collective, ranks, stride)
        return latency + size / bandwidth


def _links(
    inside: float, across: float, latencies: tuple[float, float] = (1.9e-6, 4e-6)
) -> dict[tuple[Tier, Collective], Link]:
    tiers: dict[Tier, Link] = {"inside": Link(latencies[0], inside), "across": Link(latencies[1], across)}
    return {(tier, collective): link for tier, link in tiers.items() for collective in COLLECTIVES}


PRESETS: dict[Preset, Hardware] = {
    "h100": Hardware("H100", 990e12, 80e9, 3.35e12, 8, _links(450e9, 50e9)),
    "b200": Hardware("B200", 2250e12, 192e9, 8e12, 8, _links(900e9, 50e9)),
    "gb200_nvl72": Hardware("GB200 NVL72", 2500e12, 186e9, 8e12, 72, _links(900e9, 50e9)),
    # Scores took 2 times as long as MKL's products, and 4.5 times as long as oneDNN's.
    "cpu": Hardware("CPU core", 100e9, 16e9, 10e9, 8, _links(1e9, 1e9, (1e-4, 1e-4)), 5e-4, score_cost=3.0),
}
