"""Attention with a full matrix of scores, and the cases that the kernels are compared with it on."""

import numpy as np
import torch

from nonuniform.comm.documents import Documents
from nonuniform.layers.attention_kernels import attend, attend_run
from nonuniform.layers.token_run import token_run, whole_samples

LENGTHS = [[1, 140, 2, 150, -8], [301], [127, 1, 130, -43]]
"""Of the documents in each of three samples. A negative length is padding."""
CASES = {
    "documents": {"packed": True},
    "window": {"window": 37},
    "window of one": {"window": 1, "sinks": True},
    "sinks": {"sinks": True},
    "narrow values": {"width": 24, "value_width": 16, "scale": 0.3},
    "all at an odd width": {"packed": True, "window": 131, "sinks": True, "width": 10, "value_width": 14},
}
RUNS = [(0, 903), (0, 200), (141, 290), (250, 800), (301, 302), (600, 601), (430, 903)]
"""Of the three samples' tokens: from and to the inside of documents, across samples, and of single tokens."""


def numbered(lengths):
    """[samples, seq_len], for `MicroBatch.tokens`. Documents that are no neighbours may share a number."""
    rows = [[-1 if n < 0 else index % 2 for index, n in enumerate(row) for _ in range(abs(n))] for row in lengths]
    return np.array(rows)


def dense(query, key, value, numbers, window, sinks, scale):
    """As `attend`, with the documents' `numbers`."""
    key, value = (heads.repeat_interleave(query.shape[2] // key.shape[2], 2) for heads in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * (scale or query.shape[3] ** -0.5)
    behind = torch.arange(query.shape[1])[:, None] - torch.arange(query.shape[1])
    seen = (behind >= 0) & (behind < (window or query.shape[1]))
    if numbers is not None:
        segments = torch.from_numpy((np.diff(numbers, prepend=0) != 0).cumsum(1))
        seen = seen & (segments[:, None, :, None] == segments[:, None, None, :])
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3)[..., : query.shape[1]], value)


def errors(dtype, device, packed=False, window=None, sinks=False, width=8, value_width=8, scale=None, run=None):
    """The relative errors of the result of `attend` and of each gradient, against float64 on the same inputs.

    With the start and stop of a `run`, they are those of `attend_run`.
    """
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 301, 6, value_width), (3, 301, 6, width), (3, 301, 2, width), (3, 301, 2, value_width), (6,)]
    gradient, *inputs = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes[: 4 + sinks])
    numbers = numbered(LENGTHS) if packed else None

    exact = [tensor.double().detach().requires_grad_() for tensor in inputs]
    right = dense(*exact[:3], numbers, window, exact[3] if sinks else None, scale)
    if run is not None:
        right, gradient = (each.flatten(0, 1)[slice(*run)] for each in (right, gradient))
    expected = [right.detach(), *torch.autograd.grad(right, exact, gradient.double())]

    ours = [tensor.to(device).detach().requires_grad_() for tensor in inputs]
    documents = Documents(numbers, torch.device(device)) if packed else None
    options = {"window": window, "sinks": ours[3] if sinks else None, "scale": scale}
    if run is None:
        mixed = attend(*ours[:3], documents, **options)
    else:
        start, stop = run
        query, key, value = (each.flatten(0, 1)[start // 301 * 301 : stop] for each in ours[:3])
        tokens = token_run(documents or whole_samples(3, 301, torch.device(device)), start, stop)
        mixed = attend_run(query[start % 301 :], key, value, tokens, **options)
    assert mixed.dtype == dtype and mixed.shape == right.shape
    found = [mixed.detach(), *torch.autograd.grad(mixed, ours, gradient.to(device))]
    # A query that sees one key alone has no gradient, so there the error is absolute.
    return [float((a.cpu().double() - b).norm() / (b.norm() or 1)) for a, b in zip(found, expected, strict=True)]
