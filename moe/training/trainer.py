"""One rank of `nonuniform train`. It uses the step API as any outside loop would."""

import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

from moe import describe_experts
from moe.data.mixture import MixedSamples, samples_of
from moe.data.read_ahead import ReadAhead
from moe.data.reader import TokenReader
from moe.training.config import Config
from moe.training.figures import work_fields
from moe.training.optimizer import optimizer_for
from moe.training.recipe import MissingStepZero, Recipe
from moe.training.setup import Setup
from nonuniform import Batching, Job, Step
from nonuniform.coordinator.client import Client
from nonuniform.coordinator.protocol import Warn
from nonuniform.copies import to_device


def train_rank(setup_json: str) -> None:
    setup = Setup.model_validate_json(setup_json)
    config, train, seq_len = setup.config, setup.config.train, setup.config.data.seq_len
    training = samples_of(setup.tokens, seq_len, config.data.shuffle, train.seed)
    samples = ReadAhead(training)
    held_out = samples_of(setup.validation or setup.tokens, seq_len, shuffle=False, seed=0)
    # Before the job is joined, so that a rank without the job's data harms no other.
    readers = (held_out.readers() if setup.validation else []) + training.readers()
    watched = {reader.path: reader for reader in readers}
    recipe: Recipe = pkgutil.resolve_name(setup.recipe)(setup)
    job = Job(
        recipe.model,
        optimizer_for(setup, recipe.model),
        Batching(
            train.global_batch,
            train.micro_batch,
            train.elastic_batch,
            config.validation.every,
            min(config.validation.samples, len(held_out)),
            train.nonfinite,
        ),
        config,
        initial=recipe.initial if setup.stage is None else MissingStepZero(),
        metadata={"setup": setup.model_dump(mode="json")},
        annotate=describe_experts,
    )
    for step in _profiled(job.steps(train.steps), config, job.rank):
        with step:
            if job.is_leader:
                with step.loading():
                    _warn_of_changes(watched)
            if step.training:
                step.fields |= work_fields(config, len(step.samples))
            if step.training and isinstance(training, MixedSamples):
                step.fields["source_tokens"] = training.tokens_by_source(step.samples)
            for batch in step.micro_batches():
                with step.loading():
                    ids = samples.batch(batch.samples, step.samples) if step.training else held_out.batch(batch.samples)
                _backward(step, recipe.model(to_device(ids, job.device), batch))


def _warn_of_changes(watched: dict[Path, TokenReader]) -> None:
    """Tell once of each token file that is no longer as it was opened, and stop watching it."""
    for name, reader in list(watched.items()):
        if (path := reader.disturbed()) is None:
            continue
        del watched[name]
        message = (
            f"the token file {path} has been written to, replaced or removed; the job goes on while its ranks can "
            "read the original tokens, but a new rank or a resume needs those at that path"
        )
        Client.current().send(Warn(message))


def _backward(step: Step, losses: torch.Tensor) -> None:
    """Apart from the loop, where a variable would keep an aborted pass's activations alive during the redo."""
    step.backward(losses.sum(), count=len(losses))


def _profiled(steps: Iterator[Step], config: Config, rank: int) -> Iterator[Step]:
    """Pass on `steps`, tracing those that `profile` asks for."""
    first, tracing = config.profile.first_step, False
    wanted = range(first, first + config.profile.steps) if first and rank in config.profile.ranks else ()
    with ExitStack() as trace:
        for step in steps:
            if step.number in wanted and not tracing:
                tracing, path = True, config.output / "traces" / f"rank-{rank}.json"
                path.parent.mkdir(exist_ok=True)
                profiler = torch.profiler.profile()
                trace.callback(profiler.export_chrome_trace, str(path))
                trace.enter_context(profiler)
            yield step
            if step.committed and step.number + 1 not in wanted:
                trace.close()
