"""Keeping a torch optimizer's settings and schedulers right through aborts, rejoins, rollbacks and resumes."""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from nonuniform.copies import to_device
from nonuniform.errors import InputError
from nonuniform.runtime.manager import Manager
from nonuniform.runtime.totals import Totals
from nonuniform.state.model import ModelState
from nonuniform.state.plain import from_plain, to_plain
from nonuniform.state.sharded import Tally

Record = dict[str, Any]
"""JSON, for `Progress.optimizer`."""
_OF_THE_LAUNCH = ("params", "param_names", "fused", "foreach", "capturable")
"""The keys of a group that say which parameters and kernels it has."""


class Scheduler(Protocol):
    def step(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


class Rates:
    """The script may change them from the start of an attempt until it next calls the job.

    The change is then recorded if the attempt has committed, and undone if not.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, schedulers: Sequence[Scheduler], manager: Manager, state: ModelState
    ) -> None:
        if not isinstance(schedulers, Sequence):
            raise InputError(f"`schedulers` must be a list, not a {type(schedulers).__name__}")
        for scheduler in schedulers:
            if getattr(scheduler, "optimizer", optimizer) is not optimizer:
                raise InputError(f"the scheduler {type(scheduler).__name__} belongs to another optimizer")
        self._optimizer, self._schedulers, self._manager = optimizer, list(schedulers), manager
        self._names = [type(each).__name__ for each in (optimizer, *schedulers)]
        self._trained = self._flags()
        self._kept = self._capture()
        self._first = _digest(self._kept)
        self._restores: int | None = None
        """The manager's, when the script's objects last followed it."""
        self._committed: bool | None = None
        """Whether the attempt in which the script may change them has committed; None if there is none."""
        self._tally, self._place = Tally(1), len(state.tallies)
        """Sums a digest of the groups' settings, to show whether all ranks have the same."""
        state.tallies.append(self._tally)

    def begin(self) -> None:
        """An attempt begins."""
        self._committed = False

    def commit(self) -> None:
        self._committed = True

    def end(self) -> None:
        """The script has called the job again."""
        committed, self._committed = self._committed, None
        now = self._capture()
        if committed:
            self._kept = now
        elif committed is not None:
            self._put_back(self._kept)
        elif now != self._kept:
            raise InputError(
                "the optimizer's settings or its schedulers were changed outside a step, where a rollback or a new "
                "rank would miss it. Make schedulers before the job, and step them in the loop over job.steps, "
                "before job.save"
            )
        self.follow()

    def follow(self) -> None:
        """Take over the job's record if its state has been replaced, and note ours for newcomers and checkpoints."""
        progress = self._manager.progress
        if self._restores != self._manager.restores:
            if progress.optimizer is not None and progress.optimizer["step"] >= progress.step - 1:
                self._take(progress.optimizer, progress.step)
            elif self._schedulers and progress.step:
                raise InputError("the checkpoint has no state for schedulers; set the rates from step.number instead")
            self._kept, self._restores = self._capture(), self._manager.restores
        progress.optimizer = {"names": self._names, "first": self._first, "step": progress.step, **self._kept}

    def count(self) -> None:
        """Call it before the tallies are summed."""
        if self._flags() != self._trained:
            raise InputError("requires_grad has changed since the job was made; freeze parameters before that")
        if not self._schedulers and any("initial_lr" in group for group in self._optimizer.param_groups):
            raise InputError("the optimizer has a scheduler that the job does not know; pass Job(schedulers=[...])")
        self._tally.add(to_device(np.array([_digest(self._groups())], np.float64), self._tally.partial.device))

    def check(self, totals: Totals) -> None:
        """Call it before the vote. Unless all ranks have the same settings, at least one of them raises."""
        if totals.tallies[self._place][0] != self._manager.mesh.world.size * _digest(self._groups()):
            raise InputError(
                "the ranks have different learning rates or other optimizer settings; change them alike on all ranks, "
                "and pass each scheduler to Job(schedulers=[...]), so that a new rank gets its state"
            )

    def _take(self, record: Record, completed: int) -> None:
        theirs, ours = _describe(record["names"], record["groups"]), _describe(self._names, self._kept["groups"])
        if theirs != ours:
            raise InputError(f"the run has used {theirs}, not {ours}; go back to that, or choose another output")
        if record["first"] != self._first:
            self._warn("the script gives its optimizer or schedulers new settings, but the run keeps its saved ones")
            self._first = record["first"]
        self._put_back(record)
        if record["step"] < completed and self._schedulers:
            self._warn(f"the state was saved before the script had ended step {completed}; its schedulers step once")
            for scheduler in (each for each in self._schedulers if not isinstance(each, ReduceLROnPlateau)):
                scheduler.step()

    def _warn(self, message: str) -> None:
        if self._manager.is_leader:
            self._manager.warn(message)

    def _capture(self) -> Record:
        schedulers = [_plain(each.state_dict(), type(each).__name__) for each in self._schedulers]
        return {"groups": self._groups(), "schedulers": schedulers}

    def _groups(self) -> list[Record]:
        groups = self._optimizer.param_groups
        return [_plain({k: v for k, v in group.items() if k not in _OF_THE_LAUNCH}, "a group") for group in groups]

    def _put_back(self, record: Record) -> None:
        for scheduler, state in zip(self._schedulers, record["schedulers"], strict=True):
            scheduler.load_state_dict({key: from_plain(value) for key, value in state.items()})
        for group, settings in zip(self._optimizer.param_groups, record["groups"], strict=True):
            for key, value in settings.items():
                if isinstance(group.get(key), Tensor):
                    group[key].copy_(torch.as_tensor(from_plain(value)))
                else:
                    group[key] = from_plain(value)

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for group in self._optimizer.param_groups for parameter in group["params"]]


def _plain(state: Mapping[str, Any], owner: str) -> Record:
    """Without functions, which every run of the script makes for itself."""
    try:
        return {key: to_plain(value) for key, value in state.items() if not callable(value)}
    except TypeError as error:
        raise InputError(f"the state of {owner} cannot reach other ranks or a checkpoint: {error}") from None


def _describe(names: Sequence[str], groups: Sequence[Record]) -> str:
    return f"{' with '.join(names)} (parameter groups: {len(groups)})"


def _digest(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())
