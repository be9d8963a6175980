"""Ways to stretch a rotary embedding over a longer context. Fields are named as in transformers' `rope_parameters`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from nonuniform.errors import InputError


@dataclass(frozen=True)
class LinearScaling:
    """Divides every rotary frequency by `factor`.

    Args:
        factor: How many times longer the context becomes.
    """

    factor: float

    def __post_init__(self) -> None:
        _require_positive(self, "factor")

    def stretch(self, frequencies: Tensor, theta: float) -> Tensor:
        """[pairs] -> [pairs]: radians a token, which fall from 1 by powers of the base `theta`."""
        return frequencies / self.factor


@dataclass(frozen=True)
class Llama3Scaling:
    """Divides the low rotary frequencies by `factor`, keeps the high ones, and blends those between.

    Args:
        factor: How many times longer the context becomes.
        original_max_position_embeddings: The context before.
        low_freq_factor: A pair of features that turns fewer times than this in that context is slowed in full.
        high_freq_factor: One that turns more often than this is kept.
    """

    factor: float
    original_max_position_embeddings: int
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        _require_positive(self, "factor", "original_max_position_embeddings", "low_freq_factor")
        if self.high_freq_factor < self.low_freq_factor:
            raise InputError("the rotary scaling's high_freq_factor must be at least its low_freq_factor")

    def stretch(self, frequencies: Tensor, theta: float) -> Tensor:
        """As in `LinearScaling`."""
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(frequencies / self.factor, frequencies, kept.clamp(0, 1))


@dataclass(frozen=True)
class YarnScaling:
    """YaRN (Peng et al., 2023): slows the low rotary frequencies, and lengthens the rotated queries and keys.

    Args:
        factor: How many times longer the context becomes.
        original_max_position_embeddings: The context before.
        beta_fast: A pair of features that turns more often than this in that context is kept.
        beta_slow: One that turns fewer times than this is slowed in full.
        truncate: Rounds those two limits outwards to whole pairs.
        attention_factor: Multiplies the rotated features. The default is `0.1 * ln(factor) + 1`.
        mscale: With `mscale_all_dim`, makes that default a ratio of two such terms, whose logarithms they weight.
        mscale_all_dim: See `mscale`. `LatentAttention` also multiplies its scores by the square of this term.
    """

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def __post_init__(self) -> None:
        _require_positive(self, "factor", "original_max_position_embeddings", "beta_fast", "beta_slow")

    def stretch(self, frequencies: Tensor, theta: float) -> Tensor:
        """As in `LinearScaling`."""
        pairs, context = len(frequencies), self.original_max_position_embeddings
        low, high = (
            pairs * math.log(context / (2 * math.pi * turns), theta) for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        places = torch.arange(pairs, dtype=frequencies.dtype, device=frequencies.device)
        slowed = (places - low) / (high - low or 0.001)
        return torch.lerp(frequencies, frequencies / self.factor, slowed.clamp(0, 1))

    @property
    def magnitude(self) -> float:
        """The factor on the rotated features of queries and keys."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._growth(self.mscale) / self._growth(self.mscale_all_dim)
        return self._growth(1.0)

    @property
    def latent_score_factor(self) -> float:
        """The factor on the scores of latent attention."""
        return self._growth(self.mscale_all_dim or 0.0) ** 2

    def _growth(self, weight: float) -> float:
        return 0.1 * weight * math.log(max(self.factor, 1.0)) + 1


RotaryScaling = LinearScaling | Llama3Scaling | YarnScaling


def _require_positive(scaling: RotaryScaling, *names: str) -> None:
    for name in names:
        value = getattr(scaling, name)
        if value is None or not 0 < value < math.inf:
            raise InputError(f"the rotary scaling's {name} is {value}; it must be a number above 0")
