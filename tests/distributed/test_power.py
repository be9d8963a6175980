"""Power boost, against a double of NVML. No test touches a GPU."""

import json
import os
import queue
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from harness import environment, fault, run_ranks, train, wait_for
from hypothesis import given, settings
from hypothesis import strategies as st

from nonuniform import AdamW, Batching, Job
from nonuniform.config.schema import Power
from nonuniform.partition.boost import allot_power
from nonuniform.partition.hardware import PRESETS
from nonuniform.partition.layout import Layout, Scope
from nonuniform.partition.plan import Plan
from nonuniform.partition.planner import Planner
from nonuniform.partition.units import UnitSet
from nonuniform.partition.workload import SharePlanner, Work, Workload
from nonuniform.power import controller as power

DOUBLES = str(Path(__file__).parents[1] / "helpers" / "doubles")
USUAL = 700_000
CPU = torch.device("cpu")


class Gpus:
    def __init__(self, folder):
        self.folder = folder

    def add(self, index, **state):
        gpu = {"limits": [USUAL], "highest": 1_000_000, "processes": 1, "permitted": True} | state
        (self.folder / f"GPU-{index}").write_text(json.dumps(gpu))

    def limits(self, index=0):
        """Every limit that the GPU has had."""
        return json.loads((self.folder / f"GPU-{index}").read_text())["limits"]


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_NVML", str(tmp_path))
    monkeypatch.syspath_prepend(DOUBLES)
    monkeypatch.setattr(power, "gpu_uuid", lambda device: "GPU-0")
    return Gpus(tmp_path)


def limit_and_reports(dry_run=False):
    reports = queue.SimpleQueue()
    return power.PowerLimit(CPU, dry_run, lambda **told: reports.put(told)), lambda: reports.get(timeout=30)


def damaged(dp, tp, heads, *lost):
    planner = Planner(Layout.build(dp, tp), [UnitSet("heads", heads, Scope.REPLICA, weight_bytes=8)])
    speeds = np.ones(dp * tp)
    speeds[list(lost)] = 0
    shares = SharePlanner(planner, Workload({"heads": Work(1e12)}), PRESETS["h100"], dp, False, False)
    return shares, Plan.settled(planner, planner.target(speeds))


@pytest.mark.parametrize("tp, heads, expected", [(32, 128, 5 / 4), (4, 12, 4 / 3), (4, 8, 3 / 2), (8, 7, 1)])
def test_the_need_follows_the_widest_shard(tp, heads, expected):
    planner, plan = damaged(2, tp, heads, 1)
    assert planner.needed_speed(plan).ravel() == pytest.approx([expected, 1])


@settings(derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 8), st.floats(1, 2), st.floats(1, 2))
def test_power_stays_within_the_limit_and_the_budget_and_wastes_neither(data, size, limit, budget):
    live = np.array(data.draw(st.lists(st.integers(0, size), min_size=6, max_size=6)))
    wanted = np.array(data.draw(st.lists(st.floats(1, 3), min_size=6, max_size=6)))
    allotted = allot_power(wanted, live, np.arange(6) // 2, size, limit, budget)
    wished = np.minimum(wanted, limit)
    assert ((allotted >= 1) & (allotted <= wished + 1e-9)).all()
    for domain in (slice(0, 2), slice(2, 4), slice(4, 6)):
        drawn = (allotted * live)[domain].sum()
        whole = live[domain].sum() == 2 * size
        assert drawn == pytest.approx(2 * size if whole else min((wished * live)[domain].sum(), 2 * size * budget))


class Asked(list):
    ask = list.append


@pytest.mark.parametrize(
    "options, gain, asked, batch",
    [
        ({"domain_budget": 1.3}, 8 / 7, (8 / 7) ** (1 / 0.58), [60, 60]),
        ({"domain_budget": 1.3}, 1.5, (8 / 7) ** (1 / 0.58), [60, 60]),  # Never more than a healthy share.
        ({}, 1.07, 8 / 7, [58, 62]),  # Only the lost GPU's power, which buys part of the way.
        ({"max_power": 1.1}, 1.0, 1.1, [56, 64]),  # Asked for, but nothing came of it.
        ({"dry_run": True}, 8 / 7, 8 / 7, [56, 64]),
        ({"boost": False}, 8 / 7, None, [56, 64]),
    ],
)
def test_survivors_get_the_share_that_they_are_measured_to_sustain(options, gain, asked, batch):
    planner, plan = damaged(2, 8, 56, 3)
    boost = power.Boost(planner, Power(**{"boost": True, "measure_steps": 3} | options), 0, limit := Asked())
    boost.aim(plan, np.flatnonzero(plan.speeds))
    assert limit == ([] if asked is None else [pytest.approx(asked)])
    work = plan.computing["heads"].sum(axis=0) * 1.0
    for _ in range(3):
        assert planner.shares(plan, 120, 1, False, boost.gain).batch.tolist() == [56, 64]
        boost.observe(work / np.repeat([gain, 1], 8), work)
    assert planner.shares(plan, 120, 1, False, boost.gain).batch.tolist() == batch
    for _ in range(3):  # The GPUs throttle.
        boost.observe(work, work)
    assert planner.shares(plan, 120, 1, False, boost.gain).batch.tolist() == [56, 64]


def test_a_stage_whose_layers_reach_a_higher_rate_is_not_taken_for_boosted():
    layout = Layout.build(2, 2, pp=3)
    sets = [UnitSet(f"heads {chunk}", 8, Scope.REPLICA, weight_bytes=8, chunks=(chunk,)) for chunk in range(3)]
    planner, speeds = Planner(layout, sets), np.arange(layout.world).clip(max=1) * 1.0
    workload = Workload({units.name: Work(1e12) for units in sets})
    shares = SharePlanner(planner, workload, PRESETS["h100"], 2, False, False)
    boost = power.Boost(shares, Power(boost=True, measure_steps=1), 1, Asked())
    boost.aim(Plan.settled(planner, planner.target(speeds)), np.flatnonzero(speeds))
    rates = np.where(layout.stage == 0, 1.5, 1)
    assert not boost.observe(speeds / rates, speeds)
    rates[1] *= 1.25
    assert boost.observe(speeds / rates, speeds) and boost.gain[0, 0, 0] == pytest.approx(1.25)


def test_a_limit_is_raised_up_to_the_devices_and_restored(gpus):
    gpus.add(0, highest=840_000)
    limit, report = limit_and_reports()
    for factor in (1.1, 1.3, 1.0):
        limit.ask(factor)
    assert [report()["status"] for _ in range(4)] == ["boosted", "restored"] * 2
    assert gpus.limits() == [USUAL, 770_000, USUAL, 840_000, USUAL]


@pytest.mark.parametrize(
    "state, dry_run, status, words",
    [
        ({"permitted": False}, False, "refused", "Insufficient Permissions"),
        ({"highest": USUAL}, False, "refused", "highest limit"),
        ({"processes": 2}, False, "refused", "shared"),
        ({}, True, "dry_run", "from 700 W to 840 W"),
    ],
)
def test_the_limit_is_left_alone(gpus, state, dry_run, status, words):
    gpus.add(0, **state)
    limit, report = limit_and_reports(dry_run)
    limit.ask(1.2)
    told = report()
    assert told["status"] == status and words in told["message"]
    assert gpus.limits() == [USUAL]


def test_a_limit_that_an_operator_has_set_since_stays(gpus):
    gpus.add(0)
    limit, report = limit_and_reports()
    limit.ask(1.2)
    assert report()["status"] == "boosted"
    gpus.add(0, limits=[500_000])
    limit.ask(1.0)
    report()
    assert gpus.limits() == [500_000]


def test_a_keeper_restores_the_limit_when_a_scheduler_terminates_it(gpus):
    gpus.add(0)
    request = json.dumps([os.getpid(), "GPU-0", 1.2, False])
    command = [sys.executable, "-m", "nonuniform.power.daemon", request]
    env = environment()
    env["PYTHONPATH"] += os.pathsep + DOUBLES
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as keeper:
        assert json.loads(keeper.stdout.readline())[0] == "boosted"
        keeper.terminate()
        assert keeper.wait(30) == 0
    assert gpus.limits() == [USUAL, 840_000, USUAL]


def boosted_job(argument):
    """Ranks whose compute takes the time that their double's power limit allows."""
    folder, faults, steps = argument
    rank, gpus = int(os.environ["RANK"]), Gpus(Path(folder))
    rejoins = faults[-1]["action"] == "rejoin"
    sys.path.insert(0, DOUBLES)
    power.gpu_uuid = lambda device: f"GPU-{rank}"
    model = torch.nn.Linear(1, 1)
    options = {"boost": True, "max_power": 2, "speed_exponent": 1, "measure_steps": 3}
    job = Job(
        model, AdamW(lr=0.1), Batching(12, 12), {"parallel": {"dp": 2, "tp": 2}, "power": options, "faults": faults}
    )
    for step in job.steps(steps):
        with step:
            if step.number == 3 and rank == 0:
                wait_for(lambda: gpus.limits()[-1] > USUAL, 30)
            if rejoins and step.number > 10 and step.mesh.world.size < 4:
                time.sleep(0.5)  # The replacement needs time to start.
            for batch in step.micro_batches():
                work = step.mesh.meter.work = len(batch.samples) / step.mesh.tp.size
                step.mesh.meter.stretches = lambda work=work: [work * USUAL / gpus.limits(rank)[-1]]
                step.backward(model(torch.ones(1)).sum(), 1)
            if step.number == steps and rejoins:  # Not left to the exit.
                wait_for(lambda: gpus.limits()[-1] == USUAL, 30)


@pytest.mark.parametrize(
    "then, steps",
    [([fault(10, 1, "rejoin")], 40), ([fault(10, 0)], 12), ([], 12)],
    ids=["rejoin", "sigkill", "exit"],
)
def test_a_job_boosts_the_survivor_and_the_limit_comes_back(fork_server, gpus, then, steps):
    for index in range(4):
        gpus.add(index, highest=2 * USUAL)
    _, events = run_ranks(fork_server, boosted_job, 4, [str(gpus.folder), [fault(2, 1), *then], steps])
    wait_for(lambda: gpus.limits() == [USUAL, 2 * USUAL, USUAL], 30)
    assert [gpus.limits(index) for index in (1, 2, 3)] == [[USUAL]] * 3
    layouts = [(event["tp"][0], event["batch"]) for event in events if event["event"] == "layout"]
    assert layouts[:3] == [([0, 1], [6, 6]), ([0], [4, 8]), ([0], [6, 6])]
    told = [(event["rank"], event["status"]) for event in events if event["event"] == "power"]
    assert told[0] == (0, "boosted")


@pytest.mark.slow
def test_the_limit_comes_back_when_the_launcher_is_killed(gpus, tmp_path):
    for index in range(4):
        gpus.add(index, highest=2 * USUAL)
    script = tmp_path / "job.py"
    script.write_text(
        f"import sys\nsys.path += {sys.path!r}\nfrom test_power import boosted_job\n"
        f"boosted_job({[str(gpus.folder), [fault(2, 1)], 10**6]!r})"
    )
    command = [sys.executable, "-m", "moe.cli", "run", "--nproc", "4", str(script)]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.DEVNULL) as launcher:
        try:
            wait_for(lambda: gpus.limits()[-1] > USUAL)
            family = psutil.Process(launcher.pid).children(recursive=True)
        finally:
            launcher.send_signal(signal.SIGKILL)
    wait_for(lambda: gpus.limits()[-1] == USUAL, 30)
    wait_for(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family), 30)


def test_without_a_gpu_training_falls_back_and_stays_exact(fork_server, tmp_path):
    run = train(fork_server, tmp_path, "power={boost: true, measure_steps: 2}", faults=[fault(2, 1)])
    run.assert_exact()
    assert [(event["rank"], event["status"]) for event in run.events("power")] == [(0, "refused")]
