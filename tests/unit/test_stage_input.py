"""What a stage takes over or refuses before any worker starts, and the schedules."""

import json
import shutil

import pytest
import torch
import transformers
from harness import configure, words
from test_huggingface_fidelity import DOCUMENTS, chat_model, write_tokenizer
from tokenizers import Tokenizer, models

from moe.cli import main
from moe.data.tokenizer import HuggingFaceTokenizer
from moe.training.config import Train
from moe.training.schedule import jump_warning, learning_rate
from moe.training.setup import MEGATRON
from nonuniform.checkpoint.format import FileRecord, Manifest, Progress, checkpoint_folder, publish
from nonuniform.errors import InputError


def saved(output, *overrides, step=6, **options):
    """A run folder as the launcher sees it. The checkpoint's one file stands for the tensors."""
    setup, staging = configure(output, *overrides, **options), output / "checkpoints" / "staging"
    staging.mkdir(parents=True)
    (file := staging / "rank-00000.safetensors").write_text(f"{output} {step}")
    metadata, files = {"setup": setup.model_dump(mode="json")}, {file.name: FileRecord.of(file)}
    manifest = Manifest(progress=Progress(step=step), metadata=metadata, tensors={}, files=files)
    publish(staging, checkpoint_folder(output, step), manifest)
    if setup.config.data.tokenizer != "bytes":
        HuggingFaceTokenizer(setup.config.data.tokenizer).save(output / "tokenizer")
    return setup


def stage_of(source):
    return ["model={}", f"train.init_from={source}"]


@pytest.fixture
def said(monkeypatch, capsys):
    """What `nonuniform train` says before it launches."""

    def launch(*_):
        raise InputError("launched")

    def run(output, *overrides):
        assert main(["train", *words(output, *overrides)]) == 2
        return capsys.readouterr().err

    monkeypatch.setattr("moe.cli.train.launch", launch)
    return run


@pytest.mark.parametrize("schedule", ["linear", "wsd"])
def test_the_schedules_are_those_of_transformers(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    if schedule == "linear":
        train = Train(steps=20, lr=0.5, warmup_steps=4, schedule=schedule)
        theirs = transformers.get_linear_schedule_with_warmup(optimizer, 4, 20)
    else:
        train = Train(steps=20, lr=0.5, warmup_steps=4, schedule=schedule, decay_steps=7, min_lr_ratio=0.1)
        theirs = transformers.get_wsd_schedule(optimizer, 4, 7, 20, decay_type="linear", min_lr_ratio=0.1)
    # Their warm-up begins with a step at rate 0, and ours does not.
    expected = [0.125, 0.25, 0.375, 0.5, *(0.5 * theirs.lr_lambdas[0](done) for done in range(4, 20))]
    assert [learning_rate(train, step) for step in range(1, 21)] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "overrides",
    [["train.schedule=wsd"], ["train.decay_steps=2"], ["train.schedule=wsd", "train.decay_steps=5"]],
)
def test_decay_steps_must_fit_the_schedule(tmp_path, overrides):
    with pytest.raises(InputError, match=r"train\.decay_steps"):
        configure(tmp_path, *overrides)


def test_a_resume_says_if_the_learning_rate_jumps(tmp_path, said):
    options = ["train.schedule=linear", "train.warmup_steps=0", "train.steps=10"]
    saved(tmp_path, *options, step=5)
    assert "learning rate" not in said(tmp_path, *options)
    jump = "the learning rate jumps from 0.006 at step 5 to 0.0075 at step 6 (train.steps was 10)"
    assert jump in said(tmp_path, *options, "train.steps=20")


@pytest.mark.parametrize(
    ("before", "now", "step", "jumps"),
    [
        ({}, {"steps": 200}, 100, True),
        ({}, {"lr": 1e-4}, 1, True),
        ({"optimizer": "muon"}, {"muon_lr": 0.02}, 50, True),
        ({"optimizer": "muon", "lr": 0.02}, {"muon_lr": 0.02}, 50, False),
        ({}, {"schedule": "constant"}, 50, True),
        ({"warmup_steps": 100}, {"steps": 200}, 100, False),
        ({"schedule": "constant"}, {"steps": 200}, 100, False),
        ({"schedule": "constant"}, {"steps": 120, "schedule": "wsd", "decay_steps": 20}, 100, False),
        ({"schedule": "wsd", "decay_steps": 20}, {"steps": 200}, 70, False),
        ({"schedule": "wsd", "decay_steps": 20}, {"steps": 200}, 90, True),
    ],
)
def test_which_changes_are_jumps(before, now, step, jumps):
    assert bool(jump_warning(Train(**before), Train(**before | now), step)) == jumps


def test_the_model_carries_over_and_its_keys_need_not_fit_the_defaults(tmp_path):
    first = saved(tmp_path / "a", "model.num_experts=20")
    second = configure(tmp_path / "b", *stage_of(tmp_path / "a"), "train.dtype=auto")
    assert dict(second.config.model) == dict(first.config.model) and second.config.train.dtype == "float64"
    changed = ["model.num_experts_per_tok=10", "model.rope_theta=1e6"]
    model = configure(tmp_path / "b", *stage_of(tmp_path / "a"), *changed).config.model
    assert (model.num_experts, model.num_experts_per_tok, model.rope_theta) == (20, 10, 1e6)
    assert main(["plan", *words(tmp_path / "b", *stage_of(tmp_path / "a"), "model.hidden_size=32")]) == 2


def test_naming_the_family_again_brings_none_of_its_defaults(tmp_path):
    saved(tmp_path / "a", "model.model_type=qwen2_moe", "model.shared_expert_intermediate_size=12")
    stage = configure(tmp_path / "b", *stage_of(tmp_path / "a"), "model.model_type=qwen2_moe")
    assert stage.config.model.shared_expert_intermediate_size == 12


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hidden_size=32", r"train\.init_from.*model\.hidden_size is 32, not 16"),
        ("model.hidden_size=wide", r"model\.hidden_size: "),
        ("model.num_experts_per_tok=8", r"model\.num_experts_per_tok \(8\) cannot exceed"),
        ("model.pretrained=other", r"model\.pretrained is other, but .*train\.init_from"),
        ("megatron.add_qkv_bias=true", r"megatron\.add_qkv_bias is True, but .*train\.init_from"),
        ("train.optimizer=muon", r"train\.optimizer is muon, but train\.init_from has the state of adamw"),
        ("train.init_from=/nonexistent", r"train\.init_from: /nonexistent holds no checkpoint"),
    ],
)
def test_a_conflict_is_refused_by_name(tmp_path, override, message):
    saved(tmp_path / "a")
    with pytest.raises(InputError, match=message):
        configure(tmp_path / "b", *stage_of(tmp_path / "a"), override)
    assert not (tmp_path / "b").exists()


def test_a_source_that_cannot_serve_is_refused(tmp_path):
    saved(tmp_path / "a", step=2)
    saved(tmp_path / "a", step=4)
    with pytest.raises(InputError, match="own output"):
        configure(tmp_path / "a", *stage_of(tmp_path / "a"))
    with pytest.raises(InputError, match=r"another run \(train\.init_from"):
        configure(tmp_path / "a", *stage_of(checkpoint_folder(tmp_path / "a", 2)))
    with pytest.raises(InputError, match="another script"):
        configure(tmp_path / "b", *stage_of(tmp_path / "a"), recipe=MEGATRON)
    file = checkpoint_folder(tmp_path / "a", 4) / "rank-00000.safetensors"
    file.write_text(file.read_text()[::-1])
    with pytest.raises(InputError, match=r"train\.init_from: .*does not match its checksum"):
        configure(tmp_path / "b", *stage_of(tmp_path / "a"))
    assert configure(tmp_path / "b", *stage_of(checkpoint_folder(tmp_path / "a", 2))).earlier_steps == 2


def test_a_resumed_stage_keeps_its_source(tmp_path):
    saved(tmp_path / "a")
    saved(tmp_path / "other")
    saved(tmp_path / "b", *stage_of(tmp_path / "a"), step=2)
    (tmp_path / "a").rename(tmp_path / "moved")
    for source in (tmp_path / "a", tmp_path / "moved", "null"):
        setup = configure(tmp_path / "b", *stage_of(source))
        assert (setup.earlier_steps, setup.starts_from, setup.config.model.hidden_size) == (6, None, 16)
    with pytest.raises(InputError, match=r"another run \(train\.init_from"):
        configure(tmp_path / "b", *stage_of(tmp_path / "other"))
    with pytest.raises(InputError, match=r"data\.seq_len was 10"):
        configure(tmp_path / "b", *stage_of(tmp_path / "a"), "data.seq_len=12")


def test_a_stage_says_if_it_repeats_the_samples(tmp_path, said):
    saved(tmp_path / "a")
    assert "repeats that run's samples" in said(tmp_path / "b", *stage_of(tmp_path / "a"))
    assert "repeats" not in said(tmp_path / "b", *stage_of(tmp_path / "a"), "train.seed=1")


def test_a_stage_still_stops_where_an_earlier_one_was_trained_to(tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a question", "completion": " and its answer"}')
    saved(tmp_path / "a", f"data.path={rows}")
    saved(tmp_path / "b", *stage_of(tmp_path / "a"))
    third = configure(tmp_path / "c", *stage_of(tmp_path / "b"))
    assert (third.tokens.stop_tokens, third.stop_tokens) == ((), (ord("\n"),))


def test_the_tokenizer_and_the_pretrained_model_carry_over(tmp_path):
    (corpus := tmp_path / "corpus.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in DOCUMENTS))
    chat_model(tmp_path / "model")
    first = saved(tmp_path / "a", f"model={{pretrained: {tmp_path / 'model'}}}", f"data.path={corpus}")
    shutil.rmtree(tmp_path / "model")
    options = [*stage_of(tmp_path / "a"), f"data.path={corpus}"]
    for named in ([], [f"model.pretrained={tmp_path / 'model'}"]):
        second = configure(tmp_path / "b", *options, *named)
        assert (second.tokens.digest, second.end_token) == (first.tokens.digest, first.end_token)
        assert second.pretrained.generation["eos_token_id"] == [0, 1]

    extended = write_tokenizer(tmp_path / "extended")
    extended.add_special_tokens(["<|tool|>"])
    extended.save(str(tmp_path / "extended" / "tokenizer.json"))
    configure(tmp_path / "b", *options, f"data.tokenizer={tmp_path / 'extended'}")
    Tokenizer(models.WordLevel({"?": 0}, "?")).save(str(tmp_path / "other.json"))
    for other in ("bytes", tmp_path / "other.json"):
        with pytest.raises(InputError, match=r"data\.tokenizer is .*train\.init_from"):
            configure(tmp_path / "b", *options, f"data.tokenizer={other}")
