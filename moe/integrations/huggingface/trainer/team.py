"""The ranks of a Trainer's job: what they tell each other, and whether they are still at the Trainer's step."""

import io
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from moe.integrations.deepspeed import Engine
from moe.integrations.huggingface.trainer.draws import seeded
from moe.integrations.huggingface.trainer.refusals import no_collectives
from nonuniform.comm.group import Group
from nonuniform.errors import JobError
from nonuniform.runtime.step import Step

T = TypeVar("T")
_OTHER_DRAWS = (
    "the model or the data takes random numbers. Each micro-batch has its own seed, so that a failure changes "
    "nothing; the draws, and so the losses, are not those of a stock run with the same seed"
)


class WentBack(JobError):
    """The job has been rolled back. During training, the Trainer follows it."""


class Team:
    def __init__(self, engine: Engine, seed: int) -> None:
        self.engine, self.job, self.driver, self._seed = engine, engine.job, engine._stepper.driver, seed
        self.accept_step()

    def accept_step(self) -> None:
        """The job's step is the one that the Trainer means."""
        self.engine._stepper.follow_job()
        self._completed = self.job.completed

    def check_step(self) -> None:
        if self.job.completed != self._completed:
            raise WentBack("after training had ended, the last copy of some weights was lost; resume from a checkpoint")

    def with_weights(self, what: str, work: Callable[[Step], T]) -> T:
        """Run `work` on all ranks between two steps, again if a rank is lost."""
        result = self.driver.interlude(what, work, moving=True)
        self.check_step()
        return result

    def tell(self, what: str, value: T) -> dict[int, T]:
        """Each live rank's `value`."""
        return self.driver.together(what, lambda mesh: exchange(mesh.world, value))

    def run(self, key: tuple[Any, ...], work: Callable[[], T]) -> T:
        """Do the work on one micro-batch, which `key` names, as any other rank would."""
        with no_collectives():
            result, drew = seeded((self._seed, *key), work)
        if drew:
            self.note_draw()
        return result

    def note_draw(self) -> None:
        self.driver.warn_once(_OTHER_DRAWS, leader_only=True)


def exchange(world: Group, value: T) -> dict[int, T]:
    """Each member's `value`, which holds tensors and plain Python."""
    torch.save(value, buffer := io.BytesIO())
    data = buffer.getvalue()
    sizes = [int.from_bytes(size) for size in world.stack_bytes(len(data).to_bytes(8))]
    messages = zip(world.ranks.tolist(), world.stack_bytes(data.ljust(max(sizes))), sizes, strict=True)
    return {rank: torch.load(io.BytesIO(told[:size]), world.device, weights_only=True) for rank, told, size in messages}
