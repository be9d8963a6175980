"""Dropless, unpadded dispatch of tokens to the copies of their experts, inside an expert group."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moe.layers.grouped import RowCounts
from moe.layers.permutation import Fanout, Reorder, inverse, transposed_blocks
from moe.placement.token_split import split_tokens
from nonuniform.comm.collectives import start_all_to_all
from nonuniform.comm.group import COUNT_LIMIT, Group
from nonuniform.comm.tokens import MicroBatch
from nonuniform.errors import PlanMismatchError
from nonuniform.partition.layout import Ints
from nonuniform.state.sharded import Shard

ROWS_FOR_HALVES = 8192
"""With fewer rows a rank, a second trip's launches cost more than it hides."""


def flows(supply: Ints, demand: Ints, index: int) -> tuple[Ints, Ints]:
    """What member `index` sends to each member, and gets from each. All are [members, experts].

    Tokens stay on their rank as far as its own copy takes them; the rest fill the copies in rank order.
    """
    staying = np.minimum(supply, demand)
    supply, demand = supply - staying, demand - staying

    def overlap(mine: Ints, theirs: Ints) -> Ints:
        end, ends = mine[: index + 1].sum(axis=0), theirs.cumsum(axis=0)
        shared = np.maximum(np.minimum(end, ends) - np.maximum(end - mine[index], ends - theirs), 0)
        shared[index] += staying[index]
        return shared

    return overlap(supply, demand), overlap(demand, supply)


def halve(outgoing: Ints, incoming: Ints, demand: Ints, index: int) -> list[tuple[Ints, Ints]]:
    """Split member `index`'s flows in two, so that each member gets about half its rows in each. See `flows`.

    The first half has a member's first experts, so at most one expert's weights are read for both.
    """
    before = demand.cumsum(axis=1) - demand
    early = np.clip(demand.sum(axis=1, keepdims=True) // 2 - before, 0, demand)
    whole = np.maximum(demand, 1)
    sent, received = outgoing * early // whole, incoming * early[index] // whole[index]
    return [(sent, received), (outgoing - sent, incoming - received)]


def _count(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The flat `choices`, and [experts + 1]: how many each expert has. Dropped ones sort last, and junk is in range."""
    flat = choices.flatten().long() % (experts + 1)
    return flat, flat.new_zeros(experts + 1).scatter_add_(0, flat, torch.ones_like(flat))


class _Transfer(NamedTuple):
    group: Group
    send: list[int]
    receive: list[int]
    by_expert: Tensor
    """The order of the received rows that the experts need, and below its inverse."""
    by_source: Tensor


class Trip:
    """Some of the tokens' choices, on their way to the experts and back."""

    def __init__(self, fanout: Fanout, counts: RowCounts, transfer: _Transfer | None) -> None:
        self._fanout, self._transfer = fanout, transfer
        self.counts = counts

    def send(self, hidden: Tensor) -> Callable[[], Tensor]:
        """Start sending [tokens, width]. The result waits for this rank's rows, ordered as `experts.ids`."""
        rows = self._fanout.spread(hidden)
        if (transfer := self._transfer) is None:
            return lambda: rows
        finish = start_all_to_all(rows, transfer.send, transfer.receive, transfer.group)
        return lambda: Reorder.apply(finish(), transfer.by_expert, transfer.by_source)

    def collect(self, rows: Tensor) -> Callable[[Tensor], Tensor]:
        """Start returning the experts' outputs. The result waits, and sums by weights [tokens, k]: [tokens, width]."""
        if (transfer := self._transfer) is None:
            return lambda weights: self._fanout.combine(rows, weights)
        rows = Reorder.apply(rows, transfer.by_source, transfer.by_expert)
        finish = start_all_to_all(rows, transfer.receive, transfer.send, transfer.group)
        return lambda weights: self._fanout.combine(finish(), weights)


class Dispatch:
    """Where one micro-batch's tokens go in one layer. Making it is the layer's one synchronisation with the host.

    `choices` is [tokens, k] of logical experts, with -1 for a choice that is dropped. If the caller knows how many
    are `served`, an EP group of one rank needs no synchronisation. With `in_halves`, many tokens that travel make
    two `trips`, so that the experts can work on one while the other is in flight.
    """

    trips: list[Trip]
    travels: bool
    rows: int
    """The number that this rank's experts get."""

    def __init__(
        self, choices: Tensor, experts: Shard, batch: MicroBatch, served: int | None = None, in_halves: bool = False
    ) -> None:
        self._experts, self._meter = experts, batch.mesh.meter
        batch.mesh.reach("dispatch")
        flat, header = _count(choices, experts.count)
        self._counts = header[:-1]
        order = flat.argsort(stable=True)
        if served is not None and batch.mesh.ep.size == 1:
            self.trips = [Trip(Fanout(order[:served], *choices.shape), RowCounts(self._counts, choices.device), None)]
            self.travels, self.rows = False, served
            return
        parts = self._exchange_counts(header, batch, in_halves)
        self.rows = sum(int(incoming.sum()) for _, incoming in parts)
        picks = order[transposed_blocks(np.concatenate([outgoing for outgoing, _ in parts]).T, choices.device)]
        self.trips = [
            self._trip(Fanout(some, *choices.shape), *part, batch.mesh.ep)
            for some, part in zip(picks.split([int(outgoing.sum()) for outgoing, _ in parts]), parts, strict=True)
        ]

    def count_in_backward(self, output: Tensor, choices: Tensor | None = None) -> None:
        """Record the experts' load when backward reaches `output`: once, however often forward is recomputed.

        `choices` are those that count as load, if they are not the ones that were dispatched.
        """
        load, meter, rows = self._experts.load, self._meter, self.rows
        counts = self._counts if choices is None else _count(choices, self._experts.count)[1][:-1]

        def count(_: Tensor) -> None:
            meter.routed += rows
            if load is not None:
                load.add(counts)

        if output.requires_grad:
            output.register_hook(count)

    def _exchange_counts(self, header: Tensor, batch: MicroBatch, in_halves: bool) -> list[tuple[Ints, Ints]]:
        """The `flows` of each trip."""
        group, digest = batch.mesh.ep, batch.plan.digest % COUNT_LIMIT
        header[-1:].fill_(digest)
        headers = group.stack_counts(header)
        if (stale := headers[:, -1] != digest).any():
            raise PlanMismatchError(f"rank {group.rank} and ranks {group.ranks[stale].tolist()} have different plans")
        supply, speeds = headers[:, :-1], batch.plan.speeds[group.ranks]
        # A rank that is leaving has no speed, yet serves its experts until they have moved.
        speeds = np.where(speeds > 0, speeds, 1)
        demand = split_tokens(supply.sum(axis=0), self._experts.computing[:, group.ranks], speeds).T
        # All members see the same counts, so all skip the transfers together, as while a newcomer catches up.
        self.travels = not np.array_equal(supply, demand)
        outgoing, incoming = flows(supply, demand, group.index)
        if in_halves and self.travels and supply.sum() >= ROWS_FOR_HALVES * group.size:
            return halve(outgoing, incoming, demand, group.index)
        return [(outgoing, incoming)]

    def _trip(self, fanout: Fanout, outgoing: Ints, incoming: Ints, group: Group) -> Trip:
        incoming = incoming[:, self._experts.ids]
        counts = RowCounts(incoming.sum(axis=0), group.device)
        if not self.travels:
            return Trip(fanout, counts, None)
        by_expert = transposed_blocks(incoming, group.device)
        send, receive = outgoing.sum(axis=1).tolist(), incoming.sum(axis=1).tolist()
        return Trip(fanout, counts, _Transfer(group, send, receive, by_expert, inverse(by_expert)))
