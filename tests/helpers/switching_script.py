"""A DeepSpeed script that runs legs of training, each from a checkpoint or from the start, on stock or the plug-in.

Its argument is a JSON list of legs. Stock can run any number of them in one job, and the plug-in one.
"""

import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.ops.adam import fused_adam
from deepspeed.utils import groups as stock_groups
from torch import nn

from nonuniform.errors import InputError

WIDTH, VOCABULARY, EXPERTS, BATCH = 16, 23, 4, 12
DEFAULTS = {
    "stock": True,
    "ep_sizes": [2, 2],  # Of each MoE layer.
    "mixtral": False,
    "optimizer": "AdamW",  # None for that of the config.
    "split": True,  # Whether the experts have parameter groups of their own.
    "reverse": False,  # The order of those groups, which in DeepSpeed follows a hash.
    "frozen": [],
    "thaw": None,  # The step from which nothing is frozen.
    "new_head": False,
    "overflows": [],  # Steps.
    "dies_writing": None,  # A rank that is killed when it has written its first file for stock.
    "large": False,  # Whether stock's files are written as those of a large model are.
    "load": None,
    "refused": [],  # The arguments of further loads, which must fail.
    "saves": {},  # By step, the arguments of `save_checkpoint`.
    "weights_file": None,  # The arguments of `save_16bit_model`, which is called inside the last step.
    "steps": 9,
}


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 7)
        self.down = nn.Linear(7, WIDTH, bias=False)
        self.gain = nn.Parameter(torch.ones(()))
        self.register_buffer("shift", torch.zeros(WIDTH))

    def forward(self, hidden):
        return self.down(F.gelu(self.up(hidden))) * self.gain + self.shift.to(hidden.dtype)


class Noted(nn.Module):
    def get_extra_state(self):
        return torch.ones(1)


class Model(nn.Module):
    def __init__(self, leg):
        super().__init__()
        gate = {"k": 2, "drop_tokens": False, "top2_2nd_expert_sampling": False}
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.wide = nn.Sequential(nn.Linear(WIDTH, 260), nn.Tanh(), nn.Linear(260, WIDTH))  # Of many units.
        self.blocks = nn.ModuleList(MoE(WIDTH, Expert(), EXPERTS, size, **gate) for size in leg.ep_sizes)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight
        if leg.new_head:
            self.offset = nn.Parameter(torch.zeros(VOCABULARY))
            self.noted = Noted()
        self.embed.weight.data.mul_(0.3)
        for index, block in enumerate(self.blocks):
            built = block.deepspeed_moe.experts.deepspeed_experts
            for number, expert in enumerate(built, first_expert(leg, block.ep_size)):
                random = torch.Generator().manual_seed(100 * index + number)
                expert.shift.fill_(0.01 * number)
                for tensor in expert.parameters():
                    tensor.data.add_(0.1 * torch.randn(tensor.shape, generator=random))

    def forward(self, ids):
        hidden = self.embed(ids)
        hidden = hidden + self.wide(hidden)
        for block in self.blocks:
            hidden = hidden + block(hidden)[0]
        return SimpleNamespace(logits=self.head(hidden) + getattr(self, "offset", 0))


def mixtral():
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_local_experts=EXPERTS))


def first_expert(leg, ep_size):
    """The global number of the first one that stock builds on this rank."""
    rank, world = dist.get_rank(), dist.get_world_size()
    data_first = leg.config.get("use_data_before_expert_parallelism")
    return (rank * ep_size // world if data_first else rank % ep_size) * (EXPERTS // ep_size)


def make_optimizer(leg, model):
    if leg.optimizer is None:
        return None, None
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() <= 1]
    groups = [{"params": matrices, "name": "matrices", "weight_decay": 0.1}]
    groups += [{"params": vectors, "name": "vectors", "weight_decay": 0.0, "lr": 0.02}]
    if leg.split:
        groups = split_params_into_different_moe_groups_for_optimizer(groups)
        groups[2:] = sorted(groups[2:], key=lambda group: group["name"], reverse=leg.reverse)
    # A large eps, so that Adam does not magnify rounding noise.
    settings = {"momentum": 0.9} if leg.optimizer == "SGD" else {"eps": 1e-3}
    optimizer = getattr(torch.optim, leg.optimizer)(groups, lr=0.01, **settings)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1.0) ** 0.5)
    decay = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4, 7], 0.7)
    return optimizer, torch.optim.lr_scheduler.ChainedScheduler([warm_up, decay])


def adam_kernel(_chunk, _flag, tensors, rate, beta1, beta2, eps, step, _decoupled, _corrected, decay):
    """Stands in for FusedAdam's, which takes a minute to compile."""
    for gradient, weight, mean, square in zip(*tensors, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weight.data.sub_(rate * (update + decay * weight.data))


def weights(engine, leg):
    """This rank's, with each expert under its global number."""
    found = {}
    with deepspeed.zero.GatheredParameters(engine.module.parameters()):
        state = {key: value.clone() for key, value in engine.module.state_dict().items()}
    for key, value in state.items():
        layer, mark, rest = key.partition(".deepspeed_moe.experts.deepspeed_experts.")
        if mark and leg.stock:
            number, _, name = rest.partition(".")
            first = first_expert(leg, engine.module.get_submodule(layer).ep_size)
            found[f"{layer}{mark}{first + int(number)}.{name}"] = value.clone()
        elif key.endswith(("experts.w1", "experts.w2", "experts.w3")):
            first = first_expert(leg, EXPERTS // len(value))
            found |= {f"{key}.{number}": row.clone() for number, row in enumerate(value, first)}
        else:
            found[key] = value.clone()
    return found


def build(leg):
    torch.manual_seed(0)
    model = mixtral() if leg.mixtral else Model(leg)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith(tuple(leg.frozen)))
    optimizer, scheduler = make_optimizer(leg, model)
    if leg.stock:
        initialize = deepspeed.initialize
        # It keeps them by `ep_size` alone.
        for kept in ("_EXPERT_PARALLEL_GROUP", "_EXPERT_DATA_PARALLEL_GROUP"):
            getattr(stock_groups, kept).clear()
    else:
        from moe.integrations.deepspeed import initialize
    if leg.large and not leg.stock:
        from moe.integrations.deepspeed import to_stock

        to_stock.MOST_BYTES_IN_MEMORY = 0
    return initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=leg.config)[0]


def take_step(engine, leg):
    """Returns the mean loss."""
    step = engine.global_steps
    ids = torch.randint(VOCABULARY, (BATCH, 7), generator=torch.Generator().manual_seed(step))

    def loss_fn(module, part):
        loss = F.cross_entropy(module(part[:, :-1]).logits.flatten(0, 1).float(), part[:, 1:].flatten())
        if step in leg.overflows:
            loss.register_hook(lambda gradient: gradient * 1e9)
        return loss

    if not leg.stock and not leg.weights_file:
        return float(engine.train_batch(ids, loss_fn))
    loss = loss_fn(engine, ids.chunk(dist.get_world_size())[dist.get_rank()])
    # Stock's wrappers for ZeRO-0 divide by the loss scale, but its `backward` does not multiply by it.
    unscaled = leg.stock and engine.fp16_enabled() and not engine.zero_optimization()
    engine.backward(loss * loss_scale(engine.optimizer) if unscaled else loss)
    if leg.weights_file and step == leg.steps - 1:
        assert engine.save_16bit_model(**leg.weights_file)
    engine.step()
    dist.all_reduce(total := loss.detach().clone())
    return float(total) / dist.get_world_size()


def loss_scale(optimizer):
    """Stock's wrappers differ in where they keep it."""
    return (getattr(optimizer, "loss_scale_config", None) or optimizer.loss_scaler).cur_scale


def die_after_a_file():
    write = torch.save

    def write_and_die(*arguments):
        write(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    torch.save = write_and_die


def refusal(engine, arguments):
    try:
        engine.load_checkpoint(**arguments)
    except InputError as error:
        return str(error)
    raise AssertionError(f"{arguments} was loaded")


def run(leg):
    engine = build(leg)
    client = engine.load_checkpoint(**leg.load)[1] if leg.load else {}
    result = {"losses": {}, "rates": {}, "scales": {}, "note": client.get("note"), "first": weights(engine, leg)}
    result["refusals"] = [refusal(engine, arguments) for arguments in leg.refused]
    if leg.dies_writing == dist.get_rank():
        die_after_a_file()
    while True:
        step = engine.global_steps
        if str(step) in leg.saves:
            engine.save_checkpoint(**leg.saves[str(step)], client_state={"note": (step, {1: "a"})})
        if step >= leg.steps:
            break
        if leg.thaw is not None and step >= leg.thaw:
            engine.module.requires_grad_(True)
        result["rates"][step] = sorted({group["lr"] for group in engine.optimizer.param_groups})
        if engine.fp16_enabled():
            result["scales"][step] = loss_scale(engine.optimizer)
        result["losses"][step] = take_step(engine, leg)
    result["last"] = weights(engine, leg)
    result["counters"] = (engine.global_steps, engine.global_samples, engine.skipped_steps)
    try:
        result["state_dict"] = dict(engine.module_state_dict(exclude_frozen_parameters=True))
        result["state_dict"] |= engine.module_state_dict(prefix="module.")
    except InputError as error:
        result["state_dict"] = str(error)
    torch.save(result, Path(leg.results) / f"{os.environ['RANK']}.pt")
    dist.barrier()


def main(legs):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    if legs[0].stock:
        get_accelerator().is_fp16_supported = lambda: True
    if not os.environ.get("COMPILE_FUSED_ADAM"):
        fused_adam.FusedAdamBuilder.load = lambda _: SimpleNamespace(multi_tensor_adam=adam_kernel)
    for leg in legs:
        run(leg)


if __name__ == "__main__":
    main([SimpleNamespace(**DEFAULTS | leg) for leg in json.loads(sys.argv[1])])
