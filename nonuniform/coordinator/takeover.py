"""How a new coordinator rebuilds a running job from its agents, its workers and its log. See docs/protocol.md."""

import json
import mmap
import time
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from nonuniform.coordinator.health import Rank
from nonuniform.coordinator.listener import Peer
from nonuniform.coordinator.membership import Membership
from nonuniform.coordinator.protocol import AgentHello, Exited, NewGeneration, Past, Record, Report, Slot, WorkerHello
from nonuniform.coordinator.referee import Referee
from nonuniform.coordinator.workers import Workers
from nonuniform.message import Message
from nonuniform.metrics.events import EVENTS, Event

_LOST_HOST_SECONDS = 0.5
"""The wait for the ranks on the host of a coordinator whose lease has ended. They have had all of that time."""
_INCARNATIONS_AN_EPOCH = 1 << 20
_TRANSACTIONS = ("step", "skipped", "validation", "rollback", "resume")


class Takeover:
    """Holds all messages back until everyone has returned, or the time is up."""

    def __init__(self, heartbeat_seconds: float) -> None:
        self._began, self._seconds = time.monotonic(), heartbeat_seconds
        self.agents: dict[Peer, AgentHello] = {}
        self.workers: dict[Peer, WorkerHello] = {}
        self.held: list[tuple[Peer, Message]] = []

    def hold(self, peer: Peer, message: Message) -> None:
        if isinstance(message, AgentHello):
            self.agents[peer] = message
        elif isinstance(message, WorkerHello):
            self.workers[peer] = message
        elif isinstance(message, Exited) and (agent := self.agents.get(peer)) is not None:
            agent.exits = [*agent.exits, message]
        else:
            self.held.append((peer, message))

    def drop(self, peer: Peer) -> None:
        self.agents.pop(peer, None)
        self.workers.pop(peer, None)

    def record(self) -> Record:
        copies = [hello.remembered for hello in self.agents.values() if hello.remembered is not None]
        return max(copies, key=lambda copy: copy.version).record if copies else Record()

    def is_overdue(self, late: float) -> bool:
        """`late` is a time in which this process was not listening."""
        self._began += late
        return time.monotonic() - self._began > self._seconds

    def is_complete(self, elected: bool) -> bool:
        """Whether the job's agents and its living members are back. `elected` says that a lease has ended."""
        if not self.agents:
            return False
        record, slots = self.record(), self._slots()
        claimed = {number for hello in self.agents.values() for number in hello.ranks}
        excused = {number for host in record.orphans for number in host}
        if elected and time.monotonic() - self._began > _LOST_HOST_SECONDS:
            excused |= set(record.hosting) - claimed
        generation = self._generation()
        members = set() if generation is None else set(range(generation.world)) - set(generation.absent)
        launched = set(range(next(iter(self.agents.values())).launch.world))
        if (launched | members) - claimed - excused:
            return False
        occupied = {(number, slot.incarnation) for number, (_, slot) in slots.items() if slot.status == "occupied"}
        # With no generation in sight, any worker may be the one that knows of it.
        return not any(number in members or not members for number, _ in occupied - self._accounted())

    def rebuild(self, job: Membership, referee: Referee, workers: Workers) -> None:
        """Restore the ranks and the members, and settle the transaction that was under way.

        Afterwards `workers` has only those that are not members, and each agent is still to be admitted.
        """
        record, generation = job.record, self._generation()
        job.generation = max(record.generation, generation.number if generation else 0)
        job.devices.choice = generation.choice if generation else record.choice
        job.checkpoints.newest = record.newest
        job.step_seconds.append(record.longest_step)
        job.journal.recall(job.generation)
        missing = self._restore_ranks(job, generation)
        pasts = self._restore_members(job, workers, generation)
        for past in pasts.values():
            for verdict in past.verdicts:
                job.checkpoints.recall(verdict)
        last = _last_transaction(job.settings.output)
        job.step = int(record.stepped and (last["step"] if last else 1))
        if generation is not None and pasts:
            _settle(job, referee, generation, pasts, last)
        accounted = self._accounted()
        for rank in missing:
            if rank.status == "starting" and (rank.number, rank.incarnation) not in accounted:
                referee.evict(rank, "it did not return to the new coordinator")
        if job.generation:
            job.regroup_soon("the coordinator was replaced")

    def _accounted(self) -> set[tuple[int, int]]:
        """The rank and incarnation of each worker that has returned or exited."""
        exits = {(each.rank, each.incarnation) for hello in self.agents.values() for each in hello.exits}
        return exits | {(hello.rank, hello.incarnation) for hello in self.workers.values()}

    def _slots(self) -> dict[int, tuple[Peer, Slot]]:
        """A rank that has moved to another host is in two agents' lists."""
        slots = [(peer, slot) for peer, hello in self.agents.items() for slot in hello.slots]
        return {slot.rank: (peer, slot) for peer, slot in sorted(slots, key=lambda pair: pair[1].incarnation)}

    def _generation(self) -> NewGeneration | None:
        known = [hello.past.generation for hello in self.workers.values() if hello.past and hello.past.generation]
        return max(known, key=lambda generation: (generation.epoch, generation.number), default=None)

    def _restore_ranks(self, job: Membership, generation: NewGeneration | None) -> list[Rank]:
        """Mark every rank that may have a worker as starting. Returns those that were members."""
        now, slots, record = time.monotonic(), self._slots(), job.record
        incarnations = {hello.rank: hello.incarnation for hello in self.workers.values()}
        absent = set(range(len(job.ranks)) if generation is None else generation.absent)
        were_members, unclaimed = [], []
        for rank in job.ranks:
            rank.launched = rank.progressed = now
            if rank.number in slots:
                rank.agent, slot = slots[rank.number]
                _restore_slot(job, rank, slot)
            elif job.generation and (rank.number in incarnations or rank.number not in absent):
                # Whatever its host started before is older than this, and so than its next worker.
                rank.incarnation = incarnations.get(rank.number, job.epoch * _INCARNATIONS_AN_EPOCH)
                rank.status = "starting"
                unclaimed.append(rank.number)
            elif job.generation:
                rank.incarnation, rank.status = job.epoch * _INCARNATIONS_AN_EPOCH, "empty"
            if rank.status == "empty":
                job.awaited.discard(rank.number)
            elif rank.number not in absent:
                were_members.append(rank)
        launch = next(iter(self.agents.values())).launch
        hosts = groupby(unclaimed, lambda number: number * launch.hosts // launch.world)
        record.orphans = [*record.orphans, *(list(ranks) for _, ranks in hosts)]
        record.hosting = []
        return were_members

    def _restore_members(self, job: Membership, workers: Workers, generation: NewGeneration | None) -> dict[int, Past]:
        pasts = {}
        absent = set() if generation is None else set(generation.absent)
        for peer, hello in list(self.workers.items()):
            rank, past = job.ranks[hello.rank], hello.past
            if generation is None or past is None or past.generation is None or hello.rank in absent:
                continue
            if rank.status == "starting" and rank.incarnation == hello.incarnation:
                del self.workers[peer]
                workers.attach(peer, hello)
                rank.status, rank.admitted, rank.commits = "member", past.admitted, past.commits
                rank.invited, rank.has_worked = rank.number in generation.invited, past.has_worked
                job.members[rank.number], pasts[rank.number] = rank, past
                job.awaited.discard(rank.number)
        return pasts


def _restore_slot(job: Membership, rank: Rank, slot: Slot) -> None:
    rank.incarnation, rank.restarts, rank.device_errors = slot.incarnation, slot.restarts, slot.device_errors
    rank.leaving, rank.gpu, rank.visible = slot.leaving, slot.gpu, slot.visible
    rank.status = "starting" if slot.status == "occupied" else "empty"
    if slot.visible is not None:
        job.devices.restore(rank.number, slot.gpu, slot.visible)
    if slot.status == "finished":
        rank.finished = job.record.finishing = True
        job.record.trained |= job.generation > 0


def _settle(
    job: Membership, referee: Referee, newest: NewGeneration, pasts: dict[int, Past], last: Event | None
) -> None:
    """Bring all members to the same commit.

    A member that has voted keeps its update until it is answered. The transaction has committed if any member has
    heard so or the log has it, and it may commit if all have voted. Otherwise no rank of this job has applied it.
    """
    job.commits = max(map(_heard, pasts.values()))
    informed = next(past for past in pasts.values() if _heard(past) == job.commits)
    assert informed.generation is not None
    news = informed.commit if informed.commit and informed.commit.number == job.commits else informed.generation
    job.step = news.step
    job.record.stopping |= informed.commit is not None and informed.commit.stop
    behind = {number: past for number, past in pasts.items() if _heard(past) < job.commits}
    for number in [number for number, past in behind.items() if past.vote is None or _heard(past) < job.commits - 1]:
        del behind[number], pasts[number]
        referee.evict(job.ranks[number], "it has missed a commit that it did not vote for")
    told = next((past.commit for past in pasts.values() if past.commit and past.commit.number == job.commits), None)
    if behind and told is not None:
        for number in behind:
            if (worker := job.ranks[number].worker) is not None:
                worker.send(told)
        return _reconcile_log(job, last)
    voters = behind or pasts
    votes = {number: past.vote for number, past in voters.items() if past.vote is not None}
    reports = [vote.report for vote in votes.values()] + [past.report for past in voters.values()]
    report = next(filter(None, reports), None)
    if report is None or len(votes) < len(voters):
        return _reconcile_log(job, last)
    logged = _is_logged(report, last)
    everyone = len(votes) == newest.world - len(newest.absent)
    in_newest = all(vote.generation == newest.number for vote in votes.values())
    if behind or (in_newest and (everyone or logged)):
        job.commits -= bool(behind)
        return job.commit(votes, report, logged)
    _reconcile_log(job, last)


def _heard(past: Past) -> int:
    """The number of the last commit that a member knows of."""
    return max(past.commit.number if past.commit else 0, past.generation.commits if past.generation else 0)


def _is_logged(report: Report, last: Event | None) -> bool:
    expected = {"event": report.kind, "step": report.step, **report.fields}
    return last is not None and json.dumps({key: last.get(key) for key in expected}) == json.dumps(expected)


def _reconcile_log(job: Membership, last: Event | None) -> None:
    """A host that was lost may have taken the log's last lines with it, or have gone on alone for a while."""
    if last is None or not job.record.stepped:
        return
    if last["step"] > job.step:
        job.log.emit("rollback", step=job.step)
    elif last["step"] < job.step:
        message = (
            f"steps {last['step'] + 1} to {job.step} have committed, but their lines were lost with the coordinator"
        )
        job.log.emit("warning", message=message)


def _last_transaction(run_dir: Path | None) -> Event | None:
    """This launch's last event of that kind. The log is read from its end, since it may be long."""
    if run_dir is None:
        return None
    with (
        suppress(OSError, ValueError),  # The latter if it is empty.
        (run_dir / EVENTS).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        end = len(data)
        while end > 0:
            start = data.rfind(b"\n", 0, end - 1) + 1
            with suppress(ValueError):  # A torn line.
                event = json.loads(data[start:end])
                if event["event"] in ("start", *_TRANSACTIONS):
                    return None if event["event"] == "start" else event
            end = start
    return None
