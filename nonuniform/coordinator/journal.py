"""The events that a commit stands for, made from its votes."""

import heapq
from collections.abc import Callable, Mapping

from nonuniform.coordinator.protocol import Report, Split, StageTimes, Vote
from nonuniform.metrics.events import MOST_RANKS_IN_FULL, Event, EventLog

_RANKS_IN_A_COMPACT_EVENT = 8


class Journal:
    """Votes carry the log records, so a step is logged if and only if it commits."""

    def __init__(self, log: EventLog, world: int) -> None:
        self._log = log
        self._compact = world > MOST_RANKS_IN_FULL
        self.layout: Event = {}
        self.last_step: Event = {}
        self._migration: Event | None = None
        self._generation = 0

    def record(self, report: Report, votes: Mapping[int, Vote]) -> None:
        """`report` is the leader's account of the transaction; `votes` have each rank's own figures."""
        step = report.step
        self._record_generation(step, votes)
        if report.layout is not None and report.layout != self.layout:
            self.layout = report.layout
            self._log.emit("layout", step=step, **report.layout)
        if report.kind == "step":
            self.last_step = report.fields | {
                # A script may have fields of these names already.
                **{name: value for name, value in _figures(report.fields, votes).items() if name not in report.fields},
                "seconds": max(vote.seconds for vote in votes.values()),
                **self._by_rank("cpu_seconds", votes, lambda vote: vote.cpu_seconds),
                "split": _split(votes),
            }
            self._log.emit("step", step=step, **self.last_step)
        elif report.kind == "beginning" or (report.kind == "resume" and report.saved and step == 0):
            if self._log.has_earlier_steps():  # An earlier launch ended before its first checkpoint.
                self._log.emit("resume", step=step)
        elif report.kind not in ("regroup", "interlude"):
            self._log.emit(report.kind, step=step, **report.fields)
        if report.loads is not None:
            dispatched = self._by_rank("dispatched", votes, lambda vote: vote.routed)
            self._log.emit("load", step=step, tokens=report.loads, **dispatched)
        self._record_migration(report, votes)

    def recall(self, generation: int) -> None:
        """An earlier coordinator has logged this generation."""
        self._generation = generation

    def flush(self) -> None:
        if self._migration is not None:
            self._log.emit("migration", **self._migration)
            self._migration = None

    def _by_rank(self, name: str, votes: Mapping[int, Vote], figure: Callable[[Vote], float]) -> Event:
        """A field with each rank's figure. A compact one has only the highest, and the mean of all."""
        figures = {rank: figure(vote) for rank, vote in votes.items()}
        if not self._compact:
            return {name: {str(rank): figures[rank] for rank in sorted(figures)}}
        highest = heapq.nlargest(_RANKS_IN_A_COMPACT_EVENT, figures, key=figures.__getitem__)
        return {
            "compact": True,
            "ranks": len(figures),
            name: {str(rank): figures[rank] for rank in highest},
            f"mean_{name}": sum(figures.values()) / len(figures),
        }

    def _record_generation(self, step: int, votes: Mapping[int, Vote]) -> None:
        if (number := next(iter(votes.values())).generation) != self._generation:
            self._generation = number
            kept, built = map(sum, zip(*(vote.communicators for vote in votes.values()), strict=True))
            self._log.emit("generation", number=number, step=step, ranks=len(votes), kept=kept, built=built)

    def _record_migration(self, report: Report, votes: Mapping[int, Vote]) -> None:
        if report.moved:
            so_far = self._migration or {"first_step": report.step, "bytes": 0, "exposed_seconds": 0.0}
            self._migration = so_far | {
                "last_step": report.step,
                "bytes": so_far["bytes"] + report.moved,
                "exposed_seconds": so_far["exposed_seconds"] + max(vote.exposed for vote in votes.values()),
            }
        if not report.more_to_move and report.kind != "interlude":
            self.flush()


def _split(votes: Mapping[int, Vote]) -> dict[str, float]:
    """The ranks' mean seconds. In a pipeline, the waits for other stages count as `bubble`, not as communication."""
    parts = zip(*(vote.split for vote in votes.values()), strict=True)
    split = {name: sum(part) / len(votes) for name, part in zip(Split._fields, parts, strict=True)}
    stages = [StageTimes(*vote.stage) for vote in votes.values() if vote.stage is not None]
    if not stages:
        return split
    # A stage that has ended its work waits for the rest of its replica.
    ends = {each.replica: each.ended for each in sorted(stages, key=lambda each: each.ended)}
    bubble = sum(each.waited + ends[each.replica] - each.ended for each in stages) / len(votes)
    # A host that is ahead of its GPU meets the device's waits in any call, and may have booked them as compute.
    communication = max(split["communication"] - bubble, 0.0)
    waits = split["communication"] + split["compute"] - communication
    compute = max(waits - bubble, 0.0)
    return split | {"compute": compute, "communication": communication, "bubble": waits - compute}


def _figures(fields: Event, votes: Mapping[int, Vote]) -> Event:
    """A loop that knows its step's `input_tokens` or `flops` gives them among the `fields`."""
    seconds = max(vote.seconds for vote in votes.values())
    peaks = [vote.peak_flops or 0 for vote in votes.values()]
    return {
        "tokens_per_second": _ratio(fields.get("input_tokens", fields.get("tokens")), seconds),
        "mfu": _ratio(fields.get("flops"), seconds * sum(peaks)) if all(peaks) else None,
        "memory_gb": max(vote.memory for vote in votes.values()) / 1e9,
    }


def _ratio(amount: object, divisor: float) -> float | None:
    return amount / divisor if isinstance(amount, int | float) and divisor else None
