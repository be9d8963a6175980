"""The fabric sweep, and the calibration that it feeds."""

import argparse
import json
from pathlib import Path

import pytest

from moe.cli import fabric, main
from nonuniform.launcher.agent import run_job
from nonuniform.launcher.cluster import Cluster
from nonuniform.partition.hardware import COLLECTIVES, PRESETS
from nonuniform.simulator.curves import Point, Sweep, calibrate, dips, fit_link, format_curve, read_sweep

PAPER = Path(__file__).parents[2] / "configs" / "simulate" / "ntp_paper.yaml"


def curve(seconds, collective="all_reduce", tier="inside", ranks=8):
    sizes = [1024 * 4**power for power in range(11)]
    return [Point(collective=collective, tier=tier, ranks=ranks, size=s, seconds=seconds(s)) for s in sizes]


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_bus_bandwidth(collective):
    point = Point(collective=collective, tier="across", ranks=16, size=60_100_000_000, seconds=1)
    assert point.bus_bandwidth / 1e9 == pytest.approx(112.7 if collective == "all_reduce" else 56.3, abs=0.05)


def test_only_a_fall_in_bandwidth_is_a_dip():
    assert not any(dips(curve(lambda size: 1e-5 + size / 1e11)))
    dipping = curve(lambda size: (1e-5 + size / 1e11) * {1 << 24: 3, 1 << 28: 1.1}.get(size, 1))
    flagged = [line.split()[0] for line in format_curve(dipping).splitlines() if line.endswith("dip")]
    assert flagged == [str(1 << 24)]


def test_a_fit_finds_the_link_of_a_ring():
    assert fit_link(curve(lambda size: 14 * (3e-6 + size / 8 / 370e9))) == pytest.approx((3e-6, 370e9))
    assert fit_link(curve(lambda size: 1e-3)).bandwidth > 0


@pytest.mark.parametrize("domain", [4, None])
def test_calibrated_hardware_gives_the_measured_times_back(domain):
    inside = curve(lambda size: 2e-5 + size / 2e11, "all_gather", "inside", 4)
    across = curve(lambda size: 9e-5 + size / 1e10, "all_reduce", "across", 6)
    sweep = Sweep(device="x", backend="x", domain=domain, flops=1, memory_bandwidth=1, points=inside + across)
    hardware = calibrate(PRESETS["h100"], sweep)
    for point in inside:
        assert hardware.seconds("all_gather", point.size, 4) == pytest.approx(point.seconds)
    if domain is None:  # The halves of one host say nothing of the network.
        assert hardware.links["across", "all_reduce"].bandwidth == 50e9 and hardware.domain == 8
    for point in across if domain else ():
        assert hardware.seconds("all_reduce", point.size, 6, stride=4) == pytest.approx(point.seconds)


def test_a_real_sweep_calibrates_a_study(fork_server, tmp_path, capsys):
    output, parser = tmp_path / "réseau.json", argparse.ArgumentParser()
    fabric.add_arguments(parser)
    words = f"--nproc 6 --domain 3 -b 100 -e 1M -f 70 -n 2 --device cpu --output {output}"
    outcome = run_job(fabric.launch(parser.parse_args(words.split()), Cluster()), Cluster(), fork_server=fork_server)
    assert outcome.status == "done", outcome.message
    curves = read_sweep(output).curves()
    assert set(curves) == {(tier, collective) for tier in ("inside", "across") for collective in COLLECTIVES}
    for (tier, _), points in curves.items():
        assert [(point.ranks, point.wrong) for point in points] == [(3 if tier == "inside" else 2, 0)] * 3
    capsys.readouterr()
    study = [str(PAPER), f"cluster.calibration={output}", "failures.samples=1", "--json"]
    assert main(["simulate", *study]) == 0
    assert "CPU, calibrated" in json.loads(capsys.readouterr().out)["assumptions"]["cluster"]


@pytest.mark.parametrize(
    "words", ["--nproc 1", "--domain 3", "--max-bytes 1T", "--min-bytes 1G", "--factor 1", "--output no/such/f.json"]
)
def test_bad_sweeps_are_refused(capsys, words):
    assert main(["fabric", *words.split()]) == 2
    assert words.split()[0] in capsys.readouterr().err


def test_a_file_that_is_no_sweep_is_refused(capsys, tmp_path):
    (path := tmp_path / "other.json").write_text('{"points": []}')
    assert main(["simulate", str(PAPER), f"cluster.calibration={path}"]) == 2
    assert "other.json must be the --output of `nonuniform fabric`" in capsys.readouterr().err
