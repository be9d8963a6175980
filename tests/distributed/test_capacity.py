"""A live job grows. Spares are in test_etcd.py."""

import pytest
from harness import fault, of_kind, run_ranks, train
from test_policy import assert_saved
from test_step_api import regression, squared_errors

from nonuniform import AdamW, Batching, Job


def test_a_job_grows_from_two_replicas_to_three_and_needs_the_third(fork_server, tmp_path):
    grow = [fault(2, 4, "rejoin"), fault(2, 5, "rejoin")]
    lose = [fault(36, 0), fault(36, 2)]  # Both of the first copies of half the units.
    run = train(fork_server, tmp_path, "parallel.max_dp=3", "train.steps=38", faults=[*grow, *lose])
    assert run.degrees()[0] == [2, 2, 0] and [2, 2, 2] in run.degrees() and not run.events("rollback")
    assert all(next(layout for layout in run.events("layout")[::-1] if layout["step"] < 36)["batch"])
    run.assert_exact()


def save_at_every_step(folder):
    model, data = regression(seed=0)
    settings = {"output": folder, "parallel": {"dp": 2, "max_dp": 3}, "resilience": {"verify_every": 7}}
    job = Job(model, AdamW(lr=0.01), Batching(8, 2), settings | {"faults": [fault(2, 2, "rejoin")]})
    for step in job.steps(50):
        with step:
            for batch in step.micro_batches():
                step.backward(squared_errors(model, data[list(batch.samples)]).sum(), len(batch.samples))
        if step.committed:
            job.save(f"{folder}/mine")


@pytest.mark.slow
def test_a_script_grows_while_it_verifies_and_saves(fork_server, tmp_path):
    _, events = run_ranks(fork_server, save_at_every_step, 2, str(tmp_path))
    assert of_kind(events, "layout")[-1]["tp"] == [[0], [1], [2]] and not of_kind(events, "broken")
    assert_saved(tmp_path, 50)
