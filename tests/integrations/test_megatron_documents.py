"""The plug-in's attention in packed sequences."""

from contextlib import closing
from unittest import mock

import pytest
import torch
from attention_reference import numbered
from harness import distance
from stock_megatron import described

from moe.integrations.megatron.attention import SelfAttention
from moe.integrations.megatron.dropout import Dropout
from nonuniform import AdamW, Batching, Job


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_each_document_is_as_it_is_alone(rate):
    config, _ = described("Qwen", rotary_interleaved=True, softmax_scale=9.0)
    dropout = Dropout(rate, (0, "heads"), 8)
    layer = SelfAttention(config, 100.0, config.kv_channels // 2, dropout)
    lengths = [[4, 1, 6], [9, -2]]
    hidden = torch.randn(22, config.hidden_size, dtype=config.params_dtype)
    # The masks follow a token's place in its sample, so dropout takes its own path here, but drops nothing.
    keeping = mock.patch.object(dropout, "of_head", side_effect=lambda probabilities, *_: probabilities)
    with keeping as of_head, closing(job := Job(layer, AdamW(), Batching(2, 2))):
        step = job.begin()
        packed = layer(hidden, step.micro_batch(range(2), last=False).tokens(11, numbered(lengths)))
        documents = hidden.split([abs(length) for row in lengths for length in row])
        alone = [layer(each, step.micro_batch(range(1), last=False).tokens(len(each))) for each in documents]
    assert of_head.called == bool(rate)
    assert distance(packed.detach(), torch.cat(alone).detach()) < 1e-5
