"""Agreement. One thread of one process orders all commits and all changes of membership."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Literal

from nonuniform.checkpoint.commit import CheckpointCommitter, Verdict, Written
from nonuniform.config.schema import Settings
from nonuniform.coordinator.devices import Choice, Devices
from nonuniform.coordinator.faults import Faults
from nonuniform.coordinator.health import Rank, is_failing
from nonuniform.coordinator.journal import Journal
from nonuniform.coordinator.policy import Trail
from nonuniform.coordinator.protocol import Commit, End, NewGeneration, Record, Report, Spawn, Vote
from nonuniform.errors import InputError
from nonuniform.message import Message, encode
from nonuniform.metrics.events import EventLog

BURST_SECONDS = 0.02
"""Losses that follow each other within this time cause one regrouping."""


class Membership:
    """A generation is a fixed set of members. A transaction commits when all of them have voted in it.

    It carries out changes. `Referee` decides which ranks have failed, and what follows.
    """

    def __init__(
        self,
        world: int,
        log: EventLog,
        end: Callable[[str, str], None],
        wake: Callable[[], None] = lambda: None,
        die: Callable[[], None] = lambda: None,
    ) -> None:
        """`end` ends the job with a status and a message. `wake` says that `is_regrouping` has become true.

        `die` is for the injected fault `kill_coordinator`.
        """
        self.log, self.end, self._wake = log, end, wake
        self.journal = Journal(log, world)
        self.record = Record()
        self.ranks = [Rank(number, time.monotonic()) for number in range(world)]
        # The ranks by status. Searching for them at each message would cost the square of the job's size.
        self.members: dict[int, Rank] = {}
        self._ready: set[int] = set()
        self.awaited = set(range(world))
        self.devices = Devices()
        self.faults = Faults(log, die)
        self.trail = Trail()
        self.epoch = 1
        self.generation = self.step = self.commits = 0
        self.has_regrouped = False
        """Whether anything has committed in this generation."""
        self.broken: tuple[float, str] | None = None
        """When a member first reported this generation broken, and why."""
        self.breaks = 0
        """The generations that have broken with no rank lost, since the last step."""
        self.last_loss = ""
        self.step_seconds: deque[float] = deque([0.0], maxlen=100)
        self.purpose: Literal["train", "probe", "save"] = "train"
        self._votes: dict[int, Vote] = {}
        self._changed: set[int] = set()
        """The members that have left or joined since the generation began."""
        self._burst: tuple[float, float] | None = None
        """When the first and the last of this generation's lost members went."""
        self._reason: str | None = None
        self.configure(Settings())

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.checkpoints = CheckpointCommitter(settings, self.log, self._may_write, self.announce)
        self.checkpoints.on_verdict = self._end_if_saved
        self.faults.schedule(settings, self.record.fired)
        later = range(len(self.ranks), settings.parallel.capacity)
        self.ranks += [Rank(number, time.monotonic(), "empty") for number in later]

    def current_record(self) -> Record:
        """A copy, since a successor has yet to read the figures that it was handed in `record`."""
        longest = max(self.step_seconds)
        return replace(
            self.record,
            generation=self.generation,
            stepped=self.step > 0,
            choice=self.devices.choice,
            newest=self.checkpoints.newest,
            fired=self.faults.fired,
            longest_step=1 << (math.ceil(longest) - 1).bit_length() if longest > 1 else 0,
        )

    @property
    def is_regrouping(self) -> bool:
        """Whether a `tick` will start the next generation once no more losses follow."""
        return self._burst is not None

    def announce(self, message: Message) -> None:
        data = encode(message)
        for rank in self.members.values():
            if rank.worker is not None:
                rank.worker.send_encoded(data)

    def start(self, rank: Rank) -> None:
        """Ask for a worker for an empty rank, now or when its agent is there."""
        rank.status = "wanted"
        self.awaited.add(rank.number)
        if rank.agent is not None:
            fresh = self.ranks[rank.number] = rank.successor(time.monotonic())
            fresh.tell_agent()
            rank.agent.send(Spawn(fresh.number, fresh.incarnation))

    def repair(self, rank: Rank) -> None:
        """Like `start`, for a rank that somebody has mended or moved."""
        rank.device_errors = 0
        self.start(rank)

    def ready(self, rank: Rank) -> None:
        """A worker has built its model. It joins at the next commit, so that no step is wasted."""
        if self.members.pop(rank.number, None) is not None:  # Its script has made a second job.
            self.regroup_soon()
        rank.status = "ready"
        self.awaited.discard(rank.number)
        self._ready.add(rank.number)
        self.regroup_if_idle()

    def vote(self, rank: Rank, vote: Vote) -> None:
        if vote.generation == self.generation and rank.status == "member" and self._burst is None:
            if vote.has_worked and not rank.has_worked:  # A newcomer has taken up its share.
                self.record.plain_shares = False
            self._votes[rank.number], rank.has_worked = vote, vote.has_worked
            if len(self._votes) == len(self.members):
                votes, self._votes = self._votes, {}
                self.commit(votes, next(vote.report for vote in votes.values() if vote.report is not None))

    def report_broken(self, generation: int, reason: str) -> None:
        if generation == self.generation and self.broken is None:
            self.broken = (time.monotonic(), reason)

    def stands(self, generation: int) -> bool:
        """Whether `generation` is the current one, has all its members, and has not been reported broken."""
        return generation == self.generation and self.broken is None and self._burst is None

    def drain(self, rank: Rank) -> None:
        """Have a rank hand over its units and leave. If nobody would stay, the job saves and stops."""
        if rank.status == "member" and rank.refusal is not None and 0 <= self.step - rank.refused_after < 2:
            # The leader plans only when the list of leaving ranks changes, and has yet to see it without this one.
            self._warn_of_refusal(rank)
        elif rank.status == "member" and not rank.leaving:
            rank.leaving, rank.refusal = True, None
            rank.tell_agent()
            self.log.emit("drain", rank=rank.number, step=self.step + 1)
        elif rank.status not in ("member", "empty"):
            self.vacate(rank, End("stopped", "it was drained"))
            self.regroup_if_idle()

    def refuse_drain(self, rank: Rank, reason: str) -> None:
        if rank.status == "member" and rank.leaving:
            rank.leaving, rank.refusal = False, reason
            rank.refused_after = self.step
            rank.tell_agent()
            self._warn_of_refusal(rank)

    def stop(self) -> None:
        self.record.stopping = True
        if not self.members:
            self.end("stopped", "stopped before training")

    def halt(self, status: str, message: str) -> None:
        """End the job, once the members have saved the committed state if that is in no checkpoint."""
        ending = self.record.ending = self.record.ending or (status, message)
        if self.settings.output is None or self.step in (0, self.checkpoints.newest) or not self.members:
            self.end(*ending)
        elif self.purpose != "save":
            self.regroup_soon()

    def finish(self, rank: Rank) -> None:
        """A worker's program has returned, or has left the job."""
        self.record.finishing = rank.finished = True
        if rank.status == "member":
            self.record.trained = True
            self.regroup_soon()
        self.vacate(rank, End("done", ""))
        self.regroup_if_idle()

    def tick(self, now: float) -> None:
        """Start the next generation, if a burst of losses is over."""
        if self._burst is None:
            return
        limits, (first, last) = self.settings.resilience, self._burst
        more_coming = now - last < BURST_SECONDS or any(is_failing(m, limits, now) for m in self.members.values())
        if not more_coming or now - first > limits.heartbeat_seconds:
            self.regroup()

    def commit(self, votes: Mapping[int, Vote], report: Report, logged: bool = False) -> None:
        """Commit the transaction that all members have voted for. `logged` says that an earlier coordinator has."""
        if len({vote.digest for vote in votes.values()}) > 1:
            return self.end("error", f"the ranks disagree on the plan of step {self.step + 1}")
        if not logged:
            self.journal.record(report, votes)
        self._advance(report, votes)
        record = self.record
        leaving = [rank for rank in self.members.values() if rank.leaving]
        record.stopping |= len(leaving) == len(self.members)
        if record.stopping:
            leaving = []
        released = [rank for rank in leaving if rank.number in votes and votes[rank.number].idle]
        for rank in released:
            self.log.emit("left", rank=rank.number, step=self.step)
            self.vacate(rank, End("done", "it was drained"))
        stepped, saved = report.kind == "step", self.checkpoints.newest == self.step
        at_risk = self.trail.wants_save(self.step) and self.settings.output is not None and self.step > 0 and not saved
        commit = Commit(
            leaving=sorted(rank.number for rank in leaving if rank.status == "member"),
            save=stepped and (self.checkpoints.due(self.step) or at_risk),
            saved=saved,
            stop=record.stopping,
            changing=bool(released) or (bool(self._ready) and (report.invite or not record.by_invitation)),
            waiting=bool(self._ready),
            number=self.commits,
            step=self.step,
            save_first=at_risk,
        )
        if stepped:
            self.faults.during_commit(self.step, self.members, commit)
        self.announce(commit)
        if commit.changing:
            self.regroup(report.invite)
        for number in self.faults.rejoins(self.step + 1, lambda number: self.ranks[number].status == "empty"):
            self.repair(self.ranks[number])

    def vacate(self, rank: Rank, end: End | None) -> None:
        """Take a rank's worker out of the job, and tell it `end`."""
        if rank.worker is not None and end is not None:
            rank.worker.send(end)
        if self.members.pop(rank.number, None) is not None:
            self._changed.add(rank.number)
        self._ready.discard(rank.number)
        self.awaited.discard(rank.number)
        rank.status, rank.worker = "empty", None
        rank.tell_agent()
        self.checkpoints.review()

    def regroup_soon(self, reason: str | None = None) -> None:
        """Let nothing more commit in this generation. `reason` is for the log."""
        now = time.monotonic()
        self._burst = (self._burst[0] if self._burst else now, now)
        self._reason = self._reason or reason
        self._wake()

    def regroup_if_idle(self) -> None:
        if not self.members:
            self.regroup()

    def regroup(self, invited: bool = False, pairs: Sequence[tuple[int, int]] = ()) -> None:
        """Abort what is under way, and start a generation with every worker that is ready, or a probe of `pairs`."""
        record = self.record
        reason = self._reason or (self.broken and self.broken[1])
        if reason and self.purpose == "train" and not (record.finishing or record.ending):
            self.log.emit("broken", generation=self.generation, step=self.step + 1, reason=reason)
        self._votes, self.broken, self._burst, self._reason = {}, None, None, None
        self.purpose = "save" if record.ending else "probe" if pairs else "train"
        if record.trained:
            for latecomer in (rank for rank in self.ranks if rank.status != "empty" and not rank.commits):
                self.vacate(latecomer, End("done", "the job has finished"))
        if not self.members and self.awaited and not record.ending:
            return
        self.generation, self.has_regrouped = self.generation + 1, False
        if self.purpose == "train" and (invited or not (record.by_invitation and self.members)):
            self._admit(invited)
        if not self.members:
            return self.end(*self._outcome())
        try:
            choice = self.devices.choice or self._choose_backend()
        except InputError as error:
            return self.end("refused", str(error))
        now = time.monotonic()
        for rank in self.ranks:
            rank.progressed, rank.samples = now, None
        if self.members.keys() <= set(record.parked):
            record.parked = []
        changed, self._changed = sorted(self._changed), set()
        leaving = sorted(number for number, rank in self.members.items() if rank.leaving)
        staying = self.members.keys() - {*leaving, *record.parked}
        self.announce(
            NewGeneration(
                number=self.generation,
                absent=[rank.number for rank in self.ranks if rank.status != "member"],
                # If no member has changed, some communicator is at fault. If most have, few could be kept.
                changed=changed if 0 < len(changed) < len(self.members) and self.purpose == "train" else None,
                leaving=leaving if staying else [],
                invited={number: rank.admitted for number, rank in self.members.items() if rank.invited},
                step=self.step,
                choice=choice,
                world=len(self.ranks),
                epoch=self.epoch,
                commits=self.commits,
                purpose=self.purpose,
                pairs=pairs,
                parked=record.parked,
                plain_shares=record.plain_shares,
                watched=self.trail.step,
            )
        )
        self.checkpoints.review()

    def _warn_of_refusal(self, rank: Rank) -> None:
        self.log.emit("warning", message=f"the drain of rank {rank.number} is refused: {rank.refusal}")

    def _advance(self, report: Report, votes: Mapping[int, Vote]) -> None:
        self.commits, self.has_regrouped = self.commits + 1, True
        if report.kind in ("step", "skipped"):
            self.breaks = 0
            self.trail.committed(report.step + (report.kind == "skipped"))
            self.step_seconds.append(max(vote.seconds for vote in votes.values()))
        if report.kind != "validation":
            self.step = report.step
        if report.saved:
            self.checkpoints.newest = self.step
        if report.kind != "interlude":
            for rank in self.members.values():
                rank.commits += 1

    def _admit(self, invited: bool) -> None:
        now, size = time.monotonic(), self.settings.parallel.replica_size
        repaired = {number // size for number in self._ready}
        self.record.parked = [number for number in self.record.parked if number // size not in repaired]
        while self._ready:
            rank = self.ranks[self._ready.pop()]
            rank.status, rank.admitted, rank.invited, rank.heard = "member", self.generation, invited, now
            self.members[rank.number] = rank
            self._changed.add(rank.number)

    def _outcome(self) -> tuple[str, str]:
        """How a job ends that has no member left."""
        if self.record.ending is not None:
            return self.record.ending
        if self.record.finishing:
            return "stopped" if self.record.stopping else "done", ""
        return "error", f"no rank is left; {self.trail.describe() or f'the last was {self.last_loss}'}"

    def _choose_backend(self) -> Choice:
        choice = self.devices.choose(self.settings.parallel.backend)
        self.log.emit("backend", **asdict(choice))
        if choice.shared:
            self.log.emit("warning", message=f"ranks share GPUs, over {choice.backend}: that suits tests, not speed")
        return choice

    def _may_write(self, rank: int, generation: int) -> bool:
        """Whether a checkpoint that began in `generation` may still wait for `rank`."""
        if self.purpose == "save" and generation < self.generation:
            return False  # The rank that has raised an error may never have begun it.
        return rank in self.members and self.members[rank].admitted <= generation

    def _end_if_saved(self, request: Written, verdict: Verdict) -> None:
        if self.record.ending is not None and verdict.verdict != "retry" and request.step == self.step:
            self.end(*self.record.ending)
