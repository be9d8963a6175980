"""Epochs over 80 samples, with monitors, and with rank 0 saving at the end."""

import json
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from switch import await_newcomer, initialize, seen
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

options = {"sampler": False, "skip_ahead": False, "await": None, "lr": 0.01, "passes": 1} | json.loads(sys.argv[1])
deepspeed.init_distributed()
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.moe = MoE(4, nn.Linear(4, 4), 4, ep_size=2, k=1, drop_tokens=False, use_rts=False)
        for expert in self.moe.deepspeed_moe.experts.deepspeed_experts:
            expert.requires_grad_(False)  # So that any rank can work out what they should give.
        self.expert, self.last = [nn.Linear(4, 4)], nn.Linear(4, 1)
        self.expert[0].load_state_dict(expert.state_dict())

    def forward(self, inputs):
        return self.last(self.moe(inputs)[0])

    @torch.no_grad()
    def by_hand(self, inputs):
        weights = self.moe.deepspeed_moe.gate.wg(inputs).softmax(dim=1).amax(dim=1, keepdim=True)
        return self.last(weights * self.expert[0](inputs))


model, dataset = Model(), TensorDataset(torch.arange(80), torch.randn(80, 4))
config = {
    "train_batch_size": 16 * options["passes"],
    "gradient_accumulation_steps": options["passes"],
    "optimizer": {"type": "Adam", "params": {"lr": options["lr"]}},
    "csv_monitor": {"enabled": True, "output_path": "monitor", "job_name": "job"},
}
engine, _, loader, _ = initialize(model=model, training_data=None if options["sampler"] else dataset, config=config)
if options["sampler"]:
    loader = DataLoader(dataset, engine.train_micro_batch_size_per_gpu(), sampler=DistributedSampler(dataset))
sampler = loader.sampler if options["sampler"] else loader.data_sampler
first_epoch, first_batch = divmod(engine.global_steps, len(loader)) if options["skip_ahead"] else (0, 0)
seen.update(samples={}, errors=[], folder=str(Path.cwd()))
for epoch in range(first_epoch, 4):
    sampler.set_epoch(epoch)
    for index, (numbers, inputs) in enumerate(loader):
        if (epoch, index) < (first_epoch, first_batch):
            continue
        outputs = engine(inputs)
        seen["errors"].append((outputs - model.by_hand(inputs)).abs().max().item())
        seen["samples"].setdefault(epoch, []).extend(numbers.tolist())
        engine.backward((outputs - 1).square().mean())
        model.last.weight.grad.norm()
        engine.step()
        if engine.global_steps == options["await"]:
            await_newcomer()
if dist.get_rank() == 0:
    torch.save(model.state_dict(), "model.pt")
