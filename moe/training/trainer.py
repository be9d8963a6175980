"""One rank of `nonuniform train`. It uses the step API as any outside loop would."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe import describe_experts
from moe.data.mixture import MixedSamples, samples_of
from moe.data.read_ahead import ReadAhead
from moe.data.reader import TokenReader
from moe.data.samples import Batch
from moe.models.decoder import LanguageModel
from moe.training.config import Config
from moe.training.figures import work_fields
from moe.training.optimizer import configured_optimizer
from moe.training.recipe import MissingStepZero, Recipe
from moe.training.setup import Setup
from nonuniform import Batching, Job, Lending, Pipeline, Step
from nonuniform.comm.tokens import MicroBatch
from nonuniform.coordinator.client import Client
from nonuniform.coordinator.protocol import Warn
from nonuniform.copies import to_device
from nonuniform.errors import InputError
from nonuniform.runtime.pipeline import Loss


def train_rank(setup_json: str) -> None:
    setup = Setup.model_validate_json(setup_json)
    config, train, seq_len = setup.config, setup.config.train, setup.config.data.seq_len
    training = samples_of(setup.tokens, seq_len, config.data.shuffle, train.seed)
    samples = ReadAhead(training.read)
    totals = ReadAhead(training.totals)
    held_out = samples_of(setup.validation or setup.tokens, seq_len, shuffle=False, seed=0)
    # Before the job is joined, so that a rank without the job's data harms no other.
    readers = (held_out.readers() if setup.validation else []) + training.readers()
    watched = {reader.path: reader for reader in readers}
    recipe: Recipe = pkgutil.resolve_name(setup.recipe)(setup)
    if config.data.packing == "documents":
        _check_takes_documents(recipe.model, setup.recipe)
    pipeline = _pipeline_of(recipe.model, config, setup.recipe)
    is_native = _is_native(recipe.model)
    lends = is_native or (type(recipe.model) is LanguageModel and config.parallel.lend_tokens is True)
    job = Job(
        recipe.model,
        configured_optimizer(train, setup.earlier_steps),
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
        pipeline=pipeline,
        lending=Lending(seq_len) if lends else None,
    )
    for step in _profiled(job.steps(train.steps), config, job.rank):
        with step:
            if job.is_leader:
                with step.loading():
                    _warn_of_changes(watched)
            if step.training:
                step.fields |= work_fields(config, len(step.samples))
                with step.loading():
                    by_source = totals.read(step.samples, step.samples)
                if training.has_masks:
                    step.expect(sum(each.counted for each in by_source), sum(each.tokens for each in by_source))
                if isinstance(training, MixedSamples):
                    taken = [source.tokens for source in by_source]
                    step.fields["source_tokens"] = dict(zip(training.names, taken, strict=True))
            read = partial(samples.read, step=step.samples) if step.training else held_out.read
            step.run_pipeline(_Forward(recipe.model, len(pipeline.layers), is_native, config, step, read))


class _Forward:
    """The forward of one step. It reads a pass's data once, and only if this rank's layers need them."""

    def __init__(
        self,
        model: torch.nn.Module,
        depth: int,
        crops: bool,
        config: Config,
        step: Step,
        read: Callable[[range], Batch],
    ) -> None:
        """`depth` is the number of layers in the model's pipeline. Unless it `crops`, it loads all of a pass."""
        self._model, self._depth, self._data, self._step, self._read = model, depth, config.data, step, read
        self._crops = crops
        self._kept: dict[int, Batch] = {}

    def __call__(self, batch: MicroBatch, layers: range, hidden: Tensor | None) -> Tensor | Loss:
        if self._crops:
            batch = batch.cropped(self._data.seq_len)
        is_first, is_last = layers.start == 0, layers.stop == self._depth
        arguments: dict[str, Any] = {} if is_first and is_last else {"layers": layers, "hidden": hidden}
        if self._data.packing == "documents":
            arguments["documents"] = self._load(batch).documents
        if is_first or is_last:
            ids = to_device(self._load(batch).ids, batch.mesh.device)
        else:
            ids = torch.empty(len(batch.samples), self._data.seq_len + 1, dtype=torch.int64, device="meta")
        output = self._model(ids, batch, **arguments)
        return _masked_sum(output, self._kept.pop(batch.index), batch) if is_last else output

    def _load(self, batch: MicroBatch) -> Batch:
        if batch.index not in self._kept:
            with self._step.loading():
                self._kept[batch.index] = self._read(batch.samples)
        return self._kept[batch.index]


def _is_native(model: torch.nn.Module) -> bool:
    """Whether it is the trainer's own in every layer. Another layer may need whole sequences, or all of a pass."""
    kinds = {type(module) for module in model.modules()} - {torch.nn.ModuleList}
    return type(model) is LanguageModel and all(kind.__module__.startswith(("moe.", "nonuniform.")) for kind in kinds)


def _pipeline_of(model: Any, config: Config, recipe: str) -> Pipeline:
    if config.parallel.pp == 1:
        return Pipeline([model], config.data.seq_len, config.model.hidden_size)
    if not (hasattr(model, "pipeline") and {"layers", "hidden"} <= set(inspect.signature(model.forward).parameters)):
        raise InputError(
            f"parallel.pp is {config.parallel.pp}, but the model of {recipe} cannot be cut into stages; give it a "
            "method `pipeline` and the arguments `layers` and `hidden`, as LanguageModel has, or set parallel.pp to 1"
        )
    return model.pipeline(config.data.seq_len)


def _check_takes_documents(model: torch.nn.Module, recipe: str) -> None:
    if "documents" not in inspect.signature(model.forward).parameters:
        raise InputError(
            f"data.packing is documents, but the model of {recipe} takes no `documents`; "
            "add that argument and pass it to `batch.tokens`, or set data.packing to stream"
        )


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


def _masked_sum(losses: Tensor, data: Batch, batch: MicroBatch) -> Loss:
    if data.counted is None:
        return losses.sum(), len(losses)
    counted = data.counted.flatten()[batch.tokens(data.counted.shape[1]).mine]
    if losses.shape != counted.shape:
        raise InputError(
            f"the data has loss masks, so the model must return one loss for each of this rank's {len(counted)} "
            f"tokens, not the shape {tuple(losses.shape)}"
        )
    # A pass with nothing to count still runs backward, since its peers and the router's losses need it.
    return losses.where(to_device(counted, losses.device), 0).sum(), int(counted.sum())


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
