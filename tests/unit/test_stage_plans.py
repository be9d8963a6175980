"""Plans of pipelines: each set is where its chunks run, through losses, drains, returns and budgets."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_partition import assert_within_budget, domain_counts, random_holders, random_members, whole
from torch import nn

from moe.placement import ExpertPolicy
from nonuniform.errors import InputError, JobError
from nonuniform.partition.encoding import decode, encode
from nonuniform.partition.layout import Layout, Scope
from nonuniform.partition.moves import moves_between, sync_homes
from nonuniform.partition.placement import Placement
from nonuniform.partition.plan import Plan, next_plan
from nonuniform.partition.planner import Planner
from nonuniform.partition.stages import chunk_stages
from nonuniform.partition.units import UnitSet
from nonuniform.runtime.blame import trace
from nonuniform.runtime.describe import describe_layout
from nonuniform.runtime.rebalancer import encode_target
from nonuniform.state.model import ModelState
from nonuniform.state.seeded import SeededWeights

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
seeds = st.integers(0, 2**32 - 1)


def random_layout(rng):
    tp, team_size, teams, pp, interleave = rng.integers([1, 1, 1, 2, 1], [4, 3, 4, 4, 3]).tolist()
    world = teams * team_size * pp * tp
    hosts = rng.choice([None, *(count for count in range(1, world + 1) if world % count == 0)])
    return Layout.build(teams * team_size, tp, tp * team_size, hosts, pp, interleave)


def model_sets(chunks, experts=5, copies=2):
    sets = [UnitSet("embedding", 7, Scope.REPLICA, 1, 2, chunks=(0, chunks - 1))]
    for chunk in range(chunks):
        name, own, policy = f"layers.{chunk}", (chunk,), ExpertPolicy(copies, 1)
        sets += [
            UnitSet(f"{name}.norm", 2, Scope.RANK, 1, 2, chunks=own),
            UnitSet(f"{name}.query", 6, Scope.REPLICA, 2, 4, chunks=own),
            UnitSet(f"{name}.key", 2, Scope.REPLICA, 2, 4, follows=f"{name}.query", chunks=own),
            UnitSet(f"{name}.experts", experts, Scope.GROUP, 4, 8, policy=policy, copies=copies, chunks=own),
        ]
    return sets


def planner_for(layout, **options):
    return Planner(layout, model_sets(layout.chunks), **options)


def speeds_without(layout, *ranks):
    return 1.0 * ~np.isin(np.arange(layout.world), ranks)


def settled(planner, *lost):
    return Plan.settled(planner, planner.target(speeds_without(planner.layout, *lost)))


def assert_follows_the_stages(planner, plan, live):
    layout, plan = planner.layout, whole(plan)
    stages, working = chunk_stages(layout, plan.speeds), plan.speeds > 0
    team = layout.replica // layout.team_size
    for units in planner.sets:
        computing, holders, owners = (role[units.name] for role in (plan.computing, plan.holders, plan.owners))
        assert not holders[:, ~live].any() and not ((computing | owners) & ~holders).any()
        assert owners.any(axis=1).all()
        runs = (stages[team][:, units.chunks] == layout.stage[:, None]).any(axis=1)
        assert not computing[:, ~runs].any()
        for ranks in layout.scopes[units.scope].ranks:
            if (runs & working)[ranks].any():
                count = computing[:, ranks].sum(axis=1)
                assert (count == 1).all() if units.name.endswith(("query", "embedding")) else count.all()
        if units.follows:
            assert (computing.repeat(3, axis=0) >= plan.computing[units.follows]).all()
        if units.scope is Scope.GROUP:
            assert (plan.computing[units.name.replace("experts", "norm")] >= computing.any(axis=0)).all()
    whole_teams = {
        replica // layout.team_size
        for replica in range(layout.dp)
        if set(stages[replica // layout.team_size]) <= set(layout.stage[working & (layout.replica == replica)])
    }
    assert whole_teams == set(team[working]) != set()


@seeded
@given(seeds, st.sampled_from([Scope.RANK, Scope.REPLICA, Scope.GROUP]))
def test_a_placement_with_stages_behaves_as_its_whole_table(seed, scope):
    rng = np.random.default_rng(seed)
    layout = random_layout(rng)
    groups = layout.scopes[scope]

    def random_table():
        templates = rng.random((layout.pp, 5, groups.width)) < rng.choice([0, 0.5], (layout.pp, 1, 1))
        tables = templates.repeat(len(groups) // layout.pp, axis=0)
        differing = rng.random(len(groups)) < rng.choice([0, 0.2, 1])
        tables[differing] = rng.random(tables[differing].shape) < 0.4
        table = np.empty((5, layout.world), bool)
        table[:, groups.ranks] = tables.swapaxes(0, 1)
        return table

    tables = [random_table() for _ in range(3)]
    one, two, three = (Placement.of(groups, each) for each in tables)
    placement, table = one & ~two | three, tables[0] & ~tables[1] | tables[2]
    assert np.array_equal(placement, table)
    for axis in (None, 0, 1):
        assert np.array_equal(placement.sum(axis), table.sum(axis))
        assert np.array_equal(placement.any(axis), table.any(axis))
    assert sorted(zip(*placement.entries(), strict=True)) == list(map(tuple, np.argwhere(table)))
    for limit in (1, 2, 3):
        assert np.array_equal(placement.domain_counts(limit), np.minimum(domain_counts(layout, table), limit))
    limits = np.where(rng.random(layout.world) < 0.3, rng.integers(4, size=layout.world), 2)
    assert np.array_equal(placement.first(limits), table & (table.cumsum(axis=0) <= limits))
    afresh, held = Placement.of(groups, table), np.flatnonzero(table.any(axis=1))
    for unit in held:
        holders = np.flatnonzero(table[unit])
        assert sorted(placement.pick(np.full(len(holders), unit), 7 + np.arange(len(holders)))) == list(holders)
    assert placement.key == afresh.key == Placement.of_entries(groups, 5, *np.nonzero(table)).key
    assert np.array_equal(placement.pick(held, held), afresh.pick(held, held))


@seeded
@given(seeds)
def test_gradients_fold_across_stages_into_one_dp_group(seed):
    rng = np.random.default_rng(seed)
    layout = random_layout(rng)
    members = random_members(rng, layout.world)
    holders = random_holders(rng, members)
    homes, folds = sync_homes(Placement.of(layout.scopes[Scope.REPLICA], holders), members)
    gradients = rng.integers(1, 1000, holders.shape) * holders
    expected = gradients.sum(axis=1, keepdims=True) * holders
    np.add.at(gradients, (folds.units, folds.destinations), gradients[folds.units, folds.sources])
    for unit in np.flatnonzero(homes >= 0):
        home = layout.stage * layout.tp + layout.slot == homes[unit]
        gradients[unit, home] = gradients[unit, home].sum() * holders[unit, home]
    gradients[folds.units, folds.sources] = gradients[folds.units, folds.destinations]
    assert (gradients == expected).all()


@settings(seeded, max_examples=30)
@given(seeds, st.sampled_from([None, 20, 60, 10**6]))
def test_every_plan_follows_the_stages_and_settles(seed, budget):
    rng = np.random.default_rng(seed)
    layout = random_layout(rng)
    sets = model_sets(layout.chunks, int(rng.integers(1, 9)), int(rng.integers(1, 3)))
    planner = Planner(layout, sets, shard_optimizer=rng.random() < 0.3)
    speeds, live = np.ones(layout.world), np.ones(layout.world, bool)
    target = planner.target(speeds)
    plan = Plan.settled(planner, target)

    def step(committed):
        plan = next_plan(planner, committed, target, budget)
        assert_follows_the_stages(planner, plan, live)
        assert_within_budget(planner, whole(committed), whole(plan), target, budget or 0)
        return plan

    for _ in range(8):
        event = rng.choice(["lose", "lose", "drain", "return", "slow", "abort"])
        rank = speeds.argmin() if event == "return" else rng.integers(layout.world)
        chosen = np.isin(np.arange(layout.world), layout.group(rng.choice(list(layout.scopes)), rank))
        others = speeds[~chosen].any()
        if event == "lose" and others and not plan.only(~chosen).lost():
            plan, speeds[chosen], live[chosen] = plan.only(~chosen), 0, False
        elif event == "drain" and others:
            speeds[chosen] = 0
        elif event == "return":
            speeds[chosen], live[chosen] = 1, True
        elif event == "slow":
            speeds[chosen] *= 0.5
        elif event == "abort":
            plan = plan.within(step(plan))
        target = planner.target(speeds, plan.computing)
        for _ in range(rng.integers(3)):
            plan = step(plan)

    placements, _ = decode(planner, encode(planner, [plan.computing, plan.holders, plan.owners], {}))
    assert Plan(layout, plan.speeds, *placements).digest == plan.digest
    for _ in range(200):
        if plan.digest == Plan.settled(planner, target).digest:
            return
        plan = step(plan)
    pytest.fail("the plan never reached its target")


@pytest.mark.parametrize("change", ["drain", "return"])
def test_a_stage_changes_hands_only_once_its_weights_are_there(change):
    planner = planner_for(Layout.build(2, 2, pp=2))
    before, after = ((), (2, 3)) if change == "drain" else ((2, 3), ())
    plan = settled(planner, *before)
    target = planner.target(speeds_without(planner.layout, *after), plan.computing)
    for steps in range(100):  # noqa: B007
        committed, plan = plan, next_plan(planner, plan, target, 12)
        assert not any((ranks & ~committed.holders[name]).any() for name, ranks in plan.computing.items())
        if np.array_equal(plan.speeds, target.speeds):
            break
    assert 2 < steps < 99
    assert plan.stages[0].tolist() == ([0, 0] if change == "drain" else [0, 1])


def test_a_takeover_that_exceeds_the_memory_limit_parks_the_replica():
    layout = Layout.build(2, 2, pp=2)
    free = planner_for(layout)
    narrower, taken_over = (free.memory(settled(free, *lost).holders).max() for lost in ((0,), (0, 1)))
    healthy = free.memory(free.home).max()
    assert healthy < min(narrower, taken_over)
    assert settled(planner_for(layout, memory_limit=taken_over), 0, 1).speeds.tolist() == [0, 0, 1, 1, 1, 1, 1, 1]
    tight = planner_for(layout, memory_limit=healthy)
    assert settled(tight, 0, 1).speeds.tolist() == [0, 0, 0, 0, 1, 1, 1, 1]
    with pytest.raises(JobError, match="memory_limit_gb"):
        settled(tight, 0, 1, 6, 7)


def test_a_team_keeps_a_replica_that_can_take_samples():
    planner = planner_for(Layout.build(2, 1, ep=2, pp=2))
    one_lost = settled(planner, 0)
    assert one_lost.speeds.tolist() == [0, 1, 1, 1] and one_lost.stages.tolist() == [[0, 1]]
    crossed = settled(planner, 0, 3)
    assert crossed.speeds.tolist() == [0, 1, 0, 0] and crossed.stages.tolist() == [[1, 1]]


def test_a_policy_sees_one_stage_and_its_failure_domains():
    seen = []

    def first_working(request):
        seen.append((request.layout.pp, request.layout.dp, request.topology.domains, request.speeds.tolist()))
        placement = np.zeros_like(request.previous)
        for span in request.topology.spans(request.scope):
            placement[:, span.start + request.speeds[span].argmax()] = True
        return placement

    layout = Layout.build(2, 2, hosts=4, pp=2)
    planner = Planner(layout, [UnitSet("units", 3, Scope.REPLICA, policy=first_working, chunks=(1,))])
    assert np.flatnonzero(settled(planner, 2, 3, 6).holders["units"].any(axis=0)).tolist() == [0, 7]
    assert seen[-1] == (1, 2, (0, 0, 1, 1), [1, 1, 0, 1])


def test_the_loss_of_a_stage_among_32768_ranks_concerns_what_it_does_among_512(monkeypatch):
    monkeypatch.setattr(Placement, "__array__", None)
    figures = []
    for dp in (16, 1024):
        planner = planner_for(Layout.build(dp, 8, hosts=4 * dp, pp=4))
        speeds = speeds_without(planner.layout, *range(168, 176), 300)
        left = settled(planner).only(speeds > 0)
        target = planner.target(speeds, left.computing)
        plan = next_plan(planner, left, target, 10**6)
        assert len(encode_target(planner, target, np.ones(32 * dp), {})) < 5000
        moves = [moves_between(left.holders[name], holders) for name, holders in plan.holders.items()]
        assert {int(rank) // 8 for each in moves for rank in each.destinations} == {20, 37}
        figures.append([each.tables.tolist() for each in plan.holders.values()])
    assert figures[0] == figures[1]
    event = describe_layout(planner, plan, np.ones(dp, int))
    assert event["described"] == [5, 9, 0] and event["degrees"] == {"dp": 1024, "pp": 4, "tp": 8}
    assert [stage["layers"] for stage in event["stages"][0]] == [[0, 1], [], [2], [3]]


def test_the_layout_event_lists_each_stages_ranks_and_layers():
    planner = planner_for(Layout.build(2, 2, pp=2, interleave=2))
    event = describe_layout(planner, settled(planner, 0, 1, 6), np.array([1, 1]))
    assert event["tp"] == [[2, 3], [4, 5, 7]]
    assert [[(stage["ranks"], stage["layers"]) for stage in stages] for stages in event["stages"]] == [
        [([], []), ([2, 3], [0, 1, 2, 3])],
        [([4, 5], [0, 2]), ([7], [1, 3])],
    ]


def test_a_wrong_loss_is_not_blamed_on_the_last_stage():
    layout, ranks = Layout.build(2, 1, pp=2), np.arange(4)
    (finding,) = trace(layout, ranks, {"loss": ranks == 1, "gradient": ranks < 2}, "was wrong")
    assert finding.rank is None
    (finding,) = trace(layout, ranks, {"loss": ranks < 0, "gradient": ranks == 2}, "was wrong")
    assert finding.rank == 2


def linear_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    return model


def test_a_rank_has_memory_only_for_its_stages_parameters():
    model = linear_model()
    built = {name: value.clone() for name, value in model.state_dict().items()}
    state = ModelState(model, ["moment"], 1, torch.device("cpu"), chunks=[model[:2], model[2:]])
    chunks = {units.name: units.chunks for units in state.sets}
    assert (chunks["0.weight"], chunks["0.bias"], chunks["3.bias"]) == ((0, 1), (0,), (1,))
    planner = Planner(Layout.build(2, 1, pp=2), state.sets)
    state.rearrange(settled(planner))
    absent = [name for name, value in model.named_parameters() if value.untyped_storage().nbytes() < value.nbytes]
    assert absent == ["0.bias", "1.weight", "1.bias"]
    with pytest.raises(InputError, match=r"0\.bias is in another stage"):
        model.state_dict()

    state.rearrange(settled(planner, 0))  # A failure before the first step, which starts from the script's values.
    state.load(SeededWeights(0))
    torch.testing.assert_close(model.state_dict(), built)


def test_a_weight_in_no_chunk_is_refused_by_name():
    model = linear_model()
    with pytest.raises(InputError, match=r"2\.weight is in no chunk"):
        ModelState(model, [], 0, torch.device("cpu"), chunks=[model[:2], model[3:]])


def test_a_stages_ranks_share_its_optimizer_state_evenly():
    sets = [UnitSet(f"norm.{chunk}", 64, Scope.RANK, chunks=(chunk,)) for chunk in range(2)]
    plan = settled(Planner(Layout.build(4, 4, pp=2), sets, shard_optimizer=True))
    assert sum(owners.sum(axis=0) for owners in plan.owners.values()).tolist() == [8] * 32
