"""Attention, the dense MLPs and the vocabulary, each at a TP degree of its own."""

import json
import re

import pytest
import stand_in
import torch
from harness import EXACT, ROOT, fault, of_kind, run_ranks, slow, train

from moe.training.recipe import native
from nonuniform import AdamW, Batching, Job
from nonuniform.comm.group import Group
from nonuniform.layers import Attention, Vocabulary

MIXED = "parallel={dp: 2, tp: 4, degrees: {attention: 2, mlp: 4, vocabulary: 1}}"
CROSSING = "parallel={dp: 1, tp: 6, degrees: {attention: 2, mlp: 3, vocabulary: 1}}"
"""Attention's second group has a rank of each of the MLP's."""
ON_BOTH_BACKENDS = pytest.mark.parametrize("backend", ["gloo", *slow("stand_in")], indirect=True)
HEADS, COLUMNS, ROWS = "layers.0.attention.heads", "layers.0.mlp.columns", "embedding.rows"


def assert_live(run):
    assert not run.events("rollback") and not run.events("resume")
    run.assert_exact()


@ON_BOTH_BACKENDS
def test_kills_the_loss_of_a_narrower_group_and_a_rejoin(fork_server, tmp_path):
    faults = [fault(2, 0, phase="backward"), fault(3, 1), fault(4, 6, phase="sync"), fault(5, 1, "rejoin")]
    run = train(fork_server, tmp_path, MIXED, "train.steps=30", "validation={every: 4, samples: 5}", faults=faults)
    healthy, *later = (layout["shards"] for layout in run.events("layout"))
    assert set(healthy[HEADS].values()) == {2} and set(healthy[ROWS].values()) == {256}
    assert sum(healthy[COLUMNS].values()) == 2 * 10
    assert [later[0][HEADS][rank] for rank in "123"] == [4, 2, 2]
    assert run.degrees() == [[4, 4], [3, 4], [2, 4], [2, 3], [3, 3]]
    assert later[-1][HEADS]["1"] == 4
    assert_live(run)


@pytest.mark.slow
@ON_BOTH_BACKENDS
def test_kills_in_every_phase_where_the_groups_cross(fork_server, tmp_path, monkeypatch):
    monkeypatch.setenv(stand_in.GPUS, stand_in.environment(tmp_path, gpus=12)[stand_in.GPUS])
    faults = [fault(2, 0, phase="dispatch"), fault(3, 4, phase="commit")]
    faults += [fault(5, 7, phase="forward"), fault(6, 8, phase="backward"), fault(7, 9, phase="sync")]
    run = train(fork_server, tmp_path, CROSSING, "parallel.dp=2", "train.steps=8", faults=faults)
    assert run.degrees()[-1] == [4, 3]
    assert_live(run)


def record_traffic(setup):
    """Each rank writes down the groups of its collectives in passes, with the layer in whose forward they start."""
    recipe, place = native(setup), [None]
    start = Group._start

    def recorded(group, method, *arguments):
        if place[0] and group.name.startswith("tokens") and group.size > 1:
            with (setup.config.output / f"traffic-{group.rank}").open("a") as file:
                print(json.dumps([place[0], group.ranks.tolist()]), file=file)
        return start(group, method, *arguments)

    def during(module, name, afterwards):
        module.register_forward_pre_hook(lambda *_: place.__setitem__(0, name))
        module.register_forward_hook(lambda *_: place.__setitem__(0, afterwards))

    Group._start = recorded
    during(recipe.model, "other", "backward")
    for block in recipe.model.layers:
        during(block.attention, "attention", "other")
        during(block.mlp, "mlp", "other")
    recipe.model.layers[0].attention_norm.weight.register_hook(lambda _: place.__setitem__(0, None))
    return recipe


@pytest.mark.parametrize("attention", [2, *slow(1)])
def test_a_parts_traffic_stays_in_its_group(fork_server, tmp_path, attention):
    dense = ["model={model_type: qwen3, hidden_size: 16, num_hidden_layers: 2, intermediate_size: 10}", "router={}"]
    sizes = ["train.steps=2", "train.global_batch=4", f"parallel.degrees.attention={attention}"]
    run = train(fork_server, tmp_path, CROSSING, *dense, *sizes, recipe=f"{__name__}:record_traffic")
    for rank in range(6):
        lines = [json.loads(line) for line in (tmp_path / f"traffic-{rank}").read_text().splitlines()]
        pair, three = ([r for r in range(6) if r // width == rank // width] for width in (2, 3))
        # Two steps of two layers, each with a gather and a reduce-scatter.
        forward = [["attention", pair]] * 8 * (attention > 1) + [["mlp", three]] * 8
        assert sorted(lines) == sorted(forward + [["backward", ranks] for _, ranks in forward])
    run.assert_exact()


@pytest.mark.slow
def test_checkpoints_go_between_degrees(fork_server, tmp_path):
    """With what else depends on the scopes: Muon, sharded state, audits, tied rows and a norm over all heads."""
    options = ["train.optimizer=muon", "train.schedule=constant", "model.tie_word_embeddings=true"]
    options += ["model.model_type=olmoe", "model.mlp_only_layers=[]", "resilience.verify_every=2"]
    first = "parallel={dp: 1, tp: 4, shard_optimizer: true, degrees: {attention: 2, vocabulary: 1}}"
    last = "parallel={dp: 2, tp: 2, fsdp: true, degrees: {attention: 1, vocabulary: 1}}"
    train(fork_server, tmp_path, *options, first, "train.steps=2")
    train(fork_server, tmp_path, *options, "parallel={dp: 1, tp: 3}", "train.steps=3")
    run = train(fork_server, tmp_path, *options, last, "train.steps=5")
    assert len(run.events("resume")) == 2 and not run.events("corruption")
    run.assert_exact()


@pytest.mark.slow
def test_a_pipeline_through_a_drain_and_the_loss_of_a_stage(fork_server, tmp_path):
    layout = "parallel={dp: 2, pp: 2, tp: 2, degrees: {attention: 1, vocabulary: 1}}"
    options = ["model.tie_word_embeddings=true", "train.micro_batch=2", "train.recompute=true", "train.steps=8"]
    faults = [fault(2, 2, phase="backward"), fault(3, 5, "drain"), fault(5, 3)]
    run = train(fork_server, tmp_path, layout, *options, faults=faults)
    assert [len(stage["ranks"]) for stages in run.events("layout")[-1]["stages"] for stage in stages] == [2, 0, 1, 2]
    assert_live(run)


def train_own_model(parallel):
    """A loop of a user's, with the layer from the manual."""
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/degrees.md").read_text(), re.DOTALL)[1]
    exec(example.replace("float32", "float64"), names := {})
    table, mlp = Vocabulary(11, 8, dtype=torch.float64), names["ReluMLP"](8, 5)
    attention = Attention(8, 3, 1, 4, dtype=torch.float64)
    data = torch.randint(11, (9, 6), generator=torch.Generator().manual_seed(0))
    job = Job(torch.nn.ModuleList([table, attention, mlp]), AdamW(lr=0.1), Batching(3, 3), {"parallel": parallel})
    assert parallel["tp"] == 1 or len(mlp.columns.ids) in (2, 3)
    for step in job.steps(3):
        with step:
            for batch in step.micro_batches():
                ids, tokens = data[list(batch.samples)], batch.tokens(5)
                hidden = table.embed(ids[:, :-1], tokens)
                hidden = hidden + attention(hidden, tokens)
                losses = table.cross_entropy(hidden + mlp(hidden, tokens), ids[:, 1:], tokens)
                step.backward(losses.sum(), len(losses))


@pytest.mark.slow
def test_a_model_of_a_users(fork_server):
    narrow = {"dp": 1, "tp": 4, "degrees": {"attention": 1, "mlp": 2, "vocabulary": 2}}
    runs = (run_ranks(fork_server, train_own_model, each["tp"], each)[1] for each in (narrow, {"dp": 1, "tp": 1}))
    ours, alone = ([event[key] for event in of_kind(run, "step") for key in ("loss", "grad_norm")] for run in runs)
    assert len(alone) == 6 and ours == pytest.approx(alone, rel=EXACT, abs=0)
