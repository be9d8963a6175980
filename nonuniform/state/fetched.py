"""A weight that FSDP fetches for each use. In between it has no memory, and a use of it is noticed."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from nonuniform.partition.layout import Ints
from nonuniform.state.pieces import PieceTensor
from nonuniform.state.rows import Rows, row_lookup
from nonuniform.state.sharded import WEIGHT, ReplicatedTensor, Shard
from nonuniform.torch_private import map_tensors, shift_version, without_subclasses

_VALUE_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METHODS_WITHOUT_VALUES = {
    *("size", "dim", "numel", "nelement", "element_size", "is_floating_point", "is_complex", "get_device"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "new_empty", "new_zeros", "new_ones"),
    *("new_full", "new_tensor", "__len__", "__hash__", "__repr__", "__dir__"),
}
_HIDDEN: WeakValueDictionary[int, "FetchedWeight"] = WeakValueDictionary()
"""By the id of the ordinary parameter."""


class FetchedWeight:
    """Its `values` are allocated and filled, and then shown to the model for as long as its layer runs.

    Autograd saves views of a weight, so `values` stays one tensor whose storage is resized, as in torch's FSDP.
    """

    def __init__(self, shard: Shard, pieces: PieceTensor, device: torch.device) -> None:
        self.shard, self.pieces, self.tensor = shard, pieces, pieces.whole
        self.is_ordinary = isinstance(self.tensor, ReplicatedTensor)
        self._nan = torch.full((), math.nan if pieces.dtype.is_floating_point else 0, dtype=pieces.dtype, device=device)
        self._class = type(self.tensor.parameter)
        self.arrange(np.empty(0, np.int64))

    def arrange(self, units: Ints) -> None:
        """Start again, with rows for `units`. An aborted transfer may still write to the old storage."""
        tensor, self.is_shown = self.tensor, False
        tensor.parameter.__class__ = self._class
        units = np.arange(tensor.count) if self.is_ordinary else units
        self.values = self._nan.new_empty(len(units), *tensor.unit_shape)
        self._rows = Rows(self.values, row_lookup(units, tensor.count))
        self._no_rows = self._rows._replace(values=self._nan.expand_as(self.values))
        if not self.is_ordinary:
            tensor.bind(self._no_rows)
        self._shaped = self.values.view(tensor.parameter.shape)
        self._no_values = self._nan.expand_as(self._shaped)
        self.free()
        self._cover()

    def keep(self, units: Ints, move: bool) -> None:
        """Like `arrange`, but values that are shown for the same units stay so, in new storage only if they `move`."""
        shown = self.tensor.fields[WEIGHT]
        is_same = self.is_ordinary or np.array_equal(shown.row_of, row_lookup(units, self.tensor.count))
        if not (self.is_shown and is_same):
            self.arrange(units)
        elif move:
            self.arrange(units)
            self.allocate()
            self.values.copy_(shown.values)
            self.show()

    def allocate(self) -> None:
        if self.values.untyped_storage().nbytes() != self.values.nbytes:
            self.values.untyped_storage().resize_(self.values.nbytes)

    def free(self) -> None:
        self.values.untyped_storage().resize_(0)

    def show(self, other_values: Tensor | None = None) -> None:
        """Let the model use `values`. An ordinary parameter may be given `other_values` instead."""
        if self.is_shown:
            return
        self.is_shown, parameter = True, self.tensor.parameter
        parameter.__class__ = self._class
        parameter.data = self._shaped if other_values is None else other_values.view(parameter.shape)
        self.tensor.fields[WEIGHT] = self._rows if other_values is None else self._rows._replace(values=other_values)
        shift_version(parameter, -1)
        self.tensor.on_rows()

    def hide(self) -> None:
        if self.is_shown:
            self.is_shown = False
            self._cover()

    def _cover(self) -> None:
        parameter = self.tensor.parameter
        parameter.data, self.tensor.fields[WEIGHT] = self._no_values, self._no_rows
        shift_version(parameter, 1)  # Autograd then refuses the views that it has saved, which have no memory.
        if self.is_ordinary:
            _HIDDEN[id(parameter)] = self
            parameter.__class__ = _hidden_class(self._class)
        self.tensor.on_rows()


@cache
def _hidden_class(own: type) -> type:
    """A subclass of a parameter's `own` class, which calls its tensor's `before_use` ahead of any use of its values."""

    def intercept(cls: type, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        def fetch(tensor: Tensor) -> Tensor:
            if isinstance(tensor, cls):
                _HIDDEN[id(tensor)].tensor.before_use()
            return tensor

        if _needs_values(function):
            map_tensors(fetch, (arguments, options))
            return function(*arguments, **(options or {}))
        with without_subclasses():
            return function(*arguments, **(options or {}))

    return type(own.__name__, (own,), {"__torch_function__": classmethod(intercept)})


def _needs_values(function: Callable[..., Any]) -> bool:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(getattr(function, "__self__", None), "__name__", "") in _VALUE_ATTRIBUTES
    return name not in _METHODS_WITHOUT_VALUES
