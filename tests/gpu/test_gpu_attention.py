"""A part of scripts/test_gpu: attention's kernels for documents, windows and sinks. A rehearsal runs the CPU's."""

import pytest
import torch
from attention_reference import CASES, RUNS, errors
from torch.profiler import ProfilerActivity, profile

from nonuniform.comm.documents import Documents
from nonuniform.layers.attention_kernels import attend

WIDE = {
    "gpt-oss": {"packed": True, "window": 128, "sinks": True, "width": 64, "value_width": 64},
    "DeepSeek-V3": {"packed": True, "width": 192, "value_width": 128, "scale": 0.135},
}


@pytest.fixture
def device(request):
    if request.config.getoption("--rehearse"):
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.mark.parametrize(("dtype", "most"), [(torch.float64, 1e-13), (torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_results_and_gradients_equal_a_full_matrix(device, dtype, most):
    found = {name: errors(dtype, device, **case) for name, case in (CASES | WIDE).items()}
    for name, case in {"plain": {}, **CASES, **WIDE}.items():
        found |= {(name, run): errors(dtype, device, **case, run=run) for run in RUNS[2:4]}
    assert {name: each for name, each in found.items() if not all(error < most for error in each)} == {}
    print(f"\nfigure: the largest relative error in {dtype} is {max(map(max, found.values())):.1e}")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_long_sequences_take_flash_attention_with_little_memory_and_no_wait():
    seq_len = 32768
    shapes = [(1, seq_len, 8, 64), (1, seq_len, 2, 64), (1, seq_len, 2, 64), (8,)]
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True) for shape in shapes]
    documents = Documents(torch.arange(seq_len)[None].numpy() // 30000, torch.device("cuda"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        torch.cuda.set_sync_debug_mode("error")
        try:
            attend(*inputs[:3], documents, sinks=inputs[3]).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert {"aten::_flash_attention_forward", "aten::_flash_attention_backward"} <= {e.name for e in profiler.events()}
    assert torch.cuda.max_memory_allocated() - before < seq_len**2 // 2  # Half of a mask of single bytes.
    assert all(tensor.grad.isfinite().all() for tensor in inputs)
