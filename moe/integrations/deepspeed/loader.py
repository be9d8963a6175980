"""The loader that `initialize` returns. It deals each global micro-batch out to whichever ranks are there."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler, IterableDataset, default_collate

from nonuniform.errors import InputError
from nonuniform.partition.layout import Floats
from nonuniform.partition.splits import apportion

_STOCK_WORKERS = 2


class Loader:
    """While all ranks are well, each gets the samples that DeepSpeed's own loader would give it."""

    def __init__(
        self,
        dataset: Any,
        samples: int,
        drop_last: bool,
        collate_fn: Callable[[list[Any]], Any] | None,
        rank: int,
        world: int,
        speeds: Callable[[], Floats],
    ) -> None:
        """A micro-batch has `samples` over all ranks. `speeds` gives each rank's in the step that it is for."""
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
            raise InputError("training_data must be a dataset with a length and samples; an iterable one is not enough")
        self.dataset, self.collate_fn = dataset, collate_fn or default_collate
        self.data_sampler: DistributedSampler[Any] = DistributedSampler(dataset, world, rank)
        """Call its `set_epoch` for a new order."""
        self.weight: float | None = None
        """Of this rank's last micro-batch, in samples. As in stock, an epoch's short one weighs as a full one."""
        self._samples, self._drop_last, self._rank, self._speeds = samples, drop_last, rank, speeds
        self._next = self._epochs_ahead = 0
        self._sought: tuple[int, int] | None = None
        self._order = (-1, np.empty(0, np.int64))
        self._random_states: list[Tensor] = []

    @property
    def position(self) -> tuple[int, int]:
        """The epoch and the next micro-batch."""
        return self.data_sampler.epoch + self._epochs_ahead, self._next

    def seek(self, epoch: int, batch: int) -> None:
        """Go to the job's position, and start each iteration there until `settle`."""
        self._sought = (epoch, batch)
        self._epochs_ahead, self._next = epoch - self.data_sampler.epoch, batch

    def settle(self) -> None:
        self._sought = None

    def __len__(self) -> int:
        total = self.data_sampler.total_size
        return total // self._samples if self._drop_last else -(-total // self._samples)

    def __iter__(self) -> Self:
        self._next = 0
        if self._sought is not None:
            self.seek(*self._sought)
        self._seed_workers()
        return self

    def __next__(self) -> Any:
        speeds = self._speeds() if self._next < len(self) else None
        if speeds is None or self._next >= len(self):  # Asking may have rolled the job back.
            self.settle()
            raise StopIteration
        samples = self._shuffled()[self._next * self._samples :][: self._samples]
        self._next += 1
        shares = apportion(len(samples), speeds)
        takers = np.nonzero(np.arange(shares.max())[:, None] < shares)[1]  # Round by round, as cards are dealt.
        mine = samples[takers == self._rank]
        self.weight = len(mine) * self._samples / len(samples)
        # A rank with no share runs the model all the same, on samples that do not count.
        return self._read((mine if len(mine) else samples[: shares.max()]).tolist())

    def _seed_workers(self) -> None:
        """Draw what stock's `DataLoader` does as an epoch begins, so that the model's dropout gets the same numbers."""
        seed = int(torch.empty((), dtype=torch.int64).random_())
        self._random_states = [torch.Generator().manual_seed(seed + each).get_state() for each in range(_STOCK_WORKERS)]

    def _read(self, indices: list[int]) -> Any:
        """With torch's random numbers as in the worker that stock would have read this batch in."""
        if not self._random_states:
            self._seed_workers()
        worker = (self._next - 1) % _STOCK_WORKERS
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._random_states[worker])
            batch = self.collate_fn([self.dataset[index] for index in indices])
            self._random_states[worker] = torch.get_rng_state()
        return batch

    def _shuffled(self) -> np.ndarray:
        if self._order[0] != (epoch := self.position[0]):
            order = torch.randperm(len(self.dataset), generator=torch.Generator().manual_seed(epoch))
            self._order = (epoch, np.resize(order.numpy(), self.data_sampler.total_size))
        return self._order[1]
