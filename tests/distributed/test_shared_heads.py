"""Heads that several ranks compute with, each for some of the tokens, against one float64 process."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from harness import EXACT, distance, fault, of_kind, run_ranks, slow, train
from torch import nn
from torch.utils.checkpoint import checkpoint

from nonuniform import AdamW, Batching, Job
from nonuniform.layers import Attention, LatentAttention, YarnScaling

HIDDEN, SEQ_LEN, STEPS, BATCH = 11, 13, 4, 5
HEADS = "layers.0.attention.heads"


class AtRandom(NamedTuple):
    """A policy that gives each head to any set of a group's ranks, as may happen while units move."""

    seed: int

    def __call__(self, request):
        rng, placement = np.random.default_rng([self.seed, int(request.speeds.sum())]), np.zeros_like(request.previous)
        for ranks in request.groups.ranks:
            working = ranks[request.speeds[ranks] > 0]
            for row in placement:
                row[rng.choice(working, rng.integers(len(working)) + 1, replace=False)] = True
        return placement


def layers():
    common = {"dtype": torch.float64, "init_std": 0.3, "rope_scaling": YarnScaling(4.0, 40, mscale=0.7)}
    options = {"qkv_bias": True, "output_bias": True, "sinks": True, "softmax_scale": 0.3, **common}
    latent = {"kv_rank": 5, "plain_dim": 3, "rotary_dim": 4, "value_dim": 5, "bias": True, **common}
    own_norms = Attention(HIDDEN, 4, 2, 6, qk_norm="head", **common)
    own_norms.query_norm = nn.LayerNorm(6, dtype=torch.float64)
    return nn.ModuleList(
        [
            Attention(HIDDEN, 10, 2, 6, sliding_window=4, **options),
            Attention(HIDDEN, 12, 4, 6, qk_norm="all", clip=1.2, **options),
            Attention(HIDDEN, 5, 5, 6, qk_norm="all", **common),
            Attention(HIDDEN, 14, 1, 6, qk_norm="head", sliding_window=1, **options),
            Attention(HIDDEN, 2, 1, 6, qk_norm="head", clip=1.2, **common),
            own_norms,
            LatentAttention(HIDDEN, 5, query_rank=7, sliding_window=5, **latent),
            LatentAttention(HIDDEN, 2, query_rank=None, **latent),
        ]
    )


def fit(model, settings):
    """Each step's loss and gradient norm. Steps differ in packing, and in how they recompute."""
    generator = np.random.default_rng(0)
    inputs, targets = torch.from_numpy(generator.normal(size=(2, STEPS * BATCH, SEQ_LEN, HIDDEN)))
    numbers = (generator.random((STEPS * BATCH, SEQ_LEN)) < 0.2).cumsum(1)
    numbers[::3, -2:] = -1
    job, steps = Job(model, AdamW(lr=0.02, eps=1e-6), Batching(BATCH, 2), settings), []
    for step in job.steps(STEPS):
        with step:
            for batch in step.micro_batches():
                samples = list(batch.samples)
                tokens = batch.tokens(SEQ_LEN, numbers[samples] if step.number % 2 else None)
                hidden = inputs[samples].flatten(0, 1)[tokens.mine].requires_grad_()
                for layer in model:
                    if settings and step.number > 2:
                        hidden = hidden + checkpoint(layer, hidden, tokens, use_reentrant=step.number == 3)
                    else:
                        hidden = hidden + layer(hidden, tokens)
                step.backward((hidden - targets[samples].flatten(0, 1)[tokens.mine]).square().sum(), len(hidden))
        if step.committed:
            steps.append([step.loss, step.grad_norm])
    return job, torch.tensor(steps, dtype=torch.float64)


def fit_on_random_ranks(folder):
    """Replicas of one EP group run as many passes as each other, so one pass is empty."""
    model = layers()
    for index, layer in enumerate(model):
        layer.heads.policy = AtRandom(index)
    parallel = {"dp": 2, "tp": 3, "ep": 6, "bucket_mb": 1e-3}
    job, steps = fit(model, {"parallel": parallel, "faults": [fault(3, 1, phase="backward")]})
    computing = model[1].heads.computing[:, np.arange(3, 6)]
    assert len({row.tobytes() for row in computing if row.sum() > 1}) > 2
    torch.save(steps, f"{folder}/{job.rank}.pt")


def test_every_option_with_any_sets_of_ranks_through_a_kill(fork_server, tmp_path):
    _, events = run_ranks(fork_server, fit_on_random_ranks, 6, str(tmp_path))
    assert [event["rank"] for event in of_kind(events, "failure")] == [1]
    assert not of_kind(events, "warning"), "the ranks fill their buckets alike"
    job, right = fit(layers(), {})
    job.close()
    for rank in (0, 2, 3, 4, 5):
        pairs = zip(torch.load(tmp_path / f"{rank}.pt").flatten(), right.flatten(), strict=True)
        assert max(distance(ours, theirs) for ours, theirs in pairs) < EXACT


class Subclass(Attention):
    pass


def count_work(folder):
    """What each layer reports for one long sequence, in the last step."""
    latent = {"query_rank": None, "kv_rank": 8, "plain_dim": 4, "rotary_dim": 4, "value_dim": 4}
    model = nn.ModuleList(kind(16, 4, 4, 8, dtype=torch.float32) for kind in (Attention, Subclass))
    model.append(LatentAttention(16, 4, **latent, dtype=torch.float32))
    settings = {"parallel": {"dp": 1, "tp": 4}, "faults": [fault(1, 2, "drain")]} if folder else {}
    job = Job(model, AdamW(), Batching(1, 1), settings)
    for step in job.steps(6):
        with step:
            for batch in step.micro_batches():
                tokens, counts = batch.tokens(600), []
                hidden = torch.ones(tokens.mine.stop - tokens.mine.start, 16)
                for layer in model:
                    before = tokens.mesh.meter.work
                    hidden = layer(hidden, tokens)
                    counts.append(tokens.mesh.meter.work - before)
                step.backward(hidden.sum(), len(hidden))
    if folder:
        torch.save(counts, f"{folder}/{job.rank}.pt")
    return job, counts


def test_each_of_three_ranks_counts_a_third_of_four_heads_unless_it_is_a_subclass(fork_server, tmp_path):
    run_ranks(fork_server, count_work, 4, str(tmp_path))
    job, alone = count_work(None)
    job.close()
    shares = np.array([torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1, 3)]) / alone
    assert shares[:, [0, 2]] == pytest.approx(1 / 3, abs=0.002)
    assert sorted(shares[:, 1]) == [0.25, 0.25, 0.5]


def ranks_sharing(run):
    """In each layout in turn that shares heads: the ranks that share any of the first layer's."""
    layouts = [layout["shared_heads"].get(HEADS) for layout in run.events("layout") if "shared_heads" in layout]
    return [sorted({int(rank) for each in sets for rank in each["shares"]}) for sets in layouts if sets]


def test_four_heads_on_three_ranks_and_then_on_two(fork_server, tmp_path):
    options = ["parallel.tp=4", "parallel.shard_optimizer=true", "train.recompute=attention"]
    run = train(fork_server, tmp_path, *options, faults=[fault(2, 1), fault(5, 3, phase="backward")])
    assert ranks_sharing(run)[-1] == [0, 2, 3] and run.degrees() == [[4, 4], [3, 4], [2, 4]]
    run.assert_exact()


@pytest.mark.slow
def test_lend_tokens_false_keeps_whole_heads(fork_server, tmp_path):
    options = ["parallel={dp: 1, tp: 4}", "parallel.lend_tokens=false"]
    run = train(fork_server, tmp_path, *options, faults=[fault(2, 1, "drain")])
    assert not ranks_sharing(run) and sorted(run.events("layout")[-1]["shards"][HEADS].values()) == [1, 1, 2]
    run.assert_exact()


@pytest.mark.parametrize("heads", slow(2, 14))
def test_drains_with_a_small_budget(fork_server, tmp_path, heads):
    """With 2 heads there are more ranks than heads. With 14, key heads move with them."""
    options = ["parallel={dp: 1, tp: 5}", f"model.num_attention_heads={heads}", "migration.budget_mb=0.01"]
    faults = [fault(2, 0, "drain"), fault(12, 3, "drain")]
    run = train(fork_server, tmp_path, *options, "train.steps=30", "train.global_batch=3", faults=faults)
    assert [event["rank"] for event in run.events("left")] == [0, 3] and not run.events("failure")
    assert any(event["last_step"] > event["first_step"] + 1 for event in run.events("migration"))
    assert [1, 2, 3, 4] in ranks_sharing(run) and ranks_sharing(run)[-1] == [1, 2, 4]
    run.assert_exact()


@pytest.mark.slow
def test_a_straggler_keeps_a_part_of_a_head(fork_server, tmp_path):
    options = ["parallel={dp: 1, tp: 3}", "model.num_attention_heads=6", "resilience.straggler_steps=3"]
    run = train(fork_server, tmp_path, *options, "train.steps=24", faults=[fault(2, 1, "slow", factor=2.5)])
    layouts = [layout for layout in run.events("layout") if HEADS in layout.get("shared_heads", {})]
    assert any(layout["speeds"]["1"] < 1 for layout in layouts)
    run.assert_exact()


THREE_HEADS = ["model.num_attention_heads=3", "model.num_key_value_heads=3"]
WITH = {
    "fsdp": ["parallel={dp: 2, tp: 4, fsdp: true}", "model.model_type=olmoe", "train.recompute=true"],
    "pipeline": ["parallel={dp: 1, tp: 3, pp: 2}", "train.micro_batch=2", *THREE_HEADS],
    "degrees": ["parallel={dp: 1, tp: 6, degrees: {attention: 3}}", *THREE_HEADS],
    "loans": ["parallel={dp: 2, tp: 4, lend_tokens: true}", "train.global_batch=2", "train.optimizer=muon"],
    "wide ep": ["parallel={dp: 2, tp: 4, ep: 8}", "resilience.verify_every=1"],
}


@pytest.mark.parametrize("feature", slow(*WITH))
def test_with_another_feature_through_a_loss(fork_server, tmp_path, feature):
    is_alone = feature in ("pipeline", "degrees")  # One replica can only lose a rank that hands over its units.
    options = [*WITH[feature], "parallel.bucket_mb=0.001", "train.steps=5"]
    run = train(fork_server, tmp_path, *options, faults=[fault(1, 1, "drain") if is_alone else fault(2, 1)])
    assert ranks_sharing(run)[-1] == ([0, 2] if is_alone else [0, 2, 3])
    assert feature != "loans" or run.events("layout")[-1]["lent"]
    assert len(run.events("failure")) == (not is_alone) and not run.events("rollback") and not run.events("warning")
    run.assert_exact()
