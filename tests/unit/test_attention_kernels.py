"""Attention within documents and windows, and with sinks: its results, and the work that it would give a GPU."""

from collections import Counter
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from attention_reference import CASES, LENGTHS, RUNS, errors, numbered
from benchmarks.counting import Count, as_on_an_h100
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nonuniform.comm.documents import Documents
from nonuniform.layers.attention_kernels import attend, attend_run
from nonuniform.layers.rotary import rotate
from nonuniform.layers.token_run import token_run, whole_samples

aten = torch.ops.aten
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
@pytest.mark.parametrize(("dtype", "most"), [(torch.float64, 1e-13), (torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_blocks_equal_a_full_matrix(case, dtype, most):
    assert all(error < most for error in errors(dtype, "cpu", **case))


@pytest.mark.parametrize("case", [{}, *CASES.values()], ids=["plain", *CASES])
def test_any_run_of_tokens_equals_its_rows_of_a_full_matrix(case):
    for run in RUNS:
        assert all(error < 1e-13 for error in errors(torch.float64, "cpu", **case, run=run)), run


@pytest.mark.parametrize("packed", [False, True])
def test_a_run_is_rotated_like_its_rows_of_the_pass(packed):
    heads = torch.randn(3, 301, 2, 8, dtype=torch.float64)
    documents = Documents(numbered(LENGTHS), heads.device) if packed else None
    right = rotate(heads, 1e4, None, documents).flatten(0, 1)
    for start, stop in RUNS:
        run = token_run(documents or whole_samples(3, 301, heads.device), start, stop)
        assert torch.equal(rotate(heads.flatten(0, 1)[None, run.rows], 1e4, None, run)[0], right[run.rows])


def test_a_run_with_too_few_keys_is_refused():
    heads = torch.zeros(4, 1, 8)
    with pytest.raises(ValueError, match="do not fit tokens 2 to 6"):
        attend_run(heads, heads, heads, token_run(whole_samples(1, 10, heads.device), 2, 6))


def test_autocast_does_not_narrow_the_scores():
    with torch.autocast("cpu"):
        assert all(error < 1e-5 for error in errors(torch.float32, "cpu", packed=True, sinks=True))


class FlashOnCpu(TorchDispatchMode):
    """Runs the GPU's flash operators, with their demands, by torch's flash kernel for CPUs on each segment.

    That kernel's backward also works from the result and the log-sum-exp that it is given. As in
    FlashAttention-2, the last query of a segment is aligned with its last key.
    """

    def __init__(self):
        super().__init__()
        self.calls = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is aten._flash_attention_forward.default:
            kernel = aten._scaled_dot_product_flash_attention_for_cpu
            mixed, log_sums = self.by_segment(kernel, args[:3], None, *args[3:9], **kwargs)
            return mixed.transpose(0, 1).bfloat16().contiguous(), log_sums, *torch.empty(3, 2)
        if function is aten._flash_attention_backward.default:
            assert args[5].dtype == torch.float32 and args[5].is_contiguous()
            kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
            found = self.by_segment(kernel, args[:5], *args[5:12], **kwargs)
            return tuple(each.transpose(0, 1).bfloat16() for each in found)
        return function(*args, **kwargs or {})

    def by_segment(self, kernel, heads, log_sums, bounds, key_bounds, longest, longest_key, dropout, causal, **options):
        self.calls += 1
        assert bounds.dtype == key_bounds.dtype == torch.int32
        assert longest >= bounds.diff().max() and longest_key >= key_bounds.diff().max()
        (width,) = {each.shape[2] for each in heads}
        assert width % 8 == 0 and all(each.stride(2) == 1 and each.dtype == torch.bfloat16 for each in heads)
        assert causal and not dropout and options.get("window_size_right", 0) == 0
        parts = []
        for (start, end), (first, last) in zip(pairwise(bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
            behind = torch.arange(start - end, 0)[:, None] - torch.arange(first - last, 0)
            mask = torch.where((behind < 0) | (behind > options.get("window_size_left", last)), -torch.inf, 0.0)
            rows = [slice(start, end), slice(first, last), slice(first, last)]
            rows = rows if log_sums is None else [rows[0], *rows, rows[0]]
            given = [each[None, own].float().transpose(1, 2) for each, own in zip(heads, rows, strict=True)]
            given += [] if log_sums is None else [log_sums[None, :, start:end]]
            parts.append(kernel(*given, 0.0, False, attn_mask=mask, scale=options["scale"]))
        return [torch.cat(each, dim=2)[0].contiguous() for each in zip(*parts, strict=True)]


@each_case
def test_the_flash_branch_equals_a_full_matrix(case):
    on_a_gpu = mock.patch.object(torch.Tensor, "is_cuda", property(lambda _: True))
    with on_a_gpu, mock.patch("torch.cuda.get_device_capability", lambda _: (9, 0)), FlashOnCpu() as flash:
        assert all(error < 2e-2 for error in errors(torch.bfloat16, "cpu", **case))
        for run in RUNS[2:4]:
            assert all(error < 2e-2 for error in errors(torch.bfloat16, "cpu", **case, run=run)), run
    assert flash.calls == 6


class Watch(Count):
    def __init__(self):
        super().__init__()
        self.largest, self.calls = 0, Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(function, types, args, kwargs)
        self.largest = max([self.largest, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        self.calls[function.overloadpacket.__name__] += 1
        return result


def run_packed(samples, seq_len, dtype, device):
    numbers = np.tile(np.arange(seq_len) // (seq_len - 100), (samples, 1))
    query, key, value = (
        torch.zeros(samples, seq_len, heads, 8, dtype=dtype, device=device, requires_grad=True) for heads in (4, 2, 2)
    )
    sinks = torch.zeros(4, dtype=dtype, device=device, requires_grad=True)
    documents = Documents(numbers, torch.device(device))
    attend(rotate(query, 1e4, None, documents), key, value, documents, sinks=sinks).sum().backward()
    return query.numel()


def test_a_gpu_gets_one_kernel_each_way_with_no_mask_and_no_wait():
    with as_on_an_h100(watch := Watch()):
        size = run_packed(3, 32768, torch.bfloat16, "meta")
    assert watch.calls["_flash_attention_forward"] == watch.calls["_flash_attention_backward"] == 1
    assert watch.largest == size and watch.totals["launches"] < 30
    assert watch.totals["synchronisations"] == watch.totals["blocking copies"] == 0


def test_a_run_inside_a_long_sequence_gets_one_kernel_each_way_with_no_mask_and_no_wait():
    with as_on_an_h100(watch := Watch()):
        run = token_run(whole_samples(2, 32768, torch.device("meta")), 20000, 40000)
        query, key, value = (
            torch.zeros(tokens, 4, 8, dtype=torch.bfloat16, device="meta", requires_grad=True)
            for tokens in (20000, 40000, 40000)
        )
        attend_run(rotate(query[None], 1e4, None, run)[0], key, value, run).sum().backward()
    assert watch.calls["_flash_attention_forward"] == watch.calls["_flash_attention_backward"] == 1
    assert watch.largest == key.numel()
    assert watch.totals["synchronisations"] == watch.totals["blocking copies"] == 0


def test_float32_on_a_gpu_has_the_scores_of_one_block_and_no_wait():
    with as_on_an_h100(watch := Watch()):
        run_packed(2, 4096, torch.float32, "meta")
    assert not watch.calls["_flash_attention_forward"] and watch.largest <= 4 * 512 * (4096 + 512)
    assert watch.totals["synchronisations"] == watch.totals["blocking copies"] == 0


def test_a_cpu_has_the_scores_of_one_block():
    with Watch() as watch:
        run_packed(3, 1000, torch.float32, "cpu")
    assert watch.largest <= 4 * 128 * (1000 + 128)
