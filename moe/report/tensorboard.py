"""A run's scalars as a TensorBoard file."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from moe.report.lock import sole_writer
from moe.report.log import Log, Rewind, Validation
from moe.report.scalars import with_scalars
from nonuniform.errors import InputError

FOLDER = "tensorboard"
_FILE = "events.out.tfevents.0.nonuniform"


def write_tensorboard(run_dir: Path, wait: Callable[[], bool] | None = None) -> Path:
    """Write every step, unthinned, to RUN_DIR/tensorboard, and return that folder.

    The file is left alone while another process is writing it. For `wait`, see `Log`.
    """
    folder = run_dir / FOLDER
    log = Log(run_dir, wait)
    try:
        with sole_writer(folder, wait) as is_ours:
            if is_ours:
                _write(log, folder / _FILE)
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({error.strerror}). Copy events.jsonl to a writable folder and give that."
        ) from None
    return folder


def _write(log: Log, path: Path) -> None:
    """Always the same file with the same beginning, so that a running TensorBoard reads on, and sees no step twice."""
    try:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError as error:
        raise InputError(
            f"TensorBoard scalars need the tensorboard package ({error}). Run `pip install tensorboard`."
        ) from None
    with path.open("wb", buffering=0) as file:
        writer = RecordWriter(file)
        for fields in _records(log, start={"status": event_pb2.SessionLog.START}):
            writer.write(event_pb2.Event(**fields).SerializeToString())


def _records(log: Log, start: dict[str, int]) -> Iterator[dict[str, Any]]:
    """Under this file version, each `start` but the first makes TensorBoard drop all points from its step on."""
    yield {"file_version": "brain.Event:2"}
    yield {"session_log": start}
    validated: set[int] = set()
    for event, scalars in with_scalars(log):
        if isinstance(event, Rewind):
            validated = {step for step in validated if step <= event.step}
            yield {"wall_time": event.time, "step": event.step + 1, "session_log": start}
        elif isinstance(event, Validation):
            if event.step in validated:
                continue  # A checkpoint is saved before its step is validated, so a resume validates it again.
            validated.add(event.step)
        if scalars is not None:
            values = [{"tag": name, "simple_value": value} for name, value in scalars.values.items()]
            yield {"wall_time": scalars.time, "step": scalars.step, "summary": {"value": values}}
