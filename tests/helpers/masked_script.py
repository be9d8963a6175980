"""A step API loop with a masked loss."""

import json

import torch

from moe.data import Samples
from moe.training.config import Config
from moe.training.optimizer import configured_optimizer
from moe.training.prepare import prepare
from moe.training.recipe import native
from nonuniform import Batching, Job
from nonuniform.config.loader import load_config


def loop(arguments):
    words, kind, until = json.loads(arguments)
    given = load_config(Config, None, words)
    setup = prepare(given.model_copy(update={"output": given.output / "unused"}))  # It refuses a script's checkpoints.
    config = given
    samples = Samples(setup.tokens, 10, True, 0)
    model, initial = native(setup)
    job = Job(model, configured_optimizer(config.train), Batching(7, 2), config, initial=initial)
    attempts = []
    for step in job.steps(until):
        attempts.append(step.number)
        with step:
            if kind == "scaled":
                step.gradient_scale = 64.0
            if kind in ("expected", "mistaken"):
                count = mask(kind, torch.from_numpy(samples.batch(step.samples))).sum()
                step.expect(count + job.rank * (kind == "mistaken"), 70)
            for batch in step.micro_batches():
                ids = torch.from_numpy(samples.batch(batch.samples))
                kept = mask(kind, ids).flatten()[batch.tokens(10).mine]
                step.backward(model(ids, batch)[kept].sum(), kept.sum())
    if job.rank == 0:
        (config.output / "attempts.json").write_text(json.dumps(attempts))


def mask(kind, ids):
    if kind == "none":
        return ids[:, 1:] >= 0
    return (torch.arange(10) == 3).expand(len(ids), 10) if kind in ("fixed", "scaled") else ids[:, 1:] % 4 == 0
