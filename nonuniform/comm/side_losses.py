"""Losses that layers add in backward, such as a router's. They are means over tokens, whatever the main loss counts."""

import math
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nonuniform.copies import to_device
from nonuniform.partition.layout import Floats

LOGGED = ("aux_loss", "z_loss")
"""The side losses that a `step` event has fields for."""
_ROUNDING = 1e-12


class SideLosses:
    """Those of one rank in one attempt.

    All losses share one gradient, which the update divides by the step's count of terms. So backward multiplies a
    side loss by the step's terms per token, which have to be guessed, since they are known only once it is over.
    """

    def __init__(
        self, guess: float | None = None, is_final: bool = False, varies: bool = False, chunks: int = 1
    ) -> None:
        self.terms_per_token: float | Tensor | None = guess
        """None in a run that divides its side losses by the count of terms."""
        self.is_final = is_final or guess is None
        """Whether `suggest` changes nothing any more."""
        self.varies = varies
        """Whether the last step's figure is a poor guess in this run. All ranks have the same answer."""
        self.gradient_scale = 1.0
        self.chunk = 0
        """The pipeline's chunk that is running. A token passes through all, so each has a count of its own."""
        self.pass_tokens_by_chunk = [0] * chunks
        self._weighed: list[Counter[Hashable]] = [Counter() for _ in range(chunks)]
        self._logged: dict[str, list[Tensor]] = {name: [] for name in LOGGED}
        self._logged_tokens: Counter[str] = Counter()

    @property
    def pass_tokens(self) -> int:
        """This rank's tokens in the latest forward pass, without padding. The layers set it."""
        return self.pass_tokens_by_chunk[self.chunk]

    @pass_tokens.setter
    def pass_tokens(self, tokens: int) -> None:
        self.pass_tokens_by_chunk[self.chunk] = tokens

    def suggest(self, terms_per_token: float | Tensor) -> None:
        """Replace the guess, unless it has been used, suggested or measured."""
        if not self.is_final:
            self.terms_per_token, self.is_final = terms_per_token, True

    def factor(self) -> float | Tensor:
        """For the gradient of a sum over tokens that is to become their mean. `count` must get those tokens."""
        self.is_final = True
        return self.gradient_scale * (1.0 if self.terms_per_token is None else self.terms_per_token)

    def count(self, layer: Hashable, tokens: int) -> None:
        """Add the `tokens` of one pass through `layer` to the divisor. Call it in backward."""
        if self.terms_per_token is not None:
            self._weighed[self.chunk][layer] += tokens

    def log(self, name: str, loss: Tensor, tokens: int) -> None:
        """Add one layer's `loss`, a sum over so many `tokens`, to the mean that is logged. Call it in backward."""
        self._logged[name].append(loss)
        self._logged_tokens[name] += tokens

    def sums(self, device: torch.device) -> Tensor:
        """This rank's part of `SideTotals`, in float64."""
        tokens, guess = [max(layers.values(), default=0) for layers in self._weighed], self.terms_per_token
        counts = [sum(tokens), *(self._logged_tokens[name] for name in LOGGED), *tokens]
        known = to_device(torch.tensor(counts, dtype=torch.float64), device)
        first = known[0] * (0.0 if guess is None else guess)
        second = first * (0.0 if guess is None else guess)
        zero = known.new_zeros(())
        losses = [torch.stack([zero, *self._logged[name]]).sum() for name in LOGGED]
        return torch.cat([torch.stack([first, second, *losses]), known])


class SideTotals(NamedTuple):
    """The side losses of all ranks."""

    tokens: float
    """The divisor. It is 0 if no loss needs one."""
    guesses: tuple[float, float]
    """The means over those tokens of their rank's guess, and of its square."""
    means: dict[str, float | None]
    """Over layers and tokens, by name. None for a loss that no layer has, or that is not finite."""

    @classmethod
    def of(cls, sums: Floats) -> "SideTotals":
        """From `SideLosses.sums`, summed over the ranks."""
        parts = np.split(sums, np.cumsum([2, len(LOGGED), 1, len(LOGGED)]))
        (first, second), losses, (weighed,), counts, by_chunk = (part.tolist() for part in parts)
        means = {
            name: loss / count if count and math.isfinite(loss) else None
            for name, loss, count in zip(LOGGED, losses, counts, strict=True)
        }
        return cls(max(by_chunk), (first / (weighed or 1), second / (weighed or 1)), means)

    def terms_per_token(self, count: float) -> float:
        return (count or 1.0) / self.tokens

    def were_scaled_right(self, count: float) -> bool:
        """Whether all ranks guessed the terms per token: the guesses have that mean, and no variance."""
        if not self.tokens:
            return True
        right, (first, second) = self.terms_per_token(count), self.guesses
        pairs = ((first, right), (second, right * right))
        return all(math.isclose(*pair, rel_tol=_ROUNDING) for pair in pairs)
