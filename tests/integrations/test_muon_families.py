"""Muon's matrices are those of the Hugging Face model: `transformers` under `torch.optim.Muon` takes the same steps."""

import pytest
import torch
from families import save_model
from harness import EXACT, distance, slow, train
from muon_reference import in_own_precision
from test_families import export, ids  # noqa: F401
from test_huggingface import PLAIN, loss_of, starting_from

from moe.training.setup import MEGATRON

pytestmark = pytest.mark.timeout(180)


def matrices_of(family, name, values):
    """Views of a parameter's hidden matrices, each [outputs, inputs]."""
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        experts = values.mT if family == "gpt_oss" else values
        if name.endswith("down_proj"):
            return list(experts)
        halves = (experts[:, ::2], experts[:, 1::2]) if family == "gpt_oss" else experts.chunk(2, dim=1)
        return [*halves[0], *halves[1]]
    return [values] if "proj" in name and name.endswith(".weight") else []


@pytest.mark.parametrize("family", ["deepseek_v3", *slow("gpt_oss", "qwen2_moe")])
def test_steps_agree_with_transformers(fork_server, tmp_path, ids, family, record_property):  # noqa: F811
    model = save_model(tmp_path / "model", family)
    inputs = [starting_from(tmp_path / "model"), f"data.path={tmp_path / 'ids.npy'}", *PLAIN, "parallel={dp: 1, tp: 2}"]
    options = ["train.optimizer=muon", "train.muon_adjust_lr=original", "train.muon_lr=0.02", "train.lr=1e-3"]
    train(fork_server, tmp_path / "run", *inputs, *options, "train.eps=1e-6", "train.warmup_steps=0", "train.steps=2")

    named = dict(model.named_parameters())
    views = {name: matrices_of(family, name, weight.detach()) for name, weight in named.items()}
    rest = [
        {"params": [weight], "weight_decay": 0.1 * (weight.dim() > 1 and not name.endswith("bias"))}
        for name, weight in named.items()
        if not views[name]
    ]
    adamw = torch.optim.AdamW(rest, 1e-3, (0.9, 0.95), 1e-6)
    muon = torch.optim.Muon([view for each in views.values() for view in each], 0.02)
    for batch in ids[:14].split(7):
        model.zero_grad()
        loss_of(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for name, weight in named.items():
            for view, gradient in zip(views[name], matrices_of(family, name, weight.grad), strict=True):
                view.grad = gradient
        adamw.step()
        with in_own_precision():
            muon.step()
    errors = {
        name: distance(weight, model.state_dict()[name])
        for name, weight in export(tmp_path, family).state_dict().items()
    }
    record_property("error", max(errors.values()))
    assert max(errors.values()) < 1e-4, max(errors, key=errors.get)


@pytest.mark.slow
def test_the_megatron_script_takes_the_same_steps(fork_server, megatron_fork_server, tmp_path):
    options = ["train.optimizer=muon", "train.muon_adjust_lr=original", "train.steps=3", "parallel.dp=1"]
    ours = train(fork_server, tmp_path / "ours", *options)
    theirs = train(megatron_fork_server, tmp_path / "theirs", *options, recipe=MEGATRON)
    assert losses(theirs) == pytest.approx(losses(ours), rel=EXACT, abs=0)
    options += ["megatron={activation_func: gelu, gated_linear_unit: false, add_bias_linear: true}"]
    train(megatron_fork_server, tmp_path / "ungated", *options, recipe=MEGATRON)


def losses(run):
    return [event["loss"] for event in run.events("step")]
