"""Muon and torch's optimizers in one process: their results, and what is refused."""

import copy
from functools import partial

import pytest
import torch
from harness import configure, distance
from muon_reference import in_own_precision
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler

from moe import Architecture, LanguageModel
from moe.training.memory import least_state_bytes
from moe.training.preview import preview
from nonuniform import AdamW, Batching, Init, InputError, Job, Muon, Shard
from nonuniform.metrics.events import read_events


@pytest.fixture
def start():
    jobs = []

    def make(model, optimizer, settings=None, **more):
        jobs.append(Job(model, optimizer, Batching(1, 1), settings, **more))
        return jobs[-1]

    yield make
    for job in jobs:
        job.close()


def run(job, until, loss, after=lambda step: None):
    for step in job.steps(until):
        with step:
            for _ in step.micro_batches():
                step.backward(loss(step.number), 1)
        after(step)


def noise(like, number):
    return torch.randn(like.shape, dtype=like.dtype, generator=torch.Generator().manual_seed(number))


MATRICES = {
    ("rows", 1): lambda values: [values.flatten(0, 1)],
    ("columns", 1): lambda values: [values.flatten(0, 1).T],
    ("unit", 1): list,
    ("unit", 2): lambda values: [half for unit in values for half in unit.chunk(2)],
    ("rows", 2): lambda values: [half.flatten(0, 1) for half in values.chunk(2, dim=1)],
}


@pytest.mark.parametrize(("matrix", "fused"), MATRICES)
@pytest.mark.parametrize(
    ("dtype", "ns_dtype", "tolerance", "options"),
    [
        (torch.float32, torch.bfloat16, torch.finfo(torch.bfloat16).eps, {"adjust_lr_fn": "original"}),
        (torch.float32, None, 1e-5, {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}),
        (torch.float64, None, 1e-12, {"adjust_lr_fn": "original", "nesterov": False, "momentum": 0.5}),
    ],
)
def test_muon_is_torchs(start, matrix, fused, dtype, ns_dtype, tolerance, options):
    shard = Shard(5)
    shard.add("weight", (8, 12), dtype, Init(0.1), matrix=matrix, fused=fused)
    job = start(shard, Muon(0.02, clip=None, ns_dtype=ns_dtype, **options))
    first, cut = shard["weight"].detach().clone(), MATRICES[matrix, fused]
    run(job, 3, lambda number: (shard["weight"] * noise(first, number)).sum())

    theirs = [each.clone(memory_format=torch.contiguous_format) for each in cut(first)]
    optimizer = torch.optim.Muon(theirs, 0.02, **options)
    for number in (1, 2, 3):
        for weight, gradient in zip(theirs, cut(noise(first, number)), strict=True):
            weight.grad = gradient.contiguous()
        (optimizer.step if ns_dtype else in_own_precision()(optimizer.step))()
    for ours, right, before in zip(cut(shard["weight"].detach()), theirs, cut(first), strict=True):
        assert distance(ours - before, right - before) <= tolerance


def test_muon_refuses_to_guess(start):
    shard, linear = Shard(2), nn.Linear(3, 3)
    shard.add("up", (3,), torch.float32, Init())
    with pytest.raises(InputError, match=r"whether up is a hidden matrix.*Shard\.add"):
        start(shard, Muon())
    with pytest.raises(InputError, match=r"whether weight is a hidden matrix.*matrices="):
        start(linear, Muon())
    with pytest.raises(InputError, match="has bias"):
        start(linear, Muon(matrices=linear.parameters()))
    with pytest.raises(InputError, match="first argument"):
        Muon(linear.parameters())
    with pytest.raises(InputError, match="cannot have matrix='unit'"):
        shard.add("down", (3,), torch.float32, Init(), matrix="unit")
    with pytest.raises(InputError, match="fused is 2"):
        shard.add("down", (3, 4), torch.float32, Init(), matrix="unit", fused=2)


def test_the_config_refuses_muons_keys_for_adamw_and_plans_its_memory(tmp_path):
    with pytest.raises(InputError, match=r"train\.muon_lr is set"):
        configure(tmp_path, "train.muon_lr=0.1")
    adamw, muon = (
        configure(tmp_path, "train.dtype=bfloat16", "parallel={dp: 1, tp: 1}", f"train.optimizer={name}").config
        for name in ("adamw", "muon")
    )
    hidden = 2 * 2 * (4 + 2) * 4 * 16 + 3 * 10 * 16 + 7 * 3 * 6 * 16
    saved = preview(adamw, 1, [], None).memory[0] - (planned := preview(muon, 1, [], None).memory[0])
    assert saved == hidden * (4 - 2)  # No second moment, but a direction in bfloat16.
    assert least_state_bytes(muon) <= planned


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.units = nn.Linear(3, 4).double(), Shard(5)
        self.units.add("up", (4,), torch.float64, Init(1.0))
        self.units.add("scale", (1,), torch.float64, Init(mean=1.0), decay=False)

    def forward(self, number, up=None, scale=None):
        up, scale = (self.units["up"], self.units["scale"]) if up is None else (up, scale)
        return (scale * (up @ self.linear(noise(torch.empty(6, 3).double(), number)).T).tanh()).square().sum()


def groups(named):
    """The bias is in none."""
    return [{"params": [named["linear.weight"], named["units.scale"]]}, {"params": [named["units.up"]], "lr": 0.03}]


class CorrectedMomentum(torch.optim.Optimizer):
    """It counts its steps under `key` in each group, as Apex's FusedAdam does, or else in an attribute."""

    def __init__(self, parameters, lr=0.1, key="step"):
        super().__init__(parameters, {"lr": lr})
        self.key, self.steps = key, 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            if self.key:
                group[self.key] = group.get(self.key, 0) + 1
            correction = 1 - 0.9 ** group.get(self.key, self.steps)
            for parameter in group["params"]:
                mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
                parameter.sub_(mean.lerp_(parameter.grad, 0.1), alpha=group["lr"] / correction)


@pytest.mark.parametrize(
    "kind",
    [
        partial(torch.optim.AdamW, weight_decay=0.3),
        partial(torch.optim.AdamW, fused=True),
        partial(torch.optim.Adam, amsgrad=True, foreach=True),
        partial(torch.optim.SGD, momentum=0.9, nesterov=True),
        torch.optim.SGD,
        partial(torch.optim.RMSprop, momentum=0.5, centered=True),
        partial(torch.optim.Adagrad, lr_decay=0.1),
        torch.optim.Adadelta,
        torch.optim.Adamax,
        torch.optim.RAdam,
        CorrectedMomentum,
    ],
)
def test_a_torch_optimizer_equals_a_plain_loop(start, kind):
    model, plain = Mixed(), Mixed()
    optimizer = kind(groups(dict(model.named_parameters())), lr=0.01)
    job = start(model, optimizer, clip=0.7)
    units = {name: nn.Parameter(model.units[name].detach().clone()) for name in ("up", "scale")}
    run(job, 7, model)

    named = dict(plain.named_parameters()) | {f"units.{name}": values for name, values in units.items()}
    theirs = kind(groups(named), lr=0.01)
    for number in range(1, 8):
        for parameter in named.values():
            parameter.grad = None
        plain(number, **units).backward()
        nn.utils.clip_grad_norm_(named.values(), 0.7)
        theirs.step()
    assert all(distance(model.units[name].detach(), units[name].detach()) < 1e-12 for name in units)
    assert distance(model.linear.weight.detach(), plain.linear.weight.detach()) < 1e-12
    assert torch.equal(model.linear.bias, Mixed().linear.bias)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (torch.optim.Adafactor, "Adafactor is not supported"),
        (torch.optim.LBFGS, "LBFGS is not supported"),
        (torch.optim.NAdam, "NAdam is not supported"),
        (partial(CorrectedMomentum, key="k"), "CorrectedMomentum is not supported"),
        (partial(CorrectedMomentum, key=None), "CorrectedMomentum is not supported"),
        (partial(torch.optim.SGD, momentum=0.9, dampening=0.5), "SGD is not supported as it is set up"),
        (torch.optim.Muon, r"Muon is not supported.*use nonuniform\.Muon"),
    ],
)
def test_other_torch_optimizers_are_refused_by_name(start, kind, message):
    with pytest.raises(InputError, match=message):
        start(model := nn.Linear(3, 3, bias=False), kind(model.parameters()))


def test_parameters_reaches_every_weight_and_freezes_it(start):
    model = LanguageModel(Architecture(hidden_size=16, num_hidden_layers=2, mlp_only_layers=[0], num_experts=3))
    named, keys = dict(model.named_parameters()), set(model.state_dict())
    frozen = [name for name in named if name.endswith(("query", "gate_up", "columns.down", "head.rows.weight"))]
    for name in frozen:
        named[name].requires_grad_(False)
    assert len(frozen) == 5 and not keys & set(frozen)
    copy.deepcopy(model).load_state_dict(model.state_dict())

    job = start(model, torch.optim.AdamW(model.parameters()))
    tensors = {tensor.name: tensor for _, tensor in job.state.tensors() if not tensor.is_buffer}
    before = {name: tensor.parameter.detach().clone() for name, tensor in tensors.items()}
    for step in job.steps(1):
        with step:
            for batch in step.micro_batches():
                step.backward(model(torch.arange(9)[None], batch).sum(), 8)
    assert tensors.keys() == named.keys() and set(model.state_dict()) == keys
    assert {name for name, tensor in tensors.items() if torch.equal(tensor.parameter, before[name])} == set(frozen)


def scheduled(start, output=None, kind=torch.optim.SGD, lr=0.1):
    optimizer = kind((model := Mixed()).parameters(), lr=lr)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    job = start(model, optimizer, output and {"output": output, "checkpoint": {"every": 1}}, schedulers=[scheduler])
    return job, model, optimizer, scheduler


def test_an_attempt_that_does_not_commit_leaves_the_schedulers_as_they_were(start, tmp_path):
    job, model, _, scheduler = scheduled(start, tmp_path)
    spoiled = iter([1, float("nan"), 1, 1])
    run(job, 3, lambda number: model(number) * next(spoiled), lambda _: scheduler.step())
    job.close()
    assert next(spoiled, None) is None
    assert [event["lr"] for event in read_events(tmp_path, "step")] == [0.1, 0.05, 0.025]


def test_a_load_takes_the_schedulers_back(start, tmp_path):
    job, model, optimizer, scheduler = scheduled(start)
    run(job, 3, model, lambda step: (scheduler.step(), step.number == 1 and job.save(tmp_path / "one")))
    job.load(tmp_path / "one")
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (1, 0.05)


def test_a_resume_names_another_optimizer_and_warns_of_new_settings(start, tmp_path):
    job, model, _, scheduler = scheduled(start, tmp_path, torch.optim.Adam)
    run(job, 2, model, lambda _: scheduler.step())
    with pytest.raises(InputError, match=r"has used Adam with ExponentialLR .*, not AdamW with"):
        scheduled(start, tmp_path, torch.optim.AdamW)
    (model := Mixed()).units.tensors["up"].matrix = "none"
    start(model, Muon(matrices=[model.linear.weight]), {"output": tmp_path}).close()
    warning = list(read_events(tmp_path, "warning"))[-1]["message"]
    assert "another optimizer: linear.weight has exp_avg, exp_avg_sq there and moment" in warning
    job, _, optimizer, _ = scheduled(start, tmp_path, torch.optim.Adam, lr=0.3)
    job.close()
    assert optimizer.param_groups[0]["lr"] == 0.025
    assert "keeps its saved ones" in list(read_events(tmp_path, "warning"))[-1]["message"]


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda job, optimizer, scheduler, folder: optimizer.step(), r"optimizer\.step\(\) is not supported"),
        (lambda job, optimizer, scheduler, folder: optimizer.state_dict(), "use job.save"),
        (lambda job, optimizer, *_: clip_grad_norm_(optimizer.param_groups[0]["params"], 1), r"Job\(clip="),
        (lambda job, optimizer, scheduler, folder: (job.save(folder), scheduler.step()), "before job.save"),
        (lambda job, optimizer, *_: optimizer.param_groups[0]["params"][0].requires_grad_(False), "requires_grad"),
        (lambda job, optimizer, *_: optimizer.param_groups[0].update(momentum=0.9), "another moment"),
    ],
)
def test_what_the_job_could_not_follow_is_refused(start, tmp_path, after, message):
    job, model, optimizer, scheduler = scheduled(start)
    with pytest.raises(InputError, match=message):
        run(job, 2, model, lambda _: after(job, optimizer, scheduler, tmp_path / "saved"))


def test_a_scheduler_that_the_job_does_not_know_is_refused_and_the_optimizer_is_given_back(start):
    optimizer = torch.optim.SGD((model := Mixed()).parameters())
    scheduler = lr_scheduler.StepLR(optimizer, 1)
    job = start(model, optimizer)
    with pytest.raises(InputError, match=r"pass Job\(schedulers="):
        run(job, 1, model)
    job.close()
    optimizer.step()
    assert clip_grad_norm_(model.parameters(), 1) == 0
    for more in ({"clip": 1.0}, {"schedulers": [scheduler]}):
        with pytest.raises(InputError, match="for a torch optimizer"):
            start(Mixed(), AdamW(), **more)


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("muon", [False, True])
def test_the_update_does_not_depend_on_torchs_default_type(start, muon, default):
    first = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    second, rows = copy.deepcopy(first), torch.randn(3, 4)
    for model, dtype in ((first, torch.float32), (second, default)):
        torch.set_default_dtype(dtype)
        try:
            job = start(model, Muon(matrices=[model[1].weight]) if muon else AdamW(earlier_steps=301))
            for step in job.steps(2):
                with step:
                    for _ in step.micro_batches():
                        step.backward(model(rows).square().sum(), 3)
            job.close()
        finally:
            torch.set_default_dtype(torch.float32)
    assert all(map(torch.equal, first.parameters(), second.parameters()))
