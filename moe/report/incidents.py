"""Everything but ordinary steps, in words."""

from collections import deque
from dataclasses import dataclass

from moe.report.log import (
    Coordinator,
    Corruption,
    End,
    Event,
    Migration,
    Note,
    Power,
    RankEvent,
    Retired,
    Rewind,
    Skipped,
    Start,
    Step,
)

MAX_INCIDENTS = 200  # of each kind
MAX_TEXT = 4000


@dataclass
class Incident:
    number: int
    time: float
    kind: str
    step: int | None
    rank: int | None
    text: str
    stall: float | None = None  # seconds to the next commit


class Incidents:
    """The latest incidents. Routine checkpoints, migrations and boosts do not crowd out failures."""

    def __init__(self) -> None:
        self.count = 0
        self._kept: dict[bool, deque[Incident]] = {
            routine: deque(maxlen=MAX_INCIDENTS // 10 if routine else MAX_INCIDENTS) for routine in (False, True)
        }
        self._unrecovered: deque[Incident] = deque(maxlen=MAX_INCIDENTS)
        self._stepped = False

    def add(self, event: Event) -> None:
        if isinstance(event, Step):
            self._stepped = True
            while self._unrecovered:
                failure = self._unrecovered.pop()
                failure.stall = event.time - failure.time
            return
        if isinstance(event, Start):
            self._stepped = False
        text = _describe(event)
        if text is None or (event.event in ("worker", "coordinator") and not self._stepped):  # the launch says as much
            return
        step = event.last_step if isinstance(event, Migration) else getattr(event, "step", None)
        incident = Incident(self.count, event.time, event.event, step, getattr(event, "rank", None), text[:MAX_TEXT])
        self.count += 1
        self._kept[event.event in ("checkpoint", "migration", "power")].append(incident)
        if event.event == "failure":
            self._unrecovered.append(incident)

    def latest(self) -> list[Incident]:
        return sorted([*self._kept[False], *self._kept[True]], key=lambda incident: incident.number)


def _describe(event: Event) -> str | None:
    match event:
        case Start(world=world):
            return f"launched with {world:,} ranks" if world else "launched"
        case End(status=status, message=message):
            return f"{status}: {message}" if message else status
        case Rewind(step=step):
            return f"returned to the checkpoint of step {step:,}"
        case Migration():
            steps = event.last_step - event.first_step + 1
            return (
                f"{event.bytes / 1e6:,.1f} MB moved in {steps:,} step{'s' * (steps != 1)}, "
                f"{event.exposed_seconds:.3f} s exposed"
            )
        case Power(status=status, factor=factor, message=message):
            return f"{factor:.2f}x power, {status.replace('_', ' ')}: {message}"
        case Corruption(what=what):
            return what
        case Skipped(first_sample=first, samples=samples):
            return f"left out the samples at positions {first:,} to {first + samples - 1:,}, which were not finite"
        case Retired():
            return "its device keeps failing, so it gets no more replacements"
        case Coordinator(host=host) | RankEvent(event="worker", host=host):
            return f"started on {host}" if host else "started"
        case RankEvent(event="fault", action=action, phase=phase):
            return f"injected {action}" + (f" in {phase}" if phase and action != "rejoin" else "")
        case RankEvent(event="drain"):
            return "asked to leave"
        case RankEvent(cause=text) | Note(message=text):
            return text or ""
    return None
