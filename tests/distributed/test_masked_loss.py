"""The routers' losses are means over all tokens, whichever of them the main loss counts."""

import json

import masked_script
import pytest
import torch.nn.functional as F
from harness import (
    EXACT,
    command,
    configure,
    distance,
    environment,
    fault,
    of_kind,
    run_ranks,
    unpack_release,
    words,
)
from reference import Reference

from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import newest_checkpoint


class MaskedReference(Reference):
    def __init__(self, setup, kind, by_count=False):
        super().__init__(setup)
        self.kind, self.by_count = kind, by_count

    def losses(self, ids, positions=None):
        kept, whole = masked_script.mask(self.kind, ids).flatten(), F.cross_entropy
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(F, "cross_entropy", lambda logits, labels: whole(logits[kept], labels[kept]))
            loss, router_loss, counts = super().losses(ids, positions)
        return loss, router_loss / (kept.double().mean() if self.by_count else 1), counts


def prepared(folder, *overrides, faults=()):
    """The run's setup, and its words."""
    overrides = ("router.aux_loss_coef=0.5", *overrides)
    return configure(folder / "run", *overrides, faults=faults), words(folder / "run", *overrides, faults=faults)


def assert_exact(reference, output, steps):
    while len(reference.steps) < steps:
        reference.step(7)
    folder, manifest, *_ = newest_checkpoint(output)
    reader = CheckpointReader(folder, manifest)
    assert manifest.progress.step == steps
    for name, weight in reference.weights.items():
        assert distance(reader.units(name).reshape(weight.shape), weight.detach()) < EXACT, name


@pytest.mark.parametrize(
    ("kind", "attempts"),
    [
        ("fixed", [1, 1, 2, 3]),
        pytest.param("scaled", [1, 1, 2, 3], marks=pytest.mark.slow),
        pytest.param("mistaken", [1, 1, 2, 2, 3, 3], marks=pytest.mark.slow),
    ],
)
def test_only_an_unexpected_share_costs_a_repeat(fork_server, tmp_path, kind, attempts):
    setup, given = prepared(tmp_path, "parallel.tp=1", "train.recompute=true")
    _, events = run_ranks(fork_server, masked_script.loop, 2, json.dumps([given, kind, 3]))
    assert_exact(MaskedReference(setup, kind), tmp_path / "run", 3)
    assert json.loads((tmp_path / "run/attempts.json").read_text()) == attempts
    assert any("step.expect" in each["message"] for each in of_kind(events, "warning")) == (kind == "mistaken")


@pytest.mark.slow
def test_a_repeat_for_the_mask_is_not_taken_for_corruption(fork_server, tmp_path):
    faults = [fault(2, 1, phase="backward"), fault(3, 1, "rejoin")]
    setup, given = prepared(tmp_path, "resilience.verify_every=2", faults=faults)
    _, events = run_ranks(fork_server, masked_script.loop, 4, json.dumps([given, "changing", 6]))
    assert [event["rank"] for event in of_kind(events, "failure")] == [1] and not of_kind(events, "corruption")
    assert [event["step"] for event in of_kind(events, "step")] == [1, 2, 3, 4, 5, 6]
    assert_exact(MaskedReference(setup, "changing"), tmp_path / "run", 6)


@pytest.mark.slow
def test_a_released_run_keeps_dividing_by_the_count(fork_server, tmp_path):
    unpack_release("76f2ea6", tmp_path)
    options = ["parallel={dp: 1, tp: 1, device: cpu}", "train.schedule=constant", "router.bias_update_rate=0"]
    setup, given = prepared(tmp_path, *options)
    done = command("train", *given, "train.steps=2", cwd=tmp_path, env=environment(PYTHONPATH=str(tmp_path)))
    assert done.returncode == 0, done.stderr
    for until in (3, 4):
        _, events = run_ranks(fork_server, masked_script.loop, 1, json.dumps([given, "fixed", until]))
        assert of_kind(events, "resume")[0]["step"] == until - 1
    reference = MaskedReference(setup, "none", by_count=True)
    reference.step(7)
    reference.step(7)
    reference.kind = "fixed"
    assert_exact(reference, tmp_path / "run", 4)
