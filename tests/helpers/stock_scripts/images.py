"""An image classifier in the pattern of DeepSpeed's CIFAR example, with its default settings, on made-up data."""

import argparse

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from switch import initialize, seen
from torch import nn
from torch.utils.data import DataLoader, Dataset

CLASSES = 10


class Pictures(Dataset):
    """Each class is a pattern under noise. Training pictures are flipped at random."""

    def __init__(self, count, train):
        random = torch.Generator().manual_seed(0)
        patterns = torch.randn(CLASSES, 3, 32, 32, generator=random)
        self.labels = torch.randint(CLASSES, (count,), generator=random.manual_seed(1 + train))
        self.images = patterns[self.labels] + 0.5 * torch.randn(count, 3, 32, 32, generator=random)
        self.train = train

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        flipped = self.train and torch.rand(()) < 0.5
        return self.images[index].flip(-1) if flipped else self.images[index], self.labels[index]


class Classifier(nn.Module):
    def __init__(self, args):
        super().__init__()
        stages = [(nn.Conv2d(a, b, 5), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((3, 6), (6, 16))]
        self.features = nn.Sequential(*stages[0], *stages[1], nn.Flatten())
        self.hidden = nn.Sequential(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Dropout(0.1))
        expert = nn.Linear(84, 84)
        self.mixtures = nn.ModuleList(
            MoE(84, expert, count, args.ep_world_size, min_capacity=0, use_residual=args.residual)
            for count in (args.num_experts if args.moe else [])
        )
        self.output = nn.Linear(84, CLASSES)

    def forward(self, images):
        hidden = self.hidden(self.features(images))
        for mixture in self.mixtures:
            hidden, _, _ = mixture(hidden)
        return self.output(hidden)


def main(args):
    deepspeed.init_distributed()
    torch.manual_seed(0)
    torch.distributed.barrier()  # Where rank 0 would download the data.
    net = Classifier(args)
    parameters = [p for p in net.parameters() if p.requires_grad]
    if args.moe:
        parameters = split_params_into_different_moe_groups_for_optimizer({"params": parameters, "name": "all"})
    adam = {"lr": 0.001, "betas": [0.8, 0.999], "eps": 1e-8, "weight_decay": 3e-7}
    scaling = {"loss_scale": 0, "loss_scale_window": 500, "hysteresis": 2, "min_loss_scale": 1}
    config = {
        "train_batch_size": 16,
        "steps_per_print": 2000,
        "optimizer": {"type": "Adam", "params": adam},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.001, "warmup_num_steps": 1000}},
        "gradient_clipping": 1.0,
        "prescale_gradients": False,
        "bf16": {"enabled": args.dtype == "bf16"},
        "fp16": {"enabled": args.dtype == "fp16", "initial_scale_power": 15, **scaling},
        "wall_clock_breakdown": False,
        "zero_optimization": {"stage": args.stage, "overlap_comm": True, "cpu_offload": False},
    }
    engine, _, loader, _ = initialize(
        args=args, model=net, model_parameters=parameters, training_data=Pictures(96, train=True), config=config
    )
    device = get_accelerator().device_name(engine.local_rank)
    dtype = torch.bfloat16 if engine.bfloat16_enabled() else torch.half if engine.fp16_enabled() else torch.float

    seen["losses"] = []
    for _ in range(2):
        for images, labels in loader:
            loss = F.cross_entropy(engine(images.to(device, dtype)), labels.to(device))
            engine.backward(loss)
            engine.step()
            seen["losses"].append(loss.item())

    net.eval()
    with torch.no_grad():
        batches = DataLoader(Pictures(24, train=False), batch_size=4)
        seen["scores"] = torch.cat([net(images.to(device, dtype)) for images, _ in batches]).float()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int, default=-1)
    parser.add_argument("--dtype", default="fp16")
    parser.add_argument("--stage", type=int, default=0)
    parser.add_argument("--moe", action="store_true")
    parser.add_argument("--ep-world-size", type=int, default=1)
    parser.add_argument("--num-experts", type=int, nargs="+", default=[1])
    parser.add_argument("--residual", action="store_true")
    main(deepspeed.add_config_arguments(parser).parse_args())
