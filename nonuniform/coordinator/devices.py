"""The coordinator's record of which GPU each rank has, and its one choice of the job's backend."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nonuniform.errors import InputError


@dataclass(frozen=True)
class Choice:
    backend: str
    """gloo or nccl."""
    device: str
    """cpu or cuda."""
    shared: bool
    """Whether some ranks share a GPU."""


class NoGpuError(Exception):
    """A newcomer sees no GPU that its rank may use."""


class Devices:
    """GPUs go by their UUIDs. A rank keeps its GPU, and moves only to one that it has not seen before."""

    def __init__(self) -> None:
        self.choice: Choice | None = None
        self._bound: dict[int, str | None] = {}
        self._seen: dict[int, frozenset[str]] = {}

    def bind(self, rank: int, local_rank: int, visible: Sequence[str]) -> str | None:
        """The GPU of a worker that sees `visible`, or None for the CPU. Raises `NoGpuError` if it cannot join."""
        if self.choice is not None and self.choice.device == "cpu":
            return None
        own = self._bound.get(rank)
        if own not in visible:
            usual = visible[local_rank % len(visible)] if visible else None
            own = usual if self.choice is None else self._move(rank, usual, visible, self.choice.shared)
        self.restore(rank, own, visible)
        return own

    def restore(self, rank: int, gpu: str | None, visible: Sequence[str]) -> None:
        """Record a rank's GPU, such as the one that an earlier coordinator gave it."""
        self._bound[rank], self._seen[rank] = gpu, frozenset(visible)

    def choose(self, wanted: str) -> Choice:
        """Settle the backend, once the first workers are bound. `wanted` is `parallel.backend`."""
        without = [rank for rank, gpu in sorted(self._bound.items()) if gpu is None]
        if len(without) == len(self._bound):
            self.choice = Choice("gloo", "cpu", shared=False)
            return self.choice
        if without:
            raise InputError(f"ranks {without} see no GPU while the others do; mend their host, or leave it out")
        hosts = defaultdict(list)
        for rank, seen in sorted(self._seen.items()):
            hosts[seen].append(rank)
        crowded = [(ranks, len(seen)) for seen, ranks in hosts.items() if len(ranks) > len(seen)]
        if 0 < len(crowded) < len(hosts):
            raise InputError(
                f"ranks {crowded[0][0]} see only {crowded[0][1]} GPUs while other ranks have one each; "
                "mend their host, or leave it out"
            )
        shared = len(set(self._bound.values())) < len(self._bound)
        automatic = "gloo" if shared else "nccl"
        self.choice = Choice(automatic if wanted == "auto" else wanted, "cuda", shared)
        return self.choice

    def _move(self, rank: int, usual: str | None, visible: Sequence[str], shared: bool) -> str:
        """A GPU on another host, or a new card."""
        excluded = self._seen.get(rank, frozenset()) | set(() if shared else self._bound.values())
        free = [gpu for gpu in visible if gpu not in excluded]
        if not free:
            raise NoGpuError(f"its GPU is gone ({self._bound.get(rank)}), and none of the {len(visible)} here is free")
        return usual if usual in free else free[0]
