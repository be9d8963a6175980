"""The experts' grouped product."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from moe.layers.experts import grouped_linear
from moe.layers.late_gradient import reserve_turn, with_late_weight_gradient


@pytest.mark.parametrize("late", [False, True])
def test_an_idle_expert_gets_zeros_where_the_kernel_leaves_junk(monkeypatch, late):
    sizes, spoilt = np.array([3, 0, 2, 0]), []

    def as_on_a_b200(rows, weights, offs, real=F.grouped_mm):
        def spoil(gradient):
            spoilt.append(True)
            return gradient.index_fill(0, torch.tensor([1, 3]), torch.nan)

        weights.register_hook(spoil)
        return real(rows, weights, offs=offs)

    def product(rows, weights):
        return grouped_linear(rows, weights, sizes)

    monkeypatch.setattr(F, "grouped_mm", as_on_a_b200)
    rows, weights, above = torch.randn(5, 8), torch.randn(4, 4, 8, requires_grad=True), torch.randn(5, 4)
    result = with_late_weight_gradient(product, rows, weights, reserve_turn()) if late else product(rows, weights)
    result.backward(above)
    right = [part.T @ given for part, given in zip(*(t.split(sizes.tolist()) for t in (above, rows)), strict=True)]
    assert spoilt
    torch.testing.assert_close(weights.grad, torch.stack(right))
