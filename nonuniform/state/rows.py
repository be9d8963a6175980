"""Tensors addressed by unit id."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nonuniform.copies import to_device
from nonuniform.partition.layout import Ints


def row_lookup(ids: Ints, count: int) -> Ints:
    """[count]: the position of each unit in `ids`, or -1."""
    lookup = np.full(count, -1, np.int64)
    lookup[ids] = np.arange(len(ids))
    return lookup


class Rows(NamedTuple):
    """`values[row_of[u]]` belongs to unit u."""

    values: Tensor
    row_of: Ints

    @property
    def row_bytes(self) -> int:
        return self.values.shape[1:].numel() * self.values.element_size()

    def read(self, units: Ints) -> Tensor:
        """A view where the rows are adjacent, else a copy."""
        index = self._index(units)
        return self.values[index] if isinstance(index, slice) else self.values.index_select(0, index)

    def view(self, units: Ints) -> Tensor | None:
        """None unless the rows are adjacent."""
        index = self._index(units)
        return self.values[index] if isinstance(index, slice) else None

    def read_into(self, units: Ints, out: Tensor) -> None:
        """One copy, wherever the rows lie."""
        index = self._index(units)
        if isinstance(index, slice):
            out.copy_(self.values[index])
        else:
            torch.index_select(self.values, 0, index, out=out)

    def write(self, units: Ints, rows: Tensor) -> None:
        index = self._index(units)
        if isinstance(index, slice):
            self.values[index].copy_(rows)
        else:
            self.values.index_copy_(0, index, rows.to(self.values))

    def add(self, units: Ints, rows: Tensor) -> None:
        index = self._index(units)
        if isinstance(index, slice):
            self.values[index].add_(rows)
        else:
            # A GPU's `index_add_` flushes subnormals to zero, so the bits would depend on where the rows lie.
            self.values.index_copy_(0, index, self.values.index_select(0, index).add_(rows))

    def rearranged(self, ids: Ints) -> "Rows":
        """Rows for exactly `ids`, in that order. Those of new units are left for their sender to fill."""
        row_of = row_lookup(ids, len(self.row_of))
        if row_of.tobytes() == self.row_of.tobytes():
            return self
        values, kept = self.values.new_empty(len(ids), *self.values.shape[1:]), self.row_of[ids] >= 0
        if kept.any():
            edges = (kept[1:] != kept[:-1]).nonzero()[0] + 1
            for start, end in pairwise([0, *edges.tolist(), len(ids)]):
                if kept[start]:
                    self.read_into(ids[start:end], values[start:end])
        return Rows(values, row_of)

    def _index(self, units: Ints) -> slice | Tensor:
        rows = self.row_of[units]
        if len(rows) == 0:
            return slice(0, 0)
        if (first := int(rows[0])) >= 0 and rows.tobytes() == np.arange(first, first + len(rows)).tobytes():
            return slice(first, first + len(rows))
        if rows.min() < 0:
            raise KeyError(f"this rank does not have units {units[rows < 0].tolist()}")
        return to_device(rows, self.values.device)
