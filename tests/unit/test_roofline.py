"""Budgets for the work that a pass gives a GPU, counted on the meta device."""

import numpy as np
import pytest
import torch
from benchmarks.counting import Count, as_on_an_h100
from benchmarks.passes import OLMOE, QWEN3, Workload, count_pass, our_pass

from moe import Routing

META = torch.device("meta")


def test_the_counter_agrees_with_sums_by_hand():
    left, right = torch.empty(30, 20, device=META), torch.empty(20, 10, device=META)
    with as_on_an_h100(count := Count()):
        (left @ right).T.exp()
        left[torch.from_numpy(np.arange(2)).to(META)]
        left.sum().item()
    moved = 4 * 2 * 300 + (8 * 2 + 4 * 2 * 40) + 4 * 601
    assert count.totals == {"flops": 12_000, "bytes": moved, "launches": 4, "blocking copies": 1, "synchronisations": 1}


def totals(sizes, layers, routing=None):
    work = Workload(sizes.model_copy(update={"num_hidden_layers": layers}), META)
    counted = count_pass(work, our_pass, routing).totals
    counted["model flops"] = work.model_flops()
    return counted


@pytest.mark.parametrize(
    ("sizes", "layer_gb", "layer_launches", "rest_gb", "rest_launches"),
    [(OLMOE, 11, 230, 13, 230), (QWEN3, 11, 360, 26, 520)],
    ids=["olmoe", "qwen3"],
)
def test_a_pass_stays_within_its_budget(sizes, layer_gb, layer_launches, rest_gb, rest_launches):
    one, two = totals(sizes, 1), totals(sizes, 2)
    layer = two - one
    rest = one - layer
    assert layer["bytes"] < layer_gb * 1e9 and layer["launches"] < layer_launches and layer["copies"] <= 2
    assert rest["bytes"] < rest_gb * 1e9 and rest["launches"] < rest_launches
    # Only attention's scores, and the logits beyond those that are kept, are made twice.
    assert 1 < layer["flops"] / layer["model flops"] < 1.05 and 0.99 < rest["flops"] / rest["model flops"] < 1.2
    assert two["synchronisations"] == two["blocking copies"] == 0 and layer["waits"] == 1


def test_router_losses_and_jitter_do_not_hold_up_the_host():
    counted = totals(OLMOE, 1, Routing(aux_loss_coef=0.01, z_loss_coef=0.001, jitter=0.01))
    assert counted["synchronisations"] == counted["blocking copies"] == 0 and counted["copies"] <= 4
