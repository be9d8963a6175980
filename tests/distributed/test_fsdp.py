"""Real jobs with `parallel.fsdp`. Whatever fails or moves, the run equals one process's."""

import pytest
from harness import fault, slow, train

from nonuniform.checkpoint.format import newest_checkpoint

pytestmark = pytest.mark.timeout(300)
FSDP = ["parallel.fsdp=true", "parallel.dp=4", "train.micro_batch=1"]
"""With tp 2. Seven samples make two passes, one of them empty."""
PHASES = ["forward", "dispatch", "backward", "sync", "commit"]


def assert_live_and_exact(run, failures=0):
    assert not run.events("rollback") and not run.events("corruption") and len(run.events("failure")) == failures
    manifest = newest_checkpoint(run.setup.config.output)[1]
    assert manifest.format_version == 2 and manifest.tensors["layers.0.mlp.columns.gate"].pieces
    run.assert_exact()


def test_healthy(fork_server, tmp_path):
    run = train(fork_server, tmp_path, *FSDP, "train.steps=3", "resilience.verify_every=2")
    assert_live_and_exact(run)


def test_kills_in_every_phase(fork_server, tmp_path):
    """Each takes an owner of what the one before has left with new owners."""
    ranks = [0, 4, 3, 7, 1]
    faults = [fault(2 + 2 * nth, rank, phase=PHASES[nth]) for nth, rank in enumerate(ranks)]
    run = train(fork_server, tmp_path, *FSDP, "train.steps=11", faults=faults)
    assert run.degrees()[-1] == [0, 1, 1, 1]
    assert_live_and_exact(run, failures=5)
