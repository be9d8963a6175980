"""Any size gets an answer or a refusal, and `plan` prints on any terminal."""

import io
import resource
import signal
import sys

import numpy as np
import pytest
import torch
from harness import configure

from moe.cli import main
from moe.training import plan_limits
from moe.training.memory import least_state_bytes
from moe.training.preview import preview
from nonuniform.config.schema import RandomFaults
from nonuniform.errors import InputError

REFUSED = {
    "parallel.dp=500000": "the limit is 1048576 ranks",
    "parallel={dp: 1, tp: 1000000}": "parallel.tp is 1,000,000",
    "parallel={dp: 100000, ep: 400000}": "parallel.ep is 400,000",
    "model={num_attention_heads: 1000000000, head_dim: 2}": "model.num_attention_heads is",
    "model.vocab_size=16777213": "model.vocab_size in blocks",
    "model.head_dim=1000000000000000000": "too large for any machine",
    "model={hidden_size: 1048576, moe_intermediate_size: 16777216}": "too large for any machine",
    "resilience.memory_limit_gb=0.00397": "is 0.00397, but a rank needs at least 3.98 MB",
}


@pytest.mark.parametrize("word", REFUSED)
def test_plan_refuses(capsys, word):
    assert main(["plan", word]) == 2
    assert REFUSED[word] in capsys.readouterr().err


@pytest.mark.slow
def test_plan_answers_for_500000_replicas(capsys):
    assert main(["plan", "parallel={dp: 500000, tp: 2}", "--failed", "7"]) == 0
    assert "of 500000 replicas" in capsys.readouterr().out


def test_planning_is_bounded_and_leaves_no_bound_behind(monkeypatch):
    before = resource.getrlimit(resource.RLIMIT_AS), signal.getsignal(signal.SIGPROF)
    with pytest.raises(InputError, match="GB of memory"), plan_limits.bounded_effort():
        np.empty(2 * plan_limits.MOST_BYTES, np.uint8)
    monkeypatch.setattr(plan_limits, "MOST_CPU_SECONDS", 0.05)
    with pytest.raises(InputError, match="processor time"), plan_limits.bounded_effort():
        while True:
            pass
    assert (resource.getrlimit(resource.RLIMIT_AS), signal.getsignal(signal.SIGPROF)) == before
    assert signal.getitimer(signal.ITIMER_PROF) == (0, 0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("layout", ["{dp: 1, tp: 1}", "{dp: 2, tp: 3, ep: 6}", "{dp: 4, tp: 2, shard_optimizer: true}"])
def test_no_run_that_fits_is_refused(tmp_path, dtype, layout):
    config = configure(tmp_path, f"parallel={layout}", f"train.dtype={dtype}").config
    planned = preview(config, 1, [], None).memory.mean()
    assert planned / 3 < least_state_bytes(config) <= planned


def test_a_run_is_held_against_the_largest_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("moe.training.prepare._has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    gpus = [type("Gpu", (), {"total_memory": gigabytes * 10**9}) for gigabytes in (1, 80)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    options = ["parallel.device=cuda", "model.hidden_size=4096"]
    configure(tmp_path, *options, "model.moe_intermediate_size=4096")
    with pytest.raises(InputError, match="a GPU of this host, which has 80"):
        configure(tmp_path, *options, "model.moe_intermediate_size=409600")


def test_a_schedule_of_faults_is_drawn_for_any_job_or_refused():
    faults = RandomFaults(mean_steps_between=10_000, until_step=10**7, repair_steps=9, most_at_once=4).schedule(1 << 20)
    assert len(faults) == pytest.approx(2000, rel=0.1)
    with pytest.raises(InputError, match=r"random_faults\.until_step"):
        RandomFaults(mean_steps_between=2, until_step=10**7).schedule(4)


def test_a_seed_gives_the_faults_that_it_gave_in_the_release():
    faults = RandomFaults(mean_steps_between=2, until_step=20, repair_steps=9, most_at_once=3, seed=1).schedule(5)
    assert [(each.step, each.rank) for each in faults if each.action == "kill"] == [
        (3, 3),
        (8, 0),
        (11, 1),
        (15, 4),
        (18, 0),
    ]


@pytest.mark.parametrize("columns", [80, 40])
@pytest.mark.parametrize(
    ("options", "headings"),
    [
        (["--failed", "3"], "replica sequences rank heads key heads MLP blocks vocabulary experts memory"),
        (["--rank"], "# dp pp tp ep GB exposed tokens/s goodput drop with"),
    ],
)
def test_plan_prints_whole_headings_in_ascii(monkeypatch, columns, options, headings):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["plan", "model.mlp_only_layers=[0]", *options]) == 0
    assert headings in " ".join(output.buffer.getvalue().decode().replace("|", " ").split())
