"""What else a user's script does: its launcher, its own collectives, its mistakes, and what is refused."""

import json
import socket
import subprocess
import sys
import textwrap

import pytest
import stand_in
import torch
from harness import ROOT, command, environment, fault
from safetensors.torch import load_file

from nonuniform.metrics.events import read_events

pytestmark = pytest.mark.timeout(180)
EXAMPLE = ROOT / "scripts" / "train_deepspeed_moe.py"
PRELUDE = """
import json, os, pathlib, signal, sys, time
import deepspeed, pytest, torch, torch.distributed as dist
from deepspeed.moe.layer import MoE
from moe.integrations.deepspeed import initialize
from nonuniform import InputError

folder, faults, rank = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2]), int(os.environ["RANK"])
late = (folder / str(rank)).exists()
(folder / str(rank)).touch()

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.moe = MoE(4, torch.nn.Linear(4, 4), 2, k=1, drop_tokens=False)
    def forward(self, x):
        return self.moe(x)[0].square().mean()

def start(optimizer=torch.optim.Adam, config={}, **more):
    torch.manual_seed(0)
    model = more.pop("model", None) or Model()
    config = {"train_batch_size": 6, "nonuniform": {"faults": faults}} | config
    if late:
        (folder / "newcomer").touch()
    return initialize(model=model, optimizer=optimizer(model.parameters()), config=config, **more)[0]

def train(engine, seed=None):
    random = torch.Generator().manual_seed(engine.global_steps if seed is None else seed)
    return engine.train_batch(torch.randn(6, 4, generator=random), lambda model, x: model(x))

def await_newcomer():
    while not (folder / "newcomer").exists():
        time.sleep(0.02)
    time.sleep(0.3)
"""


@pytest.fixture
def script(ds, tmp_path):
    def run(world, text, faults=(), status="done"):
        (path := tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(text))
        result = ds.script(path, world, tmp_path, json.dumps(faults), status=status)
        assert len(result.events("fault")) == len(faults)
        return result

    return run


def test_refusals_name_what_is_wrong(script):
    script(
        1,
        """
        def refused(words, *args, **kwargs):
            with pytest.raises(InputError, match=words):
                start(*args, **kwargs)

        refused("use 0, 1, 2 or 3", config={"zero_optimization": {"stage": 4}})
        refused("zero_hpz_partition_size", config={"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2}})
        refused("parallel.fsdp is True", config={"nonuniform": {"parallel": {"fsdp": True}}})
        refused("offload_optimizer", config={"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}})
        refused("torch_autocast.enabled", config={"torch_autocast": {"enabled": True}})
        refused("autotp_size", config={"tensor_parallel": {"autotp_size": 2}})
        refused("mpu", mpu=object())
        refused("train_batch_size", config={"train_batch_size": "auto"})
        refused("unknown key fault: did you mean 'faults'", config={"nonuniform": {"fault": []}})
        for key, value in {"tp": 2, "pp": 2, "interleave": 2, "degrees": {"mlp": 1}, "lend_tokens": True}.items():
            refused(f"nonuniform.parallel.{key} is", config={"nonuniform": {"parallel": {key: value}}})
        refused("Adafactor", torch.optim.Adafactor)
        refused("NAdam", torch.optim.NAdam)
        refused("SGD", lambda parameters: torch.optim.SGD(parameters, momentum=0.9, dampening=0.5))
        refused("pipeline", model=deepspeed.PipelineModule([torch.nn.Linear(2, 2)], num_stages=1))
        with pytest.raises(InputError, match="missing.json"):
            initialize(model=Model(), config="missing.json")

        def watched(parameters):
            optimizer = torch.optim.Adagrad(parameters)
            optimizer.register_step_pre_hook(lambda *_: steps.append(1))
            return optimizer

        steps = []
        engine = start(watched)
        refused("only once")
        with pytest.raises(InputError, match="same number of samples"):
            engine.train_batch((torch.ones(3, 4), torch.ones(2)), None)
        with pytest.raises(InputError, match="client_state"):
            engine.save_checkpoint(folder, client_state={"model": Model()})
        with pytest.raises(InputError, match="no checkpoint"):
            engine.load_checkpoint(folder, "typo")
        assert engine.load_checkpoint(folder) == (None, None)
        assert train(engine, 0) > train(engine, 0) and len(steps) == 2
        """,
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("train(start(), seed=rank)", "ranks 0 and 1 passed different batches"),
        ("engine = start(); train(engine) if rank else dist.barrier()", "rank 0 is at barrier"),
        ("train(start(lambda parameters: torch.optim.Adam(parameters, 1 + rank)))", "different learning rates"),
        ("start(); dist.send(torch.ones(1), 1 - rank)", "point-to-point"),
    ],
)
def test_a_mistake_gets_a_named_error_and_no_hang(script, text, words):
    assert words in script(2, text, status="refused").outcome.message


def test_a_death_during_start_up_ends_the_job_only_if_its_own_group_is_in_use(script):
    dying = "if rank == 1: os.kill(os.getpid(), signal.SIGKILL)\n"
    # The others wait in the rendezvous, where no backend would notice.
    waiting = "if rank == 1: time.sleep(0.5)\n" + dying + "deepspeed.init_distributed()"
    run = script(3, waiting, status="error")
    assert run.events("failure")[0]["rank"] == 1 and "own process group" in run.outcome.message
    run = script(3, "late = False\n" + dying + "engine = start(); train(engine); assert engine.live_ranks == [0, 2]")
    assert len(run.events("step")) == 1


def test_collectives_follow_the_membership(script):
    run = script(
        3,
        """
        dist.init_process_group("gloo")
        dist.all_reduce(before := torch.ones(1))
        assert before == 3
        engine = start()
        train(engine)
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        for op, expected in {"SUM": 3, "AVG": 1.5, "MAX": 2, "MIN": 1}.items():
            dist.all_reduce(value := torch.tensor(float(rank)), getattr(dist.ReduceOp, op), async_op=True).wait()
            assert value == expected
        dist.all_gather_into_tensor(gathered := torch.ones(3, 2), torch.full((1, 2), float(rank)))
        assert gathered[:, 0].tolist() == [0, 1, 2] and dist.get_world_size() == 3
        dist.broadcast_object_list(told := [rank], src=engine.live_ranks[0])
        dist.gather_object(rank, heard := [0] * 3 if rank == 2 else None, dst=2)
        deepspeed.comm.reduce(total := torch.tensor([rank]), 1)
        assert told == [1] and heard in (None, [None, 1, 2]) and total == (3 if rank == 1 else 2)
        train(engine)
        dist.broadcast(value, 0)
        """,
        status="error",
    )
    assert "broadcasts from rank 0, which is gone" in run.outcome.message and len(run.events("step")) == 2
    assert len(run.warnings("has results from 2 of 3 ranks")) == len(run.warnings("all_reduce now covers 2")) == 1


def test_a_newcomer_starts_up_alone_and_ends_with_the_others(script, tmp_path):
    """It must not load the old checkpoint, and its loop, counting from 0, is longer than what is left."""
    run = script(
        2,
        """
        deepspeed.init_distributed()
        dist.broadcast_object_list(name := ["run"])
        engine = start()
        engine.save_checkpoint(folder / name[0])
        engine.load_checkpoint(folder / name[0])
        with torch.no_grad():
            engine(torch.ones(2, 4))
        for _ in range(7):
            if engine.global_steps == 3:
                await_newcomer()
            train(engine)
        """,
        faults=[fault(2, 1), fault(3, 1, "rejoin")],
    )
    assert run.sizes() == [2, 1, 2] and [event["step"] for event in run.events("step")] == [1, 2, 3, 4, 5, 6, 7]


def test_a_newcomer_that_cannot_start_leaves_the_job_running(script):
    run = script(
        2,
        """
        if late:
            (folder / "newcomer").touch()
            raise FileExistsError("made by the first launch")
        engine = start()
        while engine.global_steps < 4:
            if engine.global_steps == 3:
                await_newcomer()
            train(engine)
        """,
        faults=[fault(2, 1), fault(3, 1, "rejoin")],
    )
    assert "made by the first launch" in run.events("failure")[1]["cause"] and len(run.events("step")) == 4


def test_a_newcomer_that_is_out_of_step_is_evicted_alone(script):
    run = script(
        2,
        """
        engine = start()
        for step in range(6):
            if engine.global_steps == 3:
                await_newcomer()
            train(engine, seed=step)
        """,
        faults=[fault(2, 1), fault(3, 1, "rejoin")],
    )
    assert "passed different batches" in run.events("failure")[1]["cause"] and len(run.events("step")) == 6


def test_a_model_without_experts_and_a_forward_that_is_never_stepped(script):
    run = script(
        2,
        """
        dense = torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Flatten(0))
        engine = start(model=dense, config={"zero_optimization": {"stage": 1}})
        for _ in range(3):
            before = engine(batch := torch.ones(6, 4)).mean()
            assert engine.train_batch(batch, lambda model, x: model(x).mean()) == pytest.approx(before.item())
        engine.optimizer.state_dict()
        engine(batch)
        """,
        faults=[fault(2, 1, phase="sync")],
    )
    assert len(run.events("step")) == 3 and len(run.warnings("no moments")) == 1


def test_sigterm_saves_and_stops(script, tmp_path):
    run = script(
        2,
        """
        engine = start(config={"nonuniform": {"output": str(folder / "run")}})
        while True:
            train(engine)
            os.kill(os.getpid(), signal.SIGTERM)
        """,
        status="stopped",
    )
    assert run.events("checkpoint")[-1]["step"] == run.events("step")[-1]["step"]


def losses(folder):
    return [event["loss"] for event in read_events(folder, "step")]


@pytest.mark.slow
def test_the_example_under_both_launchers(tmp_path):
    """torchrun starts the script itself, and would end both ranks if it saw the kill."""
    config = json.loads((ROOT / "configs" / "deepspeed" / "kill_and_rejoin.json").read_text())
    config["nonuniform"]["faults"] = [fault(2, 0, phase="backward")]
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    done = command("run", "--nproc", 4, EXAMPLE, "--steps", 45, "--output", tmp_path / "ours", timeout=170)
    assert done.returncode == 0, done.stderr
    assert [event["action"] for event in read_events(tmp_path / "ours", "fault")] == ["kill", "rejoin"]

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    words = [EXAMPLE, "--deepspeed_config", path, "--steps", "4", "--output", tmp_path / "torchrun"]
    options = {"env": environment(GLOO_SOCKET_IFNAME="lo"), "capture_output": True, "text": True, "timeout": 170}
    done = subprocess.run([*torchrun, "--master-addr=127.0.0.1", *words], **options)
    assert done.returncode == 0, done.stderr
    assert [event["rank"] for event in read_events(tmp_path / "torchrun", "failure")] == [0]
    assert losses(tmp_path / "torchrun") == pytest.approx(losses(tmp_path / "ours")[:4], abs=1e-5)


@pytest.mark.slow
def test_the_deepspeed_launcher(tmp_path):
    """It too would end both ranks if it saw the kill, and it adds --local_rank to the script's arguments."""
    helpers = ROOT / "tests" / "helpers"
    setup = {"stock": False, "ours": {"faults": [fault(3, 0, phase="backward")], "output": str(tmp_path / "run")}}
    (tmp_path / "setup.json").write_text(json.dumps(setup))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus=2", f"--master_port={port}"]
    words = ["--master_addr=127.0.0.1", helpers / "stock_scripts" / "images.py", "--deepspeed", "--moe"]
    variables = environment(GLOO_SOCKET_IFNAME="lo", PYTHONPATH=f"{ROOT}:{helpers}")
    done = subprocess.run([*launcher, *words], env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [event["rank"] for event in read_events(tmp_path / "run", "failure")] == [0]
    assert len(losses(tmp_path / "run")) == 11 and (tmp_path / "result-1.pt").exists()


def test_the_leader_saves_a_transformers_model_and_rank_0_is_never_without_weights(script, tmp_path):
    """Rank 0 saves straight after its first step, though the budget would spread its weights over many."""
    text = """
        import transformers
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 9}
        config = transformers.MixtralConfig(**sizes, num_key_value_heads=1, num_hidden_layers=1)
        model = transformers.MixtralForCausalLM(config)
        model.moe = MoE(4, torch.nn.Linear(4, 4), 2, ep_size=2)
        engine = start(model=model, config={"nonuniform": {"faults": faults, "migration": {"budget_mb": 1e-5}}})
        while engine.global_steps < 7:
            if engine.global_steps == 3:
                await_newcomer()
            engine.train_batch(torch.arange(12).view(6, 2) % 9, lambda model, ids: model(ids, labels=ids).loss)
            if engine.is_leader or rank == 0:
                model.save_pretrained(folder / f"{engine.global_steps}-{rank}", save_original_format=False)
    """
    run = script(2, text, faults=[fault(2, 0), fault(3, 0, "rejoin")])
    assert run.sizes() == [2, 1, 2], run.events("failure")
    step = next(step for step in range(3, 8) if (tmp_path / f"{step}-0").exists())
    leaders, zeros = (load_file(tmp_path / f"{step}-{rank}" / "model.safetensors") for rank in (1, 0))
    assert all(torch.equal(zeros[key], value) for key, value in leaders.items() if not key.startswith("moe"))


def test_a_script_on_stock_deepspeed_is_told(script):
    text = """
        model = Model()
        optimizer = torch.optim.Adam(model.parameters())
        deepspeed.initialize(model=model, optimizer=optimizer, config={"train_batch_size": 2})
    """
    assert len(script(2, text).warnings("NOT protected")) == 1


def test_run_without_a_script_exits_2():
    done = command("run", "--nproc", 2, "missing.py")
    assert done.returncode == 2 and "missing.py" in done.stderr and "Traceback" not in done.stderr


def test_the_usual_loop_never_sees_junk_that_is_not_finite(script, on_stand_in, monkeypatch):
    """Rank 2 dies before the experts' outputs return, and rank 1 hears of it only after its forward."""
    monkeypatch.setenv("STAND_IN_JUNK", "ones")
    text = """
        from moe.layers.dispatcher import Trip

        def die(*_):
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)

        model = Model()
        model.moe = MoE(4, torch.nn.Linear(4, 4), 3, ep_size=3, k=1, drop_tokens=False)
        engine = start(model=model)
        for index in range(4):
            if (index, rank) == (2, 2):
                Trip.collect = die
            loss = engine(torch.randn(32, 4, generator=torch.Generator().manual_seed(rank)))
            assert loss.isfinite()
            engine.backward(loss)
            engine.step()
        assert engine.skipped_steps == 1
    """
    assert [event["rank"] for event in script(3, text).events("failure")] == [2]
    assert stand_in.count_junk(on_stand_in)
