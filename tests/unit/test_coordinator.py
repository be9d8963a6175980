"""The coordinator's rules, with peers in memory and a clock that the test moves."""

import json
from types import SimpleNamespace

import pytest

from nonuniform.config.schema import Settings, parse
from nonuniform.coordinator import membership
from nonuniform.coordinator.membership import Membership
from nonuniform.metrics.events import EventLog

FIGURES = {"seconds": 0.1, "cpu_seconds": 0.1, "split": {}, "exposed": 0, "routed": 0}


class Peer:
    def __init__(self):
        self.messages = []

    def send(self, kind, **fields):
        self.messages.append({"kind": kind, **fields})

    def send_encoded(self, data):
        self.messages.append(json.loads(data))

    def got(self, kind):
        return [message for message in self.messages if message["kind"] == kind]


class Cluster:
    """Three ranks of one agent that have committed their first step."""

    def __init__(self, clock, **resilience):
        self.clock, self.events, self.ends, self.agent, self.workers = clock, [], [], Peer(), {}
        self.job = Membership(3, EventLog(self.events.append), lambda *outcome: self.ends.append(outcome))
        self.job.configure(parse(Settings, {"parallel": {"dp": 3}, "resilience": resilience}))
        for slot in list(self.job.slots):
            slot.agent = self.agent
            self.job.start(slot)
        for rank in range(3):
            self.arrive(rank)
        self.step()
        self.step()

    def arrive(self, rank):
        slot = self.job.slots[rank]
        slot.worker = self.workers[rank] = Peer()
        self.job.ready(slot)

    def vote(self, rank, **changes):
        report = {"kind": "step", "step": self.job.step + 1, "fields": {}}
        vote = {"generation": self.job.generation, "digest": 1, "report": report, "idle": False, **FIGURES}
        self.job.vote(self.job.slots[rank], vote | changes)

    def step(self, **changes):
        for slot in self.job.members:
            self.vote(slot.rank, **changes)

    def wait(self, seconds, **activities):
        """Time passes. The named ranks, as `rank0="compute"`, send heartbeats but make no progress."""
        self.clock.now += seconds
        for name, activity in activities.items():
            slot = self.job.slots[int(name[-1])]
            slot.heard = self.clock.now
            slot.beat({"activity": activity, "behind": False, "ticks": slot.ticks}, self.clock.now)
        self.job.tick()

    def members(self):
        """Of the newest generation, as its lowest rank has heard."""
        return self.workers[self.job.members[0].rank].got("generation")[-1]["members"]

    def logged(self, kind, field):
        return [event[field] for event in self.events if event["event"] == kind]


@pytest.fixture
def make(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(membership, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return lambda **resilience: Cluster(clock, **resilience)


def test_a_step_commits_and_is_logged_only_with_every_vote(make):
    cluster = make()
    for rank in (0, 1, 1):
        cluster.vote(rank)
    assert cluster.logged("step", "step") == [1, 2]
    cluster.vote(2)
    assert cluster.logged("step", "step") == [1, 2, 3]
    assert [len(worker.got("commit")) for worker in cluster.workers.values()] == [3, 3, 3]


def test_an_eviction_voids_the_votes_so_far_and_fences_the_rank(make):
    cluster = make()
    cluster.vote(0)
    cluster.job.evict(cluster.job.slots[2], "lost")
    cluster.vote(1, generation=1)
    cluster.vote(2)
    cluster.vote(1)
    assert cluster.job.step == 2 and cluster.members() == [0, 1]
    assert cluster.workers[2].got("end")[0]["status"] == "fenced" and cluster.agent.got("kill")[0]["rank"] == 2
    cluster.vote(0)
    assert cluster.job.step == 3


def test_ranks_that_disagree_on_the_plan_end_the_job(make):
    cluster = make()
    for rank in range(3):
        cluster.vote(rank, digest=rank)
    assert cluster.ends == [("error", "the ranks disagree on the plan of step 3")] and cluster.job.step == 2


def test_a_replacement_joins_only_at_a_commit_and_only_so_often(make):
    cluster = make(max_restarts=1)
    cluster.job.evict(cluster.job.slots[1], "lost")
    cluster.arrive(1)
    assert cluster.members() == [0, 2]
    cluster.step()
    assert cluster.members() == [0, 1, 2] and cluster.workers[0].got("commit")[-1]["changing"]
    cluster.job.evict(cluster.job.slots[1], "lost again")
    assert [spawn["rank"] for spawn in cluster.agent.got("spawn")] == [0, 1, 2, 1]


def test_a_drained_rank_leaves_once_it_is_idle(make):
    cluster = make()
    cluster.job.drain(cluster.job.slots[0])
    cluster.step()
    assert cluster.workers[1].got("commit")[-1]["leaving"] == [0] and cluster.members() == [0, 1, 2]
    cluster.step(idle=True)
    assert (
        cluster.members() == [1, 2] and cluster.logged("left", "rank") == [0] and not cluster.logged("failure", "rank")
    )


def test_silence_evicts_after_the_heartbeat_period(make):
    cluster = make(heartbeat_seconds=10)
    cluster.wait(9, rank0="compute", rank2="compute")
    assert cluster.members() == [0, 1, 2]
    cluster.wait(2, rank0="compute", rank2="compute")
    assert cluster.members() == [0, 2] and cluster.logged("failure", "cause") == ["no heartbeat for 10 s"]


def test_the_rank_that_others_wait_for_is_evicted_but_a_long_step_is_not(make):
    cluster = make(progress_seconds=5)
    cluster.wait(100, rank0="compute", rank1="compute", rank2="compute")
    assert cluster.members() == [0, 1, 2]
    cluster.wait(1, rank0="communication", rank1="compute", rank2="communication")
    assert cluster.logged("failure", "rank") == [1]


def test_a_broken_generation_blames_nobody_until_rebuilding_has_not_helped(make):
    cluster = make()
    for generation in range(1, 7):
        assert cluster.job.stands(generation) and not cluster.ends
        cluster.job.report_broken(generation, "a network error")
        assert not cluster.job.stands(generation)
        cluster.wait(1, rank0="communication", rank1="communication", rank2="communication")
    assert cluster.ends == [("error", "the ranks are alive but cannot work together: a network error")]
    assert not cluster.logged("failure", "rank")


@pytest.mark.parametrize("step_between", [False, True])
def test_two_crashes_in_one_step_point_to_a_bug(make, step_between):
    cluster = make()
    cluster.job.evict(cluster.job.slots[0], "crashed", suspect=True)
    if step_between:
        cluster.step()
    cluster.job.evict(cluster.job.slots[1], "crashed", suspect=True)
    assert [status for status, _ in cluster.ends] == ([] if step_between else ["error"])
