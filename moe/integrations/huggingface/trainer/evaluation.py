"""Stock's evaluation loop, on rounds that the live ranks share out and that come back whole."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from accelerate.utils import concatenate, recursively_apply
from torch import Tensor

from moe.integrations.huggingface.trainer.rounds import Round, Rounds, checksum
from moe.integrations.huggingface.trainer.steps import copied, without_gather
from moe.integrations.huggingface.trainer.team import Team, exchange
from nonuniform.errors import InputError
from nonuniform.runtime.step import Step

_PADDING = -100
_DIFFERENT = "the ranks have different evaluation data; each must pass the whole dataset, in the same order"


class Evaluation:
    """Stands for the loader. Within `installed`, `prediction_step` returns what stock would have gathered."""

    def __init__(self, trainer: Any, team: Team, rounds: Rounds) -> None:
        self._trainer, self._team, self._rounds, self.dataset = trainer, team, rounds, rounds.dataset
        self._predict, self._count = trainer.prediction_step, trainer._get_num_items_in_batch
        self._preprocess = trainer.preprocess_logits_for_metrics
        self._round: Round = []
        self._index = 0
        self._samples: int | None = None
        self.end_of_dataloader, self.remainder = False, -1  # For accelerate's `GradientState`.

    def __len__(self) -> int:
        return len(self._rounds)

    def __iter__(self) -> Iterator[Any]:
        rounds = iter(self._rounds)
        coming = next(rounds, None)
        for self._index in itertools.count():
            if coming is None:
                return
            self._round, samples = coming, self._rounds.samples_in_last
            coming = next(rounds, None)
            self.end_of_dataloader = coming is None
            self._samples = samples if self.end_of_dataloader else None
            yield self._inputs()

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        accelerator.gradient_state._add_dataloader(self)
        try:
            with (
                mock.patch.multiple(trainer, prediction_step=self._step, gather_function=self._cut),
                mock.patch.object(trainer, "preprocess_logits_for_metrics", None),
                mock.patch.object(accelerator, "pad_across_processes", lambda values, **_: values),
            ):
                yield
        finally:
            accelerator.gradient_state._remove_dataloader(self)

    def _inputs(self) -> Any:
        name = getattr(self._trainer.model, "main_input_name", "input_ids")
        if "inputs" not in self._trainer.args.include_for_metrics:
            return self._round[0]
        parts = [part[name] for part in self._round]
        widths = [_widths(part) for part in parts]
        return {**self._round[0], name: concatenate([_padded(part, widths) for part in parts])}

    def _cut(self, values: Any) -> Any:
        """Without the repeats that fill up the last round."""
        return recursively_apply(lambda tensor: tensor[: self._samples], values)

    def _step(self, model: Any, _: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        results = self._share(lambda part: self._predict(model, part, *args, **kwargs))
        losses, logits, labels = zip(*results, strict=True)
        return None if losses[0] is None else _Losses(losses), _joined(logits), _joined(labels)

    def _share(self, predict: Callable[[Any], Any]) -> list[Any]:
        """The result for each of stock's ranks. What a lost rank had is computed again."""
        team, everyone, same = self._team, range(len(self._round)), checksum(self._round)
        own: dict[int, Any] = {}

        def survey(step: Step) -> dict[int, Any]:
            held = {index: _widths(result[1:]) for index, result in own.items()}
            return exchange(step.mesh.world, (same, bool(step.plan.speeds[step.mesh.rank]), held))

        while True:
            told = team.with_weights("an evaluation", survey)
            if any(other != same for other, _, _ in told.values()):
                raise InputError(_DIFFERENT)
            widths = {index: each for _, _, held in told.values() for index, each in held.items()}
            if missing := [index for index in everyone if index not in widths]:
                own |= self._compute(predict, missing, [rank for rank, (_, able, _) in told.items() if able])
                continue
            finished = {index: self._finish(result, list(widths.values())) for index, result in own.items()}
            results = {
                k: v for each in team.tell("an evaluation's results", finished).values() for k, v in each.items()
            }
            if len(results) == len(everyone):
                return [results[index] for index in everyone]

    def _compute(self, predict: Callable[[Any], Any], missing: list[int], able: list[int]) -> dict[int, Any]:
        """This rank's share. Every rank makes as many passes, since its experts serve the others."""
        job, results = self._team.job, {}
        for start in range(0, len(missing), len(able)) if able else ():
            index = dict(zip(able, missing[start:], strict=False)).get(job.rank)
            result = self._pass(predict, missing[0] if index is None else index)
            self._team.check_step()
            if index is not None and job.plan.speeds[job.rank]:
                results[index] = result
        return results

    def _pass(self, predict: Callable[[Any], Any], index: int) -> Any:
        trainer = self._trainer
        others = self._round[:index] + self._round[index + 1 :] if trainer.args.average_tokens_across_devices else []

        def count(own: list[Any], device: torch.device) -> Any:
            with without_gather(trainer):
                return self._count([*own, *trainer._prepare_input(others)], device)

        with mock.patch.object(trainer, "_get_num_items_in_batch", count):
            key = ("evaluation", trainer.state.global_step, self._index, index)
            return tuple(self._team.run(key, lambda: predict(copied(self._round[index]))))

    def _finish(self, result: Any, widths: list[list[int]]) -> Any:
        logits, labels = _padded(result[1:], widths)
        if logits is not None and self._preprocess is not None:
            logits = self._preprocess(logits, labels)
        # A view would travel with all of its storage.
        return copied((result[0], logits, labels))


class _Losses:
    """Stock's loop repeats a rank's loss for each sample, and then gathers."""

    def __init__(self, by_rank: tuple[Tensor, ...]) -> None:
        self._by_rank = by_rank

    def repeat(self, samples: int) -> Tensor:
        return torch.cat([loss.repeat(samples) for loss in self._by_rank])


def _widths(values: Any) -> list[int]:
    """The second dimension of each tensor that has one."""
    found: list[int] = []
    recursively_apply(lambda tensor: found.extend(tensor.shape[1:2]), values)
    return found


def _padded(values: Any, widths: list[list[int]]) -> Any:
    """With each tensor as wide as the widest rank's."""
    widest = (max(column) for column in zip(*widths, strict=True))

    def pad(tensor: Tensor) -> Tensor:
        if tensor.dim() < 2:
            return tensor
        return F.pad(tensor, [0, 0] * (tensor.dim() - 2) + [0, next(widest) - tensor.shape[1]], value=_PADDING)

    return recursively_apply(pad, values)


def _joined(by_rank: tuple[Any, ...]) -> Any:
    if by_rank[0] is None:
        return None
    return concatenate([recursively_apply(torch.atleast_1d, part) for part in by_rank])
