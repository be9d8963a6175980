"""Narrower groups and pooled passes without processes: plans, each rank's tokens, and the earlier keys' routes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe.layers.jitter import noise
from nonuniform import InputError
from nonuniform.comm.tokens import MicroBatch
from nonuniform.config.schema import Parallel
from nonuniform.layers import Attention, GatedMLP
from nonuniform.layers.cut_sequences import CutSequences
from nonuniform.partition.layout import PARTS, Scope
from nonuniform.partition.plan import Plan, next_plan
from nonuniform.partition.planner import Planner
from nonuniform.partition.shares import Shares
from nonuniform.partition.units import UnitSet
from nonuniform.runtime.inspector import _locate
from nonuniform.runtime.lending import read_workload
from nonuniform.state.degrees import apply_degrees
from nonuniform.state.model import find_shards
from nonuniform.state.sharded import Shard

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
seeds = st.integers(0, 2**32 - 1)


def random_layout(rng, pp=1, **fixed):
    tp = int(rng.choice([2, 4, 6]))
    degrees = {part.value: int(rng.choice([d for d in (1, 2, 3, 4, 6) if tp % d == 0])) for part in PARTS}
    return Parallel(dp=2, tp=tp, ep=tp * int(rng.integers(1, 3)), pp=pp, degrees=degrees | fixed).layout()


def batches(layout, members, speeds, shares):
    """Each live rank's first pass, on meshes that have all of a `Mesh` but its communicators."""
    for rank in np.flatnonzero(members).tolist():
        by_ranks, groups = {}, {}
        for scope in layout.scopes:
            ranks = [each for each in layout.group(scope, rank).tolist() if members[each]]
            group = SimpleNamespace(ranks=ranks, size=len(ranks), index=ranks.index(rank))
            groups[scope] = by_ranks.setdefault(tuple(ranks), group)
        mesh = SimpleNamespace(layout=layout, rank=rank, members=members, device=torch.device("cpu"))
        mesh.token_groups, mesh.tp, mesh.ep = groups, groups[Scope.REPLICA], groups[Scope.GROUP]
        samples = shares.samples(layout.replica[rank], 0)
        yield MicroBatch(samples, True, True, mesh, SimpleNamespace(speeds=speeds), shares=shares)


def random_pass(rng, layout, pooled):
    members = rng.random(layout.world) < 0.8
    speeds = members * rng.choice([0, 0.5, 1, 1], layout.world)
    members[layout.slot == 0], speeds[layout.slot == 0] = True, 1
    shares = Shares(rng.integers(0, 5, layout.dp), np.ones(layout.teams, int), np.full(layout.teams, pooled))
    return list(batches(layout, members, speeds, shares)), speeds, int(shares.batch.sum())


def absolute(tokens, rows):
    return range(*(tokens.batch.samples.start * tokens.seq_len + end for end in (rows.start, rows.stop)))


def test_degrees_that_equal_tp_change_nothing():
    plain, stated = (Parallel(dp=2, tp=4, degrees=each).layout() for each in ({}, {"attention": 4, "mlp": 4}))
    assert stated is plain and list(plain.scopes) == [Scope.RANK, Scope.REPLICA, Scope.GROUP]
    alike = Parallel(tp=4, degrees={"mlp": 2, "vocabulary": 2}).layout()
    assert [alike.scope_of(part) for part in PARTS] == [Scope.REPLICA, Scope.MLP, Scope.MLP]


@seeded
@given(seeds, st.sampled_from([1, 2]))
def test_a_rank_with_tokens_is_in_groups_that_compute_with_every_unit(seed, pp):
    """Through losses, drains and returns, and at each step of the moves, under a budget of a few units."""
    rng = np.random.default_rng(seed)
    layout, sets = random_layout(rng, pp), []
    for chunk in range(pp):
        own, heads = {"chunks": (chunk,)}, layout.scope_of(Scope.ATTENTION)
        sets += [UnitSet(f"{chunk}.{part.value}", 6, layout.scope_of(part), 1, 2, **own) for part in PARTS]
        sets.append(UnitSet(f"{chunk}.keys", 2, heads, 1, 2, follows=f"{chunk}.attention", **own))
    planner = Planner(layout, sets)
    plan = Plan.settled(planner, planner.target(np.ones(layout.world)))
    for _ in range(3):
        live = (rng.random(layout.world) < 0.6) | (layout.replica == 0)
        staying = live & ((rng.random(layout.world) < 0.7) | (layout.replica == 0))
        plan = plan.only(live)
        target = planner.target(1.0 * staying, plan.computing)
        for _ in range(rng.integers(1, 5)):
            plan = next_plan(planner, plan, target, budget=6)
            for units in sets:
                computing = np.asarray(plan.computing[units.name])
                for ranks in layout.scopes[units.scope].ranks:
                    if plan.speeds[ranks].any() and units.chunks[0] in plan.chunks_of(ranks[0]):
                        copies = computing[:, ranks].sum(axis=1)
                        assert copies.all() if units.follows else (copies == 1).all()


@seeded
@given(seeds, st.booleans())
def test_each_token_is_on_one_rank_and_views_agree(seed, pooled):
    rng, seq_len = np.random.default_rng(seed), 7
    layout = random_layout(rng, **{"attention": 1} if pooled else {})
    passes, speeds, samples = random_pass(rng, layout, pooled)
    whole = {batch.mesh.rank: batch.tokens(seq_len) for batch in passes}
    owned = {rank: absolute(tokens, tokens.mine) for rank, tokens in whole.items()}
    assert [token for rank in owned for token in owned[rank]] == list(range(samples * seq_len))
    assert not any(owned[rank] for rank in owned if speeds[rank] == 0)
    for batch in passes:
        rank, tokens = batch.mesh.rank, batch.cropped(seq_len).tokens(seq_len)
        assert absolute(tokens, tokens.mine) == owned[rank]
        like = torch.empty(0, 3, dtype=torch.float64)
        drawn = (noise((0,), each.batch.samples, seq_len, each.mine, 0.5, like) for each in (tokens, whole[rank]))
        assert torch.equal(*drawn)
        for part in PARTS:
            view = tokens.in_scope(layout.scope_of(part))
            assert list(absolute(view, view.span)) == [token for each in view.group.ranks for token in owned[each]]
            assert part is Scope.MLP or 0 <= view.span.start <= view.span.stop <= len(tokens.batch.samples) * seq_len
        heads = tokens.in_scope(layout.scope_of(Scope.ATTENTION)).cropped()
        assert pooled or heads.span == slice(0, len(heads.batch.samples) * seq_len)


@seeded
@given(seeds, st.sampled_from([None, 3]))
def test_a_rank_is_sent_just_the_earlier_tokens_that_it_sees(seed, window):
    rng, seq_len = np.random.default_rng(seed), 9
    layout = random_layout(rng, attention=1)
    passes, _, samples = random_pass(rng, layout, pooled=True)
    numbers = (rng.random((samples, seq_len)) < 0.15).cumsum(axis=1)
    labels, heads = (numbers + seq_len * 2 * np.arange(samples)[:, None]).ravel(), Shard(1)
    heads.scope, cuts = layout.scope_of(Scope.ATTENTION), {}
    for batch in (each.cropped(seq_len) for each in passes):
        tokens = batch.tokens(seq_len, numbers[batch.samples.start : batch.samples.stop])
        cuts[batch.mesh.rank] = CutSequences(tokens, heads, window), absolute(tokens, tokens.mine), tokens.group
    for cut, mine, group in cuts.values():
        arrived = []
        for (other, theirs, _), count in zip(map(cuts.get, group.ranks), cut._receive, strict=True):
            assert other._send[group.index] == count
            arrived += theirs[len(theirs) - count :]
        earlier = [t for t in range(mine.start) if mine and labels[t] == labels[mine.start]]
        assert arrived == [token for token in earlier if window is None or mine.start - token < window]


def test_a_rank_of_a_wide_pooled_team_loads_only_its_own_samples():
    layout, members = Parallel(dp=72, tp=1, ep=72).layout(), np.arange(72) != 5
    shares = Shares(np.ones(72, int), np.ones(1, int), np.ones(1, bool))
    assert {len(batch.cropped(4096).samples) for batch in batches(layout, members, 1.0 * members, shares)} == {2}


def test_a_degree_that_the_model_would_not_honour_is_refused():
    class Unaware(GatedMLP):
        def forward(self, hidden, tokens):
            return hidden

    model = Unaware(4, 4, dtype=torch.float32)
    with pytest.raises(InputError, match=r"parallel\.degrees\.attention is 1, but the model has no such part"):
        apply_degrees(model, Parallel(tp=2, degrees={"attention": 1}).layout())
    apply_degrees(model, Parallel(tp=2, degrees={"mlp": 1}).layout())
    with pytest.raises(InputError, match=r"tokens\.within"):
        model(torch.zeros(1, 4), None)


@pytest.mark.parametrize("scope", [Scope.MLP, Scope.ATTENTION, Scope.REPLICA])
def test_a_layer_that_may_need_whole_sequences_rules_out_pooling(scope):
    model = torch.nn.ModuleList([Attention(8, 2, 1, 4, dtype=torch.float32), Shard(2, scope)])
    assert read_workload(model, find_shards(model), 16).may_pool == (scope is Scope.MLP)


def test_a_bad_sample_is_sought_among_all_of_a_pooled_teams():
    shares = Shares(np.array([2, 1, 2, 2]), np.ones(2, int), np.array([True, False]))
    plan = SimpleNamespace(layout=Parallel(dp=4, ep=2).layout())
    planned = SimpleNamespace(plan=plan, shares=shares, batch=shares.batch, samples=range(10, 17))
    assert _locate(planned, np.array([1, 3])).endswith("with those at 10 to 12, 15 to 16")
