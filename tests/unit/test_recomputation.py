"""Recomputation changes no gradient."""

import pytest
import torch

from moe import Architecture, LanguageModel
from nonuniform import AdamW, Batching, Job


def gradient_norm(recompute):
    sizes = Architecture(hidden_size=32, num_hidden_layers=2, num_experts=4, moe_intermediate_size=32)
    model = LanguageModel(sizes, dtype=torch.float64, recompute=recompute)
    model.embedding.requires_grad_(False)
    job = Job(model, AdamW(), Batching(1, 1))
    for step in job.steps(1):
        with step:
            for batch in step.micro_batches():
                step.backward(model(torch.arange(5)[None], batch).sum(), 4)
    job.close()
    return step.grad_norm


@pytest.mark.parametrize("recompute", [True, "attention"])
def test_blocks_above_a_frozen_embedding_get_their_gradients(recompute):
    assert gradient_norm(recompute) == pytest.approx(gradient_norm(False), rel=1e-9)
