"""The loss's chunks of logits, against torch's whole ones."""

import pytest
import torch
from harness import distance

from nonuniform.layers import logits


@pytest.fixture(autouse=True)
def chunks_of_8_rows(monkeypatch):
    monkeypatch.setattr(logits, "LOGITS_AT_ONCE", {"cpu": 1})
    monkeypatch.setattr(logits, "ROW_MULTIPLE", 8)


def whole(hidden, weight, targets):
    every = hidden.double() @ weight.double().T
    return torch.stack([every.logsumexp(1), (every * (torch.arange(len(weight)) == targets[:, None])).sum(1)], 1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("rows", [5, 8, 37])
def test_values_and_gradients(dtype, tolerance, rows):
    torch.manual_seed(rows)
    inputs = [torch.randn(count, 6, dtype=dtype, requires_grad=True) for count in (50, rows)]
    targets, slopes = torch.randint(-3, rows, (50,)), torch.randn(50, 2)
    results = []
    for function in (logits.summarise_logits, whole):
        summary = function(*inputs, targets)
        results.append([summary.detach(), *torch.autograd.grad((summary * slopes).sum(), inputs)])
    assert max(map(distance, *results)) < tolerance


def test_large_logits_do_not_overflow():
    hidden, weight = torch.tensor([[1.0], [-1.0]]), 1000 * torch.arange(20.0)[:, None]
    assert logits.summarise_logits(hidden, weight, torch.tensor([9, -1])).tolist() == [[19_000, 9000], [0, 0]]


@pytest.mark.parametrize(("tokens", "rows"), [(0, 9), (3, 0)])
def test_a_rank_without_tokens_or_rows_has_gradients_of_zero(tokens, rows):
    inputs = [torch.ones(count, 2, requires_grad=True) for count in (tokens, rows)]
    summary = logits.summarise_logits(*inputs, torch.full((tokens,), -1))
    assert summary.tolist() == [[-torch.inf, 0]] * tokens
    assert not any(gradient.any() for gradient in torch.autograd.grad(summary, inputs, torch.ones_like(summary)))
