"""What the coordinator knows of each rank, and the rules by which it finds one frozen or stuck."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from nonuniform.config.schema import Resilience
from nonuniform.coordinator.listener import Peer
from nonuniform.coordinator.protocol import Heartbeat, Slot

_WAITING = ("communication", "migration")
# A closed connection waits this long for the agent's report of how the process ended.
_NOTICE_SECONDS = 0.25


@dataclass(slots=True, eq=False)
class Rank:
    """The coordinator's record of a rank. A rank outlives its workers, which `incarnation` tells apart."""

    number: int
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
    has_worked: bool = False
    corruptions: int = 0
    device_errors: int = 0
    """Of this worker and those before it."""
    finished: bool = False
    gpu: str | None = None
    visible: list[str] | None = None
    samples: range | None = None
    """Of its current pass, in a step that is watched."""
    refusal: str | None = None
    """Why its last drain was refused."""
    refused_after: int = 0
    """The step that had committed by then."""
    cut: bool = False
    """Whether the injected fault `cut` keeps it from connecting to its peers."""
    launched: float = 0.0
    closed: float | None = None
    activity: str = "compute"
    behind: bool = False
    """Whether its training thread has yet to take up the current generation. If so, it waits for no peer."""
    stepping: bool = False
    ticks: int = -1
    progressed: float = 0.0

    def beat(self, message: Heartbeat, now: float) -> None:
        self.activity, self.behind, self.stepping = message.activity, message.behind, message.stepping
        if message.ticks != self.ticks:
            self.ticks, self.progressed = message.ticks, now

    def successor(self, now: float) -> "Rank":
        """The record for the rank's next worker."""
        kept = {name: getattr(self, name) for name in ("restarts", "agent", "device_errors", "gpu", "visible")}
        return Rank(self.number, now, "starting", self.incarnation + 1, launched=now, **kept)

    def tell_agent(self) -> None:
        """Have the agent keep what a later coordinator needs of this record."""
        if self.agent is not None:
            status = "finished" if self.finished else "empty" if self.status in ("empty", "wanted") else "occupied"
            figures = (self.restarts, self.device_errors, self.leaving, self.gpu, self.visible)
            self.agent.send(Slot(self.number, self.incarnation, status, *figures))  # type: ignore[arg-type]

    def forgive(self, seconds: float) -> None:
        """Do not hold against the rank a time in which the coordinator was not listening."""
        self.heard += seconds
        self.progressed += seconds
        self.launched += seconds


def silent(ranks: Sequence[Rank], limits: Resilience, now: float) -> Iterator[tuple[Rank, str]]:
    """The ranks whose process has gone quiet, with the cause."""
    heard_by = now - limits.heartbeat_seconds
    for rank in [rank for rank in ranks if rank.heard < heard_by or rank.closed is not None or rank.status != "member"]:
        # Loading a large library holds the interpreter, and with it the heartbeat.
        limit = limits.heartbeat_seconds * (1 if rank.status == "member" else 6)
        if rank.status in ("empty", "wanted"):
            continue
        if rank.closed is not None:
            if rank.agent is None:
                yield rank, "its connection closed, and its agent is gone"
            elif now - rank.closed > _NOTICE_SECONDS:
                yield rank, "its connection closed"
        elif rank.worker is not None and now - rank.heard > limit:
            yield rank, f"no heartbeat for {limit:g} s"
        elif rank.status == "starting" and now - rank.launched > limits.startup_seconds:
            yield rank, f"not started after {limits.startup_seconds:g} s"


def is_failing(rank: Rank, limits: Resilience, now: float) -> bool:
    """Whether a member will probably be evicted soon, so that a generation with it would be wasted."""
    return rank.closed is not None or now - rank.heard > limits.heartbeat_seconds / 2


def progress_deadline(limits: Resilience, longest_step: float) -> float:
    return limits.progress_seconds or max(6 * limits.heartbeat_seconds, 5 * longest_step)


def stuck(
    members: Collection[Rank], deadline: float, limits: Resilience, now: float, leeway: Callable[[Rank], float]
) -> list[Rank] | None:
    """The members that have made no progress past the deadline, if they keep a peer waiting or no member has made any.

    An empty list means that all of them wait for each other. None means that all is well.
    `leeway` is how long a member may compute without progress if nobody waits for it.
    """
    idle = [rank for rank in members if now - rank.progressed > deadline]
    waiting = [rank for rank in idle if rank.activity in _WAITING and not rank.behind]
    if waiting and len(waiting) == len(members):
        return []

    def patience(rank: Rank) -> float:
        if rank.activity == "storage":
            return limits.storage_seconds
        # A worker's first steps may compile kernels.
        return deadline if rank.has_worked or rank.activity in _WAITING else limits.startup_seconds

    waiting += [rank for rank in idle if rank.activity == "verdict"]
    excused = set(waiting)
    culprits = [rank for rank in idle if rank not in excused and now - rank.progressed > patience(rank)]
    if waiting:
        return culprits or None
    computing = (rank for rank in culprits if rank.activity == "compute")
    stalled = len(culprits) == len(members) and all(now - rank.progressed > leeway(rank) for rank in computing)
    return culprits if culprits and stalled else None
