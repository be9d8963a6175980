"""What gloo and NCCL both provide, and what they need from a generation."""

import threading
from collections.abc import Collection, Sequence
from typing import Protocol

from torch import Tensor

from nonuniform.partition.layout import Mask

POLL_SECONDS = 0.01
"""How long a wait may last before it looks whether the generation has broken."""


Parts = Sequence[tuple[int, Tensor]]
"""A tensor for each of some members."""


class Guard(Protocol):
    """Says whether a communicator may still be used, and hears of its errors."""

    def check(self) -> None:
        """Raise `Interrupted` if it is broken."""

    def fail(self, reason: str) -> None:
        """Mark it broken, without blaming a rank."""


class Generation(Guard, Protocol):
    """One membership, as its groups see it. Once it has failed, the coordinator ends it."""

    number: int
    members: Mask
    """[world]"""
    changed: list[int] | None
    """The ranks that have left or joined since the generation before. None if no communicator may be kept."""
    broken: threading.Event
    """Set once this rank knows that no more steps will commit in it."""
    over: threading.Event
    """Set once the coordinator has ended it."""

    @property
    def successor(self) -> "Generation | None":
        """The generation that ended it."""

    def post(self, key: str, value: bytes, ranks: Sequence[int]) -> None:
        """Leave a small message for `ranks`."""

    def fetch(self, key: str, seconds: float | None = None) -> bytes:
        """Wait for a message. Raises `Interrupted` if the generation ends first, or `seconds` pass."""

    def has(self, key: str) -> bool: ...

    def stands(self) -> bool:
        """Ask the coordinator whether it is still unbroken."""

    def excuses(self, error: Exception) -> bool:
        """Whether `error` only aborts the attempt: junk may have caused it, or the next layout avoids it."""

    def announce_work(self, step: int, samples: range) -> None:
        """Say that a pass begins."""

    def give_up(self, reason: str) -> None:
        """Have this rank evicted. Its process ends."""


class Work(Protocol):
    """A collective that has been started."""

    def done(self) -> bool:
        """Whether `wait` would hold up neither the host nor the device."""

    def wait(self) -> None:
        """Let the caller's later operations see the result. Raises `Interrupted` if there will be none.

        On a GPU this orders the stream and returns at once.
        """


class Communicator(Protocol):
    """Collectives among some ranks, on contiguous tensors. Each call starts one, or raises `Interrupted`."""

    guard: Guard
    """Usually the generation that it serves."""

    def is_idle(self, seconds: float) -> bool:
        """Whether all that was started has ended without an error, or does within `seconds`."""

    def exchange(self, sends: Parts, receives: Parts) -> Work:
        """Send to some other members, and receive from some. Only those take part."""

    def all_to_all(self, output: Tensor, values: Tensor, receive: list[int], send: list[int]) -> Work:
        """Send `send[i]` rows of `values` to member i, and get `receive[i]` rows of `output` from it."""

    def all_gather(self, output: Tensor, values: Tensor) -> Work:
        """[...] -> [size, ...]"""

    def reduce_scatter(self, output: Tensor, values: Tensor) -> Work:
        """[size, ...] -> [...], summed over the members."""

    def all_reduce(self, values: Tensor) -> Work:
        """Sum in place. Every member gets the same bits."""

    def broadcast(self, values: Tensor, source: int) -> Work:
        """Overwrite `values` with those of member `source`."""


class Communicators(Protocol):
    """All of one rank's communicators in one generation.

    The training thread calls `connect`, `adopt` and `synchronize`. The mesh's own thread calls the rest.
    """

    leaves_junk: bool
    """Whether an aborted operation can end as if it had succeeded."""

    def connect(self, name: str, ranks: Sequence[int], index: int, for_tokens: bool) -> Communicator:
        """A communicator of `ranks` that is ready for use, in which this rank is member `index`.

        One `for_tokens` has every two members connected. Another may connect a pair at its first all-to-all.
        """

    def adopt(self, communicator: Communicator) -> None:
        """Take over a communicator that the generation before has kept."""

    def synchronize(self) -> None:
        """Block until the device has ended all that was started."""

    def watch(self) -> bool:
        """Report errors that no call has raised. True if the device has been waiting for a peer since the last time.

        It never blocks, so that the caller is free to abort.
        """

    def abort(self, keep: Collection[Communicator] = ()) -> None:
        """End all communicators except the idle ones in `keep`. Nothing will write to memory that has been freed."""
