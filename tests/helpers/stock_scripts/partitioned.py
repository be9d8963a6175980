"""What scripts do with a model under ZeRO-3, one habit in each step. It notes all that it reads in `seen`."""

import json
import sys

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed import utils
from deepspeed.runtime.zero import GatheredParameters
from switch import initialize, seen
from torch import nn

options = json.loads(sys.argv[1])
passes, dtype = options["passes"], getattr(torch, options.get("dtype", "float32"))
config = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": passes,
    "gradient_clipping": 0.5,
    "bf16": {"enabled": dtype == torch.bfloat16},
    "fp16": {"enabled": dtype == torch.half, "initial_scale_power": 8},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 10_000,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
deepspeed.init_distributed()
rank = torch.distributed.get_rank()
torch.manual_seed(rank)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 256), nn.Linear(256, 16)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).tanh())


class Model(nn.Module):
    """It uses the embedding and a layer's bias outside their modules, and one layer twice."""

    def __init__(self):
        super().__init__()
        self.embed, self.frozen = nn.Embedding(11, 16), nn.Linear(16, 16).requires_grad_(False)
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.head = nn.Linear(16, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.full((16,), 0.25))
        deepspeed.zero.register_external_parameter(self, self.embed.weight)
        deepspeed.zero.register_external_parameter(self, self.layers[0].down.bias)

    def forward(self, ids):
        hidden = self.frozen(self.embed(ids)) + self.shift.to(dtype)
        for layer in (*self.layers, self.layers[1]):
            hidden = layer(hidden)
        hidden = hidden * self.layers[0].down.bias
        return (self.head(hidden) + F.linear(hidden.tanh(), self.embed.weight)).float()


with deepspeed.zero.Init(config_dict_or_path=config, enabled=options["init"]):
    model = Model()
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
engine, optimizer, _, _ = initialize(model=model, optimizer=torch.optim.AdamW(trained, 0.01, eps=1e-3), config=config)
random = torch.Generator().manual_seed(rank)
seen["read"] = read = {}
seen["sizes"] = [(p.ds_numel, list(p.ds_shape)) for p in model.parameters()]


def step(habit=lambda: None):
    for index in range(passes):
        ids = torch.randint(11, (8,), generator=random)
        engine.backward(F.cross_entropy(engine(ids), ids.square() % 11))
        if index == passes - 1:
            habit()
        engine.step()
    note_weights(f"after {habit.__name__} {engine.global_steps}")


def note(name, values):
    read[name] = [None if value is None else value.detach().float().clone() for value in values]


def note_weights(name):
    with GatheredParameters(model.parameters()):
        note(name, model.parameters())


def read_safely():
    note("grad", (parameter.grad for parameter in trained))
    note("safe gradient", map(utils.safe_get_full_grad, trained))
    note("safe weight", map(utils.safe_get_full_fp32_param, trained))
    note("safe moment", (utils.safe_get_full_optimizer_state(parameter, "exp_avg") for parameter in trained))


def write_safely():
    utils.safe_set_full_grad(model.embed.weight, utils.safe_get_full_grad(model.embed.weight) * -2)
    for parameter in trained:
        utils.safe_set_full_optimizer_state(parameter, torch.full(parameter.ds_shape, 0.01), "exp_avg_sq")


def look_inside_a_step():
    note_weights("inside a step")


note_weights("at the start")
step()
step(read_safely)
step(write_safely)
step(look_inside_a_step)
utils.safe_set_full_fp32_param(model.layers[2].up.weight, torch.full((256, 16), 0.01))
step()

# In 16 bits, stock's next step undoes a change to a trained weight.
changed = [model.frozen.weight, model.frozen.bias, *model.layers[1].up.parameters()][
    : 4 if dtype == torch.float32 else 2
]
with GatheredParameters(changed, modifier_rank=1), torch.no_grad():
    for parameter in changed if rank == 1 else ():
        parameter.mul_(0.5)
note_weights("after a write")
with GatheredParameters(model.embed.weight), torch.no_grad():
    model.embed.weight.zero_()
note_weights("after a write without modifier_rank")
engine.eval()
with torch.no_grad():
    note("evaluation", [engine(torch.arange(3 + rank))])
    note("a layer alone", [model.layers[2](torch.ones(2, 16, dtype=dtype))])
engine.train()
step()

assert engine.save_16bit_model("whole")
whole = engine._zero3_consolidated_16bit_state_dict()
assert (whole is None) == (rank > 0)
if rank == 0:
    for name, state in {"saved": torch.load("whole/pytorch_model.bin"), "consolidated": whole}.items():
        note(f"{name} {sorted(state)}", (state[key] for key in sorted(state)))
assert not any(value.numel() for value in model.state_dict().values() if value.dim() > 1)
