"""What the coordinator knows of each rank, and the rules by which it finds one frozen or stuck."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from nonuniform.config.schema import Resilience
from nonuniform.coordinator.protocol import Message, Peer

_WAITING = ("communication", "migration")
# A closed connection waits this long for the agent's word on how the process ended.
_NOTICE_SECONDS = 0.25


@dataclass
class Slot:
    """A rank's number outlives its processes; `incarnation` tells them apart."""

    rank: int
    heard: float
    status: Literal["wanted", "starting", "ready", "member", "empty"] = "wanted"
    incarnation: int = 0
    restarts: int = 0
    agent: Peer | None = None
    worker: Peer | None = None
    pid: int | None = None
    host: str | None = None
    leaving: bool = False
    admitted: int = 0
    """The generation that it joined in."""
    invited: bool = False
    """Whether it joined ranks that were already training, at their invitation."""
    commits: int = 0
    launched: float = 0.0
    closed: float | None = None
    activity: str = "compute"
    behind: bool = False
    """Whether its training thread has yet to take up the current generation. If so, it waits for no peer."""
    ticks: int = -1
    progressed: float = 0.0

    def beat(self, message: Message, now: float) -> None:
        self.activity, self.behind = message["activity"], message["behind"]
        if message["ticks"] != self.ticks:
            self.ticks, self.progressed = message["ticks"], now

    def forgive(self, seconds: float) -> None:
        """Do not hold against the rank a time in which the coordinator was not listening."""
        self.heard += seconds
        self.progressed += seconds
        self.launched += seconds


def silent(slots: Sequence[Slot], limits: Resilience, now: float) -> Iterator[tuple[Slot, str]]:
    """The slots whose process has gone quiet, with the cause."""
    for slot in slots:
        # Loading a large library holds the interpreter, and with it the heartbeat.
        limit = limits.heartbeat_seconds * (1 if slot.status == "member" else 6)
        if slot.status in ("empty", "wanted"):
            continue
        if slot.closed is not None:
            if slot.agent is None:
                yield slot, "its connection closed, and its agent is gone"
            elif now - slot.closed > _NOTICE_SECONDS:
                yield slot, "its connection closed"
        elif slot.worker is not None and now - slot.heard > limit:
            yield slot, f"no heartbeat for {limit:g} s"
        elif slot.status == "starting" and now - slot.launched > limits.startup_seconds:
            yield slot, f"not started after {limits.startup_seconds:g} s"


def progress_deadline(limits: Resilience, longest_step: float) -> float:
    return limits.progress_seconds or max(6 * limits.heartbeat_seconds, 5 * longest_step)


def stuck(members: Sequence[Slot], deadline: float, limits: Resilience, now: float) -> list[Slot] | None:
    """The members that have kept a peer waiting past the deadline while making no progress.

    An empty list means that all of them wait for each other. None means that all is well.
    """
    idle = [slot for slot in members if now - slot.progressed > deadline]
    waiting = [slot for slot in idle if slot.activity in _WAITING and not slot.behind]
    if waiting and len(waiting) == len(members):
        return []

    def patience(slot: Slot) -> float:
        if slot.activity == "storage":
            return limits.storage_seconds
        # A first step may compile kernels. The first commit is the regroup before it.
        return deadline if slot.commits > 1 or slot.activity in _WAITING else limits.startup_seconds

    waiting += [slot for slot in idle if slot.activity == "verdict"]
    ranks = {slot.rank for slot in waiting}
    culprits = [slot for slot in idle if slot.rank not in ranks and now - slot.progressed > patience(slot)]
    return culprits if waiting and culprits else None
