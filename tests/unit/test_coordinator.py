"""The coordinator's rules, with peers in memory and a clock that the test moves."""

import random
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from nonuniform.config.schema import Settings, parse
from nonuniform.coordinator import membership, referee
from nonuniform.coordinator.membership import BURST_SECONDS, Membership
from nonuniform.coordinator.policy import Failure, classify
from nonuniform.coordinator.probe import LinkProbe
from nonuniform.coordinator.protocol import Commit, End, Heartbeat, Kill, NewGeneration, Report, Spawn, Vote
from nonuniform.coordinator.referee import Referee
from nonuniform.message import decode, encode
from nonuniform.metrics.events import EventLog


class Peer:
    def __init__(self):
        self.messages = []

    def send(self, message):
        self.send_encoded(encode(message))

    def send_encoded(self, data):
        self.messages.append(data)

    def got(self, kind):
        return [message for message in map(decode, self.messages) if isinstance(message, kind)]


class Cluster:
    """The ranks of one agent, which have committed two steps."""

    def __init__(self, clock, world=3, **resilience):
        self.clock, self.events, self.ends, self.agent, self.workers = clock, [], [], Peer(), {}
        self.job = Membership(world, EventLog(self.events.append), lambda *outcome: self.ends.append(outcome))
        self.job.configure(parse(Settings, {"parallel": {"dp": world}, "resilience": resilience}))
        self.referee = Referee(self.job)
        for rank in list(self.job.ranks):
            rank.agent = self.agent
            self.job.start(rank)
        for rank in range(world):
            self.arrive(rank)
        self.step()
        self.step()

    def arrive(self, number):
        rank = self.job.ranks[number]
        rank.worker = self.workers[number] = Peer()
        self.job.ready(rank)

    def vote(self, rank, **changes):
        vote = Vote(
            self.job.generation, 1, Report("step", self.job.step + 1), seconds=0.1, cpu_seconds=rank, has_worked=True
        )
        self.job.vote(self.job.ranks[rank], replace(vote, **changes))

    def step(self, **changes):
        for rank in list(self.job.members):
            self.vote(rank, **changes)

    def lose(self, rank, failure=Failure.LOST):
        """Evict a rank, and let the time pass in which more losses could follow."""
        self.referee.evict(self.job.ranks[rank], "lost", failure)
        self.wait(1.5 * BURST_SECONDS)

    def wait(self, seconds, **activities):
        """Time passes. The named ranks, as `rank0="compute"`, send heartbeats but make no progress."""
        self.clock.now += seconds
        for name, activity in activities.items():
            rank = self.job.ranks[int(name[-1])]
            rank.heard = self.clock.now
            rank.beat(Heartbeat(activity, rank.ticks, behind=False), self.clock.now)
        self.referee.tick()

    def generations(self):
        """As the lowest member has heard of them."""
        return self.workers[min(self.job.members)].got(NewGeneration)

    def members(self):
        return [rank for rank in range(len(self.job.ranks)) if rank not in self.generations()[-1].absent]

    def logged(self, kind, field):
        return [event[field] for event in self.events if event["event"] == kind]


@pytest.fixture
def make(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (membership, referee):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return lambda **options: Cluster(clock, **options)


def test_a_step_commits_and_is_logged_only_with_every_vote(make):
    cluster = make()
    for rank in (0, 1, 1):
        cluster.vote(rank)
    assert cluster.logged("step", "step") == [1, 2]
    cluster.vote(2)
    assert cluster.logged("step", "step") == [1, 2, 3]
    assert [len(worker.got(Commit)) for worker in cluster.workers.values()] == [3, 3, 3]


def test_an_eviction_voids_the_votes_so_far_and_fences_the_rank(make):
    cluster = make()
    cluster.vote(0)
    cluster.lose(2)
    cluster.vote(1, generation=1)
    cluster.vote(2)
    cluster.vote(1)
    assert cluster.job.step == 2 and cluster.members() == [0, 1]
    assert cluster.workers[2].got(End)[0].status == "fenced" and cluster.agent.got(Kill)[0].rank == 2
    cluster.vote(0)
    assert cluster.job.step == 3


def test_ranks_that_disagree_on_the_plan_end_the_job(make):
    cluster = make()
    for rank in range(3):
        cluster.vote(rank, digest=rank)
    assert cluster.ends == [("error", "the ranks disagree on the plan of step 3")] and cluster.job.step == 2


def test_a_replacement_joins_only_at_a_commit_and_only_so_often(make):
    cluster = make(max_restarts=1)
    cluster.lose(1)
    cluster.arrive(1)
    assert cluster.members() == [0, 2]
    cluster.step()
    assert cluster.members() == [0, 1, 2] and cluster.workers[0].got(Commit)[-1].changing
    cluster.lose(1)
    assert [spawn.rank for spawn in cluster.agent.got(Spawn)] == [0, 1, 2, 1]


def test_a_drained_rank_leaves_once_it_is_idle(make):
    cluster = make()
    cluster.job.drain(cluster.job.ranks[0])
    cluster.step()
    assert cluster.workers[1].got(Commit)[-1].leaving == [0] and cluster.members() == [0, 1, 2]
    cluster.step(idle=True)
    assert (
        cluster.members() == [1, 2] and cluster.logged("left", "rank") == [0] and not cluster.logged("failure", "rank")
    )


def test_silence_evicts_after_the_heartbeat_period(make):
    cluster = make(heartbeat_seconds=10)
    cluster.wait(9, rank0="compute", rank2="compute")
    assert cluster.members() == [0, 1, 2]
    cluster.wait(2, rank0="compute", rank2="compute")
    cluster.wait(1)
    assert cluster.members() == [0, 2] and cluster.logged("failure", "cause") == ["no heartbeat for 10 s"]


def test_the_rank_that_others_wait_for_is_evicted_but_a_long_step_is_not(make):
    cluster = make(progress_seconds=5)
    cluster.wait(100, rank0="compute", rank1="compute", rank2="compute")
    assert cluster.members() == [0, 1, 2]
    cluster.wait(1, rank0="communication", rank1="compute", rank2="communication")
    assert cluster.logged("failure", "rank") == [1]


@pytest.mark.parametrize(("has_worked", "plug_in", "evicted"), [(True, False, 3), (False, False, 0), (True, True, 0)])
def test_all_ranks_may_pause_in_a_first_step_or_a_plug_ins_but_not_in_another(make, has_worked, plug_in, evicted):
    cluster = make()
    cluster.job.record.by_invitation = plug_in
    cluster.step(has_worked=has_worked)
    cluster.clock.now += 100
    for rank in cluster.job.ranks:
        rank.stepping, rank.heard = True, cluster.clock.now
    cluster.referee.tick()
    assert len(cluster.logged("failure", "rank")) == evicted


def test_newcomers_that_crash_or_return_at_once_do_not_end_the_job(make):
    cluster = make(max_restarts=9)
    for _ in range(5):
        cluster.lose(1, Failure.KILLED)
        cluster.arrive(1)
        for _ in range(2):
            cluster.step(report=Report("regroup", 2), has_worked=False)
        cluster.job.ranks[1].samples = range(4)
    cluster.lose(1, Failure.KILLED)
    cluster.referee.exited(cluster.job.ranks[1], 0)
    assert not cluster.ends and len(cluster.logged("failure", "rank")) == 7
    for rank in (1, 0, 2):
        cluster.job.ranks[rank].restarts = 9
        cluster.lose(rank)
    assert cluster.ends[0][0] == "error"


def test_a_broken_generation_blames_nobody_until_rebuilding_has_not_helped(make):
    cluster = make()
    waiting = dict.fromkeys(("rank0", "rank1", "rank2"), "communication")
    for _ in range(6):
        generation = cluster.job.generation
        assert cluster.job.stands(generation) and not cluster.ends
        cluster.job.report_broken(generation, "a network error")
        assert not cluster.job.stands(generation)
        cluster.wait(1, **waiting)
        while cluster.job.purpose == "probe":
            for rank in cluster.job.members.values():
                cluster.referee.probed(rank, cluster.job.generation, passed=True)
            cluster.wait(0.1, **waiting)
    assert cluster.logged("broken", "reason") == ["a network error"] * 5
    assert cluster.ends == [("error", "the ranks are alive but cannot work together: a network error")]
    assert not cluster.logged("failure", "rank")


@pytest.mark.parametrize(
    ("samples", "step_between", "ends"),
    [
        ([None, range(4, 8), range(6, 9)], False, True),
        ([None, range(4), range(4, 8)], False, False),
        ([None, None, None], True, False),
    ],
)
def test_only_failures_that_follow_the_samples_point_to_a_bug(make, samples, step_between, ends):
    cluster = make(world=5)
    for rank, taken in enumerate(samples):
        assert not cluster.ends
        cluster.job.ranks[rank].samples = taken
        cluster.lose(rank, Failure.KILLED)
        cluster.step(report=Report("step", cluster.job.step + 1) if step_between else Report("regroup", 2))
    assert ["positions 6 to 7" in message for _, message in cluster.ends[:1]] == [True] * ends


@pytest.mark.parametrize("world", [1, 2])
def test_wrong_numbers_evict_a_rank_the_second_time_unless_the_job_needs_it(make, world):
    cluster = make(world=world)
    cluster.referee.corrupted(0, 3, "odd")
    assert not cluster.ends and not cluster.logged("failure", "rank")
    cluster.referee.corrupted(0, 4, "odd")
    assert (len(cluster.ends), cluster.logged("failure", "rank")) == ((1, []) if world == 1 else (0, [0]))


class LibraryError(Exception):
    pass


def caused_by(cause):
    error = RuntimeError("the hook failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "failure"),
    [
        (torch.AcceleratorError("something"), Failure.DEVICE),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"), Failure.DEVICE),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"), Failure.DEVICE),
        (LibraryError("Triton Error [CUDA]: an illegal memory access was encountered"), Failure.DEVICE),
        (caused_by(RuntimeError("CUDA error: uncorrectable ECC error encountered")), Failure.HARDWARE),
        (torch.distributed.DistBackendError("NCCL error in: ProcessGroupNCCL.cpp:1970"), Failure.NCCL),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), Failure.MEMORY),
        (torch.AcceleratorError("CUDA error: out of memory"), Failure.MEMORY),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"), Failure.MEMORY),
        (RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu"), Failure.ERROR),
        (AssertionError("Torch not compiled with CUDA enabled"), Failure.ERROR),
    ],
)
def test_errors_are_told_apart_whatever_class_carries_them(error, failure):
    assert classify(error) is failure


@pytest.mark.parametrize("seed", range(200))
def test_a_probe_finds_the_ranks_whose_links_are_down_and_no_other(seed):
    draw = random.Random(seed)
    hosts, per_host = draw.choice([(1, 3), (1, 4), (1, 7), (3, 1), (3, 4), (5, 2), (16, 8)])
    ranks = range(hosts * per_host)
    first = draw.choice(ranks)
    whole_host = hosts > 1 and draw.random() < 0.5
    down = {rank for rank in ranks if rank == first or (whole_host and rank // per_host == first // per_host)}
    probe = LinkProbe({rank: rank // per_host for rank in ranks})
    for _ in range(10):
        for pair in (pairs := probe.next_round()):
            for rank in pair:
                probe.report(rank, passed=down.isdisjoint(pair) or (whole_host and down.issuperset(pair)))
        if not pairs:
            break
    assert not pairs and probe.faulty == down


def test_a_burst_of_losses_causes_one_regrouping_and_nothing_commits_meanwhile(make):
    cluster = make(world=8)
    for rank in (4, 5, 7):
        cluster.referee.evict(cluster.job.ranks[rank], "lost")
        cluster.step()
        cluster.wait(0.9 * BURST_SECONDS)
        assert len(cluster.generations()) == 1 and not cluster.job.stands(1)
    cluster.wait(0.2 * BURST_SECONDS)
    _, second = cluster.generations()
    assert second.absent == second.changed == [4, 5, 7] and cluster.job.step == 2


def test_ranks_that_froze_together_cause_one_regrouping(make):
    """Their last heartbeats were up to one period apart, and so are their evictions."""
    cluster = make(world=5, heartbeat_seconds=10)
    live = {"rank0": "compute", "rank1": "compute", "rank2": "compute"}
    cluster.wait(1, rank3="compute", **live)
    cluster.wait(9.5, **live)
    cluster.wait(0.2, **live)
    assert cluster.logged("failure", "rank") == [4] and len(cluster.generations()) == 1
    cluster.wait(0.4, **live)
    cluster.wait(0.1, **live)
    assert [generation.absent for generation in cluster.generations()] == [[], [3, 4]]


def test_no_communicator_is_kept_when_no_rank_is_to_blame(make):
    cluster = make()
    cluster.lose(2)
    cluster.job.report_broken(2, "a network error")
    cluster.wait(1)
    assert [generation.changed for generation in cluster.generations()] == [None, [2], None]


@pytest.mark.parametrize(("world", "listed"), [(1024, range(1024)), (1025, range(1017, 1025))])
def test_events_list_every_rank_only_up_to_1024(make, world, listed):
    cluster = make(world=world)
    cluster.step(report=Report("step", 3, loads=[[1, 2]]), routed=5)
    step, load = cluster.events[-2:]
    assert step["cpu_seconds"] == {str(rank): rank for rank in listed} and len(load["dispatched"]) == len(listed)
    assert (step.get("mean_cpu_seconds"), load.get("mean_dispatched")) == ((512, 5) if world > 1024 else (None, None))
    assert max(map(len, cluster.workers[0].messages)) < 300


def test_messages_keep_a_file_name_that_is_not_utf8():
    message = End("error", b"cannot read caf\xe9.txt".decode(errors="surrogateescape"))
    assert decode(encode(message)) == message


def test_messages_keep_numbers_that_are_not_finite():
    message = Vote(1, 1, Report("step", 1, layout={"ratio": float("inf")}))
    assert decode(encode(message)).report == message.report


@pytest.mark.parametrize("line", [b"", b"GET / HTTP/1.1", b"Kill [1]", b'Kill ["a", 1]'])
def test_what_is_not_a_message_is_refused(line):
    with pytest.raises(ValueError):
        decode(line)
