"""The Transformer Engine back end. The tests of its products need a GPU and the real package, and skip otherwise."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from harness import command, configure, distance, environment, fault, train, words

from moe.integrations.transformer_engine import expert_linear, pad_groups
from nonuniform import InputError

BACKENDS = ["transformer_engine", "transformer_engine_fp8"]
INSTALLED = find_spec("transformer_engine") is not None
# Relative errors of one product. bfloat16 keeps 8 bits; FP8 keeps 4 in forward, and 3 of a gradient.
TOLERANCES = {"transformer_engine": 0.01, "transformer_engine_fp8": 0.12}
needs_engine = pytest.mark.skipif(
    not (INSTALLED and torch.cuda.is_available()), reason="needs a GPU and Transformer Engine"
)


def linear_or_skip(backend):
    import transformer_engine.pytorch as te

    if backend.endswith("fp8") and not te.is_fp8_available():
        pytest.skip("this GPU has no FP8")
    return expert_linear(backend)


@needs_engine
@pytest.mark.parametrize("backend", BACKENDS)
def test_products_and_gradients_match_plain_torch(backend):
    linear, random = linear_or_skip(backend), torch.Generator("cuda").manual_seed(0)
    for sizes in ([37, 0, 64], [5], [3, 20, 1], [0, 0]):  # As if experts came and went.
        shapes = (sum(sizes), 64), (len(sizes), 96, 64), (sum(sizes), 96)
        rows, weights, above = (torch.randn(s, generator=random, device="cuda").bfloat16() for s in shapes)
        ours, exact = [rows.requires_grad_(), weights.requires_grad_()], [rows.double(), weights.double()]
        product = linear(*ours, np.array(sizes))
        right = torch.cat([part @ weight.T for part, weight in zip(exact[0].split(sizes), exact[1], strict=True)])
        results = (product, *torch.autograd.grad(product, ours, above))
        expected = (right, *torch.autograd.grad(right, exact, above.double()))
        for result, wanted in zip(results, expected, strict=True):
            assert distance(result.detach(), wanted.detach()) <= TOLERANCES[backend], sizes


@needs_engine
@pytest.mark.parametrize("backend", BACKENDS)
def test_training_through_a_kill_follows_the_torch_back_end(fork_server, tmp_path, backend):
    linear_or_skip(backend)
    options = ["model.hidden_size=64", "model.moe_intermediate_size=32", "train.dtype=bfloat16", "parallel.device=cuda"]
    plain = train(fork_server, tmp_path / "torch", *options)
    engine = train(fork_server, tmp_path / "engine", *options, f"model.expert_backend={backend}", faults=[fault(3, 1)])
    ours, theirs = ([event["loss"] for event in run.events("step")] for run in (engine, plain))
    assert ours == pytest.approx(theirs, rel=0.03)


def test_without_a_gpu_the_command_exits_2_and_starts_nothing(tmp_path):
    arguments = words(tmp_path / "run", "model.expert_backend=transformer_engine", "train.dtype=bfloat16")
    done = command("train", *arguments, env=environment(CUDA_VISIBLE_DEVICES=""))
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "model.expert_backend" in done.stderr and "NVIDIA GPU" in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(INSTALLED, reason="Transformer Engine is installed")
@pytest.mark.parametrize("backend", BACKENDS)
def test_without_the_package_the_error_says_how_to_get_it(backend):
    with pytest.raises(InputError, match=r"pip install .*transformer-engine"):
        expert_linear(backend)


def test_all_that_is_missing_is_listed_at_once(tmp_path):
    with pytest.raises(InputError) as caught:
        configure(tmp_path, "model.expert_backend=transformer_engine_fp8")
    for need in ("parallel.device", "train.dtype=bfloat16", "model.moe_intermediate_size to be a multiple of 16"):
        assert need in str(caught.value)


def test_padding_keeps_each_row_in_its_group():
    sizes, places = pad_groups(np.array([3, 0, 4, 5]), 4)
    assert sizes.tolist() == [4, 0, 4, 8]
    assert places.tolist() == [0, 1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12]
