"""The `initialize` that the scripts in stock_scripts/ import: stock's or the plug-in's, as their folder's file says.

A rank that gets to the end leaves its weights, and whatever the script has put in `seen`.
"""

import atexit
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.utils import is_moe_param
from deepspeed_script import weights

from moe.integrations import deepspeed as plugin

seen = {}


def initialize(*args, config, **kwargs):
    setup, rank = SimpleNamespace(**json.loads(Path("setup.json").read_text())), os.environ["RANK"]
    if Path(f"started-{rank}").exists():
        Path("newcomer").touch()
    Path(f"started-{rank}").touch()
    if setup.stock:
        # torch computes in float16 on any CPU, and its Adam needs no compiler. ZeRO's default buckets take gigabytes.
        get_accelerator().is_fp16_supported = lambda: True
        config.get("optimizer", {}).get("params", {}).update(torch_adam=True)
        config.get("optimizer", {}).get("params", {}).setdefault("weight_decay", 0.0)  # As in stock's own kernel.
        config.setdefault("zero_optimization", {}).update(reduce_bucket_size=10**5)
        config["prescale_gradients"] = not config["zero_optimization"].get("stage")  # Or its fp16 sum overflows first.
    else:
        config["nonuniform"] = setup.ours
    results = (deepspeed if setup.stock else plugin).initialize(*args, config=config, **kwargs)
    engine, first_step = results[0], results[0].global_steps
    if setup.stock and engine.fp16_enabled() and not engine.zero_optimization():
        mend_fp16_without_zero(engine)

    def leave_results():
        found = {"weights": weights(engine, setup.stock), "first_step": first_step, "steps": engine.global_steps}
        torch.save(seen | found | {"skipped_steps": engine.skipped_steps}, f"result-{rank}.pt")

    atexit.register(leave_results)
    return results


def mend_fp16_without_zero(engine):
    """Make it a plain loop with loss scaling.

    Stock divides by a scale that it has not applied, leaves experts out of the norm, and counts an empty step.
    """

    def norm(group):
        squares = sum(parameter.grad.float().square().sum() for parameter in group)
        if is_moe_param(group[0]):
            torch.distributed.all_reduce(squares, group=engine.expert_parallel_group[group[0].group_name])
        return squares.sqrt().item()

    engine.backward = lambda loss: type(engine).backward(engine, loss.float() * engine.optimizer.loss_scale)
    engine.optimizer._shared_grads_norm = norm
    engine.optimizer.optimizer.state.clear()


def await_newcomer():
    while not Path("newcomer").exists():
        time.sleep(0.02)
    time.sleep(0.3)
