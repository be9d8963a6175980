"""A job's events as a progress bar and a line for each thing worth knowing."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from typing import Self

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from moe.report.log import Load
from moe.report.words import describe_loans
from nonuniform.coordinator.server import Outcome
from nonuniform.errors import InputError, JobError
from nonuniform.metrics.events import Event, expand_layout

_LINE_SECONDS = 5
_MOST_REPLICAS_SHOWN = _MOST_SOURCES_SHOWN = 8
_MAIN_FIGURES = {"loss": "loss {:.4f}", "tokens_per_second": "{:,.0f} tokens/s"}
_MORE_FIGURES = {
    "lr": "lr {:.3g}",
    "mfu": "MFU {:.1%}",
    "memory_gb": "memory {:.2f} GB",
    "aux_loss": "aux loss {:.4g}",
    "z_loss": "z-loss {:.4g}",
}


def conclude(outcome: Outcome) -> int:
    """Status 0, or the error that the outcome stands for."""
    if outcome.exit_code:
        raise (InputError if outcome.exit_code == 2 else JobError)(outcome.message)
    return 0


class _Bar(Progress):
    details = ""
    """The figures under the bar."""

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        yield Text(self.details, "dim", no_wrap=False, overflow="fold")


class Display:
    """Draws on a thread of its own, so that a blocked terminal cannot hold up the coordinator."""

    def __init__(self, bar: bool = True, stderr: bool = False) -> None:
        self._console = Console(highlight=False, soft_wrap=True, stderr=stderr)
        self._shows_steps = bar
        self._bar = _Bar(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            console=self._console,
            disable=not (bar and self._console.is_terminal),
        )
        self._task = self._bar.add_task("starting", total=None)
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._draw, daemon=True)
        self._failed_at: float | None = None
        self._said_at, self._last_step = 0.0, 0
        self._shape: object = None
        self._latest: dict[str, str] = {}
        """The figures that come less often than steps."""

    def __call__(self, event: Event) -> None:
        self._events.put(event)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._events.put(None)
        self._thread.join(5)

    def _draw(self) -> None:
        with contextlib.ExitStack() as drawing:
            while (event := self._events.get()) is not None:
                if event["event"] == "start" and not self._bar.disable:
                    drawing.enter_context(self._bar)
                with contextlib.suppress(OSError, SystemExit):  # A closed pipe must not end the training.
                    self._show(event)

    def _say(self, text: str, style: str = "") -> None:
        self._console.print(Text(text, style))

    def _show(self, event: Event) -> None:
        step, rank = event.get("step"), event.get("rank")
        match event["event"]:
            case "start":
                self._last_step = event.get("steps", 0)
                self._bar.update(self._task, total=event.get("steps"))
                if "init_from" in event:
                    self._say(f"a stage that goes on from {event['init_from']}", "cyan")
            case "backend" if event["device"] == "cuda":
                self._say(f"training on GPUs, over {event['backend']}", "cyan")
            case "step":
                self._show_step(event)
            case "layout":
                self._show_layout(expand_layout(event))
            case "failure":
                self._failed_at = self._failed_at or event["time"]
                self._say(f"step {step}: rank {rank} failed: {event['cause']}", "bold red")
            case "broken" if not self._failed_at:
                self._say(f"step {step}: rebuilding the communicators: {event['reason']}", "red")
            case "fault":
                where = "" if event["action"] == "rejoin" else f" in {event['phase']}"
                self._say(f"step {step}: injecting {event['action']} of rank {rank}{where}", "yellow")
            case "coordinator" if event["epoch"] > 1:
                self._say(f"a new coordinator has taken over, on {event['host']}", "bold red")
            case "corruption":
                self._say(
                    f"step {step}: wrong numbers{'' if rank is None else f' on rank {rank}'}: {event['what']}", "red"
                )
            case "skipped":
                self._say(f"after step {step}: skipped a batch that is not finite", "red")
            case "retired":
                self._say(f"step {step}: rank {rank} is retired, since its device keeps failing", "bold red")
            case "spare" if "ranks" in event:
                self._say(f"a spare takes over ranks {event['ranks']}", "cyan")
            case "drain":
                self._say(f"step {step}: rank {rank} is handing over its units", "yellow")
            case "left":
                self._say(f"step {step}: rank {rank} has left", "yellow")
            case "migration":
                moved = f"{event['bytes'] / 1e6:.1f} MB, holding up training for {event['exposed_seconds']:.3f} s"
                self._say(f"step {event['last_step']}: moved {moved}", "dim")
            case "load" if imbalance := Load.model_validate(event).expert_imbalance:
                self._latest["load"] = f"expert imbalance {imbalance:.2f}"
            case "validation":
                self._latest["validation"] = f"validation {event['loss']:.4f}"
                self._say(f"step {step}: validation loss {event['loss']:.4f}")
            case "checkpoint":
                self._say(f"step {step}: saved {event['path']}", "dim")
            case "resume":
                self._say(f"resuming after step {step}", "cyan")
            case "rollback":
                self._say(f"the last copy of some units is gone: rolled back to step {step}", "bold red")
            case "power":
                asked = f"{event['factor']:.2f}x power, {event['status'].replace('_', ' ')}"
                self._say(f"step {step}: rank {rank}: {asked}: {event['message']}", "yellow")
            case "warning":
                self._say(f"warning: {event['message']}", "yellow")
            case "end" if event["status"] == "stopped":
                self._say("stopped on request; run the same command to resume", "cyan")

    def _show_step(self, event: Event) -> None:
        step, now = event["step"], event["time"]
        if self._failed_at is not None:
            self._say(f"step {step}: committed after a stall of {now - self._failed_at:.2f} s", "green")
            self._failed_at = None
        figures = _figures(event, _MAIN_FIGURES)
        details = [_figures(event, _MORE_FIGURES), _ranks(event), *self._latest.values(), _sources(event)]
        self._bar.details = "  ".join(filter(None, details))
        self._bar.update(self._task, completed=step, description=figures)
        due = now - self._said_at >= _LINE_SECONDS or step == self._last_step
        if self._shows_steps and self._bar.disable and due:
            self._said_at = now
            self._say(f"step {step}: {figures}  {self._bar.details}")

    def _show_layout(self, event: Event) -> None:
        shape, before = (event["tp"], event["batch"], event["speeds"], event.get("lent")), self._shape
        self._shape = shape
        if shape == before:
            return  # Only units have moved, which the `migration` line sums up.
        self._say(f"step {event['step']}: layout: {summarise_layout(event)}", "cyan")
        by_team, staged = event.get("team_size", 1) > 1, _is_staged(event)
        for sentence in describe_loans(event.get("lent", []), event.get("pooled", []), by_team, staged):
            self._say(f"  {sentence}", "cyan")


def _figures(step: Event, formats: dict[str, str]) -> str:
    """Those that are known. A script's own field may have one of the names, and be no number."""
    return "  ".join(text.format(step[key]) for key, text in formats.items() if isinstance(step.get(key), int | float))


def _ranks(step: Event) -> str:
    ranks = step["ranks"] if step.get("compact") else len(step.get("cpu_seconds", ()))
    return f"ranks {ranks}" if ranks else ""


def _sources(step: Event) -> str:
    if not isinstance(sources := step.get("source_tokens"), dict):
        return ""
    shown = [f"{name} {tokens}" for name, tokens in list(sources.items())[:_MOST_SOURCES_SHOWN]]
    return f"tokens from {', '.join(shown)}{', ...' * (len(sources) > len(shown))}"


def _is_staged(layout: Event) -> bool:
    return any(len(each) > 1 for each in layout.get("stages", ()))


def summarise_layout(layout: Event) -> str:
    replicas, speeds = layout["tp"], layout["speeds"]
    slow = "".join(f", rank {rank} at speed {speed:g}" for rank, speed in speeds.items() if 0 < speed < 1)
    if len(replicas) > _MOST_REPLICAS_SHOWN:
        return f"{sum(map(len, replicas))} ranks in {sum(map(bool, replicas))} replicas{slow}"
    degrees, batch = ("+".join(map(str, counts)) for counts in (map(len, replicas), layout["batch"]))
    if _is_staged(layout) and len(layout["stages"]) == len(replicas):
        replicas = [">".join(str(stage["ranks"]) for stage in each) for each in layout["stages"]]
    return f"{degrees} ranks {' '.join(map(str, replicas))}, taking {batch} sequences{slow}"
