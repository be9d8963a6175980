"""`parallel.fsdp` on a script's own model: ordinary parameters, memory, and loops that break its rules."""

import copy
import os
import time

import pytest
import torch
import torch.nn.functional as F
from harness import distance, fault, of_kind, run_ranks, slow
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe import Architecture, LanguageModel
from nonuniform import AdamW, Batching, InputError, Job, Pipeline
from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import newest_checkpoint
from nonuniform.checkpoint.state_dict import read_state_dict
from nonuniform.state import spans

pytestmark = pytest.mark.timeout(300)
STEPS = 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 11), nn.Linear(11, 6)

    def forward(self, hidden):
        inner = self.up(self.norm(hidden)).tanh()
        return {"hidden": hidden + self.down(inner), "penalty": inner.square().sum()}


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(9, 6))

    def forward(self, length):
        return self.table[:length]  # A view, which outlives the layer.


class Awkward(nn.Module):
    """It has a weight in no layer, a tied one, a frozen one, a layer that runs twice, and both kinds of checkpoint."""

    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(13, 6), Positions()
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.mix = nn.Parameter(torch.randn(6, 6) / 3)
        self.blocks[1].up.requires_grad_(False)

    def forward(self, ids):
        hidden = self.embedding(ids[:, :-1]) * self.positions(ids.shape[1] - 1)
        hidden = checkpoint(lambda x: self.blocks[0](x)["hidden"], hidden, use_reentrant=True)
        hidden = checkpoint(self._two_blocks, hidden, use_reentrant=False)
        penalty = 0
        for _ in range(2):
            hidden, more = self.blocks[3](hidden.mul_(0.5)).values()
            penalty = penalty + more
        logits = F.linear(hidden @ self.mix, self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="sum") + 0.01 * penalty

    def _two_blocks(self, hidden):
        return self.blocks[2](self.blocks[1](hidden)["hidden"])["hidden"]


def build(seed):
    torch.manual_seed(seed)
    model = Awkward().double()
    groups = [{"params": list(model.blocks.parameters()), "lr": 0.02}, {"params": [model.mix, model.positions.table]}]
    optimizer = torch.optim.AdamW([*groups, {"params": [model.embedding.weight], "weight_decay": 0.3}], lr=0.01)
    return model, optimizer, torch.randint(13, (7 * STEPS, 6), generator=torch.Generator().manual_seed(1))


def one_process():
    model, optimizer, data = build(seed=0)
    for ids in data.split(7):
        optimizer.zero_grad()
        (model(ids) / 7).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


def train_awkward(argument):
    folder, mode = argument
    model, optimizer, data = build(seed=int(os.environ["RANK"]))  # Rank 0's weights must prevail.
    settings = {"parallel": {"dp": 3, "fsdp": mode}, "faults": [fault(3, 0, phase="backward")], "output": folder}
    job = Job(model, optimizer, Batching(7, 2), settings, clip=1.0)
    for step in job.steps(STEPS):
        with step:
            for batch in step.micro_batches():
                step.backward(model(data[list(batch.samples)]), len(batch.samples))
    if mode is True:
        with pytest.raises(InputError, match=r"job\.gathered"):
            model.state_dict()
        with job.gathered():
            torch.save(model.state_dict(), f"{folder}/{job.rank}.pt")
        assert model.mix.shape == (6, 6)
    else:
        torch.save(model.state_dict(), f"{folder}/{job.rank}.pt")


@pytest.mark.parametrize("mode", [True, *slow("gradients")])
def test_an_ordinary_model_equals_plain_torch_through_a_kill(fork_server, tmp_path, mode):
    _, events = run_ranks(fork_server, train_awkward, 3, [str(tmp_path), mode])
    assert [event["rank"] for event in of_kind(events, "failure")] == [0] and not of_kind(events, "rollback")
    folder, manifest, _ = newest_checkpoint(tmp_path)
    assert manifest.tensors["mix"].pieces and bool(manifest.tensors["blocks.1.up.weight"].pieces) == (mode is True)
    exported = dict(read_state_dict(CheckpointReader(folder, manifest), manifest))
    copies = [torch.load(tmp_path / f"{rank}.pt") for rank in (1, 2)]
    for name, weight in one_process().items():
        assert distance(exported[name], weight) < 1e-9, name
        assert all(torch.equal(own[name], exported[name]) for own in copies), name


def gather_after_each_step(_):
    """The newcomer starts at the top of its loop, while the others are about to gather."""
    torch.manual_seed(0)
    model, plain = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double() for _ in range(2))
    plain.load_state_dict(model.state_dict())
    ones, reference = torch.ones(4).double(), torch.optim.SGD(plain.parameters(), lr=1e-3)
    settings = {"parallel": {"dp": 3, "fsdp": True}, "faults": [fault(2, 2), fault(3, 2, "rejoin")]}
    job = Job(model, torch.optim.SGD(model.parameters(), lr=1e-3), Batching(3, 1), settings)
    done = 0
    for step in job.steps(500):
        with step:
            time.sleep(0.5 * (step.mesh.world.size < 3))  # So that it is let in at a step's commit.
            for batch in step.micro_batches():
                step.backward(model(ones).sum() * len(batch.samples), len(batch.samples))
        for layer, expected in zip(model, plain, strict=True):
            with job.gathered(layer.parameters()):
                for _ in range(done, job.completed):
                    reference.zero_grad()
                    plain(ones).sum().backward()
                    reference.step()
                done = job.completed
                assert distance(layer.weight.detach(), expected.weight.detach()) < 1e-9
        if step.committed and step.number > 2 and step.mesh.world.size == 3:
            break


def test_a_rank_rejoins_while_the_others_gather(fork_server):
    _, events = run_ranks(fork_server, gather_after_each_step, 3)
    assert [event["rank"] for event in of_kind(events, "failure")] == [2] and not of_kind(events, "rollback")


def gather_among_stages(_):
    model = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
    settings = {"parallel": {"pp": 2, "fsdp": "gradients"}}
    job = Job(model, AdamW(), Batching(1, 1), settings, pipeline=Pipeline(model, seq_len=1, width=4))

    def forward(batch, layers, hidden):
        hidden = model[layers[0]](torch.ones(1, 4) if hidden is None else hidden)
        return (hidden.sum(), 1) if layers[0] else hidden

    with job.gathered():
        assert all(layer.weight.isfinite().all() for layer in model)
    for step in job.steps(1):
        with step:
            step.run_pipeline(forward)
    assert model[job.rank].weight.isfinite().all()
    with pytest.raises(InputError, match=r"job\.gathered"):
        model[1 - job.rank].weight.sum()


def test_a_stage_does_not_keep_the_weights_of_another_once_they_are_outdated(fork_server):
    run_ranks(fork_server, gather_among_stages, 2)


def save_between_steps(parallel):
    """Norms and biases are not cut, so they are in another stage, or wait for the sharded optimizer's update."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)) for _ in range(2))).double()
    plain, data = copy.deepcopy(model), torch.randn(4, 4).double()
    reference = torch.optim.SGD(plain.parameters(), lr=0.01)
    settings = {"parallel": parallel, "faults": [fault(2, 1, phase="commit"), fault(3, 1, "rejoin")]}
    pipeline = Pipeline(model, seq_len=1, width=4, dtype=torch.float64)
    job = Job(model, torch.optim.SGD(model.parameters(), lr=0.01), Batching(4, 1), settings, pipeline=pipeline)

    def forward(batch, layers, hidden):
        hidden = data[[sample % 4 for sample in batch.samples]] if hidden is None else hidden
        hidden = model[layers.start : layers.stop](hidden)
        return (hidden.square().sum(), len(hidden)) if layers.stop == 2 else hidden

    done = 0
    for step in job.steps(500):
        with step:
            time.sleep(0.3 * (step.mesh.world.size < 4))
            step.run_pipeline(forward)
        if step.number == 1 and parallel.get("pp"):
            with pytest.raises(InputError, match=r"job\.gathered"):
                model.state_dict()
        with job.gathered():
            saved = model.state_dict()
            for _ in range(done, job.completed):
                reference.zero_grad()
                (plain(data).square().sum() / 4).backward()
                reference.step()
            done = job.completed
            assert all(distance(saved[name], weight) < 1e-9 for name, weight in plain.state_dict().items())
        if step.committed and step.number > 2 and step.mesh.world.size == 4:
            break


@pytest.mark.parametrize(
    "parallel",
    [
        {"dp": 2, "pp": 2},
        *slow({"dp": 2, "pp": 2, "fsdp": True, "shard_optimizer": True}, {"dp": 4, "shard_optimizer": True}),
    ],
)
def test_a_gathered_state_dict_is_the_committed_model(fork_server, parallel):
    _, events = run_ranks(fork_server, save_between_steps, 4, parallel)
    assert [event["rank"] for event in of_kind(events, "failure")] == [1] and not of_kind(events, "rollback")


def train_wide_bias(_):
    """The bias has as many units as there are pieces, and the same holders, but only it is summed in a bucket."""
    model = nn.Linear(1, 4128)
    job = Job(model, AdamW(), Batching(2, 1), {"parallel": {"dp": 2, "fsdp": True}})
    assert [shard.count for shard in job.state.shards] == [32, 32]
    for step in job.steps(1):
        with step:
            for _ in step.micro_batches():
                step.backward(model(torch.ones(1)).sum(), 1)
        assert step.grad_norm == pytest.approx((2 * 4128) ** 0.5)


def test_a_vector_that_is_placed_like_the_pieces_is_still_summed(fork_server):
    run_ranks(fork_server, train_wide_bias, 2)


def out_of_step(how):
    model = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
    job = Job(model, AdamW(), Batching(2, 1), {"parallel": {"dp": 2, "fsdp": True}})
    for step in job.steps(3):
        is_odd = job.rank == 1 and step.number == 1 + (how == "later")
        with step:
            for last in [False] * (is_odd and how == "passes") + [True]:
                step.micro_batch(range(1), last)
                hidden = torch.ones(1, 4)
                # The layers have one size, so the messages fit, and in a later step only its end can tell.
                for index in (1, 0, 2, 3) if is_odd and how != "passes" else (0, 1, 2, 3):
                    hidden = hidden @ model[index].weight if how == "later" else model[index](hidden)
                step.backward(hidden.sum(), 1)


@pytest.mark.parametrize("how", ["layers", *slow("passes", "later")])
def test_ranks_that_run_different_things_get_an_error(fork_server, how):
    outcome, events = run_ranks(fork_server, out_of_step, 2, how, status="refused")
    assert "all ranks must run the same layers" in outcome.message
    assert len(of_kind(events, "step")) == (how == "later")


def weigh(layers):
    """Counts the memory of every tensor of state, and of each buffer in flight, as each layer's gradient is sent."""
    sizes = Architecture(hidden_size=32, num_hidden_layers=layers, num_experts=4, moe_intermediate_size=32)
    model = LanguageModel(sizes)
    job = Job(model, AdamW(), Batching(8, 1), {"parallel": {"dp": 8, "fsdp": True}})
    state, peaks, reduce = job.state, [], spans.Reduction.__init__
    in_flight = []

    def measured(reduction, group, loads):
        tensors = [*in_flight, *(load.units for load in loads)]
        reduce(reduction, group, loads)
        in_flight[:] = [*(load.units for load in loads), *(terms for _, terms in reduction._arriving)]
        tensors += [weight.values for weight in state.fetcher.weights.values()]
        for _, tensor in (*state.tensors(), *state.model_tensors()):
            tensors += [*(rows.values for rows in tensor.fields.values()), tensor.gradient]
        storages = {id(storage): storage for storage in (t.untyped_storage() for t in tensors if t is not None)}
        peaks.append(sum(storage.nbytes() for storage in storages.values()))

    spans.Reduction.__init__ = measured
    for step in job.steps(1):
        with step:
            for batch in step.micro_batches():
                losses = model(torch.ones(len(batch.samples), 5, dtype=torch.long), batch)
                step.backward(losses.sum(), len(losses))
    unsharded = {tensor.name: 16 * tensor.count * tensor.unit_size for _, tensor in state.model_tensors()}
    layer = sum(size for name, size in unsharded.items() if name.startswith("layers.0."))
    quarter, planner = sum(unsharded.values()) / 4, job._manager.planner
    assert len(peaks) == layers + 2
    assert quarter < max(peaks) <= 1.15 * quarter + 2 * layer < sum(unsharded.values()) / 2
    assert max(peaks) == pytest.approx(planner.memory(planner.home)[job.rank], rel=0.05)


@pytest.mark.slow
def test_at_dp_8_a_rank_has_a_quarter_of_the_state_and_two_layers(fork_server):
    run_ranks(fork_server, weigh, 8, 12)
