"""Bad input exits 2 with its cause and starts nothing. Ordinary files just work."""

import json
import subprocess
import sys

import numpy as np
import pytest
from harness import ROOT, environment

from moe.cli import main
from moe.training.config import Config
from moe.training.prepare import prepare
from nonuniform.config.loader import load_config

BAD = {
    "train.stpes=3": "unknown key train.stpes: did you mean 'steps'?",
    "trian.steps=3": "did you mean 'train'?",
    "train.steps=0": "train.steps",
    "train.steps=many": "train.steps",
    "train.lr=nan": "train.lr",
    "train.dtype=float16": "train.dtype",
    "train=3": "train",
    "model.hidden_size=100": "must divide model.hidden_size",
    "model.num_key_value_heads=3": "model.num_key_value_heads",
    "model.num_experts_per_tok=9": "cannot exceed model.num_experts",
    "model.mlp_only_layers=[2]": "model.mlp_only_layers",
    "model.vocab_size=100": "beyond the vocabulary of 100",
    "model.pretrained=./nowhere": "model.pretrained: ./nowhere: there is no such folder",
    "parallel.dp=1000": "would start 4000 ranks",
    "model={hidden_size: 1048576, moe_intermediate_size: 16777216}": "too large for any machine",
    "model={hidden_size: 65536, num_hidden_layers: 400}": "the run is too large for",
    "resilience.memory_limit_gb=0.001": "memory_limit_gb is 0.001, but a rank needs at least",
    "random_faults={until_step: 10000000, mean_steps_between: 2}": "random_faults.until_step is 10000000",
    "parallel.ep=6": "parallel.ep",
    "parallel.expert_copies=3": "2 failure domain",
    "faults=[{step: 1, rank: 8, action: kill}]": "faults[0].rank is 8",
    "faults=[{step: 1, rank: 1, action: explode}]": "faults[0].action",
    "faults=[{step: 1": "not valid YAML",
    "resilience.store=nowhere": "resilience.store",
    "resilience.store=127.0.0.1:99999": "resilience.store",
    "data.path=missing.txt": "missing.txt does not exist",
    "data.path=empty.txt": "holds no text",
    "data.path=short.txt": "is too short",
    "data.path=large.npy": "token id 256",
    "output=short.txt/run": "output: cannot write",
    "output=short.txt": "output: cannot write",
    "missing.yaml": "cannot read the config missing.yaml",
    "short.txt": "must hold sections",
    "twice.yaml": "line 2: 'train' is given twice",
    "deep.yaml": "nested more than 16 levels",
    "large.npy": "not UTF-8",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("too short")
    (tmp_path / "twice.yaml").write_text("train: {steps: 1}\ntrain: {lr: 1}\n")
    (tmp_path / "deep.yaml").write_text("[" * 5000 + "]" * 5000)
    np.save(tmp_path / "large.npy", np.arange(1000) % 257)
    return tmp_path


@pytest.mark.parametrize("word", BAD)
def test_train_refuses(folder, capsys, word):
    before = sorted(folder.iterdir())
    assert main(["train", word]) == 2
    assert BAD[word] in capsys.readouterr().err
    assert sorted(folder.iterdir()) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "--failed", "8"], "ranks from 0 to 7"),
        (["plan", "--failed", "3;5"], "--failed"),
        (["plan", "parallel={dp: 1, tp: 2}", "--failed", "0,1"], "every rank"),
        (["plan", "--loads", "short.txt"], "must be JSON"),
        (["plan", "--loads", "nothing.json"], "cannot read nothing.json"),
        (["export", ".", "out"], "holds no checkpoint"),
        (["status", "nowhere"], "not a run folder"),
        (["drain", ".", "1"], "not a run folder"),
        (["run", "--nproc", "2", "nothing.py"], "there is no script"),
        (["run", "--nproc", "0", "short.txt"], "--nproc"),
    ],
)
def test_other_commands_refuse(folder, capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_input_is_checked_before_torch_loads(folder):
    check = (
        "import sys, moe.cli; sys.exit(moe.cli.main(['train', 'data.path=short.txt']) != 2 or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True, env=environment(), timeout=60)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_ordinary_config_just_works(tmp_path, encoding):
    (data := tmp_path / "données 文本.txt").write_text("Grüße aus Köln.\r\n\r\n" * 30, encoding="utf-8-sig")
    text = (
        f"\r\n# Größe\r\ntrain:\r\n  lr: 3e-4\r\n\r\nfaults:\r\ndata:\r\n  path: {data}\r\noutput: {tmp_path}/007\r\n"
    )
    (path := tmp_path / "réglage.yaml").write_bytes(text.encode(encoding))
    setup = prepare(load_config(Config, path, ["train.steps=1e3", "train.betas=[0.9, 0.99]"]))
    assert (setup.config.train.lr, setup.config.train.steps, setup.config.train.betas) == (3e-4, 1000, (0.9, 0.99))
    assert bytes(setup.tokens.open()).decode().startswith("Grüße") and setup.config.output.name == "007"


@pytest.mark.parametrize(
    "path", sorted({*ROOT.glob("configs/*.yaml"), *ROOT.glob("configs/faults/*")}), ids=lambda path: path.name
)
def test_each_example_config_plans(capsys, path):
    assert main(["plan", str(path), "--json"]) == 0
    layout = json.loads(capsys.readouterr().out)
    batch = [count * size for count, size in layout["batch_runs"]] if layout.get("compact") else layout["batch"]
    assert sum(batch) == load_config(Config, path).train.global_batch
