"""Checkpoints load on any layout, and a damaged one is never trusted."""

import json
import os
import resource
import signal

import pytest
from harness import configure, fault, slow, train

from moe.training.prepare import finished_at
from moe.training.recipe import native
from nonuniform import InputError
from nonuniform.checkpoint.format import list_checkpoints

CONSTANT = "train.schedule=constant"


def saved_steps(output):
    return [int(folder.name.removeprefix("step-")) for folder in list_checkpoints(output)]


def flip_a_bit(folder):
    path = next(folder.glob("*.safetensors"))
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    return path


def test_a_run_resumes_on_other_layouts_with_the_same_random_draws(fork_server, tmp_path):
    for steps, (dp, tp) in enumerate([(1, 3), (1, 1), (2, 1), (1, 4), (3, 1)], start=2):
        layout = f"parallel={{dp: {dp}, tp: {tp}, shard_optimizer: {dp == 3}}}"
        run = train(fork_server, tmp_path, CONSTANT, "router.jitter=0.3", layout, f"train.steps={steps}")
    assert [event["step"] for event in run.events("resume")] == [2, 3, 4, 5]
    assert saved_steps(tmp_path) == [6, 5]
    assert len({path.stat().st_mode for path in list_checkpoints(tmp_path)[0].iterdir()}) == 1
    run.assert_exact()


def test_a_new_run_takes_its_devices_type_and_a_resumed_one_keeps_its_own(fork_server, tmp_path):
    def dtype(output, device):
        return configure(output, CONSTANT, "train.dtype=auto", f"parallel.device={device}").config.train.dtype

    assert (dtype(tmp_path, "cuda"), dtype(tmp_path, "cpu")) == ("bfloat16", "float32")
    train(fork_server, tmp_path, CONSTANT, "train.dtype=auto", "parallel={dp: 1, device: cpu}", "train.steps=1")
    assert dtype(tmp_path, "cuda") == "float32"


def test_a_fault_does_not_fire_again_after_a_resume(fork_server, tmp_path):
    train(fork_server, tmp_path, CONSTANT, "train.steps=3", faults=[fault(2, 1)])
    run = train(fork_server, tmp_path, CONSTANT, faults=[fault(2, 1)])
    assert len(run.events("failure")) == 1 and not run.events("warning") and run.degrees()[-1] == [2, 2]
    run.assert_exact()


def test_a_writer_killed_mid_save_leaves_the_previous_checkpoint(fork_server, tmp_path):
    options = ["parallel.dp=1", "checkpoint={every: 2, keep: 1}"]
    run = train(fork_server, tmp_path, *options, faults=[fault(4, 1, phase="checkpoint")])
    assert [event["step"] for event in run.events("rollback")] == [2]
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000006"]
    run.assert_exact()


@pytest.mark.parametrize("action", ["kill", "hang"])
@pytest.mark.slow
def test_the_final_save_is_redone_without_a_lost_writer(fork_server, tmp_path, action):
    run = train(fork_server, tmp_path, "resilience.heartbeat_seconds=1.5", faults=[fault(6, 0, action, "checkpoint")])
    assert [event["step"] for event in run.events("checkpoint")] == [6]
    run.assert_exact()


@pytest.mark.parametrize("damage", ["bit", "digit", *slow("truncated", "file", "manifest")])
def test_a_damaged_checkpoint_is_named_and_the_previous_one_used(fork_server, tmp_path, damage):
    train(fork_server, tmp_path, "checkpoint.every=4", "parallel.dp=1")
    newest = list_checkpoints(tmp_path)[0]
    path = flip_a_bit(newest) if damage not in ("manifest", "digit") else newest / "manifest.json"
    if damage in ("truncated", "manifest"):
        path.write_bytes(path.read_bytes()[:100])
    elif damage == "file":
        path.unlink()
    elif damage == "digit":
        path.write_text(path.read_text().replace('"samples": 42', '"samples": 43'))
    assert finished_at(configure(tmp_path).config) is None
    run = train(fork_server, tmp_path, "checkpoint.every=4", "parallel.dp=1")
    assert str(path) in run.events("warning")[0]["message"] and run.events("resume")[0]["step"] == 4
    assert finished_at(run.setup.config) == 6
    run.assert_exact()


def test_with_no_intact_checkpoint_nothing_is_overwritten(fork_server, tmp_path):
    train(fork_server, tmp_path, "train.steps=2")
    path = flip_a_bit(list_checkpoints(tmp_path)[0])
    before = path.read_bytes()
    run = train(fork_server, tmp_path, status="error")
    assert str(path) in run.outcome.message and path.read_bytes() == before


def test_a_newer_format_is_refused(fork_server, tmp_path):
    train(fork_server, tmp_path, "train.steps=1", "parallel={dp: 1, tp: 1}")
    manifest = list_checkpoints(tmp_path)[0] / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*upgrade"):
        configure(tmp_path)


@pytest.mark.parametrize(
    "change", ["model.num_experts=8", "train.seed=1", "train.global_batch=8", "data.seq_len=12", "data.path"]
)
def test_another_run_is_refused(fork_server, tmp_path, change):
    train(fork_server, tmp_path / "run", "train.steps=1", "parallel={dp: 1, tp: 1}")
    (text := tmp_path / "other.txt").write_text("Other words entirely. " * 9)
    with pytest.raises(InputError, match=f"another run.*{change.partition('=')[0]}"):
        configure(tmp_path / "run", change if "=" in change else f"data.path={text}")


def disk_full_for_a_while(setup):
    """The kernel refuses this rank's writes from step 2 to step 19."""
    recipe, usual = native(setup), resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def limit(module, arguments):
        step = arguments[1].samples.start // 7 + 1
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]) if 2 <= step < 20 else usual)

    recipe.model.register_forward_pre_hook(limit)
    return recipe


@pytest.mark.slow
def test_a_full_disk_warns_and_training_goes_on(fork_server, tmp_path):
    options = ["checkpoint={every: 11, keep: 1}", "train.steps=22"]
    run = train(fork_server, tmp_path, *options, recipe="test_checkpoints:disk_full_for_a_while")
    assert "the checkpoint of step 11 was not written" in run.events("warning")[0]["message"]
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000022"]
    run.assert_exact()
