"""One pass over the log, keeping what the page shows."""

from pathlib import Path

from moe.report.goodput import CheckpointCommitter
from moe.report.incidents import Incidents
from moe.report.layouts import Layouts
from moe.report.log import End, Event, Layout, Load, Log, RankEvent, Rewind, Start, Step, Validation
from moe.report.series import Series
from moe.report.timeline import Timeline

PARTS = ("compute", "communication", "data", "optimizer", "bubble")


class Run:
    def __init__(self, run_dir: Path) -> None:
        self.timeline = Timeline()
        self.checkpoints = CheckpointCommitter(self.timeline)
        self.layouts = Layouts()
        self.incidents = Incidents()
        # By step, without the steps that were undone:
        self.loss, self.validation = Series(), Series()
        self.expert_imbalance, self.rank_imbalance = Series(), Series()
        # By time:
        self.throughput = Series()
        self.split = {part: Series() for part in PARTS}

        self.failures: list[tuple[float, int]] = []  # time, step
        self.launches: list[float] = []
        self.step = 0
        self.last_step: Step | None = None
        self.last_load: Load | None = None
        self.end: End | None = None
        self._committed: float | None = None  # when this launch last committed

        log = Log(run_dir)
        for event in log:
            self.timeline.add(event)
            self.checkpoints.add(event)
            self.incidents.add(event)
            self._add(event)
        self.unreadable = log.unreadable
        self.goodput = self.checkpoints.close()

    def _add(self, event: Event) -> None:
        match event:
            case Step():
                self._add_step(event)
            case Start():
                self.launches.append(event.time)
                self.end = self._committed = None
            case End():
                self.end = event
            case Rewind():
                self._rewind(event.step)
            case Validation():
                self.validation.add(event.step, event.loss)
            case Layout():
                self.layouts.add(event)
            case Load():
                self.last_load = event
                self.expert_imbalance.add(event.step, event.expert_imbalance)
                self.rank_imbalance.add(event.step, event.rank_imbalance)
            case RankEvent(event="failure"):
                self.failures.append((event.time, self.step + 1 if event.step is None else event.step))

    def _add_step(self, step: Step) -> None:
        if step.step <= self.step:
            self._rewind(step.step - 1)
        self.loss.add(step.step, step.loss)
        # From commit to commit, so that a stall shows as a dip.
        if seconds := (step.time - (self._committed or step.time)) or step.seconds:
            self.throughput.add(step.time, step.work / seconds)
        if step.split:
            for part, series in self.split.items():
                series.add(step.time, step.split.get(part, None if part == "bubble" else 0.0))
        self.step, self.last_step, self._committed = step.step, step, step.time

    def _rewind(self, step: int) -> None:
        self.step = step
        for series in (self.loss, self.validation, self.expert_imbalance, self.rank_imbalance):
            series.cut(step)
