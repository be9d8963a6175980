"""Dropless, unpadded dispatch of tokens to the copies of their experts, inside an expert group."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from moe.layers.permutation import Fanout, Reorder, inverse, transposed_blocks
from moe.placement.token_split import split_tokens
from nonuniform.comm.collectives import start_all_to_all
from nonuniform.comm.group import COUNT_LIMIT
from nonuniform.comm.tokens import MicroBatch
from nonuniform.errors import PlanMismatchError
from nonuniform.partition.layout import Ints
from nonuniform.state.sharded import Shard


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


class Dispatch:
    """The round trip of one micro-batch's tokens in one layer. Making it is the layer's one host sync.

    `choices` is [tokens, k] of logical experts, with -1 for a choice that is dropped.
    """

    def __init__(self, choices: Tensor, experts: Shard, batch: MicroBatch) -> None:
        self._group = group = batch.mesh.ep
        self._experts, device = experts, choices.device
        batch.mesh.reach("dispatch")
        flat = choices.flatten().long() % (experts.count + 1)  # Dropped choices sort last.
        header = flat.new_zeros(experts.count + 1).scatter_add_(0, flat, torch.ones_like(flat))
        self._counts = header[:-1]
        digest = batch.plan.digest % COUNT_LIMIT
        header[-1:].fill_(digest)
        headers = group.stack_counts(header)
        if (stale := headers[:, -1] != digest).any():
            raise PlanMismatchError(f"rank {group.rank} and ranks {group.ranks[stale].tolist()} have different plans")

        supply, speeds = headers[:, :-1], batch.plan.speeds[group.ranks]
        # A rank that is leaving has no speed, yet serves its experts until they have moved.
        demand = split_tokens(supply.sum(axis=0), experts.computing[:, group.ranks], np.where(speeds > 0, speeds, 1))
        outgoing, incoming = flows(supply, demand.T, group.index)
        incoming = incoming[:, experts.ids]
        self.sizes: Ints = incoming.sum(axis=0)
        """Rows for each of this rank's experts."""
        self._send, self._receive = outgoing.sum(axis=1).tolist(), incoming.sum(axis=1).tolist()
        self._fanout = Fanout(flat.argsort(stable=True)[transposed_blocks(outgoing.T, device)], *choices.shape)
        # All members see the same counts, so all skip the transfers together, as while a newcomer catches up.
        self.travels = not np.array_equal(supply, demand.T)
        if self.travels:
            self._by_expert = transposed_blocks(incoming, device)
            self._by_source = inverse(self._by_expert)

    def send(self, hidden: Tensor) -> Callable[[], Tensor]:
        """Start sending [tokens, width]. The result waits for this rank's rows, ordered as `experts.ids`."""
        rows = self._fanout.spread(hidden)
        if not self.travels:
            return lambda: rows
        finish = start_all_to_all(rows, self._send, self._receive, self._group)
        return lambda: Reorder.apply(finish(), self._by_expert, self._by_source)

    def collect(self, rows: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        """Start returning the experts' outputs. The result waits for their sum by `weights`: [tokens, width]."""
        if rows.requires_grad:
            # Counted in backward, which happens once however often forward is recomputed.
            rows.register_hook(self._counter())
        if not self.travels:
            return lambda: self._fanout.combine(rows, weights)
        rows = Reorder.apply(rows, self._by_source, self._by_expert)
        finish = start_all_to_all(rows, self._receive, self._send, self._group)
        return lambda: self._fanout.combine(finish(), weights)

    def _counter(self) -> Callable[[Tensor], None]:
        load, counts, meter, received = (self._experts.load, self._counts, self._group.meter, int(self.sizes.sum()))

        def count(_: Tensor) -> None:
            meter.routed += received
            if load is not None:
                load.add(counts)

        return count
