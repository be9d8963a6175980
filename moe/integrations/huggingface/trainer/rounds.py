"""A loader's rounds. A round has the micro-batch that each of stock's ranks would get next."""

import copy
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard
from accelerate.utils import concatenate, find_batch_size, slice_tensors
from torch.utils.data import DataLoader, Dataset, IterableDataset

from moe.integrations.huggingface.trainer.draws import seeded
from nonuniform.errors import InputError

Round = list[Any]
_Key = tuple[Any, ...]
_WORKER_OPTIONS = ("num_workers", "pin_memory", "prefetch_factor", "multiprocessing_context", "timeout")


class Rounds:
    """Every rank reads every round, so that it can stand in for any other."""

    def __init__(self, loader: Any, ranks: int, seed: int, on_draw: Callable[[], None]) -> None:
        """`loader` is this rank's own, as accelerate has prepared it. `on_draw` hears of random numbers in the data."""
        streams = isinstance(loader, DataLoaderDispatcher) and isinstance(loader.dataset, IterableDataset)
        if not streams and not (isinstance(loader, DataLoaderShard) and loader.batch_sampler is not None):
            raise InputError(
                "a get_train_dataloader, get_eval_dataloader or get_test_dataloader of the script's own must return "
                "self.accelerator.prepare(DataLoader(...)), with a batch size and without a DistributedSampler"
            )
        self._loader, self._ranks, self._seed, self._on_draw, self._streams = loader, ranks, seed, on_draw, streams
        self.dataset, self.batch_sampler = loader.dataset, loader.batch_sampler
        self.epoch = self.skipped = 0
        self.samples_in_last: int | None = None
        """How many of the last round's samples are not repeats that fill it up. Known once that round is read."""

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Round]:
        self._loader.set_epoch(self.epoch)
        return itertools.islice(self._streamed(), self.skipped, None) if self._streams else self._indexed()

    def _indexed(self) -> Iterator[Round]:
        own = self.batch_sampler
        order = self._seeded("order", lambda: list(own.batch_sampler if self._ranks > 1 else own))
        shards = [self._shard(order, rank) for rank in range(self._ranks)] if self._ranks > 1 else [order]
        if not self._loader._drop_last and getattr(own, "batch_size", None) is not None:
            self.samples_in_last = self._loader.total_dataset_length % self._loader.total_batch_size or None
        batches = enumerate(itertools.chain.from_iterable(zip(*shards, strict=True)))
        jobs = (((self._seed, "data", self.epoch, place), indices) for place, indices in batches)
        fetcher = _Fetcher(self.dataset, self._loader.collate_fn)
        wanted: Any = itertools.islice(jobs, self.skipped * self._ranks, None)
        fetched = iter(self._with_workers(fetcher, batch_size=None, sampler=wanted, collate_fn=_unchanged))
        while parts := list(itertools.islice(fetched, self._ranks)):
            if any(drew for _, drew in parts):
                self._on_draw()
            yield [part for part, _ in parts]

    def _shard(self, order: list[Any], rank: int) -> BatchSamplerShard:
        shard = copy.copy(self.batch_sampler)
        shard.process_index = rank
        shard.batch_sampler = map(list, order)  # Copies, since it extends the last batch.
        return shard

    def _streamed(self) -> Iterator[Round]:
        """In stock, rank 0 reads a batch for each rank, joins them, and cuts the whole into equal parts."""
        stock, ranks, drops = self._loader, self._ranks, self._loader._drop_last
        loader = self._with_workers(
            self.dataset, batch_size=stock.batch_size, collate_fn=stock.collate_fn, drop_last=drops
        )
        stream = self._seeded("stream", lambda: iter(loader))
        filler = None
        for index in itertools.count():
            batches = self._seeded(index, lambda: list(itertools.islice(stream, ranks)))
            if not batches or (drops and len(batches) < ranks):
                return
            whole = concatenate(batches)
            self.samples_in_last = samples = find_batch_size(whole)
            filler = slice_tensors(whole, slice(ranks)) if filler is None else filler
            whole = concatenate([whole, filler]) if samples % ranks else whole
            size = -(-samples // ranks)
            yield [slice_tensors(whole, slice(rank * size, (rank + 1) * size)) for rank in range(ranks)]

    def _with_workers(self, dataset: Any, **options: Any) -> DataLoader[Any]:
        options |= {name: getattr(self._loader, name) for name in _WORKER_OPTIONS}
        start = self._loader.worker_init_fn
        if isinstance(start, functools.partial) and "rank" in start.keywords:
            start = functools.partial(start, rank=0)
        generator = torch.Generator().manual_seed(self._seed + self.epoch)
        return DataLoader(dataset, worker_init_fn=start, generator=generator, **options)

    def _seeded(self, what: str | int, work: Callable[[], Any]) -> Any:
        result, drew = seeded((self._seed, "data", self.epoch, what), work)
        if drew:
            self._on_draw()
        return result


class _Fetcher(Dataset[tuple[Any, bool]]):
    """Its items are whole micro-batches, each with whether it took random numbers."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, job: tuple[_Key, Sequence[int]]) -> tuple[Any, bool]:
        key, indices = job
        many = getattr(self._dataset, "__getitems__", None)
        return seeded(key, lambda: self._collate(many(indices) if many else [self._dataset[i] for i in indices]))


def _unchanged(item: Any) -> Any:
    return item


def checksum(value: Any) -> int:
    """Of the tensors in a micro-batch, or in a list of them."""
    if isinstance(value, torch.Tensor):
        return zlib.crc32(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    if isinstance(value, Mapping):
        return checksum([value[key] for key in sorted(value)])
    if isinstance(value, list | tuple):
        return zlib.crc32(repr([checksum(item) for item in value]).encode())
    return 0
