"""Quantised Hugging Face folders, against the dequantisers of `transformers`."""

import copy
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from families import load_model, save_model
from harness import configure, train
from safetensors.torch import load_file, save_file
from test_huggingface import PLAIN, exported, ids, loss_of, pretrain, starting_from  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moe.cli import main
from moe.integrations.huggingface import Pretrained, PretrainedWeights
from moe.integrations.huggingface.tensors import StoredTensors
from moe.models.decoder import LanguageModel
from nonuniform import InputError
from nonuniform.state.model import find_shards

BLOCK = [7, 5]
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
MXFP4 = {"quant_method": "mxfp4"}
QUERY = "model.layers.0.self_attn.q_proj.weight"


def store(folder, tensors, quantisation):
    config = folder / "config.json"
    kept = json.loads(config.read_text()) if config.exists() else {}
    config.write_text(json.dumps(kept | {"quantization_config": quantisation}))
    save_file(tensors, folder / "model.safetensors")


def random_fp8(name, shape, block):
    grid = [-(-size // side) for size, side in zip(shape, block, strict=True)]
    return {name: torch.randn(shape).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.rand(grid) / 10 + 0.05}


def their_fp8(values, scales, block):
    """Their dequantiser takes only whole blocks, so the matrix is padded for it."""
    rows, columns = values.shape
    padded = F.pad(values.float(), (0, -columns % block[1], 0, -rows % block[0])).to(values.dtype)
    return Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)[:rows, :columns]


def random_mxfp4(name, experts, inputs, outputs):
    grid = (experts, outputs, inputs // 32)
    return {
        f"{name}_blocks": torch.randint(256, (*grid, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(118, 123, grid, dtype=torch.uint8),
    }


def quantised_model(folder, family):
    """Save a model in the form in which its family is published. Returns the plain model that it stands for."""
    save_model(folder, family, **({"hidden_size": 64, "intermediate_size": 32} if family == "gpt_oss" else {}))
    plain = load_file(folder / "model.safetensors")
    stored = dict(plain)
    for name, weight in plain.items():
        if family == "gpt_oss" and weight.ndim == 3:
            del stored[name]
            stored |= (packed := random_mxfp4(name, *weight.shape))
            plain[name] = convert_moe_packed_tensors(*packed.values(), dtype=torch.float32)
        elif family != "gpt_oss" and "_proj" in name and weight.ndim == 2:
            stored |= (scaled := random_fp8(name, weight.shape, BLOCK))
            plain[name] = their_fp8(*scaled.values(), BLOCK).contiguous()
    save_file(plain, folder / "model.safetensors")
    model = copy.deepcopy(load_model(folder, family))  # It must not map the file that is replaced.
    if family == "deepseek_v3":
        stored |= random_fp8("model.layers.3.self_attn.o_proj.weight", (30, 35), BLOCK)  # Multi-token prediction.
    store(folder, stored, MXFP4 if family == "gpt_oss" else FP8)
    return model


class Largest(TorchDispatchMode):
    """The most float32 values that one operation makes."""

    values = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32 and not operation.is_view:
            self.values = max(self.values, result.numel())
        return result


@pytest.mark.parametrize("shape", [(256, 384), (576, 200), (100, 130)])
def test_any_part_of_an_fp8_matrix_is_what_transformers_gives(tmp_path, shape):
    tensors = random_fp8("a.weight", shape, (128, 128))
    store(tmp_path, tensors, FP8 | {"weight_block_size": [128, 128]})
    stored, whole = StoredTensors(tmp_path), their_fp8(*tensors.values(), (128, 128))
    assert stored.shapes == {"a.weight": shape}
    for part in (np.s_[:], np.s_[90:100], np.s_[3 : shape[0] - 1], np.s_[:, 127:130], np.s_[50:99, 129:130]):
        assert torch.equal(stored.open("a.weight")[part], whole[part])


def test_any_experts_in_mxfp4_are_what_transformers_gives(tmp_path):
    tensors = random_mxfp4("experts.down_proj", 5, 96, 11)
    tensors["experts.down_proj_scales"][0, 0] = torch.tensor([0, 127, 250])
    store(tmp_path, tensors, MXFP4)
    stored, whole = StoredTensors(tmp_path), convert_moe_packed_tensors(*tensors.values(), dtype=torch.float32)
    assert stored.shapes == {"experts.down_proj": (5, 96, 11)}
    for part in (np.s_[:], np.s_[1:2], np.s_[3:5]):
        with Largest() as largest:
            assert torch.equal(stored.open("experts.down_proj")[part], whole[part])
        assert largest.values == whole[part].numel()


def test_a_rank_dequantises_only_its_own_units(tmp_path):
    quantised_model(tmp_path, "deepseek_v3")
    pretrained = Pretrained.open(str(tmp_path), seq_len=10)
    shards = {shard.name: shard for shard in find_shards(LanguageModel(pretrained.sizes))}
    for name in ("layers.0.attention.heads", "layers.1.mlp.experts"):
        for tensor in shards[name].tensors.values():
            with Largest() as largest:
                values = PretrainedWeights(pretrained).read(tensor, "weight", np.array([1, 2]))
            assert largest.values == values.numel() == 2 * tensor.unit_size


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_a_quantised_folder_trains_and_exports_as_plain_weights(fork_server, tmp_path, ids, family):  # noqa: F811
    model = quantised_model(folder := tmp_path / "model", family)
    inputs = [starting_from(folder), f"data.path={tmp_path / 'ids.npy'}", *PLAIN, "train.lr=0", "train.steps=1"]
    run = train(fork_server, tmp_path / "run", *inputs, "parallel={dp: 1, tp: 3}")
    assert run.events("step")[0]["loss"] == pytest.approx(loss_of(model, ids[:7]).item(), rel=1e-5)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export")]) == 0
    assert "quantization_config" not in json.loads((tmp_path / "export" / "config.json").read_text())
    torch.testing.assert_close(load_model(tmp_path / "export", family).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("quantisation", "change", "message"),
    [
        ({"quant_method": "gptq"}, {}, "quant_method 'gptq'"),
        ("fp8", {}, "quantization_config has quant_method None"),
        (FP8 | {"weight_block_size": None}, {}, "weight_block_size None"),
        (FP8 | {"weight_block_size": [8, 8]}, {}, r"weight_block_size \[8, 8\] calls for"),
        (None, {}, "weight_scale_inv, but its config.json has no quantization_config"),
        (MXFP4, {}, "no quantization_config with quant_method fp8"),
        (FP8, {f"{QUERY}_scale_inv": None}, "q_proj.weight is quantised, as F8_E4M3"),
        (FP8, {QUERY: torch.ones(48, 32)}, "q_proj.weight is F32, not F8_E4M3"),
        (FP8, {f"{QUERY}_scale_inv": torch.ones(7, 7, dtype=torch.uint8)}, "weight_scale_inv is U8"),
        (FP8, {QUERY.replace("weight", "activation_scale"): torch.ones(1)}, "q_proj.activation_scale"),
        (FP8, random_fp8("extra.weight", (3, 3), BLOCK), "it stores extra.weight, for which"),
    ],
)
def test_other_quantisations_are_refused_by_name(tmp_path, quantisation, change, message):
    pretrain(tmp_path, "qwen3_moe")
    tensors = load_file(tmp_path / "model.safetensors") | random_fp8(QUERY, (48, 32), BLOCK) | change
    store(tmp_path, {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, quantisation)
    with pytest.raises(InputError, match=f"model.pretrained: .*{message}"):
        configure(tmp_path / "run", starting_from(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a_scales": None}, "a_scales is missing"),
        ({"a_scales": torch.ones(2, 3, 2, dtype=torch.uint8)}, "not MXFP4"),
        ({"a": torch.ones(2, 32, 3)}, "both a and a_blocks"),
    ],
)
def test_broken_mxfp4_is_refused(tmp_path, change, message):
    tensors = random_mxfp4("a", 2, 32, 3) | change
    store(tmp_path, {name: tensor for name, tensor in tensors.items() if tensor is not None}, MXFP4)
    with pytest.raises(InputError, match=message):
        StoredTensors(tmp_path)
