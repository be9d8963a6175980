"""Each family against `transformers` and against one float64 process, on uneven shards and through a kill."""

import json

import numpy as np
import pytest
import torch
from families import DENSE, OPTIONS, YARN, load_model, save_model
from harness import distance, fault, slow, train, words
from safetensors.torch import load_file, save_file
from test_huggingface import PLAIN, loss_of, starting_from

from moe.cli import main
from moe.training.origin import model_warnings
from moe.training.setup import MEGATRON

KILL = [fault(2, 1, phase="backward")]
SMALL = "hidden_size: 18, num_hidden_layers: 2, num_attention_heads: 3, intermediate_size: 11, initializer_range: 0.2"
EXPERTS = "num_experts: 7, moe_intermediate_size: 5"


@pytest.fixture
def ids(tmp_path):
    np.save(tmp_path / "ids.npy", values := np.random.default_rng(0).integers(0, 101, 2000))
    return torch.from_numpy(values).unfold(0, 11, 10)


def from_scratch(family, more=""):
    return f"model={{model_type: {family}, {SMALL}, {'' if family in DENSE else EXPERTS + ', '}{more}}}"


def export(tmp_path, family, *options):
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export"), *options]) == 0
    return load_model(tmp_path / "export", family)


def quick(*families):
    return [*families, *slow(*(family for family in OPTIONS if family not in families))]


@pytest.mark.parametrize("family", quick("deepseek_v3", "gpt_oss"))
def test_steps_and_exported_logits_agree_with_transformers(fork_server, tmp_path, ids, family, record_property):
    model = save_model(tmp_path / "model", family)
    inputs = [starting_from(tmp_path / "model"), f"data.path={tmp_path / 'ids.npy'}", *PLAIN, "train.lr=1e-3"]
    # The gradient of a key's bias is partly 0, and Adam would make full steps of its rounding errors.
    inputs += ["train.eps=1e-6", "parallel.tp=3", "train.steps=4"]
    run = train(fork_server, tmp_path / "run", *inputs, faults=KILL)
    assert run.degrees() == [[3, 3], [2, 3]]

    groups = {0.0: [], 0.1: []}
    for name, weight in model.named_parameters():
        groups[0.1 if weight.dim() > 1 and not name.endswith("bias") else 0.0].append(weight)
    groups = [{"params": weights, "weight_decay": decay} for decay, weights in groups.items()]
    optimizer, errors = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-6), []
    for step, event in enumerate(run.events("step")):
        optimizer.zero_grad()
        (loss := loss_of(model, ids[7 * step : 7 * step + 7])).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * min((step + 1) / 2, 1)
        optimizer.step()
        errors += [abs(event["loss"] / loss.item() - 1), abs(event["grad_norm"] / norm.item() - 1)]
    assert len(errors) == 8

    ours = export(tmp_path, family)
    errors.append(distance(ours(ids[:4]).logits.detach(), model(ids[:4]).logits.detach()))
    record_property("error", max(errors))
    assert all(error < 1e-4 for error in errors), errors
    for name, weight in ours.state_dict().items():
        assert distance(weight, model.state_dict()[name]) < 1e-4, name


@pytest.mark.parametrize("family", quick("llama"))
def test_steps_are_those_of_one_float64_process(fork_server, tmp_path, ids, family):
    save_model(tmp_path / "model", family)
    inputs = [starting_from(tmp_path / "model"), f"data.path={tmp_path / 'ids.npy'}", "parallel.tp=3", "train.steps=4"]
    run = train(fork_server, tmp_path / "run", *inputs, *["router={}"] * (family in DENSE), faults=KILL)
    assert run.degrees() == [[3, 3], [2, 3]]
    run.assert_exact()


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3", "gpt_oss", "llama", "qwen3"])
@pytest.mark.slow
def test_a_family_trains_from_scratch_resumes_and_exports(fork_server, tmp_path, ids, family, capsys):
    scaling = json.dumps({key: value for key, value in YARN.items() if key != "rope_theta"})
    more = {"gpt_oss": "sliding_window: 3", "qwen3": "sliding_window: 3"}.get(family, f"rope_scaling: {scaling}")
    inputs = [from_scratch(family, more), f"data.path={tmp_path / 'ids.npy'}", *PLAIN, "parallel={dp: 1, tp: 2}"]
    inputs += ["router.bias_update_rate=0.05"] * (family == "deepseek_v3")
    train(fork_server, tmp_path / "run", *inputs, "train.steps=2")
    model = export(tmp_path, family)
    assert "warning" not in capsys.readouterr().err
    third = train(fork_server, tmp_path / "run", *inputs, "parallel.tp=1", "train.steps=3").events("step")[2]
    assert third["loss"] == pytest.approx(loss_of(model, ids[14:21]).item(), rel=1e-5)


@pytest.mark.slow
def test_latent_attention_takes_a_window_and_is_recomputed(fork_server, tmp_path):
    sizes = from_scratch("deepseek_v3", "sliding_window: 3, rope_interleave: false")
    train(fork_server, tmp_path, sizes, "train.recompute=true", "train.steps=3", faults=KILL).assert_exact()


def test_multi_token_prediction_is_left_out_with_a_notice(fork_server, tmp_path, ids, capsys):
    model = save_model(folder := tmp_path / "model", "deepseek_v3")
    extra = {"model.layers.3.eh_proj.weight": torch.ones(30, 60)}
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors")
    inputs = [starting_from(folder), f"data.path={tmp_path / 'ids.npy'}", *PLAIN, "parallel={dp: 1, tp: 1}"]
    setup = train(fork_server, tmp_path / "run", *inputs, "train.steps=1").setup
    assert "multi-token prediction" in model_warnings(setup.config, setup)[0]

    ours = export(tmp_path, "deepseek_v3", "--dtype", "bfloat16")
    assert ours.config.num_nextn_predict_layers == 0
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert torch.equal(ours.state_dict()[bias], model.state_dict()[bias])

    extra = {"model.layers.4.eh_proj.weight": torch.ones(30, 60)}
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors")
    assert main(["train", *words(tmp_path / "other", *inputs)]) == 2
    assert "it stores model.layers.4.eh_proj.weight," in capsys.readouterr().err


@pytest.mark.slow
def test_a_dense_model_goes_through_every_command(tmp_path, capsys):
    inputs = [from_scratch("llama"), "router={}", "validation.every=2"]
    assert main(["plan", *words(tmp_path, *inputs)]) == 0
    assert main(["train", *words(tmp_path, *inputs, faults=KILL)]) == 0
    assert main(["status", str(tmp_path)]) == 0
    assert "expert" not in capsys.readouterr().out.lower()
    assert main(["report", str(tmp_path)]) == 0
    assert "Expert" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3"])
@pytest.mark.slow
def test_the_megatron_recipe_trains_the_same_model(fork_server, tmp_path, ids, family):
    pytest.importorskip("megatron.core")
    plain = {"rope_parameters": {"rope_type": "default"}, "use_sliding_window": False, "attention_bias": False}
    model = save_model(tmp_path / "model", family, **plain)
    inputs = [starting_from(tmp_path / "model"), f"data.path={tmp_path / 'ids.npy'}", *PLAIN, "parallel={dp: 1, tp: 2}"]
    (step,) = train(fork_server, tmp_path / "run", *inputs, "train.steps=1", recipe=MEGATRON).events("step")
    (loss := loss_of(model, ids[:7])).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    export(tmp_path, family)
