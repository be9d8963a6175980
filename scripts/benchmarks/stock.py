"""A worker of the baseline: transformers' Mixtral under stock DeepSpeed's AutoEP."""

import os
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
import transformers

from benchmarks.turns import Turns
from moe.data import Samples
from moe.training.setup import Setup


def train_rank(request: dict[str, Any]) -> None:
    setup, rank = Setup.model_validate_json(request["setup"]), int(os.environ["RANK"])
    config, train = setup.config, setup.config.train
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would need a compiler.
    transformers.logging.disable_progress_bar()
    deepspeed.init_distributed()
    adamw = {"lr": train.lr, "betas": train.betas, "weight_decay": train.weight_decay}
    engine, *_ = deepspeed.initialize(
        model=transformers.MixtralForCausalLM.from_pretrained(config.model.pretrained).train(),
        config={
            "train_batch_size": train.global_batch,
            "train_micro_batch_size_per_gpu": train.micro_batch,
            "optimizer": {"type": "AdamW", "params": adamw | {"torch_adam": True, "fused": True}},
            "gradient_clipping": train.grad_clip,
            "expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral"} | request["autoep"],
        },
    )
    samples = Samples(setup.tokens, config.data.seq_len, shuffle=True, seed=train.seed)
    turns = Turns(Path(request["turns"]), request["side"], rank)
    for step in range(train.steps):
        start = step * train.global_batch + rank * train.micro_batch
        ids = torch.from_numpy(samples.batch(range(start, start + train.micro_batch))).to(engine.device)
        loss = F.cross_entropy(engine(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())
        engine.backward(loss)
        engine.step()
        turns.end_step(loss.item(), final=step + 1 == train.steps)
