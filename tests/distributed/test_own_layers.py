"""Shared heads, loans and pooling in models that have parts of the user's own."""

import numpy as np
import pytest
import torch
from harness import EXACT, distance, fault, of_kind, run_ranks, slow, train
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe.training.recipe import native
from nonuniform import AdamW, Batching, Init, Job, Lending, Shard
from nonuniform.layers import Attention, GatedMLP

HIDDEN, STEPS, BATCH = 6, 4, 2


def fit(model, seq_len_of, settings, lending=None):
    """Each step's loss and gradient norm, with one sample in a pass."""
    job, steps = Job(model, AdamW(lr=0.02, eps=1e-6), Batching(BATCH, 1), settings, lending=lending), []
    for step in job.steps(STEPS):
        with step:
            for batch in step.micro_batches():
                tokens = batch.tokens(seq_len_of(batch.samples.start))
                shape = len(batch.samples) * tokens.seq_len, HIDDEN
                hidden = torch.from_numpy(np.random.default_rng(batch.samples.start).normal(size=shape))[tokens.mine]
                for layer in model:
                    hidden = hidden + layer(hidden, tokens)
                step.backward(hidden.square().sum(), len(hidden))
        if step.committed:
            steps.append([step.loss, step.grad_norm])
    return job, torch.tensor(steps, dtype=torch.float64)


def assert_like_one_process(path, model, seq_len_of):
    job, right = fit(model, seq_len_of, {})
    job.close()
    assert distance(torch.load(path), right) < EXACT


class WithAdapter(nn.Module):
    """Each head adds a term of its own, whose weight is in a following set or with the heads' weights."""

    def __init__(self, follows):
        super().__init__()
        self.attention = Attention(HIDDEN, 4, 2, 4, dtype=torch.float64, init_std=0.3)
        self.adapter = Shard(4, follows=self.attention.heads) if follows else self.attention.heads
        self.adapter.add("adapter", (HIDDEN,), torch.float64, Init(0.3))

    def forward(self, hidden, tokens):
        partial = tokens.gather(hidden) * self.adapter["adapter"].sum(0)
        return self.attention(hidden, tokens) + tokens.reduce_scatter(partial)


def adapted():
    return nn.ModuleList([WithAdapter(True), WithAdapter(False), Attention(HIDDEN, 4, 2, 4, dtype=torch.float64)])


def fit_adapted(folder):
    job, steps = fit(adapted(), lambda _: 7, {"parallel": {"dp": 1, "tp": 4}, "faults": [fault(1, 1, "drain")]})
    if job.rank == 0:
        torch.save(steps, f"{folder}/steps.pt")


def test_heads_with_weights_of_the_users_stay_whole(fork_server, tmp_path):
    _, events = run_ranks(fork_server, fit_adapted, 4, str(tmp_path))
    assert_like_one_process(tmp_path / "steps.pt", adapted(), lambda _: 7)
    assert list(of_kind(events, "layout")[-1]["shared_heads"]) == ["2.heads"]


def mlps():
    return nn.ModuleList(GatedMLP(HIDDEN, 8, dtype=torch.float64, init_std=0.3, bias=True) for _ in range(2))


def varying(sample):
    """In turn, the lender has more tokens than its helper, and fewer than it is to lend."""
    return [40, 9, 2, 31][sample % 4]


def fit_varying(folder):
    settings = {"parallel": {"dp": 2, "tp": 2, "lend_tokens": True}, "faults": [fault(1, 1)]}
    job, steps = fit(mlps(), varying, settings, Lending(20))
    if job.rank == 0:
        torch.save(steps, f"{folder}/steps.pt")


def test_a_lender_and_its_helper_may_have_sequences_of_different_lengths(fork_server, tmp_path):
    _, events = run_ranks(fork_server, fit_varying, 4, str(tmp_path))
    assert of_kind(events, "layout")[-1]["lent"] and len(of_kind(events, "failure")) == 1
    assert_like_one_process(tmp_path / "steps.pt", mlps(), varying)


class Recomputed(nn.Module):
    """It is recomputed once backward first needs a saved tensor, and only as far as the last of those."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden, tokens):
        return checkpoint(self.inner, hidden, tokens, use_reentrant=False)


def recomputed():
    return nn.ModuleList(map(Recomputed, mlps()))


def fit_recomputed(folder):
    settings = {"parallel": {"dp": 2, "tp": 2, "lend_tokens": True}, "faults": [fault(1, 1)]}
    job, steps = fit(recomputed(), lambda _: 20, settings, Lending(20))
    if job.rank == 0:
        torch.save(steps, f"{folder}/steps.pt")


@pytest.mark.parametrize("backend", slow("gloo", "stand_in"), indirect=True)
def test_loans_under_a_checkpoint_that_is_not_reentrant(fork_server, tmp_path):
    _, events = run_ranks(fork_server, fit_recomputed, 4, str(tmp_path))
    assert of_kind(events, "layout")[-1]["lent"] and len(of_kind(events, "failure")) == 1
    assert_like_one_process(tmp_path / "steps.pt", recomputed(), lambda _: 20)


class TokenShift(nn.Module):
    """Each token gets some of the one before it. Without TP, a rank has whole sequences."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden, tokens):
        follows = torch.arange(len(hidden)) % tokens.seq_len > 0
        return self.inner(hidden + hidden.roll(1, 0) * follows[:, None], tokens)


def shifted(setup):
    recipe = native(setup)
    recipe.model.layers[0].attention = TokenShift(recipe.model.layers[0].attention)
    return recipe


@pytest.mark.slow
def test_a_recipe_with_a_layer_of_its_own_keeps_whole_sequences(fork_server, tmp_path):
    options = ["train.global_batch=8", "train.micro_batch=1", "train.steps=3", "data.seq_len=13"]
    recipe, layout = f"{__name__}:shifted", "parallel={dp: 4, tp: 1, ep: 4, expert_copies: 2}"
    run = train(fork_server, tmp_path / "four", *options, layout, faults=[fault(2, 1)], recipe=recipe)
    alone = train(fork_server, tmp_path / "one", *options, "parallel={dp: 1, tp: 1, ep: 1}", recipe=recipe)
    assert len(run.events("failure")) == 1
    ours, theirs = (torch.tensor([e["loss"] for e in each.events("step")], dtype=float) for each in (run, alone))
    assert distance(ours, theirs) <= EXACT
