"""torch's optimizers, groups and schedulers in real jobs, against a plain torch loop."""

import time

import pytest
import torch
from harness import distance, fault, of_kind, run_ranks, slow
from torch import nn
from torch.optim import lr_scheduler

from nonuniform import Batching, Init, Job, Shard
from nonuniform.checkpoint.files import CheckpointReader
from nonuniform.checkpoint.format import newest_checkpoint

pytestmark = pytest.mark.timeout(180)
BATCH, CLIP, UNITS = 6, 0.5, 23
KINDS = {
    "AdamW": {"weight_decay": 0.2},
    "SGD": {"momentum": 0.9, "nesterov": True},
    "RMSprop": {"momentum": 0.5},
    "Adagrad": {"lr_decay": 0.1},
}


def drawn(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


FIRST = {
    "units.up": drawn(1, UNITS, 7),
    "units.down": drawn(2, UNITS, 1),
    "weight": drawn(3, 7, 5),
    "bias": drawn(4, 7),
}
DATA = drawn(0, 40 * BATCH, 6)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(FIRST["weight"].clone()), nn.Parameter(FIRST["bias"].clone())
        self.units = Shard(UNITS)
        self.units.add("up", (7,), torch.float64, Init())
        self.units.add("down", (1,), torch.float64, Init())

    def forward(self, batch):
        tokens = batch.tokens(1)
        rows = DATA[list(batch.samples)][tokens.mine]
        inner = (tokens.gather(rows[:, 1:] @ self.weight.T + self.bias) @ self.units["up"].T).tanh()
        return (tokens.reduce_scatter(inner @ self.units["down"]) - rows[:, :1]).square()

    def read(self, tensor, field, units):
        return FIRST[tensor.name].view(tensor.count, -1)[units] if field == "weight" else None


def optimizer_and_schedulers(kind, named):
    """The bias is in no group. Each rate follows from the one before, and one scheduler looks at the loss."""
    groups = [{"params": [named["weight"], named["units.down"]]}, {"params": [named["units.up"]], "lr": 0.03}]
    optimizer = getattr(torch.optim, kind)(groups, lr=0.01, **KINDS[kind])
    parts = [lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 2), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=1)
    return optimizer, [lr_scheduler.SequentialLR(optimizer, parts, [2]), plateau]


def train_with(argument):
    kind, until, settings, quirk = argument
    model = Model()
    optimizer, schedulers = optimizer_and_schedulers(kind, dict(model.named_parameters()))
    schedulers = schedulers[:1] if quirk == "raises" else schedulers
    job = Job(model, optimizer, Batching(BATCH, 2), settings, initial=model, clip=CLIP, schedulers=schedulers)
    for step in job.steps(until):
        with step:
            for batch in step.micro_batches():
                step.backward((losses := model(batch)).sum(), len(losses))
        if quirk == "raises" and step.number == 3:
            raise RuntimeError("a bug in the script")
        if quirk == "differs" and (job.rank, step.number) == (1, 3):
            optimizer.param_groups[1]["lr"] *= 1 + 1e-12
        if quirk == "slow":
            time.sleep(0.05)  # So that a new worker is in time.
        if step.committed:
            schedulers[0].step()
            for plateau in schedulers[1:]:
                plateau.step(step.loss)


def assert_as_plain_loop(kind, steps, events, output, plateau=True):
    weights = {name: nn.Parameter(values.clone()) for name, values in FIRST.items()}
    optimizer, schedulers = optimizer_and_schedulers(kind, weights)
    right = []
    for rows in DATA.split(BATCH)[:steps]:
        inner = ((rows[:, 1:] @ weights["weight"].T + weights["bias"]) @ weights["units.up"].T).tanh()
        loss = (inner @ weights["units.down"] - rows[:, :1]).square().mean()
        for weight, gradient in zip(weights.values(), torch.autograd.grad(loss, list(weights.values())), strict=True):
            weight.grad = gradient
        assert nn.utils.clip_grad_norm_(weights.values(), CLIP) > CLIP
        right.append((loss.item(), optimizer.param_groups[0]["lr"]))
        optimizer.step()
        schedulers[0].step()
        schedulers[1].step(loss.item() if plateau else -len(right))
    for event in of_kind(events, "step"):
        assert (event["loss"], event["lr"]) == pytest.approx(right[event["step"] - 1], rel=1e-9), event["step"]
    saved = CheckpointReader(*newest_checkpoint(output)[:2])
    for name, weight in weights.items():
        for field, values in {"weight": weight.detach(), **optimizer.state[weight]}.items():
            assert field == "step" or distance(saved.units(name, field), values) < 1e-9, (name, field)
    assert torch.equal(saved.units("bias")[0], FIRST["bias"])


@pytest.mark.parametrize("kind", ["AdamW", *slow("SGD", "RMSprop", "Adagrad")])
def test_a_kill_a_resume_and_a_rollback(fork_server, tmp_path, kind):
    shared = {"output": str(tmp_path), "checkpoint": {"every": 3}}
    audited = {"resilience": {"verify_every": 5}}  # An audit reports copies whose bits differ.
    first = {"parallel": {"dp": 2, "tp": 2}, "faults": [fault(3, 1, phase="backward")], **shared, **audited}
    _, before = run_ranks(fork_server, train_with, 4, (kind, 5, first, None))
    second = {"parallel": {"dp": 1, "tp": 3}, "faults": [fault(11, 0)], **shared}
    _, after = run_ranks(fork_server, train_with, 3, (kind, 13, second, "slow"))
    events = before + after
    assert [event["rank"] for event in of_kind(events, "failure")] == [1, 0] and not of_kind(events, "corruption")
    assert len(of_kind(after, "resume")) == 1 and of_kind(after, "rollback")[0]["step"] in (6, 9)
    assert_as_plain_loop(kind, 13, events, tmp_path)


def test_a_rank_that_rejoins_gets_the_rates(fork_server, tmp_path):
    faults = [fault(2, 0), fault(4, 0, "rejoin")]
    settings = {"parallel": {"dp": 3, "shard_optimizer": True}, "faults": faults, "output": str(tmp_path)}
    _, events = run_ranks(fork_server, train_with, 3, ("AdamW", 40, settings, "slow"))
    assert len(of_kind(events, "worker")) == 4 and of_kind(events, "layout")[-1]["tp"] == [[0], [1], [2]]
    assert_as_plain_loop("AdamW", 40, events, tmp_path)


def test_ranks_with_different_rates_end_the_job_before_the_update(fork_server):
    outcome, events = run_ranks(fork_server, train_with, 2, ("SGD", 5, {}, "differs"), status="refused")
    assert "different learning rates" in outcome.message and len(of_kind(events, "step")) == 3


def test_a_script_that_raises_before_it_has_stepped_its_scheduler(fork_server, tmp_path):
    settings = {"output": str(tmp_path)}
    _, before = run_ranks(fork_server, train_with, 2, ("SGD", 5, settings, "raises"), status="error")
    _, after = run_ranks(fork_server, train_with, 2, ("SGD", 5, settings, "raises"))
    assert of_kind(after, "resume")[0]["step"] == 3 and "step once" in of_kind(after, "warning")[0]["message"]
    assert_as_plain_loop("SGD", 5, before + after, tmp_path, plateau=False)
