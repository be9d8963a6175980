"""What scripts do around the three calls of a step, one habit in each step. It notes all that it reads in `seen`."""

import json
import sys

import deepspeed
import torch
from deepspeed import utils
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param, split_params_into_different_moe_groups_for_optimizer
from switch import initialize, seen
from torch import nn

options = json.loads(sys.argv[1])
stage, passes, dtype = options["stage"], options["passes"], getattr(torch, options.get("dtype", "float32"))
deepspeed.init_distributed()
rank = torch.distributed.get_rank()
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.early, self.late = nn.Linear(8, 8), nn.Linear(8, 1)
        choices = 2 if dtype == torch.float32 else 4  # In 16 bits, rounding would change some of them.
        self.moe = MoE(
            8, nn.Linear(8, 8), 4, options["ep_size"], k=choices, drop_tokens=False, top2_2nd_expert_sampling=False
        )

    def forward(self, inputs):
        hidden = self.early(inputs)
        return (self.late(hidden + self.moe(hidden)[0]).float() - 1).square().mean()


model = Model()
model.early.requires_grad_(False)
for parameter in model.moe.deepspeed_moe.experts.parameters():
    parameter.requires_grad_(stage > 0 or parameter.dim() > 1)
groups = split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "all"})
config = {
    "train_micro_batch_size_per_gpu": 16,
    "gradient_accumulation_steps": passes,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": stage},
    "bf16": {"enabled": dtype == torch.bfloat16},
}
engine, optimizer, _, _ = initialize(model=model, optimizer=torch.optim.AdamW(groups, 0.01, eps=1e-3), config=config)
random = torch.Generator().manual_seed(rank)
seen["read"] = read = {}


def backward(size=1.0):
    engine.backward(size * engine(torch.randn(16, 8, generator=random).to(dtype)))


def step(habit=lambda: None, every_pass=False):
    for index in range(passes):
        backward()
        if every_pass or index == passes - 1:
            habit()
        engine.step()
    note(f"after {habit.__name__} {engine.global_steps}", lambda p: p.detach())


def parameters():
    """As the list of each rank's experts is the same in both engines, so is their order."""
    return list(model.parameters())


def note(name, value_of):
    values = [value_of(parameter) for parameter in parameters()]
    read[name] = [None if value is None else value.float().clone() for value in values]


def look():
    if stage == 0:
        note(f"grad {len(read)}", lambda p: p.grad)


def discard_by_engine():
    backward(1000)
    engine.zero_grad()
    backward()


def discard_by_optimizer():
    optimizer.zero_grad()


def discard_by_model():
    model.zero_grad(set_to_none=False)


def clip():
    dense = [p for p in model.parameters() if options["ep_size"] == 1 or not is_moe_param(p)]
    read[f"norm {len(read)}"] = [torch.nn.utils.clip_grad_norm_(dense, 0.05).float()]


def change_data():
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.neg_()


def replace():
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clamp(-0.01, 0.01)


def drop_one():
    model.late.bias.grad = None


def read_safely():
    note("safe gradient", lambda p: utils.safe_get_full_grad(p) if p.requires_grad else None)
    note("safe weight", utils.safe_get_full_fp32_param)


def read_moments():
    if hasattr(optimizer, "_relink_hp_params_optimizer_state"):
        optimizer._relink_hp_params_optimizer_state()
    note(f"safe moment {len(read)}", lambda p: utils.safe_get_full_optimizer_state(p, "exp_avg"))


def write_safely():
    trained = [parameter for parameter in parameters() if parameter.requires_grad]
    utils.safe_update_full_grad_vectorized(trained, lambda gradient, _: gradient * 3)
    for parameter in trained:
        utils.safe_set_full_optimizer_state(parameter, torch.full(parameter.shape, 0.5), "exp_avg")
        utils.safe_set_full_optimizer_state(parameter, torch.full(parameter.shape, 0.01), "exp_avg_sq")


step()
step(look, every_pass=True)
step(discard_by_engine)
step(discard_by_optimizer, every_pass=passes > 1)
step(discard_by_model)
if stage < 2:
    step(clip, every_pass=True)
step(change_data, every_pass=True)
step(replace)
step(drop_one)
step()
step(read_safely)
read_moments()
if stage:
    step(write_safely)
    for parameter in parameters():
        utils.safe_set_full_fp32_param(parameter, parameter.detach().float() * 0.5)
    note("set weight", utils.safe_get_full_fp32_param)
    step()
    read_moments()
    optimizer.optimizer.param_groups[0]["lr"] = 0.02
    assert optimizer.get_lr() == 0.02 and optimizer.loss_scale == 1 and not hasattr(optimizer.optimizer, "optimizer")
model.requires_grad_(True)
step()
model.late.requires_grad_(False)
step()
model.late.requires_grad_(True)
if options["ep_size"] == 1 and rank == 0:
    model.eval()
    read["validation without no_grad"] = [engine(torch.ones(4, 8, dtype=dtype)).detach()]
    with torch.no_grad():
        read["validation"] = [engine(torch.ones(4, 8, dtype=dtype))]
    model.train()
step()
if stage or dtype != torch.float32:
    skipped = engine.skipped_steps
    step(lambda: backward(float("inf") if rank else 1))
    assert engine.skipped_steps == skipped + 1 and optimizer.overflow and not engine.was_step_applied()
    step()
