"""Weights from checkpoints that Megatron itself wrote, and what does not fit."""

import json
import os
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import run_ranks
from stock_megatron import described, stock_model, weights_of

from moe.integrations.megatron import MegatronWeights, NonuniformGPTModel, stock_on_cpu, stock_state_dict
from nonuniform import InputError
from nonuniform.state.model import ModelState

pytestmark = pytest.mark.usefixtures("megatron_on_cpu")


def ours(name, **changes):
    config, arguments = described(name, **changes)
    return NonuniformGPTModel(config, **arguments)


def save(model, folder, **metadata):
    """As Megatron-LM does: beside the weights go other tensors and plain objects."""
    from megatron.core import dist_checkpointing, parallel_state

    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    replica = torch.distributed.get_rank()
    moment = dist_checkpointing.ShardedTensor.from_rank_offsets("optimizer.moment", torch.ones(3), replica_id=replica)
    folder.mkdir(parents=True, exist_ok=True)
    state = {"model": model.sharded_state_dict(metadata=metadata), "optimizer": moment, "iteration": 20}
    dist_checkpointing.save(state, str(folder))


def assert_same_units(model, source, state):
    """`test_megatron.py` shows that the state dict's units are the right ones."""
    loaded, expected = MegatronWeights(model, source), MegatronWeights(model, state)
    for _, tensor in ModelState(model, (), 0, torch.device("cpu")).tensors():
        units = np.arange(tensor.count)[::-1].copy()
        assert torch.equal(loaded.read(tensor, "weight", units), expected.read(tensor, "weight", units)), tensor.name


@pytest.mark.parametrize(
    ("name", "metadata"),
    [
        ("Mixtral", {}),
        ("Qwen", {}),
        ("Megatron's defaults", {}),
        ("DeepSeek's router", {"singleton_local_shards": True}),
    ],
    ids=["stacked layers", "unlike layers", "biases", "gate and up apart"],
)
def test_a_distributed_checkpoint_loads(tmp_path, name, metadata):
    save(stock := stock_model(*described(name)), tmp_path / "iter_0000020", **metadata)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("20\n")
    assert_same_units(ours(name), tmp_path, weights_of(stock))


def save_again_in_parallel(folder):
    """Two ranks of stock Megatron, with attention and the vocabulary halved, and half the experts each."""
    from megatron.core import dist_checkpointing, parallel_state

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=int(os.environ["RANK"]), world_size=2)
    parallel_state.initialize_model_parallel(2, expert_model_parallel_size=2, expert_tensor_parallel_size=1)
    layout = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
    config, arguments = described("Mixtral", num_moe_experts=8, moe_layer_freq=2, **layout)
    with stock_on_cpu():
        model = stock_model(config, arguments | {"vocab_size": 100})
        loaded = dist_checkpointing.load({"model": model.sharded_state_dict()}, f"{folder}/whole")
        model.load_state_dict(loaded["model"])
        save(model, Path(folder, "split"))


def test_a_checkpoint_of_tensor_and_expert_parallel_ranks_loads(megatron_fork_server, tmp_path):
    config, arguments = described("Mixtral", num_moe_experts=8, moe_layer_freq=2)
    arguments["vocab_size"] = 100
    save(stock := stock_model(config, arguments), tmp_path / "whole")
    run_ranks(megatron_fork_server, save_again_in_parallel, 2, str(tmp_path))
    assert {file.name[:4] for file in tmp_path.glob("split/*.distcp")} == {"__0_", "__1_"}
    assert_same_units(NonuniformGPTModel(config, **arguments), tmp_path / "split", weights_of(stock))


def test_the_names_of_the_transformer_engine_spec_are_understood():
    stock = stock_model(*described("Qwen"))
    state = {}
    for name, tensor in weights_of(stock).items():
        for local, fused in stock.decoder.layers[0].submodules_config.sharded_state_dict_keys_map.items():
            name = name.replace(local, fused)
        state["module." + re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)] = tensor
    assert "module.decoder.layers.1.mlp.experts.linear_fc1.weight6" in state
    assert_same_units(ours("Qwen"), state, weights_of(stock))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"add_qkv_bias": False}, r"linear_qkv.bias is \[96\] there and missing here"),
        ({"num_query_groups": 4}, r"linear_qkv.weight is \[96, 16\] there and \[128, 16\] here"),
        ({"num_layers": 3, "moe_layer_freq": [0, 1, 1]}, "layers.2.input_layernorm.weight is missing there"),
    ],
)
def test_weights_of_another_model_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        MegatronWeights(ours("Qwen", **change), stock_model(*described("Qwen")).state_dict())


def test_a_damaged_checkpoint_is_refused_and_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save(stock_model(*described("Mixtral")), tmp_path / "whole")
    data = max((tmp_path / "whole").glob("*.distcp"), key=lambda file: file.stat().st_size).name
    for index, (file, content, message) in enumerate(
        [
            ("metadata.json", None, "metadata.json: No such file"),
            ("metadata.json", json.dumps({"sharded_backend": "zarr"}).encode(), "has the format zarr"),
            (".metadata", b"\x80\x04junk", "is damaged"),
            (".metadata", pickle.dumps(Touch()), "is damaged"),
            (data, None, "missing or cut short"),
            (data, b"short", "missing or cut short"),
        ]
    ):
        damaged = shutil.copytree(tmp_path / "whole", tmp_path / str(index)) / file
        damaged.unlink() if content is None else damaged.write_bytes(content)
        with pytest.raises(InputError, match=message):
            MegatronWeights(ours("Mixtral"), damaged.parent)
    assert not (tmp_path / "ran").exists()


def test_exporting_needs_a_checkpoint(tmp_path):
    with pytest.raises(InputError, match="holds no checkpoint"):
        stock_state_dict(ours("Mixtral"), tmp_path)


def test_the_shims_never_apply_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    before = torch.cuda.current_device, torch.cuda.synchronize
    with stock_on_cpu():
        assert (torch.cuda.current_device, torch.cuda.synchronize) == before
