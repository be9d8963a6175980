"""How the attention layers are built, extended and compiled. tests/integrations/test_attention.py checks results."""

import gc
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import torch
from attention_reference import numbered
from torch import nn
from torch.profiler import profile

from nonuniform import AdamW, Batching, InputError, Job
from nonuniform.fusion import Region, compile_regions
from nonuniform.layers import Attention, LatentAttention, YarnScaling
from nonuniform.state.seeded import SeededWeights

LATENT = {"query_rank": 40, "kv_rank": 30, "plain_dim": 3, "rotary_dim": 4, "value_dim": 5, "dtype": torch.float32}


def run(layer, hidden, samples, documents=None):
    with closing(job := Job(layer, AdamW(), Batching(samples, samples))):
        step = job.begin()
        output = layer(hidden, step.micro_batch(step.samples, last=False).tokens(len(hidden) // samples, documents))
        output.sum().backward()
        return output.detach()


def test_building_latent_attention_writes_only_its_norms():
    sizes = {"query_rank": 1536, "kv_rank": 512, "plain_dim": 128, "rotary_dim": 64, "value_dim": 128}
    with profile(record_shapes=True) as profiler:
        LatentAttention(7168, 128, **sizes, dtype=torch.bfloat16)
    writes = [event.input_shapes[0] for event in profiler.events() if event.name.endswith("_")]
    assert writes == [[1536], [512]]
    with torch.device("meta"):
        assert all(weight.is_meta for weight in LatentAttention(7168, 128, **sizes, dtype=torch.bfloat16).parameters())


def test_down_projections_follow_the_jobs_seed_alone():
    def drawn(torch_seed, seed):
        torch.manual_seed(torch_seed)
        layer = LatentAttention(128, 2, **LATENT, init_std=0.5)
        with closing(job := Job(layer, AdamW(), Batching(1, 1), initial=SeededWeights(seed))):
            job.begin()
            return torch.cat([layer.query_down.weight.data, layer.key_value_down.weight.data])

    first = drawn(0, 0)
    assert first.std() == pytest.approx(0.5, rel=0.05)
    assert torch.equal(first, drawn(1, 0)) and not torch.equal(first, drawn(0, 1))


def test_a_subclass_with_its_own_output_bias_adds_it_once():
    class Biased(Attention):
        def __init__(self):
            super().__init__(8, 2, 1, 4, dtype=torch.float32)
            self.output_bias = nn.Parameter(torch.ones(8))

        def forward(self, hidden, tokens):
            return super().forward(hidden, tokens) + self.output_bias

    assert torch.equal(run(Biased(), torch.zeros(5, 8), 1), torch.ones(5, 8))


@pytest.mark.parametrize("documents", [[0] * 5, [[0] * 6]])
def test_documents_of_another_shape_are_refused(documents):
    with pytest.raises(InputError, match="documents has the shape"):
        run(Attention(8, 2, 1, 4, dtype=torch.float32), torch.zeros(5, 8), 1, documents)


@pytest.mark.slow
def test_no_number_of_heads_tokens_or_documents_needs_another_kernel():
    def layers(heads):
        options = {"qkv_bias": True, "sinks": True, "sliding_window": 3, "rope_scaling": YarnScaling(4.0, 20)}
        grouped = [Attention(8, heads, 1, 6, dtype=torch.float32, qk_norm=norm, **options) for norm in (None, "head")]
        return nn.ModuleList([*grouped, *(LatentAttention(8, heads, **LATENT, interleaved=i) for i in (True, False))])

    strict = torch.compiler.set_stance
    try:
        compile_regions(layers(4), torch.device("cpu"), partial(torch.compile, dynamic=False, backend="eager"))
        with mock.patch("torch.compiler.set_stance", side_effect=lambda _: strict("fail_on_recompile")) as fused:
            for heads, lengths in ((4, [[3, 4], [5, -2]]), (7, [[2, 9]]), (1, [[5], [5], [1, 4]])):
                numbers = numbered(lengths)
                for documents in (numbers, None):
                    for layer in layers(heads):
                        fused.reset_mock()
                        run(layer, torch.randn(numbers.size, 8, requires_grad=True), len(numbers), documents)
                        assert fused.call_count >= 2
    finally:
        for each in gc.get_objects():
            if type(each) is Region:
                each.compiled = None
        torch.compiler.reset()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("latent", [False, True])
def test_backward_of_an_empty_pass_reaches_every_weight(dtype, latent):
    if latent:
        layer = LatentAttention(8, 3, **LATENT | {"dtype": dtype}, bias=True)
    else:
        layer = Attention(8, 3, 1, 4, dtype=dtype, qkv_bias=True, output_bias=True, sinks=True, sliding_window=2)
    hidden = torch.zeros(0, 8, dtype=dtype, requires_grad=True)
    with closing(job := Job(layer, AdamW(), Batching(1, 1))):
        tokens = job.begin().micro_batch(range(0), last=False).tokens(5, torch.zeros(0, 5, dtype=torch.int64))
        reached = []
        for _, tensor in job.state.tensors():
            tensor.on_gradient = reached.append
        layer(hidden, tokens).sum().backward()
        assert hidden.grad is not None and set(reached) == {tensor for _, tensor in job.state.tensors()}
