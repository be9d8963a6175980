"""Damaged and slow groups lend tokens. Whoever fails meanwhile, the run equals one process's."""

import pytest
from forced_loans import lent
from harness import fault, slow, train

FORCED = "forced_loans:forced"
# With a bucket for each weight, many are launched between the loans' exchanges.
SMALL_BUCKETS = "parallel.bucket_mb=1e-6"
MODELS = {
    "moe": ["model.num_hidden_layers=3", "model.model_type=qwen2_moe", "model.shared_expert_intermediate_size=6"],
    "dense": ["model.mlp_only_layers=[0, 1]"],
}


def lend(fork_server, tmp_path, *overrides, faults):
    run = train(fork_server, tmp_path, SMALL_BUCKETS, *overrides, faults=faults, recipe=FORCED)
    assert not run.events("rollback") and not run.events("warning")
    assert sorted(event["rank"] for event in run.events("failure")) == sorted(
        each["rank"] for each in faults if each["action"] == "kill"
    )
    run.assert_exact()
    return run


@pytest.mark.parametrize("model", MODELS)
def test_loans_begin_with_a_failure_and_end_with_a_rejoin(fork_server, tmp_path, model):
    faults = [fault(2, 0), fault(5, 0, "rejoin")]
    run = lend(fork_server, tmp_path, *MODELS[model], "train.steps=9", faults=faults)
    assert run.degrees() == [[2, 2], [1, 2], [2, 2]]
    assert not lent(run, 1) and not lent(run, 9)
    assert lent(run, 4, "replica") == {(1, 2), (1, 3)}
    assert lent(run, 4, "group") == ({(1, 2), (1, 3)} if model == "moe" else set())
