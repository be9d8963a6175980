"""Each family as an interleaved pipeline, against one float64 process."""

import numpy as np
import pytest
from families import DENSE, OPTIONS, save_model
from harness import train
from test_huggingface import starting_from


@pytest.mark.parametrize("family", OPTIONS)
@pytest.mark.slow
def test_two_stages_of_two_chunks(fork_server, tmp_path, family):
    save_model(tmp_path / "model", family)
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(0, 101, 2000))
    options = [starting_from(tmp_path / "model"), f"data.path={tmp_path / 'ids.npy'}", "train.steps=2"]
    # The gradient of a key's bias is partly 0, and Adam would make full steps of its rounding errors.
    options += ["train.eps=1e-6", "train.micro_batch=3", *["router={}"] * (family in DENSE)]
    run = train(fork_server, tmp_path / "run", *options, "parallel={dp: 1, tp: 1, pp: 2, interleave: 2}")
    assert all("bubble" in event["split"] for event in run.events("step"))
    run.assert_exact()
