"""The job's one choice of backend, and each slot's GPU. The GPUs are those of the stand-in for NCCL."""

import os

import pytest
import stand_in
import torch
from harness import command, fault, slow, train, words

from moe.training.recipe import native
from nonuniform import InputError
from nonuniform.comm import gpu
from nonuniform.coordinator.client import Client
from nonuniform.coordinator.devices import Choice, Devices, NoGpuError


def started(*hosts, ranks=4, wanted="auto"):
    """Each of `hosts` is a string of GPUs, a letter each."""
    devices = Devices()
    for host, visible in enumerate(hosts):
        for local in range(ranks):
            devices.bind(host * ranks + local, local, list(visible))
    devices.choose(wanted)
    return devices


@pytest.mark.parametrize(
    ("hosts", "wanted", "choice"),
    [
        (["", ""], "auto", Choice("gloo", "cpu", False)),
        (["abcd", "efghij"], "auto", Choice("nccl", "cuda", False)),
        (["abcd"], "gloo", Choice("gloo", "cuda", False)),
        (["a", "b"], "auto", Choice("gloo", "cuda", True)),
        (["a"], "nccl", Choice("nccl", "cuda", True)),
    ],
)
def test_the_choice(hosts, wanted, choice):
    assert started(*hosts, wanted=wanted).choice == choice


def test_tasks_that_each_see_only_their_own_gpu_get_nccl():
    devices = Devices()
    assert [devices.bind(rank, rank, [name]) for rank, name in enumerate("abcd")] == list("abcd")
    assert devices.choose("auto") == Choice("nccl", "cuda", False)


@pytest.mark.parametrize("wanted", ["auto", "nccl", "gloo"])
@pytest.mark.parametrize(("odd", "message"), [("efg", "see only 3 GPUs"), ("", "see no GPU")])
def test_a_host_that_is_short_of_gpus_at_the_start_is_named(odd, message, wanted):
    with pytest.raises(InputError, match=rf"ranks \[4, 5, 6, 7\] {message}"):
        started("abcd", odd, wanted=wanted)


def test_a_slot_keeps_its_gpu_when_indices_shift_and_takes_nobody_elses():
    devices = started("abcdef")
    assert [devices.bind(rank, rank, list("acdef")) for rank in (0, 2, 3)] == list("acd")
    for visible in ("acdef", ""):  # Nor e or f, which the job was not using.
        with pytest.raises(NoGpuError, match=r"its GPU is gone \(b\)"):
            devices.bind(1, 1, list(visible))
    assert devices.bind(1, 1, list("acdxef")) == "x"


def test_slots_move_to_another_host_while_it_has_gpus():
    devices = started("abcd", "efgh")
    assert [devices.bind(rank, rank - 4, list("xyz")) for rank in (5, 4, 7)] == list("yxz")
    with pytest.raises(NoGpuError):
        devices.bind(6, 2, list("xyz"))


def test_a_newcomer_with_a_gpu_joins_a_job_on_cpus_without_it():
    assert started("").bind(0, 0, ["a"]) is None


@pytest.mark.slow
def test_with_one_gpu_gone_its_slot_stays_empty_and_another_finds_its_own(
    fork_server, tmp_path, on_stand_in, monkeypatch
):
    monkeypatch.setenv(stand_in.GPUS, "a,b,c,d")

    def lose_a_card(event):
        if event["event"] == "fault":
            os.environ[stand_in.GPUS] = "a,c,d"

    faults = [fault(2, 1), fault(3, 1, "rejoin"), fault(5, 2), fault(6, 2, "rejoin")]
    run = train(fork_server, tmp_path, "train.steps=30", faults=faults, on_event=lose_a_card)
    assert [(event["backend"], event["device"]) for event in run.events("backend")] == [("nccl", "cuda")]
    bindings = sorted(f"{event['rank']}{event['uuid'][-1]}" for event in run.events("gpu"))
    assert bindings == ["0a", "1b", "2c", "2c", "3d"]
    causes = [event["cause"] for event in run.events("failure") if event["rank"] == 1]
    assert causes == ["killed by SIGKILL", "its GPU is gone (GPU-b), and none of the 3 here is free"]
    assert run.degrees()[-1] == [1, 2]
    run.assert_exact()


def sick_when_restarted(setup):
    if Client.exists() and Client.current().incarnation > 1:
        torch.Tensor.__matmul__ = lambda left, right: torch.matmul(left, right) + 1
    return native(setup)


@pytest.mark.slow
def test_a_newcomer_whose_gpu_computes_wrongly_is_never_admitted(fork_server, tmp_path, on_stand_in):
    options = ["train.steps=30", "resilience.max_restarts=2"]
    run = train(fork_server, tmp_path, *options, faults=[fault(2, 1)], recipe="test_devices:sick_when_restarted")
    _, *causes = (event["cause"] for event in run.events("failure"))
    assert causes == ["its GPU failed a test (GPU-card-1): a matrix product in torch.float32 came out wrong"] * 2
    assert run.degrees() == [[2, 2], [1, 2]]
    run.assert_exact()


@pytest.mark.parametrize(("wanted", "chosen"), [("auto", "gloo"), ("nccl", "nccl")])
def test_ranks_share_one_card_and_the_log_says_so(fork_server, tmp_path, on_stand_in, monkeypatch, wanted, chosen):
    monkeypatch.setenv(stand_in.GPUS, "a")
    run = train(fork_server, tmp_path, f"parallel.backend={wanted}", faults=[fault(2, 1, phase="backward")])
    assert [(event["backend"], event["shared"]) for event in run.events("backend")] == [(chosen, True)]
    assert f"ranks share GPUs, over {chosen}" in run.events("warning")[0]["message"]
    assert bool(stand_in.check(on_stand_in)) == (chosen == "nccl")
    run.assert_exact()


@pytest.mark.parametrize("name", ["NCCL_COMM_BLOCKING", "NCCL_COMM_ID"])
def test_a_variable_that_would_defeat_aborts_is_refused(fork_server, tmp_path, on_stand_in, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    assert f"unset {name}" in train(fork_server, tmp_path, status="refused").outcome.message


@pytest.mark.parametrize("device", ["cpu", *slow("auto")])
def test_nccl_without_a_gpu_is_refused(tmp_path, monkeypatch, device):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = command("train", *words(tmp_path, f"parallel.device={device}", "parallel.backend=nccl"))
    assert done.returncode == 2 and "parallel.backend is nccl" in done.stderr and "Traceback" not in done.stderr


def test_the_gpu_functions_that_we_call_exist():
    """The stand-in replaces them, so nothing else on a CPU would notice a wrong name."""
    from stand_in.streams import Cuda, Event, Stream

    for ours, theirs in ((Cuda, gpu.cuda), (Event, gpu.cuda.Event), (Stream, gpu.cuda.Stream)):
        assert {name for name in vars(ours) if not name.startswith("_")} <= set(dir(theirs))
