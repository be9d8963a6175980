"""The log's numbers as named scalars, for TensorBoard and Weights & Biases."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from moe.report.log import Event, Layout, Load, Migration, Step, Validation


class Scalars(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


def with_scalars(events: Iterable[Event]) -> Iterator[tuple[Event, Scalars | None]]:
    """Each event, with its scalars if it has any."""
    ranks = None
    for event in events:
        ranks = len(event.ranks) if isinstance(event, Layout) else ranks
        step, values = _named(event, ranks)
        known = {name: value for name, value in values.items() if value is not None}
        yield event, Scalars(step, event.time, known) if known else None


def _named(event: Event, ranks: int | None) -> tuple[int, dict[str, float | None]]:
    match event:
        case Step():
            return event.step, {
                "train/loss": event.loss,
                "train/grad_norm": event.grad_norm,
                "train/lr": event.lr,
                "router/aux_loss": event.aux_loss,
                "router/z_loss": event.z_loss,
                f"speed/{event.unit}_per_second": event.speed,
                "speed/mfu": event.mfu,
                "job/memory_gb": event.memory_gb,
                "job/ranks": event.live_ranks or ranks,
                "seconds/step": event.seconds,
                **{f"seconds/{part}": seconds for part, seconds in (event.split or {}).items()},
                **{f"source_tokens/{name}": tokens for name, tokens in (event.source_tokens or {}).items()},
            }
        case Validation():
            return event.step, {"validation/loss": event.loss}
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
