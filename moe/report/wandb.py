"""A run's scalars as a run of Weights & Biases."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe.report.lock import sole_writer
from moe.report.log import End, Event, Log, Rewind, Start, Step
from moe.report.scalars import Scalars, with_scalars

FOLDER = "wandb"


def write_wandb(run_dir: Path, wait: Callable[[], bool], options: dict[str, Any]) -> None:
    """Send the steps that the run lacks, and follow the log. `options` go to `wandb.init`. For `wait`, see `Log`."""
    history = _History(run_dir, options)

    def send_and_wait() -> bool:
        history.send(keep=1)  # The newest step may still get its validation.
        return wait()

    with sole_writer(run_dir / FOLDER, wait) as is_ours:
        if is_ours:
            for event, scalars in with_scalars(Log(run_dir, send_and_wait)):
                history.add(event, scalars)
            history.finish()


class _History:
    """W&B takes a step only once, and only in order. So steps that a resume may take back are not sent."""

    def __init__(self, run_dir: Path, options: dict[str, Any]) -> None:
        self._run_dir, self._options = run_dir, options
        self._unsent: dict[int, dict[str, float]] = {}
        self._ids: list[str] = []
        """One for each time that the run began. The last is the current one."""
        self._is_settled = False
        """Whether the newest launch has shown from which step it goes on."""
        self._has_failed = False
        self._run: Any = None
        self._next = 0

    def add(self, event: Event, scalars: Scalars | None) -> None:
        begins_again = event.event == "resume" and isinstance(event, Rewind) and event.step == 0
        if not self._ids or (begins_again and self._run is None):
            self._ids.append(hashlib.sha256(repr(event.time).encode()).hexdigest()[:16])
        if isinstance(event, Rewind):
            self._unsent = {step: values for step, values in self._unsent.items() if step <= event.step}
        if isinstance(event, Start | Step | Rewind):
            self._is_settled = not isinstance(event, Start)
        if isinstance(event, Start | End):
            self._has_failed = isinstance(event, End) and event.status not in ("done", "stopped")
        if scalars is not None and scalars.step >= self._next:
            self._unsent.setdefault(scalars.step, {"_timestamp": scalars.time}).update(scalars.values)

    def send(self, keep: int) -> None:
        """Send all but the newest `keep` steps."""
        if not (self._is_settled and self._unsent):
            return
        if self._run is None:
            self._open()
        for step in sorted(self._unsent)[: len(self._unsent) - keep]:
            values = self._unsent.pop(step)
            if step >= self._next:
                self._run.log(values, step=step, commit=True)
                self._next = step + 1

    def finish(self) -> None:
        self.send(keep=0)
        if self._run is not None:
            self._run.finish(exit_code=int(self._has_failed))

    def _open(self) -> None:
        if (self._options.get("mode") or os.environ.get("WANDB_MODE")) == "offline":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # This process does not train, so its output, code and machine say nothing about the run.
        settings = wandb.Settings(
            silent=True,
            console="off",
            save_code=False,
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
        )
        self._run = wandb.init(id=self._ids[-1], dir=self._run_dir, resume="allow", settings=settings, **self._options)
        # A server knows how far the run has got. An offline run cannot be continued, so it is written anew.
        self._next = self._run.step
        own = Path(self._run.dir).parent
        for folder in (self._run_dir / FOLDER).glob("offline-run-*") if self._run.offline else ():
            if folder.name != own.name and any(each in folder.name for each in self._ids):
                shutil.rmtree(folder, ignore_errors=True)
