"""Damaged and slow groups lend tokens. Whoever fails meanwhile, the run equals one process's."""

import os

import harness
import numpy as np
import pytest
import torch
from chats import save_tokenizer, word, write_rows
from forced_loans import forced, lending_layers, lent, work
from harness import distance, fault, slow, train
from packed_reference import PackedReference

from moe.data.samples import Samples

FORCED = "forced_loans:forced"
# With a bucket for each weight, many are launched between the loans' exchanges.
SMALL_BUCKETS = "parallel.bucket_mb=1e-6"
MODELS = {
    "moe": ["model.num_hidden_layers=3", "model.model_type=qwen2_moe", "model.shared_expert_intermediate_size=6"],
    "dense": ["model.mlp_only_layers=[0, 1]"],
}


def lend(fork_server, tmp_path, *overrides, faults, recipe=FORCED):
    run = train(fork_server, tmp_path, *overrides, SMALL_BUCKETS, faults=faults, recipe=recipe)
    assert not run.events("rollback") and not run.events("warning")
    assert sorted(event["rank"] for event in run.events("failure")) == sorted(
        each["rank"] for each in faults if each["action"] == "kill"
    )
    run.assert_exact()
    return run


@pytest.mark.parametrize("model", MODELS)
def test_loans_begin_with_a_failure_and_end_with_a_rejoin(fork_server, tmp_path, model):
    faults = [fault(2, 0), fault(5, 0, "rejoin")]
    run = lend(fork_server, tmp_path, *MODELS[model], "train.steps=9", faults=faults)
    assert run.degrees() == [[2, 2], [1, 2], [2, 2]]
    assert not lent(run, 1) and not lent(run, 9)
    assert lent(run, 4, "replica") == {(1, 2), (1, 3)}
    assert lent(run, 4, "group") == ({(1, 2), (1, 3)} if model == "moe" else set())
    assert lending_layers(run, 3) == ({0, 2} if model == "moe" else {1})
    assert lending_layers(run, 4) == ({0, 1, 2} if model == "moe" else {0, 1})
    # Work is counted where it is done. The sum is the same, though the helper has more than its samples' share.
    healthy, lending = work(run, 1), work(run, 4)
    (samples,) = {layout["batch"][1] for layout in run.events("layout") if layout["tp"][0] == [1]}
    assert lending.sum() == healthy.sum() and lending[2:].sum() > healthy.sum() * samples / 7 * 1.01


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_lenders_and_helpers_die_in_every_phase(fork_server, tmp_path, model):
    phases = ["forward", "backward", "sync", "commit", *["dispatch"] * (model == "moe")]
    faults, starts = [fault(1, 0)], range(3, 3 + 7 * len(phases), 7)  # A rejoin takes a few steps.
    for step, phase in zip(starts, phases, strict=True):
        faults += [fault(step, 1, phase=phase), fault(step + 2, 4, phase=phase)]
        faults += [fault(step + 3, rank, "rejoin") for rank in (1, 4)]
    options = [
        "parallel.tp=3",
        f"train.steps={starts[-1] + 3}",
        "migration.overlap=false",
    ]
    run = lend(fork_server, tmp_path, *MODELS[model], *options, faults=faults[:-2])
    for step in starts:
        assert 1 in {lender for lender, _ in lent(run, step - 1)}
        assert (2, 4) in lent(run, step + 1)


@pytest.mark.parametrize("recompute", ["true", *slow("mlp")])
def test_two_lenders_share_a_helper_with_recomputation_empty_passes_and_validation(fork_server, tmp_path, recompute):
    options = ["parallel.dp=3", "train.steps=4", "train.global_batch=5", "train.micro_batch=1"]
    options += [f"train.recompute={recompute}"]
    options += ["validation={every: 4, samples: 4}", "data.seq_len=3"]
    run = lend(fork_server, tmp_path, *MODELS["moe"], *options, faults=[fault(1, 0), fault(2, 2, phase="backward")])
    for training in (True, False):
        assert {lender for lender, _ in lent(run, 4, "group", training)} == {1, 3}
    held_out = Samples(run.setup.validation, 3, shuffle=False, seed=0).batch(range(4))
    right = run.assert_exact().losses(torch.tensor(held_out))[0].item()
    assert run.events("validation")[-1]["loss"] == pytest.approx(right, rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "{dp: 4, tp: 2, ep: 4}",
        "{dp: 4, tp: 1, ep: 2, shard_optimizer: true}",
        "{dp: 2, tp: 4, degrees: {attention: 2, mlp: 2, vocabulary: 1}}",
        "{dp: 2, tp: 2, pp: 2}",
        "{dp: 3, tp: 2, fsdp: true}",
    ],
)
def test_loans_in_other_layouts(fork_server, tmp_path, layout):
    options = [f"parallel={layout}", "train.steps=4", "train.micro_batch=2", "resilience.verify_every=4"]
    run = lend(fork_server, tmp_path, *MODELS["moe"], *options, faults=[fault(2, 1, phase="backward")])
    assert lent(run, 3, "group") and (lent(run, 3, "replica") or "tp: 1" in layout)


@pytest.mark.slow
@pytest.mark.parametrize("tp", [1, 2])
def test_a_slow_rank_lends_tokens_among_which_is_padding(fork_server, tmp_path, monkeypatch, tp):
    monkeypatch.setattr(harness, "reference_for", PackedReference)
    random = np.random.default_rng(0)
    save_tokenizer(tmp_path / "tokenizer")
    rows = [{"prompt": word(random, 12), "completion": word(random, 6)} for _ in range(200)]
    data = (
        f"data={{seq_len: 24, tokenizer: {tmp_path / 'tokenizer'}, path: {write_rows(tmp_path / 'rows.jsonl', rows)}}}"
    )
    options = [data, "data.packing=documents", f"parallel.tp={tp}", "train.steps=14", "resilience.straggler_steps=3"]
    run = lend(fork_server, tmp_path / "run", *options, faults=[fault(2, 0, "slow", factor=2.5)])
    assert 0 in {lender for lender, _ in lent(run, scope="group")}


def only_mlps(setup):
    """The first MLP's input then needs no gradient, though its helpers need that of its output."""
    recipe = forced(setup)
    for name, parameter in recipe.model.named_parameters():
        parameter.requires_grad_(".columns." in name or ".experts." in name)
    return recipe


@pytest.mark.slow
@pytest.mark.parametrize("dense_layers", ["[0]", "[1]"])
def test_loans_where_only_the_mlps_are_trained(fork_server, tmp_path, dense_layers):
    options = [SMALL_BUCKETS, f"model.mlp_only_layers={dense_layers}", "train.steps=4"]
    recipe = f"{__name__}:only_mlps"
    run = train(fork_server, tmp_path / "lent", *options, faults=[fault(2, 0)], recipe=recipe)
    alone = train(fork_server, tmp_path / "alone", *options, "parallel={dp: 1, tp: 1}", recipe=recipe)
    assert lent(run, 4, "replica") and lent(run, 4, "group") and not run.events("warning")
    for key in ("loss", "grad_norm"):
        ours, theirs = (
            torch.tensor([event[key] for event in each.events("step")], dtype=float) for each in (run, alone)
        )
        assert distance(ours, theirs) <= harness.EXACT


def uneven_use(setup):
    """Only the first replica uses the last norm's weight, so the other fills its buckets after all exchanges."""
    recipe = forced(setup)
    if int(os.environ["RANK"]) >= 2:
        recipe.model.norm.forward = lambda hidden: hidden
    return recipe


@pytest.mark.slow
def test_a_helper_that_uses_other_weights_ends_the_overlap_and_does_not_hang(fork_server, tmp_path):
    options = [SMALL_BUCKETS, "train.steps=4"]
    run = train(fork_server, tmp_path, *options, faults=[fault(1, 0)], recipe=f"{__name__}:uneven_use")
    (warning,) = run.events("warning")
    assert "summed only after backward" in warning["message"] and lent(run, 4)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_the_planner_lends_where_no_sequence_can_move(fork_server, tmp_path, model):
    options = ["parallel.tp=4", "parallel.lend_tokens=true", "train.global_batch=2", "train.steps=4", "data.seq_len=40"]
    run = lend(fork_server, tmp_path, *MODELS[model], *options, faults=[fault(2, 3)], recipe="forced_loans:watched")
    assert not lent(run, 1) and {lender for lender, _ in lent(run, 4)} == {0, 1, 2}


@pytest.mark.parametrize("fsdp", ["false", *slow("true")])
def test_a_small_loan_is_made_in_few_layers(fork_server, tmp_path, fsdp):
    options = [f"parallel.fsdp={fsdp}", "parallel.tp=3", "cluster={hardware: cpu, tflops: 1e-4}", "data.seq_len=40"]
    options += ["train.global_batch=2", "train.steps=4", "train.recompute=true"]
    options += ["model.num_hidden_layers=4", "model.mlp_only_layers=[]", "model.moe_intermediate_size=96"]
    run = lend(fork_server, tmp_path, *options, faults=[fault(2, 2, phase="backward")], recipe="forced_loans:watched")
    assert run.events("layout")[-1]["lent"][0]["stride"] == 2 and lending_layers(run, 4) == {1, 3}
