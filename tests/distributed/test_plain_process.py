"""A `Job` in a process that no launcher started."""

import subprocess
import sys
import threading

import pytest
import torch
from harness import distance, environment, fault, wait_for
from test_step_api import one_process, regression, squared_errors

from nonuniform import AdamW, Batching, InputError, Job, JobError
from nonuniform.layers import GatedMLP
from nonuniform.metrics.events import read_events

pytestmark = pytest.mark.timeout(60)


def start(model=None, **settings):
    built, data = regression(seed=0)
    model = model or built
    job = Job(model, AdamW(lr=0.01), Batching(8, 2), settings | {"parallel": {"device": "cpu"}})

    def train(until, fail_at=None):
        for step in job.steps(until):
            with step:
                for batch in step.micro_batches():
                    step.backward(squared_errors(model, data[list(batch.samples)]).sum(), len(batch.samples))
                    assert step.number != fail_at

    return model, job, train


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith(("nonuniform.c", "nonuniform.m"))]


def test_it_trains_goes_on_after_an_error_and_resumes_in_a_second_job(tmp_path):
    _, first, train_first = start(output=tmp_path)
    with pytest.raises(AssertionError):
        train_first(20, fail_at=7)
    train_first(20)
    model, second, train_second = start(output=tmp_path)  # As when a notebook's cell runs again.
    assert second.completed == 20
    train_second(50)
    with pytest.raises(JobError, match="one job at a time"):
        train_first(21)
    assert first.completed == 20
    second.close()

    for name, weight in one_process().state_dict().items():
        assert distance(model.state_dict()[name], weight) < 1e-9
    assert [event["step"] for event in read_events(tmp_path, "step")] == list(range(1, 51))
    assert [event["status"] for event in read_events(tmp_path, "end")] == ["done", "done"]
    wait_for(lambda: not our_threads(), 10)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"faults": [fault(1, 0)]}, "faults can be used only"),
        ({"resilience": {"store": "host:1"}}, "resilience.store can be used only"),
        ({"resilience": {"max_restarts": 1}}, "resilience.max_restarts can be used only"),
        ({"output": "/proc/run"}, "output: cannot write"),
    ],
)
def test_what_it_cannot_do_is_raised_and_the_process_lives(settings, message):
    with pytest.raises(InputError, match=message):
        start(**settings)


def test_an_ordinary_model_outlives_its_jobs_and_a_sharded_one_is_refused():
    model, _, train = start()
    train(1)
    _, job, train = start(model)
    train(1)
    job.close()
    model(torch.ones(70, dtype=torch.float64)).backward()
    assert model[2].bias.grad == 1

    sharded = GatedMLP(4, 4, dtype=torch.float32)
    Job(sharded, AdamW(), Batching(1, 1), {"parallel": {"device": "cpu"}}).close()
    with pytest.raises(InputError, match="build it again"):
        Job(sharded, AdamW(), Batching(1, 1))


def test_several_ranks_need_the_launcher(monkeypatch):
    with pytest.raises(InputError, match="nonuniform run --nproc 2"):
        Job(torch.nn.Linear(1, 1), AdamW(), Batching(1, 1), {"parallel": {"dp": 2}})
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="several processes"):
        start()


@pytest.mark.parametrize(("last_line", "status"), [("", "done"), ("1 / 0", "error")])
def test_the_log_says_how_a_script_ended(tmp_path, last_line, status):
    script = f"""
import sys, torch
from nonuniform import AdamW, Batching, Job
Job(torch.nn.Linear(1, 1), AdamW(), Batching(1, 1), {{"output": sys.argv[1]}})
{last_line}
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], env=environment(), capture_output=True, text=True)
    assert done.returncode == (status == "error"), done.stderr
    assert [event["status"] for event in read_events(tmp_path, "end")] == [status]


def test_a_job_goes_through_its_states_in_order():
    model = torch.nn.Linear(1, 1)
    job = Job(model, AdamW(), Batching(1, 1))
    assert job.is_leader and job.orders["stop"] is job.reply.stop is False

    job.begin()
    assert job.reply is None and job.orders == {}
    with pytest.raises(JobError, match=r"has not committed.*job.recover"):
        job.begin()
    job.recover()
    job.orders.clear()  # How a released plug-in gives up an attempt.
    assert job.reply is None and job.mesh.broken
    job.recover()
    step = job.begin()
    step.backward(model(torch.ones(1)).sum(), 1)
    assert step.commit() and step.commit() and job.completed == 1

    job.close()
    job.close()
    with pytest.raises(JobError, match="closed"):
        job.recover()


def test_saving_replaces_only_a_checkpoint_and_not_from_inside_a_step(tmp_path):
    model = torch.nn.Linear(1, 1)
    job = Job(model, AdamW(), Batching(1, 1), {"output": tmp_path / "run"})
    kept = [tmp_path / "file", tmp_path / "project/corpus.txt", tmp_path / "other/manifest.json"]
    for path in kept:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    for name in ("file", "project", "other", "run"):
        with pytest.raises(InputError, match="cannot save to"):
            job.save(tmp_path / name)
    assert all(path.read_text() == "mine" for path in kept)

    (tmp_path / "empty").mkdir()
    for step in job.steps(2):
        with step:
            step.backward(model(torch.ones(1)).sum(), 1)
            with pytest.raises(InputError, match="inside `with step:`"):
                job.save(tmp_path / "empty")
        job.save(tmp_path / "empty")
    job.load(tmp_path / "empty")
    assert job.completed == 2
    job.close()
