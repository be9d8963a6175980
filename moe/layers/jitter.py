"""Draws for the router's noise and for dropout.

Each sample has a stream of NumPy's PCG64, so they depend on neither the layout nor the device.

A GPU draws all values at once, by jumping ahead. The generator's state steps as `s -> A * s + c`, so after n steps it
is `s + G(n) * d`, where `G(n) = 1 + A + ... + A^(n-1)` and `d` is the first step's difference.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from nonuniform.copies import to_device
from nonuniform.fusion import Region
from nonuniform.state.seeded import keyed_generator

Key = tuple[int | str, ...]
_Wide = tuple[Tensor, Tensor]
"""128-bit integers, as their high and low 64 bits."""
_A, _MODULUS = 0x2360ED051FC65DA44385DF649FCCF645, 1 << 128


def noise(key: Key, samples: range, seq_len: int, mine: slice, jitter: float, like: Tensor) -> Tensor:
    """Values from [1 - jitter, 1 + jitter] for the tokens `mine` of `samples`, as `like` is: [my tokens, hidden]."""
    return uniform(key, samples, seq_len, mine, (1 - jitter, 1 + jitter), like)


def uniform(key: Key, samples: range, seq_len: int, mine: slice, bounds: tuple[float, float], like: Tensor) -> Tensor:
    """Values between `bounds` for the tokens `mine` of `samples`, with the width, type and device of `like`."""
    first, last = mine.start // seq_len, -(-mine.stop // seq_len)
    generators = [keyed_generator(*key, sample) for sample in samples[first:last]]
    tokens = slice(mine.start - first * seq_len, mine.stop - first * seq_len)
    draw = draw_by_jumping if like.is_cuda else draw_in_order
    return draw(generators, seq_len, tokens, bounds, like)


def draw_in_order(
    generators: list[np.random.Generator], seq_len: int, tokens: slice, bounds: tuple[float, float], like: Tensor
) -> Tensor:
    """The rows `tokens` of [generators * seq_len, hidden]."""
    drawn = np.empty((len(generators), seq_len, like.shape[1]))
    for sample, generator in zip(drawn, generators, strict=True):
        sample[:] = generator.uniform(*bounds, sample.shape)
    return torch.from_numpy(drawn).flatten(0, 1)[tokens].to(like)


def draw_by_jumping(
    generators: list[np.random.Generator], seq_len: int, tokens: slice, bounds: tuple[float, float], like: Tensor
) -> Tensor:
    """The same values as `draw_in_order`, made on the device of `like`."""
    device = like.device
    states = [generator.bit_generator.state["state"] for generator in generators]
    starts = _halves(value for s in states for value in (s["state"], (_A - 1) * s["state"] + s["inc"]))
    to_token, to_feature = _jumps(seq_len, like.shape[1], device)
    index = torch.arange(tokens.start, tokens.stop, device=device)
    by_token = to_device(starts.reshape(-1, 4), device)[index // seq_len], to_token[index % seq_len]
    return _uniform(*by_token, to_feature, to_device(np.array(bounds), device), like.new_empty(0))


@lru_cache(maxsize=4)
def _jumps(seq_len: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """[seq_len, 4]: `G(n)` and `A^n` for the n values before each token. [2, width]: `G(1)` to `G(width)`."""
    by_feature = list(accumulate(range(width - 1), lambda sum_, _: (sum_ * _A + 1) % _MODULUS, initial=1))
    power = pow(_A, width, _MODULUS)
    by_token = accumulate(range(seq_len - 1), lambda sum_, _: (sum_ * power + by_feature[-1]) % _MODULUS, initial=0)
    both = _halves(value for sum_ in by_token for value in (sum_, (_A - 1) * sum_ + 1))
    return to_device(both.reshape(-1, 4), device), to_device(_halves(by_feature).T.copy(), device)


def _halves(values: Iterable[int]) -> np.ndarray:
    """[values, 2] of int64."""
    return np.array([divmod(value % _MODULUS, 1 << 64) for value in values], np.uint64).view(np.int64).reshape(-1, 2)


@Region
def _uniform(starts: Tensor, to_token: Tensor, to_feature: Tensor, bounds: Tensor, like: Tensor) -> Tensor:
    state, step = (starts[:, 0:1], starts[:, 1:2]), (starts[:, 2:3], starts[:, 3:4])
    state = _add(state, _multiply(step, (to_token[:, 0:1], to_token[:, 1:2])))
    step = _multiply(step, (to_token[:, 2:3], to_token[:, 3:4]))
    high, low = _add(state, _multiply(step, (to_feature[0], to_feature[1])))
    # The output is the two halves' XOR, rotated right by the top six bits. Its top 53 bits are the fraction.
    mixed, turn = high ^ low, (high >> 58) & 63
    rotated = ((mixed >> turn) & ~(-2 << (63 - turn))) | (mixed << (-turn & 63))
    fraction = ((rotated >> 11) & (2**53 - 1)).double() / 2**53
    return (bounds[0] + (bounds[1] - bounds[0]) * fraction).to(like.dtype)


def _add(a: _Wide, b: _Wide) -> _Wide:
    low = a[1] + b[1]
    carry = (((a[1] & b[1]) | ((a[1] | b[1]) & ~low)) >> 63) & 1
    return a[0] + b[0] + carry, low


def _multiply(a: _Wide, b: _Wide) -> _Wide:
    (a1, a0), (b1, b0) = _words(a[1]), _words(b[1])
    upper, lower = _words(a1 * b0 + _words(a0 * b0)[0])
    carry = a1 * b1 + upper + _words(a0 * b1 + lower)[0]
    return a[0] * b[1] + a[1] * b[0] + carry, a[1] * b[1]


def _words(values: Tensor) -> tuple[Tensor, Tensor]:
    """The high and the low 32 bits, unsigned."""
    return (values >> 32) & 0xFFFFFFFF, values & 0xFFFFFFFF
