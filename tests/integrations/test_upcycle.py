"""`model.upcycle`, against the dense model in `transformers`."""

import json

import pytest
import torch
import transformers
from harness import configure, fault, slow, train
from test_huggingface import PLAIN, exported, ids, loss_of, starting_from  # noqa: F401

from moe.cli import main
from moe.training.setup import MEGATRON
from nonuniform import InputError

SIZES = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 20, "num_hidden_layers": 2, "eos_token_id": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
SCALED = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
DENSE = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": SCALED | {"original_max_position_embeddings": 8}},
    "qwen3": {"head_dim": 6, "attention_bias": True},
}
UPCYCLE = "model.upcycle={num_experts: 5, num_experts_per_tok: 2}"


def dense_model(folder, family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | DENSE.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", ["llama", *slow("qwen3")])
def test_it_starts_at_the_dense_loss_resumes_and_exports(fork_server, tmp_path, ids, family):  # noqa: F811
    dense = dense_model(folder := tmp_path / "model", family)
    inputs = [starting_from(folder), UPCYCLE, f"data.path={tmp_path / 'ids.npy'}", *PLAIN]
    run = train(fork_server, tmp_path / "run", *inputs, "parallel.tp=3", "train.steps=3", faults=[fault(2, 1)])
    assert run.degrees() == [[3, 3], [2, 3]]
    assert run.events("step")[0]["loss"] == pytest.approx(loss_of(dense, ids[:7]).item(), rel=1e-5)

    moe = exported(tmp_path / "run", tmp_path / "export")
    assert moe.config.model_type == {"llama": "mixtral", "qwen3": "qwen3_moe"}[family] and moe.config.eos_token_id == 2
    experts = moe.model.layers[0].mlp.experts.down_proj
    assert len(experts) == 5 and len(experts.unique(dim=0)) == 5, "the experts have not learnt different things"

    with pytest.raises(InputError, match=r"another run.*model.num_experts was 5, not 6"):
        configure(tmp_path / "run", *inputs, "model.upcycle.num_experts=6")
    with pytest.raises(InputError, match=r"another run.*began with model\.upcycle"):
        configure(tmp_path / "run", *inputs, "model.upcycle=null")
    assert main(["plan", str(tmp_path / "run" / "config.yaml")]) == 0
    folder.rename(tmp_path / "moved")
    resumed = train(fork_server, tmp_path / "run", *inputs, "parallel={dp: 1, tp: 1}", "train.steps=4")
    assert resumed.events("step")[3]["loss"] == pytest.approx(loss_of(moe, ids[21:28]).item(), rel=1e-5)


@pytest.mark.slow
def test_the_routers_follow_the_seed_and_not_the_layout(fork_server, tmp_path, ids):  # noqa: F811
    dense_model(tmp_path / "model", "llama")
    inputs = [starting_from(tmp_path / "model"), UPCYCLE, f"data.path={tmp_path / 'ids.npy'}", "data.shuffle=false"]

    def steps(name, *more, **faults):
        run = train(fork_server, tmp_path / name, *inputs, "train.steps=3", *more, **faults)
        return [event[key] for event in run.events("step") for key in ("loss", "grad_norm")]

    alone = steps("alone", "parallel={dp: 1, tp: 1}")
    assert steps("damaged", "parallel.tp=3", faults=[fault(2, 4)]) == pytest.approx(alone, rel=1e-9)
    other = steps("other", "parallel={dp: 1, tp: 1}", "train.seed=1")
    assert other[0] == pytest.approx(alone[0], rel=1e-9) and other[2] != pytest.approx(alone[2], rel=1e-6)


def test_plan_counts_the_experts(capsys, tmp_path):
    dense = dense_model(tmp_path, "llama").num_parameters()
    assert main(["plan", str(tmp_path / "config.json"), UPCYCLE, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"] == dense + 2 * (4 * 3 * 32 * 20 + 5 * 32)


@pytest.mark.parametrize(
    ("family", "changes", "word", "message"),
    [
        ("mixtral", {}, UPCYCLE, "model.upcycle needs a dense model .* is a mixtral"),
        ("llama", {"attention_bias": True}, UPCYCLE, "model.upcycle cannot make a mixtral.*model.attention_bias"),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 1}, UPCYCLE, "model.upcycle .*model.layer_types"),
        ("llama", {}, "model.pretrained=null", "model.upcycle needs a dense model in model.pretrained"),
        ("llama", {}, "model.upcycle.num_experts=1", "model.upcycle.num_experts_per_tok .* cannot exceed"),
        ("qwen3", {}, "model.norm_topk_prob=false", "model.norm_topk_prob is False, but model.upcycle"),
        ("qwen3", {}, "model.num_experts_per_tok=3", "model.num_experts_per_tok is 3, but model.upcycle"),
        ("qwen3", {}, "model.moe_intermediate_size=3", "model.moe_intermediate_size is 3, not 20"),
    ],
)
def test_it_is_refused_where_it_cannot_apply(tmp_path, family, changes, word, message):
    dense_model(tmp_path, family, **changes)
    with pytest.raises(InputError, match=message):
        configure(tmp_path / "run", starting_from(tmp_path), UPCYCLE, word)


@pytest.mark.slow
def test_the_megatron_script_upcycles_too(megatron_fork_server, tmp_path, ids):  # noqa: F811
    dense = dense_model(tmp_path / "model", "qwen3", attention_bias=False)
    inputs = [starting_from(tmp_path / "model"), UPCYCLE, f"data.path={tmp_path / 'ids.npy'}", *PLAIN]
    run = train(megatron_fork_server, tmp_path / "run", *inputs, "parallel.dp=1", "train.steps=1", recipe=MEGATRON)
    assert run.events("step")[0]["loss"] == pytest.approx(loss_of(dense, ids[:7]).item(), rel=1e-5)
    assert run.checkpoint().units("layers.0.mlp.router.weight").std() == pytest.approx(0.2, rel=0.3)
