"""Each family with shared heads, through a kill and a rejoin, against one float64 process."""

import numpy as np
import pytest
from families import DENSE, OPTIONS, save_model
from harness import fault, train
from test_huggingface import starting_from

KEY_HEADS = {"qwen3_moe": 2, "mixtral": 1, "olmoe": 2, "qwen2_moe": 4, "deepseek_v3": 4, "gpt_oss": 2, "llama": 4}


@pytest.mark.parametrize("family", OPTIONS)
@pytest.mark.slow
def test_four_heads_on_three_ranks_and_back(fork_server, tmp_path, family):
    sizes = {"hidden_size": 24, "num_attention_heads": 4, "num_key_value_heads": KEY_HEADS.get(family, 1)}
    save_model(tmp_path / "model", family, **sizes)
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(0, 101, 2000))
    options = [starting_from(tmp_path / "model"), f"data.path={tmp_path / 'ids.npy'}", "parallel={dp: 2, tp: 4}"]
    # The gradient of a key's bias is partly 0, and Adam would make full steps of its rounding errors.
    options += ["train.eps=1e-6", "train.global_batch=3", "train.steps=10", *["router={}"] * (family in DENSE)]
    run = train(fork_server, tmp_path / "run", *options, faults=[fault(2, 1, phase="backward"), fault(3, 1, "rejoin")])
    assert run.degrees() == [[4, 4], [3, 4], [4, 4]]
    shared = [layout.get("shared_heads", {}).get("layers.0.attention.heads") for layout in run.events("layout")]
    assert [{"heads": [1], "shares": dict.fromkeys("023", 0.3333)}] in shared and shared[-1] is None
    run.assert_exact()
