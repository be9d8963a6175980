"""Goodput: every second of a run is either useful or lost to one cause."""

from collections import defaultdict
from dataclasses import dataclass

from moe.report.log import End, Event, Migration, Rewind, Start, Step
from moe.report.timeline import Timeline

CAUSES = {
    "startup": "Start-up and shut-down",
    "recovery": "Recovery stalls",
    "degraded": "Running degraded",
    "migration": "Exposed migration",
    "redone": "Redone steps",
    "downtime": "Downtime between launches",
}


@dataclass(frozen=True)
class Goodput:
    """`useful` and `lost`, in seconds, add up to `wall`."""

    wall: float
    useful: float
    lost: dict[str, float]
    estimated: bool  # some launch had no healthy step to measure the pace on

    @property
    def fraction(self) -> float:
        return self.useful / self.wall if self.wall else 0.0


@dataclass(slots=True)
class Stretch:
    """Unbroken time in one state (`healthy` or a cause), with the steps that committed in it."""

    state: str
    world: int
    working: int
    begin: float
    end: float
    first: int = 1
    last: int = 0  # lowered when steps are undone
    work: float = 0.0  # tokens
    undone: float = 0.0  # the part of `work` that was thrown away later
    exposed: float = 0.0  # seconds spent waiting for migrations

    @property
    def seconds(self) -> float:
        return self.end - self.begin


class CheckpointCommitter:
    """Books the time from each commit to the next. It grows with changes of state, not with steps."""

    def __init__(self, timeline: Timeline) -> None:
        self.stretches: list[Stretch] = []
        self._timeline = timeline
        self._standing: list[Stretch] = []  # those with steps not undone, in step order
        self._migrations: list[Migration] = []  # waiting for their last step
        self._stall: str | None = None  # why the next commit will be late
        self._booked: float | None = None  # time is booked up to here
        self._time = 0.0

    def add(self, event: Event) -> None:
        """Call after the timeline has seen `event`."""
        if isinstance(event, Step):
            self._step(event)
        elif isinstance(event, Start):
            if self._booked is None:
                self._booked = event.time
            self._idle(self._stall or "startup", self._time)
            self._idle("downtime", event.time)
            self._stall = "startup"
        elif isinstance(event, End):
            self._idle(self._stall or "startup", event.time)
            self._stall = "downtime"
        elif isinstance(event, Migration):
            self._migrations.append(event)
            self._charge_migrations()
        elif isinstance(event, Rewind):
            self._undo(event.step)
        if event.event in ("failure", "rollback", "left", "corruption", "skipped", "coordinator"):
            self._stall = self._stall or "recovery"
        self._time = event.time

    def close(self) -> Goodput:
        self._idle(self._stall or "startup", self._time if self._stall else 0.0)
        lost = dict.fromkeys(CAUSES, 0.0)
        groups: dict[int, dict[str, list[Stretch]]] = defaultdict(lambda: defaultdict(list))
        for stretch in self.stretches:
            groups[stretch.world][stretch.state].append(stretch)
        useful, estimated = 0.0, False
        for states in groups.values():  # a job relaunched at another size has another pace
            pace = _healthy_pace(states)
            estimated |= pace > 0 and "healthy" not in states
            for state, stretches in states.items():
                seconds = sum(each.seconds for each in stretches)
                work = sum(each.work for each in stretches)
                earned = min(work * pace, seconds)
                redone = earned * sum(each.undone for each in stretches) / (work or 1)
                exposed = min(sum(each.exposed for each in stretches), seconds - earned)
                useful += earned - redone
                lost["redone"] += redone
                lost["migration"] += exposed
                if state != "healthy":
                    lost[state] += seconds - earned - exposed
        return Goodput(sum(each.seconds for each in self.stretches), useful, lost, estimated)

    def _step(self, step: Step) -> None:
        self._undo(step.step - 1)  # a relaunch without a checkpoint starts again with no other notice
        world, working = self._timeline.world, self._timeline.working
        last = self.stretches[-1] if self.stretches else None
        regrouped = last is not None and last.working != working
        steady = "healthy" if self._timeline.healthy else "degraded"
        state = self._stall or ("recovery" if regrouped else steady)
        if not (last and last.state == state == steady and last.last == step.step - 1 and not last.undone):
            last = self._open(state, step.time)
            last.world, last.working, last.first = world, working, step.step
            self._standing.append(last)
        last.end, last.last = step.time, step.step
        last.work += step.work
        self._booked, self._stall = step.time, None
        if self._migrations:
            self._charge_migrations()

    def _idle(self, state: str, until: float) -> None:
        if self._booked is not None and until > self._booked:
            self._open(state, until)

    def _open(self, state: str, until: float) -> Stretch:
        assert self._booked is not None, "a log opens with a start"
        self.stretches.append(Stretch(state, 0, 0, self._booked, until))
        self._booked = until
        return self.stretches[-1]

    def _undo(self, kept: int) -> None:
        while self._standing and (top := self._standing[-1]).last > kept:
            last = max(kept, top.first - 1)
            top.undone += (top.work - top.undone) * (top.last - last) / (top.last - top.first + 1)
            top.last = last
            if last < top.first:
                self._standing.pop()

    def _charge_migrations(self) -> None:
        """Spread each finished migration's wait evenly over its steps, whose time already includes it."""
        reached = self._standing[-1].last if self._standing else -1
        for move in [move for move in self._migrations if move.last_step <= reached]:
            self._migrations.remove(move)
            each = move.exposed_seconds / max(move.last_step - move.first_step + 1, 1)
            for stretch in reversed(self._standing):
                if stretch.last < move.first_step:
                    break
                shared = min(stretch.last, move.last_step) - max(stretch.first, move.first_step) + 1
                stretch.exposed += each * max(shared, 0)


def _healthy_pace(states: dict[str, list[Stretch]]) -> float:
    """Seconds per token. Without a healthy step, scale the best there is by the share of ranks at work."""
    for state in ("healthy", "degraded", "recovery", "startup"):
        if stretches := [each for each in states.get(state, []) if each.work]:
            shares = [each.working / each.world if each.world else 1 for each in stretches]
            seconds = sum((each.seconds - each.exposed) * share for each, share in zip(stretches, shares, strict=True))
            return max(seconds, 0) / sum(each.work for each in stretches)
    return 0.0
