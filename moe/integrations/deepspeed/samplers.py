"""Where a script's own `DataLoader` has got to, if its sampler gives each rank a share of the samples."""

from typing import Any

from nonuniform.torch_private import watch_loaders

_place: list[int] = []


def watch_samplers() -> None:
    watch_loaders(_note)


def place_in_own_data() -> list[int] | None:
    """The epoch and the number, from 1, of the last batch that came from a `DistributedSampler` or the like."""
    return list(_place) or None


def _note(sampler: Any, batches: int) -> None:
    if hasattr(sampler, "num_replicas") and isinstance(epoch := getattr(sampler, "epoch", None), int):
        _place[:] = epoch, batches
