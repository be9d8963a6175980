"""The coordinator's part in failure injection: which of the config's faults have fired, and those that it fires."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from nonuniform.config.schema import Fault, Settings
from nonuniform.coordinator.health import Rank
from nonuniform.coordinator.protocol import Commit, Json
from nonuniform.metrics.events import Event, EventLog, read_events

_MOST_WARNINGS = 20


class Faults:
    def __init__(self, log: EventLog, die: Callable[[], None]) -> None:
        """`die` sends what is queued, and kills this process."""
        self._log, self.die = log, die
        self.pending: dict[int, Fault] = {}
        """By their index in the schedule."""
        self.fired: list[int] = []

    def schedule(self, settings: Settings, fired: Collection[int]) -> None:
        """Take the faults that neither the log nor an earlier coordinator's list `fired` accounts for."""
        faults = settings.all_faults()
        logged = read_events(settings.output, "fault") if settings.output and faults else ()
        self.pending, self.fired = unfired(faults, logged), list(fired)
        for index in fired:
            self.pending.pop(index, None)

    def of_worker(self, rank: int) -> dict[int, Json]:
        """The pending faults whose moment the rank's worker has to find."""
        own = ((index, fault) for index, fault in self.pending.items() if fault.rank == rank)
        return {index: f.model_dump() for index, f in own if f.action != "rejoin" and not _splits_commit(f)}

    def fire(self, index: int, step: int) -> Fault | None:
        """Log a fault. None if it has fired before."""
        if (fault := self.pending.pop(index, None)) is not None:
            self.fired.append(index)
            fields = fault.model_dump(exclude={"factor"}) | {"index": index, "step": step, "planned": fault.step}
            self._log.emit("fault", **fields)
        return fault

    def warn_of_pending(self) -> None:
        faults = list(self.pending.values())
        for fault in faults[:_MOST_WARNINGS]:
            self._log.emit("warning", message=f"a fault never fired: {fault}")
        if len(faults) > _MOST_WARNINGS:
            self._log.emit("warning", message=f"{len(faults) - _MOST_WARNINGS} more faults never fired")

    def rejoins(self, step: int, is_empty: Callable[[int], bool]) -> Iterator[int]:
        """Fire the `rejoin` faults that are due, and yield their ranks."""
        for index, fault in list(self.pending.items()):
            if fault.action == "rejoin" and fault.step <= step and is_empty(fault.rank):
                self.fire(index, step)
                yield fault.rank

    def during_commit(self, step: int, members: Mapping[int, Rank], commit: Commit) -> None:
        """If a `kill_coordinator` is due, die having told only the ranks below the fault's."""
        for index, fault in self.pending.items():
            if fault.step <= step and _splits_commit(fault):
                self.fire(index, step)
                for rank in members.values():
                    if rank.number < fault.rank and rank.worker is not None:
                        rank.worker.send(commit)
                return self.die()


def _splits_commit(fault: Fault) -> bool:
    return fault.action == "kill_coordinator" and fault.phase == "commit"


def unfired(faults: list[Fault], fired: Iterable[Event]) -> dict[int, Fault]:
    """The faults, by index, that the `fault` events of earlier launches do not account for."""
    past = Counter((event.get("planned"), event["rank"], event["action"], event["phase"]) for event in fired)
    pending = {}
    for index, fault in enumerate(faults):
        past[key := (fault.step, fault.rank, fault.action, fault.phase)] -= 1
        if past[key] < 0:
            pending[index] = fault
    return pending
