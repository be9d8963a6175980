"""The events that a commit stands for, made from its votes."""

from collections.abc import Mapping

from nonuniform.coordinator.protocol import Message
from nonuniform.metrics.events import Event, EventLog


class Journal:
    """Votes carry the log records, so a step is logged if and only if it commits."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self.layout: Event = {}
        self.last_step: Event = {}
        self._migration: Event | None = None

    def record(self, report: Message, votes: Mapping[int, Message]) -> None:
        """`report` is the leader's account of the transaction; `votes` have each rank's own figures."""
        step = report["step"]
        if (layout := report.get("layout")) is not None and layout != self.layout:
            self.layout = layout
            self._log.emit("layout", step=step, **layout)
        if report["kind"] == "step":
            slowest = max(votes.values(), key=lambda vote: vote["seconds"])
            self.last_step = report["fields"] | {
                "seconds": slowest["seconds"],
                "cpu_seconds": {str(rank): votes[rank]["cpu_seconds"] for rank in sorted(votes)},
                "split": {
                    part: sum(vote["split"][part] for vote in votes.values()) / len(votes) for part in slowest["split"]
                },
            }
            self._log.emit("step", step=step, **self.last_step)
        elif report["kind"] == "beginning":
            if self._log.has_earlier_steps():  # An earlier launch ended before its first checkpoint.
                self._log.emit("resume", step=step)
        elif report["kind"] not in ("regroup", "interlude"):
            self._log.emit(report["kind"], step=step, **report.get("fields", {}))
        if "loads" in report:
            routed = {str(rank): votes[rank]["routed"] for rank in sorted(votes)}
            self._log.emit("load", step=step, tokens=report["loads"], dispatched=routed)
        self._record_migration(report, votes)

    def flush(self) -> None:
        if self._migration is not None:
            self._log.emit("migration", **self._migration)
            self._migration = None

    def _record_migration(self, report: Message, votes: Mapping[int, Message]) -> None:
        if report.get("moved"):
            so_far = self._migration or {"first_step": report["step"], "bytes": 0, "exposed_seconds": 0.0}
            self._migration = so_far | {
                "last_step": report["step"],
                "bytes": so_far["bytes"] + report["moved"],
                "exposed_seconds": so_far["exposed_seconds"] + max(vote["exposed"] for vote in votes.values()),
            }
        if not report.get("more_to_move") and report["kind"] != "interlude":
            self.flush()
