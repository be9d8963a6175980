"""FSDP's owners, plans and spans, and what one process can show of its layers."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from nonuniform import AdamW, Batching, InputError, Job, Settings
from nonuniform.config.schema import parse
from nonuniform.partition.encoding import decode, encode
from nonuniform.partition.layout import Layout, Scope
from nonuniform.partition.pieces import choose_piece_owners, pieces_name
from nonuniform.partition.placement import Placement
from nonuniform.partition.plan import Plan, next_plan
from nonuniform.partition.planner import Planner
from nonuniform.partition.units import UnitSet
from nonuniform.state.layers import find_layers
from nonuniform.state.rows import row_lookup
from nonuniform.state.spans import Router

PIECES = pieces_name(0)
FSDP = {"parallel": {"fsdp": True}}


@pytest.mark.parametrize("seed", range(40))
def test_owners_are_even_and_apart_and_a_loss_moves_little(seed):
    draw = np.random.default_rng(seed)
    layout, copies = Layout.build(int(draw.integers(5, 20)), int(draw.integers(1, 5))), int(draw.integers(1, 3))
    able = np.ones(layout.world, bool)
    healthy = choose_piece_owners(layout, 0, copies, able)
    assert (np.bincount(healthy.ravel()) == 32).all()
    for rank in draw.choice(layout.world, 2, replace=False):
        able[rank] = False
        owners = choose_piece_owners(layout, 0, copies, able)
        assert able[owners].all() and (copies == 1 or (np.diff(layout.domain[owners]) != 0).all())
        assert np.bincount(owners.ravel()).max() <= 1.05 * owners.size / able.sum()
        assert (owners == healthy)[able[healthy]].all()


def test_one_domain_still_keeps_two_copies_and_one_rank_one():
    layout = Layout.build(2, 2)
    assert (np.sort(choose_piece_owners(layout, 0, 2, np.arange(4) < 2)) == [0, 1]).all()
    assert (np.sort(choose_piece_owners(layout, 0, 2, np.arange(4) == 3)) == [-1, 3]).all()


@pytest.mark.parametrize("seed", range(20))
def test_plans_never_lose_a_piece_and_reach_their_target(seed):
    draw, copies = np.random.default_rng(seed), 1 + seed % 2
    sets = [UnitSet("norm", 1, Scope.RANK, 4, 8), UnitSet("heads", 6, Scope.REPLICA, 400, 800, layer=0)]
    planner = Planner(Layout.build(4, 2), sets, fsdp=True, state_copies=copies)
    plan = Plan.settled(planner, planner.target(np.ones(8)))
    for _ in range(4):
        speeds = (draw.random(8) < 0.7) * 1.0
        speeds[draw.integers(8)] = 1
        if copies == 2 and (plan.owners[PIECES].sum(axis=1) > 1).all():
            plan = plan.only(np.arange(8) != speeds.argmin())
        target = planner.target(speeds, plan.computing)
        for _ in range(100):
            before, plan = plan, next_plan(planner, plan, target, budget=200)
            assert (before.owners[PIECES] & plan.owners[PIECES]).any(axis=1).all()
            serving = np.asarray(plan.computing[PIECES])
            assert serving.any(axis=1).all() and np.asarray(plan.computing["norm"])[0][serving.any(axis=0)].all()
            if plan.digest == before.digest:
                break
        assert plan.owners[PIECES].key == Plan.settled(planner, target).owners[PIECES].key
    (owners,), _ = decode(planner, encode(planner, [plan.owners], {}))
    assert owners[PIECES].key == plan.owners[PIECES].key


@pytest.mark.parametrize("seed", range(30))
def test_spans_bring_each_user_exactly_its_units(seed):
    draw, groups = np.random.default_rng(seed), Layout.build(5, 1).scopes[Scope.RANK]
    units, unit_size, pieces = draw.integers(1, 12, 3).tolist()
    size = -(-units * unit_size // pieces)
    owners = (draw.random((pieces, 5)) < 0.3) | (draw.integers(5, size=(pieces, 1)) == np.arange(5))
    users, values = draw.random((units, 5)) < 0.6, np.arange(pieces * size)
    found, messages = [], defaultdict(list)
    for rank in range(5):
        held = np.flatnonzero(owners[:, rank])
        router = Router(Placement.of(groups, owners), row_lookup(held, pieces), rank)
        spans = router.spans(Placement.of(groups, users), unit_size, size, either_copy=seed % 2 == 0)
        found.append((spans, own := values.reshape(pieces, size)[held].ravel()))
        for takers, part in spans.served:
            for taker in takers:
                messages[rank, taker].append(own[part])
    for rank, (spans, own) in enumerate(found):
        rows = np.full(users[:, rank].sum() * unit_size, -1)
        for source, part in spans.local:
            rows[part] = own[source]
        for owner, part in spans.used:
            rows[part] = messages[owner, rank].pop(0)
        assert rows.tolist() == values[: units * unit_size].reshape(units, -1)[users[:, rank]].ravel().tolist()
    assert not any(messages.values())


def test_layers_are_the_members_of_lists_and_the_modules_beside_them():
    def block():
        return nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))

    model = nn.Module()
    model.embedding, model.body = nn.Embedding(2, 2), nn.Module()
    model.body.blocks, model.head = nn.ModuleList([block(), block()]), block()
    assert find_layers(model) == [model.embedding, *model.body.blocks, model.head[0], model.head[2]]
    model.head.fsdp_layer, model.body.blocks[0].fsdp_layer = True, False
    assert find_layers(model)[1:] == [*model.body.blocks[0][::2], model.body.blocks[1], model.head]


class Leaky(nn.Linear):
    def forward(self, values):
        self.kept = super().forward(values)
        return self.kept * 2


def test_a_backward_that_goes_round_a_layers_outputs_is_refused():
    model = nn.Sequential(nn.Linear(3, 3), Leaky(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    job = Job(model, AdamW(), Batching(1, 1), FSDP)
    with pytest.raises(RuntimeError, match="modified by an inplace"), next(job.steps(1)) as step:
        model(torch.ones(1, 3))
        step.backward(model[1].kept.sum(), 1)


def test_a_rule_must_say_that_it_is_elementwise():
    @dataclass
    class PerUnit:
        moments, clip = (), None

    with pytest.raises(InputError, match="elementwise = True"):
        Job(nn.Linear(2, 2), PerUnit(), Batching(1, 1), FSDP)


def test_the_limit_on_ranks_is_of_one_stage():
    parse(Settings, {"parallel": {"fsdp": True, "dp": 128, "tp": 8, "pp": 4}})
    with pytest.raises(InputError, match=r"at most 1024 ranks, and parallel\.max_dp x tp is 1032"):
        parse(Settings, {"parallel": {"fsdp": True, "dp": 2, "max_dp": 129, "tp": 8}})
