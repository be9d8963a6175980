"""Pipelines through kills, the loss of whole stages, drains and returns. Every run equals one process's."""

import numpy as np
import pytest
import torch
from harness import EXACT, configure, distance, fault, of_kind, run_ranks, slow, train
from torch import nn

from moe.training.recipe import native
from nonuniform import AdamW, Batching, Job, Pipeline
from nonuniform.coordinator.client import Client
from nonuniform.partition.planner import Planner
from nonuniform.runtime.pipeline import cut_for
from nonuniform.state.model import ModelState

pytestmark = pytest.mark.timeout(300)
# Small buckets, so that several are under way while the stages still compute.
STAGED = ["parallel.pp=2", "parallel.bucket_mb=0.004", "model.num_hidden_layers=3", "train.micro_batch=2"]
STAGED.append("model.moe_intermediate_size=30")  # So that the output layer is not a stage by itself.
TIED = "model.tie_word_embeddings=true"
NO_TP = "parallel.tp=1"


def backends(*names):
    """The stand-in for NCCL fails a test unless all ranks launch in one order."""
    return pytest.mark.parametrize("backend", names, indirect=True)


def stages(run, key="ranks"):
    """For each layout in turn: the `key` of each stage of each replica."""
    told = [[[stage[key] for stage in replica] for replica in layout["stages"]] for layout in run.events("layout")]
    return [now for before, now in zip([None, *told], told, strict=False) if now != before]


def assert_live(run):
    assert not run.events("rollback") and not run.events("resume") and not run.events("warning")
    run.assert_exact()


def poisoned(setup):
    torch.use_deterministic_algorithms(True)  # Which fills uninitialised memory with NaN.
    return native(setup)


@backends("gloo", *slow("stand_in"))
def test_kills_in_every_phase_and_the_loss_of_a_stage(fork_server, tmp_path, backend):
    kills = {"forward": 0, "dispatch": 7, "backward": 2, "sync": 1, "commit": 4}
    faults = [fault(2 * turn + 2, rank, phase=phase) for turn, (phase, rank) in enumerate(kills.items())]
    run = train(fork_server, tmp_path, *STAGED, TIED, "train.steps=12", faults=faults, recipe=f"{__name__}:poisoned")
    assert [event["rank"] for event in run.events("failure")] == list(kills.values())
    assert stages(run) == [
        [[[0, 1], [2, 3]], [[4, 5], [6, 7]]],
        [[[1], [2, 3]], [[4, 5], [6, 7]]],
        [[[1], [2, 3]], [[4, 5], [6]]],
        [[[1], [3]], [[4, 5], [6]]],
        [[[], [3]], [[4, 5], [6]]],
        [[[], [3]], [[5], [6]]],
    ]
    assert stages(run, "layers")[-1][0] == [[], [0, 1, 2]] and min(run.events("layout")[-1]["batch"]) > 0
    assert_live(run)


@pytest.mark.parametrize(
    "option",
    [
        "parallel.interleave=2",
        *slow("parallel.shard_optimizer=true", "train.optimizer=muon", "resilience.verify_every=2"),
    ],
)
@backends("stand_in")
def test_crossed_losses_leave_each_replica_one_rank(fork_server, tmp_path, backend, option):
    faults = [fault(2, 0, phase="backward"), fault(4, 3, phase="sync")]
    run = train(fork_server, tmp_path, *STAGED, NO_TP, TIED, option, faults=faults)
    assert stages(run) == [[[[0], [1]], [[2], [3]]], [[[], [1]], [[2], [3]]], [[[], [1]], [[2], []]]]
    assert_live(run)


@backends("gloo", *slow("stand_in"))
def test_a_stage_is_drained_behind_the_steps_and_returns(fork_server, tmp_path, backend):
    options = [*STAGED, NO_TP, TIED, "migration.budget_mb=0.1", "train.steps=25", "train.global_batch=4"]
    run = train(fork_server, tmp_path, *options, faults=[fault(2, 1, "drain"), fault(3, 1, "rejoin")])
    assert stages(run, "chunks") == [[[[0], [1]]] * 2, [[[0, 1], []], [[0], [1]]], [[[0], [1]]] * 2]
    assert run.events("left") and not run.events("failure")
    assert all(event["last_step"] > event["first_step"] for event in run.events("migration")[:2])
    assert_live(run)


def healthy_gigabytes(*options):
    setup = configure("unused", *options)
    model, parallel = native(setup).model, setup.config.parallel
    chunks = cut_for(model.pipeline(setup.config.data.seq_len), model, parallel)
    planner = Planner(parallel.layout(), ModelState(model, AdamW.moments, 0, torch.device("cpu"), chunks).sets)
    return planner.memory(planner.home).max() / 1e9


@pytest.mark.slow
@backends("gloo", "stand_in")
def test_a_replica_that_cannot_take_a_stage_over_is_parked_until_it_returns(fork_server, tmp_path, backend):
    options = [*STAGED, NO_TP, "train.steps=30", "train.global_batch=4"]
    limit = f"resilience.memory_limit_gb={1.1 * healthy_gigabytes(*options):.9f}"
    run = train(fork_server, tmp_path, *options, limit, faults=[fault(2, 0), fault(4, 0, "rejoin")])
    assert stages(run) == [[[[0], [1]], [[2], [3]]], [[[], []], [[2], [3]]], [[[0], [1]], [[2], [3]]]]
    assert [0, 4] in [layout["batch"] for layout in run.events("layout")]
    assert_live(run)


@pytest.mark.slow
@backends("stand_in")
def test_a_lost_stage_returns_rank_by_rank(fork_server, tmp_path, backend):
    faults = [fault(2, 6), fault(2, 7), fault(3, 6, "rejoin"), fault(9, 7, "rejoin")]
    options = [*STAGED, TIED, "parallel.interleave=2", "train.steps=24", "train.global_batch=4"]
    run = train(fork_server, tmp_path, *options, faults=faults, recipe=f"{__name__}:poisoned")
    assert [[[0, 1], [2, 3]], [[4, 5], []]] in stages(run) and stages(run)[-1] == stages(run)[0]
    assert_live(run)


@pytest.mark.slow
@backends("gloo", "stand_in")
def test_an_ep_group_across_replicas_outlives_their_stages(fork_server, tmp_path, backend):
    options = [*STAGED, NO_TP, TIED, "parallel.dp=4", "parallel.ep=2", "parallel.lend_tokens=false", "train.steps=8"]
    run = train(fork_server, tmp_path, *options, faults=[fault(2, 0, phase="backward"), fault(4, 3, phase="dispatch")])
    one_lost = next(layout for layout in run.events("layout") if layout["tp"][:2] == [[1], [2, 3]])
    assert one_lost["batch"][0] == 0 and min(one_lost["batch"][1:]) > 0
    assert stages(run, "chunks")[-1][:2] == [[[], [0, 1]], [[], []]] and run.events("layout")[-1]["batch"][0] > 0
    assert_live(run)


FEATURES = {
    "fsdp": ["parallel.fsdp=true", "train.recompute=true"],
    "loans": ["parallel.lend_tokens=true", "validation={every: 2, samples: 5}"],
    "degrees": ["parallel.degrees={attention: 1, vocabulary: 1}", "parallel.ep=4", "parallel.lend_tokens=true"],
}


@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES)
@backends("stand_in")
def test_a_stage_is_lost_and_another_drained_with_other_features(fork_server, tmp_path, backend, feature):
    faults = [fault(2, 2, phase="backward"), fault(3, 3, phase="sync"), fault(4, 4, "drain"), fault(4, 5, "drain")]
    run = train(fork_server, tmp_path, *STAGED, TIED, *FEATURES[feature], "train.steps=8", faults=faults)
    assert stages(run)[-1][0] == [[0, 1], []] and not stages(run)[-1][1][0]
    assert len(run.events("left")) == 2
    assert_live(run)


@pytest.mark.slow
def test_a_job_grows_by_a_replica_of_two_stages(fork_server, tmp_path):
    options = [*STAGED, NO_TP, TIED, "parallel.dp=1", "parallel.max_dp=2", "train.steps=30", "train.global_batch=4"]
    run = train(fork_server, tmp_path, *options, faults=[fault(2, 2, "rejoin"), fault(2, 3, "rejoin")])
    assert stages(run)[0] == [[[0], [1]], [[], []]] and stages(run)[-1] == [[[0], [1]], [[2], [3]]]
    assert_live(run)


@pytest.mark.slow
def test_the_loss_of_a_stage_in_every_replica_is_a_rollback(fork_server, tmp_path):
    options = [*STAGED, NO_TP, "parallel.dp=1", "parallel.pp=3", TIED, "checkpoint.every=2"]
    run = train(fork_server, tmp_path, *options, faults=[fault(5, 1, phase="backward")])
    assert len(run.events("rollback")) == 1 and stages(run)[-1] == [[[0], [], [2]]]
    run.assert_exact()


@pytest.mark.slow
def test_a_checkpoint_resumes_on_other_stages(fork_server, tmp_path):
    layouts = ["dp: 1, pp: 2, tp: 2", "dp: 1, pp: 1, tp: 1", "dp: 1, pp: 2, tp: 1, interleave: 2"]
    for turn, layout in enumerate(layouts, 1):
        options = [
            *STAGED,
            TIED,
            "train.schedule=constant",
            f"train.steps={2 * turn}",
            f"parallel={{{layout}, device: cpu}}",
        ]
        run = train(fork_server, tmp_path, *options)
    assert [event["step"] for event in run.events("resume")] == [2, 4]
    run.assert_exact()


def plain_model(seed):
    torch.manual_seed(seed)
    layers = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(4)]
    layers[3][0].weight = layers[0][0].weight
    return nn.Sequential(*layers).double()


def plain_data():
    return torch.from_numpy(np.random.default_rng(0).normal(size=(16, 64)))


def with_memory(model):
    return [name for name, weight in model.named_parameters() if weight.untyped_storage().nbytes() == weight.nbytes]


def plain_loop(argument):
    """Each rank builds the model from another seed."""
    folder, faults, fit = argument
    model, data = plain_model(Client.current().rank), plain_data()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    settings = {"parallel": {"dp": 2, "pp": 2}, "faults": faults}
    job = Job(model, optimizer, Batching(4, 1), settings, pipeline=Pipeline(model, 1, 64, torch.float64))
    held = {}

    def forward(batch, layers, hidden):
        if len(layers) < 4 and len(job.state.local) == len(job.state.shards) and job.rank in fit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        held[step.number] = with_memory(model)
        hidden = model[layers.start : layers.stop](data[list(batch.samples)] if hidden is None else hidden)
        return hidden if layers.stop < len(model) else ((hidden - 1).square().sum(), len(hidden))

    for until in (2, 4):
        for step in job.steps(until):
            with step:
                step.run_pipeline(forward)
    torch.save((model.state_dict(), held), f"{folder}/{job.rank}.pt")


@pytest.mark.parametrize("out_of_memory", [False, *slow(True)])
def test_plain_modules_take_memory_only_in_their_stage(fork_server, tmp_path, out_of_memory):
    argument = [str(tmp_path), [fault(1, 1)], [0] * out_of_memory]
    _, events = run_ranks(fork_server, plain_loop, 4, argument)
    assert [event["rank"] for event in of_kind(events, "failure")] == [1]
    assert of_kind(events, "layout")[-1]["tp"] == [[] if out_of_memory else [0], [2, 3]]
    model = plain_model(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for rows in plain_data().split(4):
        optimizer.zero_grad()
        ((model(rows) - 1).square().sum() / 4).backward()
        optimizer.step()
    saved = {rank: torch.load(tmp_path / f"{rank}.pt") for rank in (0, 2, 3)}
    for weights, _ in saved.values():
        assert all(distance(weights[name], weight) <= EXACT for name, weight in model.state_dict().items())
    for step in (1, 3):  # The second comes after the whole model has been brought to every rank.
        assert saved[2][1][step] == ["0.0.weight", "0.0.bias", "1.0.weight", "1.0.bias"]
        assert saved[3][1][step] == ["0.0.weight", "2.0.weight", "2.0.bias", "3.0.bias"]


def unlisted(_):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    job = Job(model, AdamW(), Batching(2, 1), {"parallel": {"dp": 1, "pp": 2}}, pipeline=Pipeline(model, 1, 2))
    for step in job.steps(1):
        with step:
            step.run_pipeline(
                lambda _, __, hidden: model[0](torch.ones(1, 2)) if hidden is None else (model(hidden).sum(), 1)
            )


def test_a_weight_that_another_chunk_uses_is_named(fork_server):
    outcome, _ = run_ranks(fork_server, unlisted, 2, status="refused")
    assert "is used by a chunk that does not list it" in outcome.message
