"""Units move behind the step: rebalancing, draining, growing back and stragglers."""

import os
import signal

import numpy as np
import pytest
import torch
from harness import fault, slow, train

from moe import ExpertPolicy
from moe.training.recipe import native
from nonuniform.partition.layout import Layout, Scope
from nonuniform.partition.planner import Planner
from nonuniform.partition.units import UnitSet
from nonuniform.runtime import refiner

# A returning rank starts while the others train on, so these runs leave it time.
LONG = "train.steps=40"


def skewed(setup):
    recipe = native(setup)
    recipe.model.layers[1].mlp.router.bias[:2] += recipe.model.layers[1].mlp.router.bias.new_tensor([0.6, 0.1])
    return recipe


def poisoned(setup):
    torch.use_deterministic_algorithms(True)  # Which fills uninitialised memory with NaN.
    assert torch.empty(1).isnan()
    return native(setup)


def imbalance(load):
    rows = list(load["dispatched"].values())
    return max(rows) * len(rows) / sum(rows)


@pytest.mark.parametrize("overlap", ["true", *slow("false")])
def test_a_killed_rank_rejoins_during_warm_up(fork_server, tmp_path, overlap):
    options = [LONG, "train.warmup_steps=35", f"migration.overlap={overlap}", "train.global_batch=6"]
    run = train(fork_server, tmp_path, *options, faults=[fault(2, 0), fault(4, 0, "rejoin")])
    assert run.degrees() == [[2, 2], [1, 2], [2, 2]]
    assert run.events("layout")[-1]["batch"] == [3, 3]
    assert [event["rank"] for event in run.events("worker")].count(0) == 2
    run.assert_exact()


@pytest.mark.parametrize("sharded", ["false", "true"])
@pytest.mark.slow
def test_no_row_is_read_before_it_has_arrived(fork_server, tmp_path, sharded):
    options = [LONG, "parallel={dp: 3, tp: 2}", f"parallel.shard_optimizer={sharded}", "migration.budget_mb=0.03"]
    faults = [fault(2, 0), fault(3, 0, "rejoin"), fault(4, 3, "drain")]
    run = train(fork_server, tmp_path, *options, faults=faults, recipe="test_migration:poisoned")
    assert run.degrees()[-1] == [2, 1, 2] and not run.events("rollback")
    run.assert_exact()


def test_samples_stay_in_order_across_epochs(fork_server, tmp_path):
    (data := tmp_path / "text.txt").write_text("".join(chr(33 + i * i % 89) for i in range(171)))
    layout = ["parallel={dp: 4, tp: 1}", f"data.path={data}", LONG]
    run = train(fork_server, tmp_path / "run", *layout, faults=[fault(2, 1), fault(4, 1, "rejoin")])
    assert run.degrees() == [[1, 1, 1, 1], [1, 0, 1, 1], [1, 1, 1, 1]]
    run.assert_exact()


@pytest.mark.slow
def test_a_slot_restarts_up_to_its_limit(fork_server, tmp_path):
    run = train(fork_server, tmp_path, "resilience.max_restarts=1", LONG, faults=[fault(2, 3), fault(30, 3)])
    assert run.degrees()[-2:] == [[2, 2], [2, 1]] and len(run.events("failure")) == 2
    assert [event["rank"] for event in run.events("worker")].count(3) == 2
    run.assert_exact()


@pytest.mark.parametrize("options", [[], ["migration.overlap=false"], ["parallel.shard_optimizer=true"]])
def test_a_drained_rank_hands_over_the_only_copy(fork_server, tmp_path, options):
    layout = ["parallel.dp=1", "parallel.tp=3", "train.steps=8"]
    run = train(fork_server, tmp_path, *layout, *options, faults=[fault(2, 0, "drain")])
    assert [event["rank"] for event in run.events("left")] == [0] and run.degrees() == [[3], [2]]
    assert not run.events("failure") and not run.events("rollback")
    run.assert_exact()


def test_sigterm_to_a_worker_drains_it(fork_server, tmp_path):
    pids = {}

    def watch(event):
        if event["event"] == "worker":
            pids[event["rank"]] = event["pid"]
        elif event["event"] == "step" and event["step"] == 2:
            os.kill(pids[1], signal.SIGTERM)

    run = train(fork_server, tmp_path, "train.steps=20", on_event=watch)
    assert [event["rank"] for event in run.events("left")] == [1] and not run.events("failure")
    run.assert_exact()


def test_a_small_budget_spreads_a_move_over_steps(fork_server, tmp_path):
    layout = ["parallel.dp=1", "train.steps=20", "migration.budget_mb=0.02"]
    run = train(fork_server, tmp_path, *layout, faults=[fault(2, 1, "drain")])
    (migration,) = run.events("migration")
    steps = migration["last_step"] - migration["first_step"] + 1
    assert steps > 3 and migration["bytes"] <= steps * 20_000
    run.assert_exact()


@pytest.mark.parametrize("budget", [0.01, *slow(1024)])
@pytest.mark.parametrize("victim", ["source", "destination"])
def test_a_kill_in_the_middle_of_a_migration(fork_server, tmp_path, victim, budget):
    faults = [fault(2, 1, "drain"), fault(2, 1 if victim == "source" else 0, phase="migration")]
    run = train(
        fork_server, tmp_path, "parallel.tp=3", "train.steps=12", f"migration.budget_mb={budget}", faults=faults
    )
    assert len(run.events("failure")) == 1 and not run.events("rollback")
    run.assert_exact()


@pytest.mark.slow
def test_a_newcomer_dies_while_it_catches_up(fork_server, tmp_path):
    faults = [fault(2, 1), fault(4, 1, "rejoin"), fault(4, 1, phase="migration")]
    run = train(fork_server, tmp_path, LONG, faults=faults)
    assert [event["rank"] for event in run.events("failure")] == [1, 1]
    run.assert_exact()


@pytest.mark.parametrize("ranks", [4, 3])
@pytest.mark.slow
def test_a_skewed_router_is_balanced(fork_server, tmp_path, ranks):
    model = ["model.num_experts=8", "router={aux_loss_coef: 0}", "train.lr=1e-4", "data.seq_len=32"]
    layout = ["parallel={dp: 1, tp: 4}", "train.global_batch=8", "train.micro_batch=8"]
    run = train(
        fork_server,
        tmp_path,
        *model,
        *layout,
        "migration.rebalance_every=11",
        "train.steps=30",
        faults=[fault(2, 3, "drain")] if ranks == 3 else [],
        recipe="test_migration:skewed",
    )
    first, _, last = run.events("load")
    assert len(last["dispatched"]) == ranks and max(last["tokens"][0]) > 3.9 * sum(last["tokens"][0]) / 8
    assert imbalance(last) <= 1.05 and (ranks == 3 or imbalance(first) > 1.5)
    run.assert_exact()


@pytest.mark.slow
def test_a_slow_rank_gets_less_work_and_a_very_slow_one_leaves(fork_server, tmp_path):
    layout = ["parallel={dp: 4, tp: 1}", "train.global_batch=16", "train.steps=30", "resilience.straggler_steps=3"]
    faults = [fault(2, 1, "slow", factor=3), fault(2, 2, "slow", factor=25)]
    # Rebalancing more often than the monitor judges must not keep it from judging.
    run = train(fork_server, tmp_path, *layout, "train.micro_batch=1", "migration.rebalance_every=2", faults=faults)
    batch = run.events("layout")[-1]["batch"]
    assert 0 < batch[1] < min(batch[0], batch[3]) and [event["rank"] for event in run.events("left")] == [2]
    run.assert_exact()


def test_a_large_job_is_refined_by_another_process_with_the_same_result(monkeypatch):
    planner = Planner(Layout.build(1, 8), [UnitSet("experts", 32, Scope.GROUP, policy=ExpertPolicy(1, 1))])
    arguments = (np.ones(8), planner.home, {"experts": 1e5 / np.arange(1, 33)})
    here = refiner.refine(planner, *arguments).placements["experts"]
    monkeypatch.setattr(refiner, "SMALL", 0)
    monkeypatch.setattr(Planner, "target", None)
    assert np.array_equal(refiner.refine(planner, *arguments).placements["experts"], here)
    assert not np.array_equal(here, planner.home["experts"])
