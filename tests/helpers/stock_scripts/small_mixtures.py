"""In the pattern of DeepSpeed's three MoE tests: KIND is simple, moe or pyramid, then ZeRO's stage and the type."""

import sys

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from switch import initialize, seen
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler, TensorDataset

WIDTH = 16


class Mixtures(nn.Module):
    """The gates have their defaults: one choice, a capacity, and tokens dropped at random."""

    def __init__(self, counts, ep_size, residual):
        super().__init__()
        expert = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(MoE(WIDTH, expert, count, ep_size, use_residual=residual) for count in counts)

    def forward(self, sequences, labels):
        hidden = start = self.first(sequences)
        for layer in self.layers:
            hidden, _, _ = layer(hidden)
        return F.cross_entropy(self.last(hidden + start).mean(dim=1), labels)


kind, stage, dtype = sys.argv[1], int(sys.argv[2]), getattr(torch, sys.argv[3])
deepspeed.init_distributed()
torch.manual_seed(0)
config = {
    "train_micro_batch_size_per_gpu": 1,
    "steps_per_print": 1,
    "fp16": {"enabled": dtype == torch.half},
    "zero_optimization": {"stage": stage},
}
if kind == "simple":
    model, optimizer = Mixtures([4, 4], 1, False), None
    config["optimizer"] = {"type": "Adam", "params": {"lr": 0.00015}}
else:
    model = Mixtures([4, 4] if kind == "moe" else [2, 4], 2, True)
    everything = {"params": list(model.parameters()), "name": "all"}
    # The limit cuts a layer's experts into several groups, as the default does in a large model.
    groups = split_params_into_different_moe_groups_for_optimizer(everything, max_group_size=1000)
    optimizer = torch.optim.AdamW(groups)
model, optimizer, _, _ = initialize(config=config, model=model, optimizer=optimizer, dist_init_required=False)

data = TensorDataset(torch.randn(12, 32, WIDTH, device=model.device).to(dtype), torch.randint(WIDTH, (12,)))
seen.update(losses=[], scales=[])
for batch in DataLoader(data, model.train_micro_batch_size_per_gpu(), sampler=SequentialSampler(data)):
    loss = model(*batch)
    model.backward(loss)
    model.step()
    seen["losses"].append(loss.item())
    if dtype == torch.half:
        seen["scales"].append(optimizer.loss_scale)
