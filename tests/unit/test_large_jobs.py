"""Plans, their messages and their events follow the damage, not the size of the job."""

import json

import numpy as np
import pytest

from moe import ExpertPolicy, describe_experts
from moe.cli import main
from moe.cli.display import summarise_layout
from moe.report.log import Layout as LayoutEvent
from moe.report.log import Log
from nonuniform.metrics.events import expand_layout
from nonuniform.partition.layout import Layout, Scope
from nonuniform.partition.moves import moves_between, sync_homes
from nonuniform.partition.placement import Placement
from nonuniform.partition.plan import Plan, next_plan
from nonuniform.partition.planner import Planner
from nonuniform.partition.splits import replica_speeds, split_batch
from nonuniform.partition.units import UnitSet
from nonuniform.runtime.describe import describe_layout
from nonuniform.runtime.rebalancer import encode_target

SETS = [
    UnitSet("norm", 1, Scope.RANK, 1, 2),
    UnitSet("query", 32, Scope.REPLICA, 2, 4),
    UnitSet("key", 4, Scope.REPLICA, 2, 4, follows="query"),
    UnitSet("experts", 24, Scope.GROUP, 4, 8, policy=ExpertPolicy(2, 1)),
]


def damage(dp, lost, ep=8):
    """The planner, the plan that `lost` leave behind, the new target, and the next plan."""
    planner = Planner(Layout.build(dp, 8, ep, hosts=dp), SETS)
    alive = ~np.isin(np.arange(8 * dp), lost)
    left = Plan.settled(planner, planner.target(np.ones(8 * dp))).only(alive)
    target = planner.target(1.0 * alive, left.computing)
    return planner, left, target, next_plan(planner, left, target, 10**6)


@pytest.mark.parametrize("ep", [8, 16])
def test_a_failure_among_32768_ranks_concerns_what_it_does_among_128(monkeypatch, ep):
    lookup = Placement.of_groups

    def of_few_groups(placement, groups):
        assert len(groups) < 100
        return lookup(placement, groups)

    monkeypatch.setattr(Placement, "of_groups", of_few_groups)
    monkeypatch.setattr(Placement, "__array__", None)
    figures = []
    for dp in (16, 4096):
        planner, left, target, plan = damage(dp, [83], ep)
        assert len(encode_target(planner, target, np.ones(8 * dp), {})) < 5000
        moves = [moves_between(left.holders[name], holders) for name, holders in plan.holders.items()]
        folds = [sync_homes(plan.holders[name], plan.speeds > 0)[1] for name in ("query", "experts")]
        assert {int(rank) // ep for each in moves for rank in each.destinations} == {83 // ep}
        assert {int(rank) // ep for each in folds for rank in each.sources} == {83 // ep}
        figures.append([(each.differing.tolist(), each.tables.tolist()) for each in plan.holders.values()])
    assert figures[0] == figures[1]


def test_a_released_policy_sees_the_whole_job():
    def shifted(request):
        placement = np.zeros_like(request.previous)
        for index, span in enumerate(request.topology.spans(request.scope)):
            placement[:, span] = np.roll(np.eye(request.topology.width(request.scope), dtype=bool), index, axis=0)
        return placement

    planner = Planner(Layout.build(100, 4), [UnitSet("units", 4, Scope.REPLICA, policy=shifted)])
    table = Plan.settled(planner, planner.target(np.ones(400))).workers["units"]
    assert table[:, 396:].argmax(axis=0).tolist() == [3, 0, 1, 2]
    assert planner.topology.domain_counts(table).tolist() == [100] * 4
    assert planner.topology.neighbours(Scope.REPLICA, 6) == range(4, 8)
    assert planner.topology.counterparts(Scope.REPLICA, 6) == range(2, 400, 4)


def layout_event(dp, lost):
    planner, _, _, plan = damage(dp, lost)
    batch = split_batch(7 * dp, replica_speeds(planner.layout, plan.speeds))
    event = describe_layout(planner, plan, batch) | describe_experts(planner, plan, batch, {})
    return json.loads(json.dumps({"event": "layout", "time": 1, "step": 1, **event})), batch


def test_the_layout_event_is_whole_up_to_1024_ranks():
    event, _ = layout_event(128, [9])
    assert "compact" not in event and event["tp"][1] == [8, *range(10, 16)]
    assert len(event["speeds"]) == len(event["shards"]["query"]) == 1023
    assert all(sum(shares.values()) == pytest.approx(1) for shares in event["experts"][0].values())


def test_a_compact_layout_event_is_small_and_can_be_read(tmp_path):
    event, batch = layout_event(4096, [9, 32_767])
    assert len(json.dumps(event)) < 5000 and event["described"][:2] == [1, 4095] and batch[event["described"][2]] == 7
    assert sorted(event["shards"]["query"].values()) == [4] * 14 + [5] * 8
    whole = expand_layout(event)
    assert whole["tp"][1] == [8, *range(10, 16)] and whole["batch"] == batch.tolist()
    assert summarise_layout(whole) == "32766 ranks in 4096 replicas"

    damaged = event | {"degrees": {"dp": 10**9, "tp": 8}, "batch_runs": [[10**9, 1]]}
    (tmp_path / "events.jsonl").write_text(f"{json.dumps(event)}\n{json.dumps(damaged)}\n")
    log = Log(tmp_path)
    (read,) = (event for event in log if isinstance(event, LayoutEvent))
    assert read.ranks == set(range(32_767)) - {9} and log.unreadable == 1


def test_plan_shows_the_damaged_replicas_of_a_large_job(capsys):
    assert main(["plan", "parallel={dp: 2048, tp: 4}", "train.global_batch=8192", "--failed", "5001,4,5,6,7"]) == 0
    shown = capsys.readouterr().out
    assert " none " in shown and "Shown are 3 of 2048 replicas" in shown and " 5002 " in shown and " 5001 " not in shown
