"""Agreement. One thread of one process orders all commits and all changes of membership."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from nonuniform.checkpoint.commit import CheckpointCommitter
from nonuniform.config.schema import Settings
from nonuniform.coordinator.devices import Choice, Devices
from nonuniform.coordinator.faults import fault_event, unfired
from nonuniform.coordinator.health import Slot, progress_deadline, silent, stuck
from nonuniform.coordinator.journal import Journal
from nonuniform.coordinator.protocol import Message, encode
from nonuniform.errors import InputError
from nonuniform.metrics.events import EventLog, read_events

# A failed collective blames live peers, so the real death notice gets this long to arrive.
_BLAME_SECONDS = 0.3
_MOST_FRUITLESS_REGROUPS = 5


class Membership:
    """A generation is a fixed set of members. A transaction commits when all of them have voted in it."""

    def __init__(self, world: int, log: EventLog, end: Callable[[str, str], None]) -> None:
        self.log, self.journal, self._end = log, Journal(log), end
        self.slots = [Slot(rank, time.monotonic()) for rank in range(world)]
        self.devices = Devices()
        self.generation = self.step = 0
        self.stopping = False
        self.by_invitation = False
        """Whether newcomers wait until the members ask for them."""
        self.own_group = False
        """Whether the script's start-up uses a process group of its own, which cannot outlive a rank."""
        self._began = time.monotonic()
        self._votes: dict[int, Message] = {}
        self._voters = 0
        """The number of members. Counting them at each vote would cost the square of the job's size."""
        self._broken: tuple[float, str] | None = None
        self._fruitless = 0
        self._suspect: str | None = None
        self._finishing = False
        self._last_loss = ""
        self._step_seconds: deque[float] = deque([0.0], maxlen=100)
        self.configure(Settings())

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.checkpoints = CheckpointCommitter(settings, self.log, self._member_since, self.announce)
        faults = settings.all_faults()
        self.faults = unfired(faults, read_events(settings.output, "fault") if settings.output and faults else ())

    @property
    def members(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.status == "member"]

    def announce(self, kind: str, **fields: Any) -> None:
        data = encode(kind, **fields)
        for slot in self.members:
            if slot.worker is not None:
                slot.worker.send_encoded(data)

    def start(self, slot: Slot) -> None:
        """Ask for a worker in an empty slot, now or when its agent is there."""
        slot.status = "wanted"
        if slot.agent is not None:
            agent, restarts, now = slot.agent, slot.restarts, time.monotonic()
            fresh = Slot(slot.rank, now, "starting", slot.incarnation + 1, restarts, agent, launched=now)
            self.slots[slot.rank] = fresh
            agent.send("spawn", rank=fresh.rank, incarnation=fresh.incarnation)

    def ready(self, slot: Slot) -> None:
        """A worker has built its model. It joins at the next commit, so that no step is wasted."""
        slot.status = "ready"
        self._regroup_if_idle()

    def vote(self, slot: Slot, vote: Message) -> None:
        if vote["generation"] == self.generation and slot.status == "member":
            self._votes[slot.rank] = vote
            if len(self._votes) == self._voters:
                self._commit()

    def report_broken(self, generation: int, reason: str) -> None:
        if generation == self.generation and self._broken is None:
            self._broken = (time.monotonic(), reason)

    def stands(self, generation: int) -> bool:
        """Whether `generation` is the current one, and no rank has reported it broken."""
        return generation == self.generation and self._broken is None

    def fired(self, index: int, step: int) -> None:
        if (fault := self.faults.pop(index, None)) is not None:
            self.log.emit("fault", **fault_event(fault, index, step))

    def drain(self, slot: Slot) -> None:
        """Have a rank hand over its units and leave. If nobody would stay, the job saves and stops."""
        if slot.status == "member" and not slot.leaving:
            slot.leaving = True
            self.log.emit("drain", rank=slot.rank, step=self.step + 1)
        elif slot.status not in ("member", "empty"):
            self._vacate(slot, "stopped", "it was drained")
            self._regroup_if_idle()

    def stop(self) -> None:
        self.stopping = True
        if not self.members:
            self._end("stopped", "stopped before training")

    def evict(self, slot: Slot, cause: str, suspect: bool = False) -> None:
        """Remove a failed rank. `suspect` marks a failure that a bug could cause on any rank."""
        if slot.status == "empty":
            return
        self.log.emit("failure", rank=slot.rank, step=self.step + 1, cause=cause)
        self._last_loss = f"rank {slot.rank}: {cause}"
        if self.own_group and not self.generation:
            return self._end("error", f"{self._last_loss}, while the script's own process group was in use")
        if suspect and self._suspect is not None:
            both = f"{self._suspect}; {self._last_loss}"
            return self._end("error", f"two ranks failed in step {self.step + 1}, which points to a bug ({both})")
        self._suspect = self._last_loss if suspect else self._suspect
        was_member, agent = slot.status == "member", slot.agent
        self._vacate(slot, "fenced", cause)
        if agent is not None:
            agent.send("kill", rank=slot.rank, incarnation=slot.incarnation)
        wanted = not (slot.leaving or self.stopping or self._finishing)
        if wanted and slot.restarts < self.settings.resilience.max_restarts:
            slot.restarts += 1
            self.start(slot)
        self._regroup() if was_member else self._regroup_if_idle()

    def finish(self, slot: Slot) -> None:
        """A worker's program has returned. Latecomers have nothing left to join."""
        self._finishing, trained = True, slot.status == "member"
        self._vacate(slot, "done", "")
        for other in self.slots if trained else ():
            if other.status != "empty" and not other.commits:
                self._vacate(other, "done", "the job has finished")
        self._regroup() if trained else self._regroup_if_idle()

    def tick(self) -> None:
        """Apply the deadlines."""
        now, limits = time.monotonic(), self.settings.resilience
        for slot, cause in list(silent(self.slots, limits, now)):
            self.evict(slot, cause)
        if not self.members and now - self._began > limits.startup_seconds:
            for slot in (slot for slot in self.slots if slot.status == "wanted"):
                self.evict(slot, f"its host did not report within {limits.startup_seconds:g} s")
        deadline = progress_deadline(limits, max(self._step_seconds))
        culprits = stuck(self.members, deadline, limits, now)
        if culprits == []:
            self.report_broken(self.generation, f"all ranks waited for each other for {deadline:g} s")
        for slot, seconds in [(slot, now - slot.progressed) for slot in culprits or ()]:
            self.evict(slot, f"no progress in {slot.activity} for {seconds:.0f} s while its peers waited", suspect=True)
        if self._broken is not None and now - self._broken[0] > _BLAME_SECONDS:
            self._fruitless += 1
            if self._fruitless > _MOST_FRUITLESS_REGROUPS:
                return self._end("error", f"the ranks are alive but cannot work together: {self._broken[1]}")
            self._regroup()

    def _commit(self) -> None:
        votes, self._votes = self._votes, {}
        if len({vote["digest"] for vote in votes.values()}) > 1:
            return self._end("error", f"the ranks disagree on the plan of step {self.step + 1}")
        report = next(vote["report"] for vote in votes.values() if vote["report"] is not None)
        self.journal.record(report, votes)
        stepped = report["kind"] == "step"
        if stepped:
            self._suspect, self._fruitless = None, 0
            self._step_seconds.append(self.journal.last_step["seconds"])
        if report["kind"] != "validation":
            self.step = report["step"]
        if report.get("saved"):
            self.checkpoints.newest = self.step

        members = self.members
        for slot in members:
            slot.commits += report["kind"] != "interlude"
        self.stopping |= all(slot.leaving for slot in members)
        released = [slot for slot in members if slot.leaving and votes[slot.rank]["idle"] and not self.stopping]
        for slot in released:
            self.log.emit("left", rank=slot.rank, step=self.step)
            self._vacate(slot, "done", "it was drained")
        waiting, invited = any(slot.status == "ready" for slot in self.slots), report.get("invite", False)
        changing = bool(released) or (waiting and (invited or not self.by_invitation))
        self.announce(
            "commit",
            leaving=[slot.rank for slot in self.members if slot.leaving and not self.stopping],
            save=stepped and self.checkpoints.due(self.step),
            saved=self.checkpoints.newest == self.step,
            stop=self.stopping,
            changing=changing,
            waiting=waiting,
        )
        if changing:
            self._regroup(invited)
        for index, fault in list(self.faults.items()):
            if fault.action == "rejoin" and fault.step <= self.step + 1 and self.slots[fault.rank].status == "empty":
                self.fired(index, self.step + 1)
                self.start(self.slots[fault.rank])

    def _vacate(self, slot: Slot, status: str, message: str) -> None:
        if slot.worker is not None:
            slot.worker.send("end", status=status, message=message)
        slot.status, slot.worker = "empty", None
        self.checkpoints.review()

    def _regroup_if_idle(self) -> None:
        if not self.members:
            self._regroup()

    def _regroup(self, invited: bool = False) -> None:
        """Abort whatever is under way and start a generation with everyone who is there."""
        self._votes, self._broken, now = {}, None, time.monotonic()
        if not self.members and any(slot.status in ("wanted", "starting") for slot in self.slots):
            return
        self.generation += 1
        admitting = invited or not (self.by_invitation and self.members)
        for slot in self.slots:
            if slot.status == "ready" and admitting:
                slot.status, slot.admitted, slot.invited, slot.heard = "member", self.generation, invited, now
            slot.progressed = now
        if not (members := self.members):
            if self._finishing:
                return self._end("stopped" if self.stopping else "done", "")
            return self._end("error", f"no rank is left; the last was {self._last_loss}")
        try:
            choice = self.devices.choice or self._choose_backend()
        except InputError as error:
            return self._end("refused", str(error))
        self._voters = len(members)
        leaving = [slot.rank for slot in members if slot.leaving]
        self.announce(
            "generation",
            number=self.generation,
            members=[slot.rank for slot in members],
            leaving=leaving if len(leaving) < len(members) else [],
            invited={slot.rank: slot.admitted for slot in members if slot.invited},
            step=self.step,
            choice=choice._asdict(),
        )

    def _choose_backend(self) -> Choice:
        choice = self.devices.choose(self.settings.parallel.backend)
        self.log.emit("backend", **choice._asdict())
        if choice.shared:
            self.log.emit("warning", message=f"ranks share GPUs, over {choice.backend}: that suits tests, not speed")
        return choice

    def _member_since(self, rank: int, generation: int) -> bool:
        return self.slots[rank].status == "member" and self.slots[rank].admitted <= generation
