"""The loss's chunks of logits, against torch's whole ones."""

import pytest
import torch
from harness import distance

from nonuniform import cpu
from nonuniform.layers import logits


@pytest.fixture(autouse=True)
def chunks_of_8_rows(monkeypatch):
    monkeypatch.setattr(cpu, "LOGITS_AT_ONCE", 1)
    monkeypatch.setattr(logits, "ROW_MULTIPLE", 8)


class Gradient:
    """Collects the weight's gradient, as a job does."""

    def __init__(self, weight):
        self.ticket, self.total = torch.empty(0), torch.zeros_like(weight, dtype=torch.float64)

    def add(self, terms):
        for start, left, right in terms:
            self.total[start : start + len(left)] += left.double() @ right.double()


def chunked(hidden, weight, targets, slopes):
    gradient = Gradient(weight)
    summary = logits.summarise_logits(hidden, weight[:, None], gradient, targets)
    return summary.detach(), *torch.autograd.grad(summary, hidden, slopes.to(summary.dtype)), gradient.total


def whole(hidden, weight, targets, slopes):
    every = hidden.double() @ weight.double().T
    summary = torch.stack([every.logsumexp(1), (every * (torch.arange(len(weight)) == targets[:, None])).sum(1)], 1)
    return summary.detach(), *torch.autograd.grad(summary, (hidden, weight), slopes.double())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("rows", [5, 8, 37])
@pytest.mark.parametrize("kept_rows", [0, 19, 100])
def test_values_and_gradients(monkeypatch, dtype, tolerance, rows, kept_rows):
    monkeypatch.setattr(logits, "KEPT_BYTES", kept_rows * 50 * dtype.itemsize)
    torch.manual_seed(rows)
    inputs = [torch.randn(count, 6, dtype=dtype, requires_grad=True) for count in (50, rows)]
    inputs += [torch.randint(-3, rows, (50,)), torch.randn(50, 2)]
    assert max(map(distance, chunked(*inputs), whole(*inputs))) < tolerance


def test_large_logits_do_not_overflow():
    hidden, weight = torch.tensor([[1.0], [-1.0]], requires_grad=True), 1000 * torch.arange(20.0)[:, None]
    assert chunked(hidden, weight, torch.tensor([9, -1]), torch.ones(2, 2))[0].tolist() == [[19_000, 9000], [0, 0]]


@pytest.mark.parametrize(("tokens", "rows"), [(0, 9), (3, 0)])
def test_a_rank_without_tokens_or_rows_has_gradients_of_zero(tokens, rows):
    hidden, weight = (torch.ones(count, 2, requires_grad=True) for count in (tokens, rows))
    summary, *gradients = chunked(hidden, weight, torch.full((tokens,), -1), torch.ones(tokens, 2))
    assert summary.tolist() == [[-torch.inf, 0]] * tokens
    assert not any(gradient.any() for gradient in gradients)
