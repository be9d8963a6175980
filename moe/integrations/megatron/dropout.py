"""Dropout whose masks depend on the seed, the place in the model and the sample, and so not on the layout."""

import torch
from torch import Tensor

from moe.layers.jitter import Key, uniform
from nonuniform.comm.tokens import TokenSlice
from nonuniform.fusion import WARM_UP_TOKENS, Fusing


class Dropout(Fusing):
    """It keeps no state, so a pass that is redone or recomputed gets the same masks.

    `width` is the model's. All values are drawn in rows of that width, so that one compiled kernel serves every mask.
    """

    def __init__(self, rate: float, key: Key, width: int) -> None:
        super().__init__()
        self.rate = rate
        self.key = key
        self.width = width

    def is_on(self, tokens: TokenSlice) -> bool:
        return self.rate > 0 and self.training and tokens.batch.training

    def forward(self, hidden: Tensor, tokens: TokenSlice) -> Tensor:
        """[my tokens, width] -> [my tokens, width]"""
        if not self.is_on(tokens):
            return hidden
        drawn = self._draw(self.key, tokens.batch.samples, tokens.seq_len, tokens.mine, hidden.device)
        return self._drop(hidden, drawn)

    def of_head(self, probabilities: Tensor, head: int, samples: range) -> Tensor:
        """Drop from one attention head's `probabilities` [samples, seq_len, seq_len], whether or not it `is_on`."""
        size = probabilities.shape[1] * probabilities.shape[2]
        rows = -(-size // self.width)
        drawn = self._draw((*self.key, head), samples, rows, slice(0, len(samples) * rows), probabilities.device)
        by_sample = drawn.view(len(samples), rows * self.width)
        return self._drop(probabilities, by_sample[:, :size].view_as(probabilities))

    def warm_up(self, device: torch.device) -> None:
        if self.rate:
            self._draw(self.key, range(1), WARM_UP_TOKENS, slice(0, WARM_UP_TOKENS), device)

    def _draw(self, key: Key, samples: range, rows: int, mine: slice, device: torch.device) -> Tensor:
        # In float32 whatever the model's type: bfloat16 would round the rate, and float64 would give other masks.
        like = torch.empty(0, self.width, dtype=torch.float32, device=device)
        return uniform(key, samples, rows, mine, (0.0, 1.0), like)

    def _drop(self, values: Tensor, drawn: Tensor) -> Tensor:
        return values.masked_fill(drawn < self.rate, 0) / (1 - self.rate)
