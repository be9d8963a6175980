"""The branches and compiled regions that a GPU uses, run on CPU tensors against the CPU's own branches."""

import gc
from contextlib import closing, contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch._inductor.config
from harness import distance

from moe import Architecture, ExpertPolicy, LanguageModel, Routing
from moe.layers.experts import Experts
from nonuniform import AdamW, Batching, Job
from nonuniform.fusion import Region, compile_regions
from nonuniform.layers import swiglu

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def regions():
    swiglu._clamped.cache_clear()  # Other tests' constants have regions of their own.
    gc.collect()
    found = [each for each in gc.get_objects() if type(each) is Region]
    yield found
    for region in found:
        region.compiled = None
    torch.compiler.reset()


@contextmanager
def as_on_a_gpu():
    on_a_gpu = mock.patch.object(torch.Tensor, "is_cuda", property(lambda _: True))
    with on_a_gpu, mock.patch("torch.cuda.current_stream"):
        yield


def build(family, heads=8, kv_heads=4, blocks=257):
    """The arguments are what a rank has more or less of after a failure."""
    sizes = {"model_type": family, "hidden_size": 16, "head_dim": 8, "moe_intermediate_size": 12}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "mlp_only_layers": [0]}
    sizes |= {"intermediate_size": 2 * blocks, "vocab_size": 2 * blocks, "initializer_range": 0.1}
    return LanguageModel(Architecture(**sizes), Routing(jitter=0.1), dtype=torch.float64)


def results(model, samples, seq_len, surroundings):
    ids = torch.randint(256, (samples, seq_len + 1), generator=torch.Generator().manual_seed(0))
    with closing(job := Job(model, AdamW(), Batching(samples, samples))):
        step = job.begin()
        with surroundings():
            losses = model(ids, step.micro_batch(step.samples, last=False))
            losses.sum().backward()
        return [losses.detach(), *(tensor.gradient for _, tensor in job.state.tensors() if tensor.trainable)]


@pytest.fixture
def wrapping_integers(tmp_path):
    """The jitter needs integers that wrap, as Triton's do. In C++ they do so only with a flag."""
    compiler = tmp_path / "g++"
    compiler.write_text('#!/bin/sh\nexec g++ -fwrapv "$@"\n')
    compiler.chmod(0o755)
    with torch._inductor.config.patch({"cpp.cxx": (str(compiler),)}):
        yield


@pytest.mark.slow
def test_regions_are_compiled_once_for_all_shapes_and_change_no_result(regions, wrapping_integers):
    families, shapes = (
        ("mixtral", "qwen3_moe", "olmoe"),
        [((8, 4, 259), 3, 10), ((5, 5, 301), 2, 7), ((3, 1, 999), 1, 33)],
    )
    cases = [(family, *shape) for family in families for shape in shapes]
    right = [results(build(family, *sizes), *batch, nullcontext) for family, sizes, *batch in cases]
    with as_on_a_gpu():
        for family in families:
            compile_regions(build(family), CPU)

    assert all(region.compiled for region in regions)

    # A call that no kernel fits would quietly run as written. Here it raises.
    strict = torch.compiler.set_stance
    with mock.patch("torch.compiler.set_stance", lambda _: strict("fail_on_recompile")):
        for (family, sizes, *batch), expected in zip(cases, right, strict=True):
            assert max(map(distance, results(build(family, *sizes), *batch, as_on_a_gpu), expected)) < 1e-12
        with pytest.raises(RuntimeError, match="recompile"):
            results(build("olmoe"), 1, 1, as_on_a_gpu)


@pytest.mark.slow
def test_the_clamped_activation_is_compiled_for_each_pair_of_constants():
    def both(rows, clamp):
        gate_up = torch.linspace(-9, 9, rows * 24, dtype=torch.float64).view(rows, 2, 12)
        return [swiglu.swiglu_forward(gate_up, clamp), *swiglu.swiglu_backward(gate_up, gate_up[:, 1].cos(), clamp)]

    strict = torch.compiler.set_stance
    for clamp in (swiglu.Clamp(7.0, 1.702), swiglu.Clamp(2.0, 1.0)):
        right = both(37, clamp)
        compile_regions(Experts(3, 16, 12, ExpertPolicy(1, 0), dtype=torch.float64, clamp=clamp), CPU)
        assert all(region.compiled for region in swiglu._clamped(clamp))
        with mock.patch("torch.compiler.set_stance", lambda _: strict("fail_on_recompile")):
            assert max(map(distance, both(37, clamp), right)) < 1e-12


def test_a_shape_that_no_kernel_fits_compiles_nothing():
    compiled = []

    def counting(graph, inputs):
        compiled.append(graph)
        return graph

    right = results(build("mixtral"), 1, 1, nullcontext)
    compile_regions(build("mixtral"), CPU, lambda function: torch.compile(function, dynamic=False, backend=counting))
    before = len(compiled)
    assert max(map(distance, results(build("mixtral"), 1, 1, nullcontext), right)) < 1e-12
    assert len(compiled) == before > 0


def test_a_failed_compilation_leaves_the_regions_as_written(regions):
    def without_a_compiler(graph, inputs):
        raise OSError("no C compiler")

    with pytest.warns(UserWarning, match="no C compiler"):
        compile_regions(build("olmoe"), CPU, lambda function: torch.compile(function, backend=without_a_compiler))
    assert not any(region.compiled for region in regions)


def test_a_kernel_with_wrong_results_is_not_used(regions):
    def miscompiling(graph, inputs):
        return lambda *tensors: [result.flip(0) for result in graph(*tensors)]

    with pytest.warns(UserWarning, match="gives wrong results"):
        compile_regions(build("olmoe"), CPU, lambda function: torch.compile(function, backend=miscompiling))
    assert not any(region.compiled for region in regions)
