"""The Trainer through real kills. The reference is an unbroken run of the stock Trainer on stock DeepSpeed."""

import shutil

import pytest
import torch
import transformers
from harness import ROOT, fault
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trainer_harness import AUTOEP, OWN_OPTIMIZER, TOLERANCE, Runner, assert_same_log

pytestmark = pytest.mark.timeout(300)

SPREAD = {"config": AUTOEP | OWN_OPTIMIZER, "model": {"output_router_logits": True}, "stage": 1}
"""AutoEP, the balance loss, and DeepSpeed's own optimizer and scheduler."""


@pytest.fixture(scope="module")
def hf(private_cache, tmp_path_factory):
    runner = Runner(tmp_path_factory.mktemp("trainer"))
    with runner.fork_server:
        yield runner


def assert_rejoined(run, rank, sizes):
    assert run.sizes() == sizes and run.results[rank]["incarnation"] == 2


def test_rank_0_is_killed(hf):
    run, reference = hf.train(2, faults=[fault(2, 0, phase="backward")]), hf.stock(2)
    assert list(run.results) == [1]
    run.assert_matches(reference)
    assert_same_log(run.logged(), reference.logged())
    run.assert_model(reference.model("out/checkpoint-6"), "out/checkpoint-6")
    assert (
        type(torch.load(run.folder / "model/training_args.bin", weights_only=False)) is transformers.TrainingArguments
    )
    assert not run.warnings("NOT protected") and not run.warnings("zeros") and not run.warnings("random numbers")


@pytest.mark.slow
def test_zero3_through_a_kill_and_a_rejoin_of_rank_0(hf, tmp_path):
    """`from_pretrained` builds the model under `zero.Init`, and only rank 0 reads its weights."""
    automatic = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True} | dict.fromkeys(automatic, "auto")
    options = {"config": {"zero_optimization": zero}, "pretrained": tmp_path}
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=13, num_hidden_layers=2, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    options["arguments"] = {"gradient_checkpointing": True, "load_best_model_at_end": True}
    reference = hf.stock(3, **options)
    run = hf.train(3, faults=[fault(2, 0, phase="backward"), fault(3, 0, "rejoin")], await_rejoin=4, **options)
    assert_rejoined(run, 0, [3, 2, 3])
    # Stock counts no operations for a weight that is partitioned.
    ours, theirs = (each.results[0]["history"][-1] for each in (run, reference))
    assert ours["total_flos"] > theirs["total_flos"]
    theirs["total_flos"] = ours["total_flos"]
    run.assert_matches(reference)
    assert len(run.warnings("does not follow stage3_prefetch_bucket_size")) == 1


def test_the_stock_trainer_is_told_that_it_is_not_protected(hf):
    assert len(hf.stock(2).warnings("NOT protected")) == 1


def test_so_is_a_script_that_calls_stock_initialize(hf, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import deepspeed, torch\ndeepspeed.initialize(model=torch.nn.Linear(2, 2), config={'train_batch_size': 2})\n"
    )
    assert len(hf.script(script, 2).warnings("NOT protected")) == 1


def test_rank_0_rejoins_under_autoep(hf):
    reference = hf.stock(2, **SPREAD)
    run = hf.train(2, faults=[fault(2, 0, phase="backward"), fault(4, 0, "rejoin")], await_rejoin=5, **SPREAD)
    assert_rejoined(run, 0, [2, 1, 2])
    run.assert_matches(reference, reference.model_of_ranks())
    assert_same_log(run.logged(), reference.logged())
    assert not run.warnings("depends on the layout")


@pytest.mark.slow
@pytest.mark.parametrize("die", [["evaluation", 3], ["checkpoint", 6], ["save_model", 8]], ids=lambda die: die[0])
def test_rank_0_dies_at_its_own_work(hf, die):
    run, reference = hf.train(2, die=die, **SPREAD), hf.stock(2, **SPREAD)
    assert list(run.results) == [1]
    run.assert_matches(reference, reference.model_of_ranks())
    assert run.model("out/checkpoint-6") and run.read("out/checkpoint-6/trainer_state.json")["global_step"] == 6


@pytest.mark.slow
def test_one_rank(hf):
    hf.train(1).assert_matches(hf.stock(1))


@pytest.mark.slow
def test_two_expert_groups_with_tied_weights_and_a_drain(hf):
    """The Trainer's optimizer is made before AutoEP replaces the experts."""
    arguments = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 4, "logging_steps": 3}
    arguments |= {"label_smoothing_factor": 0.1, "dataloader_drop_last": True}
    options = {"config": AUTOEP, "model": {"tie_word_embeddings": True}, "arguments": arguments, "stage": 0}
    faults = [fault(2, 0, phase="commit"), fault(3, 3, "drain"), fault(4, 0, "rejoin")]
    run, reference = hf.train(4, faults=faults, await_rejoin=6, **options), hf.stock(4, **options)
    assert run.results[0]["incarnation"] == 2 and 3 not in run.results
    run.assert_matches(reference, reference.model_of_ranks())


@pytest.mark.slow
def test_a_subclass_with_its_own_loss_on_three_ranks(hf):
    """The newcomer takes over and stops early, as it has the scheduler's and the callback's state."""
    arguments = {
        "eval_steps": 1,
        "save_steps": 1,
        "num_train_epochs": 3,
        "eval_on_start": True,
        "load_best_model_at_end": True,
        "metric_for_best_model": "accuracy",
        "include_for_metrics": ["inputs"],
        "report_to": "tensorboard",
    }
    options = {"subclass": "loss", "patience": 6, "arguments": arguments, "save_alone": True}
    faults = [fault(2, 0), fault(3, 0, "rejoin"), fault(5, 1, phase="sync")]
    run, reference = hf.train(3, faults=faults, await_rejoin=3, **options), hf.stock(3, **options)
    assert_rejoined(run, 0, [3, 2, 3, 2])
    assert reference.results[0]["history"][-1]["step"] < 9
    run.assert_matches(reference)

    def curve(of):
        boards = [EventAccumulator(str(folder)).Reload() for folder in (of.folder / "out/runs").iterdir()]
        return {event.step: event.value for board in boards for event in board.Scalars("eval/loss")}

    assert curve(run) == pytest.approx(curve(reference), abs=TOLERANCE)


@pytest.mark.slow
def test_a_stream_with_workers_and_metrics_by_batch(hf):
    arguments = {
        "max_steps": 7,
        "batch_eval_metrics": True,
        "average_tokens_across_devices": False,
        "dataloader_num_workers": 1,
        "gradient_checkpointing": True,
    }
    options = {"stream": True, "arguments": arguments}
    run = hf.train(2, faults=[fault(2, 1), fault(5, 1, "rejoin")], await_rejoin=5, **options)
    assert_rejoined(run, 1, [2, 1, 2])
    run.assert_matches(hf.stock(2, **options))


@pytest.mark.slow
def test_random_draws_do_not_depend_on_failures(hf):
    options = {"noise": True, "arguments": {"train_sampling_strategy": "group_by_length"}}
    run = hf.train(2, faults=[fault(2, 0), fault(3, 0, "rejoin")], await_rejoin=3, **options)
    assert_rejoined(run, 0, [2, 1, 2])
    assert len(run.warnings("random numbers")) == 1
    run.assert_matches(hf.train(2, **options))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp16", "bf16"])
def test_16_bits(hf, kind):
    """Rounding differs from stock's, so the losses agree only to the type's precision. Overflows skip the schedule."""
    config = {kind: {"enabled": "auto"} | ({"initial_scale_power": 18, "hysteresis": 1} if kind == "fp16" else {})}
    options = {"config": config, "arguments": {kind: True, "logging_steps": 1, "learning_rate": 1e-3}}
    run, reference = hf.train(2, faults=[fault(2, 0)], **options), hf.stock(2, **options)
    ours, theirs = ([entry for entry in each.logged() if "loss" in entry] for each in (run, reference))
    assert [entry["learning_rate"] for entry in ours] == [entry["learning_rate"] for entry in theirs]
    assert (ours[1]["learning_rate"] == 0) == (kind == "fp16")
    precision = torch.finfo(torch.float16 if kind == "fp16" else torch.bfloat16).eps
    assert [entry["loss"] for entry in ours] == pytest.approx([entry["loss"] for entry in theirs], rel=precision)


def interrupted_copy(run, folder):
    """Its folder as it was after step 6."""
    shutil.copytree(run.folder / "out/checkpoint-6", folder / "out/checkpoint-6")
    return folder


@pytest.mark.slow
def test_checkpoints_resume_in_both_directions(hf, tmp_path):
    stock, ours = hf.stock(2), hf.train(2, faults=[fault(2, 0)])
    reference = hf.train(2, stock=True, resume=True, folder=interrupted_copy(stock, tmp_path / "reference"))
    reference.assert_model(stock.model())
    hf.train(2, resume=True, folder=interrupted_copy(stock, tmp_path / "in")).assert_matches(reference)
    hf.train(2, stock=True, resume=True, folder=interrupted_copy(ours, tmp_path / "back")).assert_matches(reference)

    longer = {"resume": True, "arguments": {"num_train_epochs": 3}}
    faults = [fault(7, 0), fault(8, 0, "rejoin")]
    run = hf.train(2, faults=faults, await_rejoin=8, folder=interrupted_copy(ours, tmp_path / "ours"), **longer)
    assert run.results[0]["incarnation"] == 2
    run.assert_matches(hf.train(2, stock=True, folder=interrupted_copy(stock, tmp_path / "longer"), **longer))


@pytest.mark.slow
@pytest.mark.parametrize("saved_by", ["trainer", "job"])
def test_a_rollback_takes_the_trainer_back(hf, tmp_path, saved_by):
    ours = {"parallel": {"expert_copies": 1}}
    if saved_by == "job":
        ours |= {"output": tmp_path, "checkpoint": {"every": 4}}
    run, reference = hf.train(2, ours=ours, faults=[fault(6, 0)], **SPREAD), hf.stock(2, **SPREAD)
    assert [event["step"] for event in run.events("rollback")] == [3 if saved_by == "trainer" else 4]
    run.assert_matches(reference, reference.model_of_ranks())


@pytest.mark.slow
def test_a_job_with_an_output_goes_on_where_it_ended(hf, tmp_path):
    options = {"ours": {"output": tmp_path / "job"}, "folder": tmp_path}
    hf.train(2, subclass="fails", status="error", **options)
    run = hf.train(2, **options)
    assert [event["step"] for event in run.events("resume")] == [4]
    run.assert_matches(hf.stock(2))


@pytest.mark.slow
@pytest.mark.parametrize(("subclass", "words"), [("gather", "calls a collective"), ("loader", "get_train_dataloader")])
def test_what_cannot_be_shared_out_is_refused(hf, subclass, words):
    run = hf.train(2, subclass=subclass, status="refused")
    assert words in run.outcome.message and not run.events("step")


@pytest.mark.slow
def test_the_example(hf, tmp_path):
    run = hf.script(ROOT / "scripts/train_huggingface_moe.py", 2, "--steps", 8, "--output", tmp_path)
    assert len(run.events("fault")) == 2 and run.sizes()[:2] == [2, 1]
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.num_local_experts == 8
