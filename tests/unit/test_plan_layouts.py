"""`nonuniform plan` for pipelines, FSDP, narrower degrees and loans."""

import json
from pathlib import Path

import pytest
import torch

from moe.cli import main
from moe.cli.display import summarise_layout
from moe.training.config import Config
from moe.training.footprint import Footprint
from moe.training.prepare import planned_config
from moe.training.recipe import language_model
from nonuniform import AdamW, Batching, Job
from nonuniform.config.loader import load_config

QWEN = Path(__file__).parents[2] / "configs/qwen3_30b_a3b.yaml"
SIZES = [
    "model={hidden_size: 128, num_hidden_layers: 4, num_attention_heads: 4, num_key_value_heads: 2, num_experts: 8}",
    "model.moe_intermediate_size=96",
    "model.intermediate_size=320",
    "data.seq_len=64",
    "train.dtype=float32",
]


def plan(capsys, *words):
    assert main(["plan", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("failed", ["", "1"])
def test_a_pipeline_of_single_ranks_in_one_replica(capsys, failed):
    layout = plan(capsys, "parallel={dp: 1, pp: 2, tp: 1}", f"--failed={failed}")
    assert [stage["ranks"] for stage in layout["stages"][0]] == [[0], [] if failed else [1]]
    assert summarise_layout(layout).startswith("1 ranks [0]>[]," if failed else "2 ranks [0]>[1],")


def test_one_layout_names_the_key_that_asks_for_a_ranking(capsys):
    assert main(["plan", str(QWEN), "cluster.gpus=64", "--one"]) == 2
    assert "or remove cluster.gpus" in capsys.readouterr().err


@pytest.mark.parametrize(("key", "word"), [("fsdp", "gradients"), ("lend_tokens", "auto")])
def test_a_key_that_is_a_boolean_or_a_word_lists_its_values_in_one_line(capsys, key, word):
    assert main(["plan", f"parallel.{key}=zero3"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"parallel.{key}: Input should be true, false or '{word}', not 'zero3'" in line


def test_each_ranked_layout_is_one_that_the_trainer_takes(capsys):
    layouts = plan(capsys, QWEN, "cluster.gpus=64")["layouts"]
    assert len(layouts) >= 8 and any(each["parallel"]["pp"] > 1 or each["parallel"]["fsdp"] for each in layouts)
    for layout in layouts:
        parallel = load_config(Config, QWEN, layout["overrides"]).parallel
        assert parallel.world == 64
        assert (parallel.pp, parallel.fsdp) == (layout["parallel"]["pp"], layout["parallel"]["fsdp"])
        assert parallel.pp == 1 or parallel.ep == parallel.tp, "an EP group's ranks would not be neighbours"
        assert layout["memory"] <= 80e9
    # The planner's own placement lacks only the spare experts, which rebalancing adds.
    for layout in layouts[0], layouts[-1]:
        peak = max(plan(capsys, QWEN, "train.dtype=bfloat16", *layout["overrides"])["peak_memory"].values())
        assert 0.85 * layout["memory"] <= peak <= 1.01 * layout["memory"], layout["overrides"]


def test_the_ranking_prints_the_overrides_of_its_choice(capsys):
    first = plan(capsys, *SIZES, "cluster.gpus=8")["layouts"][0]
    assert main(["plan", *SIZES, "cluster.gpus=8"]) == 0
    assert " ".join(first["overrides"]) in capsys.readouterr().out


def test_a_lost_stage_is_taken_over_and_its_taker_needs_more_memory(capsys):
    layout = [*SIZES, "parallel={dp: 2, pp: 2, tp: 1}", "train.micro_batch=1", "data.seq_len=1024"]
    healthy, damaged = plan(capsys, *layout), plan(capsys, *layout, "--failed", "1")
    assert [[stage["layers"] for stage in stages] for stages in damaged["stages"]] == [
        [[0, 1, 2, 3], []],
        [[0, 1], [2, 3]],
    ]
    assert damaged["memory"]["0"] == healthy["memory"]["0"] + healthy["memory"]["1"] and not damaged["lost"]
    # Under 1F1B the first stage holds two passes' activations, and the last one.
    beyond = [healthy["peak_memory"][rank] - healthy["memory"][rank] for rank in "01"]
    assert beyond[0] > beyond[1] > 0


def test_fsdp_loses_nothing_with_one_rank_unless_it_has_one_copy(capsys):
    layout = [*SIZES, "parallel={dp: 4, tp: 1, fsdp: true}", "--failed", "1"]
    assert not plan(capsys, *layout)["lost"]
    assert plan(capsys, "parallel.state_copies=1", *layout[:-3], "parallel.fsdp=true", "--failed", "1")["lost"]


def test_plan_says_who_lends_to_whom_and_a_slow_link_ends_that(capsys):
    model = "model={model_type: llama, hidden_size: 8192, num_attention_heads: 64, intermediate_size: 28672}"
    layout = [model, "data.seq_len=8192", "parallel={dp: 2, tp: 8}", "train.global_batch=2", "--failed", "3"]
    assert main(["plan", *layout]) == 0
    assert "Replica 0 lends MLP tokens: " in capsys.readouterr().out
    assert plan(capsys, "cluster.across_gb_per_second=0.001", *layout)["lent"] == []


@pytest.mark.parametrize("recompute", ["false", "true"])
def test_plan_shows_the_stride_and_counts_a_helpers_borrowed_tokens(capsys, recompute):
    model = "model={model_type: llama, hidden_size: 4096, num_attention_heads: 64, intermediate_size: 28672}"
    layout = [model, "model.num_hidden_layers=8", "data.seq_len=16384", "parallel={dp: 4, tp: 8}"]
    layout += ["train.global_batch=4", "train.dtype=bfloat16", f"train.recompute={recompute}", "--failed", "3"]
    assert main(["plan", *layout]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "to each of replicas 1-3. That is a mean: with a stride of" in text
    assert "Passes in a step: 1. Sequences in the widest: 1." in text
    helping, alone = plan(capsys, *layout), plan(capsys, "cluster.across_gb_per_second=0.001", *layout)
    (loan,) = helping["lent"]
    # A token keeps its input, and an eighth of two products' outputs. Backward adds the same, and a third output.
    kept, passing = 4096 + 2 * 28672 / 8, 4096 + 3 * 28672 / 8
    values = (kept + passing) * loan["stride"] if recompute == "true" else 8 * kept + passing
    more = helping["peak_memory"]["8"] - alone["peak_memory"]["8"]
    assert more == pytest.approx(loan["helpers"]["1"] * 16384 * values * 2, rel=0.01)


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["model.mlp_only_layers=[0, 1, 2, 3]", "model.vocab_size=4096"],
        ["model.model_type=qwen2_moe", "model.shared_expert_intermediate_size=256"],
        ["train.recompute=true"],
        ["train.recompute=mlp"],
    ],
)
def test_the_activations_are_those_that_autograd_saves(options):
    config = planned_config(load_config(Config, None, [*SIZES, "parallel={dp: 1, tp: 1}", *options]))
    model, saved = language_model(config, copies=1), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    job = Job(model, AdamW(), Batching(4, 4))
    for step in job.steps(1):
        with step:
            for batch in step.micro_batches():
                with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                    losses = model(torch.randint(256, (4, 65)), batch)
                step.backward(losses.sum(), len(losses))
    for _, tensor in job.state.tensors():
        saved.pop(tensor.parameter.untyped_storage().data_ptr(), None)
    job.close()
    with torch.device("meta"):
        footprint = Footprint(config.model, 64, language_model(config, copies=1))
    assert footprint.kept(config.parallel, config.train.recompute, 4) == pytest.approx(sum(saved.values()), rel=0.1)
