"""What a change of membership keeps, whom a fold or a move involves, and jobs of more than a few ranks."""

import os
import signal
import time

import numpy as np
import pytest
import torch
from harness import fault, of_kind, run_ranks, train
from torch import nn

from moe.training.recipe import native
from nonuniform import AdamW, Batching, Job, Scope
from nonuniform.config.schema import Parallel
from nonuniform.coordinator.client import Client
from nonuniform.partition.layout import Layout


def counts(events):
    return [(event["ranks"], event["kept"], event["built"]) for event in of_kind(events, "generation")]


def sum_of_ranks(group):
    return group.all_reduce(torch.tensor([float(group.rank)])).item()


def stop_at_different_collectives(folder):
    """When rank 0 dies, the ranks of the healthy TP group have started five, three and none of five collectives."""
    job = Job(nn.Linear(1, 1), AdamW(), Batching(2, 1), {"parallel": {"dp": 2, "tp": 3}})
    before = job.mesh.tp.communicator
    rows = np.array([[1, 2, 0], [3, 0, 1], [2, 2, 4]])

    def interrupted(mesh):
        tp = mesh.tp
        if mesh.world.size < 6:
            return
        send, receive = list(rows[tp.index]), list(rows[:, tp.index])  # Of NumPy's integers.
        calls = [
            lambda: tp.start_all_reduce(torch.ones(3, dtype=torch.float64)),
            lambda: tp.start_all_to_all(torch.ones(sum(send), 5), send, receive),
            lambda: tp.start_all_reduce(torch.ones(1 << 19)),
            lambda: tp.start_all_to_all(torch.ones(sum(send), 2, 3, dtype=torch.int64), send, receive),
            lambda: tp.start_all_reduce(torch.ones(1)),
        ]
        for call in calls[: {3: 5, 4: 3}.get(job.rank, 0)]:
            call()
        open(f"{folder}/{job.rank}", "w").close()
        while job.rank == 0:
            if len(os.listdir(folder)) == 6:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.01)

    job.transact(interrupted)
    mesh = job.mesh
    assert (mesh.tp.communicator is before) == (job.rank >= 3)
    for group in (mesh.tp, mesh.dp[Scope.REPLICA]):
        assert sum_of_ranks(group) == sum(group.ranks)
    job.transact(lambda mesh: None)


def test_a_healthy_tp_group_catches_up_and_keeps_its_communicator(fork_server, tmp_path):
    _, events = run_ranks(fork_server, stop_at_different_collectives, 6, str(tmp_path))
    # Kept: that TP group and two DP groups. Built: the other TP group, and three for the whole job.
    assert counts(events) == [(6, 0, 8), (5, 3, 4)]


def leave_a_sum_unfinished(late):
    """Rank 1 has started a sum in its DP group that rank 3 has not. With `late`, rank 2 has too, in its TP group."""
    job = Job(nn.Linear(1, 1), AdamW(), Batching(2, 1), {"parallel": {"dp": 2, "tp": 2}})

    def interrupted(mesh):
        if mesh.world.size < 4:
            return
        if job.rank == 1:
            mesh.dp[Scope.REPLICA].start_all_reduce(torch.full((1,), 100.0))
        if job.rank == 2 and late:
            mesh.tp.start_all_reduce(torch.full((1,), 100.0))
        time.sleep({0: 0.5, 3: 4 * late}.get(job.rank, 0))
        if job.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    job.transact(interrupted)
    for group in (job.mesh.tp, job.mesh.dp[Scope.REPLICA]):
        assert sum_of_ranks(group) == sum(group.ranks)
    job.transact(lambda mesh: None)


@pytest.mark.parametrize(("late", "kept"), [(False, 1), (True, 0)])
def test_a_communicator_with_an_unfinished_collective_is_rebuilt(fork_server, late, kept):
    _, events = run_ranks(fork_server, leave_a_sum_unfinished, 4, late)
    assert counts(events) == [(4, 0, 7), (3, kept, 5 - kept)]


def exchange_between_two(_):
    job = Job(nn.Linear(1, 1), AdamW(), Batching(3, 1))

    def swap(mesh):
        if job.rank < 2:  # Rank 2 makes no call at all.
            other = 1 - job.rank
            values = torch.arange(3.0) + 10 * job.rank
            rows = {job.rank: 1, other: 2}
            got = mesh.migration.start_exchange(values, rows, rows)()
            assert got.tolist() == [10 * job.rank, 10 * other + 1, 10 * other + 2]

    job.transact(swap)


def test_an_exchange_involves_only_its_two_ends(fork_server):
    run_ranks(fork_server, exchange_between_two, 3)


def test_ranks_that_freeze_together_cause_one_regrouping(fork_server, tmp_path):
    faults = [fault(3, 2, "hang"), fault(3, 3, "hang")]
    run = train(fork_server, tmp_path, "parallel.dp=3", "resilience.heartbeat_seconds=3", faults=faults)
    assert [(event["number"], event["ranks"]) for event in run.events("generation")] == [(1, 6), (2, 4)]
    run.assert_exact()


def shuffled(setup):
    usual, order = Layout.build(4, 2, 4), [5, 2, 7, 0, 3, 6, 1, 4]
    layout = Layout(usual.stage, usual.replica[order], usual.slot[order], usual.domain[order], usual.ep)
    if Client.exists():  # The reference builds its model from this recipe too.
        Parallel.layout = lambda *_: layout
    return native(setup)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_ranks_number_is_not_its_position(fork_server, tmp_path, sharded):
    options = f"parallel={{dp: 4, tp: 2, ep: 4, shard_optimizer: {sharded}}}"
    run = train(fork_server, tmp_path, options, faults=[fault(3, 1, phase="sync")], recipe="test_regrouping:shuffled")
    first, *_, last = (event["tp"] for event in run.events("layout"))
    assert (first, last) == ([[3, 6], [1, 4], [7, 0], [5, 2]], [[3, 6], [4], [7, 0], [5, 2]])
    run.assert_exact()


@pytest.mark.slow
def test_32_ranks_survive_two_kills(fork_server, tmp_path):
    options = ["parallel={dp: 8, tp: 4}", "train.global_batch=29", "resilience.heartbeat_seconds=60"]
    run = train(fork_server, tmp_path, *options, faults=[fault(3, 5, phase="backward"), fault(5, 18, phase="sync")])
    assert [ranks for ranks, _, _ in counts(run.events())] == [32, 31, 30] and not run.events("rollback")
    run.assert_exact()
