"""`transformers` and `torch.optim.AdamW` as an independent check of the model, the loader and the export."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import configure, distance, fault, slow, train

from moe.cli import main
from moe.integrations.huggingface import export
from nonuniform import InputError

SIZES = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "eos_token_id": 2,
}
CONFIGS = {
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, num_local_experts=7),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        **SIZES, num_experts=7, moe_intermediate_size=12, decoder_sparse_step=2, head_dim=6, tie_word_embeddings=True
    ),
    "olmoe": lambda: transformers.OlmoeConfig(**SIZES, num_experts=7),
}
PLAIN = ["router={aux_loss_coef: 0}", "data.shuffle=false", "train.dtype=float32", "train.schedule=constant"]


@pytest.fixture
def ids(tmp_path):
    np.save(tmp_path / "ids.npy", values := np.random.default_rng(0).integers(0, 101, 2000))
    return torch.from_numpy(values).unfold(0, 11, 10)


def pretrain(folder, family, **saving):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family]())
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder, **saving)
    return model


def starting_from(folder):
    """In place of the tiny run's own model."""
    return f"model={{pretrained: '{folder}'}}"


def loss_of(model, batch):
    return F.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())


def exported(run_dir, folder):
    assert main(["export", str(run_dir), str(folder)]) == 0
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("family", ["qwen3_moe", *slow("mixtral", "olmoe")])
def test_steps_and_export_agree_with_transformers(fork_server, tmp_path, ids, family, monkeypatch):
    model = pretrain(tmp_path / "model", family, max_shard_size="20KB")
    inputs = [starting_from(tmp_path / "model"), f"data.path={tmp_path / 'ids.npy'}", *PLAIN, "train.lr=1e-3"]
    train(
        fork_server, tmp_path / "run", *inputs, "parallel.tp=4", "train.steps=4", faults=[fault(2, 1, phase="backward")]
    )
    run = train(fork_server, tmp_path / "run", *inputs, "parallel={dp: 1, tp: 1}")
    assert run.degrees() == [[4, 4], [3, 4], [1]]

    decayed, plain = ([p for p in model.parameters() if (p.dim() > 1) == matrix] for matrix in (True, False))
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": plain, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step, event in enumerate(run.events("step")):
        optimizer.zero_grad()
        (loss := loss_of(model, ids[7 * step : 7 * step + 7])).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * min((step + 1) / 2, 1)
        optimizer.step()
        assert (event["loss"], event["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)

    monkeypatch.setattr(export, "FILE_BYTES", 30_000)
    ours = exported(tmp_path / "run", tmp_path / "export")
    assert len(list((tmp_path / "export").glob("*.safetensors"))) > 1 and ours.config.eos_token_id == 2
    for name, weight in ours.state_dict().items():
        assert distance(weight, model.state_dict()[name]) < 1e-4, name
    assert distance(ours(ids[:4]).logits.detach(), model(ids[:4]).logits.detach()) < 1e-4


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.slow
def test_a_model_trained_from_scratch_exports(fork_server, tmp_path, ids, family):
    sizes = [f"model.model_type={family}", f"model.mlp_only_layers={[0] if family == 'qwen3_moe' else []}"]
    sizes.append("model.moe_intermediate_size=8")  # Their grouped kernel refuses odd widths.
    inputs = [*sizes, f"data.path={tmp_path / 'ids.npy'}", *PLAIN, "parallel={dp: 1, tp: 3}", "model.rope_theta=77"]
    train(fork_server, tmp_path / "run", *inputs, "train.steps=2")
    model = exported(tmp_path / "run", tmp_path / "export")
    third = train(fork_server, tmp_path / "run", *inputs, "train.steps=3").events("step")[2]
    assert third["loss"] == pytest.approx(loss_of(model, ids[14:21]).item(), rel=1e-5)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export")]) == 2


def test_fused_weights_load_and_a_resume_does_not_need_them(fork_server, tmp_path, ids):
    model = pretrain(folder := tmp_path / "model", "mixtral", save_original_format=False)
    inputs = [starting_from(folder), f"data.path={tmp_path / 'ids.npy'}", *PLAIN]
    first = train(fork_server, tmp_path / "run", *inputs, "train.steps=1").events("step")[0]
    assert first["loss"] == pytest.approx(loss_of(model, ids[:7]).item(), rel=1e-5)
    model.lm_head.weight.data += 1
    model.save_pretrained(folder, save_original_format=False)
    with pytest.raises(InputError, match=r"another run.*model.pretrained"):
        configure(tmp_path / "run", *inputs)
    folder.rename(tmp_path / "moved")
    assert train(fork_server, tmp_path / "run", *inputs, "train.steps=2").events("resume")[0]["step"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma3"}, "model_type is 'gemma3'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_scaling"),
        ({"rope_parameters": "yarn"}, "config.json"),
        ({"hidden_size": 64}, r"embed_tokens.weight has shape \[101, 32\]"),
        ({"num_hidden_layers": 3}, "layers.2.input_layernorm.weight is missing"),
        (None, "cannot read model.safetensors"),
    ],
)
def test_an_unusable_folder_is_refused(tmp_path, change, message):
    pretrain(tmp_path, "mixtral")
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | (change or {})))
    if change is None:
        weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(InputError, match=f"model.pretrained: .*{message}"):
        configure(tmp_path / "run", starting_from(tmp_path))


def test_every_rank_keeps_a_float32_folders_bits_in_its_master_weights(fork_server, tmp_path, ids):
    model = pretrain(tmp_path / "model", "mixtral")
    inputs = [starting_from(tmp_path / "model"), f"data.path={tmp_path / 'ids.npy'}", "parallel.tp=1"]
    inputs += ["train.dtype=bfloat16", "train.lr=0", "train.steps=2"]
    run = train(fork_server, tmp_path / "run", *inputs, faults=[fault(2, 0)])
    assert torch.equal(run.checkpoint().units("norm.weight", "weight").flatten(), model.model.norm.weight.data)
