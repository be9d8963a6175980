"""The router's noise as a GPU draws it, against NumPy's."""

import pytest
import torch

from moe.layers.jitter import draw_by_jumping, draw_in_order
from nonuniform.state.seeded import keyed_generator


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("samples", "tokens"), [(1, slice(0, 300)), (3, slice(170, 777)), (0, slice(0, 0))])
def test_jumping_ahead_draws_the_same_bits(dtype, samples, tokens):
    def drawn(draw):
        generators = [keyed_generator(7, "router", sample) for sample in range(samples)]
        return draw(generators, 300, tokens, (0.9, 1.1), torch.empty(0, 37, dtype=dtype))

    assert torch.equal(drawn(draw_by_jumping), drawn(draw_in_order))
