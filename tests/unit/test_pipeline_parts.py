"""The parts of a pipeline that need no processes."""

import numpy as np
import pytest
import torch
from torch import nn

from nonuniform import AdamW, Batching, InputError, Job, Pipeline
from nonuniform.comm.boundary import overlap
from nonuniform.comm.side_losses import SideLosses, SideTotals
from nonuniform.coordinator.journal import Journal
from nonuniform.coordinator.protocol import Report, Split, StageTimes, Vote
from nonuniform.metrics.timers import Meter
from nonuniform.partition.pace import PaceMonitor


def test_each_token_crosses_to_the_rank_that_has_it_in_the_next_stage():
    random = np.random.default_rng(0)
    for _ in range(100):
        tokens, widths = random.integers(12), random.integers(1, 6, 2)
        rows = [random.multinomial(tokens, np.ones(width) / width).tolist() for width in widths]
        ranks = [np.arange(widths[0]), 10 + np.arange(widths[1])]
        senders, receivers = map(np.repeat, ranks, rows)
        for rank in ranks[0].tolist():
            sent = overlap(rank, ranks[0], rows[0], ranks[1], rows[1])
            assert [peer for peer, count in sent.items() for _ in range(count)] == receivers[senders == rank].tolist()
            assert all(sent.values())


def test_a_token_counts_once_however_many_stages_route_it():
    def rank(chunk, tokens, guess=0.5):
        side = SideLosses(guess, chunks=3)
        side.chunk = chunk
        for layer in "ab":
            side.count((chunk, layer), tokens)
        return side.sums(torch.device("cpu")).numpy()

    totals = SideTotals.of(rank(1, 10) + rank(2, 7) + rank(2, 3))
    assert totals.tokens == 10 and totals.were_scaled_right(5) and not totals.were_scaled_right(10)
    assert not SideTotals.of(rank(1, 10, 0.25) + rank(2, 10, 0.75)).were_scaled_right(5)


def test_a_straggler_is_judged_by_its_own_stage():
    stage, work, pace = np.array([0, 1, 2] * 2), np.ones(6), np.ones(6)
    seconds = np.array([1.0, 1, 2, 1, 1, 2])  # The last stage's layers reach half the rate.
    assert PaceMonitor(1).observe(seconds, work, pace) is not None
    assert PaceMonitor(1, stage).observe(seconds, work, pace) is None
    seconds[3] = 2
    assert PaceMonitor(1, stage).observe(seconds, work, pace).tolist() == [1, 1, 1, 0.5, 1, 1]


def test_the_bubble_has_the_waits_within_a_replica_but_not_those_between_replicas():
    class Log(list):
        def emit(self, kind, **fields):
            self.append(fields)

    times = [StageTimes(0, 1, 6), StageTimes(0, 0.5, 5.5), StageTimes(1, 2, 10), StageTimes(1, 1, 9)]
    votes = {rank: Vote(1, 0, seconds=10, split=Split(6, 4), stage=each) for rank, each in enumerate(times)}
    Journal(log := Log(), 4).record(Report("step", 1, {"tokens": 1}), votes)
    split = {"compute": 6, "communication": 2.5, "bubble": 1.5, "data": 0, "optimizer": 0, "storage": 0}
    assert log[-1]["split"] == split


def test_a_gpus_bubble_is_timed_on_the_device(monkeypatch):
    device_clock = [0.0]

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.seconds = device_clock[0]

        def query(self):
            return True

        def elapsed_time(self, end):
            return 1e3 * (end.seconds - self.seconds)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    meter = Meter(torch.device("cuda"))
    device_clock[0] += 3
    with meter.waiting_for_stage():
        device_clock[0] += 2
    assert meter.stage_times() is None
    meter.end_stage()
    assert meter.stage_times() == (2, 5) and meter.stretches() == [3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": []}, "one or more modules"),
        ({"layers": [torch.relu]}, "one or more modules"),
        ({"seq_len": 0}, "positive integers"),
        ({"dtype": torch.int64}, "floating-point"),
        ({"costs": [1, 2]}, "one for each layer"),
        ({"costs": [float("nan")]}, "one for each layer"),
    ],
)
def test_a_bad_pipeline_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        Pipeline(**{"layers": [nn.Tanh()], "seq_len": 1, "width": 1} | change)


def test_a_job_needs_a_pipeline_of_its_own_model():
    model = nn.Linear(1, 1)
    with pytest.raises(InputError, match="layer 1 of the Pipeline has weights that are not the model's"):
        Job(model, AdamW(), Batching(1, 1), pipeline=Pipeline([model, nn.Linear(1, 1)], 1, 1))
    job = Job(model, AdamW(), Batching(1, 1))
    with pytest.raises(InputError, match=r"pass Job\(pipeline="), next(job.steps(1)) as step:
        step.run_pipeline(print)
    job.close()
