import os

import pytest
import stand_in
import torch

from nonuniform.launcher import agent
from nonuniform.launcher.fork_server import ForkServer

pytest.register_assert_rewrite("harness", "deepspeed_harness", "trainer_harness")
torch.set_num_threads(1)
LAUNCHING = (
    *("commands", "hosts", "launchers", "power", "megatron_training", "deepspeed_scripts"),
    *("gpu", "gpu_parts", "nccl", "releases", "etcd", "tutorial"),
)
ON_BOTH_BACKENDS = (
    *("exact", "failures", "migration", "step_api", "soak", "checkpoints", "huggingface", "regrouping"),
    *("policy", "takeover", "capacity", "wrong_numbers", "packed_data"),
    *("deepspeed", "deepspeed_failures", "deepspeed_checkpoints", "deepspeed_scripts", "megatron_training"),
)
SLOW_ONLY_ON_THE_STAND_IN = ("lending", "shared_heads", "families_sharing")
"""Their quick jobs run on both backends. The others have many ranks, and CI has no time for them twice."""
FORKING = {"fork_server", "megatron_fork_server", "ds", "hf"}


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run tests/gpu/test_gpu.py on the stand-in for NCCL")


def pytest_generate_tests(metafunc):
    """The jobs of these files run again on the stand-in for NCCL, as slow tests."""
    name, backends = metafunc.definition.path.stem.removeprefix("test_"), ["gloo"]
    listed = name in ON_BOTH_BACKENDS + SLOW_ONLY_ON_THE_STAND_IN
    if name in SLOW_ONLY_ON_THE_STAND_IN and metafunc.definition.get_closest_marker("slow"):
        backends = []
    if listed and FORKING & set(metafunc.fixturenames) and "on_stand_in" not in metafunc.fixturenames:
        metafunc.parametrize("backend", [*backends, pytest.param("stand_in", marks=pytest.mark.slow)], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Jobs have deadlines, so only one runs at a time. The other tests run beside them."""
    for item in items:
        forks = FORKING & set(item.fixturenames)
        launches = item.path.stem.removeprefix("test_") in LAUNCHING
        item.add_marker(pytest.mark.xdist_group("jobs" if forks or launches else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def backend(request):
    if getattr(request, "param", "gloo") == "stand_in":
        request.getfixturevalue("on_stand_in")


@pytest.fixture
def on_stand_in(tmp_path_factory, monkeypatch):
    """Puts the test's jobs on the stand-in for NCCL, and fails it if they break NCCL's rules."""
    folder = tmp_path_factory.mktemp("stand-in")
    for name, value in stand_in.environment(folder).items():
        monkeypatch.setenv(name, value)
    # A reference that runs in this process must not activate it here, where it would stay for later tests.
    monkeypatch.setattr(stand_in, "activate", lambda: None)
    monkeypatch.setattr(agent, "MOST_DIRECT_RANKS", 0)  # So that the relay of large jobs meets the same faults.
    yield folder
    stand_in.check(folder)


@pytest.fixture(scope="session")
def fork_server(private_cache):
    with ForkServer(["moe.training.trainer", "harness", "stand_in"]) as shared:
        yield shared


@pytest.fixture(scope="session")
def megatron_fork_server(private_cache):
    modules = ["moe.training.trainer", "moe.integrations.megatron.recipe", "harness", "stock_megatron", "stand_in"]
    with ForkServer(modules) as shared:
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
    with runner.fork_server:
        yield runner
