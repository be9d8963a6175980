"""Real jobs with `parallel.fsdp`. Whatever fails or moves, the run equals one process's."""

import json
from itertools import cycle

import pytest
from harness import distance, fault, slow, train

from moe.cli import main
from nonuniform.checkpoint.format import newest_checkpoint

pytestmark = pytest.mark.timeout(400)
FSDP = ["parallel.fsdp=true", "parallel.dp=4", "train.micro_batch=1"]
"""With tp 2. Seven samples make two passes, one of them empty."""
PHASES = ["forward", "dispatch", "backward", "sync", "commit"]
on_both_backends = pytest.mark.parametrize("backend", ["gloo", *slow("stand_in")], indirect=True)


def is_in_pieces(run):
    manifest = newest_checkpoint(run.setup.config.output)[1]
    assert (manifest.format_version == 2) == bool(manifest.tensors["layers.0.mlp.columns.gate"].pieces)
    return manifest.format_version == 2


def assert_live_and_exact(run, failures=0):
    assert not run.events("rollback") and not run.events("corruption") and len(run.events("failure")) == failures
    assert is_in_pieces(run)
    run.assert_exact()


@on_both_backends
def test_healthy_and_through_a_kill_with_audits(fork_server, tmp_path):
    faults = [fault(3, 2, phase="backward")]
    run = train(fork_server, tmp_path, *FSDP, "train.steps=4", "resilience.verify_every=2", faults=faults)
    assert run.degrees() == [[2, 2, 2, 2], [2, 1, 2, 2]]
    assert_live_and_exact(run, failures=1)


@pytest.mark.slow
@on_both_backends
def test_kills_in_every_phase(fork_server, tmp_path):
    """Ranks 0 and 4 begin with the same pieces."""
    faults = [fault(2 + 2 * nth, rank, phase=PHASES[nth]) for nth, rank in enumerate([0, 4, 3, 7, 1])]
    run = train(fork_server, tmp_path, *FSDP, "train.steps=11", faults=faults)
    assert run.degrees()[-1] == [0, 1, 1, 1]
    assert_live_and_exact(run, failures=5)


@pytest.mark.slow
def test_a_whole_replica_is_lost_and_rejoins(fork_server, tmp_path):
    faults = [
        fault(2, 2, phase="backward"),
        fault(2, 3, phase="backward"),
        fault(3, 2, "rejoin"),
        fault(3, 3, "rejoin"),
    ]
    options = ["train.steps=16", "migration.budget_mb=0.02", "train.recompute=true", "resilience.verify_every=16"]
    run = train(fork_server, tmp_path, *FSDP, *options, faults=faults)
    assert [2, 0, 2, 2] in run.degrees() and run.degrees()[-1] == [2, 2, 2, 2]
    assert_live_and_exact(run, failures=2)


COMBINED = {
    "muon": ["train.optimizer=muon", "train.muon_adjust_lr=original", "train.recompute=mlp", "parallel.ep=4"],
    "gradients": ["parallel.fsdp=gradients", "model.tie_word_embeddings=true", "parallel.shard_optimizer=true"],
    "degrees": ["parallel.degrees={attention: 1, vocabulary: 1}", "model.tie_word_embeddings=true"],
    "lending": ["parallel.dp=3", "parallel.lend_tokens=true", "train.global_batch=6", "model.num_attention_heads=6"],
    "heads": [
        "parallel.tp=3",
        "parallel.lend_tokens=true",
        "model.num_attention_heads=3",
        "model.num_key_value_heads=1",
    ],
    "pooling": ["parallel.dp=4", "parallel.tp=1", "parallel.ep=2", "parallel.lend_tokens=true"],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"), list(zip(COMBINED, cycle(["stand_in", "gloo", "gloo"]))), indirect=["backend"]
)
def test_a_kill_with_other_features(fork_server, tmp_path, name):
    options = [*FSDP, "parallel.dp=2", "train.steps=4", "resilience.verify_every=4", *COMBINED[name]]
    run = train(fork_server, tmp_path, *options, faults=[fault(2, 1, phase="backward")])
    layout = run.events("layout")[-1]
    heads = layout["shards"]["layers.0.attention.heads"]
    assert {"lending": layout["lent"], "pooling": layout["pooled"], "heads": sum(heads.values()) > 6}.get(name, True)
    assert_live_and_exact(run, failures=1)


@pytest.mark.slow
@pytest.mark.parametrize(("interleave", "backend"), [(1, "gloo"), (2, "stand_in")], indirect=["backend"])
def test_a_stage_is_lost_and_comes_back(fork_server, tmp_path, interleave):
    options = ["parallel.dp=3", "parallel.tp=1", "parallel.pp=2", f"parallel.interleave={interleave}", "train.steps=12"]
    options += ["model.num_hidden_layers=4", f"model.tie_word_embeddings={interleave == 2}", "train.global_batch=9"]
    faults = [fault(2, 1, phase="backward"), fault(3, 1, "rejoin")]
    run = train(fork_server, tmp_path, *FSDP, *options, faults=faults)
    assert [1, 2, 2] in run.degrees() and run.degrees()[-1] == [2, 2, 2]
    assert_live_and_exact(run, failures=1)


@pytest.mark.parametrize("sharding", slow("fsdp", "shard_optimizer"))
def test_with_one_copy_a_drain_is_live_and_a_kill_is_a_rollback(fork_server, tmp_path, sharding):
    options = [f"parallel.{sharding}=true", "parallel.state_copies=1", "parallel.dp=4", "parallel.tp=1"]
    faults = [fault(2, 3, "drain"), fault(8, 1)]
    run = train(fork_server, tmp_path, *options, "train.steps=9", "checkpoint.every=3", faults=faults)
    assert len(run.events("failure")) == len(run.events("rollback")) == 1
    assert run.events("rollback")[0]["step"] in (3, 6) and run.degrees()[1] == [1, 1, 1, 0]
    run.assert_exact()


@pytest.mark.slow
def test_checkpoints_go_between_layouts_with_and_without_it(fork_server, tmp_path):
    layouts = [
        ["parallel={dp: 3, tp: 1, fsdp: true}"],
        ["parallel={dp: 1, tp: 2, fsdp: true, state_copies: 1}"],
        ["parallel={dp: 2, tp: 1}"],
        ["parallel={dp: 2, tp: 1, fsdp: true}"],
    ]
    for nth, layout in enumerate(layouts):
        options = [*layout, "parallel.device=auto", f"train.steps={2 * nth + 2}", "train.schedule=constant"]
        run = train(fork_server, tmp_path, *options)
        assert is_in_pieces(run) == ("fsdp" in layout[0]) and len(run.events("resume")) == nth
    run.assert_exact()


@pytest.mark.slow
def test_bfloat16_and_validation_are_as_without_it(fork_server, tmp_path):
    """Two gradients sum alike in any order, so even bfloat16 leaves no room for a difference."""
    options = ["parallel.tp=1", "train.dtype=bfloat16", "train.steps=3", "train.grad_clip=1000", "validation.every=2"]
    plain, cut = (train(fork_server, tmp_path / on, *options, f"parallel.fsdp={on}") for on in ("false", "true"))
    losses = [json.dumps([event["loss"] for event in run.events("validation")]) for run in (plain, cut)]
    assert is_in_pieces(cut) and len(cut.events("validation")) == 2 and losses[0] == losses[1]
    ours, theirs = cut.checkpoint(), plain.checkpoint()
    for name in newest_checkpoint(tmp_path / "false")[1].tensors:
        assert distance(ours.units(name), theirs.units(name)) < 1e-6, name


@pytest.mark.slow
def test_it_exports_and_starts_from_pretrained_weights(fork_server, tmp_path):
    options = ["parallel.fsdp=true", "parallel.dp=3", "parallel.tp=1", "router.bias_update_rate=0", "train.steps=1"]
    first = train(fork_server, tmp_path / "first", *options)
    assert main(["export", str(tmp_path / "first"), str(tmp_path / "folder")]) == 0
    options += [f"model={{pretrained: '{tmp_path / 'folder'}'}}", "train.lr=0", "train.seed=1"]
    second = train(fork_server, tmp_path / "second", *options)
    assert is_in_pieces(first) and is_in_pieces(second)
    for name in first.assert_exact().weights:
        assert distance(second.checkpoint().units(name), first.checkpoint().units(name)) == 0, name


@pytest.mark.parametrize("action", slow("nan", "corrupt"))
def test_a_wrong_gradient_is_traced_to_its_maker_and_not_to_its_owner(fork_server, tmp_path, action):
    options = [*FSDP, "parallel.tp=1", "train.steps=3", f"resilience.verify_every={2 * (action == 'corrupt')}"]
    run = train(fork_server, tmp_path, *options, faults=[fault(2, 2, action, "backward")])
    assert [event["rank"] for event in run.events("corruption")] == [2]
    run.assert_exact()
