"""The cost model, against closed forms, torch's FLOP counter and a pipeline played out event by event."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from moe.cli import main
from moe.cli.study import read_study
from moe.placement.estimate import place_experts
from nonuniform.config.loader import read_config
from nonuniform.partition.hardware import PRESETS
from nonuniform.partition.layout import Layout
from nonuniform.partition.shares import Loans, Shares
from nonuniform.partition.splits import apportion
from nonuniform.partition.timing import pass_runs
from nonuniform.simulator.cost import CostModel
from nonuniform.simulator.planned import plan_step

CONFIGS = Path(__file__).parents[2] / "configs" / "simulate"
PAPER = CONFIGS / "ntp_paper.yaml"
SMALL = [
    "model={hidden_size: 1024, num_hidden_layers: 8, num_attention_heads: 8, vocab_size: 512}",
    "model.intermediate_size=4096",
    "data.seq_len=1024",
    "train.global_batch=64",
    "cluster={gpus: 8, efficiency: 1}",
]
MOE = ["model.num_experts=8", "model.moe_intermediate_size=512"]


def model(*overrides, config=None):
    study, _ = read_study(read_config(config, [*([] if config else SMALL), *overrides]))
    return CostModel(study, study.cluster.resolve(), place_experts)


def test_data_parallelism_on_h100_is_compute_bound_from_about_2500_tokens_per_gpu():
    def exposed(tokens, sharding="{}"):
        return model(
            "model={hidden_size: 8192, num_hidden_layers: 8, num_attention_heads: 64, vocab_size: 512}",
            "model.intermediate_size=32768",
            "data.seq_len=25",
            f"train={{global_batch: {1024 * tokens // 25}, micro_batch: 1000, gradient_bytes: 2}}",
            "cluster.gpus=1024",
            f"parallel={sharding}",
        ).healthy.data

    # 990e12 / 400e9 = 2,475, less the 295 tokens' worth of time in which the weights are read.
    assert exposed(2500) == 0 == exposed(2200)
    assert exposed(1000) > exposed(2100) > 0
    # FSDP's sends and receives have only a GPU's own link: 990e12 / 50e9 = 19,800.
    one_copy = "{fsdp: true, state_copies: 1}"
    assert exposed(20000, one_copy) == 0 < exposed(19000, one_copy)


def test_collectives_by_tier():
    h100, size = PRESETS["h100"], 1e12
    assert h100.seconds("all_gather", size, 8) == pytest.approx(size * 7 / 8 / 450e9, rel=1e-4)
    assert h100.seconds("all_reduce", size, 256) == pytest.approx(2 * size * 31 / 32 / 400e9, rel=1e-4)
    assert h100.seconds("all_reduce", size, 32, stride=8) == pytest.approx(2 * size * 31 / 32 / 50e9, rel=1e-4)
    assert h100.seconds("all_to_all", size, 16) == pytest.approx(size / 2 / 50e9, rel=1e-4)
    assert h100.seconds("all_reduce", size, 1) == 0


@pytest.mark.parametrize("experts", [[], MOE], ids=["dense", "moe"])
def test_parameters_and_flops_are_those_of_a_real_model(experts):
    small = ["model.hidden_size=128", "model.num_hidden_layers=2", "model.num_key_value_heads=2"]
    cost = model(*small, *experts, "data.seq_len=32", "train.global_batch=1", "cluster.gpus=1")
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 512, "intermediate_size": 512 if experts else 4096}
    family = transformers.MixtralConfig if experts else transformers.LlamaConfig
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    real = transformers.AutoModelForCausalLM.from_config(family(**sizes), **eager)
    assert cost.study.model.parameters == real.num_parameters()

    with FlopCounterMode(display=False) as counter:
        real(torch.randint(512, (1, 32))).logits.sum().backward()
    masked = 2 * 3 * 2 * 32 * 32 * 128  # Eager attention also computes the half that a causal kernel skips.
    counted = cost.replica[1].compute + cost.group[1].compute
    assert counted * cost.hardware.flops == pytest.approx(counter.get_total_flops() - masked, rel=0.01)


def test_the_shipped_models_have_their_sizes():
    sizes = {path.stem: model(config=path).study.model.parameters / 1e9 for path in CONFIGS.glob("*.yaml")}
    assert sizes["deepseek_v3_nvl72"] == pytest.approx(671, abs=1)
    assert sizes["month_100k"] == pytest.approx(405, abs=1)


def test_a_damaged_replica_waits_for_its_widest_shards():
    cost = model(config=PAPER)
    attention, mlp, vocabulary = 4 * 20480 + 16384, 8 * 20480, 131072 / 100  # Per layer and hidden value.
    expected = (attention * 5 / 4 + mlp * 21 / 20 + vocabulary * 34 / 32) / (attention + mlp + vocabulary)
    assert cost.replica[31].compute / cost.replica[32].compute == pytest.approx(expected)


def test_adopted_query_heads_bring_their_key_heads():
    attention = model("model.num_key_value_heads=4").study.model.parts[0]
    per_head = 2 * 1024 * 128
    assert sorted(attention.spread(4, 3)[0] / per_head) == [2 + 1, 3 + 2, 3 + 2]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 30), min_size=3, max_size=3), min_size=1, max_size=4), st.integers(1, 7))
def test_passes_are_cut_as_the_trainer_cuts_them(batch, micro_batch):
    runs = list(pass_runs(Shares.plain(Layout.build(3 * len(batch), 1, 3), np.ravel(batch), micro_batch)))
    for team, shares in enumerate(batch):
        passes = -(-max(shares) // micro_batch)
        expected = np.array([apportion(share, np.ones(passes)) for share in shares]).T.tolist()
        assert [sizes[team].tolist() for repeats, sizes in runs for _ in range(repeats[team])] == expected


def test_a_pipeline_with_a_slow_stage_takes_what_playing_it_out_does():
    cost = model("parallel={tp: 2, pp: 4}", "train.global_batch=6")
    live, one = np.array([[[2], [1], [2], [2]]]), np.array([[1]])

    def stage_seconds(ranks):
        step = cost.step(np.full((1, 4, 1), ranks), one)
        return (step.total - step.optimizer) / 4

    done = [0.0] * 5  # When the last micro-batch left each stage.
    for _ in range(6):
        for stage, ranks in enumerate(live.ravel(), 1):
            done[stage] = max(done[stage], done[stage - 1]) + stage_seconds(ranks)
    step = cost.step(live, 6 * one)
    assert step.total - step.optimizer == pytest.approx(done[-1])


def test_tensor_and_expert_traffic_are_the_bytes_sent():
    slow = ["cluster.inside_gb_per_second=0.001", "parallel={tp: 4, ep: 8}", "train.global_batch=2"]
    step, sequence = model(*MOE, *slow).healthy, 1024 * 1024 * 2
    # Attention in each layer and the vocabulary: a gather and a reduce-scatter, forward and backward.
    assert step.tensor == pytest.approx((8 + 1) * 4 * sequence * 3 / 4 / 1e6, rel=1e-3)
    # A rank has a quarter of a sequence; two choices go out and come back, forward and backward.
    assert step.expert == pytest.approx(8 * 4 * 2 * sequence / 4 * 7 / 8 / 1e6, rel=1e-3)


def test_memory_follows_sharding_and_survivors_that_do_not_fit_are_parked():
    def per_parameter(*overrides):
        cost = model("data.seq_len=1", *overrides)
        return cost.healthy_memory / cost.study.model.parameters

    assert per_parameter() == pytest.approx(2 + 4 + 12, rel=0.01)
    assert per_parameter("parallel.tp=4") == pytest.approx(18 / 4, rel=0.01)
    assert per_parameter("parallel.shard_optimizer=true") == pytest.approx(6 + 12 * 2 / 8, rel=0.01)
    cost = model("data.seq_len=1", "parallel.tp=4", "cluster.memory_gb=1")  # 2.4 GB in all.
    assert cost.within_memory(np.array([[[3]], [[2]]])).ravel().tolist() == [3, 0]


def test_sharded_state_has_two_copies_unless_one_is_asked_for():
    def per_parameter(layout):
        cost = model("data.seq_len=1", "model.num_hidden_layers=200", f"parallel={layout}")
        return cost.healthy_memory / cost.study.model.parameters

    assert per_parameter("{fsdp: true}") == pytest.approx(18 * 2 / 8, rel=0.03)
    assert per_parameter("{fsdp: true, state_copies: 1}") == pytest.approx(18 / 8, rel=0.03)
    assert per_parameter("{fsdp: gradients}") == pytest.approx(2 + 16 * 2 / 8, rel=0.03)
    assert per_parameter("{shard_optimizer: true, state_copies: 1}") == pytest.approx(6 + 12 / 8, rel=0.01)


def test_a_tp_group_whose_parts_all_have_degree_one_is_that_many_replicas():
    degrees = "degrees: {attention: 1, mlp: 1, vocabulary: 1}"
    narrow = model(*MOE, f"parallel={{tp: 8, {degrees}}}", "train.micro_batch=8", "cluster.gpus=16")
    plain = model(*MOE, "parallel={tp: 1, ep: 8}", "cluster.gpus=16")
    assert narrow.healthy[:3] == pytest.approx(plain.healthy[:3]) and narrow.healthy.tensor == 0
    assert narrow.healthy_memory == pytest.approx(plain.healthy_memory)


def test_a_loan_is_charged_its_second_read_and_its_bytes():
    def step(share, *overrides):
        cost, one = model("parallel.tp=4", "train.global_batch=2", "cluster.domain=4", *overrides), np.ones(2, int)
        loans = Loans(np.array([0]), np.array([1]), np.array([share]))
        return cost.healthy, cost.planned_step(cost.whole, Shares(one, one, np.zeros(2, bool), dense=loans))

    healthy, lending = step(
        1e-9, "parallel.overlap=true", "cluster={gpus: 8, domain: 4, tflops: 10, across_gb_per_second: 1e6}"
    )
    assert lending.total - healthy.total == pytest.approx(3 * 8 * 3 * 1024 * 4096 / 4 * 2 / 3.35e12, rel=1e-3)
    # In each of 8 layers, a tenth of each of 4 ranks' tokens crosses four times.
    assert step(0.1, "cluster.across_gb_per_second=0.001")[1].lending == pytest.approx(
        8 * 4 * 0.1 * 1024 * 1024 * 2 / 4 / 1e6, rel=0.01
    )


def test_shared_heads_even_out_the_work_and_cost_memory():
    cost = model("parallel.tp=4", "model.num_attention_heads=4")
    healthy, whole, shared = cost.replica[4], cost.replica[3], cost.sharing[3]
    assert (whole.attention / healthy.attention, shared.attention / healthy.attention) == pytest.approx((2, 4 / 3))
    head = 8 * 4 * 1024 * 256
    assert shared.parameters - whole.parameters == pytest.approx((2 - 4 / 3) * head) and shared.traffic > whole.traffic
    assert model("parallel={tp: 4, lend_tokens: false}", "model.num_attention_heads=4").sharing[3] == whole


def test_a_lost_stage_is_taken_over_if_it_fits_and_otherwise_its_replica_is_parked():
    layout, live = ["parallel={tp: 1, pp: 4}", "train.global_batch=200"], np.array([[1, 0, 1, 1], [1] * 4])[..., None]
    cost = model(*layout)
    assert np.array_equal(cost.unparked(live), live)
    assert plan_step(cost, live).shares.batch.tolist() == pytest.approx([200 / 3, 400 / 3], abs=1)
    tight = model(*layout, f"cluster.memory_gb={1.5 * cost.healthy_memory / 1e9}")
    assert tight.unparked(live).ravel().tolist() == [0] * 4 + [1] * 4


def ranking(capsys, *words):
    assert main(["plan", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_plan_ranks_layouts_by_the_tokens_that_they_keep(capsys):
    layouts = ranking(capsys, PAPER)["layouts"]
    kept = [layout["tokens_per_second"] * layout["goodput"] for layout in layouts]
    assert len(kept) > 5 and kept == sorted(kept, reverse=True)
    for layout in layouts:
        degrees = layout["parallel"]
        assert degrees["dp"] * degrees["pp"] * degrees["tp"] == 32768 and layout["memory"] <= 192e9
        assert not degrees["overlap"] and not layout["beyond_trainer"]


def test_the_best_degree_differs_by_part(capsys):
    sizes = ["model.num_attention_heads=2", "model.intermediate_size=65536", "data.seq_len=2048"]
    table = ranking(capsys, *SMALL, *sizes, "cluster.gpus=64", "train.micro_batch=8")["seconds_by_degree"]
    best = {part: min(seconds, key=seconds.get) for part, seconds in table.items()}
    assert int(best["attention"]) <= 2 < int(best["dense MLP"])  # Beyond two, ranks would have no head.


def test_plan_ranks_a_training_config_too(capsys):
    layouts = ranking(capsys, "--rank", "parallel.dp=4", "train.elastic_batch=true")["layouts"]
    assert {"dp": 4, "tp": 4}.items() <= layouts[-1]["parallel"].items()
    assert main(["plan", "cluster.gpus=16", "cluster.hardware=b200"]) == 0
    assert "16 x B200" in capsys.readouterr().out


@pytest.mark.parametrize(
    "words, named",
    [
        ([PAPER, "cluster.gpus=256", "cluster.memory_gb=1"], "no layout fits"),
        ([PAPER, "cluster.hardwear=h100"], "did you mean 'hardware'"),
        (["--rank", "train.step=3"], "did you mean 'steps'"),
        (["cluster.hardware=a100"], "gb200_nvl72"),
        ([PAPER, "--failed", "3"], "--failed"),
    ],
)
def test_bad_rankings_are_refused(capsys, words, named):
    assert main(["plan", *map(str, words)]) == 2
    assert named in capsys.readouterr().err
