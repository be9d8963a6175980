"""`plan` and `simulate` for published models, against `transformers` on the meta device."""

import json

import huggingface_hub
import pytest
import torch
import transformers
from harness import ROOT, configure, slow
from torch.utils.flop_counter import FlopCounterMode

from moe.cli import main
from moe.cli.study import read_study, read_values
from moe.integrations.huggingface.folder import read_architecture
from moe.training.config import Config
from moe.training.describe import describe_model
from nonuniform import InputError
from nonuniform.config.loader import load_config

YARN = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
# From each publisher's config.json. The keys that are left out have the defaults of `transformers`.
PUBLISHED = {
    "olmoe_1b_7b": {"model_type": "olmoe", "intermediate_size": 1024},
    "qwen3_30b_a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "head_dim": 128,
        "norm_topk_prob": True,
        "rope_theta": 1e6,
    },
    "gpt_oss_20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32, "pad_token_id": 199999},
    "deepseek_v3": {
        "model_type": "deepseek_v3",
        "max_position_embeddings": 163840,
        "rope_scaling": {"type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0, **YARN},
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    },
}
BILLIONS = {"olmoe_1b_7b": 6.9, "qwen3_30b_a3b": 30.5, "gpt_oss_20b": 20.9, "deepseek_v3": 671.0}
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 96, "pad_token_id": 0}
QUICKLY = ["cluster.gpus=16", "failures={failed_fraction: 0.05, samples: 2}"]


def saved(folder, **values):
    config = transformers.AutoConfig.for_model(**values)
    config.save_pretrained(folder)
    return config


def their_parameters(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()


def answer(capsys, *words):
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_shipped_config_is_the_published_model(tmp_path, name):
    theirs = their_parameters(saved(tmp_path, **PUBLISHED[name]))
    path = ROOT / "configs" / f"{name}.yaml"
    assert read_study(read_values([str(path)]))[0].model.parameters == theirs
    assert round(theirs / 1e9, 1) == BILLIONS[name]
    assert load_config(Config, path).model.resolved() == read_architecture(str(tmp_path)).resolved()


@pytest.mark.parametrize("name", slow(*PUBLISHED))
def test_a_shipped_config_is_planned_and_fits_its_gpus(capsys, tmp_path, name):
    path, theirs = ROOT / "configs" / f"{name}.yaml", their_parameters(saved(tmp_path, **PUBLISHED[name]))
    assert main(["plan", str(path)]) == 0
    assert f"{theirs:,} parameters" in capsys.readouterr().out
    assert answer(capsys, "simulate", path, "failures={failed_fraction: 0}")["parameters"] == theirs


@pytest.mark.slow
def test_the_deepseek_study_has_the_shipped_model():
    paths = (ROOT / "configs" / name for name in ("deepseek_v3.yaml", "simulate/deepseek_v3_nvl72.yaml"))
    shipped, studied = (read_study(read_values([str(path)]))[0].model for path in paths)
    assert shipped == studied


@pytest.mark.parametrize("given", ["{}/config.json", "{}", "model.pretrained={}/config.json", "owner/name"])
def test_a_config_json_alone_is_enough(capsys, tmp_path, monkeypatch, given):
    theirs = their_parameters(saved(tmp_path, model_type="llama", **SMALL))
    files = {("owner/name", "config.json"): tmp_path / "config.json"}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *file: files[file])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("weights were fetched"))
    source = given.format(tmp_path)
    assert answer(capsys, "plan", source, "--failed", "1")["parameters"] == theirs
    assert answer(capsys, "plan", source, *QUICKLY)["parameters"] == theirs
    assert answer(capsys, "simulate", source, *QUICKLY)["parameters"] == theirs


def test_simulate_finds_a_layout_only_if_none_is_given(capsys, tmp_path):
    saved(tmp_path, model_type="llama")  # 7 billion parameters, which one GPU cannot train.
    found = answer(capsys, "simulate", tmp_path, *QUICKLY, "train.recompute=true")
    assert found["healthy"]["memory"] < 80e9 and "recomputation" in found["assumptions"]["layout"]
    assert "tp 8" in answer(capsys, "simulate", tmp_path, *QUICKLY, "parallel.tp=8")["assumptions"]["layout"]
    assert main(["simulate", str(tmp_path), *QUICKLY, "parallel.tp=1"]) == 2
    assert main(["simulate", str(tmp_path), "cluster.gpus=1"]) == 2
    assert "no layout fits" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["plan", "simulate"])
@pytest.mark.parametrize(
    ("change", "words", "named"),
    [
        ({"model_type": "gemma3"}, [], "model_type is 'gemma3'"),
        ({"hidden_size": None}, [], "lacks hidden_size"),
        ({}, ["model.hidden_size=8"], "model.hidden_size is 8, not 64"),
        ({}, ["model.pretrained=other"], "leave one out"),
        ({}, ["model=3"], "model"),
        ({}, ["train.global_batsh=3"], "did you mean 'global_batch'"),
    ],
)
def test_an_unusable_config_json_is_refused(capsys, tmp_path, command, change, words, named):
    (path := tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "intermediate_size": 8, **SMALL, **change})
    )
    assert main([command, str(path), *words]) == 2
    assert named in capsys.readouterr().err


def test_training_still_needs_the_weights(tmp_path):
    saved(tmp_path, model_type="llama", **SMALL)
    for source, message in ((tmp_path, "has no model.safetensors"), (tmp_path / "config.json", "needs the weights")):
        with pytest.raises(InputError, match=message):
            configure(tmp_path / "run", f"model={{pretrained: '{source}'}}")


LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 4, "v_head_dim": 10}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24, "intermediate_size": 40}


@pytest.mark.parametrize(
    ("values", "scored"),
    [
        ({"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": True}, 8 + 8),
        ({"model_type": "qwen2_moe", "num_key_value_heads": 2, "shared_expert_intermediate_size": 56}, 16 + 16),
        ({"model_type": "gpt_oss", "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 64}, 8 + 8),
        ({"model_type": "deepseek_v3", "num_key_value_heads": 4, "first_k_dense_replace": 1, **LATENT}, 16 + 10),
    ],
    ids=lambda values: values["model_type"] if isinstance(values, dict) else "",
)
def test_each_part_is_priced_as_torch_counts_it(tmp_path, values, scored):
    config, length = saved(tmp_path, **SMALL, **EXPERTS, **values), 128
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        transformers.AutoModelForCausalLM.from_config(config, **eager)(torch.randint(96, (1, length)))
    # Eager attention computes every pair of tokens. A kernel computes only those that the mask lets through.
    distance = torch.arange(length)[:, None] - torch.arange(length)
    windows = [64 if values["model_type"] == "gpt_oss" else length, length]
    skipped = sum(int(((distance < 0) | (distance >= window)).sum()) for window in windows) * 4 * scored

    model = describe_model(read_architecture(str(tmp_path)), length)
    sets = [(part.layers * units.number, units) for part in model.parts for units in (part.units, part.followers)]
    sets += [(1, model.replicated), (model.moe_layers * model.choices, model.experts)]
    priced = length * sum(count * units.multiply_adds for count, units in sets)
    assert priced == pytest.approx(counter.get_total_flops() / 2 - skipped, rel=0.003)
    assert model.parameters == their_parameters(config)
