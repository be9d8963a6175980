"""Lending: a group has some of its tokens computed by other groups, which have the same weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nonuniform.comm.mesh import Mesh
from nonuniform.comm.tokens import MicroBatch, TokenSlice
from nonuniform.first_order import first_order
from nonuniform.partition.layout import Ints, Scope
from nonuniform.partition.lent_rows import LentRows, lent_rows, loans_by_scope
from nonuniform.partition.shares import Loans, Shares

_ALIGNMENT = 16
_Operation = Callable[..., Sequence[Tensor]]
_known: WeakKeyDictionary[Shares, dict[tuple[Any, ...], LentRows | None]] = WeakKeyDictionary()
"""Most layers that lend in a pass lend the same rows."""


def has_loans(batch: MicroBatch) -> bool:
    """Whether any group of the job lends in this step."""
    return batch.shares is not None and bool(loans_by_scope(batch.shares))


def with_loans(
    compute: Callable[[Tensor, TokenSlice], Tensor], name: str, hidden: Tensor, tokens: TokenSlice
) -> Tensor:
    """`compute(hidden, tokens)` for the dense set `name`, which treats each token alone: [my tokens, hidden] -> same"""
    loan = Loan(tokens, Scope.REPLICA, name, hidden)
    own = compute(loan.kept[0], loan.kept_tokens)
    loan.serve(compute, own)
    return loan.join(own)


class Loan:
    """This rank's part in the loans of one layer in one pass. On a rank that has none, it does nothing.

    Make it, compute on `kept`, call `serve`, and then `join`. So a helper does its borrowed tokens after its own, and
    before them in backward. Lenders and helpers launch the same two exchanges at the same places, which keeps them in
    one order with whatever else those ranks launch together.

    Args:
        tokens: This rank's slice.
        scope: `REPLICA` for the dense layers' loans, and `GROUP` for the experts'.
        name: Of the layer's set of units.
        values: What a helper needs of a token, each [my tokens, width].
    """

    kept: Sequence[Tensor]
    """The first rows of `values`, which are not lent."""
    kept_tokens: TokenSlice

    def __init__(self, tokens: TokenSlice, scope: Scope, name: str, *values: Tensor) -> None:
        self.kept, self.kept_tokens, self._rows = values, tokens, _find_rows(tokens, scope, name)
        if (rows := self._rows) is None:
            return
        self._tokens, self._group = tokens, tokens.mesh.token_groups[scope]
        if rows.lends:
            self.kept_tokens = tokens.loose(rows.kept, self._group)
        self._link = link = _Link(tokens.mesh, scope, rows, len(values[0]))
        *self.kept, self._ticket = _Exchanging.apply(link.split, link.join, None, *values)

    def serve(self, compute: Callable[..., Tensor], like: Tensor) -> None:
        """On a helper, compute all the borrowed tokens, and start returning the result.

        Args:
            compute: Gets the borrowed rows of each of `values`, and then their `TokenSlice`. Its result is as wide as
                the first.
            like: Computed from the kept rows with the same weights. A lender takes the result's type from it, and
                whether the result needs a gradient.
        """
        if (rows := self._rows) is None:
            return
        link = self._link
        borrowed = _Exchanging.apply(link.receive, link.send, None, self._ticket)
        if rows.lends:
            result = borrowed[0].to(like.dtype)  # It is empty, and leads backward to the other exchange.
        else:
            result = compute(*borrowed, self._tokens.loose(rows.borrowed, self._group))
        (self._ticket,) = _Exchanging.apply(link.send, link.receive, like, result)

    def join(self, own: Tensor) -> Tensor:
        """The result for the kept rows -> the result for all of this rank's tokens."""
        if self._rows is None:
            return own
        (result,) = _Exchanging.apply(self._link.join, self._link.split, None, own, self._ticket)
        return result


class _Exchanging(torch.autograd.Function):
    """Backward runs `adjoint` on the gradients of the floating-point results, also if only `anchor` needs any."""

    @staticmethod
    def forward(ctx: Any, operation: _Operation, adjoint: _Operation, anchor: Tensor | None, *values: Tensor) -> Any:
        results = tuple(result.detach() for result in operation(*values))
        ctx.adjoint = adjoint
        ctx.save_for_backward(values[0].new_empty(0))
        ctx.floating = [[tensor.is_floating_point() for tensor in tensors] for tensors in (values, results)]
        return results

    @staticmethod
    @first_order
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # A checkpoint that is not reentrant recomputes at the first saved tensor that is read, and up to the last.
        # So lenders and helpers both redo the whole loan, before any of its gradients travel.
        _ = ctx.saved_tensors
        values, results = ctx.floating
        found = iter(ctx.adjoint(*(gradient for gradient, floats in zip(gradients, results, strict=True) if floats)))
        return None, None, None, *(next(found) if floats else None for floats in values)


class _Link:
    """The four operations of a loan. `split` and `join` are each other's adjoint, and so are `receive` and `send`.

    An empty ticket stands for the rows in flight. Autograd holds this object, so it holds no part of the graph.
    """

    def __init__(self, mesh: Mesh, scope: Scope, rows: LentRows, tokens: int) -> None:
        self._mesh, self._scope = mesh, scope
        self._lent, self._borrowed = (rows.peers, {}) if rows.lends else ({}, rows.peers)
        due = sum(self._lent.values())
        self._given = min(due, tokens)
        self._missing = due - self._given
        """If this rank has fewer `tokens` than its helpers expect, rows of zeros make up the rest."""
        self._in_flight: list[Callable[[], Sequence[Tensor]]] = []

    def split(self, *values: Tensor) -> list[Tensor]:
        """Start sending the last rows to the helpers. Returns the others, and a ticket."""
        kept = len(values[0]) - self._given
        sent = [F.pad(each[kept:], (0, 0, 0, self._missing)) if self._missing else each[kept:] for each in values]
        ticket = self._start(sent, self._lent, self._borrowed)
        return [*(each[:kept] for each in values), ticket]

    def receive(self, ticket: Tensor) -> Sequence[Tensor]:
        return self._in_flight.pop()()

    def send(self, *values: Tensor) -> list[Tensor]:
        """Start sending rows to their lenders. Returns a ticket."""
        return [self._start(values, self._borrowed, self._lent)]

    def join(self, *values_and_ticket: Tensor) -> list[Tensor]:
        *values, ticket = values_and_ticket
        pairs = zip(values, self.receive(ticket), strict=True)
        return [torch.cat([kept, returned[: self._given]]) if self._given else kept for kept, returned in pairs]

    def _start(self, values: Sequence[Tensor], send: dict[int, int], receive: dict[int, int]) -> Tensor:
        world, columns = self._mesh.world, [_Column(each.shape[1], each.dtype) for each in values]
        packed = _pack(values, columns)
        pending = world.start_exchange(packed, send, receive)
        self._mesh.loan_exchanges[self._scope] += 1
        if receive:
            self._in_flight.append(lambda: _unpack(pending(), columns))
        else:  # A sender need not wait for its peers to get that far.
            world.wait_later(pending)
            nothing = [each.new_empty(0, each.shape[1]) for each in values]
            self._in_flight.append(lambda: nothing)
        return values[0].new_empty(0)


class _Column(NamedTuple):
    width: int
    dtype: torch.dtype

    @property
    def padded_bytes(self) -> int:
        return -(-self.width * self.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _pack(values: Sequence[Tensor], columns: list[_Column]) -> Tensor:
    """Several [rows, width] side by side as bytes, so that they take one message."""
    if len(values) == 1:
        return values[0].contiguous()
    packed = values[0].new_empty(len(values[0]), sum(column.padded_bytes for column in columns), dtype=torch.uint8)
    for place, each in zip(_places(packed, columns), values, strict=True):
        place.copy_(each)
    return packed


def _unpack(packed: Tensor, columns: list[_Column]) -> list[Tensor]:
    return [packed] if len(columns) == 1 else [place.contiguous() for place in _places(packed, columns)]


def _places(packed: Tensor, columns: list[_Column]) -> list[Tensor]:
    parts = packed.split([column.padded_bytes for column in columns], dim=1)
    return [part.view(column.dtype)[:, : column.width] for part, column in zip(parts, columns, strict=True)]


def _find_rows(tokens: TokenSlice, scope: Scope, name: str) -> LentRows | None:
    batch, mesh = tokens.batch, tokens.mesh
    if (shares := batch.shares) is None:
        return None
    loans, layers = loans_by_scope(shares).get(scope), shares.lends_for.get(name, 1)
    if loans is None or not layers:
        return None
    known = _known.setdefault(shares, {})
    key = mesh.world.name, mesh.rank, batch.plan.digest, scope, batch.index, tokens.seq_len, layers
    if key not in known:
        loans = loans._replace(shares=loans.shares * layers)
        known[key] = _derive_rows(batch, tokens.seq_len, shares.seq_len or tokens.seq_len, scope, loans)
    return known[key]


def _derive_rows(batch: MicroBatch, seq_len: int, planned_len: int, scope: Scope, loans: Loans) -> LentRows | None:
    """The rows that travel follow from `planned_len`, which all ranks know. A lender keeps whatever else it has."""
    mesh, groups = batch.mesh, batch.mesh.layout.scopes[scope]
    rows = lent_rows(loans, groups, mesh.members, batch.plan.speeds, partial(_tokens_of, batch, planned_len), mesh.rank)
    if rows is None or not rows.lends or seq_len == planned_len:
        return rows
    own = mesh.token_groups[scope].ranks
    more = _tokens_of(batch, seq_len, own) - _tokens_of(batch, planned_len, own)
    return rows._replace(kept=np.maximum(more + rows.kept, 0).tolist())


def _tokens_of(batch: MicroBatch, seq_len: int, ranks: Ints) -> Ints:
    """How many each of the live `ranks` has in this pass."""
    layout, counts = batch.mesh.layout, dict[int, int]()
    for rank in ranks.tolist():
        if rank not in counts:
            together, rows = batch.spread(seq_len, int(layout.stage[rank]), int(layout.replica[rank]))
            counts.update(zip(together.tolist(), rows, strict=True))
    return np.array([counts[rank] for rank in ranks.tolist()], np.int64)
