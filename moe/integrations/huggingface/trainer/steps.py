"""One optimizer step, from the micro-batches of all of stock's ranks."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from accelerate.utils import recursively_apply
from torch import Tensor

from moe.integrations.huggingface.trainer import place
from moe.integrations.huggingface.trainer.rounds import Round, checksum
from moe.integrations.huggingface.trainer.team import Team, WentBack
from nonuniform.state.plain import from_plain, to_plain
from nonuniform.state.sharded import Tally

Pass = Callable[[Any, Any], object]
"""Stock's `training_step`, given a micro-batch and its `num_items_in_batch`."""


class Steps:
    """To the engine, a whole micro-batch is one sample. So it keeps its padding and its balance loss on any rank."""

    def __init__(self, trainer: Any, team: Team, stock_pass: Pass) -> None:
        self._trainer, self._team, self._stock_pass = trainer, team, stock_pass
        self.place: dict[str, Any] | None = None
        self.grad_norm: float | None = None
        self._first_loss = Tally(1, self._committed)
        """The loss of stock's rank 0."""
        team.job.state.tallies.append(self._first_loss)

    def begin(self, epoch: int, rounds: int) -> None:
        """Note where the coming step starts, unless the job has already taken it."""
        now = place.capture(self._trainer, epoch, rounds, self.place)
        if self.place is None or (self.place["epoch"], self.place["rounds"]) != (epoch, rounds):
            self.place = self._team.job.extra[place.KEY] = now

    def take(self, rounds: list[Round]) -> tuple[float, float]:
        """Returns the step's loss, as the mean over stock's ranks and as its rank 0 has it."""
        assert self.place is not None
        if self.place["result"] is None:
            self._train(rounds)
        loss, first_loss, self.grad_norm, self._team.engine.optimizer.overflow = from_plain(self.place["result"])
        return loss, first_loss

    def _train(self, rounds: list[Round]) -> None:
        team, engine, ranks = self._team, self._team.engine, len(rounds[0])
        parts = [part for one_round in rounds for part in one_round]
        counts, number = self._counts(rounds), engine.global_steps + 1

        def loss_fn(_: Any, chosen: Tensor) -> Tensor:
            index, losses = int(chosen[0, 0]), []
            with mock.patch.object(self._trainer.accelerator, "backward", lambda loss, **_: losses.append(loss)):
                team.run((number, index), lambda: self._stock_pass(copied(parts[index]), counts[index % ranks]))
            if index % ranks == 0 and not engine._stepper.idle:
                self._first_loss.add(losses[0].detach())
            return losses[0] * len(rounds)  # Stock sums over a rank's passes, and the engine takes their mean.

        team.check_step()
        # The engine will add what it takes for the number of samples.
        engine.global_samples = number * self._trainer.get_total_train_batch_size(self._trainer.args) - len(parts)
        loss = engine.train_batch(torch.tensor([[index, checksum(part)] for index, part in enumerate(parts)]), loss_fn)
        if engine.global_steps != number:
            raise WentBack
        team.accept_step()
        applied = engine.was_step_applied()
        first_loss = self._first_loss.total[0] if applied else loss.item()
        self._record(loss.item(), first_loss, float(engine.get_global_grad_norm()), not applied)

    def _counts(self, rounds: list[Round]) -> list[Any]:
        """The `num_items_in_batch` of each of stock's ranks."""
        trainer, by_rank = self._trainer, [list(parts) for parts in zip(*rounds, strict=True)]
        with without_gather(trainer):
            if trainer.args.average_tokens_across_devices:
                everything = [part for parts in by_rank for part in parts]
                return [trainer._get_num_items_in_batch(everything, trainer.args.device)] * len(by_rank)
            return [trainer._get_num_items_in_batch(parts, trainer.args.device) for parts in by_rank]

    def _committed(self, first_loss: Tensor) -> None:
        """Inside the commit, so that a checkpoint of the job's own has the result too."""
        if (step := self._team.job._last_step()) is not None:
            self._record(step.loss, first_loss.item(), step.grad_norm, False)

    def _record(self, *result: float) -> None:
        assert self.place is not None
        self.place = self._team.job.extra[place.KEY] = self.place | {"result": to_plain(result)}


def without_gather(trainer: Any) -> Any:
    """For stock's code that sums over the ranks what this rank already has in full."""
    return mock.patch.object(trainer.accelerator, "gather", lambda values: values)


def copied(part: Any) -> Any:
    """A loss function may change its inputs, and a micro-batch may be run again."""
    return recursively_apply(torch.clone, part)
