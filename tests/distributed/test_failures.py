"""Real signals to real workers. Whatever fails, the run equals one process's."""

import os
import random
import signal
import threading

import pytest
from harness import fault, slow, train

STEP_PHASES = ["forward", "dispatch", "backward", "sync", "commit"]
QUICK = "resilience.heartbeat_seconds=1.5"


def failed(run):
    return [event["rank"] for event in run.events("failure")]


def assert_live_recovery(run, workers):
    assert not run.events("rollback") and not run.events("resume")
    assert len(run.events("worker")) == workers
    run.assert_exact()


@pytest.mark.parametrize("rank", [0, *slow(3)])
@pytest.mark.parametrize("phase", STEP_PHASES)
def test_a_kill_in_any_phase(fork_server, tmp_path, phase, rank):
    run = train(fork_server, tmp_path, "train.steps=4", faults=[fault(2, rank, phase=phase)])
    assert [(event["rank"], event["cause"]) for event in run.events("failure")] == [(rank, "killed by SIGKILL")]
    assert run.degrees() == [[2, 2], [1, 2] if rank == 0 else [2, 1]]
    assert_live_recovery(run, workers=4)


@pytest.mark.parametrize(("second", "degrees"), [(6, [3, 3]), (0, [2, 4]), (5, [3, 3])])
@pytest.mark.slow
def test_two_kills_in_turn(fork_server, tmp_path, second, degrees):
    faults = [fault(2, 1, phase="backward"), fault(3, second, phase="sync")]
    run = train(fork_server, tmp_path, "parallel.tp=4", "train.steps=5", faults=faults)
    assert run.degrees() == [[4, 4], [3, 4], degrees]
    assert_live_recovery(run, workers=8)


def test_a_damaged_replica_takes_less_of_the_same_batch(fork_server, tmp_path):
    run = train(fork_server, tmp_path, "train.global_batch=12", "train.steps=10", faults=[fault(2, 0)])
    first, last = run.events("layout")[0], run.events("layout")[-1]
    assert (first["batch"], last["batch"], last["tp"]) == ([6, 6], [4, 8], [[1], [2, 3]])
    for shares in last["experts"][0].values():
        assert sum(shares.values()) == pytest.approx(1) and shares["1"] == pytest.approx(1 / 3)
    run.assert_exact()


def test_an_aborted_step_is_not_counted(fork_server, tmp_path):
    run = train(fork_server, tmp_path, "train.steps=10", "train.recompute=true", faults=[fault(10, 2, phase="sync")])
    assert sum(run.events("load")[0]["tokens"][0]) == sum(run.events("load")[0]["dispatched"].values()) == 7 * 10 * 2
    run.assert_exact()


@pytest.mark.parametrize("seed", [0, *slow(1, 2, 3)])
def test_a_kill_from_outside_at_any_moment(fork_server, tmp_path, seed):
    draw, pids = random.Random(seed), {}
    victim = draw.randrange(4)

    def watch(event):
        if event["event"] == "worker":
            pids[event["rank"]] = event["pid"]
        elif event["event"] == "step" and event["step"] == 2:
            threading.Timer(draw.uniform(0, 0.05), os.kill, (pids[victim], signal.SIGKILL)).start()

    run = train(fork_server, tmp_path, "train.steps=15", on_event=watch)
    assert failed(run) == [victim]
    assert_live_recovery(run, workers=4)


def test_a_kill_before_the_first_step(fork_server, tmp_path):
    def watch(event):
        if event["event"] == "worker" and event["rank"] == 0:
            os.kill(event["pid"], signal.SIGKILL)

    run = train(fork_server, tmp_path, on_event=watch)
    assert failed(run) == [0]
    run.assert_exact()


@pytest.mark.parametrize("action", ["kill", *slow("hang")])
@pytest.mark.parametrize("phase", ["recovery", "migration"])
def test_a_second_failure_during_recovery(fork_server, tmp_path, phase, action):
    faults = [fault(2, 1), fault(2, 0, action, phase)]
    run = train(fork_server, tmp_path, "parallel.tp=3", "train.steps=4", QUICK, faults=faults)
    assert failed(run) == [1, 0]
    assert_live_recovery(run, workers=6)


def test_a_whole_domain_at_once(fork_server, tmp_path):
    run = train(fork_server, tmp_path, "parallel.ep=4", faults=[fault(3, 0), fault(3, 1)])
    assert sorted(failed(run)) == [0, 1] and run.degrees()[-1] == [0, 2]
    assert_live_recovery(run, workers=4)


@pytest.mark.parametrize(("phase", "rank"), list(zip(STEP_PHASES, [0, 1, 2, 3, 0], strict=True)))
@pytest.mark.slow
def test_a_frozen_rank_is_evicted_alone(fork_server, tmp_path, phase, rank):
    run = train(fork_server, tmp_path, QUICK, "train.steps=4", faults=[fault(2, rank, "hang", phase)])
    assert [(event["rank"], event["cause"]) for event in run.events("failure")] == [(rank, "no heartbeat for 1.5 s")]
    assert_live_recovery(run, workers=4)


@pytest.mark.parametrize("phase", ["backward", *slow("commit", "checkpoint")])
def test_a_stuck_thread_is_evicted_alone(fork_server, tmp_path, phase):
    limits = "resilience={heartbeat_seconds: 1.5, progress_seconds: 2, storage_seconds: 3}"
    run = train(fork_server, tmp_path, limits, "train.steps=4", faults=[fault(3, 1, "stall", phase)])
    assert failed(run) == [1] and "no progress" in run.events("failure")[0]["cause"]
    assert_live_recovery(run, workers=4)


def test_the_last_copy_comes_from_a_checkpoint(fork_server, tmp_path):
    layout = ["parallel.dp=1", "parallel.tp=3", "checkpoint.every=2"]
    run = train(fork_server, tmp_path, *layout, faults=[fault(4, 0, phase="backward")])
    assert [event["step"] for event in run.events("rollback")] == [2]
    assert [event["step"] for event in run.events("step")] == [1, 2, 3, 3, 4, 5, 6]
    assert run.degrees() == [[3], [2]] and len(run.events("worker")) == 3
    run.assert_exact()


def test_losing_both_copies_at_once_rolls_back(fork_server, tmp_path):
    run = train(fork_server, tmp_path, "checkpoint.every=2", faults=[fault(4, 0), fault(4, 2)])
    assert [event["step"] for event in run.events("rollback")] == [2]
    run.assert_exact()


def test_without_a_checkpoint_the_lost_units_are_named(fork_server, tmp_path):
    run = train(fork_server, tmp_path, "parallel.dp=1", faults=[fault(3, 0)], status="error")
    assert "layers.0.attention.heads [" in run.outcome.message and "no checkpoint" in run.outcome.message


@pytest.mark.slow
def test_a_replica_over_the_memory_limit_is_parked_until_ranks_return(fork_server, tmp_path):
    faults = [fault(2, 0), fault(4, 0, "rejoin")]
    run = train(fork_server, tmp_path, "resilience.memory_limit_gb=0.0003", "train.steps=40", faults=faults)
    assert run.degrees() == [[2, 2], [0, 2], [2, 2]]
    assert_live_recovery(run, workers=5)


@pytest.mark.parametrize("dtype", ["float64", *slow("bfloat16")])
def test_a_sharded_optimizer_needs_no_rollback(fork_server, tmp_path, dtype):
    layout = ["parallel={dp: 4, tp: 1, shard_optimizer: true}", f"train.dtype={dtype}"]
    faults = [fault(2, 0, phase="commit"), fault(4, 2, phase="backward"), fault(5, 0, "rejoin"), fault(30, 1)]
    run = train(fork_server, tmp_path / "run", *layout, "train.steps=32", faults=faults)
    assert failed(run) == [0, 2, 1] and not run.events("rollback")
    assert run.degrees()[-1] == [1, 0, 0, 1]
    if dtype == "float64":
        run.assert_exact()
    else:
        unbroken = train(
            fork_server, tmp_path / "unbroken", *layout, "train.steps=32", "parallel.shard_optimizer=false"
        )
        assert run.events("step")[-1]["loss"] == pytest.approx(unbroken.events("step")[-1]["loss"], rel=0.02)


def test_an_elastic_batch_skips_and_repeats_nothing(fork_server, tmp_path):
    batch = ["train.elastic_batch=true", "train.global_batch=8", "data.shuffle=false"]
    run = train(fork_server, tmp_path, *batch, faults=[fault(3, 0)])
    assert [event["samples"] for event in run.events("step")] == [8, 8, 6, 6, 6, 6]
    run.assert_exact()


def test_an_elastic_batch_is_exact_on_both_sides_of_a_rollback(fork_server, tmp_path):
    options = ["train.elastic_batch=true", "train.global_batch=8", "checkpoint.every=2", "train.steps=4"]
    run = train(fork_server, tmp_path, *options, "parallel.tp=4", faults=[fault(4, rank) for rank in (0, 1, 2, 4, 5)])
    undone, redone = (event["samples"] for event in run.events("step") if event["step"] == 3)
    assert undone == 8 > redone
    run.assert_exact()


def test_a_fault_that_never_fires_is_warned_of(fork_server, tmp_path):
    run = train(fork_server, tmp_path, "train.steps=2", faults=[fault(9, 1)], unfired=1)
    assert [event["message"] for event in run.events("warning")] == [
        "a fault never fired: kill of rank 1 in forward from step 9"
    ]
