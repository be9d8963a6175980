"""Which of the config's faults have fired, in this launch and in earlier ones."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from nonuniform.config.schema import Fault
from nonuniform.metrics.events import Event


def fault_event(fault: Fault, index: int, step: int) -> dict[str, Any]:
    """`step` is when it fired; `planned` is the step in the config."""
    return fault.model_dump(exclude={"factor"}) | {"index": index, "step": step, "planned": fault.step}


def unfired(faults: list[Fault], fired: Iterable[Event]) -> dict[int, Fault]:
    """The faults, by index, that the `fault` events of earlier launches do not account for."""
    past = Counter((event.get("planned"), event["rank"], event["action"], event["phase"]) for event in fired)
    pending = {}
    for index, fault in enumerate(faults):
        past[key := (fault.step, fault.rank, fault.action, fault.phase)] -= 1
        if past[key] < 0:
            pending[index] = fault
    return pending
