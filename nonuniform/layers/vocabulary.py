"""The embedding and the output layer, with their rows spread over the ranks."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nonuniform.comm import collectives
from nonuniform.comm.tokens import TokenSlice
from nonuniform.copies import to_device
from nonuniform.fusion import Fusing
from nonuniform.layers.logits import summarise_logits, warm_up_logits
from nonuniform.layers.weight_gradient import WeightGradient
from nonuniform.partition.layout import Scope
from nonuniform.partition.splits import block_size
from nonuniform.state.rows import row_lookup
from nonuniform.state.sharded import Init, Shard


class Vocabulary(Fusing):
    """A tensor-parallel embedding or output layer. A unit is a block of rows.

    For tied weights, use one instance for both `embed` and `cross_entropy`.

    Args:
        size: The number of token ids.
        hidden: The width of the model.
        dtype: The type of the weights.
        init_std: The standard deviation of the first weights.
        padding_id: A token whose row gets no gradient from `embed`.
    """

    fsdp_methods = ("embed", "cross_entropy", "logits")

    def __init__(
        self, size: int, hidden: int, *, dtype: torch.dtype, init_std: float = 0.02, padding_id: int | None = None
    ) -> None:
        super().__init__()
        self.block, self.padding_id = block_size(size), padding_id
        self.rows = Shard(size // self.block, Scope.VOCABULARY)
        self.rows.add("weight", (self.block, hidden), dtype, Init(init_std), matrix="none")
        self._lookup: tuple[np.ndarray, Tensor] | None = None

    def embed(self, ids: Tensor, tokens: TokenSlice) -> Tensor:
        """[samples, seq_len] -> [my tokens, hidden]. The padding token's row gets no gradient from this."""
        tokens = tokens.within(self.rows)
        ids = ids.flatten()[tokens.span]
        weight, rows = self.rows["weight"].flatten(0, 1), self._local_rows(ids)
        if len(weight) == 0:
            weight = F.pad(weight, (0, 0, 0, 1))
        partial = F.embedding(rows.clamp(min=0), weight) * (rows >= 0)[:, None]
        if self.padding_id is not None:
            partial = torch.where(ids[:, None] == self.padding_id, partial.detach(), partial)
        return tokens.reduce_scatter(partial)

    def cross_entropy(self, hidden: Tensor, targets: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, hidden] and [samples, seq_len] -> [my tokens]. A negative target has loss 0."""
        tokens = tokens.within(self.rows)
        everyone, weight, targets = tokens.gather(hidden), self.rows["weight"], targets.flatten()
        tokens.count_work(len(everyone) * weight.numel())
        parts = summarise_logits(
            everyone, weight, WeightGradient(self.rows.tensors["weight"]), self._local_rows(targets[tokens.span])
        )
        group, mine = tokens.group, len(hidden)
        parts = collectives.start_all_to_all(parts, tokens.rows, [mine] * group.size, group)()
        log_sums, target_logits = parts.view(group.size, mine, 2).unbind(2)
        return (log_sums.logsumexp(0) - target_logits.sum(0)) * (targets[tokens.mine] >= 0)

    def logits(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, hidden] -> [my tokens, size], for checks and sampling. Training needs only the loss."""
        tokens = tokens.within(self.rows)
        local = F.linear(tokens.gather(hidden), self.rows["weight"].flatten(0, 1))
        columns = (self.rows.ids[:, None] * self.block + np.arange(self.block)).ravel()
        whole = local.new_zeros(len(local), self.rows.count * self.block)
        return tokens.reduce_scatter(whole.index_copy(1, to_device(columns, local.device), local))

    def warm_up(self, device: torch.device) -> None:
        warm_up_logits(self.block, self.rows.tensors["weight"].dtype, device)

    def _local_rows(self, ids: Tensor) -> Tensor:
        """Each id's row in this rank's weight; negative if it has none."""
        if self._lookup is None or self._lookup[0] is not self.rows.ids:
            self._lookup = (self.rows.ids, to_device(row_lookup(self.rows.ids, self.rows.count), ids.device))
        return torch.where(ids < 0, -1, self._lookup[1][ids.clamp(min=0) // self.block] * self.block + ids % self.block)
