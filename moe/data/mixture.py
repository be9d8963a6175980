"""Samples from several sources, in given shares. Like all data, they are addressed by position."""

import bisect
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise

import numpy as np

from moe.data.reader import TokenReader
from moe.data.samples import Batch, Samples, Totals
from moe.data.tokens import TokenFile
from nonuniform.partition.layout import Ints

Split = Callable[[TokenFile, float], tuple[TokenFile, TokenFile]]


@dataclass(frozen=True)
class Source:
    name: str
    weight: float
    tokens: TokenFile


@dataclass(frozen=True)
class Mixture:
    """Small enough to hand to every worker."""

    sources: tuple[Source, ...]

    @property
    def weights(self) -> list[int]:
        """The smallest whole numbers in the ratio of the weights as written: 0.7 and 0.3 give 7 and 3."""
        fractions = [Fraction(str(source.weight)) for source in self.sources]
        scale = math.lcm(*(fraction.denominator for fraction in fractions))
        whole = [int(fraction * scale) for fraction in fractions]
        common = math.gcd(*whole)
        return [weight // common for weight in whole]

    @property
    def digest(self) -> str:
        """Of all that decides the samples, so not of the names."""
        digests = [source.tokens.digest for source in self.sources]
        return hashlib.sha256(f"{digests} {self.weights}".encode()).hexdigest()

    @property
    def vocab_size(self) -> int | None:
        """The tokenizer's; None if all sources are ready-made ids."""
        return next((size for source in self.sources if (size := source.tokens.vocab_size) is not None), None)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return tuple(sorted({token for source in self.sources for token in source.tokens.stop_tokens}))

    def holds_type(self, dtype: str) -> bool:
        return any(source.tokens.holds_type(dtype) for source in self.sources)

    def split(self, fraction: float, split: Split = TokenFile.split) -> tuple["Mixture", "Mixture"]:
        """The sources' heads, for training, and the last `fraction` of each, for validation."""
        heads, tails = [], []
        for source in self.sources:
            head, tail = split(source.tokens, fraction)
            heads.append(replace(source, tokens=head))
            tails.append(replace(source, tokens=tail))
        return Mixture(tuple(heads)), Mixture(tuple(tails))


class MixedSamples:
    """Each position belongs to one source, and gets that source's next sample. Each source has epochs of its own."""

    def __init__(self, mixture: Mixture, seq_len: int, shuffle: bool, seed: int) -> None:
        self.seq_len = seq_len
        self.names = [source.name for source in mixture.sources]
        self._weights = mixture.weights
        # Sources of one length would otherwise be shuffled alike.
        self._parts = [
            Samples(source.tokens, seq_len, shuffle, f"{seed}/source {index}" if index else seed)
            for index, source in enumerate(mixture.sources)
        ]
        indexes = [source.tokens.index for source in mixture.sources if source.tokens.index]
        self.has_masks = bool(indexes)
        self._by_document = any(index.by_document for index in indexes)

    def __len__(self) -> int:
        """The positions before any source begins its second epoch."""
        sizes = [len(part) for part in self._parts]

        def repeats(stop: int) -> bool:
            return any(len(taken) > size for taken, size in zip(shares(self._weights, range(stop)), sizes, strict=True))

        return bisect.bisect_left(range(sum(sizes) + 1), True, key=repeats) - 1

    def readers(self) -> list[TokenReader]:
        """Opens each source, as `Samples.open` does."""
        return [reader for part in self._parts for reader in part.readers()]

    def batch(self, positions: range) -> Ints:
        """As `Samples.batch`, for consecutive positions."""
        return self.read(positions).ids

    def read(self, positions: range) -> Batch:
        """As `Samples.read`. If any source has masks or documents, every batch does."""
        shape = len(positions), self.seq_len
        ids = np.empty((len(positions), self.seq_len + 1), np.int64)
        counted = np.ones(shape, bool) if self.has_masks else None
        documents = np.zeros(shape, np.int64) if self._by_document else None
        batch = Batch(ids, counted, documents)
        chosen = choose(self._weights, positions)
        for index, own in enumerate(shares(self._weights, positions)):
            if own:
                for whole, part in zip(batch, self._parts[index].read(own), strict=True):
                    if whole is not None and part is not None:
                        whole[chosen == index] = part
        return batch

    def totals(self, positions: range) -> list[Totals]:
        """For each source."""
        taken = shares(self._weights, positions)
        return [part.totals(own)[0] for part, own in zip(self._parts, taken, strict=True)]


def samples_of(tokens: TokenFile | Mixture, seq_len: int, shuffle: bool, seed: int) -> Samples | MixedSamples:
    if isinstance(tokens, Mixture):
        return MixedSamples(tokens, seq_len, shuffle, seed)
    return Samples(tokens, seq_len, shuffle, seed)


def shares(weights: Sequence[int], positions: range) -> list[range]:
    """For each source, the positions in its own stream of samples that it gives to these consecutive `positions`.

    Of the first n positions, the first half of the sources gets its exact share, rounded. Each half divides its own
    positions in the same way. So each halving is off by half a sample at most, and nothing is stored or drawn.
    Resumed runs rely on this order, so it is part of the checkpoint format.
    """
    if len(weights) == 1:
        return [positions]
    half = len(weights) // 2
    first, second = _divide(weights, positions)
    return shares(weights[:half], first) + shares(weights[half:], second)


def choose(weights: Sequence[int], positions: range) -> Ints:
    """The source at each position, by the rule of `shares`."""
    chosen = np.zeros(len(positions), np.int64)
    if len(weights) > 1 and positions:
        half = len(weights) // 2
        counts = _first_half_gets(weights, range(positions.start, positions.stop + 1))
        in_first = np.array([after > before for before, after in pairwise(counts)])
        first, second = _divide(weights, positions)
        chosen[in_first] = choose(weights[:half], first)
        chosen[~in_first] = half + choose(weights[half:], second)
    return chosen


def _divide(weights: Sequence[int], positions: range) -> tuple[range, range]:
    if positions.step != 1:
        raise ValueError(f"a mixture is read at consecutive positions, not at {positions}")
    start, stop = _first_half_gets(weights, [positions.start, positions.stop])
    return range(start, stop), range(positions.start - start, positions.stop - stop)


def _first_half_gets(weights: Sequence[int], stops: Sequence[int]) -> list[int]:
    """Of the positions before each of `stops`. In Python's integers, which neither round nor overflow."""
    part = sum(weights[: len(weights) // 2])
    total = sum(weights)
    return [(2 * stop * part + total) // (2 * total) for stop in stops]
