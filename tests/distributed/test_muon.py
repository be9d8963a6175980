"""Muon in real jobs, against `torch.optim.Muon` in one float64 process."""

import os
import signal
from collections import Counter

import pytest
import stand_in
import torch
from harness import configure, distance, fault, first_of, of_kind, run_ranks, slow, train
from muon_reference import in_own_precision
from torch import nn

from moe.training.recipe import native
from nonuniform import Batching, InputError, Job, Muon
from nonuniform.comm.backend import Backend
from nonuniform.state import matrices, muon

pytestmark = pytest.mark.timeout(240)
MUON = "train.optimizer=muon"
ORIGINAL = ["train.muon_adjust_lr=original", "train.muon_lr=0.03", "train.muon_momentum=0.8"]
"""Under this adjustment a matrix's orientation matters."""
AUDITED = "resilience.verify_every=3"
"""An audit reports copies whose bits differ."""


def killed(run):
    return [event["rank"] for event in run.events("failure")]


def test_a_kill_at_tp_3(fork_server, tmp_path):
    options = [MUON, *ORIGINAL, AUDITED, "parallel.tp=3", "migration.budget_mb=0.002"]
    run = train(fork_server, tmp_path, *options, faults=[fault(3, 1, phase="backward")])
    assert killed(run) == [1] and run.degrees() == [[3, 3], [2, 3]] and not run.events("corruption")
    reference = run.assert_exact()
    fields = {
        key.rpartition(":")[2] for key in run.checkpoint()._keys if key.startswith(tuple(reference.optimizer.hidden))
    }
    assert fields == {"weight", "momentum_buffer"}


@pytest.mark.slow
@pytest.mark.parametrize(("dp", "sharded"), [(3, True), (2, False)])
def test_a_kill_and_a_rejoin_at_tp_3(fork_server, tmp_path, dp, sharded):
    options = [MUON, f"parallel.dp={dp}", "parallel.tp=3", f"parallel.shard_optimizer={sharded}"]
    options += ["resilience.verify_every=8", "train.steps=24", "migration.budget_mb=0.02"]
    faults = [fault(2, 1, phase="sync"), fault(3, 1, "rejoin")]
    run = train(fork_server, tmp_path, *options, faults=faults)
    assert killed(run) == [1] and run.degrees()[-1] == [3] * dp and not run.events("corruption")
    run.assert_exact()


def dying_between_exchanges(setup):
    """Rank 1 dies with step 3's matrices half done. Small chunks make many rounds and buckets."""
    Backend.chunk_bytes = 2000
    compute, rounds = matrices.WholeMatrices._compute, Counter()

    def compute_and_die(self, tasks, *more):
        compute(self, tasks, *more)
        rounds[id(tasks)] += 1
        if first_of(1) and rounds[id(self._rounds[1])] == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    matrices.WholeMatrices._compute = compute_and_die
    return native(setup)


@pytest.mark.parametrize("dp", [2, *slow(3)])
def test_a_kill_inside_the_exchange_under_nccls_rules(fork_server, tmp_path, on_stand_in, monkeypatch, dp):
    monkeypatch.setenv(stand_in.GPUS, stand_in.environment(on_stand_in, gpus=3 * dp)[stand_in.GPUS])
    with monkeypatch.context() as here:  # The reference builds the model in this process.
        here.setattr(Backend, "chunk_bytes", Backend.chunk_bytes)
        here.setattr(matrices.WholeMatrices, "_compute", matrices.WholeMatrices._compute)
        options = [MUON, f"parallel.dp={dp}", f"parallel.shard_optimizer={dp > 2}", "parallel.tp=3"]
        options += ["train.steps=4", "resilience.progress_seconds=600"]
        run = train(fork_server, tmp_path, *options, recipe="test_muon:dying_between_exchanges")
        assert run.events("backend")[0]["backend"] == "nccl" and stand_in.check(on_stand_in) > 100
        assert [(event["rank"], event["step"]) for event in run.events("failure")] == [(1, 3)]
        run.assert_exact()


def regression():
    """Its first matrix is cut into flat blocks that end inside its rows."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(70, 96), nn.Tanh(), nn.Linear(96, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    return model, torch.randn(48, 71, dtype=torch.float64)


def squared_errors(model, rows):
    return (model(rows[:, 1:])[:, 0] - rows[:, 0]).square()


def train_ordinary_matrices(argument):
    folder, sharded = argument
    (model, data), iterations, iterate = regression(), [], muon.orthogonalise

    def rounding_by_rank(whole, steps):
        iterations.append(len(whole) * (job.completed >= 4))
        return iterate(whole, steps) * (1 + job.rank * 1e-12)

    muon.orthogonalise = rounding_by_rank
    optimizer = Muon(0.01, clip=None, matrices=[model[0].weight, model[2].weight], adjust_lr_fn="original")
    settings = {"parallel": {"dp": 4, "shard_optimizer": sharded}, "faults": [fault(4, 3)]}
    job = Job(model, optimizer, Batching(8, 2), settings)
    for step in job.steps(6):
        with step:
            for batch in step.micro_batches():
                step.backward(squared_errors(model, data[list(batch.samples)]).sum(), len(batch.samples))
    torch.save((model.state_dict(), sum(iterations)), f"{folder}/{job.rank}.pt")


@pytest.mark.parametrize("sharded", [True, False])
def test_each_matrix_is_computed_once_and_all_copies_get_its_bits(fork_server, tmp_path, sharded):
    _, events = run_ranks(fork_server, train_ordinary_matrices, 4, (str(tmp_path), sharded))
    assert [event["rank"] for event in of_kind(events, "failure")] == [3]
    copies, iterations = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(3)), strict=True)
    assert sum(iterations) == 2 * 2 and (sharded or max(iterations) == 2)  # In the last two steps.

    model, data = regression()
    hidden = [model[0].weight, model[2].weight]
    rest = [{"params": [p], "weight_decay": 0.1 * (p.dim() > 1)} for p in set(model.parameters()) - set(hidden)]
    optimizers = [torch.optim.Muon(hidden, 0.01), torch.optim.AdamW(rest, 0.01, (0.9, 0.95))]
    for rows in data.split(8):
        model.zero_grad()
        squared_errors(model, rows).mean().backward()
        with in_own_precision():
            for optimizer in optimizers:
                optimizer.step()
    for name, weight in model.state_dict().items():
        assert distance(copies[0][name], weight) < 1e-9
        assert all(torch.equal(copy[name], copies[0][name]) for copy in copies)


@pytest.mark.slow
def test_a_resume_on_another_layout_and_not_with_another_optimizer(fork_server, tmp_path):
    options = [MUON, "train.schedule=constant"]
    train(fork_server, tmp_path, *options, "train.steps=3")
    with pytest.raises(InputError, match=r"train\.optimizer was muon, not adamw"):
        configure(tmp_path, "train.schedule=constant")
    run = train(fork_server, tmp_path, *options, "parallel={dp: 1, tp: 3}")
    assert [event["step"] for event in run.events("resume")] == [3]
    run.assert_exact()


@pytest.mark.slow
def test_bfloat16_copies_stay_identical(fork_server, tmp_path):
    """The matrices are large enough for gloo's own all-reduce."""
    options = ["train.dtype=bfloat16", "parallel={dp: 3, tp: 1, device: cpu}", "model.intermediate_size=4100"]
    run = train(fork_server, tmp_path, MUON, AUDITED, *options, "train.steps=3")
    assert not run.events("corruption") and not run.events("warning")
