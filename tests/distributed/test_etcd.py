"""Another host takes over the coordinator, through a real etcd, and a spare replaces the lost host."""

import os
import signal
from contextlib import ExitStack

import pytest
from harness import Run, alive, command, configure, started, wait_for, words
from hosts import etcd, free_ports, lose_host, on_host
from namespaces import HEAD, Namespace, network_of

OPTIONS = ["train.steps=1000000", "train.schedule=constant", "train.lr=1e-4", "resilience.heartbeat_seconds=3"]


def await_layout(run, degrees):
    wait_for(lambda: run.degrees()[-1] == degrees)
    run.wait_for_steps()


def stop(run, agents):
    os.kill(run.events("coordinator")[-1]["pid"], signal.SIGTERM)
    for agent in agents:
        assert agent.wait(60) == 0, agent.log()
    first, second = run.events("coordinator")
    assert first["epoch"] < second["epoch"] and not alive([first["pid"], second["pid"], *run.pids().values()])
    assert sorted(event["rank"] for event in run.events("failure")) == [0, 1] and not run.events("rollback")
    run.assert_exact(steps=run.events("step")[-1]["step"])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", "stand_in"], indirect=True)
def test_the_coordinators_host_is_lost_and_a_spare_replaces_it(tmp_path):
    output = tmp_path / "run"
    run = Run(configure(output, *OPTIONS, hosts=2))
    with ExitStack() as stack:
        # A coordinator for several hosts listens on every interface, so this one has a namespace to itself.
        head = Namespace(stack)
        address = stack.enter_context(etcd(tmp_path, prefix=head.enter)).address
        arguments = ["train", *words(output, *OPTIONS, f"resilience.etcd=127.0.0.1:1,{address}")]
        where = {"hosts": 2, "prefix": head.enter}
        agents = [stack.enter_context(on_host(index, *arguments, **where)) for index in range(2)]
        run.wait_for_steps()
        agents.append(stack.enter_context(on_host(2, "join", output, "--spare", prefix=head.enter)))
        wait_for(lambda: run.events("spare"))
        lose_host(agents[0])
        wait_for(lambda: [0, 2] in run.degrees())
        await_layout(run, [2, 2])
        assert run.events("spare")[-1]["ranks"] == [0, 1]
        stop(run, agents[1:])


@pytest.mark.slow
def test_a_coordinator_that_is_cut_off_is_fenced_and_its_host_can_return(tmp_path):
    output = tmp_path / "run"
    run = Run(configure(output, *OPTIONS, hosts=2))
    with ExitStack() as stack:
        head, hosts = stack.enter_context(network_of(2))
        address = stack.enter_context(etcd(tmp_path, HEAD, head.enter)).address
        arguments = ["train", *words(output, *OPTIONS, f"resilience.etcd={address}")]
        agents = [
            stack.enter_context(on_host(index, *arguments, hosts=2, master="10.77.0.10", prefix=host.enter))
            for index, host in enumerate(hosts)
        ]
        run.wait_for_steps()
        cut_off = [run.pids()[0], run.pids()[1]]
        # Both sides still share the run folder, and each has a whole copy of the model.
        head.ip("link set port0 down")
        wait_for(lambda: len(run.events("coordinator")) == 2)
        assert not alive([run.events("coordinator")[0]["pid"]])
        await_layout(run, [0, 2])
        head.ip("link set port0 up")
        wait_for(lambda: not alive(cut_off))
        with on_host(0, "join", output, 0, 1, prefix=hosts[0].enter):
            await_layout(run, [2, 2])
            stop(run, agents)


@pytest.mark.slow
def test_a_job_waits_for_etcd_keeps_its_folder_and_then_obeys_a_stop(tmp_path):
    output = tmp_path / "run"
    run = Run(configure(output, *OPTIONS))
    with (
        etcd(tmp_path) as server,
        started("train", *words(output, *OPTIONS, f"resilience.etcd={server.address}")) as job,
    ):
        run.wait_for_steps()
        server.send_signal(signal.SIGSTOP)
        wait_for(lambda: "waits for etcd" in job.log())
        second = command("train", *words(output, *OPTIONS))
        assert second.returncode == 2 and "another job is using" in second.stderr
        job.terminate()
        server.send_signal(signal.SIGCONT)
        assert job.wait(60) == 0, job.log()
    assert not run.events("failure")
    run.assert_exact(steps=run.events("step")[-1]["step"])


def test_an_etcd_that_does_not_answer_is_named(tmp_path):
    result = command("train", *words(tmp_path, "resilience.etcd=127.0.0.1:{}".format(*free_ports(1))))
    assert result.returncode == 2 and "resilience.etcd: no etcd answers" in result.stderr
