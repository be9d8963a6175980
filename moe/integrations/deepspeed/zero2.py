"""ZeRO-2: when each layer's gradient goes to its owners."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from torch import Tensor

from moe.integrations.deepspeed.experts import AdoptedExperts
from nonuniform.runtime.loop_driver import LoopDriver
from nonuniform.runtime.step import Step


class Reductions:
    """Each backward pass sends every layer once, from the last to the first, whichever modules this rank has run.

    A layer is sent as backward reaches an earlier one. If the model declares its modules in another order than it runs
    them, a gradient may come after its layer's turn, and then waits for `send_late`. Outside ZeRO-2 this does nothing.
    """

    def __init__(self, driver: LoopDriver, is_local: bool) -> None:
        """`is_local` says that a backward pass has no collectives of its own."""
        self._driver, self._is_local = driver, is_local
        state = driver.job.state
        self._fetcher = state.fetcher
        self._layers = self._fetcher.layers if self._fetcher.goes_stale else []
        self._fetcher.reduces_itself = not self._layers
        self._unsent = 0
        """How many of the first layers this pass has yet to send."""
        self._reached: set[int] = set()
        index_of = {weight.tensor: index for index, layer in enumerate(self._layers) for weight in layer}
        self._after: dict[AdoptedExperts, int] = {}
        """The first layer that comes after each set of experts."""
        after = 0
        for shard, tensor in state.model_tensors():
            after = max(after, index_of.get(tensor, -1) + 1)
            if isinstance(shard, AdoptedExperts):
                self._after[shard] = after
            elif is_local and tensor.trainable and tensor in index_of and tensor.parameter.requires_grad:
                tensor.parameter.register_post_accumulate_grad_hook(partial(self._arrived, index_of[tensor]))

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        self._unsent, self._reached = len(self._layers), set()
        try:
            yield
            self._send_from(0)
        finally:
            self._unsent = 0

    def compare_passes(self) -> None:
        """A rank with fewer passes than the others would leave them waiting for its gradients."""
        if self._layers:
            self._driver.together("a backward under ZeRO-2", lambda _: None)

    def watch(self, experts: AdoptedExperts, output: Tensor) -> None:
        """Among the experts' collectives, only a point that the whole EP group passes keeps the ranks in one order."""
        if self._layers and not self._is_local and output.requires_grad:
            output.register_hook(lambda _: self._send_from(self._after[experts]))

    def send_late(self, step: Step) -> None:
        """Before the gradients are summed. All ranks call it together."""
        if not self._layers:
            return
        own = (any(weight.tensor.gradient is not None for weight in layer) for layer in self._layers)
        for index in np.flatnonzero(step.mesh.world.stack_flags(own).any(axis=0)).tolist():
            self._fetcher.reduce(index)

    def _arrived(self, index: int, _: Tensor) -> None:
        self._reached.add(index)
        if index + 1 in self._reached:  # Otherwise it may be a head that is declared before the layers below it.
            self._send_from(index + 1)

    def _send_from(self, first: int) -> None:
        while self._unsent > first:
            self._unsent -= 1
            self._fetcher.reduce(self._unsent)
