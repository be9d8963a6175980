"""Fixed layouts, however uneven, take the step that one process takes."""

import json

import pytest
import torch
from harness import distance, fault, slow, train
from reference import Reference

from moe.data import Samples
from moe.layers import dispatcher
from moe.training.recipe import native

LAYOUTS = {
    "one process": ["parallel.dp=1", "parallel.tp=1"],
    "7 experts on 2 ranks": ["parallel.dp=1", "parallel.tp=2"],
    "7 experts on 3 ranks": ["parallel.dp=1", "parallel.tp=3"],
    "data parallel, unequal pass counts": ["parallel.dp=3", "parallel.tp=1", "train.micro_batch=1"],
    "an expert group of two replicas": ["parallel.ep=4", "train.micro_batch=1"],
    "one copy of each expert": ["parallel.ep=4", "parallel.expert_copies=1"],
    "more ranks than heads": ["parallel.dp=1", "parallel.tp=5"],
    "a replica without samples": ["train.global_batch=1"],
    "an idle replica in the expert group": ["train.global_batch=1", "parallel.ep=4"],
    "a rank without tokens": ["train.global_batch=1", "data.seq_len=2", "parallel.dp=1", "parallel.tp=3"],
    "a rank without experts": ["model.num_experts=2", "parallel.dp=1", "parallel.tp=3", "parallel.spare_experts=0"],
    "16 heads on 3 ranks": ["model.num_attention_heads=16", "parallel.dp=1", "parallel.tp=3"],
    "30 experts on 8 ranks": ["model.num_experts=30", "parallel.tp=4", "parallel.ep=8", "train.steps=3"],
    "small buckets": ["parallel.bucket_mb=0.001"],
    "sharded optimizer": ["parallel.dp=3", "parallel.shard_optimizer=true"],
    "shared expert, tied and padded": [
        "model.shared_expert_intermediate_size=5",
        "model.tie_word_embeddings=true",
        "model.pad_token_id=32",
    ],
    "recomputation": ["train.recompute=true", "model.tie_word_embeddings=true", "train.steps=10"],
    "recomputed attention": ["train.recompute=attention", "train.steps=3"],
    "recomputed experts": ["train.recompute=mlp", "train.steps=3"],
    "no clipping, constant rate": ["train.grad_clip=null", "train.schedule=constant", "data.shuffle=false"],
    "dense only": ["model.mlp_only_layers=[0, 1]"],
}


@pytest.mark.parametrize("layout", [*list(LAYOUTS)[::2], *slow(*list(LAYOUTS)[1::2])])
def test_layout_equals_one_process(fork_server, tmp_path, layout):
    train(fork_server, tmp_path, *LAYOUTS[layout]).assert_exact()


@pytest.mark.parametrize("family", ["olmoe", *slow("mixtral", "qwen3_moe")])
def test_fewer_key_heads_than_ranks_through_a_loss(fork_server, tmp_path, family):
    sizes = [f"model.model_type={family}", "model.num_attention_heads=8", "model.clip_qkv=1.5", "parallel.tp=4"]
    run = train(fork_server, tmp_path, *sizes, "train.steps=4", faults=[fault(3, 1)])
    assert run.degrees() == [[4, 4], [3, 4]]
    run.assert_exact()


def test_a_vocabulary_of_101(fork_server, tmp_path):
    (data := tmp_path / "text.txt").write_text("a bad cab; a DEAD DAD, 0123456789. " * 20)
    run = train(
        fork_server, tmp_path / "run", f"data.path={data}", "model.vocab_size=101", "parallel.dp=1", "parallel.tp=3"
    )
    assert sorted(run.events("layout")[0]["shards"]["embedding.rows"].values()) == [33, 34, 34]
    run.assert_exact()


def only_expert_zero(setup):
    recipe = native(setup)
    recipe.model.layers[1].mlp.router.bias[0] = 10
    return recipe


def test_idle_experts_still_decay(fork_server, tmp_path):
    layout = ["parallel.dp=1", "parallel.tp=3", "model.num_experts=2", "model.num_experts_per_tok=1"]
    batch = ["train.global_batch=1", "data.seq_len=2", "train.steps=10", "parallel.spare_experts=0"]
    run = train(fork_server, tmp_path, *layout, *batch, recipe="test_exact:only_expert_zero")
    assert run.events("load")[0]["tokens"] == [[2, 0]]
    assert sorted(run.events("layout")[0]["shards"]["layers.1.mlp.experts"].values()) == [0, 1, 1]
    run.assert_exact()


@pytest.mark.parametrize("tp", [1, 3, 4])
@pytest.mark.slow
def test_the_balance_loss_is_as_strong_at_any_degree(fork_server, tmp_path, tp):
    # With one expert a token and normalised weights, only the balance loss reaches the router.
    alone = ["model.num_experts_per_tok=1", "model.norm_topk_prob=true", "router.z_loss_coef=0"]
    run = train(
        fork_server, tmp_path, *alone, "router.aux_loss_coef=1", "parallel.dp=1", f"parallel.tp={tp}", "train.steps=1"
    )
    assert run.assert_exact().state("layers.1.mlp.router.weight", "exp_avg").norm() > 1e-4


def test_validation_is_exact_and_leaves_training_alone(fork_server, tmp_path):
    run = train(fork_server, tmp_path, "validation={every: 4, samples: 9}", "train.steps=10", faults=[fault(5, 0)])
    reference = run.assert_exact()
    assert [event["step"] for event in run.events("validation")] == [4, 8, 10]
    held_out = Samples(run.setup.validation, 10, shuffle=False, seed=0).batch(range(9))
    assert run.events("validation")[-1]["loss"] == pytest.approx(
        reference.losses(torch.tensor(held_out))[0].item(), rel=1e-9
    )


@pytest.mark.slow
def test_bfloat16_keeps_float32_state_and_follows_the_reference(fork_server, tmp_path):
    run = train(
        fork_server,
        tmp_path,
        "train.dtype=bfloat16",
        "train.lr=1e-4",
        "train.steps=30",
        faults=[fault(3, 1), fault(4, 1, "rejoin")],
    )
    assert run.degrees() == [[2, 2], [1, 2], [2, 2]]
    reference, saved = Reference(run.setup), run.checkpoint()
    for event in run.events("step"):
        reference.step(7)
        assert event["loss"] == pytest.approx(reference.steps[-1]["loss"], rel=0.01)
    # Steps this small would vanish in a bfloat16 weight of 1.
    moved, right = saved.units("norm.weight") - 1, reference.state("norm.weight", "weight") - 1
    assert moved.dtype == torch.float32 and distance(moved, right) < 0.2
    bias = saved.units("layers.1.mlp.router.bias")
    assert bias.dtype == torch.float32 and not torch.equal(bias, bias.bfloat16().float())
    assert torch.allclose(bias / 0.01, (bias / 0.01).round(), atol=1e-5)


def within(inner, outer):
    return outer["ts"] <= inner["ts"] <= outer["ts"] + outer["dur"]


def in_halves(setup):
    dispatcher.ROWS_FOR_HALVES = 0
    return native(setup)


def test_tokens_that_travel_in_halves_through_a_loss(fork_server, tmp_path):
    options = ["parallel.ep=4", "model.mlp_only_layers=[]", "train.recompute=mlp", "train.steps=4"]
    run = train(fork_server, tmp_path, *options, faults=[fault(3, 1, phase="backward")], recipe="test_exact:in_halves")
    assert run.degrees() == [[2, 2], [1, 2]]
    run.assert_exact()


def test_a_trace_shows_what_overlaps(fork_server, tmp_path):
    options = ["profile={first_step: 4, steps: 1, ranks: [2]}", "parallel.bucket_mb=0.001", "train.micro_batch=7"]
    options += ["model.mlp_only_layers=[]"]
    train(fork_server, tmp_path, *options, faults=[fault(1, 0)], recipe="test_exact:in_halves")
    assert [path.name for path in (tmp_path / "traces").iterdir()] == ["rank-2.json"]
    spans = json.loads((tmp_path / "traces/rank-2.json").read_text())["traceEvents"]
    backward = [span for span in spans if span["name"].startswith("autograd::engine")]
    # Buckets start from the hooks of backward, on its thread.
    hooks = [span for span in backward if "AccumulateGrad" in span["name"]]
    sends = [span for span in spans if span["name"] == "nonuniform.send"]
    buckets = [span for span in sends if any(within(span, hook) for hook in hooks)]
    assert len(buckets) > 10 and {span["tid"] for span in sends} == {backward[0]["tid"]}

    # A transfer starts at "(" and is awaited at ")". "p" is a product, and "w" one for a weight's gradient.
    letters = {"nonuniform.send": "(", "nonuniform.communication": ")", "_Product": "p", "_ProductBackward": "p"}
    weights = [span for span in spans if span["name"] == "_ToWeightBackward"]
    late = [span for span in weights if any(within(each, span) for each in spans if each["name"] == "aten::addmm_")]
    order = "".join(
        "w" if span in late else letters.get(span["name"], "")
        for span in sorted(spans, key=lambda span: span.get("ts", 0))
        if span.get("tid") == backward[0]["tid"] and not any(within(span, hook) for hook in hooks)
    )
    hidden = [letter for at, letter in enumerate(order) if order.count("(", 0, at) > order.count(")", 0, at)]
    # Two layers, two halves and two weights. Each product of the experts has a transfer in flight, in both directions.
    assert hidden.count("w") == order.count("w") == 8 and hidden.count("p") == 16
