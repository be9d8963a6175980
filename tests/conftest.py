import os

import pytest
import torch

from nonuniform.runtime.nursery import Nursery

pytest.register_assert_rewrite("harness", "deepspeed_harness")
torch.set_num_threads(1)
LAUNCHING = ("commands", "hosts", "power", "megatron_training", "deepspeed_scripts", "gpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Jobs have deadlines, so only one runs at a time. The other tests run beside them."""
    for item in items:
        forks = {"nursery", "megatron_nursery", "ds"} & set(item.fixturenames)
        launches = item.path.stem.removeprefix("test_") in LAUNCHING
        item.add_marker(pytest.mark.xdist_group("jobs" if forks or launches else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def nursery(private_cache):
    with Nursery(["moe.training.trainer", "harness"]) as shared:
        yield shared


@pytest.fixture(scope="session")
def megatron_nursery(private_cache):
    with Nursery(["moe.training.trainer", "moe.integrations.megatron.recipe", "harness", "stock_megatron"]) as shared:
        yield shared


@pytest.fixture
def megatron_on_cpu():
    from moe.integrations.megatron import stock_on_cpu

    if torch.cuda.is_available():
        pytest.skip("the stock model is set up for a CPU: hide the GPUs with CUDA_VISIBLE_DEVICES=")
    with stock_on_cpu():
        yield


@pytest.fixture(scope="session")
def ds(private_cache, tmp_path_factory):
    """Runs DeepSpeed scripts."""
    from deepspeed_harness import Runner

    runner = Runner(tmp_path_factory.mktemp("deepspeed"))
    with runner.nursery:
        yield runner
