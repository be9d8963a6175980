"""Causal attention within documents and windows, with sinks, in memory that is linear in the number of tokens."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nonuniform import cpu
from nonuniform.comm.documents import Documents
from nonuniform.comm.tokens import TokenSlice
from nonuniform.first_order import first_order
from nonuniform.layers.norm import precise
from nonuniform.layers.token_run import TokenRun, token_run, whole_samples
from nonuniform.torch_private import cpu_attention, cpu_attention_backward, flash_attention, flash_attention_backward

_QUERIES_AT_ONCE, _QUERIES_AT_ONCE_ON_A_GPU = 128, 512
_MOST_SEGMENTS = 65535
"""Flash attention has a row of its grid for each segment, and CUDA allows no more rows."""
_LOG2_E = math.log2(math.e)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents | None = None,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Causal attention: [samples, seq_len, heads, value width].

    Args:
        query: [samples, seq_len, heads, width]
        key: [samples, seq_len, key heads, width]. Each serves an equal run of the query heads.
        value: [samples, seq_len, key heads, value width]
        documents: A token sees only its own segment.
        window: A token sees only this many tokens, itself included.
        sinks: [heads]: a score that joins each softmax, and has no value.
        scale: Multiplies the scores. The default is one over the root of the width.
    """
    samples, seq_len, _, width = query.shape
    if query.numel() == 0:
        return _nothing(query, key, value, sinks)
    if window is not None and window >= seq_len:
        window = None
    if documents is None and window is None and sinks is None and value.shape[3] == width:
        if query.is_cuda:
            return _plain(query, key, value, scale, is_causal=True)
        return cpu.causal_attention(partial(_plain, scale=scale), query, key, value)
    run = token_run(documents or whole_samples(samples, seq_len, query.device), 0, samples * seq_len)
    query, key, value = (heads.flatten(0, 1) for heads in (query, key, value))
    return attend_run(query, key, value, run, window=window, sinks=sinks, scale=scale).unflatten(0, (samples, seq_len))


def attend_run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    run: TokenRun,
    *,
    window: int | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Causal attention for some consecutive tokens of a pass: [len(run), heads, value width].

    Args:
        query: [len(run), heads, width]
        key: [keys, key heads, width], of the tokens that end with the run's last. They begin at
            `run.first_key(window)` or earlier. Each key head serves an equal run of the query heads.
        value: [keys, key heads, value width]
        run: The queries' tokens.
        window: As for `attend`.
        sinks: As for `attend`.
        scale: As for `attend`.
    """
    if query.numel() == 0:
        return _nothing(query, key, value, sinks)
    unseen = len(key) - (run.stop - run.first_key(window))
    if unseen < 0 or len(query) != len(run):
        raise ValueError(f"{len(query)} queries and {len(key)} keys do not fit tokens {run.start} to {run.stop}")
    if unseen:
        key, value = key[unseen:], value[unseen:]
    # Under autocast, a norm may have widened queries and keys.
    query, key = query.to(value.dtype), key.to(value.dtype)
    kind: type[_Kernel] = _Blocks
    if _Flash.serves(query, value, run.documents):
        kind = _Flash
    elif _CpuFlash.serves(query, value, run, window):
        kind = _CpuFlash
    kernel = kind(run, window, query.shape[2] ** -0.5 if scale is None else scale)
    return _Attend.apply(query, key, value, sinks, kernel)


def _nothing(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
    """The result for no queries. The kernels refuse those, yet backward must reach every input."""
    nothing = sum(tensor.sum() for tensor in (query, key, value, sinks) if tensor is not None)
    return value.new_zeros(*query.shape[:-1], value.shape[-1]) + nothing


def scores_of_a_head(tokens: TokenSlice, window: int | None) -> int:
    """About how many pairs of a query and a key `attend` computes for each head."""
    if tokens.documents is None:
        lengths = np.full(len(tokens.batch.samples), tokens.seq_len)
    else:
        lengths = np.diff(tokens.documents.bounds)
    beyond = np.maximum(lengths - (window or tokens.seq_len), 0)
    return int((lengths**2 - beyond**2).sum()) // 2


def _plain(query: Tensor, key: Tensor, value: Tensor, scale: float | None, **masking: Any) -> Tensor:
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    grouped = key.shape[1] != query.shape[1]
    mixed = F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=grouped, **masking)
    return mixed.transpose(1, 2)


class _Kernel:
    """Attention of [tokens, heads, width]. `log_sums` is [heads, tokens]: the log-sum-exp of each query's scores."""

    def __init__(self, run: TokenRun, window: int | None, scale: float) -> None:
        self.run, self.window, self.scale = run, window, scale
        self.first_key = run.first_key(window)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The mixed values, and `log_sums`."""
        raise NotImplementedError

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, mixed: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, ...]:
        """The gradients of queries, keys and values. It makes the probabilities again from `log_sums`."""
        raise NotImplementedError


class _Attend(torch.autograd.Function):
    """A sink only adds a term to the softmax's denominator.

    So forward shrinks the kernel's result. Given that result and the larger denominator, the kernel's own backward
    finds the probabilities with the sink, and so the right gradients.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, kernel: _Kernel) -> Tensor:
        with _without_autocast(query.device):
            mixed, log_sums = kernel.forward(query, key, value)
        if sinks is not None:
            mixed.mul_((log_sums - sinks[:, None]).sigmoid().T[:, :, None])
            log_sums = torch.logaddexp(log_sums, sinks[:, None].to(log_sums.dtype))
        ctx.kernel = kernel
        ctx.save_for_backward(query, key, value, mixed, log_sums, sinks)
        return mixed

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mixed, log_sums, sinks = ctx.saved_tensors
        with _without_autocast(query.device):
            to_heads = ctx.kernel.backward(gradient, query, key, value, mixed, log_sums)
        if sinks is None:
            return *to_heads, None, None
        along = (gradient * mixed).sum(2, dtype=log_sums.dtype)
        to_sinks = -((sinks[:, None] - log_sums).exp() * along.T).sum(1)
        return *to_heads, to_sinks.to(sinks.dtype), None


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


class _Flash(_Kernel):
    """torch's FlashAttention-2 for segments of any lengths. Heads are padded to one width, a multiple of 8.

    Where a segment has more keys than queries, the kernel aligns the last query with the last key.
    """

    @staticmethod
    def serves(query: Tensor, value: Tensor, documents: Documents) -> bool:
        width = _common_width(query, value)
        return (
            query.is_cuda
            and query.dtype in (torch.bfloat16, torch.float16)
            and torch.version.hip is None
            and torch.backends.cuda.flash_sdp_enabled()
            and torch.cuda.get_device_capability(query.device)[0] >= 8
            and (width <= 192 or 224 < width <= 256)  # Some GPUs have no backward for the widths between.
            and len(documents.bounds) - 1 <= _MOST_SEGMENTS
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        heads = _padded(_common_width(query, value), query, key, value)
        mixed, log_sums, self._state = flash_attention(heads, *self._options())
        return mixed[:, :, : value.shape[2]].contiguous(), log_sums

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, mixed: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, ...]:
        heads = _padded(_common_width(query, value), gradient.contiguous(), query, key, value, mixed)
        found = flash_attention_backward(heads, log_sums, self._state, *self._options())
        return tuple(wide[:, :, : own.shape[2]] for wide, own in zip(found, (query, key, value), strict=True))

    def _options(self) -> tuple[list[Tensor], int, int | None, float]:
        bounds = [self.run.device_bounds(first) for first in (self.run.start, self.first_key)]
        # With a longest segment of 1, the kernel would take the call for decoding, and lay out `log_sums` otherwise.
        return bounds, max(self.run.documents.longest, 2), self.window, self.scale


def _common_width(query: Tensor, value: Tensor) -> int:
    return -(-max(query.shape[2], value.shape[2]) // 8) * 8


def _padded(width: int, *tensors: Tensor) -> list[Tensor]:
    return [heads if heads.shape[2] == width else F.pad(heads, (0, width - heads.shape[2])) for heads in tensors]


class _CpuFlash(_Kernel):
    """torch's fused kernel for CPUs, for a run inside one segment.

    It aligns the first query with the first key, so the keys before the run take a second call, without a mask.
    """

    @staticmethod
    def serves(query: Tensor, value: Tensor, run: TokenRun, window: int | None) -> bool:
        if query.device.type != "cpu" or query.dtype not in (torch.float32, torch.float64):
            return False
        return window is None and query.shape[2] == value.shape[2] and len(run.bounds(run.start)) == 2

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        earlier = len(key) - len(query)
        mixed, log_sums = cpu_attention([query, key[earlier:], value[earlier:]], True, self.scale)
        if earlier:
            more, its_log_sums = cpu_attention([query, key[:earlier], value[:earlier]], False, self.scale)
            mixed = mixed.lerp(more, (its_log_sums - log_sums).sigmoid().T[:, :, None])
            log_sums = log_sums.logaddexp(its_log_sums)
        return mixed, log_sums

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, mixed: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, ...]:
        def through(keys: slice, causal: bool) -> list[Tensor]:
            heads = [gradient, query, key[keys], value[keys], mixed]
            return cpu_attention_backward(heads, log_sums, causal, self.scale)

        earlier = len(key) - len(query)
        own = through(slice(earlier, None), causal=True)
        if not earlier:
            return tuple(own)
        before = through(slice(earlier), causal=False)
        return before[0] + own[0], torch.cat([before[1], own[1]]), torch.cat([before[2], own[2]])


class _Blocks(_Kernel):
    """Plain products in float32 at least, of a block of queries at a time with the keys that the block sees.

    Scores are in base 2, since on some CPUs `exp2` is much faster than `exp`.
    """

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys, values = (_by_key(heads, key.shape[1]) for heads in (query, key, value))
        mixed = queries.new_empty(*queries.shape[:2], value.shape[2])
        log_sums = queries.new_empty(*queries.shape[:2], 1)
        for rows, seen, scores in self._scores(queries, keys):
            peaks = scores.amax(2, keepdim=True)
            sums = scores.sub_(peaks).exp2_().sum(2, keepdim=True)
            mixed[:, rows] = (scores @ values[:, seen]).div_(sums)
            log_sums[:, rows] = sums.log2_().add_(peaks)
        return _by_token(mixed, len(query), value.dtype), _by_token(log_sums, len(query))[:, :, 0].T / _LOG2_E

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, mixed: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, ...]:
        along = (precise(gradient) * mixed).sum(2, keepdim=True)
        given = (query, key, value, gradient, along, log_sums.T[:, :, None] * _LOG2_E)
        queries, keys, values, gradient, along, log_sums = (_by_key(heads, key.shape[1]) for heads in given)
        to_queries, to_keys, to_values = torch.empty_like(queries), torch.zeros_like(keys), torch.zeros_like(values)
        for rows, seen, scores in self._scores(queries, keys):
            probabilities = scores.sub_(log_sums[:, rows]).exp2_()
            to_values[:, seen] += probabilities.mT @ gradient[:, rows]
            to_scores = (gradient[:, rows] @ values[:, seen].mT).sub_(along[:, rows]).mul_(probabilities)
            to_queries[:, rows] = to_scores @ keys[:, seen]
            to_keys[:, seen] += to_scores.mT @ queries[:, rows]
        found = (to_queries.mul_(self.scale), to_keys.mul_(self.scale), to_values)
        return tuple(_by_token(heads, len(own), value.dtype) for heads, own in zip(found, given, strict=False))

    def _scores(self, queries: Tensor, keys: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """For each block: its rows of `queries`, the rows of `keys` that it sees, and [key heads, those, these]."""
        run, tokens = self.run, keys.shape[1]
        group, reach = queries.shape[1] // len(run), (self.window or tokens) - 1
        places = torch.arange(tokens, device=keys.device)
        earlier = tokens - len(run)
        lasts = places[earlier:, None]
        firsts = lasts - run.positions[:, None].clamp(max=reach)
        size = _QUERIES_AT_ONCE_ON_A_GPU if keys.is_cuda else _QUERIES_AT_ONCE
        for start in range(0, len(run), size):
            end = min(start + size, len(run))
            rows = slice(start * group, end * group)
            segment = int(run.documents.starts[run.start + start]) - self.first_key
            seen = slice(max(segment, earlier + start - reach, 0), earlier + end)
            unseen = (places[seen] > lasts[start:end]) | (places[seen] < firsts[start:end])
            mask = keys.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)
            scores = (queries[:, rows] * (self.scale * _LOG2_E)) @ keys[:, seen].mT
            scores.unflatten(1, (end - start, group)).add_(mask[:, None])
            yield rows, seen, scores


def _by_key(heads: Tensor, key_heads: int) -> Tensor:
    """[tokens, heads, width] -> [key heads, tokens * the heads of each, width], in float32 at least."""
    return precise(heads.unflatten(1, (key_heads, -1)).transpose(0, 1)).contiguous().flatten(1, 2)


def _by_token(heads: Tensor, tokens: int, dtype: torch.dtype | None = None) -> Tensor:
    """Undoes `_by_key`."""
    return heads.unflatten(1, (tokens, -1)).transpose(0, 1).to(dtype or heads.dtype).flatten(1, 2)
