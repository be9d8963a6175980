"""The experts' grouped product, and the trips that bring them their rows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from moe.layers.dispatcher import flows, halve
from moe.layers.experts import Experts
from moe.layers.grouped import RowCounts, grouped_linear
from moe.placement import ExpertPolicy
from nonuniform import AdamW, Batching, Job
from nonuniform.layers.weight_gradient import reserve_turn


def test_an_idle_expert_gets_zeros_where_the_kernel_leaves_junk(monkeypatch):
    sizes, spoilt = np.array([3, 0, 2, 0]), []

    def as_on_a_b200(rows, weights, offs, real=F.grouped_mm):
        def spoil(gradient):
            spoilt.append(True)
            return gradient.index_fill(0, torch.tensor([1, 3]), torch.nan)

        weights.register_hook(spoil)
        return real(rows, weights, offs=offs)

    monkeypatch.setattr(F, "grouped_mm", as_on_a_b200)
    rows, weights, above = torch.randn(5, 8), torch.randn(4, 4, 8, requires_grad=True), torch.randn(5, 4)
    grouped_linear(rows, weights, sizes).backward(above)
    right = [part.T @ given for part, given in zip(*(t.split(sizes.tolist()) for t in (above, rows)), strict=True)]
    assert spoilt
    torch.testing.assert_close(weights.grad, torch.stack(right))


@pytest.mark.parametrize("late", [False, True])
def test_gradients_add_up_over_passes_in_memory_that_was_never_zeroed(monkeypatch, late):
    experts = Experts(4, 8, 4, ExpertPolicy(1, 0), dtype=torch.float64, init_std=0.5)
    Job(experts, AdamW(), Batching(1, 1)).close()
    monkeypatch.setattr(torch, "empty_like", lambda like, **options: torch.full_like(like, torch.nan, **options))
    gate_up, down = (experts[name].detach().clone().requires_grad_() for name in ("gate_up", "down"))
    ours = right = 0
    for sizes in (np.array([3, 0, 2, 0]), np.array([1, 4, 0, 0])):
        rows = torch.randn(5, 8, dtype=torch.float64, requires_grad=True)
        ours = ours + experts(rows, RowCounts(sizes, rows.device), [reserve_turn()] * late).square().sum()
        for expert, some in enumerate(rows.split(sizes.tolist())):
            gate, up = F.linear(some, gate_up[expert]).chunk(2, 1)
            right = right + F.linear(F.silu(gate) * up, down[expert]).square().sum()
    (ours + right).backward()
    torch.testing.assert_close([experts["gate_up"].grad, experts["down"].grad], [gate_up.grad, down.grad])


@pytest.mark.parametrize("seed", range(50))
def test_both_ends_of_a_flow_halve_it_alike(seed):
    random = np.random.default_rng(seed)
    members, experts = random.integers(2, 7), random.integers(1, 9)
    supply = random.integers(0, 200, (members, experts)) * (random.random((members, experts)) < 0.8)
    demand = np.array([random.multinomial(total, random.dirichlet([0.3] * members)) for total in supply.sum(0)]).T
    whole = np.array([flows(supply, demand, index) for index in range(members)])
    halves = np.array([halve(*whole[index], demand, index) for index in range(members)])  # [member, half, way, ...]
    assert (halves >= 0).all() and np.array_equal(halves.sum(1), whole)
    for sent, received in halves.transpose(1, 2, 0, 3, 4):
        assert np.array_equal(sent, received.transpose(1, 0, 2))
    by_expert = halves[:, :, 1].sum(2)
    assert (abs(np.diff(by_expert.sum(2))) <= 2 * members + 1).all()
    assert (by_expert.all(1).sum(1) <= 1).all()
