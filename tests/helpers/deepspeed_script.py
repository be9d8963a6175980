"""A DeepSpeed user's script. The same one runs on stock DeepSpeed and on the plug-in, as its JSON argument says."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe.integrations import deepspeed as plugin

WIDTH, VOCABULARY, LENGTH = 16, 23, 6
EXACT_GATE = {"k": 2, "drop_tokens": False, "top2_2nd_expert_sampling": False}
DEFAULTS = {
    "stock": False,
    "experts": 8,
    "expert_buffers": True,  # Experts that have one are never cut into pieces.
    "ep_size": 2,
    "gates": [EXACT_GATE, {"k": 1, "drop_tokens": False, "use_rts": False}],
    "dense_layers": 0,
    "zero_init": False,
    "family": None,
    "balance": 0.0,
    "seeds": False,  # Another on each rank.
    "recompute": False,
    "masked": False,
    "optimizer": "AdamW",
    "loop": "exact",
    "steps": 6,
    "omit": [],  # The steps whose batches the reference passes over.
    "save": None,
    "load": None,
    "evaluate": False,
    "collectives": False,
    "await_rejoin": None,
}


class Expert(nn.Module):
    def __init__(self, has_buffer):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH, bias=False)
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("shift", torch.zeros(WIDTH), persistent=has_buffer)

    def forward(self, hidden):
        flat = hidden.reshape(hidden.shape[:-1].numel(), -1)  # Fails if it is empty.
        return (self.down(F.gelu(self.up(flat))) * self.gain + self.shift.to(hidden.dtype)).view_as(hidden), None


class DenseLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256), nn.Linear(256, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(F.gelu(self.up(self.norm(hidden))))


class Model(nn.Module):
    def __init__(self, options, rank):
        super().__init__()
        layer = plugin.MoE if options.experts % options.ep_size else MoE
        self.options, self.embed = options, nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            layer(WIDTH, Expert(options.expert_buffers), options.experts, options.ep_size, **g) for g in options.gates
        )
        self.layers = nn.ModuleList(DenseLayer() for _ in range(options.dense_layers))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight
        with torch.no_grad():
            with deepspeed.zero.GatheredParameters(self.embed.weight, modifier_rank=0):
                self.embed.weight.mul_(0.3)
            for index, block in enumerate(self.blocks):
                # The copies would be identical, which would hide a mix-up.
                built = block.deepspeed_moe.experts.deepspeed_experts
                for number, expert in enumerate(built, rank * len(built) % options.experts):
                    random = torch.Generator().manual_seed(1000 * options.seeds * rank + 100 * index + number)
                    expert.shift.fill_(0.01 * number * options.expert_buffers)
                    for tensor in expert.parameters():
                        tensor.add_(0.1 * torch.randn(tensor.shape, generator=random))

    def forward(self, ids):
        hidden, balance = self.embed(ids), 0
        for layer in self.layers:
            if self.options.recompute:
                hidden = checkpoint(layer, hidden, use_reentrant=self.options.recompute == "reentrant")
            else:
                hidden = layer(hidden)
        for block in self.blocks:
            if self.options.recompute:
                output, auxiliary, _ = checkpoint(block, hidden, use_reentrant=False)
            else:
                output, auxiliary, _ = block(hidden)
            hidden, balance = hidden + output, balance + auxiliary
        return SimpleNamespace(logits=self.head(self.norm(hidden)), balance=balance)


def pretrained(options):
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.2}
    if options.family == "mixtral":
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_local_experts=options.experts))
    config = transformers.Qwen3MoeConfig(**sizes, num_experts=options.experts, moe_intermediate_size=8, head_dim=8)
    return transformers.Qwen3MoeForCausalLM(config)


def samples(count, seed, masked=False):
    random = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (count, LENGTH + 1), generator=random)
    hidden = (torch.rand(count, LENGTH, generator=random) < 0.4) & masked
    return {"ids": ids[:, :-1], "labels": ids[:, 1:].masked_fill(hidden, -100)}


def make_optimizer(options, model):
    if options.optimizer is None:
        return None, None
    dimensions = {p: len(getattr(p, "ds_shape", p.shape)) for p in model.parameters()}
    vectors, matrices = ([p for p in dimensions if (dimensions[p] > 1) == wanted] for wanted in (False, True))
    groups = [{"params": matrices, "name": "matrices", "weight_decay": 0.1}]
    groups += [{"params": vectors, "name": "vectors", "weight_decay": 0.0, "lr": 0.02}]
    # A large eps, so that Adam shows a wrongly scaled gradient rather than rounding noise.
    settings = {"momentum": 0.9} if options.optimizer == "SGD" else {"eps": 1e-3}
    groups = split_params_into_different_moe_groups_for_optimizer(groups)
    optimizer = getattr(torch.optim, options.optimizer)(groups, lr=0.01, **settings)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1.0) ** 0.5)
    return optimizer, torch.optim.lr_scheduler.ChainedScheduler(
        [warm_up, torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7], 0.5)]
    )


def weights(engine, stock):
    """This rank's, with the experts under their global numbers."""
    found, rank = {}, dist.get_rank()

    def first_of(key):
        if not stock:
            return 0
        layer = next(m for path, m in engine.module.named_modules() if key.startswith(path) and "ep_size" in vars(m))
        return rank % layer.ep_size * layer.num_local_experts

    with deepspeed.zero.GatheredParameters(engine.module.parameters()):
        state = {key: value.clone() for key, value in engine.module.state_dict().items()}
    for key, value in state.items():
        layer, mark, rest = key.partition("deepspeed_experts.")
        if mark:
            number, _, name = rest.partition(".")
            found[f"{layer}{mark}{first_of(key) + int(number)}.{name}"] = value.clone()
        elif key.endswith(("experts.w1", "experts.w2", "experts.w3")):
            found |= {f"{key}.{number}": row.clone() for number, row in enumerate(value, first_of(key))}
        else:
            found[key] = value.clone()
    return found


def wait_until_a_newcomer_is_ready(folder):
    """So that a test need not count on it starting within some number of steps."""
    while not (folder / "newcomer").exists():
        time.sleep(0.02)
    time.sleep(0.3)


def main(options):
    folder = Path(options.folder)
    deepspeed.init_distributed()
    rank, world = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    torch.manual_seed(rank * options.seeds)
    with deepspeed.zero.Init(dtype=torch.float32) if options.zero_init else contextlib.nullcontext():
        model = pretrained(options) if options.family else Model(options, rank)
    optimizer, scheduler = make_optimizer(options, model)
    data = samples(options.config["train_batch_size"] * 4 - 4, seed=99)
    dataset = [{"number": i} | {key: rows[i] for key, rows in data.items()} for i in range(len(data["ids"]))]
    if (folder / f"started-{rank}").exists():
        (folder / "newcomer").touch()
    (folder / f"started-{rank}").touch()
    engine, returned, loader, scheduler = (deepspeed if options.stock else plugin).initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=scheduler,
        training_data=dataset if options.loop == "loader" else None,
        config=options.config,
    )
    assert isinstance(engine, deepspeed.DeepSpeedEngine) and engine.module is model
    assert options.stock or optimizer in (None, returned)
    result = {"losses": {}, "lr": {}, "samples": {}, "evaluated": {}, "summed": {}, "skipped": []}
    if options.load:
        result["client"] = engine.load_checkpoint(**options.load)[1].get("note")
    dist.barrier()

    def loss_fn(module, part):
        output = module(part["ids"])
        total = F.cross_entropy(output.logits.flatten(0, 1).float(), part["labels"].flatten(), reduction="sum")
        count = (part["labels"] >= 0).sum()
        if options.masked:
            return total, count
        return total / count + (options.balance * output.balance if options.balance else 0)

    def usual_pass(part, scale=1.0):
        loss = loss_fn(engine, part)
        loss = loss[0] * scale if options.masked else loss
        engine.backward(loss)
        if options.collectives:
            dist.all_reduce(torch.ones(1))
        engine.step()
        return loss.item()

    def epochs():
        for epoch in range(100):
            loader.data_sampler.set_epoch(epoch)
            yield from loader

    parts, passes = epochs(), engine.gradient_accumulation_steps()
    result["first_step"] = engine.global_steps
    while (step := engine.global_steps) < options.steps:
        if step == options.await_rejoin:
            wait_until_a_newcomer_is_ready(folder)
        batch = samples(options.config["train_batch_size"], step, options.masked)
        result["lr"][step] = returned.param_groups[0]["lr"]
        if step in options.omit:
            for _ in range(passes if options.loop == "loader" else 0):
                next(parts)
            engine.global_steps += 1
            continue
        if options.loop == "loader":
            taken = [(part := next(parts), usual_pass(part)) for _ in range(passes)]
            result["samples"][step] = [number for part, _ in taken for number in part["number"].tolist()]
            loss = sum(loss for _, loss in taken) / passes
        elif options.loop == "usual" or options.stock:
            mine = [{k: v.chunk(world * passes)[rank * passes + i] for k, v in batch.items()} for i in range(passes)]
            scale = world * passes / (batch["labels"] >= 0).sum()
            loss = sum(usual_pass(part, scale) for part in mine) / passes
        else:
            loss = float(engine.train_batch(batch, loss_fn))
        if options.loop != "exact" or options.stock:
            dist.all_reduce(mean := torch.tensor([loss, 1.0]))
            loss = float(mean[0] / mean[1])
        if engine.was_step_applied():
            result["losses"][step] = loss
        else:
            result["skipped"].append(step)
        if options.collectives:
            dist.all_gather_object(ranks := [None] * world, rank)
            result["summed"][step] = ranks
        if options.evaluate:
            with torch.inference_mode():
                result["evaluated"][engine.global_steps] = float(loss_fn(model.eval(), samples(3, seed=77)))
            model.train()
        if options.save and engine.global_steps == options.save["step"]:
            engine.save_checkpoint(options.save["folder"], client_state={"note": (engine.global_steps, {1: "a"})})
    result |= {"weights": weights(engine, options.stock), "skipped_steps": engine.skipped_steps}
    result["listed"] = {id(p) for g in returned.param_groups for p in g["params"]} >= set(map(id, model.parameters()))
    result["cut"] = [] if options.stock else [tensor.name for tensor in engine.job.state.fetcher.weights]
    result["scale"] = getattr(returned, "loss_scale", None)
    result["last_lr"] = returned.param_groups[0]["lr"]
    result["scheduler_lr"] = scheduler and scheduler.get_last_lr()[0]
    torch.save(result, folder / f"result-{os.environ['RANK']}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(SimpleNamespace(**DEFAULTS | json.loads(sys.argv[1])))
