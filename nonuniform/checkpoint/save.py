"""A rank's side of a checkpoint: copy its units, write them behind the next steps, and tell the coordinator."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn, Protocol

import numpy as np
from torch import Tensor

from nonuniform.checkpoint.commit import Verdict, Written
from nonuniform.checkpoint.files import find_not_finite, snapshot, tensor_records, write_file
from nonuniform.checkpoint.format import Manifest, Progress, staging_folder
from nonuniform.metrics.timers import Meter
from nonuniform.partition.placement import ranks_in
from nonuniform.partition.plan import Plan
from nonuniform.state.model import ModelState


class Reporter(Protocol):
    """What a saver needs of its rank's connection to the coordinator."""

    rank: int

    def send(self, message: Written) -> None: ...

    def await_verdict(self, staging: str) -> Verdict: ...

    def give_up(self, reason: str) -> NoReturn: ...


class Saver:
    """Uses no collective, so a failure elsewhere cannot hold it up. `on_written` gets the step of each file."""

    def __init__(
        self,
        client: Reporter,
        state: ModelState,
        meter: Meter,
        metadata: dict[str, Any],
        on_written: Callable[[int], None],
    ) -> None:
        self._client, self._state, self._meter = client, state, meter
        self._metadata, self._on_written = metadata, on_written
        self._thread = ThreadPoolExecutor(1, "nonuniform.saver")
        self._writing: Future[None] | None = None
        self._staging: Path | None = None
        self.met_damage = False
        """Whether the last of the run's own checkpoints failed on weights or moments here that are not finite."""

    @property
    def started(self) -> bool:
        return self._writing is not None

    @property
    def busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def start(
        self, folder: Path, plan: Plan, progress: Progress, generation: int, commits: int, periodic: bool
    ) -> None:
        """Begin to save the committed state, unless that is under way. `periodic` marks the run's own series."""
        if (staging := staging_folder(folder, f"{generation}-{commits}")) == self._staging:
            return
        rank = self._client.rank
        writing = ranks_in(plan.owners.values(), plan.layout.world)
        edges = np.flatnonzero(np.diff(writing, prepend=False, append=False)).tolist()
        manifest = None
        if rank == edges[0]:
            records = tensor_records(self._state)
            version = 2 if any(record.pieces for record in records.values()) else 1
            manifest = Manifest(format_version=version, progress=progress, metadata=self._metadata, tensors=records)
        report = Written(
            staging=str(staging),
            folder=str(folder),
            step=progress.step,
            generation=generation,
            periodic=periodic,
            writers=list(zip(edges[::2], edges[1::2], strict=True)),
            manifest=None if manifest is None else manifest.model_dump(mode="json"),
            files={},
        )
        with self._meter.doing("storage"):
            if self._writing is not None:
                self._writing.result()  # One snapshot in memory at a time.
            self.met_damage = self.met_damage and not periodic
            tensors, await_copy = snapshot(self._state, plan.owners)

        def write() -> None:
            try:
                await_copy()
                self._write(tensors, report)
                tensors.clear()
                self._on_written(report.step)
            except RuntimeError as error:  # Only the device raises here, and it would fail every later save too.
                self._client.give_up(f"its device failed: {error}")
            self._client.send(report)

        self._staging, self._writing = staging, self._thread.submit(write)

    def wait(self) -> Verdict:
        """The coordinator's verdict on the save that was started last."""
        assert self._writing is not None
        with self._meter.doing("storage"):
            self._writing.result()
        with self._meter.doing("verdict"):
            return self._client.await_verdict(str(self._staging))

    def _write(self, tensors: dict[str, Tensor], report: Written) -> None:
        """Write this rank's file, if it has one, and note the outcome in `report`."""
        rank = self._client.rank
        try:
            if (damaged := find_not_finite(self._state, tensors)) is not None:
                report.error = f"rank {rank}: its copy of {damaged.name} is not finite"
                self.met_damage |= report.periodic and not damaged.is_buffer
            elif tensors:
                name = f"rank-{rank:05d}.safetensors"
                report.files[name] = write_file(tensors, Path(report.staging) / name).model_dump()
        except Exception as error:  # Whatever it is, the other ranks wait for the report.
            report.error = f"rank {rank}: {error}"
