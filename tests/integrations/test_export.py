"""`nonuniform export` of checkpoints that `nonuniform train` did not write."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from deepspeed.module_inject.auto_ep_config import parse_autoep_config
from safetensors.torch import load_file
from torch import nn

from moe.cli import main
from moe.integrations.deepspeed.autoep import GatedExperts, adopt_blocks, repack
from moe.integrations.deepspeed.own_names import export_metadata
from moe.integrations.export import export_weights
from moe.integrations.huggingface import export
from moe.placement import ExpertPolicy
from nonuniform import AdamW, Batching, Job
from nonuniform.state.sharded import WEIGHT

pytestmark = pytest.mark.timeout(120)
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 23}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
DEEPSEEK = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 8}
DEEPSEEK |= {"kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
FAMILIES = {
    "llama": ({"tie_word_embeddings": True}, None),
    "mixtral": ({"num_local_experts": 4}, "mixtral"),
    "qwen2_moe": (ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 12}, "qwen3_moe"),
    "deepseek_v3": (ROUTED | DEEPSEEK, "deepseek_v3"),
}


class Built:
    """The weights that the model has, as a job's first ones."""

    def __init__(self, model):
        layers = [module for module in model.modules() if isinstance(module, GatedExperts)]
        self.rows = {layer.tensors[name]: rows for layer in layers for name, rows in layer.built.items()}

    def read(self, tensor, field, units):
        if field != WEIGHT:
            return None
        if tensor in self.rows:
            return torch.stack([self.rows[tensor][unit].detach() for unit in units])
        return tensor.fields[WEIGHT].read(units)


def save(model, folder, metadata=None):
    job = Job(model, AdamW(lr=0.1), Batching(2, 2), initial=Built(model), metadata=metadata)
    job.save(folder)
    job.close()


def small_model():
    model = nn.Sequential(nn.Embedding(128, 32), nn.BatchNorm1d(32), nn.Linear(32, 128)).to(torch.bfloat16)
    model[2].weight = model[0].weight
    return model


def exported(source, out, *flags):
    assert main(["export", str(source), str(out), *flags]) == 0
    return load_file(out / "model.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_loads_the_model_that_the_script_built(tmp_path, monkeypatch, family):
    options, preset = FAMILIES[family]
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES, **options))
    for tensor in model.state_dict().values():
        tensor.normal_()
    model.generation_config.max_length = 77
    built = copy.deepcopy(model.state_dict())
    if preset:
        section = {"enabled": True, "autoep_size": 1, "preset_model": preset, "use_grouped_mm": False}
        repack(model, parse_autoep_config(section), 0, 1)
        adopt_blocks(model, ExpertPolicy(1, 0), None)
        assert any(isinstance(module, GatedExperts) for module in model.modules())
    save(model, tmp_path / "saved", export_metadata(model))

    out = tmp_path / "out"
    assert export_weights(tmp_path / "saved", out, torch.bfloat16) == []
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    (out / "notes.txt").write_text("the user's")
    monkeypatch.setattr(export, "FILE_BYTES", 10_000)
    export_weights(tmp_path / "saved", out)
    assert (out / "notes.txt").exists() and not (out / "model.safetensors").exists()
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()) and loaded.generation_config.max_length == 77
    torch.testing.assert_close(loaded.state_dict(), built, rtol=0, atol=0)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (family == "llama")


def test_a_step_api_checkpoint_becomes_the_models_state_dict(tmp_path, capsys):
    model = small_model()
    job = Job(model, AdamW(lr=0.1), Batching(2, 2), {"output": tmp_path / "run"}, metadata={"setup": 1, "export": 2})
    for step in job.steps(2):
        with step:
            for _ in step.micro_batches():
                step.backward(model(torch.tensor([1, 2])).float().square().sum(), count=2)
    job.close()
    (checkpoint,) = (tmp_path / "run" / "checkpoints").iterdir()
    for index, source in enumerate([tmp_path / "run", checkpoint]):
        torch.testing.assert_close(exported(source, tmp_path / str(index)), model.state_dict(), rtol=0, atol=0)
    wide = exported(checkpoint, tmp_path / "wide", "--dtype", "float32")
    assert wide["1.num_batches_tracked"].dtype == torch.int64
    assert torch.equal(wide["0.weight"].bfloat16(), model[0].weight)
    assert not torch.equal(wide["0.weight"], model[0].weight.float())  # These are the master weights.
    assert capsys.readouterr().err == ""


def test_a_checkpoint_without_shapes_exports_flat_and_says_so(tmp_path, capsys):
    save(model := small_model(), tmp_path / "saved")
    fields = json.loads((tmp_path / "saved" / "manifest.json").read_text())
    del fields["checksum"]
    fields["tensors"] = {name: {"units": r["units"], "shape": r["shape"]} for name, r in fields["tensors"].items()}
    (tmp_path / "saved" / "manifest.json").write_text(json.dumps(fields))
    assert torch.equal(exported(tmp_path / "saved", tmp_path / "out")["0.weight"], model[0].weight.float().flatten())
    assert "did not record the model's shapes" in capsys.readouterr().err
    job = Job(again := small_model(), AdamW(lr=0.1), Batching(2, 2))
    job.load(tmp_path / "saved")
    job.close()
    assert torch.equal(again[0].weight, model[0].weight)


def test_the_folders_of_save_checkpoint_are_found_and_checked(tmp_path, capsys):
    save(model := small_model(), ours := tmp_path / "saved" / "tag" / "nonuniform")
    (tmp_path / "saved" / "latest").write_text("tag\n")
    for index, source in enumerate([ours, ours.parent, ours.parent.parent]):
        assert torch.equal(exported(source, tmp_path / str(index))["2.weight"], model[0].weight)

    file = ours / "rank-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"junk")
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 2
    assert "rank-00000.safetensors does not match its checksum" in capsys.readouterr().err
    shutil.rmtree(ours)
    (ours.parent / "mp_rank_00_model_states.pt").touch()
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 2
    assert "stock DeepSpeed" in capsys.readouterr().err and not (tmp_path / "out").exists()
