"""The planner of batch shares, passes, pooling and loans."""

import itertools
import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from moe.cli.study import read_study
from moe.placement.estimate import place_experts
from moe.training.config import Config
from moe.training.prepare import planned_config
from moe.training.recipe import language_model
from nonuniform import AdamW, Batching, Init, InputError, Job, Lending, Shard
from nonuniform.config.loader import read_config
from nonuniform.config.schema import parse
from nonuniform.layers import Attention, GatedMLP
from nonuniform.partition.layout import Layout, Scope
from nonuniform.partition.loans import MOST_HELPERS, MOST_LENDERS, MOST_LENT, cut_into_runs, strides
from nonuniform.partition.plan import Plan
from nonuniform.partition.planner import Planner
from nonuniform.partition.shares import Loans, Shares
from nonuniform.partition.splits import split_batch
from nonuniform.partition.stages import chunk_stages, whole_replicas
from nonuniform.partition.timing import Overheads, Times, step_seconds, team_loans
from nonuniform.partition.units import UnitSet
from nonuniform.partition.workload import SharePlanner, Work, Workload
from nonuniform.runtime.describe_shares import describe_shares
from nonuniform.runtime.lending import read_workload, share_planner
from nonuniform.simulator.cost import CostModel
from nonuniform.simulator.planned import plan_step
from nonuniform.state.degrees import apply_degrees
from nonuniform.state.model import find_shards, unit_set

SIZES = "hidden_size: 4096, num_hidden_layers: 2, num_attention_heads: 32, vocab_size: 4096, intermediate_size: 16384"
DENSE = (f"model={{model_type: llama, {SIZES}, num_key_value_heads: 32}}", "data.seq_len=8192")
MOE = (f"model={{model_type: qwen3_moe, {SIZES}, num_experts: 8, moe_intermediate_size: 8192}}", "data.seq_len=8192")


@cache
def planner_of(*overrides):
    config = planned_config(parse(Config, read_config(None, overrides)))
    layout = config.parallel.grown()
    with torch.device("meta"):
        shards = find_shards(model := language_model(config, 1))
    apply_degrees(model, layout)
    sets = [unit_set(shard, 2) for shard in shards]
    planner = Planner(layout, sets, share_heads=bool(config.parallel.lend_tokens))
    return share_planner(planner, model, shards, config, Lending(config.data.seq_len), gloo=False)


def plan_with(divider, speeds):
    return Plan.settled(divider.planner, divider.planner.target(np.asarray(speeds, float)))


def plan_without(divider, *lost):
    return plan_with(divider, ~np.isin(np.arange(divider.planner.layout.world), lost))


def synthetic(layout, lend, experts, equal_passes=False, layers=1):
    """Of a model with so many `layers` in each chunk, whose experts are spread like any units."""
    sets, works = [], {}
    for chunk, layer in itertools.product(range(layout.chunks), range(layers)):
        kinds = {"attention": (12, layout.scope_of(Scope.ATTENTION)), "dense": (640, Scope.REPLICA)}
        for kind, (count, scope) in (kinds | {"experts": (24, Scope.GROUP)} if experts else kinds).items():
            sets.append(UnitSet(f"{kind} {chunk} {layer}", count, scope, 1 << 20, chunks=(chunk,)))
            works[sets[-1].name] = Work(1e8 / count, kind)
    hardware = parse(Config, {}).cluster.figures()
    return SharePlanner(Planner(layout, sets), Workload(works, 4096, 4096, 2), hardware, layout.dp, lend, equal_passes)


@pytest.mark.parametrize("seed", range(150))
def test_any_damage_gives_shares_that_the_trainer_can_follow(seed):
    random = np.random.default_rng(seed)
    tp, team_size, teams, pp = (int(random.choice(each)) for each in ([1, 2, 4], [1, 1, 3], [1, 2, 7], [1, 1, 3]))
    degrees = ((Scope.ATTENTION, 1),) if tp > 1 and seed % 4 == 0 else ()
    layout = Layout.build(teams * team_size, tp, tp * team_size, None, pp, 1 + (pp > 1) * (seed % 2), degrees)
    lend, fsdp, elastic = ["auto", True, False][seed % 3], seed % 5 == 0, seed % 7 == 0
    layers = [1, 2, 5, 9][seed // 3 % 4]
    divider = synthetic(layout, lend, experts=team_size > 1 or seed % 2, equal_passes=fsdp, layers=layers)
    samples, micro_batch = int(random.integers(1, 6 * layout.dp)), int(random.integers(1, 5))

    healthy = divider.shares(plan_without(divider), samples, micro_batch, elastic)
    assert np.array_equal(healthy.batch, split_batch(samples, np.full(layout.dp, float(tp))))
    assert not healthy.pooled.any() and not len(team_loans(healthy).shares)

    speeds = random.choice([0, 0.4, 1], layout.world, p=[0.15, 0.05, 0.8])
    speeds[random.integers(layout.world)] = 1
    plan = plan_with(divider, speeds)
    shares, times = divider.shares(plan, samples, micro_batch, elastic), divider.times(plan)
    assert shares.batch.sum() == samples or (elastic and 0 < shares.batch.sum() < samples)
    assert not shares.batch[~whole_replicas(layout, plan.speeds).ravel()].any()
    assert not fsdp or np.ptp(shares.passes) == 0

    taken = []
    for replica in range(layout.dp):
        team = replica // team_size
        if shares.pooled[team] and replica % team_size:
            continue
        passes = [shares.samples(replica, index) for index in range(shares.passes[team])]
        taken += itertools.chain(*passes)
        takers = (times.ranks[team] > 0).sum(axis=1).min() if shares.pooled[team] else 1
        widens = lend and (shares.pooled[team] or tp * team_size == 1 or degrees or tp == 1)
        usual = micro_batch * takers
        assert all(len(each) <= (max(1.5 * usual, usual + 1) if widens else usual) for each in passes)
    assert taken == list(range(shares.batch.sum()))
    assert not shares.pooled.any() or (lend and layout.degree(Scope.ATTENTION) == 1)

    lenders, helpers, parts = team_loans(shares)
    assert lend or not len(parts)
    assert not set(lenders) & set(helpers) and np.array_equal(lenders // teams, helpers // teams)
    assert (parts > 0).all() and (np.bincount(lenders, parts) * max(shares.lends_for.values()) < MOST_LENT + 1e-6).all()
    for chunk in range(layout.chunks):
        counts = [shares.lends_for[f"{'dense' if team_size == 1 else 'experts'} {chunk} {n}"] for n in range(layers)]
        assert sum(counts) == layers and counts[-1] and layers / np.count_nonzero(counts) == shares.stride
    joined = np.append(lenders, helpers) % teams
    assert len(set(shares.passes[joined])) <= 1
    assert (chunk_stages(layout, plan.speeds)[joined] == np.arange(layout.chunks) % pp).all()
    assert team_size == 1 or not len(shares.dense.shares)
    if lend == "auto":
        whole = replace(divider, lend=False).shares(plan, samples, micro_batch, elastic)
        assert shares.batch.sum() / step_seconds(times, shares) >= whole.batch.sum() / step_seconds(times, whole)


def test_batch_shares_follow_time_and_not_the_number_of_ranks():
    divider = planner_of(*DENSE, "model.num_attention_heads=4", "model.num_key_value_heads=4", "model.head_dim=1024",
                         "parallel={dp: 2, tp: 4, lend_tokens: false}")  # fmt: skip
    # For each token of a layer, in units of hidden x 4,096: attention 4 + 2, the MLP 12, the vocabulary half of 1.
    slower = (6 * 2 + 12.5 * 4 / 3) / 18.5
    first, second = divider.shares(plan_without(divider, 0), 1000, 1, False).batch
    assert second / first == pytest.approx(slower, rel=0.01)


def test_one_long_sequence_a_replica_is_evened_out_by_a_loan():
    divider = planner_of(*DENSE, "parallel={dp: 2, tp: 4}", "cluster.across_gb_per_second=1000")
    shares = divider.shares(plan_without(divider, 1), 2, 1, False)
    # (18.5 - 12 x share) / 3 = (18.5 + 12 x share) / 4, less a little for the helper's second read.
    assert shares.dense.lenders.tolist() == [0] and 0.2 < shares.dense.shares[0] <= 18.5 / 7 / 12 + 0.005


def test_a_slow_link_turns_lending_down_and_then_off_unless_it_is_forced():
    def lent(gb_per_second, lend="auto"):
        divider = planner_of(*DENSE, f"parallel={{dp: 2, tp: 4, lend_tokens: {lend}}}",
                             f"cluster.across_gb_per_second={gb_per_second}")  # fmt: skip
        return divider.shares(plan_without(divider, 1), 2, 1, False).dense.shares.sum()

    assert lent(0.001, "true") >= lent(50) > lent(0.2) > lent(0.001) == 0


@pytest.mark.parametrize("fsdp", ["false", "true"])
@pytest.mark.parametrize(("samples", "micro_batch"), [(8, 1), (32, 1), (32, 2), (32, 4), (48, 3)])
def test_without_tp_or_ep_a_lost_rank_adds_no_pass(samples, micro_batch, fsdp):
    divider = planner_of(*DENSE, f"parallel={{dp: 8, tp: 1, fsdp: {fsdp}}}")
    healthy, damaged = (divider.shares(plan_without(divider, *lost), samples, micro_batch, False) for lost in ([], [3]))
    assert damaged.passes.max() == healthy.passes.max()
    assert healthy.are_plain(micro_batch) and not damaged.are_plain(micro_batch)


def test_the_rank_that_takes_a_second_sequence_lends_most_of_its_mlp_tokens():
    divider = planner_of(*DENSE, "parallel={dp: 8, tp: 1}", "cluster.across_gb_per_second=1000")
    plan = plan_without(divider, 3)
    seconds = step_seconds(divider.times(plan), divider.shares(plan, 8, 1, False))
    healthy = step_seconds(divider.healthy, Shares(np.ones(1, int), np.ones(1, int), np.zeros(1, bool)))
    assert 8 / 7 < seconds / healthy < 1.2


def test_the_smaller_a_loan_the_fewer_layers_make_it():
    def shares(tp):
        divider = planner_of(*DENSE, "model.num_hidden_layers=16", f"parallel={{dp: 4, tp: {tp}}}")
        return divider.shares(plan_without(divider, 0), 4, 1, False)

    assert [shares(tp).stride for tp in (2, 8, 32)] == [1, 2, 4]
    assert [int(name.split(".")[1]) for name, count in shares(32).lends_for.items() if count] == [3, 7, 11, 15]


def test_a_stage_with_one_layer_is_charged_its_whole_second_read():
    divider = synthetic(Layout.build(2, 8, 8, None, 2), "auto", experts=False, layers=8)
    sets = [units for units in divider.planner.sets if units.chunks == (0,) or units.name.endswith(" 0")]
    works = {units.name: divider.workload.sets[units.name] for units in sets}
    planner, workload = Planner(divider.planner.layout, sets), replace(divider.workload, sets=works)
    divider = replace(divider, planner=planner, workload=workload)
    plan = plan_without(divider, 0)
    shares = divider.shares(plan, 2, 1, False)
    assert shares.stride > 1 and divider.times(plan).stride(shares).tolist() == [[shares.stride, 1]] * 2


def test_forced_lending_has_no_stride_that_the_link_is_too_slow_for():
    def stride(gb_per_second):
        divider = planner_of(*DENSE, "parallel={dp: 2, tp: 4, lend_tokens: true}",
                             f"cluster.across_gb_per_second={gb_per_second}")  # fmt: skip
        return divider.shares(plan_without(divider, 1), 2, 1, False).stride

    assert (stride(1000), stride(5)) == (2, 1)


@pytest.mark.parametrize("layers", range(1, 65))
def test_each_layer_that_lends_ends_a_run_of_those_that_it_lends_for(layers):
    for stride in strides(layers):
        counts = np.array(list(cut_into_runs(list(map(str, range(layers))), stride).values()))
        ends = np.flatnonzero(counts)
        assert np.array_equal(counts[ends].cumsum(), ends + 1) and ends[-1] == layers - 1
        assert layers / len(ends) == stride and counts.max() == np.ceil(stride) <= 8


def test_a_team_without_tp_pools_instead_of_adding_a_pass():
    divider = planner_of(*MOE, "parallel={dp: 16, tp: 1, ep: 8}")
    plan = plan_without(divider, 3)
    shares = divider.shares(plan, 64, 1, False)
    assert shares.pooled[0] and shares.passes.tolist() == [4, 4]
    assert replace(divider, lend=False).shares(plan, 64, 1, False).passes.max() == 5


def test_a_model_with_attention_or_shards_of_its_own_is_not_pooled():
    class Own(Attention):
        pass

    def may_pool(*modules):
        return read_workload(model := torch.nn.ModuleList(modules), find_shards(model), 8).may_pool

    ours, own = (kind(8, 2, 2, 4, dtype=torch.float32) for kind in (Attention, Own))
    assert may_pool(ours, GatedMLP(8, 8, dtype=torch.float32))
    assert not (may_pool(ours, own) or may_pool(ours, Shard(2)) or may_pool(torch.nn.MultiheadAttention(8, 2)))
    divider = planner_of(*MOE, "parallel={dp: 16, tp: 1, ep: 8}")
    divider = replace(divider, workload=replace(divider.workload, may_pool=False))
    assert not divider.shares(plan_without(divider, 3), 64, 1, False).pooled.any()


def test_replicas_that_have_yet_to_come_are_no_damage():
    divider = planner_of(*DENSE, "parallel={dp: 2, max_dp: 4, tp: 2, lend_tokens: true}")
    shares = divider.shares(plan_without(divider, 4, 5, 6, 7), 3, 2, False)
    assert shares.batch.tolist() == [2, 1, 0, 0] and not len(shares.dense.shares)


def test_a_team_with_a_rank_that_is_leaving_neither_lends_nor_helps():
    divider = synthetic(Layout.build(3, 4), True, experts=False)
    plan = plan_without(divider, 0)
    leaving = replace(plan, speeds=plan.speeds * (np.arange(12) != 5))
    assert set(divider.shares(plan, 3, 1, False).dense.helpers) == {1, 2}
    lenders, helpers, _ = divider.shares(leaving, 3, 1, False).dense
    assert (lenders.tolist(), helpers.tolist()) == ([0], [2])


@pytest.mark.parametrize(
    ("share", "wire", "stride"),
    [(0.1, 0.5, 1), (0.5, 0.5, 1), (0.2, 20, 1), (0.05, 0.5, 4), (0.2, 0.5, 2), (0.2, 0.5, 4), (0.1, 20, 4)],
)
def test_the_modelled_time_of_a_loan_is_what_playing_it_out_gives(share, wire, stride):
    """Layer by layer, a lender and a helper go on as soon as what they need has arrived."""
    attention, mlp, reread, latency, layers = np.array([1.3, 1]), np.array([2.6, 2]), 0.05, 0.1, 8000
    lender = helper = 0.0
    for layer in range(1, layers + 1):
        if layer % stride:
            lender, helper = np.array([lender, helper]) + attention + mlp
            continue
        lent = share * stride
        trip, sent = (latency + lent * wire) / 2, lender + attention[0]
        helper = max(helper + attention[1] + mlp[1], sent + trip) + lent * mlp[1] + reread
        lender = max(sent + (1 - lent) * mlp[0], helper + trip)
    times = Times(
        attention.reshape(2, 1, 1), np.zeros((2, 1, 1)), mlp[:, None], np.zeros((2, 1)), np.ones((2, 1, 1), int),
        np.ones(2, bool), overheads=Overheads(reread, latency, wire), layers=stride,
    )  # fmt: skip
    one = np.ones(2, int)
    shares = Shares(one, one, np.zeros(2, bool), dense=Loans(np.array([0]), np.array([1]), np.array([share])))
    assert step_seconds(times, replace(shares, stride=stride)) == pytest.approx(lender / layers, rel=1e-3)


def test_last_bits_of_the_times_do_not_steer():
    divider = synthetic(Layout.build(16, 8), "auto", experts=True)
    plan = plan_without(divider, 3, 40, 41, 77)
    nudged = replace(divider, hardware=replace(divider.hardware, flops=np.nextafter(divider.hardware.flops, 0)))
    ours, theirs = (each.shares(plan, 16, 1, False) for each in (divider, nudged))
    assert len(ours.experts.shares) and all(map(np.array_equal, ours.experts, theirs.experts))


def test_in_a_large_job_each_group_has_few_peers_and_the_event_is_short():
    layout = Layout.build(1024, 32)
    divider = synthetic(layout, True, experts=False)
    lost = np.random.default_rng(0).choice(layout.world, 131, replace=False)
    shares = divider.shares(plan_without(divider, *lost), 1024, 1, False)
    lenders, helpers, _ = shares.dense
    assert set(lenders) == set(lost // 32)
    assert np.bincount(lenders).max() <= MOST_HELPERS and np.bincount(helpers).max() <= MOST_LENDERS
    event = describe_shares(layout, shares)
    assert event["lenders"] == len(set(lenders)) and len(event["lent"]) == 8 and len(json.dumps(event)) < 4000


@pytest.mark.parametrize(
    ("model", "layout", "batch"),
    [(DENSE, "{dp: 4, tp: 8}", 4), (DENSE, "{dp: 2, tp: 4}", 50), (MOE, "{dp: 16, tp: 1, ep: 8}", 64)],
)
def test_the_simulator_and_the_trainer_get_the_same_shares(model, layout, batch):
    words = (*model, f"parallel={layout}", f"train={{global_batch: {batch}, micro_batch: 1, dtype: bfloat16}}")
    divider = planner_of(*words)
    study, _ = read_study(read_config(None, words))
    cost = CostModel(study, study.cluster.resolve(), place_experts)
    live = cost.whole.copy()
    live[0, 0, 0] -= 1
    simulated, real = plan_step(cost, live).shares, divider.shares(plan_without(divider, 0), batch, 1, False)
    assert all(np.array_equal(getattr(simulated, name), getattr(real, name)) for name in ("batch", "passes", "pooled"))
    assert team_loans(simulated).shares == pytest.approx(team_loans(real).shares, rel=0.03)
    assert real.pooled.any() or len(real.dense.shares) or batch == 50


def test_a_script_that_has_not_opted_in_cannot_force_lending():
    settings = {"parallel": {"lend_tokens": True}}
    with pytest.raises(InputError, match=r"parallel\.lend_tokens.*Lending"):
        Job(torch.nn.Linear(2, 2), AdamW(), Batching(1, 1), settings)
    with pytest.raises(InputError, match="seq_len"):
        Lending(0)
    with pytest.raises(InputError, match="lending must be"):
        Job(torch.nn.Linear(2, 2), AdamW(), Batching(1, 1), lending=True)
    Job(torch.nn.Linear(2, 2), AdamW(), Batching(1, 1), settings, lending=Lending(8)).close()
    divider = planner_of(*DENSE, "parallel={dp: 2, tp: 4}")
    unknown = replace(divider, workload=replace(divider.workload, seq_len=None))
    assert not len(unknown.shares(plan_without(divider, 1), 2, 1, False).dense.shares)


def test_a_subclass_of_the_mlp_is_not_pooled():
    for kind in (GatedMLP, type("Subclass", (GatedMLP,), {})):
        model = torch.nn.ModuleList([Attention(8, 2, 2, 4, dtype=torch.float32), kind(8, 4, dtype=torch.float32)])
        assert read_workload(model, find_shards(model), 16).may_pool == (kind is GatedMLP)


def test_a_users_top_k_need_not_be_a_number():
    layer = torch.nn.Module()
    layer.experts, layer.top_k = Shard(2, Scope.GROUP), None
    layer.experts.add("weight", (3, 4), torch.float32, Init())
    assert read_workload(layer, find_shards(layer), None).sets == {"experts": Work(6, "experts")}


def test_a_large_loan_is_spread_over_helpers_so_that_it_returns_in_time():
    """Attention is most of the work here. One helper could return only two thirds of the survivor's tokens in time."""
    sizes = "model.intermediate_size=4096", "data.seq_len=32768"
    divider = planner_of(*DENSE, *sizes, "parallel={dp: 4, tp: 2, lend_tokens: true}")
    loans = divider.shares(plan_without(divider, 1), 4, 1, False).dense
    assert len(loans.helpers) == 3 and np.ptp(loans.shares) == 0 and 0.75 < loans.shares.sum() <= MOST_LENT
