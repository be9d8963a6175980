"""Without a GPU, accelerate takes every rank of a DeepSpeed script for a job of its own."""

import os
from typing import Any

from accelerate import DistributedType, PartialState


def allow_deepspeed_on_cpus() -> None:
    stock = PartialState._prepare_backend

    def prepare_backend(state: PartialState, *args: Any, **kwargs: Any) -> tuple[str, DistributedType]:
        backend, kind = stock(state, *args, **kwargs)
        launched = "LOCAL_RANK" in os.environ and os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
        return ("gloo", DistributedType.MULTI_CPU) if launched and kind == DistributedType.NO else (backend, kind)

    PartialState._prepare_backend = prepare_backend  # type: ignore[method-assign, assignment]
