"""`train.init_from`, against one float64 process whose `torch.optim.AdamW` lives through all stages."""

import hashlib
import json
import os
import shutil

import pytest
import torch
from harness import EXACT, Run, command, configure, distance, environment, fault, train, unpack_release, words
from muon_reference import reference_for
from reference import Reference
from test_huggingface_fidelity import ALONE, DOCUMENTS, auto_ids, chat_model

from moe.cli import main
from moe.data.mixture import samples_of
from moe.training.launch import launch
from nonuniform.checkpoint.format import list_checkpoints
from nonuniform.launcher.cluster import Cluster

# Words that are applied last: they take the model out of the tiny job's config, and change all that a stage may.
SECOND = ["model={}", "data.seq_len=13", "train.global_batch=5", "train.seed=3", "train.steps=4", "train.lr=0.004"]
WSD = ["train.schedule=wsd", "train.warmup_steps=1", "train.decay_steps=2"]
WSD_RATES = [0.004, 0.004, 0.004, 0.002]


def first_stage(run):
    reference = reference_for(run.setup)
    for _ in run.events("step"):
        reference.step(run.setup.config.train.global_batch)
    return reference


def assert_goes_on(reference, run, rates):
    """Take the stage's steps in `reference`, at these `rates`, and compare them and the final state."""
    config = run.setup.config
    reference.config, reference.steps, reference.position = config, [], 0
    reference.samples = samples_of(run.setup.tokens, config.data.seq_len, config.data.shuffle, config.train.seed)
    reference.learning_rate = lambda step: rates[step - 1]
    for _ in rates:
        reference.step(config.train.global_batch)
    assert {event["step"] for event in run.events("step")} == set(range(1, len(rates) + 1))
    for event in run.events("step"):
        for key in ("loss", "grad_norm", "lr"):
            assert event[key] == pytest.approx(reference.steps[event["step"] - 1][key], rel=EXACT, abs=0), key
    saved, errors = run.checkpoint(), {}
    for name in reference.weights:
        for field in {"weight", *reference.optimizer.state[reference.weights[name]]} - {"step"}:
            errors[name, field] = distance(saved.units(name, field), reference.state(name, field))
    print(f"the weights and moments differ by {max(errors.values()):.1e}")
    assert all(error <= EXACT for error in errors.values()), errors
    for name, bias in reference.biases.items():
        assert torch.equal(saved.units(name).flatten(), bias), name


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mtime_ns) for path in files}


def test_a_chain_of_stages_is_exact_through_a_kill_and_a_rollback(fork_server, tmp_path):
    first = train(fork_server, tmp_path / "a", "train.steps=3")
    reference, before = first_stage(first), contents(tmp_path / "a")
    text = tmp_path / "other.txt"
    text.write_text("The second stage reads other words than the first. " * 30)

    options = [*SECOND, *WSD, f"data.path={text}", f"train.init_from={tmp_path / 'a'}", "parallel.tp=3"]
    second = train(fork_server, tmp_path / "b", *options, faults=[fault(2, 0)])
    assert second.degrees() == [[3, 3], [2, 3]] and not second.events("resume")
    assert_goes_on(reference, second, WSD_RATES)
    assert contents(tmp_path / "a") == before

    def remove_source(event):
        if event["event"] == "generation":
            shutil.rmtree(tmp_path / "b", ignore_errors=True)

    options = [*SECOND, "train.schedule=linear", "train.warmup_steps=0", "parallel.dp=1"]
    options += [f"train.init_from={list_checkpoints(tmp_path / 'b')[0]}"]
    third = train(fork_server, tmp_path / "c", *options, faults=[fault(3, 0)], on_event=remove_source)
    assert [event["step"] for event in third.events("rollback")] == [0]
    assert third.events("start")[0]["earlier_steps"] == 7
    assert_goes_on(reference, third, [0.004, 0.003, 0.002, 0.001])


@pytest.mark.slow
def test_a_stage_resumes_after_its_source_has_moved_on_or_gone(fork_server, tmp_path):
    options = ["train.schedule=constant", "checkpoint.keep=1"]
    reference = first_stage(train(fork_server, tmp_path / "a", *options, "train.steps=2"))
    stage = [*SECOND, *WSD, f"train.init_from={tmp_path / 'a'}", "parallel={dp: 1, tp: 1, device: auto}"]

    # It dies before it has saved, and is launched again with another batch, which is still allowed.
    train(fork_server, tmp_path / "b", *stage, "train.global_batch=9", faults=[fault(1, 0)], status="error")
    train(fork_server, tmp_path / "a", *options, "train.steps=3")
    assert [folder.name for folder in list_checkpoints(tmp_path / "a")] == ["step-00000003"]
    train(fork_server, tmp_path / "b", *stage, "checkpoint.every=1", faults=[fault(4, 0)], status="error")
    shutil.rmtree(tmp_path / "a")
    run = train(fork_server, tmp_path / "b", *stage, "parallel.dp=2")
    assert run.events("resume")[0]["step"] in (2, 3)
    assert_goes_on(reference, run, WSD_RATES)


@pytest.mark.slow
def test_a_stage_keeps_the_master_weights_in_another_type(fork_server, tmp_path, monkeypatch):
    first = train(fork_server, tmp_path / "a", "train.steps=2", "train.dtype=float32")

    def on_another_file_system(*_):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", on_another_file_system)
    options = ["model={}", "train.steps=1", "train.lr=0", "train.dtype=bfloat16", f"train.init_from={tmp_path / 'a'}"]
    ours, theirs = train(fork_server, tmp_path / "b", *options).checkpoint(), first.checkpoint()
    for name in Reference(first.setup).weights:
        assert torch.equal(ours.units(name), theirs.units(name)), name


@pytest.mark.slow
def test_a_stage_goes_on_with_muon(fork_server, tmp_path):
    options = ["train.optimizer=muon", "parallel.dp=1"]
    first = train(fork_server, tmp_path / "a", *options, "train.steps=2")
    second = train(fork_server, tmp_path / "b", *options, *SECOND, *WSD, f"train.init_from={tmp_path / 'a'}")
    assert_goes_on(first_stage(first), second, WSD_RATES)


@pytest.mark.slow
def test_a_stage_may_change_the_scope_of_the_balance_loss(fork_server, tmp_path):
    alone = ["parallel.dp=1", "parallel.tp=1", "train.steps=2"]
    train(fork_server, tmp_path / "a", *alone)
    firsts = {}
    for name, source, scope in (("b", "a", "batch"), ("c", "b", "batch"), ("d", "b", "sequence")):
        options = [f"train.init_from={tmp_path / source}", f"router.aux_loss_scope={scope}"]
        firsts[name] = train(fork_server, tmp_path / name, *alone, *options).events("step")[0]
    assert firsts["b"]["aux_loss"] == pytest.approx(1, rel=EXACT)  # As it is for even shares.
    assert firsts["c"]["aux_loss"] > 1.001
    assert firsts["c"]["loss"] == firsts["d"]["loss"]


@pytest.mark.slow
def test_a_stage_exports_like_its_pretrained_model(fork_server, tmp_path):
    (corpus := tmp_path / "corpus.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in DOCUMENTS))
    chat_model(tmp_path / "model")
    ids, options = auto_ids(tmp_path / "model"), [*ALONE, f"data.path={corpus}"]
    train(fork_server, tmp_path / "a", *options, f"model={{pretrained: {tmp_path / 'model'}}}")
    shutil.rmtree(tmp_path / "model")
    train(fork_server, tmp_path / "b", *options, "model={}", f"train.init_from={tmp_path / 'a'}")
    shutil.rmtree(tmp_path / "a")
    assert main(["train", str(tmp_path / "b" / "config.yaml")]) == 0
    train(fork_server, tmp_path / "b", *options, "model={}", f"train.init_from={tmp_path / 'a'}", "train.steps=2")
    assert main(["export", str(tmp_path / "b"), str(tmp_path / "export")]) == 0
    assert auto_ids(tmp_path / "export") == ids
    assert json.loads((tmp_path / "export" / "generation_config.json").read_text())["eos_token_id"] == [0, 1]


@pytest.mark.slow
def test_a_stage_never_draws_its_weights(fork_server, tmp_path):
    train(fork_server, tmp_path / "a", "train.steps=1", "parallel.dp=1")
    setup = configure(tmp_path / "b", "parallel.dp=1", f"train.init_from={tmp_path / 'a'}")
    setup.starts_from = None  # As if the ranks' hosts did not see what the first host wrote.
    run = Run(setup, launch(setup, Cluster(), None, fork_server))
    assert run.outcome.status == "error" and "train.init_from" in run.outcome.message and not run.events("step")


@pytest.mark.slow
def test_a_stage_goes_on_from_a_released_run(fork_server, tmp_path):
    unpack_release("76f2ea6", tmp_path)
    arguments = words(tmp_path / "a", "train.steps=3", "parallel.dp=1")
    written = command("train", *arguments, cwd=tmp_path, env=environment(PYTHONPATH=str(tmp_path)))
    assert written.returncode == 0, written.stderr
    first = Run(configure(tmp_path / "a", "train.steps=3"))
    assert not first.events("backend")  # The release logged none, so it really was the release.
    second = train(fork_server, tmp_path / "b", *SECOND, *WSD, f"train.init_from={tmp_path / 'a'}")
    assert_goes_on(first_stage(first), second, WSD_RATES)
