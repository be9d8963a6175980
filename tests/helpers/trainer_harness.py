"""Runs the tests' Hugging Face script, on our Trainer or on the stock one."""

import functools
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import deepspeed_harness
import pytest
import torch
import transformers
from harness import distance

from nonuniform.launcher.fork_server import ForkServer

SCRIPT = Path(__file__).with_name("trainer_script.py")
TOLERANCE = 1e-4
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-6,
    "warmup_steps": 2,
    "weight_decay": 0.1,
    "logging_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "save_steps": 3,
    "save_total_limit": 2,
    "include_num_input_tokens_seen": "non_padding",
    "dataloader_pin_memory": False,
}
AUTO = dict.fromkeys(
    ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
)
AUTOEP = {"expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral"}}
OWN_OPTIMIZER = {
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto") | {"torch_adam": True},
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
    },
}


def untimed(entry):
    return {key: value for key, value in entry.items() if "time" not in key and "per_second" not in key}


def assert_same_log(ours, theirs):
    assert [entry["step"] for entry in ours] == [entry["step"] for entry in theirs]
    gaps = [abs(a[k] - b[k]) for a, b in zip(ours, theirs, strict=True) for k in untimed(a).keys() & b.keys()]
    print(f"largest difference of a logged figure: {max(gaps):.1e}")
    for one, other in zip(ours, theirs, strict=True):
        assert untimed(one) == pytest.approx(untimed(other), abs=TOLERANCE, rel=0)


@dataclass
class Run(deepspeed_harness.Run):
    folder: Path

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def logged(self):
        """What the script's own callback wrote, on whichever rank it took for rank 0."""
        return [json.loads(line) for line in (self.folder / "logged.jsonl").read_text().splitlines()]

    def checkpoints(self):
        return sorted(path.name for path in (self.folder / "out").glob("checkpoint-*"))

    def model(self, name="model"):
        model, report = transformers.MixtralForCausalLM.from_pretrained(self.folder / name, output_loading_info=True)
        assert not any(report.values()), report
        return model.state_dict()

    def model_of_ranks(self):
        """Under AutoEP, stock saves only rank 0's experts. So this is put together from two ranks' memory."""
        first, second = (torch.load(self.folder / f"weights-{rank}.pt") for rank in range(2))
        weights = {key: value for key, value in first.items() if ".mlp." not in key}
        weights |= {key.replace("router.", ""): value for key, value in first.items() if "router.gate" in key}
        for prefix in [key.removesuffix("w1") for key in first if key.endswith("experts.w1")]:
            w1, w2, w3 = (torch.cat([first[f"{prefix}w{n}"], second[f"{prefix}w{n}"]]) for n in (1, 2, 3))
            weights |= {f"{prefix}gate_up_proj": torch.cat([w1, w3], dim=1), f"{prefix}down_proj": w2}
        return weights

    def assert_model(self, theirs, name="model"):
        ours = self.model(name)
        assert ours.keys() == theirs.keys()
        worst = max(distance(ours[key], theirs[key]) for key in theirs)
        print(f"largest relative difference of a saved tensor: {worst:.1e}")
        assert worst <= TOLERANCE

    def assert_matches(self, reference, weights=None):
        right = reference.results[0]
        for result in self.results.values():
            assert_same_log(result["history"], right["history"])
            assert result["predictions"] == right["predictions"]
            assert untimed(result["metrics"]) == pytest.approx(untimed(right["metrics"]), abs=TOLERANCE, rel=0)
        assert_same_log(self.read("out/trainer_state.json")["log_history"], right["history"])
        assert self.read("out/train_results.json").keys() == reference.read("out/train_results.json").keys()
        assert self.checkpoints() == reference.checkpoints()
        self.assert_model(weights or reference.model())


class Runner(deepspeed_harness.Runner):
    def __init__(self, root):
        self.root = root
        modules = ["moe.integrations.huggingface.trainer", "transformers.models.mixtral.modeling_mixtral", "stand_in"]
        self.fork_server = ForkServer(modules)

    def train(self, world, config=None, arguments=None, ours=None, faults=(), status="done", stage=2, **options):
        """Every fault must fire."""
        folder = Path(options.pop("folder", None) or tempfile.mkdtemp(dir=self.root))
        config = AUTO | {"zero_optimization": {"stage": stage, "reduce_bucket_size": "auto"}} | (config or {})
        config["nonuniform"] = {"faults": list(faults)} | (ours or {})
        given = {"folder": folder, "config": config, "arguments": ARGUMENTS | (arguments or {}), "model": {}} | options
        run = self.script(SCRIPT, world, json.dumps(given, default=str), status=status)
        results = {int(path.stem[7:]): json.loads(path.read_text()) for path in sorted(folder.glob("result-*.json"))}
        assert len(run.events("fault")) == len(faults), run.warnings()
        return Run(run.outcome, run.log, results, folder)

    def stock(self, world, **options):
        """The reference: an unbroken run of stock transformers, accelerate and DeepSpeed on as many ranks."""
        return self._stock(world, json.dumps(options, sort_keys=True, default=str))

    @functools.cache  # noqa: B019
    def _stock(self, world, options):
        return self.train(world, stock=True, **json.loads(options))
