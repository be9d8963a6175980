"""The log's numbers as TensorBoard scalars."""

from pathlib import Path

from moe.report.log import Event, Layout, Load, Log, Migration, Step, Validation
from nonuniform.errors import InputError


def write_tensorboard(run_dir: Path) -> Path:
    """Write every step, unthinned, to RUN_DIR/tensorboard, and return that folder."""
    try:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError as error:
        raise InputError(
            f"TensorBoard scalars need the tensorboard package ({error}). Run `pip install tensorboard`."
        ) from None
    log, folder = Log(run_dir), run_dir / "tensorboard"
    try:
        folder.mkdir(exist_ok=True)
        # Always the same file, which a later export extends, so that no step appears twice.
        with (folder / "events.out.tfevents.0.nonuniform").open("wb") as file:
            writer = RecordWriter(file)
            # Without a version, TensorBoard drops the old points of a step that is redone.
            for event in log:
                step, scalars = _scalars(event)
                record = event_pb2.Event(wall_time=event.time, step=step)
                for tag, value in scalars.items():
                    if value is not None:
                        record.summary.value.add(tag=tag, simple_value=value)
                if record.summary.value:
                    writer.write(record.SerializeToString())
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({error.strerror}). Copy events.jsonl to a writable folder and give that."
        ) from None
    return folder


def _scalars(event: Event) -> tuple[int, dict[str, float | None]]:
    match event:
        case Step():
            return event.step, {
                "train/loss": event.loss,
                "train/grad_norm": event.grad_norm,
                "train/lr": event.lr,
                f"speed/{event.unit}_per_second": event.work / event.seconds if event.seconds else None,
                "seconds/step": event.seconds,
                **{f"seconds/{part}": seconds for part, seconds in (event.split or {}).items()},
            }
        case Validation():
            return event.step, {"validation/loss": event.loss}
        case Layout():
            return event.step, {"job/ranks": len(event.ranks)}
        case Load():
            return event.step, {
                "imbalance/experts": event.expert_imbalance,
                "imbalance/ranks": event.rank_imbalance,
            }
        case Migration():
            return event.last_step, {
                "migration/bytes": event.bytes,
                "migration/exposed_seconds": event.exposed_seconds,
            }
    return 0, {}
