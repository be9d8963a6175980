"""Timing the collectives as training issues them, and the device's own speed."""

import contextlib
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nonuniform.comm.group import Group
from nonuniform.comm.mesh import Mesh
from nonuniform.config.schema import Settings, parse
from nonuniform.coordinator.client import Client
from nonuniform.coordinator.protocol import Join, Joining, Report, Vote
from nonuniform.errors import InputError, Interrupted, JobError
from nonuniform.metrics.timers import Meter
from nonuniform.partition.hardware import COLLECTIVES, Collective, Tier
from nonuniform.partition.layout import Scope
from nonuniform.partition.splits import apportion
from nonuniform.runtime.device import await_backend, claim_device
from nonuniform.simulator.curves import DIP, VALUE_BYTES, Point, Sweep, dips, format_curve

_WARM_UP = 2


def measure(request: dict[str, Any]) -> None:
    """What each worker of `nonuniform fabric` runs. Rank 0 prints and writes."""
    client, settings = Client.current(), parse(Settings, request["settings"])
    parallel = settings.parallel
    claimed = claim_device(client, parallel)
    meter = Meter(claimed)
    client.pulse = meter.pulse
    client.ask(Join(request["settings"], by_invitation=False), Joining)
    backend = await_backend(client, claimed, settings.resilience)
    generation = client.next_generation(None)
    device, library = _device_name(backend.device), "NCCL" if backend.name == "nccl" else "gloo"
    flops, memory_bandwidth = _device_speeds(backend.device)

    def say(text: str) -> None:
        if client.rank == 0:
            _print(text)

    say(f"# {client.world} ranks on {client.hosts} host(s), in domains of {parallel.tp}: {device}, {library}")
    say(f"# rank 0: {flops / 1e12:.4g} TFLOP/s, {memory_bandwidth / 1e9:.4g} GB/s of memory traffic")
    points: list[Point] = []
    try:
        if not generation.members.all():
            raise Interrupted
        mesh = Mesh(parallel.layout(), client.rank, generation, backend, meter)
        mesh.connect()
        tiers: dict[Tier, Group] = {"inside": mesh.tp, "across": mesh.dp[Scope.REPLICA]}
        for tier, group in tiers.items():
            for collective in COLLECTIVES if group.size > 1 else ():
                curve = list(_sweep(mesh.world, group, tier, collective, request["sizes"], request["iterations"]))
                points += curve
                say(format_curve(curve))
        # Like a step, the sweep ends in a vote, so that no rank leaves while another still receives.
        mesh.synchronize()
        report = Report("regroup", 0)
        generation.vote(Vote(generation.number, 0, report), report)
    except Interrupted:
        raise JobError("a rank was lost, or the ranks could not reach each other; the sweep is void") from None
    if client.rank == 0:
        result = Sweep(
            device=device,
            backend=library,
            domain=request["domain"],
            flops=flops,
            memory_bandwidth=memory_bandwidth,
            points=points,
        )
        _conclude(result, request["output"])


def _print(text: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # The reader has seen enough, but the output file is still due.
        os.write(1, f"{text}\n".encode())


def _conclude(result: Sweep, output: str | None) -> None:
    count = sum(sum(dips(curve)) for curve in result.curves().values())
    _print(f"#\n# dips (under {DIP:.0%} of the bandwidth at a smaller size): {count}")
    if wrong := sum(point.wrong for point in result.points):
        raise JobError(f"{wrong:,} values arrived wrong; do not train on this fabric")
    if output:
        try:
            Path(output).write_text(result.model_dump_json(indent=1), encoding="utf-8")
        except OSError as error:
            raise InputError(f"--output: cannot write {output}: {error.strerror}") from None


def _sweep(
    world: Group, group: Group, tier: Tier, collective: Collective, sizes: Sequence[int], iterations: int
) -> Iterator[Point]:
    """All groups of a tier run at once, as in training. A time is the slowest rank's median."""
    counts = sorted({max(size // VALUE_BYTES // group.size, 1) * group.size for size in sizes})
    for count in counts:
        values, operation, expected = _case(group, collective, count)
        wrong = int((operation(values.clone()) != expected).sum())
        if collective == "all_reduce":
            values.zero_()  # It sums in place, again and again.
        world.to_host(world.stack(values[:0].new_zeros(1)))  # Start together.
        seconds = _median_seconds(partial(operation, values), iterations, group.device)
        figures = world.to_host(world.stack(torch.tensor([seconds, wrong], device=world.device).double()))
        yield Point(
            collective=collective,
            tier=tier,
            ranks=group.size,
            size=count * VALUE_BYTES,
            seconds=figures[:, 0].max(),
            wrong=int(figures[:, 1].sum()),
        )


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"


def _device_speeds(device: torch.device) -> tuple[float, float]:
    """FLOP/s in a large matrix product (bfloat16 on a GPU), and bytes a second read and written in a copy."""
    side, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (768, torch.float32)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    source = torch.ones(1 << (27 if device.type == "cuda" else 23), device=device)
    copy = torch.empty_like(source)
    return (
        2 * side**3 / _median_seconds(lambda: matrix @ matrix, 10, device),
        2 * source.nbytes / _median_seconds(lambda: copy.copy_(source), 10, device),
    )


def _case(group: Group, collective: Collective, count: int) -> tuple[Tensor, Callable[[Tensor], Tensor], Tensor]:
    """The input, the operation and its right result. Values tell the sender and the receiver."""
    ranks, index = group.size, group.index
    rows = [count // ranks] * ranks
    numbers = torch.arange(1, ranks + 1, dtype=torch.float32, device=group.device)

    def runs(lengths: list[int]) -> Tensor:
        return numbers.repeat_interleave(torch.tensor(lengths, device=group.device))

    if collective == "all_gather":
        return numbers[index].repeat(rows[0]), lambda x: group.gather(x, rows), runs(rows)
    if collective in ("all_reduce", "reduce_scatter"):
        # Small whole numbers, so that the sum is exact in any order.
        values, total = runs(rows) % 7 * (index % 5 + 1), sum(member % 5 + 1 for member in range(ranks))
        if collective == "all_reduce":
            return values, group.all_reduce, runs(rows) % 7 * total
        return values, lambda x: group.reduce_scatter(x, rows), (numbers[index] % 7 * total).repeat(rows[0])
    # In the uneven one, the last member receives three times as much as the first.
    send = rows if collective == "all_to_all" else apportion(count, np.linspace(1, 3, ranks)).tolist()
    receive = [send[index]] * ranks
    return runs(send) * (index + 1), lambda x: group.all_to_all(x, send, receive), runs(receive) * (index + 1)


def _median_seconds(operation: Callable[[], object], iterations: int, device: torch.device) -> float:
    marks = []
    for _ in range(_WARM_UP + iterations):
        operation()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks[_WARM_UP - 1 :])))
