#!/usr/bin/env python3
"""A small Mixtral under the Hugging Face Trainer and AutoEP. It loses rank 0, and gets it back.

    nonuniform run --nproc 4 scripts/train_huggingface_moe.py [--steps N] [--output DIR]

It is an ordinary script, except for the import of `Trainer` and the faults in its config.
"""

import argparse
import os
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import EvalPrediction, MixtralConfig, MixtralForCausalLM, TrainingArguments, set_seed

from moe.integrations.huggingface import Trainer

TEXT = torch.tensor(list("".join(topics.values()).encode()))
"""Python's own reference manual, as bytes."""
LENGTH = 64


def deepspeed_config(steps: int) -> dict[str, Any]:
    faults = [
        {"step": max(steps // 4, 1), "rank": 0, "action": "kill", "phase": "backward"},
        {"step": max(steps // 2, 1), "rank": 0, "action": "rejoin"},
    ]
    return {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}},
        "zero_optimization": {"stage": 1},
        "expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral"},
        "nonuniform": {"faults": faults},
    }


def accuracy(prediction: EvalPrediction) -> dict[str, float]:
    return {"accuracy": (prediction.predictions[:, :-1] == prediction.label_ids[:, 1:]).mean()}


def main(steps: int, output: str) -> None:
    args = TrainingArguments(
        output,
        deepspeed=deepspeed_config(steps),
        max_steps=steps,
        learning_rate=3e-3,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=50,
        save_steps=50,
        disable_tqdm=True,
    )
    set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = MixtralForCausalLM(MixtralConfig(vocab_size=256, num_hidden_layers=2, num_local_experts=8, **sizes))
    rows = [{"input_ids": ids, "labels": ids} for ids in TEXT.unfold(0, LENGTH, LENGTH)]
    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=rows[100:],
        eval_dataset=rows[:100],
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
    )
    trainer.train()
    trainer.save_model(os.path.join(output, "model"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--output", default="runs/huggingface")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:  # Started without a launcher.
        os.execv(sys.executable, [sys.executable, "-m", "moe.cli", "run", "--nproc", "4", *sys.argv])
    main(arguments.steps, arguments.output)
