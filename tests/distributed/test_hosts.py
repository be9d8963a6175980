"""Several hosts, made of network namespaces, under the real torchrun and with a coordinator of its own."""

import os
import re
import signal
import sys
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from harness import Run, alive, configure, environment, started, train, wait_for, words
from hosts import on_host
from namespaces import HEAD, network_of

pytestmark = pytest.mark.slow
OPTIONS = ["train.steps=1000000", "train.schedule=constant", "train.lr=1e-4", "resilience.heartbeat_seconds=2"]


@pytest.fixture
def network():
    with network_of(2) as made:
        yield made


@contextmanager
def cluster(network, output):
    head, hosts = network
    with ExitStack() as stack:
        store = stack.enter_context(started("store", "--host", HEAD, "--port", 29600, prefix=head.enter))
        launchers = []
        for index, host in enumerate(hosts):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={index}"]
            torchrun += ["--nproc-per-node=1", "--master-addr=10.77.0.10", "--no-python"]
            arguments = words(output, *OPTIONS, f"resilience.store={HEAD}:29600")
            launchers.append(stack.enter_context(started("train", *arguments, prefix=[*host.enter, *torchrun])))
        yield store, launchers


def test_a_job_outlives_a_worker_a_partition_and_a_host(network, tmp_path):
    head, hosts = network
    run = Run(configure(tmp_path, *OPTIONS, hosts=2))

    def operator(*arguments, where=head):
        return started(*arguments, prefix=where.enter)

    def await_layout(degrees):
        wait_for(lambda: run.degrees()[-1] == degrees)
        run.wait_for_steps()

    with cluster(network, tmp_path) as (store, launchers):
        run.wait_for_steps()
        os.kill(run.pids()[3], signal.SIGKILL)
        await_layout([2, 1])
        with operator("join", tmp_path, 3):
            await_layout([2, 2])

        cut_off = [run.pids()[2], run.pids()[3]]
        head.ip("link set port1 down")
        await_layout([2, 0])
        head.ip("link set port1 up")
        wait_for(lambda: not alive(cut_off))
        with operator("join", tmp_path, 2, 3, where=hosts[1]):
            await_layout([2, 2])

            # The host of rank 0, and of torchrun's own store.
            for process in [psutil.Process(launchers[0].pid), *psutil.Process(launchers[0].pid).children(True)]:
                process.kill()
            await_layout([0, 2])
            store.terminate()
            assert store.wait(60) == 0, store.log()
            wait_for(lambda: not alive(run.pids().values()))
    assert sorted(event["rank"] for event in run.events("failure")) == [0, 1, 2, 3, 3]
    assert not run.events("rollback")
    run.assert_exact(steps=run.events("step")[-1]["step"])


def test_a_host_that_reaches_the_coordinator_but_not_its_peers_is_evicted(tmp_path):
    options = [*OPTIONS, "parallel={dp: 3, tp: 1, device: cpu}", "resilience.progress_seconds=3"]
    run = Run(configure(tmp_path, *options, hosts=3))
    with network_of(3) as (head, hosts), ExitStack() as stack:
        store = stack.enter_context(started("store", "--host", HEAD, "--port", 29600, prefix=head.enter))
        arguments = words(tmp_path, *options, f"resilience.store={HEAD}:29600")
        for index, host in enumerate(hosts):
            stack.enter_context(on_host(index, "train", *arguments, hosts=3, prefix=host.enter))
        run.wait_for_steps(3)
        for peer in ("10.77.0.11", "10.77.0.12"):  # Packets to them vanish.
            hosts[0].ip(f"neighbour replace {peer} lladdr 02:00:00:00:00:01 dev wire nud permanent")
        wait_for(lambda: run.events("failure"))
        run.wait_for_steps()
        store.terminate()
        assert store.wait(60) == 0, store.log()
    assert [(event["rank"], event["cause"][:23]) for event in run.events("failure")] == [(0, "its data links are down")]
    run.assert_exact(steps=run.events("step")[-1]["step"])


def test_a_job_outlives_a_pause_of_its_store_and_is_resumed_after_its_loss(tmp_path, fork_server):
    options = [*OPTIONS, "resilience.heartbeat_seconds=1.5", "checkpoint.every=3"]
    run = Run(configure(tmp_path, *options))
    with started("store", "--port", 0) as store:
        address = wait_for(lambda: re.search(r"127\.0\.0\.1:\d+", store.log()))[0]
        with started("train", *words(tmp_path, *options, f"resilience.store={address}")) as job:
            wait_for(lambda: run.events("checkpoint"))
            family = [psutil.Process(store.pid), *psutil.Process(store.pid).children(recursive=True)]
            for process in family:
                process.suspend()
            time.sleep(7)  # The workers give up on their connections after 5 s.
            for process in family:
                process.resume()
            run.wait_for_steps(3)
            assert len(run.events("coordinator")) == 2 and not run.events("failure")
            store.kill()
            assert job.wait(40) == 1 and "was lost; run the same command to resume" in job.log()
            assert not alive(run.pids().values())
    steps = run.events("step")[-1]["step"] + 2
    assert train(fork_server, tmp_path, *options, f"train.steps={steps}").assert_exact() and run.events("resume")


def test_slurm_tasks_share_the_ranks_and_a_thawed_rank_is_fenced(tmp_path):
    """Slurm is stood in for by its environment variables."""
    run = Run(configure(tmp_path, *OPTIONS))
    with ExitStack() as stack:
        store = stack.enter_context(started("store", "--port", 0))
        address = wait_for(lambda: re.search(r"127\.0\.0\.1:\d+", store.log()))[0]
        arguments, tasks = words(tmp_path, *OPTIONS, f"resilience.store={address}"), []
        for task in "01":
            slurm = environment(SLURM_PROCID=task, SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NUM_NODES="2")
            tasks.append(stack.enter_context(started("train", *arguments, env=slurm)))
        run.wait_for_steps()
        # With its agent frozen too, nobody can end the rank after its eviction.
        for pid in (tasks[1].pid, sleeper := run.pids()[2]):
            os.kill(pid, signal.SIGSTOP)
        wait_for(lambda: run.events("failure"))
        run.wait_for_steps()
        os.kill(sleeper, signal.SIGCONT)
        wait_for(lambda: not alive([sleeper]))
        assert "rank 2 is fenced" in tasks[1].log()
        tasks[1].send_signal(signal.SIGCONT)
        run.wait_for_steps()
        store.terminate()
        assert [process.wait(60) for process in (store, tasks[0])] == [0, 0]
        assert [event["rank"] for event in run.events("failure")] == [2], tasks[1].log()
    run.assert_exact(steps=run.events("step")[-1]["step"])
