"""Live metrics, read back from the files of the real TensorBoard and of Weights & Biases, which stays offline."""

import json
import os
import re
import signal
import struct
import sys
import threading
from contextlib import ExitStack, suppress

import psutil
import pytest
import torch
from harness import Run, command, configure, environment, fault, started, train, wait_for, words
from test_report import Script
from torch.utils.flop_counter import FlopCounterMode

from moe.architecture import Architecture
from moe.cli import main
from moe.cli.display import Display
from moe.models.flops import flops_per_token
from moe.report import live, write_tensorboard
from moe.report.log import Log
from nonuniform.coordinator.journal import Journal
from nonuniform.coordinator.protocol import Report, Vote
from nonuniform.metrics.events import EventLog
from nonuniform.metrics.peaks import flops_of

LOGGERS = "logging={tensorboard: true, wandb: {project: test, mode: offline}}"
FROM_STEPS = {
    "train/loss": "loss",
    "train/lr": "lr",
    "speed/tokens_per_second": "tokens_per_second",
    "job/memory_gb": "memory_gb",
    "router/aux_loss": "aux_loss",
    "router/z_loss": "z_loss",
}


@pytest.fixture
def loggers(tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))


def from_tensorboard(run_dir):
    """{name: [(step, value)]}"""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    if not (run_dir / "tensorboard").is_dir():
        return {}
    board = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    return {tag: [(each.step, each.value) for each in board.Scalars(tag)] for tag in board.Tags()["scalars"]}


def from_wandb(run_dir):
    """{name: [(step, value)]}, from all offline runs in the folder."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = {}
    for file in sorted(run_dir.glob("wandb/offline-run-*/*.wandb")):
        for history in (Record.FromString(data).history for data in leveldb_records(file.read_bytes())):
            for item in history.item:
                name = item.key or ".".join(item.nested_key)
                found.setdefault(name, []).append((history.step.num, json.loads(item.value_json)))
    return found


def leveldb_records(data, block=32768, header=7):
    """A record comes in parts that cross no block. Their kinds are whole (1), first, middle and last (4)."""
    position, record = header, b""
    while position + header <= len(data):
        if (left := block - position % block) < header:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += header + length
        record += data[position - length : position]
        if kind in (1, 4):
            yield record
            record = b""


def logger_processes():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] * ("moe.report.live" in child.cmdline())
    return found


def assert_each_step_once(found, run, steps):
    logged = {event["step"]: event for event in run.events("step")}
    for name in FROM_STEPS:
        assert [step for step, _ in found[name]] == list(range(1, steps + 1)), name
    for name in ("train/loss", "train/lr"):
        assert dict(found[name]) == pytest.approx({step: each[FROM_STEPS[name]] for step, each in logged.items()})


def test_both_loggers_go_on_when_rank_0_and_the_coordinator_die(fork_server, tmp_path, loggers, capsys):
    for name in ("web", "code"):
        (tmp_path / name).write_text(f"Some words from the {name}. " * 400)
    sources = [{"name": name, "path": str(tmp_path / name), "weight": 1} for name in ("web", "code")]
    options = [LOGGERS, f"data.sources={json.dumps(sources)}", "train.steps=11", "validation.every=5"]
    faults = [fault(3, 0), fault(6, 1, "kill_coordinator", "commit")]
    with Display() as display:
        run = train(fork_server, tmp_path / "run", *options, faults=faults, on_event=display)
    steps, (load,) = run.events("step"), run.events("load")
    assert len(run.events("coordinator")) == 2 and not logger_processes()
    for step in steps:
        assert step["tokens_per_second"] == pytest.approx(70 / step["seconds"])
        assert step["mfu"] is None and 0.05 < step["memory_gb"] < 5

    for found in (from_tensorboard(tmp_path / "run"), from_wandb(tmp_path / "run")):
        expected = {name: [step[field] for step in steps] for name, field in FROM_STEPS.items()}
        expected |= {f"source_tokens/{n}": [step["source_tokens"][n] for step in steps] for n in ("web", "code")}
        expected["job/ranks"] = [4, 4, *[3] * 9]
        for name, values in expected.items():
            assert [step for step, _ in found[name]] == list(range(1, 12)), name
            assert [value for _, value in found[name]] == pytest.approx(values), name
        assert found["validation/loss"] == [(e["step"], pytest.approx(e["loss"])) for e in run.events("validation")]
        assert found["imbalance/experts"] == [(10, pytest.approx(max(load["tokens"][0]) / (70 * 2 / 7)))]

    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("step 11: loss"))
    for part in ("tokens/s", "lr ", "memory", "aux", "z-loss", "ranks 3", "imbalance", "validation", "from web"):
        assert part in line


@pytest.mark.slow
def test_no_step_is_lost_or_doubled_by_a_rollback_or_a_resume(fork_server, tmp_path, loggers):
    options = [LOGGERS, "parallel.dp=1", "train.steps=12", "checkpoint.every=4", "validation.every=2"]
    first = train(fork_server, tmp_path, *options, faults=[fault(7, 0), fault(8, 1)], status="error")
    assert [event["step"] for event in first.events("rollback")] == [4]
    for found in (from_tensorboard(tmp_path), from_wandb(tmp_path)):
        assert_each_step_once(found, first, 7)
    run = train(fork_server, tmp_path, *options, "train.lr=0.02")
    assert len(run.events("resume")) == 1
    for found in (from_tensorboard(tmp_path), from_wandb(tmp_path)):
        assert_each_step_once(found, run, 12)
        assert [step for step, _ in found["validation/loss"]] == [2, 4, 6, 8, 10, 12]


@pytest.mark.slow
def test_a_frozen_or_killed_logger_does_not_hold_up_the_job(fork_server, tmp_path, loggers, monkeypatch, capsys):
    monkeypatch.setattr(live, "CLOSE_SECONDS", 8)
    disturbed = []

    def disturb(event):
        if event["event"] == "step" and event["step"] == 1:
            for process in wait_for(lambda: len(found := logger_processes()) == 2 and found, seconds=5):
                process.send_signal(signal.SIGSTOP if "wandb" in process.cmdline() else signal.SIGKILL)
                disturbed.append(process)

    run = train(fork_server, tmp_path, LOGGERS, on_event=disturb)
    run.assert_exact()
    assert len(disturbed) == 2 and not any(process.is_running() for process in disturbed)
    assert_each_step_once(from_tensorboard(tmp_path), run, 6)
    errors = capsys.readouterr().err
    assert "logging.tensorboard has failed" in errors and "logging.wandb may lack the last steps" in errors


@pytest.mark.slow
def test_a_logger_that_cannot_write_is_only_a_warning(tmp_path, loggers):
    (tmp_path / "tensorboard").write_text("not a folder")
    done = command("train", *words(tmp_path, "logging.tensorboard=true", "parallel={dp: 1, tp: 1, device: cpu}"))
    assert done.returncode == 0 and "warning: logging.tensorboard" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tensorboard", "wandb"])
def test_a_second_host_takes_over_a_logger(tmp_path, loggers, kind):
    read, options = (from_wandb, {"project": "test"}) if kind == "wandb" else (from_tensorboard, {})
    script = Script(tmp_path).launch().steps(3)
    script.save()
    first, second = (live.Logger(kind, tmp_path, options) for _ in range(2))
    first.start()
    try:
        wait_for(lambda: list(tmp_path.glob("tensorboard/events*")) or list(tmp_path.glob("wandb/offline-run-*")))
        second.start()
    finally:
        first.close()
    script.steps(2).save()
    second.close()
    assert [step for step, _ in read(tmp_path)["train/loss"]] == [1, 2, 3, 4, 5]


def test_tensorboard_is_written_while_the_log_grows(tmp_path, loggers):
    script, ended = Script(tmp_path).launch().steps(2, loss=9.0), threading.Event()
    script.log("validation", step=2, loss=1.0).save()
    writer = threading.Thread(target=write_tensorboard, args=[tmp_path, lambda: not ended.wait(0.02)])
    writer.start()
    try:
        wait_for(lambda: from_tensorboard(tmp_path).get("validation/loss"), seconds=30)
        write_tensorboard(tmp_path)  # It leaves the live file alone.
        with (tmp_path / "events.jsonl").open("a") as log:
            for event in script.log("rollback", step=1).steps(1, loss=2.0).events[-2:]:
                print(json.dumps(event), file=log)
        wait_for(lambda: from_tensorboard(tmp_path)["train/loss"] == [(1, 9), (2, 2)], seconds=30)
        assert not from_tensorboard(tmp_path)["validation/loss"]
    finally:
        ended.set()
        writer.join()


def test_a_followed_log_waits_for_the_rest_of_a_line(tmp_path):
    line = json.dumps({"event": "step", "time": 1, "step": 1, "mfu": "a script's own"}) + "\n"
    (tmp_path / "events.jsonl").write_text(line[:20])
    rest = [line[20:]]

    def wait():
        with (tmp_path / "events.jsonl").open("a") as log:
            return rest and log.write(rest.pop())

    assert [event.event for event in Log(tmp_path, wait)] == ["start", "step"]


@pytest.mark.parametrize(("package", "value"), [("tensorboard", "true"), ("wandb", "{project: test}")])
def test_a_missing_package_is_refused_with_its_extra(tmp_path, monkeypatch, capsys, package, value):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(["train", *words(tmp_path / "run", f"logging.{package}={value}")]) == 2
    assert f"nonuniform[{package}]" in capsys.readouterr().err and not os.listdir(tmp_path)


def test_mfu_is_against_the_peaks_of_all_live_ranks():
    def step(*peaks):
        events = []
        votes = {r: Vote(1, 0, seconds=r + 1.0, memory=(5 - r) * 10**9, peak_flops=p) for r, p in enumerate(peaks)}
        fields = {"tokens": 10, "input_tokens": 80, "flops": 4e14}
        Journal(EventLog(events.append), 4).record(Report("step", 1, fields), votes)
        return [events[-1][key] for key in ("tokens_per_second", "mfu", "memory_gb")]

    assert step(1e14, 3e14) == [40, 0.5, 5]
    assert step(1e14, None) == [40, None, 5]


@pytest.mark.parametrize(
    ("name", "dtype", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", torch.bfloat16, 989),
        ("NVIDIA H100 PCIe", torch.float32, 51.2),
        ("NVIDIA A100-SXM4-80GB", torch.float16, 312),
        ("NVIDIA H200", torch.bfloat16, 989),
        ("NVIDIA GB200", torch.bfloat16, 2500),
        ("NVIDIA H100 80GB HBM3", torch.float64, None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", torch.bfloat16, None),
        ("NVIDIA RTX A1000", torch.bfloat16, None),
    ],
)
def test_a_gpu_is_known_by_its_name(name, dtype, teraflops):
    assert flops_of(name, dtype) == (teraflops and teraflops * 1e12)


EXPERTS = {"moe_intermediate_size": 12, "num_experts": 6, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 10, "kv_lora_rank": 14, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 12}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}


@pytest.mark.parametrize(
    ("family", "shared", "ours", "theirs"),
    [
        ("llama", GROUPED, {}, {}),
        ("qwen2_moe", GROUPED | EXPERTS | {"mlp_only_layers": [1], "shared_expert_intermediate_size": 18}, {}, {}),
        (
            "deepseek_v3",
            LATENT | {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1},
            EXPERTS | {"mlp_only_layers": [0]},
            EXPERTS | {"n_routed_experts": 6, "first_k_dense_replace": 1},
        ),
    ],
)
def test_the_model_flops_are_those_that_torch_counts_in_transformers(family, shared, ours, theirs):
    import transformers

    keys = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 20} | shared
    config = transformers.AutoConfig.for_model(family, vocab_size=50, **keys, **theirs)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, length = transformers.AutoModelForCausalLM.from_config(config, **eager), 16
    with FlopCounterMode(display=False) as counter:
        model(torch.randint(50, (1, length))).logits.sum().backward()
    key_and_value = 22 if family == "deepseek_v3" else 16
    masked_half = 3 * 3 * length * length * 4 * key_and_value
    sizes = Architecture(model_type=family, vocab_size=50, **keys, **ours)
    rotary_angles = length * 8
    assert 0 <= counter.get_total_flops() - masked_half - length * flops_per_token(sizes, length) <= rotary_angles


def test_a_window_counts_only_the_keys_in_it():
    whole, windowed = (Architecture(model_type="mixtral", sliding_window=window) for window in (None, 24))
    pairs_beyond = sum(query - key >= 24 for query in range(1000) for key in range(query))
    saved = 1000 * (flops_per_token(whole, 1000) - flops_per_token(windowed, 1000))
    assert saved == pytest.approx(6 * 2 * 2 * 128 * pairs_beyond, rel=2e-3)


@pytest.mark.slow
def test_a_stage_on_two_hosts_is_logged_after_the_first_is_killed(fork_server, tmp_path, loggers):
    train(fork_server, tmp_path / "a", "train.steps=1", "parallel.dp=1")
    options = [LOGGERS, f"train.init_from={tmp_path / 'a'}", "parallel.tp=1", "train.steps=1000000"]
    run = Run(configure(tmp_path / "b", *options))
    with ExitStack() as stack:
        store = stack.enter_context(started("store", "--port", 0))
        options.append(f"resilience.store={wait_for(lambda: re.search('listening on (.*)', store.log()))[1]}")
        hosts = []
        for index in "01":
            slurm = environment(SLURM_PROCID=index, SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NUM_NODES="2")
            hosts.append(stack.enter_context(started("train", *words(tmp_path / "b", *options), env=slurm)))
            wait_for(lambda: list(tmp_path.glob("b/*/.lock"))[1:])  # So the first host's loggers are in charge.
        wait_for(lambda: from_tensorboard(tmp_path / "b") and list(tmp_path.glob("b/wandb/offline-run-*")))
        for process in (*psutil.Process(hosts[0].pid).children(recursive=True), hosts[0]):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_for(lambda: run.degrees()[-1] == [0, 1])
        run.wait_for_steps()
        store.terminate()
        assert hosts[1].wait(90) == 0, hosts[1].log()
    for found in (from_tensorboard(tmp_path / "b"), from_wandb(tmp_path / "b")):
        assert_each_step_once(found, run, len(run.events("step")))
