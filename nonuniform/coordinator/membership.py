"""Agreement. One thread of one process orders all commits and all changes of membership."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict

from nonuniform.checkpoint.commit import CheckpointCommitter
from nonuniform.config.schema import Settings
from nonuniform.coordinator.devices import Choice, Devices
from nonuniform.coordinator.faults import fault_event, unfired
from nonuniform.coordinator.health import Rank, is_failing, progress_deadline, silent, stuck
from nonuniform.coordinator.journal import Journal
from nonuniform.coordinator.protocol import Commit, End, Kill, NewGeneration, Spawn, Vote
from nonuniform.errors import InputError
from nonuniform.message import Message, encode
from nonuniform.metrics.events import EventLog, read_events

BURST_SECONDS = 0.02
"""Losses that follow each other within this time cause one regrouping."""
_BLAME_SECONDS = 0.3
"""A failed collective may point at live peers, so the report of the real death gets this long to arrive."""
_MOST_FRUITLESS_REGROUPS = 5


class Membership:
    """A generation is a fixed set of members. A transaction commits when all of them have voted in it."""

    def __init__(
        self, world: int, log: EventLog, end: Callable[[str, str], None], wake: Callable[[], None] = lambda: None
    ) -> None:
        """`end` ends the job with a status and a message. `wake` says that `is_regrouping` has become true."""
        self.log, self._end, self._wake = log, end, wake
        self.journal = Journal(log, world)
        self.ranks = [Rank(number, time.monotonic()) for number in range(world)]
        # The ranks by status. Searching for them at each message would cost the square of the job's size.
        self.members: dict[int, Rank] = {}
        self._ready: set[int] = set()
        self._awaited = set(range(world))
        self.devices = Devices()
        self.generation = self.step = 0
        self.stopping = False
        self.by_invitation = False
        """Whether newcomers wait until the members ask for them."""
        self.own_group = False
        """Whether the script's start-up uses a process group of its own, which cannot outlive a rank."""
        self._began = time.monotonic()
        self._votes: dict[int, Vote] = {}
        self._changed: set[int] = set()
        """The members that have left or joined since the generation began."""
        self._burst: tuple[float, float] | None = None
        """When the first and the last of this generation's lost members went."""
        self._broken: tuple[float, str] | None = None
        self._fruitless = 0
        self._suspect: str | None = None
        self._finishing = self._trained = False
        """Whether some worker's program has returned, and whether a member's has."""
        self._last_loss = ""
        self._step_seconds: deque[float] = deque([0.0], maxlen=100)
        self.configure(Settings())

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.checkpoints = CheckpointCommitter(settings, self.log, self._member_since, self.announce)
        faults = settings.all_faults()
        self.faults = unfired(faults, read_events(settings.output, "fault") if settings.output and faults else ())

    @property
    def is_regrouping(self) -> bool:
        """Whether a member is lost, and a `tick` will start the next generation once no more losses follow."""
        return self._burst is not None

    def announce(self, message: Message) -> None:
        data = encode(message)
        for rank in self.members.values():
            if rank.worker is not None:
                rank.worker.send_encoded(data)

    def start(self, rank: Rank) -> None:
        """Ask for a worker for an empty rank, now or when its agent is there."""
        rank.status = "wanted"
        self._awaited.add(rank.number)
        if (agent := rank.agent) is not None:
            now = time.monotonic()
            fresh = Rank(rank.number, now, "starting", rank.incarnation + 1, rank.restarts, agent, launched=now)
            self.ranks[rank.number] = fresh
            agent.send(Spawn(fresh.number, fresh.incarnation))

    def ready(self, rank: Rank) -> None:
        """A worker has built its model. It joins at the next commit, so that no step is wasted."""
        if self.members.pop(rank.number, None) is not None:  # Its script has made a second job.
            self._regroup_soon()
        rank.status = "ready"
        self._awaited.discard(rank.number)
        self._ready.add(rank.number)
        self._regroup_if_idle()

    def vote(self, rank: Rank, vote: Vote) -> None:
        if vote.generation == self.generation and rank.status == "member" and self._burst is None:
            self._votes[rank.number] = vote
            if len(self._votes) == len(self.members):
                self._commit()

    def report_broken(self, generation: int, reason: str) -> None:
        if generation == self.generation and self._broken is None:
            self._broken = (time.monotonic(), reason)

    def stands(self, generation: int) -> bool:
        """Whether `generation` is the current one, has all its members, and has not been reported broken."""
        return generation == self.generation and self._broken is None and self._burst is None

    def fired(self, index: int, step: int) -> None:
        if (fault := self.faults.pop(index, None)) is not None:
            self.log.emit("fault", **fault_event(fault, index, step))

    def drain(self, rank: Rank) -> None:
        """Have a rank hand over its units and leave. If nobody would stay, the job saves and stops."""
        if rank.status == "member" and not rank.leaving:
            rank.leaving = True
            self.log.emit("drain", rank=rank.number, step=self.step + 1)
        elif rank.status not in ("member", "empty"):
            self._vacate(rank, "stopped", "it was drained")
            self._regroup_if_idle()

    def stop(self) -> None:
        self.stopping = True
        if not self.members:
            self._end("stopped", "stopped before training")

    def evict(self, rank: Rank, cause: str, suspect: bool = False) -> None:
        """Remove a failed rank. `suspect` marks a failure that a bug could cause on any rank."""
        if rank.status == "empty":
            return
        self.log.emit("failure", rank=rank.number, step=self.step + 1, cause=cause)
        self._last_loss = f"rank {rank.number}: {cause}"
        if self.own_group and not self.generation:
            return self._end("error", f"{self._last_loss}, while the script's own process group was in use")
        if suspect and self._suspect is not None:
            both = f"{self._suspect}; {self._last_loss}"
            return self._end("error", f"two ranks failed in step {self.step + 1}, which points to a bug ({both})")
        if suspect:
            self._suspect = self._last_loss
        if rank.status == "member":
            self._regroup_soon()
        self._vacate(rank, "fenced", cause)
        if rank.agent is not None:
            rank.agent.send(Kill(rank.number, rank.incarnation))
        wanted = not (rank.leaving or self.stopping or self._finishing)
        if wanted and rank.restarts < self.settings.resilience.max_restarts:
            rank.restarts += 1
            self.start(rank)
        self._regroup_if_idle()

    def corrupted(self, number: int | None, step: int, what: str) -> None:
        """Log wrong numbers. The second time that they come from one worker, it is evicted."""
        self.log.emit("corruption", rank=number, step=step, what=what)
        if number in self.members:
            rank = self.members[number]
            rank.corruptions += 1
            if rank.corruptions > 1:
                self.evict(rank, f"it has produced wrong numbers again ({what})")

    def finish(self, rank: Rank) -> None:
        """A worker's program has returned."""
        self._finishing = True
        if rank.status == "member":
            self._trained = True
            self._regroup_soon()
        self._vacate(rank, "done", "")
        self._regroup_if_idle()

    def tick(self) -> None:
        """Apply the deadlines."""
        now, limits = time.monotonic(), self.settings.resilience
        for rank, cause in list(silent(self.ranks, limits, now)):
            self.evict(rank, cause)
        if not self.members and now - self._began > limits.startup_seconds:
            for rank in (rank for rank in self.ranks if rank.status == "wanted"):
                self.evict(rank, f"its host did not report within {limits.startup_seconds:g} s")
        if self._burst is None:
            self._evict_the_stuck(now)
        if self._burst is not None:
            first, last = self._burst
            more_coming = now - last < BURST_SECONDS or any(is_failing(m, limits, now) for m in self.members.values())
            if not more_coming or now - first > limits.heartbeat_seconds:
                self._regroup()
        elif self._broken is not None and now - self._broken[0] > _BLAME_SECONDS:
            self._fruitless += 1
            if self._fruitless > _MOST_FRUITLESS_REGROUPS:
                return self._end("error", f"the ranks are alive but cannot work together: {self._broken[1]}")
            self._regroup()

    def _evict_the_stuck(self, now: float) -> None:
        limits = self.settings.resilience
        deadline = progress_deadline(limits, max(self._step_seconds))
        for number in self.checkpoints.holding_up() & self.members.keys():
            rank = self.members[number]
            if rank.activity == "communication" and now - rank.progressed > deadline:
                return self._end(
                    "error", f"rank {number} did not call job.save when others did; all ranks must call it"
                )
        culprits = stuck(self.members.values(), deadline, limits, now)
        if culprits == []:
            self.report_broken(self.generation, f"all ranks waited for each other for {deadline:g} s")
        for rank in culprits or ():
            cause = f"no progress in {rank.activity} for {now - rank.progressed:.0f} s while its peers waited"
            self.evict(rank, cause, suspect=True)

    def _commit(self) -> None:
        votes, self._votes = self._votes, {}
        if len({vote.digest for vote in votes.values()}) > 1:
            return self._end("error", f"the ranks disagree on the plan of step {self.step + 1}")
        report = next(vote.report for vote in votes.values() if vote.report is not None)
        self.journal.record(report, votes)
        stepped = report.kind == "step"
        if stepped:
            self._suspect, self._fruitless = None, 0
            self._step_seconds.append(self.journal.last_step["seconds"])
        if report.kind != "validation":
            self.step = report.step
        if report.saved:
            self.checkpoints.newest = self.step
        if report.kind != "interlude":
            for rank in self.members.values():
                rank.commits += 1

        leaving = [rank for rank in self.members.values() if rank.leaving]
        self.stopping |= len(leaving) == len(self.members)
        if self.stopping:
            leaving = []
        released = [rank for rank in leaving if votes[rank.number].idle]
        for rank in released:
            self.log.emit("left", rank=rank.number, step=self.step)
            self._vacate(rank, "done", "it was drained")
        changing = bool(released) or (bool(self._ready) and (report.invite or not self.by_invitation))
        self.announce(
            Commit(
                leaving=sorted(rank.number for rank in leaving if rank.status == "member"),
                save=stepped and self.checkpoints.due(self.step),
                saved=self.checkpoints.newest == self.step,
                stop=self.stopping,
                changing=changing,
                waiting=bool(self._ready),
            )
        )
        if changing:
            self._regroup(report.invite)
        for index, fault in list(self.faults.items()):
            if fault.action == "rejoin" and fault.step <= self.step + 1 and self.ranks[fault.rank].status == "empty":
                self.fired(index, self.step + 1)
                self.start(self.ranks[fault.rank])

    def _vacate(self, rank: Rank, status: str, message: str) -> None:
        if rank.worker is not None:
            rank.worker.send(End(status, message))
        if self.members.pop(rank.number, None) is not None:
            self._changed.add(rank.number)
        self._ready.discard(rank.number)
        self._awaited.discard(rank.number)
        rank.status, rank.worker = "empty", None
        self.checkpoints.review()

    def _regroup_soon(self) -> None:
        now = time.monotonic()
        self._burst = (self._burst[0] if self._burst else now, now)
        self._wake()

    def _regroup_if_idle(self) -> None:
        if not self.members:
            self._regroup()

    def _regroup(self, invited: bool = False) -> None:
        """Abort whatever is under way, and start a generation with every worker that is ready."""
        self._votes, self._broken, self._burst = {}, None, None
        if self._trained:
            for latecomer in (rank for rank in self.ranks if rank.status != "empty" and not rank.commits):
                self._vacate(latecomer, "done", "the job has finished")
        if not self.members and self._awaited:
            return
        self.generation += 1
        now = time.monotonic()
        if invited or not (self.by_invitation and self.members):
            while self._ready:
                rank = self.ranks[self._ready.pop()]
                rank.status, rank.admitted, rank.invited, rank.heard = "member", self.generation, invited, now
                self.members[rank.number] = rank
                self._changed.add(rank.number)
        for rank in self.ranks:
            rank.progressed = now
        if not self.members:
            if self._finishing:
                return self._end("stopped" if self.stopping else "done", "")
            return self._end("error", f"no rank is left; the last was {self._last_loss}")
        try:
            choice = self.devices.choice or self._choose_backend()
        except InputError as error:
            return self._end("refused", str(error))
        changed, self._changed = sorted(self._changed), set()
        leaving = sorted(number for number, rank in self.members.items() if rank.leaving)
        self.announce(
            NewGeneration(
                number=self.generation,
                absent=[rank.number for rank in self.ranks if rank.status != "member"],
                # If no member has changed, some communicator is at fault. If most have, few could be kept.
                changed=changed if 0 < len(changed) < len(self.members) else None,
                leaving=leaving if len(leaving) < len(self.members) else [],
                invited={number: rank.admitted for number, rank in self.members.items() if rank.invited},
                step=self.step,
                choice=choice,
            )
        )

    def _choose_backend(self) -> Choice:
        choice = self.devices.choose(self.settings.parallel.backend)
        self.log.emit("backend", **asdict(choice))
        if choice.shared:
            self.log.emit("warning", message=f"ranks share GPUs, over {choice.backend}: that suits tests, not speed")
        return choice

    def _member_since(self, rank: int, generation: int) -> bool:
        return rank in self.members and self.members[rank].admitted <= generation
