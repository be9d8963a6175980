"""The products that go to oneDNN on some CPUs. Here they do so on any."""

import pytest
import torch

from moe import Architecture, LanguageModel
from nonuniform import AdamW, Batching, Job, cpu

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


@pytest.fixture
def shapes(monkeypatch):
    """Those of the calls of oneDNN."""
    seen, real = [], cpu.onednn_linear
    monkeypatch.setattr(cpu, "prefers_onednn", lambda dtype: dtype == torch.float32)
    monkeypatch.setattr(cpu, "_SMALL_PRODUCT", 1)
    monkeypatch.setattr(cpu, "onednn_linear", lambda *both: seen.append((*both[0].shape, len(both[1]))) or real(*both))
    return seen


def _layouts(rows, columns):
    yield torch.randn(rows, columns)
    yield torch.randn(columns, rows).T
    yield torch.randn(rows + 2, columns + 3)[1:-1, 2:-1]
    yield torch.randn(columns + 2, rows + 3)[1:-1, 2:-1].T
    yield torch.randn(columns).expand(rows, columns)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (37, 1, 5), (1, 19, 5), (32, 16, 48), (37, 19, 5)])
@torch.no_grad()
def test_a_product_is_right_in_any_layout(shapes, sizes):
    torch.manual_seed(0)
    for left in _layouts(*sizes[:2]):
        for right in _layouts(*sizes[1:]):
            torch.testing.assert_close(cpu.matmul(left, right), (left.double() @ right.double()).float())
    assert len(shapes) == 25


@torch.no_grad()
def test_many_numbers_of_tokens_need_few_kernels(shapes):
    for tokens in range(256, 1024, 5):
        rows = torch.ones(tokens, 4)
        assert cpu.matmul(rows.T, cpu.matmul(rows, torch.eye(4))).unique().tolist() == [tokens]
    assert len(set(shapes)) <= 2 * 17


def test_autograd_and_autocast_get_torchs_own_product(shapes):
    weight = torch.ones(3, 3, requires_grad=True)
    cpu.matmul(torch.ones(2, 3), weight).sum().backward()
    with torch.no_grad(), torch.autocast("cpu"):
        assert cpu.matmul(weight, weight).dtype == torch.bfloat16
    assert weight.grad.unique().tolist() == [2] and not shapes


def test_a_model_trains_as_in_float64(shapes):
    ids = torch.randint(256, (3, 24), generator=torch.Generator().manual_seed(0))
    figures = []
    for dtype in (torch.float32, torch.float64):
        model = LanguageModel(Architecture(hidden_size=24, num_attention_heads=3, mlp_only_layers=[0]), dtype=dtype)
        job = Job(model, AdamW(), Batching(3, 2), {"parallel": {"device": "cpu"}})
        for step in job.steps(2):
            with step:
                for batch in step.micro_batches():
                    losses = model(ids[[sample % 3 for sample in batch.samples]], batch)
                    step.backward(losses.sum(), len(losses))
        job.close()
        figures.append([step.loss, step.grad_norm])
    assert shapes and figures[0] == pytest.approx(figures[1], rel=1e-5)
