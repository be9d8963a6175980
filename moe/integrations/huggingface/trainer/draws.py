"""Random numbers that depend on the piece of work, and not on the rank that does it or on what it did before."""

import random
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")


def seeded(key: tuple[Any, ...], work: Callable[[], T]) -> tuple[T, bool]:
    """The result of `work` with the global generators seeded from `key`, and whether it drew from them."""
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    python, numpy, states = random.getstate(), np.random.get_state(), [each.get_state() for each in generators]
    seed = zlib.crc32(repr(key).encode())
    random.seed(seed)
    np.random.seed(seed)
    for generator in generators:
        generator.manual_seed(seed)
    try:
        before = _marks(generators)
        return work(), _marks(generators) != before
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _marks(generators: list[torch.Generator]) -> list[Any]:
    numpy: Any = np.random.get_state()
    return [random.getstate(), numpy[1].tobytes(), numpy[2], *(g.get_state().numpy().tobytes() for g in generators)]
